"""A simulator run as a stream of seeded, checked and replayable episodes."""

import math
import random
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tdrl.envs.base import LATE_COST, all_finite, raised
from tdrl.envs.info import REACHED, SUCCESS, EpisodeInfo, row_of
from tdrl.envs.masks import present_mask
from tdrl.envs.simulators import Simulator
from tdrl.errors import EnvError, TdrlError
from tdrl.spaces import MASK, PRIVILEGED, Spaces

# An episode is restored by repeating its actions; past this many, it is given up instead.
MAX_REPLAYED_DECISIONS = 100_000


def derive_seed(seed: int, *branch: int) -> int:
    """Return a 32-bit seed whose stream is unrelated to that of any other seed or branch."""
    return int(np.random.SeedSequence(seed, spawn_key=branch).generate_state(1)[0])


def env_seeds(seed: int, count: int) -> list[int]:
    """Return a seed for each of `count` envs. The first is `seed` itself."""
    return [seed, *(derive_seed(seed, 1, index) for index in range(1, count))]


class EpisodeStream:
    """Adds flat observations, action repeat, a time limit and a reset cost to a simulator.

    Each episode has a seed of its own, so its number and its actions are its whole state. After
    `reset` and `step`, `entries` holds the observation, and `frames` the episode's length so far.

    Args:
        simulator: The env to play.
        seed: The first episode's seed, from which the others are derived.
        action_repeat: Frames per step. Their rewards and costs are summed. A step ends early where
            a mask forbids its action.
        max_episode_steps: Truncates episodes after this many frames.
        reset_cost: Turns a termination into this penalty and a reset within the episode.
        spaces: Replaces the simulator's own, to add costs, a frame stack or rendered frames.
        pixels: Whether to observe rendered frames, of the size that `spaces` give.
        info: Keys of the simulator's `info`. At an episode's end, `final_info` sums them up.
    """

    def __init__(
        self,
        simulator: Simulator,
        seed: int,
        action_repeat: int,
        max_episode_steps: int | None,
        reset_cost: float | None = None,
        spaces: Spaces | None = None,
        pixels: bool = False,
        info: Sequence[str] = (),
    ) -> None:
        self.simulator, self.spaces = simulator, spaces or simulator.spaces
        self.entries: dict[str, np.ndarray] = {}
        self._pixels, self._masked = pixels, bool(self.spaces.masks)
        self._info, self.final_info = EpisodeInfo(info), dict[str, float]()
        self._tells = bool(info)  # whether `_info` has anything to sum up
        self.seeds_globals = False
        """Whether each episode also seeds the generators of the process."""
        self.before_reset: Callable[[], None] | None = None
        """Is called between two episodes, when something else may use the simulator."""
        self._flat_shape = (*self.spaces.agent_shape, self.spaces.observation_size)
        self._action_repeat = action_repeat
        self.cost = self._no_cost = np.zeros(self.spaces.costs, np.float32)
        self._max_frames = max_episode_steps or math.inf
        self._reset_cost = reset_cost
        if reset_cost is not None:  # the env's own clock starts again at each reset
            self._max_frames = min(self._max_frames, simulator.time_limit or math.inf)
            if self._max_frames == math.inf:
                raise EnvError("With a reset cost, episodes need a limit: set --max-episode-steps.")
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Make the next `reset` start the first episode of `seed`."""
        self._seed = seed
        self.episode = -1
        self.frames = 0
        self._return = 0.0
        self._actions: list[np.ndarray] = []
        self._start: dict[str, Any] | None = None

    def reset(self) -> None:
        """Start the next episode."""
        if self.before_reset is not None:
            self.before_reset()
        self.episode += 1
        if self._tells:
            self._info.begin()
        self.frames, self._return, self._actions, self.cost = 0, 0.0, [], self._no_cost
        seed = derive_seed(self._seed, 0, self.episode) if self.episode else self._seed
        if self.seeds_globals:
            random.seed(derive_seed(seed, 7, 0))
            np.random.seed(derive_seed(seed, 7, 1))
            torch.manual_seed(derive_seed(seed, 7, 2))
        self.entries = {}
        self._observe(self._begin(seed))
        self._start = self.simulator.save_start()

    def prepare(self, action: np.ndarray) -> None:
        """Announce the next `step`, which a stream in another process can start on."""

    def step(self, action: np.ndarray) -> tuple[Any, bool, bool]:
        """Take a flat action, and return reward, terminated and truncated.

        `entries` and `cost` hold the rest. With several agents, the reward has shape [agents].
        """
        if len(self._actions) < MAX_REPLAYED_DECISIONS:
            self._actions.append(action)
        total, self.cost, simulator = 0.0, self._no_cost, self.simulator
        last = min(self.frames + self._action_repeat, self._max_frames) - 1
        own = self.spaces.to_env(action)
        copies = self._action_repeat > 1 and type(own) is np.ndarray  # an env may write to it
        for _ in range(self._action_repeat):
            simulator.observes = self.frames >= last or self._masked
            try:
                raw, reward, terminated, truncated = simulator.step(own.copy() if copies else own)
            except TdrlError:
                raise
            except Exception as error:
                raise raised(f"at step {self.frames + 1} of episode {self.episode}") from error
            self.frames += 1
            total += reward
            if simulator.cost is not None:
                self._charge(simulator.cost)
            if self._info.keys:
                self._info.step(simulator.read_info)
            if self.spaces.agents or REACHED in simulator.info:
                self._info.note_success(simulator.read_info)
                self._tells = True
            truncated = truncated or self.frames >= self._max_frames
            if terminated and self._reset_cost is not None:
                raw = self._begin(derive_seed(self._seed, 0, self.episode, self.frames))
                total, terminated = total - self._reset_cost, False
                break
            if terminated or truncated:
                break
            if self._masked and self.frames <= last:
                mask = self._mask(raw, over=False)
                if not self.spaces.action.allows(mask, action):
                    break
        summed = float(np.sum(total)) if self.spaces.agents else total
        if not abs(summed) < 3e38:  # finite as a float32
            raise self._fault(f"its reward is {total}")
        self._observe(raw, terminated or truncated)
        self._return += summed
        if terminated or truncated:
            tells = self._tells or simulator.read_info(SUCCESS) is not None
            self.final_info = row_of(self._info.summary(simulator.read_info)) if tells else {}
        return total, terminated, truncated

    def snapshot(self) -> dict[str, Any]:
        """Return the episode in progress as tensors and plain values, for `replay`."""
        return {
            "episode": self.episode,
            "actions": torch.from_numpy(np.array(self._actions)),
            "observation": torch.from_numpy(self._fingerprint()),
            "return": self._return,
            **({"start": self._start} if self._start else {}),
        }

    def replay(self, snapshot: dict[str, Any]) -> bool:
        """Repeat the snapshot's episode, and tell whether it led to the same place."""
        self.episode = snapshot["episode"] - 1
        try:
            self.reset()
            if "start" in snapshot:
                self.entries, self._start = {}, snapshot["start"]
                self._observe(self.simulator.load_start(snapshot["start"]))
            ended = any(any(self.step(action)[1:]) for action in snapshot["actions"].numpy())
        except EnvError:
            return False
        arrived = np.array_equal(self._fingerprint(), snapshot["observation"].numpy())
        return arrived and not ended and self._return == snapshot["return"]

    def skip(self, snapshot: dict[str, Any]) -> None:
        """Start the episode after the snapshot's."""
        if "start" in snapshot:
            if self.episode < 0:  # transforms take their shapes at the first reset
                self.reset()
            self.simulator.load_start(snapshot["start"])
        self.episode = snapshot["episode"]
        self.reset()

    def close(self) -> None:
        """Close the simulator."""
        self.simulator.close()

    def _begin(self, seed: int) -> Any:
        try:
            return self.simulator.reset(seed)
        except TdrlError:
            raise
        except Exception as error:
            raise raised(f"at the start of episode {self.episode}") from error

    def _fingerprint(self) -> np.ndarray:
        """The vector, and a checksum of each image."""
        vector = self.entries.get("observation", np.zeros(0, np.float32))
        sums = [
            zlib.crc32(self.entries[key].tobytes()) for key in self.spaces.images if self.entries
        ]
        return np.append(vector, sums) if sums else vector

    def _charge(self, given: Any) -> None:
        if not self.cost.size:
            if self.simulator.may_hide_costs:
                raise EnvError(LATE_COST)
            return
        try:
            cost = np.asarray(given, np.float32).reshape(self.cost.shape)
        except (TypeError, ValueError):
            raise self._fault(f"its cost is {given!r}, not {self.cost.size} numbers") from None
        if not math.isfinite(sum(cost.tolist())):
            raise self._fault(f"its cost is {given}")
        self.cost = self.cost + cost

    def _mask(self, raw: Any, over: bool) -> np.ndarray:
        try:
            return present_mask(self.simulator, self.spaces, raw, over)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self._fault(str(error)) from error

    def _observe(self, raw: Any, over: bool = False) -> None:
        spaces = self.spaces
        seen = self.simulator.picture(spaces.features[0].shape[0]) if self._pixels else raw
        try:
            entries = spaces.encode_seen(seen)
            if spaces.privileged:
                entries[PRIVILEGED] = spaces.flatten(raw, spaces.privileged)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self._fault(f"its observation does not fit its space ({error})") from error
        vector = entries.get("observation")
        if vector is not None:
            if vector.shape != self._flat_shape:
                raise self._fault(f"its observation has the wrong shape, {vector.shape}")
            if not all_finite(vector):
                index = int(np.isfinite(vector).argmin())
                raise self._fault(f"its {spaces.feature_at(index).name} holds {vector.flat[index]}")
        if spaces.privileged and not all_finite(entries[PRIVILEGED]):
            raise self._fault("a privileged entry of its observation is not finite")
        if self._masked:
            entries[MASK] = self._mask(raw, over)
        if spaces.images or spaces.agents:
            entries |= spaces.stack(entries, self.entries) | self.simulator.agent_flags()
        self.entries = entries

    def _fault(self, what: str) -> EnvError:
        return EnvError(f"The env failed at step {self.frames} of episode {self.episode}: {what}.")
