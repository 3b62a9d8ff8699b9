"""On-policy losses: TorchRL's PPO and A2C fitted to our networks, and TRPO's surrogate.

They read `observation`, the actor's `sample` and its `action_log_prob`, `advantage` [B, 1] and
`value_target`. `Advantages` writes the last two, and so does TorchRL's `GAE`.
"""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl import objectives

from tdrl.modules import DistributionActor


class _Policy(TensorDictModuleBase):
    """The part of a `ProbabilisticActor` that TorchRL's losses use."""

    def __init__(self, actor: DistributionActor) -> None:
        super().__init__()
        self.in_keys, self.out_keys = ["observation"], ["sample"]
        self.log_prob_keys, self.dist_sample_keys = ["action_log_prob"], ["sample"]
        self.actor = actor

    def get_dist(self, batch: TensorDictBase) -> Distribution:
        return self.actor.distribution(batch["observation"])


def _stock_arguments(actor: DistributionActor, critic: nn.Module) -> dict[str, Any]:
    return {
        "actor_network": _Policy(actor),
        "critic_network": TensorDictModule(critic, ["observation"], ["state_value"]),
        "loss_critic_type": "l2",
        "functional": False,
    }


class PPOLoss(objectives.ClipPPOLoss):
    """Proximal Policy Optimization (Schulman et al. 2017, equations 7 and 9)."""

    def __init__(
        self,
        actor: DistributionActor,
        critic: nn.Module,
        *,
        clip: float = 0.2,
        entropy_weight: float = 0.0,
        critic_weight: float = 0.5,
    ) -> None:
        weights = {"entropy_coeff": entropy_weight, "critic_coeff": critic_weight}
        super().__init__(
            **_stock_arguments(actor, critic),
            **weights,
            clip_epsilon=clip,
            log_explained_variance=False,
        )
        self.set_keys(action="sample", sample_log_prob="action_log_prob")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super().forward(tensordict).exclude("ESS", "max_ratio", "mean_ratio")

    def _get_entropy(self, dist: Distribution, adv_shape: Any) -> Tensor:
        # TorchRL's branches on whether the entropy is finite, which a trace cannot follow.
        return dist.entropy().unsqueeze(-1)


class A2CLoss(objectives.A2CLoss):
    """Advantage actor-critic (Mnih et al. 2016, section 4), with synchronous envs."""

    def __init__(
        self,
        actor: DistributionActor,
        critic: nn.Module,
        *,
        entropy_weight: float = 0.0,
        critic_weight: float = 0.5,
    ) -> None:
        weights = {"entropy_coeff": entropy_weight, "critic_coeff": critic_weight}
        super().__init__(**_stock_arguments(actor, critic), **weights)
        self.set_keys(action="sample")

    def get_entropy_bonus(self, dist: Distribution) -> Tensor:
        return dist.entropy().unsqueeze(-1)


class StateValueLoss(objectives.LossModule):
    """The squared error of state values."""

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = critic

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        error = self.critic(tensordict["observation"]) - tensordict["value_target"]
        return TensorDict(loss_critic=error.square().mean())


class TRPOLoss(objectives.LossModule):
    """The surrogate of Schulman et al. 2015 (equation 14), and the critic's loss.

    The bound on the KL divergence is `TrustRegionLearner`'s job.
    """

    def __init__(
        self, actor: DistributionActor, critic: nn.Module, *, entropy_weight: float = 0.0
    ) -> None:
        super().__init__()
        self.actor = actor
        self.critic_loss = StateValueLoss(critic)
        self.entropy_weight = entropy_weight

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        objective = self.surrogate(self.distribution(tensordict), tensordict)
        return self.critic_loss(tensordict).set("loss_objective", objective)

    def distribution(self, batch: TensorDictBase) -> Distribution:
        return self.actor.distribution(batch["observation"])

    def surrogate(self, distribution: Distribution, batch: TensorDictBase) -> Tensor:
        """To be minimised."""
        ratio = (distribution.log_prob(batch["sample"]) - batch["action_log_prob"]).exp()
        gain = ratio * batch["advantage"].squeeze(-1) + self.entropy_weight * distribution.entropy()
        loss: Tensor = -gain.mean()
        return loss
