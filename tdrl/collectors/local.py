"""Sources in this process: TorchRL's collector with its part in a checkpoint, or none offline."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdrl.buffers import EpisodicBuffer
from tdrl.envs import FlatEnv
from tdrl.envs.stock.progress import lossy_transforms, restore_progress, save_progress
from tdrl.errors import log
from tdrl.internals.envs import (
    LazyCarrier,
    carrier_of,
    counters_of,
    empty_batch_of,
    set_counters,
    skip_tidying,
    unchecked_tensordict,
)
from tdrl.internals.layers import is_plain_call
from tdrl.modules import Explorer
from tdrl.protocols import AUTORESET

# What the loop on arrays stands for, unless a subclass or a patch has taken its place.
_ACT, _STEP = Explorer.forward, FlatEnv.step_and_maybe_reset


# A collector tries its policy once, and that must draw the same numbers in any caller's mode.
@set_exploration_type(ExplorationType.RANDOM, thread_local=True)
def make_collector(env: EnvBase, policy: nn.Module, steps_per_batch: int) -> Collector:
    """Build a `Collector` without the bookkeeping that a buffer does not need.

    Its batches have the shape [envs, steps_per_batch]. Each overwrites the tensors of the one
    before, so clone a batch to keep it. If an `Explorer` and the simulators of an env from
    `make_env` are both on a GPU, the env is moved there, and the batches stay there.
    """
    if isinstance(env, FlatEnv) and env.episodes.batch.on_gpu and isinstance(policy, Explorer):
        weight = next(policy.parameters(), None)
        if weight is not None and not weight.is_cpu:
            env.to(weight.device)
    if isinstance(env, FlatEnv) and _could_have_collected(env.played, policy, steps_per_batch):
        env.go_on()
    collector = LocalCollector(
        env,
        policy,
        frames_per_batch=env.batch_size.numel() * steps_per_batch,
        track_traj_ids=False,
        trust_policy=True,
        return_same_td=True,
        no_cuda_sync=True,  # or it changes to a CUDA stream that waits for nothing made before it
        auto_register_policy_transforms=False,
    )
    skip_tidying(collector, clear_devices=not isinstance(env, FlatEnv))
    return collector


class LocalCollector(LazyCarrier, Collector):
    """The `Collector` of `make_collector`.

    An `Explorer` and a batch from `make_env` both work on arrays. Between those two it passes
    arrays, and writes them straight into the batch: TensorDicts for each step would take longer
    than most simulators do. The batches are those of a stock `Collector`.

    The first batches are the steps that the env has `played` ahead, if there are any.
    """

    _columns: "_Columns | None" = None

    def rollout(self) -> TensorDictBase:
        """Collect one batch."""
        if isinstance(self.env, FlatEnv) and (played := self.env.played) is not None:
            count = self.frames_per_batch
            self.env.played = played[:, count:] if played.shape[1] > count else None
            self.drop_carrier(self.requested_frames_per_batch)
            return played[:, :count].clone().refine_names(None, "time")
        if isinstance(self.env, FlatEnv) and self.env.fault is not None:
            raise self.env.fault
        if (columns := self._columns_to_fill()) is None:
            if _is_plain(self.policy):  # other code may change the networks at any step
                self.policy.begin_rollout(self.frames_per_batch)
            return super().rollout()
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        env, simulators = self.env, self.env.episodes.batch
        root, none = columns.root, simulators.none
        self.drop_carrier(self.requested_frames_per_batch)
        for column in columns.flags:  # few are set, and only those are written below
            column.fill(False)
        with torch.set_grad_enabled(False), set_exploration_type(self.exploration_type):
            now = env.present()
            act = self.policy.on_arrays(now)
            for time in range(self.frames_per_batch):
                chosen = act(now)
                for key, column in columns.inputs:
                    if (values := now[key]) is not none:
                        column[time] = values
                for key, values in chosen.items():
                    root[key][time] = values
                now = env.advance(chosen["action"])
                for key, column in columns.outcomes:
                    if (values := now[key]) is not none:
                        column[time] = values
                if simulators.unseen is not none:
                    root[AUTORESET][time] = simulators.unseen
                if now["done"] is not none and env.reset_ended(now):
                    now = env.present()
        return columns.batch()

    def make_carrier(self) -> TensorDictBase:
        carrier: TensorDictBase = self.env.start_of_step()
        return carrier

    def _columns_to_fill(self) -> "_Columns | None":
        """Return None unless the env, the policy and the options all allow for arrays."""
        env, policy = self.env, self.policy
        if not (
            _is_plain(policy)
            and getattr(env.step_and_maybe_reset, "__func__", None) is _STEP
            and len(env.batch_size) == 1
            and env.gpu is None
            and not (self.reset_at_each_iter or self.init_random_frames > 0)
            and self.interruptor is self.replay_buffer is None
        ):
            return None
        if self._columns is None or self._columns.have_moved():
            self._columns = _Columns(empty_batch_of(self))
        return self._columns if self._columns.root.keys() >= set(policy.out_keys) else None


def _is_plain(policy: Any) -> bool:
    return type(policy) is Explorer and Explorer.forward is _ACT and is_plain_call(policy)


def _could_have_collected(played: TensorDictBase | None, policy: Any, length: int) -> bool:
    """Whether random steps are what this policy's warm-up would give, in whole batches."""
    if played is None or played.shape[1] % length or not _is_plain(policy):
        return False
    is_uniform = policy.policy.module.actor.random_action.__module__.startswith("tdrl.")
    return bool(is_uniform and policy.carry is None and policy.out_keys == ["action"])


