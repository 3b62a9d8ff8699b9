"""The plain PyTorch update, which defines what the traced one must do."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from tdrl.errors import DivergedError, TdrlError
from tdrl.learners.optimizers import as_one
from tdrl.learners.team import Team
from tdrl.learners.terms import NAMING, TermCheck

Transform = Callable[[TensorDictBase], TensorDictBase]
# The names of each update's scalar terms, all their values in that order, and any priorities.
Outcomes = tuple[list[list[str]], list[float], Tensor | None]


class EagerLearner:
    """Minimises the sum of a loss's `loss*` terms, then steps the target networks.

    Each argument is also an attribute, which may be replaced between updates.

    Args:
        transform: Applied to each batch before the loss, such as `Policy.normalize`.
        every: The terms that count only in every n-th update, such as `{"loss_actor": 2}`.
        target_every: The number of updates between two steps of `target_updater`.
        max_grad_norm: The joint norm of all gradients is clipped to this.
        team: The ranks over which gradients are averaged; by default, those of the present run.

    Attributes:
        updates: The number of updates made so far.
    """

    def __init__(
        self,
        loss: LossModule,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        target_updater: TargetNetUpdater | None = None,
        *,
        transform: Transform | None = None,
        every: Mapping[str, int] | None = None,
        target_every: int = 1,
        max_grad_norm: float | None = None,
        team: Team | None = None,
    ) -> None:
        self.team = team or Team.current
        self.loss = loss
        self.optimizer = optimizer
        self.target_updater = target_updater
        self.transform = transform
        self.every = dict(every or {})
        self.target_every = target_every
        self.max_grad_norm = max_grad_norm
        self.updates = 0
        self._term_check = TermCheck()
        self._norm: Tensor | None = None  # where the parameters' gradients no longer tell it

    @property
    def optimizer(self) -> Any:
        """The optimiser. A list that is given stands here as one, which steps each."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._optimizer = as_one(optimizer)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all the optimiser's groups."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def grad_norm(self) -> float:
        """The joint norm of the latest update's gradients, before clipping; 0 before the first."""
        if self._norm is not None:
            return float(self._norm)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        return float(nn.utils.get_total_norm(dense).detach())

    def update(self, batch: TensorDictBase) -> dict[str, float]:
        """Make one update, and return the means of the loss's floating-point outputs.

        If the loss gives priorities, as `td_error` unless its keys say otherwise, they are set in
        `batch`.

        Raises:
            DivergedError: If a term of the loss is not finite.
            TdrlError: If a term is detached, or is named so that it would not be minimised.
        """
        batches, key = batch.unsqueeze(0), self._priority_key()
        metrics = self.update_many(batches)
        if (priorities := batches.get(key, None)) is not None:
            batch.set(key, priorities[0])
        return metrics

    def update_many(self, batches: TensorDictBase) -> dict[str, float]:
        """Make one update for each of `batches` [updates, *batch], and return the mean outputs."""
        return self._report(batches, self._start(self._on_device(batches), background=False))

    def start(self, batches: TensorDictBase) -> Callable[[], dict[str, float]]:
        """Begin `update_many`, and return the function that completes it.

        The networks stay as they are until then, so that a collector can use them meanwhile. The
        updates count as made at that moment, and so see anything that was changed in between.
        """
        return partial(self._report, batches, self._start(self._on_device(batches), True))

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the loss, the optimiser and the updater, and the count of updates.

        Raises:
            DivergedError: If a weight is not finite, so that it never replaces a good checkpoint.
        """
        for name, parameter in self.loss.named_parameters():
            if not parameter.isfinite().all():
                raise DivergedError(f"{name} is not finite after update {self.updates}.")
        optimizer = self.optimizer.state_dict()
        return {
            "loss": named_tensors(self.loss),
            "optimizer": {
                "state": [optimizer["state"].get(i, {}) for i in range(len(self.parameters))],
                "param_groups": optimizer["param_groups"],
            },
            "target_updater": self.target_updater and self.target_updater.state_dict(),
            "updates": self.updates,
            "grad_norm": torch.tensor(self.grad_norm, device="cpu"),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned. The loss's tensors are filled in place."""
        for name, tensor in named_tensors(self.loss).items():
            tensor.copy_(state["loss"][name])
        saved = state["optimizer"]
        moments = {
            index: {key: x.clone() if isinstance(x, Tensor) else x for key, x in entry.items()}
            for index, entry in enumerate(saved["state"])
            if entry
        }
        self.optimizer.load_state_dict({"state": moments, "param_groups": saved["param_groups"]})
        if self.target_updater is not None:
            self.target_updater.load_state_dict(state["target_updater"])
        self.updates, self._norm = state["updates"], state.get("grad_norm")

    def _on_device(self, batches: TensorDictBase) -> TensorDictBase:
        first = next(p for group in self.optimizer.param_groups for p in group["params"])
        return batches if first.is_cpu else batches.to(first.device)

    def _start(self, batches: TensorDictBase, background: bool) -> Callable[[], Outcomes]:
        return partial(self._run, batches)

    def _report(self, batches: TensorDictBase, finish: Callable[[], Outcomes]) -> dict[str, float]:
        names, values, priorities = finish()
        if priorities is not None:
            # They go to where the batch is, so one that lives on a GPU is not waited for.
            batches.set(self._priority_key(), priorities.to(_device_of(batches)))
        if not math.isfinite(sum(values)):
            updates = enumerate(names, self.updates - len(names) + 1)
            terms = ((number, name) for number, own in updates for name in own)
            for (number, name), value in zip(terms, values, strict=True):
                if name.startswith("loss") and not math.isfinite(value):
                    raise DivergedError(f"{name} became {value} in update {number}.")
        means = _means(zip(chain.from_iterable(names), values, strict=True))
        self._term_check(self.loss, self.optimizer, means)
        return means

    def _run(self, batches: TensorDictBase) -> Outcomes:
        names, terms, errors = [], [], []
        for batch in batches.unbind(0):
            self.updates += 1
            total, scalars, error = self._evaluate(batch, self._resting(self.updates))
            self.optimizer.zero_grad()
            total.backward()
            self._step()
            names.append(list(scalars))
            terms += [value.to(total.device) for value in scalars.values()]
            errors += [] if error is None else [error]
        values = torch.stack(terms).tolist() if terms else []  # a GPU is waited for only here
        return names, values, torch.stack(errors) if errors else None

    def _step(self) -> None:
        """The rest of an update, once the parameters have their gradients."""
        parameters = self.parameters
        if self.team.size > 1:
            averaged = self.team.mean_gradients([parameter.grad for parameter in parameters])
            for parameter, gradient in zip(parameters, averaged, strict=True):
                parameter.grad = gradient
        self._norm = None
        if self.max_grad_norm is not None:
            self._norm = nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        self.optimizer.step()
        if self.target_updater is not None and self.updates % self.target_every == 0:
            self.target_updater.step()

    def _priority_key(self) -> Any:
        return getattr(getattr(self.loss, "tensor_keys", None), "priority", "td_error")

    def _resting(self, update: int) -> frozenset[str]:
        """The terms that sit out the given update, counted from 1."""
        return frozenset(term for term, period in self.every.items() if update % period)

    def _evaluate(
        self, batch: TensorDictBase, resting: frozenset[str]
    ) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """The sum to minimise, the scalars to report, and the priority of each row."""
        key = self._priority_key()
        batch, shape = batch.exclude(key), batch.shape
        if self.transform is not None:
            batch = self.transform(batch)
        given = self._term_check.outputs = self.loss(batch)
        outputs = {
            name: value.mean()
            for name, value in given.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        losses = {k: v for k, v in outputs.items() if k.startswith("loss") and k not in resting}
        if not any(term.requires_grad for term in losses.values()):
            raise TdrlError(
                f"The loss has nothing to minimise among {sorted(outputs)}. {NAMING}, and they "
                "must be computed without detach() and no_grad()."
            )
        # Other outputs may need a resting term's forward pass, which a trace could otherwise drop.
        reported = losses if resting else outputs
        error = batch.get(key, None) if batch.shape == shape else None  # or not row for row
        if error is not None:
            error = error.detach().reshape(*batch.shape, -1).amax(-1)
        total = torch.stack(list(losses.values())).sum()
        return total, {name: value.detach() for name, value in reported.items()}, error


def mean_metrics(outputs: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each name over the outputs that have it."""
    return _means(chain.from_iterable(scalars.items() for scalars in outputs))


def _means(terms: Iterable[tuple[str, float]]) -> dict[str, float]:
    history: dict[str, list[float]] = defaultdict(list)
    for name, value in terms:
        history[name].append(value)
    return {name: sum(values) / len(values) for name, values in history.items()}


def _device_of(batches: TensorDictBase) -> torch.device:
    devices = (value.device for value in batches.values() if isinstance(value, Tensor))
    return next(devices, batches.device or torch.device("cpu"))


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name, those of target networks included."""
    return {**dict(nn.Module.named_parameters(module)), **dict(module.named_buffers())}
