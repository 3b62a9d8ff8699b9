"""Driving a source of batches: its policy's weights, its metrics, its state and its end."""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from tdrl.buffers import EpisodicBuffer
from tdrl.collectors.local import CollectorState
from tdrl.errors import EnvError, log
from tdrl.modules import Explorer
from tdrl.protocols import Observer, RunView, Stateful
from tdrl.randomness import derive_seed
from tdrl.training.workers import stop_workers

RESTART_STREAM = 8  # a branch of the run's seed


class SourceDriver(Observer):
    """Drives any `Source` for a run, with whichever of the optional methods it has.

    Attributes:
        batch_steps: The steps in a batch, or 0 if that is not known beforehand.
        restarted: The envs whose episodes a resumed run had to give up; None for all of them.
    """

    can_overlap = False
    """Whether it collects in this process, so that updates can be made meanwhile."""

    def __init__(self, source: Any, buffer: EpisodicBuffer | None) -> None:
        self.source, self.buffer = source, buffer
        self.batch_steps: int = getattr(source, "requested_frames_per_batch", 0)
        self.restarted: list[int] | None = []

    def next(self, batches: Iterator[TensorDictBase]) -> TensorDictBase | None:
        """Return the next batch of the source's iterator, or None if it has run out."""
        return next(batches, None)

    def share_policy(self) -> None:
        """Let the source act with the policy as it is now."""
        if hasattr(self.source, "update_policy_weights_"):
            self.source.update_policy_weights_()

    @property
    def waiting(self) -> int:
        """The steps that a plant has taken ahead of the loop, for which the run's end waits."""
        return 0

    def halt(self) -> None:
        """Stop taking steps ahead of the loop."""

    def rescue(self) -> int | None:
        """After a failure, store a plant's last steps, and return the step that it has reached."""
        return None

    def affordable(self, updates: int) -> int:
        """Return how many of the updates that a batch has earned there is time for."""
        return updates

    def on_start(self, run: RunView) -> None:
        if self.source is not None and not self.is_stateful():
            log.warning(
                f"The episodes of a {type(self.source).__name__} cannot be saved, so resuming is "
                "not exact: those in progress are closed as truncated, and new ones begin."
            )

    def before_row(self, run: RunView) -> None:
        if callable(getattr(type(self.source), "metrics", None)):
            run.metrics.record({f"source/{k}": v for k, v in self.source.metrics().items()})

    def is_stateful(self) -> bool:
        """Tell whether a resumed source goes on where it was."""
        return isinstance(self.source, Stateful)

    def state_dict(self) -> Any:
        """Return the source's state, or None if it has none."""
        return self.source.state_dict() if self.is_stateful() else None

    def load_state_dict(self, state: Any) -> None:
        """Restore the source, or else close the episodes that it had in progress."""
        if state is not None:
            self.source.load_state_dict(state)
        elif self.source is not None:
            self._restart_all()

    def _restart_all(self) -> None:
        self.restarted = None
        if self.buffer is not None:
            self.buffer.end_episodes()


class LocalDriver(SourceDriver):
    """Drives a collector that steps its env in this process."""

    def __init__(self, source: Any, buffer: EpisodicBuffer | None, policy: nn.Module) -> None:
        super().__init__(source, buffer)
        self._state = CollectorState(source, buffer)
        acting = getattr(source, "policy", None)
        is_module = isinstance(acting, nn.Module)
        self._has_copy = is_module and _addresses(acting).isdisjoint(_addresses(policy))

    def next(self, batches: Iterator[TensorDictBase]) -> TensorDictBase | None:
        try:
            return super().next(batches)
        except EnvError:
            self._state.failed = True
            raise

    def share_policy(self) -> None:
        if self._has_copy:  # as when it acts on another device
            super().share_policy()

    def is_stateful(self) -> bool:
        return True

    def state_dict(self) -> Any:
        return self._state.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._state.load_state_dict(state)
        self.restarted = self._state.restarted


class ProcessDriver(SourceDriver):
    """Drives a `MultiSyncCollector`, whose envs are out of reach in processes of their own."""

    def __init__(self, source: Any, buffer: EpisodicBuffer | None, seed: int) -> None:
        super().__init__(source, buffer)
        self._seed = seed
        if isinstance(source.policy, Explorer):  # its workers would all write to the same noise
            for path, value in source.policy.strategy.named_buffers("policy.strategy"):
                owner, _, name = path.rpartition(".")
                own = [(name, value.clone()) for _ in range(source.num_workers)]
                source.map_fn(f"{owner}.__setattr__", own)

    def share_policy(self) -> None:
        super().share_policy()
        policy = self.source.policy
        for name in ("step", "warming_up") if isinstance(policy, Explorer) else ():
            setting = [(name, getattr(policy, name))] * self.source.num_workers
            self.source.map_fn("policy.__setattr__", setting)  # they are not among its weights

    def is_stateful(self) -> bool:
        return False

    def state_dict(self) -> Any:
        return {"frames": self.source.state_dict()["frames"]}

    def load_state_dict(self, state: Any) -> None:
        # The counts end `init_random_frames`, and a new seed keeps episodes from being repeated.
        own = self.source.state_dict()
        for counts in (own, *(own[f"worker{n}"] for n in range(self.source.num_workers))):
            counts["frames"] = state["frames"] if state else 0
        self.source.load_state_dict(own)
        self.source.set_seed(derive_seed(self._seed, RESTART_STREAM, own["frames"]))
        self._restart_all()


class WorkerDriver(SourceDriver):
    """Drives a `RabbitMQCollector`."""

    _is_saved = False

    def on_start(self, run: RunView) -> None:
        self.source.commits_when_due = run.team.size == 1  # ranks save only together

    def on_step(self, run: RunView) -> None:
        if not self.source.commits_when_due and self.source.commit_is_due:
            run.request_checkpoint()

    def on_checkpoint(self, run: RunView) -> None:
        self._is_saved = not self.source.commits_when_due

    def next(self, batches: Iterator[TensorDictBase]) -> TensorDictBase | None:
        if self._is_saved:  # only now have all ranks saved, so that none goes back
            self.source.acknowledge(commit=False)
            self._is_saved = False
        return super().next(batches)

    def before_row(self, run: RunView) -> None:
        run.metrics.record({f"workers/{k}": v for k, v in self.source.metrics().items()})

    def on_finish(self, run: RunView) -> None:
        stop_workers(self.source, self.buffer, run.save)


def _addresses(module: Any) -> set[int]:
    return {parameter.data_ptr() for parameter in module.parameters()}
