"""Adam and target updates as traceable tensor operations.

Their numbers are read from the stock objects before each block of updates and enter the graph as
data, so schedules cost no new trace. Their state stays in the stock objects too.
"""

from collections.abc import Hashable
from operator import add, is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater

from tdrl.internals import compiler as internals
from tdrl.tracing.tape import UntraceableError

_OTHER_ADAMS = ("amsgrad", "maximize", "fused", "capturable", "differentiable")
_entries = itemgetter("step", "exp_avg", "exp_avg_sq")


class AdamRule:
    """The step of a plain `Adam` or `AdamW`.

    Attributes:
        parameters: Those of all the optimiser's groups.
        means: Each one's first moment. Until it has stepped, the optimiser does not hold this.
        squares: Each one's second moment.
        decays: Whether any group has had a weight decay. If not, `apply` leaves that work out.

    Raises:
        UntraceableError: If the optimiser's `step` would do anything else.
    """

    COEFFICIENTS = 10

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters: list[Tensor] = []
        self.means: list[Tensor] = []
        self.squares: list[Tensor] = []
        self._first_states: dict[Tensor, dict[str, Tensor]] = {}
        self.decays = False
        self._tabulated: object = None
        self.refresh()

    def refresh(self) -> Hashable:
        """Read the optimiser as it is now, and return all its numbers."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        _require_plain_adam(optimizer)
        parameters = [parameter for group in groups for parameter in group["params"]]
        if len(set(map(id, parameters))) < len(parameters):
            raise UntraceableError("the optimiser lists a parameter twice")
        if any(p.dtype != torch.float32 or torch.nn.parameter.is_lazy(p) for p in parameters):
            raise UntraceableError("not all parameters are float32")
        try:
            states = [_entries(optimizer.state.get(p) or self._first_state(p)) for p in parameters]
            self._steps, means, squares = map(list, zip(*states, strict=True))
            self._counts = tuple(map(Tensor.item, self._steps))
        except (KeyError, TypeError) as error:
            raise UntraceableError("the optimiser's state is not as Adam makes it") from error
        for own, now in (self.parameters, parameters), (self.means, means), (self.squares, squares):
            if len(own) != len(now) or not all(map(is_, own, now)):
                own[:] = now
        self._settings = tuple(map(_settings_of, groups))
        self.decays = self.decays or any(group["weight_decay"] for group in groups)
        return self._settings, self._counts

    def coefficients(self, active: np.ndarray) -> np.ndarray:
        """Return [K, P, COEFFICIENTS] for K updates; `active` [K, P] marks those with gradients."""
        if self._settings != self._tabulated:
            groups = np.array(self._settings)
            rows = groups[:, 1:].repeat(groups[:, 0].astype(int), axis=0)
            lr, beta1, beta2, eps, decay, decoupled = rows.T
            l2, shrink = decay * (1 - decoupled), 1 - lr * decay * decoupled
            # At dead units the moments decay into subnormal numbers, which are very slow. They go
            # to 0 before that, if they are far too small to count beside eps.
            floors = np.minimum(1e-30, eps * 1e-12), np.minimum(1e-34, (eps * 1e-9) ** 2)
            constants = np.stack([1 - beta1, beta2, 1 - beta2, eps, l2, shrink, *floors], axis=-1)
            self._tabulated, self._per_parameter = self._settings, (lr, beta1, beta2, constants)
        lr, beta1, beta2, constants = self._per_parameter
        steps = np.maximum(np.add(self._counts, active.cumsum(0)), 1)
        table = np.empty((*active.shape, self.COEFFICIENTS), np.float32)
        table[..., 0], table[..., 1] = lr / (1 - beta1**steps), (1 - beta2**steps) ** -0.5
        table[..., 2:] = constants
        return table

    def count(self, active: np.ndarray) -> None:
        """Note in the optimiser that the updates of `active` [K, P] have been made."""
        counts = active.sum(0).tolist()
        for step, before, count in zip(self._steps, self._counts, counts, strict=True):
            step.fill_(before + count)
        self._counts = tuple(map(add, self._counts, counts))
        if self._first_states:
            for parameter, count in zip(self.parameters, counts, strict=True):
                if count and not self.optimizer.state.get(parameter):
                    self.optimizer.state[parameter].update(self._first_states.pop(parameter))
        internals.mark_as_stepped(self.optimizer)

    def apply(self, gradients: list[Tensor | None], coefficients: Tensor) -> None:
        """Step each parameter that has a gradient, by its row of `coefficients`."""
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            parameter, mean, square = self.parameters[index], self.means[index], self.squares[index]
            step_size, unbias, rate1, beta2, rate2, eps, l2, shrink, *floors = coefficients[index]
            if self.decays:
                gradient = torch.where(l2 == 0, gradient, gradient + l2 * parameter)
                parameter.mul_(shrink)
            first = mean + rate1 * (gradient - mean)
            second = beta2 * square + rate2 * gradient * gradient
            mean.copy_(first.masked_fill(first.abs() < floors[0], 0))
            square.copy_(second.masked_fill(second < floors[1], 0))
            parameter.sub_(step_size * mean / (square.sqrt() * unbias + eps))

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
    for option in _OTHER_ADAMS:
        if any(group[option] for group in optimizer.param_groups):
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
