"""Sources in this process: TorchRL's collector with its part in a checkpoint, or none offline."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdrl.buffers import EpisodicBuffer
from tdrl.envs import FlatEnv
from tdrl.envs.stock.progress import lossy_transforms, restore_progress, save_progress
from tdrl.errors import log
from tdrl.internals.envs import carrier_of, counters_of, set_counters, skip_tidying
from tdrl.modules import Explorer


# A collector tries its policy once, and that must draw the same numbers in any caller's mode.
@set_exploration_type(ExplorationType.RANDOM, thread_local=True)
def make_collector(env: EnvBase, policy: nn.Module, steps_per_batch: int) -> Collector:
    """Build a stock `Collector`, without the bookkeeping that a buffer does not need.

    Its batches have the shape [envs, steps_per_batch]. It yields the same TensorDict each time,
    so clone a batch to keep it.
    """
    collector = Collector(
        env,
        policy,
        frames_per_batch=env.batch_size.numel() * steps_per_batch,
        track_traj_ids=False,
        trust_policy=True,
        return_same_td=True,
        auto_register_policy_transforms=False,
    )
    if isinstance(policy, Explorer):
        collector.pre_collect_hook = partial(policy.begin_rollout, steps_per_batch)
    skip_tidying(collector, clear_devices=not isinstance(env, FlatEnv))
    return collector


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
        counters = counters_of(self._collector)
        return state | {"counters": counters} if counters else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the saved episodes where that is exact, and note the others in `restarted`."""
        counters = state.get("counters", {})
        set_counters(self._collector, counters)
        self.restarted = restore_progress(self._env, state, self._reset, not state["failed"])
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
