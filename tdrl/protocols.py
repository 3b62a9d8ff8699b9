"""The interfaces between the parts of a training loop.

They are small on purpose, and TorchRL's own collectors and buffers meet them. Each says what else a
part may offer. A loop does without it, and says once what that costs.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from tensordict import TensorDictBase

Schedule = Callable[[float], None]
"""A loop calls it before each batch with the share of the run that is done. It keeps no state."""

AUTORESET = "is_autoreset"
"""Marks a batch's steps that are no transitions, since the env reset itself in them.

One that begins an episode was spent on the reset. Any other was played and ends its episode, but
the observation that it led to is unknown.
"""


@runtime_checkable
class Stateful(Protocol):
    """A part that can join a checkpoint, such as a module, an optimiser or a scheduler."""

    def state_dict(self) -> Mapping[str, Any]:
        """Return the state, made of tensors, arrays, numbers, text and Python's containers."""

    def load_state_dict(self, state: Any, /) -> object:
        """Take over a state that `state_dict` returned."""


@runtime_checkable
class Source(Protocol):
    """Where experience comes from: a TorchRL collector, or any iterable of batches.

    It may also have `update_policy_weights_()`, which is called when the policy has changed, and
    `metrics()`, whose values join each row of the log. It resumes exactly if it is `Stateful`.
    """

    def __iter__(self) -> Iterator["TensorDictBase"]:
        """Yield consecutive steps of shape [time] or [envs, time], as TorchRL lays them out."""


@runtime_checkable
class Replay(Protocol):
    """Where an off-policy loop stores steps and samples them: a replay buffer, or its like.

    It is faster if `sample` also takes a shape, (updates, batch size). If it has
    `update_tensordict_priority(batch)`, it gets each batch back with the loss's `td_error`. It
    resumes exactly if it is `Stateful`.
    """

    def extend(self, batch: "TensorDictBase", /) -> object:
        """Store a batch of the source. The source may overwrite that batch afterwards."""

    def sample(self, batch_size: Any, /) -> "TensorDictBase":
        """Return the rows for one update, of shape [batch_size]."""


@runtime_checkable
class Learner(Protocol):
    """What an off-policy loop makes its updates with, such as a `TracedLearner` of any loss.

    It is faster if it has `update_many(batches)`, for shape [updates, batch size]. With
    `start(batches)`, which returns a function that completes `update_many`, it can learn while the
    source collects. Its `loss` gives the value diagnostic. It resumes exactly if it is `Stateful`.
    """

    def update(self, batch: "TensorDictBase", /) -> Mapping[str, float]:
        """Make one update from rows of shape [batch size], and return the values to log."""


@runtime_checkable
class RolloutLearner(Protocol):
    """What an on-policy loop learns with, such as an `EpochLearner` of any loss."""

    def learn(self, rollout: "TensorDictBase", /) -> Mapping[str, float]:
        """Learn from consecutive steps, [time] or [envs, time], and return the values to log."""


class RunView(Protocol):
    """What an observer has of a `Run`, whose members these are."""

    config: Any
    agent: Any
    policy: Any
    metrics: Any
    team: Any
    latest_batches: list["TensorDictBase"]

    @property
    def step(self) -> int: ...
    @property
    def done(self) -> bool: ...
    @property
    def path(self) -> Path: ...
    @property
    def rank(self) -> int: ...
    def due(self, period: int) -> bool: ...
    def stop(self) -> None: ...
    def save(self) -> None: ...
    def request_checkpoint(self) -> None: ...
    def notify(self, event: str, *details: Any) -> None: ...


class Observer:
    """Watches a run. Override the methods that you need; each does nothing here.

    An observer can log with `run.metrics.record`, and end the run with `run.stop`. The loss and
    the learner are in `run.agent`. If it is `Stateful`, it joins the checkpoint.
    """

    def on_start(self, run: RunView) -> None:
        """The parts are ready, and a resumed run has restored them."""

    def on_batch(self, run: RunView, batch: "TensorDictBase") -> None:
        """A batch was collected, and is not yet stored. Clone it to keep it."""

    def on_step(self, run: RunView) -> None:
        """The batch was learned from, and `run.step` counts it. `run.due` tells what is due."""

    def before_row(self, run: RunView) -> None:
        """A row of the log is about to be written, and takes what is recorded now."""

    def on_row(self, run: RunView, row: Mapping[str, Any]) -> None:
        """A row was written to `metrics.jsonl`."""

    def on_checkpoint(self, run: RunView) -> None:
        """The checkpoint and the policy were saved."""

    def on_video(self, run: RunView, path: Path) -> None:
        """A video of the policy was written to `path`."""

    def on_finish(self, run: RunView) -> None:
        """The loop has ended in good order."""

    def on_close(self, run: RunView) -> None:
        """The run is over, in whatever way. It is called if `on_start` has returned."""
