"""One trace of a learner's update: a program for each phase, and what they are fed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import torch
from tensordict import TensorDictBase
from torch import Tensor, UntypedStorage

from tdrl.internals.compiler import outside_the_recording
from tdrl.learners.eager import EagerLearner, Outcomes
from tdrl.learners.terms import leaves_of
from tdrl.learners.update_rules import AdamRule, TargetRule
from tdrl.tracing.program import Program
from tdrl.tracing.rehearsal import Rehearsal
from tdrl.tracing.series import Series
from tdrl.tracing.tape import UntraceableError

# The terms that rest in an update, and whether the target updater steps.
Phase = tuple[frozenset[str], bool]
Rules = tuple[AdamRule, TargetRule]


@dataclass
class _Graph:
    """The update of one phase.

    Its outputs are the terms, any priorities, the gradients, and if it clips them, their squared
    norm before that.
    """

    moves_targets: bool
    program: Program = field(init=False)
    names: list[str] = field(default_factory=list)
    has_gradient: list[bool] = field(default_factory=list)


class RecordedUpdate:
    """The programs of an update, for batches like `example`.

    Args:
        rules: The steps of the optimiser and of the updater. Without them, the programs end with
            the gradients, and the learner has to take those steps.

    Attributes:
        programs: One for each phase, that is, each set of terms that `every` lets rest.
        can_overlap: Whether a block of updates can run in the background.
        can_fail: Whether a block may have to be done again, eagerly.
        not_compiled: Why the programs could not be compiled, if that was tried.
    """

    def __init__(
        self,
        learner: EagerLearner,
        rehearsal: Rehearsal,
        example: TensorDictBase,
        rules: Rules | None,
        compiled: bool,
    ) -> None:
        self._learner, self._example, self._rules = learner, example, rules
        self._parameters = list(learner.parameters)
        self.device = rehearsal.device
        self.not_compiled: str | None = None
        self._reported = 1  # the outputs before the gradients
        self._is_lasting = lambda tensor: rehearsal.snapshot.reaches(tensor)
        # What `backward` would add to tensors that the optimiser does not have, and so not clear.
        self._strays: dict[Tensor, Tensor] = {}
        self._shape, inputs = example.shape, list(example.values(True, True))
        if rules is not None:
            self._table = rules[0].table().to(rehearsal.device)
            self._tabulated: object = None
            scalars = [0.5, learner.max_grad_norm or 0]
            self._scalars = torch.tensor(scalars, dtype=torch.float32, device=rehearsal.device)
            self._fed: tuple[object, Tensor] = None, self._scalars
            inputs.insert(0, self._scalars)

        periods = {learner.target_every, *learner.every.values()}
        some = (s for count in range(len(periods) + 1) for s in combinations(periods, count))
        phases = (self._phase(math.lcm(*each)) for each in some)
        self._graphs = {phase: _Graph(phase[1]) for phase in phases}
        self._cycle, self._in_cycle = math.lcm(*periods), dict[int, _Graph]()
        for phase, graph in self._graphs.items():
            step = partial(self._step, phase, graph)
            # One rank cannot go back on a block by itself.
            graph.program = rehearsal.program(step, inputs, compiled, learner.team.size == 1)
            _refuse_if_it_reads_progress(learner, rehearsal)
        self.programs = [graph.program for graph in self._graphs.values()]
        self._series = Series(self.programs, inputs, reported=self._reported)
        self.can_overlap = rules is not None and self._series.can_overlap
        self.can_fail = self._series.can_fail

    @property
    def is_whole(self) -> bool:
        """Whether the steps of the optimiser and of the updater are part of the programs."""
        return self._rules is not None

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage]) -> None:
        """Use other memory from now on. `moved` maps storages of the recording to their heirs."""
        self._series.rebind(moved)

    def start(
        self, columns: list[Tensor], count: int, rules: Rules | None, background: bool = False
    ) -> Callable[..., Outcomes]:
        """Begin the learner's next `count` updates, and return the function that completes them.

        Nothing changes before that is called, or if it raises `StaleError`, as a `Series` may.
        """
        learner, first = self._learner, self._learner.updates + 1
        graphs = [self._graph(update) for update in range(first, first + count)]
        if rules is not None:
            if self._tabulated != rules[0].numbers:
                self._table.copy_(rules[0].table())
            self._tabulated = None  # until it is known how far the programs have counted
            weights = rules[1].weights(sum([graph.moves_targets for graph in graphs]))
            columns = [self._scalars_for(graphs, weights), *columns]
        for total in self._strays.values():
            total.zero_()
        finish = self._series.start([graph.program for graph in graphs], columns, background)

        def outcomes(valid: bool = True) -> Outcomes:
            terms, *priorities = finish(valid) if background else finish()
            learner.updates += count
            if rules is not None:
                rules[0].count(map(sum, zip(*[g.has_gradient for g in graphs], strict=True)))
                rules[1].count(weights)
                self._tabulated = rules[0].numbers
            self._hand_over_gradients(graphs[-1])
            errors = priorities[0].view(count, *self._shape) if priorities else None
            return [graph.names for graph in graphs], terms.tolist(), errors

        return outcomes

    def _graph(self, update: int) -> _Graph:
        place = update % self._cycle
        if place not in self._in_cycle:
            self._in_cycle[place] = self._graphs[self._phase(update)]
        return self._in_cycle[place]

    def _scalars_for(self, graphs: list[_Graph], weights: list[float]) -> Tensor:
        """For each update, how far the targets move, and the norm that gradients are clipped to."""
        steps, norm = iter(weights), self._learner.max_grad_norm or 0
        rows = [(next(steps) if graph.moves_targets else 0, norm) for graph in graphs]
        if rows != self._fed[0]:
            self._fed = rows, torch.tensor(rows, dtype=torch.float32, device="cpu")
        return self._fed[1]

    def _hand_over_gradients(self, graph: _Graph) -> None:
        if self._rules is None:
            self._learner.optimizer.zero_grad()
        gradients = iter(graph.program.outputs[self._reported :])
        for parameter, has_gradient in zip(self._parameters, graph.has_gradient, strict=True):
            gradient = next(gradients).clone() if has_gradient else None
            if has_gradient or self._rules is not None:
                parameter.grad = gradient
        square = next(gradients, None)
        self._learner._norm = None if square is None else square.sqrt()
        for leaf, total in self._strays.items():
            leaf.grad = total.clone() if leaf.grad is None else leaf.grad + total

    def _phase(self, update: int) -> Phase:
        moves = self._rules is not None and update % self._learner.target_every == 0
        return self._learner._resting(update), moves

    def _step(self, phase: Phase, graph: _Graph) -> list[Tensor]:
        """The update that gets recorded. It also notes in `graph` what its outputs are."""
        learner = self._learner
        total, scalars, priority = learner._evaluate(self._example.copy(), phase[0])
        leaves = leaves_of(total)
        of_leaves = torch.autograd.grad(total, leaves, allow_unused=True)
        found = dict(zip(leaves, of_leaves, strict=True))
        gradients, norm = [found.get(parameter) for parameter in self._parameters], None
        with torch.no_grad():
            terms = torch.stack(list(scalars.values()))  # before the step, since one may be a view
            # As in `backward`, a gradient takes its parameter's layout.
            gradients = [
                g.contiguous() if g is not None and parameter.is_contiguous() else g
                for g, parameter in zip(gradients, self._parameters, strict=True)
            ]
            own = set(self._parameters)
            for leaf, gradient in found.items():
                if gradient is not None and leaf not in own and self._is_lasting(leaf):
                    self._stray(leaf).add_(gradient)
            if self._rules is not None:
                target_weight, max_norm = self._scalars
                gradients = learner.team.mean_gradients(gradients)
                if learner.max_grad_norm is not None:
                    norm = torch.stack([g.square().sum() for g in gradients if g is not None]).sum()
                    scale = (max_norm / (norm.sqrt() + 1e-6)).clamp(max=1)
                    gradients = [None if g is None else g * scale for g in gradients]
                self._rules[0].apply(gradients, self._table)
                if phase[1]:
                    self._rules[1].apply(target_weight)
        graph.names = list(scalars)
        graph.has_gradient = [gradient is not None for gradient in gradients]
        self._reported = 1 if priority is None else 2
        return [output for output in (terms, priority, *gradients, norm) if output is not None]

    def _stray(self, leaf: Tensor) -> Tensor:
        if leaf not in self._strays:
            with outside_the_recording():
                self._strays[leaf] = torch.zeros_like(leaf)
        return self._strays[leaf]


def _refuse_if_it_reads_progress(learner: EagerLearner, rehearsal: Rehearsal) -> None:
    """These change with each eager update, but with a trace only at the end of a block."""
    reads, snapshot = rehearsal.reads, rehearsal.snapshot
    counters = {"updates": learner, "state": learner.optimizer, "counter": learner.target_updater}
    for name, owner in counters.items():
        if owner is not None and snapshot.reaches(owner) and name in reads.own_names:
            raise UntraceableError(f"it reads {type(owner).__name__}.{name}")
    if "grad" in reads.own_names and "autograd" not in reads.own_names:
        raise UntraceableError("it reads a tensor's grad")
