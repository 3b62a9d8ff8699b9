"""The `EnvBase` that steps one or several simulators in a plain loop."""

from itertools import compress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tdrl.envs.episodes import EpisodeStream, env_seeds
from tdrl.envs.processes import RemoteStream
from tdrl.errors import EnvError

Stream = EpisodeStream | RemoteStream
_FLAGS = ("done", "terminated", "truncated")
_POLICY_OUTPUTS = ("action", "sample", "action_log_prob", "recurrent_state")


class SimulatorEnv(EnvBase):
    """What `make_env` returns. `spaces` describes the raw observations and actions."""

    def __init__(self, streams: list[Stream], batched: bool, members: int = 0) -> None:
        batch = (len(streams),) if batched else ()
        super().__init__(batch_size=batch)
        self.streams = streams
        self.spaces = streams[0].spaces
        self.members = members
        """The size of the vector env that it was made from, if it was."""
        self._batch = torch.Size(batch)
        self._just_restored = False
        self._all = [True] * len(streams)
        self._action_shape = (len(streams), *self.spaces.action_spec().shape)

        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        observed = self.spaces.observation_spec(batch).set("is_init", flag.clone())
        if self.spaces.costs:  # beside the reward, it would leave the env with no `reward_key`
            observed["cost"] = Unbounded((*batch, self.spaces.costs))
        per_agent = (*batch, *self.spaces.agent_shape, 1)
        for key in ("alive", "agent_terminated") if self.spaces.agents else ():
            observed[key] = Categorical(2, per_agent, dtype=torch.bool)
        self.observation_spec = observed
        self._usual_inputs = {*observed.keys(), *_FLAGS, *_POLICY_OUTPUTS}
        self._idle = np.zeros(self.spaces.agent_shape), False, False
        self.action_spec = self.spaces.action_spec(batch)
        self.reward_spec = Unbounded(per_agent)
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
        if not entries.keys() <= self._usual_inputs:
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
    ) -> tuple[TensorDictBase, list[Stream]]:
        """Step the chosen envs. Returns the outcome, and the streams whose episodes have ended."""
        actions = action.numpy(force=True).reshape(self._action_shape).copy()
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise EnvError("The policy gave the env an action that is not finite.")
        for index in compress(range(len(chosen)), chosen):
            self.streams[index].prepare(actions[index, ...])
        outcomes = [
            stream.step(actions[index, ...]) if chosen[index] else self._idle
            for index, stream in enumerate(self.streams)
        ]
        rewards, terminated, truncated = zip(*outcomes, strict=True)
        done = [outcome[1] or outcome[2] for outcome in outcomes]
        after = self._pack(
            reward=np.array(rewards, np.float32)[..., None],
            done=np.array(done)[:, None],
            terminated=np.array(terminated)[:, None],
            truncated=np.array(truncated)[:, None],
        )
        return after, list(compress(self.streams, done))

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            for stream, own in zip(self.streams, env_seeds(seed, len(self.streams)), strict=True):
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
                stream.close()
        self.is_closed = True

    def _mask(self, tensordict: TensorDictBase | None, key: str) -> list[bool]:
        mask = None if tensordict is None else tensordict.get(key, None)
        return self._all if mask is None else mask.reshape(-1).tolist()

    def _start_of_step(self) -> TensorDictBase:
        return self._pack(**{flag: np.zeros((len(self.streams), 1), bool) for flag in _FLAGS})

    def _pack(self, **columns: np.ndarray) -> TensorDictBase:
        for key in self.streams[0].entries:
            columns[key] = np.array([stream.entries[key] for stream in self.streams])
        columns["is_init"] = np.array([[stream.frames == 0] for stream in self.streams])
        if self.spaces.costs:
            columns["cost"] = np.array([stream.cost for stream in self.streams])
        own = slice(None) if self._batch else 0
        return self._wrap({key: torch.from_numpy(value[own]) for key, value in columns.items()})

    def _wrap(self, tensors: dict[str, torch.Tensor]) -> TensorDictBase:
        return TensorDict._new_unsafe(tensors, self._batch, nested=False)  # the shapes are known
