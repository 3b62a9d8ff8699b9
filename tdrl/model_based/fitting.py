"""Training the ensemble: its likelihood, bootstrapped data and early stopping."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import softplus
from torchrl.objectives import LossModule

from tdrl.functional import gaussian_nll
from tdrl.learners import TracedLearner
from tdrl.learners.team import Team
from tdrl.model_based.ensemble import ProbabilisticEnsemble
from tdrl.modules.networks.layers import EnsembleLinear
from tdrl.objectives.contract import LossContract

# From the first layer to the last, as in the MBPO code; other depths interpolate.
_WEIGHT_DECAYS = (2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4)
_BOUND_PENALTY = 0.01
_MAX_HOLDOUT = 5_000
_MIN_IMPROVEMENT = 0.01
# On little data an epoch is too few updates to judge progress by.
_MIN_ROUND = 50
_BLOCK = 50
_KEYS = ("observation", "action", *(("next", k) for k in ("observation", "reward", "terminated")))


class DynamicsLoss(LossContract, LossModule):
    """The members' summed Gaussian likelihood loss (Chua et al. 2018, equation 1)."""

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"
        action: NestedKey = "action"
        reward: NestedKey = "reward"
        terminated: NestedKey = "terminated"

    default_keys = _AcceptedKeys

    def __init__(self, model: ProbabilisticEnsemble) -> None:
        super().__init__()
        self.model = model
        self.in_keys = list(_KEYS)
        self.out_keys = ["loss_model", "loss_model_penalty"]
        if model.learn_termination:
            self.out_keys += ["loss_termination"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the scalars of `out_keys` for transitions of shape [B] or [members, B]."""
        model, entries = self.model, (tensordict[key] for key in self.in_keys)
        observation, action, next_observation, reward, terminated = entries
        mean, log_variance, logit = model(observation, action)
        target = model.target(observation, next_observation, reward)
        weights = [layer.weight for layer in model.net if isinstance(layer, EnsembleLinear)]
        decays = np.interp(np.linspace(0, 4, len(weights)), range(5), _WEIGHT_DECAYS).tolist()
        decay = sum(
            d / 2 * weight.square().sum() for d, weight in zip(decays, weights, strict=True)
        )
        bounds = _BOUND_PENALTY * (model.max_log_variance - model.min_log_variance).sum()
        terms = TensorDict(
            loss_model=gaussian_nll(mean, log_variance, target).mean((1, 2)).sum(),
            loss_model_penalty=decay + bounds,
        )
        if model.learn_termination:
            errors = softplus(logit) - logit * terminated  # the cross-entropy
            terms["loss_termination"] = errors.mean((1, 2)).sum()
        return terms


class EnsembleFitter:
    """Trains until `patience` epochs improve no member's holdout error, or for `max_updates`.

    Each member ends with its best weights, and the best members become the elites.
    """

    def __init__(
        self,
        model: ProbabilisticEnsemble,
        *,
        lr: float = 1e-3,
        batch_size: int = 256,
        patience: int = 5,
        max_updates: int | None = None,
        mode: Literal["compiled", "traced", "eager"] = "compiled",
    ) -> None:
        self.model = model
        self.batch_size, self.patience = batch_size, patience
        self.max_updates = max_updates
        loss = DynamicsLoss(model)
        optimizer = torch.optim.Adam(loss.parameters(), lr)
        # Each rank fits a model of its own, since each stops when its own holdout says so.
        self.learner = TracedLearner(loss, optimizer, mode=mode, team=Team())

    def fit(self, data: TensorDictBase, held_out: Tensor | None = None) -> dict[str, float]:
        """Fit flat transitions. `held_out` marks rows to validate on; by default every fifth."""
        model = self.model
        data = data.select(*_KEYS).to(model.elites.device)
        if held_out is None:
            held_out = torch.arange(len(data)) % 5 == 4
        candidates = held_out.nonzero().squeeze(-1)
        validating = torch.zeros(len(data), dtype=torch.bool)
        validating[candidates[:: max(math.ceil(len(candidates) / _MAX_HOLDOUT), 1)]] = True
        too_few = bool(validating.all() or not validating.any())
        train, holdout = (data, data) if too_few else (data[~validating], data[validating])
        model.standardize_on(*(train[key] for key in _KEYS[:4]))

        bootstrap = torch.randint(len(train), (model.members, len(train)))
        epoch = max(len(train) // self.batch_size, _MIN_ROUND)
        budget = self.max_updates or math.inf
        best = self._holdout_errors(holdout)
        best_weights = [weight.detach().clone() for weight in model.net.parameters()]
        updates = stale = 0
        while stale < self.patience and updates < budget:
            count = int(min(epoch, budget - updates))
            for start in range(0, count, _BLOCK):
                picks = torch.randint(
                    len(train), (model.members, min(_BLOCK, count - start), self.batch_size)
                )
                rows = bootstrap.gather(1, picks.flatten(1)).view_as(picks).transpose(0, 1)
                self.learner.update_many(train[rows.to(model.elites.device)])
            updates += count
            errors = self._holdout_errors(holdout)
            stale = 0 if (errors < best * (1 - _MIN_IMPROVEMENT)).any() else stale + 1
            better = errors < best
            best = torch.minimum(errors, best)
            for kept, weight in zip(best_weights, model.net.parameters(), strict=True):
                kept[better] = weight.detach()[better]
        with torch.no_grad():
            for kept, weight in zip(best_weights, model.net.parameters(), strict=True):
                weight.copy_(kept)
        model.elites.copy_(best.argsort()[: len(model.elites)])
        return {"holdout_error": best[model.elites].mean().item(), "updates": updates}

    def state_dict(self) -> dict[str, Any]:
        """Return the model's weights and the optimiser's state, for a checkpoint."""
        return self.learner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.learner.load_state_dict(state)

    @torch.no_grad()
    def _holdout_errors(self, holdout: TensorDictBase) -> Tensor:
        """Each member's mean squared error, standardised; termination counts as one output."""
        observation, action, next_observation, reward, terminated = (holdout[k] for k in _KEYS)
        mean, _, logit = self.model(observation, action)
        errors = mean - self.model.target(observation, next_observation, reward)
        return torch.cat([errors, logit.sigmoid() - terminated.float()], -1).square().mean((1, 2))
