"""TRPO's policy step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from tdrl.errors import DivergedError
from tdrl.functional import conjugate_gradient
from tdrl.functional.distributions import entropy
from tdrl.learners.eager import named_tensors
from tdrl.learners.epochs import EpochLearner
from tdrl.tracing.function import CompiledFunction

_ROWS = 512  # at a time, so that a layer's outputs stay in the processor's cache
_Product = Callable[[Tensor], Tensor]


class TrustRegionLearner:
    """A natural-gradient step of a `TRPOLoss`'s actor (Schulman et al. 2015, appendix C).

    `critic_learner` estimates the advantages, and fits the critic after the step.

    Args:
        max_kl: No step moves the policy further, in mean KL divergence over the batch.
        damping: This is added to the diagonal of the Fisher matrix.
        cg_steps: The iterations of the conjugate gradient method.
        backtracks: How often the step is shortened by `shrink` before it is given up.
        compiled: Whether products with the Fisher matrix are compiled, on a CPU.
    """

    def __init__(
        self,
        loss: Any,
        critic_learner: EpochLearner,
        *,
        max_kl: float = 0.01,
        damping: float = 0.1,
        cg_steps: int = 15,
        backtracks: int = 10,
        shrink: float = 0.8,
        compiled: bool = False,
    ) -> None:
        self.loss, self.critic_learner = loss, critic_learner
        self._mean = critic_learner.learner.team.mean  # over the ranks, if there are several
        self.max_kl, self.damping, self.cg_steps = max_kl, damping, cg_steps
        self._fractions = [shrink**tries for tries in range(backtracks + 1)]
        self._parameters = [p for p in loss.actor.parameters() if p.requires_grad]
        self._fisher = _Fisher(loss, self._parameters, compiled)

    @property
    def optimizer(self) -> Any:
        """The optimiser of the critic's learner."""
        return self.critic_learner.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.critic_learner.optimizer = optimizer

    @property
    def updates(self) -> int:
        """The number of its updates so far."""
        return self.critic_learner.updates

    @property
    def grad_norm(self) -> float:
        """That of the critic's latest update. A step reports the actor's, as `actor_grad_norm`."""
        return self.critic_learner.grad_norm

    def learn(self, rollout: TensorDictBase) -> dict[str, float]:
        """Step the actor and fit the critic on consecutive steps, [time] or [envs, time]."""
        if not any(parameter.requires_grad for parameter in self._parameters):  # it is held still
            return self.critic_learner.learn(rollout)
        return self.step(self.critic_learner.rows(rollout)) | self.critic_learner.learn(rollout)

    def step(self, batch: TensorDictBase) -> dict[str, float]:
        """Move the actor, or leave it exactly as it is if no step within the bound improves it."""
        with torch.no_grad():
            old = self.loss.distribution(batch)
        objective = self.loss.surrogate(self.loss.distribution(batch), batch)
        if not objective.isfinite():
            raise DivergedError(f"loss_objective became {objective.item()}.")
        gradient = self._mean(_gradient(objective, self._parameters))
        before, own_product = self._mean(objective).item(), self._fisher.of(batch)

        def fisher_product(vector: Tensor) -> Tensor:
            return self._mean(own_product(vector)) + self.damping * vector

        direction = conjugate_gradient(fisher_product, -gradient, self.cg_steps)
        curvature = float(direction @ fisher_product(direction))
        length = math.sqrt(2 * self.max_kl / curvature) if curvature > 0 else 0.0
        fraction, kl = self._line_search(batch, old, before, length * direction)
        norm = gradient.norm().item()
        metrics = {"loss_objective": before, "entropy": entropy(old).mean().item()}
        return metrics | {"kl": kl, "step_fraction": fraction, "actor_grad_norm": norm}

    def state_dict(self) -> dict[str, Any]:
        """Return the actor's tensors and the state of the critic's learner."""
        return {"actor": named_tensors(self.loss.actor), "critic": self.critic_learner.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned. The actor's tensors are filled in place."""
        for name, tensor in named_tensors(self.loss.actor).items():
            tensor.copy_(state["actor"][name])
        self.critic_learner.load_state_dict(state["critic"])

    @torch.no_grad()
    def _line_search(
        self, batch: TensorDictBase, old: Distribution, before: float, step: Tensor
    ) -> tuple[float, float]:
        """The fraction of `step` that was taken, and its KL divergence."""
        start = torch.cat([parameter.flatten() for parameter in self._parameters])
        for fraction in self._fractions:
            self._assign(start + fraction * step)
            new = self.loss.distribution(batch)
            kl = self._mean(kl_divergence(old, new).mean()).item()
            if kl <= self.max_kl and self._mean(self.loss.surrogate(new, batch)).item() < before:
                return fraction, kl
        self._assign(start)
        return 0.0, 0.0

    def _assign(self, vector: Tensor) -> None:
        parts = vector.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))


