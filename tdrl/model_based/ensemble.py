"""An ensemble of Gaussian dynamics models (Chua et al. 2018; Janner et al. 2019)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from tdrl.functional import bound_log_variance
from tdrl.modules.networks.layers import ensemble_mlp
from tdrl.modules.networks.specs import observation_size


class Prediction(NamedTuple):
    """A Gaussian over the standardised change of state and reward. Shapes are [members, B, ...]."""

    mean: Tensor
    log_variance: Tensor
    termination_logit: Tensor


class ProbabilisticEnsemble(nn.Module):
    """Predicts the change of state and the reward, as a Gaussian for each member.

    Args:
        elites: How many of the best members `sample` draws from.
    """

    elites: Tensor
    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (200, 200, 200, 200),
        *,
        members: int = 7,
        elites: int = 5,
        learn_termination: bool = False,
    ) -> None:
        super().__init__()
        if not 1 <= elites <= members:
            raise ValueError(f"Cannot choose {elites} elites from {members} members.")
        self.members, self.learn_termination = members, learn_termination
        inputs = observation_size(observation_spec) + action_spec.shape[-1]
        self._targets = targets = observation_size(observation_spec) + 1
        outputs = 2 * targets + (1 if learn_termination else 0)
        self.net = ensemble_mlp(members, inputs, hidden, outputs, activation=nn.SiLU)
        self.max_log_variance = nn.Parameter(torch.full((targets,), 0.5))
        self.min_log_variance = nn.Parameter(torch.full((targets,), -10.0))
        self.register_buffer("elites", torch.arange(elites))
        for name, size in (("input", inputs), ("target", targets)):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))

    def reset_parameters(self) -> None:
        """Return the bounds of the log-variance to their first values."""
        nn.init.constant_(self.max_log_variance, 0.5)
        nn.init.constant_(self.min_log_variance, -10.0)

    def forward(
        self, observation: Tensor, action: Tensor, members: Tensor | None = None
    ) -> Prediction:
        """Return the prediction of each member, or of those whose indices are in `members`.

        Inputs have shape [B, ...] if all members share them, or else [members, B, ...].
        """
        inputs = (torch.cat([observation, action], -1) - self.input_mean) / self.input_std
        if members is None:
            output = self.net(inputs)
        else:
            weights = {name: weight[members] for name, weight in self.net.named_parameters()}
            output = torch.func.functional_call(self.net, weights, inputs)
        size = self._targets
        log_variance = bound_log_variance(
            output[..., size : 2 * size], self.min_log_variance, self.max_log_variance
        )
        return Prediction(output[..., :size], log_variance, output[..., 2 * size :])

    def target(self, observation: Tensor, next_observation: Tensor, reward: Tensor) -> Tensor:
        """Return what `Prediction.mean` aims at: the standardised change of state and reward."""
        change = torch.cat([next_observation - observation, reward], -1)
        return (change - self.target_mean) / self.target_std

    def standardize_on(
        self, observation: Tensor, action: Tensor, next_observation: Tensor, reward: Tensor
    ) -> None:
        """Set the means and deviations of inputs and targets from transitions of shape [B, ...]."""
        inputs = torch.cat([observation, action], -1)
        targets = torch.cat([next_observation - observation, reward], -1)
        self.input_mean.copy_(inputs.mean(0))
        self.target_mean.copy_(targets.mean(0))
        # An input that never varied is left unscaled; a target that never varied stays constant.
        deviation = inputs.std(0, correction=0)
        self.input_std.copy_(deviation.where(deviation > 1e-6, 1.0))
        self.target_std.copy_(targets.std(0, correction=0).clamp(min=1e-4))

    @torch.no_grad()
    def sample(self, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Draw the next observation, reward [B, 1] and termination [B] from random elites."""
        rows, elites = len(observation), len(self.elites)
        # Dealing the rows out to the elites costs one member's work, not the ensemble's.
        dealt = torch.randperm(-(-rows // elites) * elites, device=observation.device)
        hands = (dealt % rows).view(elites, -1)
        prediction = self(observation[hands], action[hands], self.elites)
        mean, log_variance, logit = (
            part.flatten(0, 1)[dealt.argsort()[:rows]] for part in prediction
        )
        change = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
        change = change * self.target_std + self.target_mean
        terminated = (torch.rand_like(logit) < logit.sigmoid()).any(-1)
        return observation + change[:, :-1], change[:, -1:], terminated
