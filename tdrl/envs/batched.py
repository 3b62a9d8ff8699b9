"""The `EnvBase` that steps one or several simulators in a plain loop."""

from itertools import compress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tdrl.envs.costs import count_costs
from tdrl.envs.episodes import EpisodeStream, derive_seed
from tdrl.envs.registry import EnvSource, make_simulator
from tdrl.errors import EnvError

_FLAGS = ("done", "terminated", "truncated")
_USUAL_INPUTS = {"observation", "is_init", "cost", "action", "sample", "action_log_prob", *_FLAGS}


def make_env(
    name_or_factory: EnvSource,
    seed: int = 0,
    *,
    num_envs: int | None = None,
    action_repeat: int = 1,
    max_episode_steps: int | None = None,
    reset_cost: float | None = None,
) -> "SimulatorEnv":
    """Build an `EnvBase` with flat float32 observations.

    Args:
        name_or_factory: `cheetah-run`, `Hopper-v5`, `module:factory`, or a function that returns
            a Gymnasium env, a dm_env or an `EnvBase`.
        seed: the first env's first episode is the simulator's own for this seed; every other
            episode has a seed derived from it.
        num_envs: the batch size; unbatched if None.
        action_repeat: simulator frames per step; their rewards are summed.
        max_episode_steps: truncate episodes after this many frames, if they last that long.
        reset_cost: on termination, take this off the reward, reset, and go on with the episode.
    """
    if not 0 <= seed < 2**32:
        raise EnvError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    counts = {
        "num_envs": num_envs,
        "action_repeat": action_repeat,
        "max_episode_steps": max_episode_steps,
    }
    for name, count in counts.items():
        if count is not None and count < 1:
            raise EnvError(f"{name} must be at least 1, not {count}.")
    seeds = _seeds(seed, num_envs or 1)
    simulators = [make_simulator(name_or_factory, own) for own in seeds]
    if simulators[0].may_hide_costs:
        spare = make_simulator(name_or_factory, seed)
        costs = count_costs(spare)
        if spare.env is not simulators[0].env:
            spare.close()
        for simulator in simulators:
            simulator.declare_costs(costs)
    streams = [
        EpisodeStream(simulator, own, action_repeat, max_episode_steps, reset_cost)
        for simulator, own in zip(simulators, seeds, strict=True)
    ]
    return SimulatorEnv(streams, batched=num_envs is not None)


def _seeds(seed: int, count: int) -> list[int]:
    return [seed, *(derive_seed(seed, 1, index) for index in range(1, count))]


class SimulatorEnv(EnvBase):
    """What `make_env` returns. `spaces` describes the raw observations and actions."""

    def __init__(self, streams: list[EpisodeStream], batched: bool) -> None:
        batch = (len(streams),) if batched else ()
        super().__init__(batch_size=batch)
        self.streams = streams
        self.spaces = streams[0].simulator.spaces
        self._batch = torch.Size(batch)
        self._just_restored = False
        self._all = [True] * len(streams)
        self._action_shape = (len(streams), *self.spaces.action_spec().shape)

        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        observed = self.spaces.observation_spec(batch).set("is_init", flag.clone())
        if self.spaces.costs:  # beside the reward, it would leave the env with no `reward_key`
            observed["cost"] = Unbounded((*batch, self.spaces.costs))
        self.observation_spec = observed
        self.action_spec = self.spaces.action_spec(batch)
        self.reward_spec = Unbounded((*batch, 1))
        self.done_spec = Composite({name: flag.clone() for name in _FLAGS}, shape=batch)
        self.is_closed = False

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        if not self._just_restored:
            for stream, chosen in zip(self.streams, self._mask(tensordict, "_reset"), strict=True):
                if chosen:
                    stream.reset()
        self._just_restored = False
        return self._start_of_step()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._advance(tensordict.get("action"), self._mask(tensordict, "_step"))[0]

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        # The collector's hot path. The generic version spends longer on bookkeeping for nested
        # keys than most simulators spend on physics, so it is kept for unusual inputs.
        entries = dict(tensordict.items())
        if not entries.keys() <= _USUAL_INPUTS:
            generic: tuple[TensorDictBase, TensorDictBase]
            generic = super().step_and_maybe_reset(tensordict)
            return generic
        after, ended = self._advance(entries["action"], self._all)
        tensordict._set_str("next", after, validated=True, inplace=False)
        if not ended:
            return tensordict, self._wrap({k: v for k, v in after.items() if k != "reward"})
        for stream in ended:
            stream.reset()
        return tensordict, self._start_of_step()

    def _advance(
        self, action: torch.Tensor, chosen: list[bool]
    ) -> tuple[TensorDictBase, list[EpisodeStream]]:
        """Step the chosen envs. Returns the outcome, and the streams whose episodes have ended."""
        actions = action.numpy(force=True).reshape(self._action_shape).copy()
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise EnvError("The policy gave the env an action that is not finite.")
        outcomes = [
            stream.step(actions[index, ...]) if chosen[index] else (0.0, False, False)
            for index, stream in enumerate(self.streams)
        ]
        rewards, terminated, truncated = zip(*outcomes, strict=True)
        done = [outcome[1] or outcome[2] for outcome in outcomes]
        after = self._pack(
            reward=np.array(rewards, np.float32),
            done=np.array(done),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
        )
        return after, list(compress(self.streams, done))

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            for stream, own in zip(self.streams, _seeds(seed, len(self.streams)), strict=True):
                stream.reseed(own)

    def snapshot(self) -> list[dict[str, Any]]:
        """The episodes in progress, for `restore`."""
        return [stream.snapshot() for stream in self.streams]

    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Return to the episodes of `snapshot`, which the next `reset` observes without ending.

        Returns the envs that start a new episode instead: those that did not repeat themselves,
        or all of them if `replay` is false.
        """
        restarted = []
        for index, (stream, state) in enumerate(zip(self.streams, snapshot, strict=True)):
            if not (replay and stream.replay(state)):
                stream.skip(state)
                restarted.append(index)
        self._just_restored = True
        return restarted

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            for stream in self.streams:
                stream.simulator.close()
        self.is_closed = True

    def _mask(self, tensordict: TensorDictBase | None, key: str) -> list[bool]:
        mask = None if tensordict is None else tensordict.get(key, None)
        return self._all if mask is None else mask.reshape(-1).tolist()

    def _start_of_step(self) -> TensorDictBase:
        return self._pack(**{flag: np.zeros(len(self.streams), bool) for flag in _FLAGS})

    def _pack(self, **columns: np.ndarray) -> TensorDictBase:
        columns["observation"] = np.array([stream.observation for stream in self.streams])
        columns["is_init"] = np.array([stream.frames == 0 for stream in self.streams])
        if self.spaces.costs:
            columns["cost"] = np.array([stream.cost for stream in self.streams])
        shape = (*self._batch, -1)
        return self._wrap({key: torch.from_numpy(v.reshape(shape)) for key, v in columns.items()})

    def _wrap(self, tensors: dict[str, torch.Tensor]) -> TensorDictBase:
        return TensorDict._new_unsafe(tensors, self._batch, nested=False)  # the shapes are known
