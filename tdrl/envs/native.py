"""The `EnvBase` around a TorchRL env that is a batch by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdrl.envs.episodes import derive_seed
from tdrl.envs.foreign_spaces import torchrl_entries
from tdrl.envs.info import lookup
from tdrl.envs.lockstep import Arrays, LockstepEnv, merge
from tdrl.envs.progress import restore_progress, save_progress
from tdrl.envs.roles import with_roles
from tdrl.envs.teams import TeamTranslation, team_of
from tdrl.envs.translation import Translation, require_single_agent, seeded_torch
from tdrl.errors import EnvError
from tdrl.internals.envs import hides_final_observations
from tdrl.spaces import MASK


class NativeEnv(LockstepEnv):
    """Steps a batched `EnvBase` as it is given, with no Python work for each of its envs.

    Args:
        env: It may be on any device. It must reset only the envs that `_reset` marks. It may have
            one group of agents, as VMAS does.
        seed: Seeds the env, and torch's generators while it resets.
        action_repeat: Frames per step. An env that ends in between keeps its final observation.
        max_episode_steps: Truncates each env's episodes after this many frames.
        frame_stack: How many of the latest images are joined along their channels.
        action_masks: Whether an entry `action_mask` forbids actions.
        privileged: The keys of entries that only critics see.
    """

    def __init__(
        self,
        env: EnvBase,
        seed: int = 0,
        action_repeat: int = 1,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        *,
        action_masks: bool = True,
        privileged: Sequence[str] = (),
    ) -> None:
        if (team := team_of(env)) is None:
            require_single_agent(env)
        if hides_final_observations(env):
            raise EnvError(
                "With native_autoreset=True, the env drops each episode's final observation, "
                "which learning needs at a time limit. Build it without that."
            )
        if team is None:
            translation, offered = Translation(env), torchrl_entries(env)
            translation.spaces = with_roles(translation.spaces, action_masks, privileged, offered)
        elif privileged or (action_masks and MASK in env.observation_spec[team]):
            raise EnvError("A batch with agents takes neither action masks nor --privileged.")
        else:
            translation = TeamTranslation(env, team)
        options = action_repeat, max_episode_steps, frame_stack
        super().__init__(env, translation.spaces, env.batch_size.numel(), *options)
        self._translation = translation
        self._carried: Any = None  # the input of the env's next step
        self._after: Any = None  # what its last step led to
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._seed, self._resets = seed, 0
            with seeded_torch(seed):
                self.env.set_seed(seed)

    def _begin(self, chosen: np.ndarray | None) -> Arrays:
        with seeded_torch(derive_seed(self._seed, 0, self._resets)):
            if chosen is None:
                self._carried = self.env.reset()
            else:
                done = self._carried.get("done")
                mask = torch.tensor(chosen, device=done.device).reshape(done.shape)
                self._carried.set("_reset", mask)
                self._carried = self.env.reset(self._carried, select_reset_only=True)
        self._resets += 1
        return self._encode(self._carried)

    def _take_frame(self, action: np.ndarray, playing: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs = self._translation.set_action(self._carried, action)
        if playing is not self._all:  # an env that ignores this goes past its end, to no effect
            mask = torch.as_tensor(playing, device=inputs.get("done").device)
            inputs.set("_step", mask.reshape(inputs.shape))
        step = self.env.step(inputs)
        self._carried, self._after = self.env.step_mdp(step).exclude("_step"), step.get("next")
        count, outcome = self.members, self._translation.outcome(self._after)
        return tuple(array.reshape(count, array.size // count) for array in outcome)

    def _observe(self) -> Arrays:
        return self._encode(self._after)

    def _has_info(self, key: str) -> bool:
        return key in self._after

    def _read_info(self, key: str) -> np.ndarray | None:
        return lookup(self._after, key)

    def snapshot(self) -> list[dict[str, Any]]:
        """Return what can be saved of the batch, for `restore`."""
        arrays = {"frames": self._frames, **self._entries}
        own = {key: torch.from_numpy(value.copy()) for key, value in arrays.items()}
        return [save_progress(self.env, self._carried) | {"resets": self._resets, "arrays": own}]

    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Go on from `snapshot`, and return the envs that have started a new episode instead.

        That is all of them, unless the env has a `snapshot` and a `restore` of its own.
        """

        def restart() -> TensorDictBase:
            self._restart()
            return self._carried

        (state,) = snapshot
        if self._carried is None:  # transforms take their shapes at the first reset
            restart()
        self._resets = state["resets"]
        if state["episodes"] is None:  # or the run's first episodes would come again
            seed = derive_seed(self._seed, 1, self._resets)
            with seeded_torch(seed):
                self.env.set_seed(seed)
        restarted = restore_progress(self.env, state, restart, replay)
        resumed = self._all.copy()
        resumed[restarted] = False
        arrays = {key: value.numpy() for key, value in state["arrays"].items()}
        self._frames = arrays.pop("frames") * resumed
        self._entries = self._entries | merge(resumed, arrays, self._entries)
        self._resets = state["resets"] + bool(restarted)
        self._just_restored = True
        return restarted

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the env. Closing twice does no harm."""
        if not self.is_closed:
            self.env.close(raise_if_closed=False)
        self.is_closed = True

    def _encode(self, tensordict: TensorDictBase) -> Arrays:
        try:
            observed = self._translation.observation(tensordict)
            if self.spaces.agents:
                rows = observed.numpy().astype(np.float32)
                return {"observation": rows.reshape(self.members, len(self.spaces.agents), -1)}
            return self.spaces.encode(observed.reshape(-1))
        except (KeyError, ValueError) as error:
            raise EnvError(f"The env's observation does not fit its spec ({error}).") from error