class _Fisher:
    """Multiplies vectors by the Hessian of a batch's mean KL divergence from the present policy."""

    def __init__(self, loss: Any, parameters: list[Any], compiled: bool) -> None:
        self._loss, self._parameters, self._compiles = loss, parameters, compiled
        self._compiled: dict[tuple[Any, ...], CompiledFunction] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}  # a copy compiles for its own tensors

    def of(self, batch: TensorDictBase) -> _Product:
        """Return the product for a batch of shape [steps], until the policy changes."""
        entries = {k: x for k, x in batch.items(True, True) if isinstance(x, Tensor)}
        shares = self._parameters[0].new_full([len(batch)], 1 / len(batch))
        in_parts = self._in_parts(shares, entries) if self._compiles and shares.is_cpu else None
        return in_parts or _fisher_product(self._loss, self._parameters, shares, batch)

    def _in_parts(self, shares: Tensor, entries: dict[Any, Tensor]) -> _Product | None:
        """Return the compiled product, if there is one. Rows with no share fill the last part."""
        places = torch.arange(len(shares) + -len(shares) % _ROWS)
        rows = places.clamp(max=len(shares) - 1)
        columns = [
            shares[rows] * (rows == places),
            *(x.detach().index_select(0, rows) for x in entries.values()),
        ]
        parts = list(zip(*(column.split(_ROWS) for column in columns), strict=True))
        if (keys := tuple(entries)) not in self._compiled:
            function = partial(_product_of_part, self._loss, self._parameters, keys)
            vector = torch.cat([p.detach().flatten() for p in self._parameters])
            self._compiled[keys] = CompiledFunction(function, vector, *parts[0])
        (compiled := self._compiled[keys]).refresh()

        def product(vector: Tensor) -> Tensor:
            return torch.stack([compiled.unchecked(vector, *part)[0] for part in parts]).sum(0)

        return None if compiled.reason else product


def _fisher_product(
    loss: Any, parameters: list[Any], shares: Tensor, batch: TensorDictBase
) -> _Product:
    with torch.no_grad():
        old = loss.distribution(batch)
    kl = kl_divergence(old, loss.distribution(batch)).reshape(len(batch), -1).mean(1)
    kl_gradient = _gradient((kl * shares).sum(), parameters, differentiable=True)
    return lambda vector: _gradient((kl_gradient * vector).sum(), parameters)


@torch.enable_grad()
def _product_of_part(
    loss: Any, parameters: list[Any], keys: Any, vector: Tensor, shares: Tensor, *columns: Tensor
) -> list[Tensor]:
    batch = TensorDict(dict(zip(keys, columns, strict=True)), [len(shares)])
    return [_fisher_product(loss, parameters, shares, batch)(vector)]


def _gradient(scalar: Tensor, parameters: list[Any], differentiable: bool = False) -> Tensor:
    parts = torch.autograd.grad(
        scalar, parameters, retain_graph=True, create_graph=differentiable, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])
