"""The `EnvBase` that steps one or several simulators in a plain loop."""

from itertools import compress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.envs.base import FLAGS, POLICY_OUTPUTS, FlatEnv
from tdrl.envs.episodes import EpisodeStream, env_seeds
from tdrl.envs.processes import RemoteStream
from tdrl.internals.envs import set_unchecked, unchecked_tensordict

Stream = EpisodeStream | RemoteStream
_FLAGS_AT_ONCE = 256


class SimulatorEnv(FlatEnv):
    """A batch of single simulators, each of which has its own seeds and can be replayed.

    Args:
        streams: One for each env.
        batched: Whether the batch size is [envs]. If not, it is empty, and there is one stream.
        members: The size of the vector env that it was made from, if it was.
    """

    def __init__(self, streams: list[Stream], batched: bool, members: int = 0) -> None:
        super().__init__(streams[0].spaces, (len(streams),) if batched else (), members)
        self.streams = streams
        self._batch = self.batch_size  # the property is slow
        self._just_restored = False
        self._all = [True] * len(streams)
        self._usual_inputs = {*self.observation_spec.keys(), *FLAGS, *POLICY_OUTPUTS}
        self._idle = np.zeros(self.spaces.agent_shape), False, False
        self._spare_flags: list[torch.Tensor] = []

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        if not self._just_restored:
            for stream in compress(self.streams, self._mask(tensordict, "_reset")):
                stream.reset()
        self._just_restored = False
        return self._start_of_step()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        after, _ = self._advance(tensordict.get("action"), self._mask(tensordict, "_step"))
        return unchecked_tensordict(after, self._batch)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Step, and reset the envs that are done. Return the transition and the next input."""
        # The collector's hot path. The generic version spends longer on bookkeeping for nested
        # keys than most simulators spend on physics, so it is kept for unusual inputs.
        entries = dict(tensordict.items())
        if not self._usual_inputs.issuperset(entries):
            generic: tuple[TensorDictBase, TensorDictBase]
            generic = super().step_and_maybe_reset(tensordict)
            return generic
        after, done = self._advance(entries["action"], self._all)
        set_unchecked(tensordict, "next", unchecked_tensordict(after, self._batch))
        if True not in done:
            del after["reward"]
            return tensordict, unchecked_tensordict(after, self._batch)
        for stream in compress(self.streams, done):
            stream.reset()
        return tensordict, self._start_of_step()

    def _advance(
        self, action: torch.Tensor, chosen: list[bool]
    ) -> tuple[dict[str, torch.Tensor], list[bool]]:
        """Step the chosen envs. Return the entries of `next`, and whether each env is done."""
        actions, streams = self._checked_actions(action), self.streams
        if type(streams[0]) is not EpisodeStream:  # other processes can step at once
            for index in compress(range(len(streams)), chosen):
                streams[index].prepare(actions[index, ...])
        rewards, terminated, truncated, done = [], [], [], []
        for index, stream in enumerate(streams):
            outcome = stream.step(actions[index, ...]) if chosen[index] else self._idle
            rewards.append(outcome[0])
            terminated.append(outcome[1])
            truncated.append(outcome[2])
            done.append(outcome[1] or outcome[2])
        if True in done:
            for stream, cut in compress(zip(streams, truncated, strict=True), done):
                self.finished_info.add(1, stream.final_info)
                if cut:
                    self._note_time_limit(stream.frames)
        after = self._observe()
        after["reward"] = self._tensor(np.array(rewards, np.float32)[..., None])
        after["done"] = self._flag(done)
        after["terminated"] = self._flag(terminated)
        after["truncated"] = self._flag(truncated)
        return after, done

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            for stream, own in zip(self.streams, env_seeds(seed, len(self.streams)), strict=True):
                stream.reseed(own)

    def episode_info(self, env: int) -> dict[str, float]:
        """Return `success` and the values of `--info` for the episode that an env ended last."""
        return self.streams[env].final_info

    def snapshot(self) -> list[dict[str, Any]]:
        """Return each env's episode in progress, for `restore`."""
        return [stream.snapshot() for stream in self.streams]

    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Replay the episodes of `snapshot`, which the next `reset` observes without ending.

        Returns:
            The envs that start a new episode instead: those that did not repeat themselves, or
            all of them if `replay` is false.
        """
        restarted = []
        for index, (stream, state) in enumerate(zip(self.streams, snapshot, strict=True)):
            if not (replay and stream.replay(state)):
                stream.skip(state)
                restarted.append(index)
        self._just_restored = True
        return restarted

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the simulators. Closing twice does no harm."""
        if not self.is_closed:
            for stream in self.streams:
                stream.close()
        self.is_closed = True

    def _mask(self, tensordict: TensorDictBase | None, key: str) -> list[bool]:
        mask = None if tensordict is None else tensordict.get(key, None)
        return self._all if mask is None else mask.reshape(-1).tolist()

    def _start_of_step(self) -> TensorDictBase:
        flags = {name: self._flag([]) for name in FLAGS}
        return unchecked_tensordict(self._observe() | flags, self._batch)

    def _observe(self) -> dict[str, torch.Tensor]:
        streams, entries = self.streams, {}
        for key in streams[0].entries:
            entries[key] = self._tensor(np.array([stream.entries[key] for stream in streams]))
        entries["is_init"] = self._flag([stream.frames == 0 for stream in streams])
        if self.spaces.costs:
            entries["cost"] = self._tensor(np.array([stream.cost for stream in streams]))
        return entries

    def _flag(self, values: list[bool]) -> torch.Tensor:
        if True in values:
            return self._tensor(np.array(values)[:, None])
        if not self._spare_flags:  # most flags are all false, and are cheaper made in bulk
            block = torch.zeros(_FLAGS_AT_ONCE, *self._batch, 1, dtype=torch.bool, device="cpu")
            self._spare_flags += block.unbind()
        return self._spare_flags.pop()

    def _tensor(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows if self._batch else rows[0])
