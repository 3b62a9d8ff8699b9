"""The tuned path: loss, gradients, optimiser and target update as one compiled graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from tdrl.errors import log
from tdrl.learners.compiler import CompileError, compile_graph, first_line
from tdrl.learners.eager import EagerLearner, Outcomes, named_tensors
from tdrl.learners.frozen import FrozenValues
from tdrl.learners.graph import Step, trace, undone
from tdrl.learners.update_rules import AdamRule, TargetRule, UntraceableError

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

    def _run(self, batches: TensorDictBase) -> Outcomes:
        if self.mode == "eager":
            return super()._run(batches)
        columns = {k: v for k, v in batches.items(True, True) if k != "td_error"}
        try:
            with self.team.rehearsal():
                program = self._program_for(columns, batches.shape[1:])
        except UntraceableError as error:
            self._settle_for("eager", str(error))
            return super()._run(batches)
        phases = [self._phase(self.updates + 1 + index) for index in range(len(batches))]
        self.updates += len(phases)
        return program.run(columns, phases)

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
        program = _Program(self, *self._rules, {k: v[0].clone() for k, v in columns.items()}, shape)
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

    run: Step = list
    names: list[str] = field(default_factory=list)
    has_gradient: list[bool] = field(default_factory=list)
    has_td_error: bool = False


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
        first = torch.from_numpy(adam.coefficients(everything)[0].copy())
        self._coefficients = first.to(adam.parameters[0].device)
        self._target_weight = self._coefficients.new_full((), 0.5)

        # An eager pass first: a fault of the loss itself is raised as it is, and whatever the
        # loss creates on first use exists before the trace.
        with undone(self._state()):
            learner._evaluate(TensorDict(inputs, shape), frozenset())
        cycle = math.lcm(learner.target_every, *learner.every.values())
        phases = dict.fromkeys(learner._phase(update) for update in range(1, cycle + 1))
        self._graphs = {phase: self._record(phase) for phase in phases}

    def run(self, columns: dict[Any, Tensor], phases: list[Phase]) -> Outcomes:
        graphs = [self._graphs[phase] for phase in phases]
        active = np.array([graph.has_gradient for graph in graphs])
        coefficients = torch.from_numpy(self._adam.coefficients(active))
        self._adam.count(active)
        destinations = [self._coefficients, *self._inputs.values()]
        sources = [coefficients.unbind(), *(column.unbind() for column in columns.values())]
        outputs = []
        # Adam's moments decay into denormal numbers at dead units, and those are very slow.
        torch.set_flush_denormal(True)
        try:
            for graph, phase, *data in zip(graphs, phases, *sources, strict=True):
                for destination, source in zip(destinations, data, strict=True):
                    destination.copy_(source)
                if phase[1]:
                    self._target_weight.fill_(self._targets.next_weight())
                outputs.append(graph.run())
        finally:
            torch.set_flush_denormal(False)
        pairs = list(zip(graphs, outputs, strict=True))
        terms = [dict(zip(graph.names, out[0].tolist(), strict=True)) for graph, out in pairs]
        return terms, [out[1] for graph, out in pairs if graph.has_td_error]

    def _state(self) -> list[Tensor]:
        adam = self._adam
        tensors = [*adam.parameters, *adam.means, *adam.squares]
        tensors += named_tensors(self._learner.loss).values()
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
        graph.names, graph.has_td_error = list(scalars), error is not None
        graph.has_gradient = [gradient is not None for gradient in gradients]
        return [torch.stack(list(scalars.values())), *([] if error is None else [error])]

    def _record(self, phase: Phase) -> _Graph:
        graph = _Graph()

        def eager() -> list[Tensor]:
            return self._step(phase, graph)

        try:
            with undone(self._state()):
                module, arguments = trace(eager, self._state())
            graph.run = lambda: module.forward(*arguments)
            faithful = self._agree(eager, graph.run)
        except Exception as error:
            raise UntraceableError(f"the loss cannot be traced ({first_line(error)})") from error
        if not faithful:
            raise UntraceableError(
                "its trace gave another result; the loss may use NumPy or Python's random numbers"
            )
        if self._learner.mode == "compiled":
            try:
                compiled = compile_graph(module, arguments)
                if not self._agree(graph.run, lambda: compiled(arguments)):
                    raise CompileError("the compiled code gave another result")
                graph.run = lambda: compiled(arguments)
            except CompileError as error:
                self._learner._settle_for("traced", str(error))
        return graph

    def _agree(self, first: Step, second: Step) -> bool:
        """Compare terms and gradients, on other data than the trace saw, which it may hold."""

        def outcome(step: Callable[[], list[Tensor]]) -> list[Tensor]:
            with undone(self._state()):
                for tensor in self._inputs.values():
                    if tensor.is_floating_point():
                        tensor.mul_(0.75)
                for mean in self._adam.means:
                    mean.zero_()
                terms = step()[0]
                return [*terms, torch.cat([mean.flatten() for mean in self._adam.means])]

        # Loose, since rounding can flip a ReLU. NaN passes, to be reported as a divergence.
        pairs = zip(outcome(first), outcome(second), strict=True)
        return not any((a - b).norm() > 1e-2 * a.norm() + 1e-3 for a, b in pairs)
