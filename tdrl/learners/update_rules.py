"""Adam and target updates as traceable tensor operations.

Their numbers are read from the stock objects before each block of updates and enter the graph as
data, so schedules cost no new trace. Their state stays in the stock objects too.
"""

import gc
import math
from array import array
from collections.abc import Iterable
from operator import add, attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater

from tdrl.internals import compiler as internals
from tdrl.tracing.tape import UntraceableError
from tdrl.tracing.watchlist import Identities

_OTHER_ADAMS = ("amsgrad", "maximize", "fused", "capturable", "differentiable")
_entries = itemgetter("step", "exp_avg", "exp_avg_sq")
_dtype = attrgetter("dtype")
_ODD_STATE = "the optimiser's state is not as Adam makes it"


class AdamRule:
    """The step of a plain `Adam` or `AdamW`.

    Attributes:
        parameters: Those of all the optimiser's groups.
        means: Each one's first moment. Until it has stepped, the optimiser does not hold this.
        squares: Each one's second moment.
        numbers: The settings of each group, and the steps of each parameter.
        decays: Whether any group has had a weight decay. If not, `apply` leaves that work out.

    Raises:
        UntraceableError: If the optimiser's `step` would do anything else.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters: list[Tensor] = []
        self.means: list[Tensor] = []
        self.squares: list[Tensor] = []
        self._first_states: dict[Tensor, dict[str, Tensor]] = {}
        self.decays = False
        self._held: Identities | None = None
        self.refresh()

    def refresh(self) -> None:
        """Read the optimiser as it is now."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        _require_plain_adam(optimizer)
        state, lists = optimizer.state, [group["params"] for group in groups]
        held = gc.get_referents(state, *state.values(), *lists)
        if not (self._held and self._held.are(held)):
            self._held = None
            self._read_state([parameter for each in lists for parameter in each])
            self._held = None if self._first_states else Identities(held)
        if set(map(_dtype, self.parameters)) != {torch.float32}:
            raise UntraceableError("not all parameters are float32")
        try:
            self.numbers = tuple(map(_settings_of, groups)), tuple(map(Tensor.item, self._steps))
        except TypeError as error:
            raise UntraceableError(_ODD_STATE) from error
        self.decays = self.decays or any(group["weight_decay"] for group in groups)

    def table(self) -> Tensor:
        """Return the `numbers` as `apply` takes them, with a column for each parameter."""
        settings, counts = self.numbers
        columns = []
        for size, lr, beta1, beta2, eps, decay, decoupled in settings:
            logs = (math.log(beta) if beta else -math.inf for beta in (beta1, beta2))
            l2, shrink = decay * (1 - decoupled), 1 - lr * decay * decoupled
            # At dead units the moments decay into subnormal numbers, which are very slow. They go
            # to 0 before that, if they are far too small to count beside eps.
            floors = min(1e-30, eps * 1e-12), min(1e-34, (eps * 1e-9) ** 2)
            column = lr, *logs, 1 - beta1, beta2, 1 - beta2, eps, l2, shrink, *floors
            columns += [array("f", column)] * int(size)
        rest = np.frombuffer(b"".join(columns), np.float32).reshape(len(counts), -1)
        return torch.from_numpy(np.concatenate([np.array([counts], np.float32), rest.T]))

    def count(self, steps: Iterable[int]) -> None:
        """Note in the optimiser that each parameter has taken so many more steps."""
        settings, counts = self.numbers
        self._tally[:] = totals = list(map(add, counts, steps))
        internals.copy_each(self._steps, self._tallies)
        self.numbers = settings, tuple(self._tally.tolist())
        if self._first_states:
            for parameter, total in zip(self.parameters, totals, strict=True):
                if total and not self.optimizer.state.get(parameter):
                    self.optimizer.state[parameter].update(self._first_states.pop(parameter))
        internals.mark_as_stepped(self.optimizer)

    def apply(self, gradients: list[Tensor | None], table: Tensor) -> None:
        """Step each parameter that has a gradient, and count that in the `table`."""
        counts, lr, log_beta1, log_beta2 = table[:4]
        counts += table.new_tensor([gradient is not None for gradient in gradients])
        step_sizes = lr / -(counts * log_beta1).expm1()
        unbiases = (-(counts * log_beta2).expm1()).rsqrt()
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            parameter, mean, square = self.parameters[index], self.means[index], self.squares[index]
            rate1, beta2, rate2, eps, l2, shrink, *floors = table[4:, index]
            if self.decays:
                gradient = torch.where(l2 == 0, gradient, gradient + l2 * parameter)
                parameter.mul_(shrink)
            first = mean + rate1 * (gradient - mean)
            second = beta2 * square + rate2 * gradient * gradient
            mean.copy_(first.masked_fill(first.abs() < floors[0], 0))
            square.copy_(second.masked_fill(second < floors[1], 0))
            parameter.sub_(step_sizes[index] * mean / (square.sqrt() * unbiases[index] + eps))

    def _read_state(self, parameters: list[Tensor]) -> None:
        if len(set(map(id, parameters))) < len(parameters):
            raise UntraceableError("the optimiser lists a parameter twice")
        if any(p.dtype != torch.float32 or torch.nn.parameter.is_lazy(p) for p in parameters):
            raise UntraceableError("not all parameters are float32")
        state = self.optimizer.state
        try:
            states = [_entries(state.get(p) or self._first_state(p)) for p in parameters]
        except (KeyError, TypeError) as error:
            raise UntraceableError(_ODD_STATE) from error
        self._first_states = {p: own for p, own in self._first_states.items() if not state.get(p)}
        self._steps, means, squares = map(list, zip(*states, strict=True))
        if len(parameters) != len(self.parameters):
            self._tally = np.zeros(len(parameters), np.float32)
            self._tallies = list(torch.from_numpy(self._tally))
        for own, now in (self.parameters, parameters), (self.means, means), (self.squares, squares):
            own[:] = now

    def _first_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self._first_states.get(parameter)
        if state is None or state["exp_avg"].shape != parameter.shape:
            state = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state = self._first_states[parameter] = {"step": torch.zeros((), device="cpu"), **state}
        return state


