"""TorchRL's synchronous collector: lean settings for it, and its part in a checkpoint."""

from typing import Any

from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from tdrl.buffers import EpisodicBuffer
from tdrl.errors import log


def make_collector(env: EnvBase, policy: nn.Module, steps_per_batch: int) -> Collector:
    """A stock `Collector` of [envs, steps_per_batch] batches, less what a buffer does not need.

    It yields the same TensorDict each time, so clone a batch to keep it.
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
    collector._exclude_private_keys = False  # it searches every batch, and a buffer skips them
    return collector


class CollectorState:
    """Saves the episodes in progress, which `Collector.state_dict` would restart."""

    def __init__(self, collector: Collector, buffer: EpisodicBuffer | None) -> None:
        self._collector = collector
        self._env = collector.env  # a collector lets go of it on an error
        self._buffer = buffer
        self.failed = False
        """Set when the env has broken off in the middle of a batch."""
        self.restarted: list[int] = []
        """The envs whose episodes the last `load_state_dict` had to give up."""

    def state_dict(self) -> dict[str, Any]:
        snapshot = getattr(self._env, "snapshot", None)
        return {"episodes": snapshot and snapshot(), "failed": self.failed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        env = self._env
        if state["episodes"] is None:
            self.restarted = list(range(env.batch_size.numel()))
        else:
            self.restarted = env.restore(state["episodes"], replay=not state["failed"])
        self._collector.reset()
        if self.restarted:
            if self._buffer is not None:
                self._buffer.end_episodes(self.restarted)
            log.warning(
                "The episode in progress cannot be replayed in %d of %d envs. It was closed as "
                "truncated, and the run goes on with a new one.",
                len(self.restarted),
                env.batch_size.numel(),
            )
