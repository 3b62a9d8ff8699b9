"""On-policy losses: TorchRL's PPO and A2C fitted to our networks, and TRPO's surrogate.

They read `observation`, the actor's `sample` and its `action_log_prob`, `advantage` [B, 1] and
`value_target`. `Advantages` writes the last two, and so does TorchRL's `GAE`. A batch of
consecutive steps that lacks them gets them from the loss's `value_estimator`. The sample of a
`ProbabilisticActor` is its `action`.
"""

from dataclasses import dataclass
from typing import Any

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl import objectives
from torchrl.objectives import ValueEstimators, value

from tdrl.functional.distributions import entropy
from tdrl.modules import DistributionActor
from tdrl.modules.adapters.from_torchrl import adopt_state_value
from tdrl.modules.adapters.loss_networks import as_distribution_actor, is_probabilistic
from tdrl.modules.networks.layers import at_rest
from tdrl.objectives.caution import Caution
from tdrl.objectives.contract import EstimatorError, KeyedModule, LossContract

_DIAGNOSTICS = "ESS", "max_ratio", "mean_ratio"
_ESTIMATORS = {
    ValueEstimators.GAE: value.GAE,
    ValueEstimators.TD0: value.TD0Estimator,
    ValueEstimators.TD1: value.TD1Estimator,
    ValueEstimators.TDLambda: value.TDLambdaEstimator,
}


@dataclass
class _Keys:
    observation: NestedKey = "observation"
    action: NestedKey = "sample"
    sample_log_prob: NestedKey = "action_log_prob"
    advantage: NestedKey = "advantage"
    value_target: NestedKey = "value_target"
    value: NestedKey = "state_value"
    reward: NestedKey = "reward"
    done: NestedKey = "done"
    terminated: NestedKey = "terminated"


class _Policy(TensorDictModuleBase):
    """The part of a `ProbabilisticActor` that TorchRL's losses use."""

    def __init__(self, actor: DistributionActor) -> None:
        super().__init__()
        self.out_keys = ["sample"]
        self.log_prob_keys, self.dist_sample_keys = ["action_log_prob"], ["sample"]
        self.actor, self.keys = actor, _Keys()

    @property
    def in_keys(self) -> list[NestedKey]:
        return [self.keys.observation]

    def get_dist(self, batch: TensorDictBase) -> Distribution:
        return self.actor.distribution(batch[self.keys.observation])


def _stock_arguments(actor: nn.Module, critic: nn.Module) -> dict[str, Any]:
    return {
        "actor_network": _Policy(as_distribution_actor(actor)),
        "critic_network": KeyedModule(adopt_state_value(critic), _Keys(), ["observation"], "value"),
        "loss_critic_type": "l2",
        "functional": False,
    }


def _sample_key(actor: nn.Module) -> str:
    return "action" if is_probabilistic(actor) else "sample"


def _with_caution(loss: Any, batch: TensorDictBase, terms: TensorDictBase) -> TensorDictBase:
    if loss.caution is None:
        return terms
    best, advantage = loss.actor_network.get_dist(batch).mode, batch[loss.tensor_keys.advantage]
    penalty = loss.caution.penalty(best, advantage)
    return terms.set("loss_objective", terms["loss_objective"] + penalty)


