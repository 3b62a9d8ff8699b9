"""The fast learner: loss, gradients, optimiser and target update as one compiled graph."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Literal, get_args

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from tdrl.errors import TdrlError, log
from tdrl.learners.eager import EagerLearner, Outcomes
from tdrl.learners.recorded import RecordedUpdate, Rules
from tdrl.learners.update_rules import AdamRule, TargetRule
from tdrl.tracing.precision import Precision, compiling_in
from tdrl.tracing.rehearsal import Rehearsal
from tdrl.tracing.series import FailedCheckError, StaleError
from tdrl.tracing.tape import UntraceableError
from tdrl.tracing.toolchain import CompileError
from tdrl.tracing.traces import Traces

Mode = Literal["compiled", "traced", "eager"]


class TracedLearner(EagerLearner):
    """An `EagerLearner` that records its update and then replays the record, compiled.

    Whatever is changed between updates, it ends where the eager learner would, up to rounding.
    Before each block it checks all that its trace depends on, and traces again if that changed.
    While no trace can stand for the update it runs in a slower mode, and logs the cause once.

    Args:
        mode: The fastest way that it may try.
        precision: Of the factors of wide products, where a CPU has bfloat16 and they are compiled.
            By default it follows `torch.set_float32_matmul_precision`, whose "medium" is bfloat16.
        **options: Those of `EagerLearner`.

    Attributes:
        reason: Why the latest block ran in a slower mode than that, if it did.
    """

    def __init__(
        self,
        loss: LossModule,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        target_updater: TargetNetUpdater | None = None,
        *,
        mode: Mode = "compiled",
        precision: Precision | None = None,
        **options: Any,
    ) -> None:
        super().__init__(loss, optimizer, target_updater, **options)
        self.mode, self.precision = mode, precision
        self.reason: str | None = None
        self._traces: Traces[RecordedUpdate] = Traces()
        self._adam: AdamRule | None = None
        self._logged: set[str] = set()
        self._unfinished = False

    @property
    def mode(self) -> Mode:
        """How the latest block ran. Setting it gives the fastest way that later ones may try."""
        return self._mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        if mode not in get_args(Mode):
            raise TdrlError(f"A learner's mode is compiled, traced or eager, not {mode!r}.")
        self._mode = self._fastest = mode
        self._trace: RecordedUpdate | None = None
        self.reason = None

    def explain(self) -> str:
        """Return the mode and its reason, what the trace is specialised on, and what torch does."""
        trace, traces = self._trace, self._traces
        lines = [f"Mode: {self.mode}" + (f", because {self.reason}." if self.reason else ".")]
        if trace is None or traces.snapshot is None:
            if self.mode != "eager":
                lines.append("Nothing is traced until the next update.")
            return "\n".join(lines)
        shape, _, _, *entries = traces.roots["the batch's layout"]
        entries = [f"{path}{key} {list(size)} {kind}" for path, key, size, kind in entries if kind]
        variables = sorted(
            {name for (_, name), own in traces.reads.variables.items() if name in own}
        )
        ops = Counter(str(op) for program in trace.programs for op in program.through_torch)
        latest = f"; the last change was to {traces.cause}" if traces.cause else ""
        lines += [
            f"Specialised on batches of shape {list(shape)}: {', '.join(entries)}.",
            f"Specialised on {len(traces.snapshot.tokens):,} Python values and tensor layouts, "
            f"reached from the loss, the transform, the optimiser and the updater, and from the "
            f"globals {', '.join(variables) or '(none)'}.",
            f"Traces made: {traces.made}{latest}.",
            f"Through torch: {', '.join(f'{op} x{n}' for op, n in ops.items()) or 'nothing'}.",
            f"Learns in the background: {'yes' if trace.can_overlap else 'no'}.",
        ]
        return "\n".join(lines)

    def _start(self, batches: TensorDictBase, background: bool) -> Callable[[], Outcomes]:
        if self._unfinished:
            raise RuntimeError("The updates that were started before have not been completed.")
        count = len(batches)
        if not background:
            return partial(self._run, batches, count)
        # So that the check need not hold the other core up, the last trace starts before it.
        guess, generator = self._trace, torch.get_rng_state()
        trace, columns, rules = self._find(batches, count, guess)
        if trace is None or not trace.can_overlap:
            return partial(self._run, batches)
        numbers, finish = self._numbers(rules, count), trace.start(columns, count, rules, True)
        if trace is guess and not self._traces.is_current():
            with suppress(StaleError):
                finish(False)
            torch.set_rng_state(generator)
            self._trace = None
            return self._start(batches, background)
        drawn, self._unfinished = torch.get_rng_state(), True

        def outcomes() -> Outcomes:
            self._unfinished = False
            try:
                now = self._numbers(self._set_roots()[0], count)
                return finish(now == numbers and self._traces.is_current())
            except StaleError:  # made now, the updates see the change just as eager ones do
                if torch.equal(drawn, torch.get_rng_state()):
                    torch.set_rng_state(generator)
                return self._run(batches)

        return outcomes

    def _run(self, batches: TensorDictBase, uncounted: int = 0) -> Outcomes:
        trace, columns, rules = self._find(batches, uncounted)
        if trace is None:
            return super()._run(batches)
        if not trace.is_whole and len(batches) > 1:  # each `step` may change anything
            rows = [self._run(batches[row : row + 1]) for row in range(len(batches))]
            names, values, errors = zip(*rows, strict=True)
            priorities = None if any(each is None for each in errors) else torch.cat(errors)
            return list(chain(*names)), list(chain(*values)), priorities
        rewind = _generator_saved(trace.device) if trace.can_fail else lambda: None
        try:
            outcomes = trace.start(columns, len(batches), rules)()
        except FailedCheckError:
            rewind()
            self._traces.discard("a value that it branches on")
            outcomes = super()._run(batches)
            self._trace = None
            self._slow_down("eager", "runs eagerly", "a value that it branches on has changed")
            return outcomes
        if not trace.is_whole:
            self._step()
        return outcomes

    def _find(
        self, batches: TensorDictBase, uncounted: int, guess: RecordedUpdate | None = None
    ) -> tuple[RecordedUpdate | None, list[Tensor], Rules | None]:
        """The trace for these batches as things are now, with its data and its rules.

        The `guess` is returned unchecked if it can at least be run on copies without harm.
        """
        if self.precision not in (None, "float32", "bfloat16"):
            raise TdrlError(f"A precision is float32 or bfloat16, not {self.precision!r:.60}.")
        self._trace = None
        if self._fastest == "eager" or not len(batches):
            return None, [], None
        rules, stepping = self._set_roots()
        try:
            if batches.get(self._priority_key(), None) is not None:
                batches = batches.exclude(self._priority_key())
            layout, columns = _layout(batches)
            self._traces.set("the batch's layout", layout)
            if guess and guess.can_overlap and self._traces.has_same_roots():
                self._traces.count(uncounted)
                trace = self._trace = guess
            else:
                make = partial(self._record, batches, rules)
                device = self._traces.roots["parameters"][0].device
                trace = self._trace = self._traces.find(make, device, uncounted)
        except UntraceableError as error:
            self._slow_down("eager", "runs eagerly", str(error))
            return None, [], None
        if stepping is not None:
            how = "is traced up to the gradients, and then calls step"
            self._slow_down("traced", how, stepping)
        elif trace.not_compiled is not None:
            self._slow_down("traced", "is traced but not compiled", trace.not_compiled)
        else:
            self._mode, self.reason = self._fastest, None
        return trace, columns, rules

    def _set_roots(self) -> tuple[Rules | None, str | None]:
        """Tell the traces all that the update starts from. Return its rules, or why not."""
        traces, rules, reason = self._traces, None, None
        state: tuple[Any, ...]
        try:
            if self._adam is None:
                self._adam = AdamRule(self.optimizer)
            self._adam.optimizer = self.optimizer
            self._adam.refresh()
            rules = adam, targets = self._adam, TargetRule(self.target_updater)
            state = (adam.means, adam.squares, *targets.tensors())
        except UntraceableError as error:
            state, reason = (None,) * 4, str(error)
        traces.roots.update(loss=self.loss, transform=self.transform)
        names = "exp_avg", "exp_avg_sq", "targets", "sources"
        traces.roots.update(zip(names, state, strict=True))
        parameters = traces.roots.setdefault("parameters", [])
        parameters[:] = self.parameters
        traces.set("the optimiser's parameters", tuple(map(id, parameters)))
        periods = tuple(self.every.items()), self.target_every
        kinds = self._fastest, type(self.target_updater), self.max_grad_norm is None, self.team.size
        traces.set("the precision", self.precision)
        traces.set("the learner's options", (*periods, *kinds, rules and rules[0].decays))
        return rules, reason

    def _numbers(self, rules: Rules | None, count: int) -> Hashable:
        """What the next `count` updates are fed, beside their batches."""
        if rules is None:
            return None
        return rules[0].numbers, tuple(rules[1].weights(count)), self.max_grad_norm, self.updates

    def _record(
        self, batches: TensorDictBase, rules: Rules | None, rehearsal: Rehearsal
    ) -> RecordedUpdate:
        example = batches[0].apply(lambda x: x.clone(memory_format=torch.contiguous_format))
        record = partial(RecordedUpdate, self, rehearsal, example, rules)
        with self.team.rehearsal(), compiling_in(self.precision):
            try:
                return record(compiled=self._fastest == "compiled")
            except CompileError as error:
                trace = record(compiled=False)
                trace.not_compiled = str(error)
                return trace

    def _slow_down(self, mode: Mode, how: str, reason: str) -> None:
        self._mode, self.reason = mode, reason
        if reason not in self._logged:
            self._logged.add(reason)
            log.warning("The update %s, because %s.", how, reason)


def _layout(batches: TensorDictBase) -> tuple[Hashable, list[Tensor]]:
    """All about a block of batches but its length and its values, and its tensors."""
    if type(batches) is not TensorDict:
        raise UntraceableError(f"the batch is a {type(batches).__name__}, not a TensorDict")
    entries: list[Hashable] = []
    columns: list[Tensor] = []
    _add_entries(batches, "", entries, columns)
    return (batches.batch_size[1:], tuple(batches.names[1:]), batches.device, *entries), columns


def _add_entries(nest: Any, path: str, entries: list[Hashable], columns: list[Tensor]) -> None:
    for key, value in nest.items():  # with `include_nested` it takes three times as long
        if type(value) is TensorDict:
            _add_entries(value, f"{path}{key}.", entries, columns)
            entries.append((path, key, value.batch_size[1:], None))
        elif isinstance(value, Tensor) and not (value.requires_grad or value.is_nested):
            entries.append((path, key, value.shape[1:], value.dtype))
            columns.append(value)
        else:
            raise UntraceableError(f"the batch's {path}{key} is not a plain tensor")


def _generator_saved(device: torch.device) -> Callable[[], None]:
    """A function that sets the generator of `device` back to its present state."""
    if device.type == "cpu":
        return partial(torch.set_rng_state, torch.get_rng_state())
    backend: Any = torch.get_device_module(device)
    return partial(backend.set_rng_state, backend.get_rng_state(device), device)