def _settings_of(group: dict[str, Any]) -> tuple[float, ...]:
    decay = group["weight_decay"], group["decoupled_weight_decay"]
    return len(group["params"]), *map(float, (group["lr"], *group["betas"], group["eps"], *decay))


def _require_plain_adam(optimizer: Any) -> None:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise UntraceableError(f"only Adam and AdamW are traced, not {type(optimizer).__name__}")
    for group in optimizer.param_groups:
        for option in filter(group.get, _OTHER_ADAMS):
            raise UntraceableError(f"Adam's {option} option is not traced")
    if internals.has_step_hooks(optimizer):
        raise UntraceableError("the optimiser has a hook")
    own = vars(optimizer)
    has_own_step = "step" in own and not internals.is_schedulers_wrapper(own["step"], optimizer)
    if has_own_step or "zero_grad" in own:
        raise UntraceableError("a method of the optimiser has been replaced")


class TargetRule:
    """The step of a `SoftUpdate` or a `HardUpdate`, or of no updater.

    Raises:
        UntraceableError: If the updater's `step` would do anything else.
    """

    def __init__(self, updater: TargetNetUpdater | None) -> None:
        self._updater: Any = updater
        if updater is None:
            return
        if type(updater) not in (SoftUpdate, HardUpdate):
            name = type(updater).__name__
            raise UntraceableError(f"only SoftUpdate and HardUpdate are traced, not {name}")
        if {"step", "_step"} & vars(updater).keys():
            raise UntraceableError("a method of the target updater has been replaced")
        if not updater.initialized:
            raise UntraceableError("the target updater is not initialised")

    def tensors(self) -> tuple[Any, Any]:
        """Return the tensordicts of the targets and of their sources."""
        return (None, None) if self._updater is None else internals.updater_tensors(self._updater)

    def weights(self, steps: int) -> list[float]:
        """Return how far each of the next `steps` moves the targets towards their sources."""
        updater = self._updater
        if not isinstance(updater, HardUpdate):
            return [0.0 if updater is None else float(1 - updater.eps)] * steps
        weights, counter = [], updater.counter
        for _ in range(steps):
            due = counter + 1 >= updater.value_network_update_interval
            counter = 0 if due else counter + 1
            weights.append(float(due))
        return weights

    def count(self, weights: list[float]) -> None:
        """Note in the updater that the steps with these `weights` have been made."""
        if isinstance(self._updater, HardUpdate):
            for weight in weights:
                self._updater.counter = 0 if weight else self._updater.counter + 1

    def apply(self, weight: Tensor) -> None:
        """Move each target by `weight`, a tensor of one number."""
        if self._updater is None:
            return
        for target, source in internals.target_pairs(self._updater):
            if isinstance(self._updater, HardUpdate):
                target.copy_(torch.where(weight > 0, source, target))
            else:
                target.lerp_(source, weight)
