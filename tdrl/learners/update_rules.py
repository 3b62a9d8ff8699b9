"""Adam and target updates as traceable tensor operations.

Their numbers are read from the stock objects before each block of updates and enter the graph as
data, so learning-rate schedules stay live. Their state stays in the stock objects too.
"""

import numpy as np
import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater


class UntraceableError(Exception):
    """The message completes "running eagerly, because ..."."""


class AdamRule:
    COEFFICIENTS = 7

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            name = type(optimizer).__name__
            raise UntraceableError(f"only Adam and AdamW are traced, not {name}")
        groups = optimizer.param_groups
        for option in ("amsgrad", "maximize", "fused", "capturable"):
            if any(group[option] for group in groups):
                raise UntraceableError(f"Adam's {option} option is not traced")
        self._optimizer = optimizer
        self._group_of = [index for index, group in enumerate(groups) for _ in group["params"]]
        self.parameters: list[Tensor] = [p for group in groups for p in group["params"]]
        self._steps = torch.zeros(len(self.parameters))
        self._settings: object = None
        self.means: list[Tensor] = []
        self.squares: list[Tensor] = []
        for parameter, step in zip(self.parameters, self._steps, strict=True):
            state = optimizer.state[parameter]
            state["step"] = step.fill_(float(state.get("step", 0)))
            self.means.append(state.setdefault("exp_avg", torch.zeros_like(parameter)))
            self.squares.append(state.setdefault("exp_avg_sq", torch.zeros_like(parameter)))

    def coefficients(self, active: np.ndarray) -> np.ndarray:
        """[K, P, COEFFICIENTS] for K updates; `active` [K, P] marks parameters with gradients."""
        settings = [
            (float(g["lr"]), *g["betas"], g["eps"], g["weight_decay"], g["decoupled_weight_decay"])
            for g in self._optimizer.param_groups
        ]
        if settings != self._settings:
            lr, beta1, beta2, eps, decay, decoupled = np.array(settings)[self._group_of].T
            l2, shrink = decay * (1 - decoupled), 1 - lr * decay * decoupled
            constants = np.stack([1 - beta1, 1 - beta2, eps, l2, shrink], axis=-1)
            self._settings, self._per_parameter = settings, (lr, beta1, beta2, constants)
        lr, beta1, beta2, constants = self._per_parameter
        steps = np.maximum(self._steps.numpy() + active.cumsum(0), 1)
        table = np.empty((*active.shape, self.COEFFICIENTS), np.float32)
        table[..., 0], table[..., 1] = lr / (1 - beta1**steps), (1 - beta2**steps) ** -0.5
        table[..., 2:] = constants
        return table

    def count(self, active: np.ndarray) -> None:
        self._steps.numpy()[:] += active.sum(0)
        # Tells a torch scheduler that the optimiser has stepped; it warns otherwise.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]

    def apply(self, gradients: list[Tensor | None], coefficients: Tensor) -> None:
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            parameter, mean, square = self.parameters[index], self.means[index], self.squares[index]
            step_size, unbias, rate1, rate2, eps, l2, shrink = coefficients[index].unbind()
            gradient = gradient + l2 * parameter
            mean.add_(rate1 * (gradient - mean))
            square.add_(rate2 * (gradient * gradient - square))
            parameter.copy_(shrink * parameter - step_size * mean / (square.sqrt() * unbias + eps))


class TargetRule:
    def __init__(self, updater: TargetNetUpdater | None) -> None:
        if updater is not None and type(updater) not in (SoftUpdate, HardUpdate):
            name = type(updater).__name__
            raise UntraceableError(f"only SoftUpdate and HardUpdate are traced, not {name}")
        self._updater = updater
        self._pairs: list[tuple[Tensor, Tensor]] = []
        if updater is not None:
            for (name, *key), source in updater._sources.items(True, True):
                self._pairs.append((updater._targets[(f"target_{name}", *key)], source))

    def next_weight(self) -> float:
        """How far this step of the updater moves the targets towards their sources."""
        if isinstance(self._updater, SoftUpdate):
            return float(1 - self._updater.eps)
        if self._updater is None:
            return 0.0
        due = self._updater._copy_due
        self._updater.counter = 0 if due else self._updater.counter + 1
        return float(due)

    def apply(self, weight: Tensor) -> None:
        for target, source in self._pairs:
            target.lerp_(source, weight)