class _Columns:
    """The tensors of a batch, [envs, time], and views of them with time first."""

    def __init__(self, batch: TensorDictBase) -> None:
        self._shape, self._next = batch.shape, dict(batch["next"].items())
        self._root = {key: x for key, x in batch.items() if isinstance(x, Tensor)}
        self.root = {key: x.numpy().swapaxes(0, 1) for key, x in self._root.items()}
        self.inputs = [(key, x) for key, x in self.root.items() if key in self._next]
        self.outcomes = [(key, x.numpy().swapaxes(0, 1)) for key, x in self._next.items()]
        self.flags = [x for _, x in self.inputs + self.outcomes if x.dtype == bool]
        self._tensors = [*self._root.values(), *self._next.values()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def have_moved(self) -> bool:
        """Tell whether the views are void, as after `share_memory_`."""
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def batch(self) -> TensorDictBase:
        """Return the tensors in a new TensorDict, to which its receiver may do anything."""
        after = unchecked_tensordict(self._next, self._shape, [None, "time"])
        return unchecked_tensordict(self._root | {"next": after}, self._shape, [None, "time"])


class CollectorState:
    """Saves a `Collector`'s episodes in progress, which its own `state_dict` would restart.

    They go on exactly if the env is from `make_env` and any transforms around it are known to be
    saved whole. Otherwise loading starts new episodes, and says so.

    Args:
        collector: A stock `Collector` over any env.
        buffer: Where its steps go. Episodes that are given up are closed there as truncated.
    """

    def __init__(self, collector: Collector, buffer: EpisodicBuffer | None) -> None:
        self._collector = collector
        self._env = collector.env  # a collector lets go of it on an error
        self._buffer = buffer
        self.failed = False
        """Set when the env has broken off in the middle of a batch."""
        self.restarted: list[int] = []
        """The envs whose episodes the last `load_state_dict` had to give up."""

    def state_dict(self) -> dict[str, Any]:
        """Return the episodes in progress, and the state of any transforms."""
        state = save_progress(self._env, carrier_of(self._collector)) | {"failed": self.failed}
        if isinstance(self._env, FlatEnv) and self._env.played is not None:
            state["played"] = self._env.played.clone()
        if isinstance(self._env, FlatEnv) and self._env.fault is not None:
            state["failed"] = True
        counters = counters_of(self._collector)
        return state | {"counters": counters} if counters else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the saved episodes where that is exact, and note the others in `restarted`."""
        counters = state.get("counters", {})
        set_counters(self._collector, counters)
        self.restarted = restore_progress(self._env, state, self._reset, not state["failed"])
        if (played := state.get("played")) is not None:
            for flag in ("done", "truncated"):  # those that restart do so after these steps
                played["next", flag][self.restarted, -1] = True
            self._env.played, self.restarted = played, []
        if not self.restarted:
            set_counters(self._collector, counters)  # the reset has drawn trajectory ids
            return
        if self._buffer is not None:
            self._buffer.end_episodes(self.restarted)
        lossy = ", ".join(lossy_transforms(self._env)) if state["episodes"] else ""
        log.warning(
            "The episode in progress cannot be replayed in %d of %d envs%s. It was closed as "
            "truncated, and the run goes on with a new one: these episodes restart.",
            len(self.restarted),
            self._env.batch_size.numel(),
            lossy and f", since {lossy} may remember more than a checkpoint holds",
        )

    def _reset(self) -> TensorDictBase:
        self._collector.reset()
        return carrier_of(self._collector)


class NoCollection:
    """Yields batches of shape [steps_per_batch] with no entries, which only advance the loop."""

    def __init__(self, steps_per_batch: int) -> None:
        self.steps_per_batch = steps_per_batch

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield TensorDict(batch_size=[self.steps_per_batch])
