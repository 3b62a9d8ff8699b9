"""The tuned path: loss, gradients, optimiser and target update as one compiled graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from tdrl.errors import log
from tdrl.learners.eager import EagerLearner, Outcomes, named_tensors
from tdrl.learners.frozen import FrozenValues
from tdrl.learners.update_rules import AdamRule, TargetRule, UntraceableError
from tdrl.tracing.program import Program
from tdrl.tracing.series import Series
from tdrl.tracing.tape import Step, undone
from tdrl.tracing.toolchain import CompileError

Mode = Literal["compiled", "traced", "eager"]
# The terms that rest in an update, and whether the target updater steps.
Phase = tuple[frozenset[str], bool]


class TracedLearner(EagerLearner):
    """An `EagerLearner` that records its update once and then replays the record, compiled.

    `mode` is the fastest way that it may try. If it has to settle for a slower one it logs why,
    and `mode` and `reason` tell. A schedule must change a tensor in place or the optimiser's
    `param_groups`: a changed Python number is noticed, and ends the tracing.
    """

    def __init__(
        self,
        loss: LossModule,
        optimizer: torch.optim.Optimizer,
        target_updater: TargetNetUpdater | None = None,
        *,
        mode: Mode = "compiled",
        **options: Any,
    ) -> None:
        super().__init__(loss, optimizer, target_updater, **options)
        self.mode = mode
        self.reason: str | None = None
        self._frozen: FrozenValues
        self._programs: dict[tuple[Any, ...], _Program] = {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._programs.clear()  # they point at the optimiser's former tensors

    def _start(self, batches: TensorDictBase, background: bool) -> Callable[[], Outcomes]:
        if self.mode == "eager":
            return super()._start(batches, background)
        columns = {k: v for k, v in batches.items(True, True) if k != "td_error"}
        try:
            with self.team.rehearsal():
                program = self._program_for(columns, batches.shape[1:])
        except UntraceableError as error:
            self._settle_for("eager", str(error))
            return super()._start(batches, background)
        phases = [self._phase(self.updates + 1 + index) for index in range(len(batches))]
        self.updates += len(phases)
        return program.start(list(columns.values()), phases, background)

    def _phase(self, update: int) -> Phase:
        return self._resting(update), update % self.target_every == 0

    def _program_for(self, columns: dict[Any, Tensor], shape: torch.Size) -> "_Program":
        if not all(isinstance(column, Tensor) for column in columns.values()):
            raise UntraceableError("the batch holds something other than tensors")
        layout = tuple((key, column.shape[1:], column.dtype) for key, column in columns.items())
        if layout in self._programs:
            name = self._frozen.changed()
            if name is not None:
                raise UntraceableError(
                    f"{name} was assigned a new value; keep it in a tensor and change that in place"
                )
            return self._programs[layout]
        if len(self._programs) == _MAX_LAYOUTS:
            raise UntraceableError("the batches keep changing their shape")
        if not self._programs:
            self._rules = AdamRule(self.optimizer), TargetRule(self.target_updater)
        inputs = {k: v[0].clone(memory_format=torch.contiguous_format) for k, v in columns.items()}
        program = _Program(self, *self._rules, inputs, shape)
        self._programs[layout] = program
        moments = [self.optimizer.state[parameter] for parameter in self.parameters]
        self._frozen = FrozenValues(self.loss, [*moments, vars(self.optimizer)])
        return program

    def _settle_for(self, mode: Mode, reason: str) -> None:
        self.mode, self.reason = mode, reason
        how = "runs eagerly" if mode == "eager" else "is traced but not compiled"
        log.warning("The update %s, because %s.", how, reason)


_MAX_LAYOUTS = 4


@dataclass
class _Graph:
    """The update of one phase."""

    program: Program = field(init=False)
    names: list[str] = field(default_factory=list)
    has_gradient: list[bool] = field(default_factory=list)


class _Program:
    """A graph per phase for batches of one layout. They read their data from fixed tensors."""

    def __init__(
        self,
        learner: TracedLearner,
        adam: AdamRule,
        targets: TargetRule,
        inputs: dict[Any, Tensor],
        shape: torch.Size,
    ) -> None:
        self._learner, self._adam, self._targets = learner, adam, targets
        self._inputs, self._shape = inputs, shape
        everything = np.ones((1, len(adam.parameters)), bool)
        first = torch.from_numpy(adam.coefficients(everything)[0])
        self._coefficients = first.to(adam.parameters[0].device)
        self._target_weight = self._coefficients.new_full((), 0.5)

        # An eager pass first: a fault of the loss itself is raised as it is, and whatever the
        # loss creates on first use exists before the trace.
        with undone(self._state()):
            learner._evaluate(TensorDict(inputs, shape), frozenset())
        cycle = math.lcm(learner.target_every, *learner.every.values())
        phases = dict.fromkeys(learner._phase(update) for update in range(1, cycle + 1))
        self._graphs = {phase: self._record(phase) for phase in phases}
        fed = [self._coefficients, self._target_weight, *inputs.values()]
        self._series = Series([graph.program for graph in self._graphs.values()], fed)

    def start(
        self, columns: list[Tensor], phases: list[Phase], background: bool
    ) -> Callable[[], Outcomes]:
        graphs = [self._graphs[phase] for phase in phases]
        active = np.array([graph.has_gradient for graph in graphs])
        coefficients = self._adam.coefficients(active)
        self._adam.count(active)
        weights = np.array([p[1] and self._targets.next_weight() for p in phases], np.float32)
        data = [torch.from_numpy(coefficients), torch.from_numpy(weights), *columns]
        finish = self._series.start([graph.program for graph in graphs], data, background)

        def outcomes() -> Outcomes:
            outputs = finish()
            values = iter(
                torch.cat([terms for terms, *_ in outputs]).tolist()
            )  # one wait for a GPU
            terms = [{name: next(values) for name in graph.names} for graph in graphs]
            return terms, [error for _, *errors in outputs for error in errors]

        return outcomes

    def _state(self) -> list[Tensor]:
        adam = self._adam
        tensors = [*adam.parameters, *adam.means, *adam.squares]
        tensors += named_tensors(self._learner.loss).values()
        transform = self._learner.transform  # a policy's method, whose encoder may keep statistics
        owner = getattr(getattr(transform, "func", transform), "__self__", transform)
        tensors += owner.buffers() if isinstance(owner, nn.Module) else ()
        tensors += [self._coefficients, self._target_weight, *self._inputs.values()]
        return list({id(tensor): tensor for tensor in tensors}.values())

    def _step(self, phase: Phase, graph: _Graph) -> list[Tensor]:
        """The update that gets recorded. It also notes in `graph` what its outputs are."""
        learner, parameters = self._learner, self._adam.parameters
        total, scalars, error = learner._evaluate(TensorDict(self._inputs, self._shape), phase[0])
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        found = iter(torch.autograd.grad(total, trained, allow_unused=True))
        gradients = [next(found) if parameter.requires_grad else None for parameter in parameters]
        with torch.no_grad():
            gradients = learner.team.mean_gradients(gradients)
            if learner.max_grad_norm is not None:
                norm = torch.stack([g.square().sum() for g in gradients if g is not None]).sum()
                scale = (learner.max_grad_norm / (norm.sqrt() + 1e-6)).clamp(max=1)
                gradients = [None if g is None else g * scale for g in gradients]
            self._adam.apply(gradients, self._coefficients)
            if phase[1]:
                self._targets.apply(self._target_weight)
        graph.names = list(scalars)
        graph.has_gradient = [gradient is not None for gradient in gradients]
        return [torch.stack(list(scalars.values())), *([] if error is None else [error])]

    def _record(self, phase: Phase) -> _Graph:
        graph, problem = _Graph(), None
        step = partial(self._step, phase, graph)
        if self._learner.mode == "compiled":
            try:
                graph.program = self._checked(step, compiled=True)
                return graph
            except CompileError as error:
                problem = str(error)
        graph.program = self._checked(step, compiled=False)
        if problem is not None:
            self._learner._settle_for("traced", problem)
        return graph

    def _checked(self, step: Step, compiled: bool) -> Program:
        try:
            with undone(self._state()):
                program = Program(step, self._coefficients.device, compiled)
            faithful = self._agree(step, program.run)
        except CompileError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]}"
            if compiled:
                raise CompileError(f"compiling it failed ({cause})") from error
            raise UntraceableError(f"the loss cannot be traced ({cause})") from error
        if compiled and not faithful:
            raise CompileError("the compiled code gave another result")
        if not faithful:
            raise UntraceableError(
                "its trace gave another result; the loss may use NumPy or Python's random numbers"
            )
        return program

    def _agree(self, first: Step, second: Step) -> bool:
        """Compare terms and gradients, on other data than the trace saw, which it may hold."""

        def outcome(step: Step) -> list[Tensor]:
            with undone(self._state()):
                for tensor in self._inputs.values():
                    if tensor.is_floating_point():
                        tensor.mul_(0.75)
                for mean in self._adam.means:
                    mean.zero_()
                terms = step()[0].clone()
                return [*terms, torch.cat([mean.flatten() for mean in self._adam.means])]

        # Loose, since rounding can flip a ReLU. NaN passes, to be reported as a divergence.
        pairs = zip(outcome(first), outcome(second), strict=True)
        return not any((a - b).norm() > 1e-2 * a.norm() + 1e-3 for a, b in pairs)
