"""From a rollout to the advantages and value targets of a policy gradient."""

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives.value.functional import generalized_advantage_estimate

from tdrl.modules import Encoder
from tdrl.modules.networks.layers import at_rest
from tdrl.objectives.constraint import Constraint
from tdrl.objectives.return_scale import signals
from tdrl.protocols import AUTORESET


class Advantages:
    """Generalised advantage estimation (Schulman et al. 2016, equation 16).

    It bootstraps through a time limit from the episode's true final observation.

    Args:
        critic: Maps observations to [..., 1], or with a `constraint` to [..., 1 + costs].
        gae_lambda: From 0 for one-step errors to 1 for whole returns.
        normalize: Whether advantages are standardised over the whole batch.
        constraint: It blends the advantages of the reward and of the costs into one.
        encoder: It turns observations into the critic's features.
    """

    def __init__(
        self,
        critic: nn.Module,
        discount: float = 0.99,
        gae_lambda: float = 0.95,
        *,
        normalize: bool = True,
        constraint: Constraint | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self.critic, self.constraint, self.encoder = critic, constraint, encoder
        self.discount, self.gae_lambda, self.normalize = discount, gae_lambda, normalize

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Set `advantage` and `value_target` in consecutive steps, [time] or [envs, time]."""
        with at_rest(self.critic, self.encoder):
            steps = self.encoder.rollout(batch) if self.encoder else batch
            after = steps["next"]
            value, next_value = self.critic(steps["observation"]), self.critic(after["observation"])
        done = after["done"]
        if AUTORESET in batch:  # the step before a marked one is the last to be learned from
            done = done.clone()
            done[..., :-1, :] |= batch[AUTORESET][..., 1:, :]
        advantage, target = generalized_advantage_estimate(
            self.discount,
            self.gae_lambda,
            value,
            next_value,
            signals(steps, costs=value.shape[-1] - 1),
            done.expand_as(value),
            after["terminated"].expand_as(value),
            time_dim=batch.ndim - 1,
        )
        if self.constraint is not None:
            advantage = self.constraint.blend(advantage).unsqueeze(-1)
        acted = steps["mask"].unsqueeze(-1) if "mask" in steps else None
        if AUTORESET in batch:
            acted = ~batch[AUTORESET]
        if self.normalize:
            counted = advantage if acted is None else advantage[acted]
            advantage = (advantage - counted.mean()) / (counted.std(correction=0) + 1e-8)
        if acted is not None:  # nothing is learned from an agent that has left, or a reset
            advantage, target = advantage * acted, target.where(acted, value)
        return batch.update({"advantage": advantage, "value_target": target})