class PPOLoss(LossContract, objectives.ClipPPOLoss):
    """Proximal Policy Optimization (Schulman et al. 2017, equations 7 and 9).

    Args:
        critic: Maps observations to state values, [batch, 1].
        clip: The objective gains nothing from probability ratios further than this from 1.
        critic_weight: The weight of the critic's squared error.
    """

    default_keys = _AcceptedKeys = _Keys
    out_keys: list[NestedKey]

    def __init__(
        self,
        actor: nn.Module,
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
        self.actor_network.keys = self.critic_network.keys = self.tensor_keys
        self.set_keys(action="sample", sample_log_prob="action_log_prob")
        self.in_keys = ["observation", "sample", "action_log_prob", "advantage", "value_target"]
        self.set_keys(action=_sample_key(actor))
        self.out_keys = [key for key in self.out_keys if key not in _DIAGNOSTICS]
        self.caution: Caution | None = None

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the scalars of `out_keys`."""
        return _with_caution(self, tensordict, super().forward(tensordict).exclude(*_DIAGNOSTICS))

    def _get_entropy(self, dist: Distribution, adv_shape: Any) -> Tensor:
        # TorchRL's branches on whether the entropy is finite, which a trace cannot follow.
        return entropy(dist).unsqueeze(-1)


class A2CLoss(LossContract, objectives.A2CLoss):
    """Advantage actor-critic (Mnih et al. 2016, section 4). The arguments are as for `PPOLoss`."""

    default_keys = _AcceptedKeys = _Keys

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        entropy_weight: float = 0.0,
        critic_weight: float = 0.5,
    ) -> None:
        weights = {"entropy_coeff": entropy_weight, "critic_coeff": critic_weight}
        super().__init__(**_stock_arguments(actor, critic), **weights)
        self.actor_network.keys = self.critic_network.keys = self.tensor_keys
        self.set_keys(action="sample")
        self.in_keys = ["observation", "sample", "advantage", "value_target"]
        self.set_keys(action=_sample_key(actor))
        self.caution: Caution | None = None

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the scalars of `out_keys`."""
        return _with_caution(self, tensordict, super().forward(tensordict))

    def get_entropy_bonus(self, dist: Distribution) -> Tensor:
        """Return the distribution's entropy, [batch, 1]."""
        return entropy(dist).unsqueeze(-1)


class StateValueLoss(LossContract, objectives.LossModule):
    """The mean squared error of `critic`, which maps observations to `value_target`'s shape."""

    default_keys = _AcceptedKeys = _Keys
    default_value_estimator = ValueEstimators.GAE

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = adopt_state_value(critic)
        self.in_keys, self.out_keys = ["observation", "value_target"], ["loss_critic"]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return `loss_critic`."""
        keys = self.tensor_keys
        if tensordict.get(keys.value_target, None) is None:
            tensordict = self.value_estimator(tensordict.copy())
        if (counted := self.counted_rows(tensordict)) is not None:
            tensordict = tensordict[counted]
        error = self.critic(tensordict[keys.observation]) - tensordict[keys.value_target]
        return TensorDict(loss_critic=error.square().mean())

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Choose the estimator for batches without targets: GAE, TD(0), TD(1) or TD(lambda)."""
        value_type = value_type or self.default_value_estimator
        if value_type in _ESTIMATORS:
            hyperparams = objectives.default_value_kwargs(value_type) | hyperparams
            value_type, hyperparams["differentiable"] = _ESTIMATORS[value_type], False
        elif isinstance(value_type, ValueEstimators):
            raise EstimatorError(f"This loss takes GAE, TD0, TD1 or TDLambda, not {value_type}.")
        critic = KeyedModule(self.critic, self.tensor_keys, ["observation"], "value")
        super().make_value_estimator(value_type, **{"value_network": critic, **hyperparams})
        self.set_keys()  # hands the names to the new estimator


class TRPOLoss(LossContract, objectives.LossModule):
    """The surrogate of Schulman et al. 2015 (equation 14), and the critic's loss.

    The bound on the KL divergence is `TrustRegionLearner`'s job. The arguments are `PPOLoss`'s.
    """

    default_keys = _AcceptedKeys = _Keys

    def __init__(self, actor: nn.Module, critic: nn.Module, *, entropy_weight: float = 0.0) -> None:
        super().__init__()
        self.actor = as_distribution_actor(actor)
        self.critic_loss = StateValueLoss(critic)
        self.entropy_weight = entropy_weight
        self.caution: Caution | None = None
        self.in_keys = ["observation", "sample", "action_log_prob", "advantage", "value_target"]
        self.out_keys = ["loss_critic", "loss_objective"]
        self.set_keys(action=_sample_key(actor))

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return `loss_critic` and `loss_objective`."""
        if tensordict.get(self.tensor_keys.advantage, None) is None:
            tensordict = self.value_estimator(tensordict.copy())
        if (counted := self.counted_rows(tensordict)) is not None:
            tensordict = tensordict[counted]
        objective = self.surrogate(self.distribution(tensordict), tensordict)
        return self.critic_loss(tensordict).set("loss_objective", objective)

    def set_keys(self, **keys: NestedKey | None) -> None:
        """Rename entries, as in `set_keys(action=("agent", "torque"))`. None restores a name."""
        super().set_keys(**keys)
        self.critic_loss.set_keys(**keys)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Choose the estimator for batches without advantages, as `StateValueLoss` does."""
        self.critic_loss.make_value_estimator(value_type, **hyperparams)

    @property
    def value_estimator(self) -> value.ValueEstimatorBase:
        """The estimator for batches without advantages."""
        return self.critic_loss.value_estimator

    def distribution(self, batch: TensorDictBase) -> Distribution:
        """Return the actor's distribution. Dropout rests, or a policy would differ from itself."""
        with at_rest(self.actor):
            return self.actor.distribution(batch[self.tensor_keys.observation])

    def surrogate(self, distribution: Distribution, batch: TensorDictBase) -> Tensor:
        """Return the scalar to minimise: minus the mean of ratio times advantage, and the bonus."""
        keys = self.tensor_keys
        ratio = (distribution.log_prob(batch[keys.action]) - batch[keys.sample_log_prob]).exp()
        gain = ratio * batch[keys.advantage].squeeze(-1)
        loss = -(gain + self.entropy_weight * entropy(distribution)).mean()
        if self.caution is not None:
            loss = loss + self.caution.penalty(distribution.mode, batch[keys.advantage])
        return loss
