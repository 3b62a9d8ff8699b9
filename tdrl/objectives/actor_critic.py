"""What the continuous off-policy losses share: networks with targets, and the Bellman step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import dispatch
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.value import TD0Estimator

from tdrl.errors import log
from tdrl.modules.adapters.loss_networks import as_actor, as_critic
from tdrl.modules.networks.actors import DeterministicActor
from tdrl.modules.networks.predicting import FLAGS, DynamicsCritic
from tdrl.objectives.caution import Caution
from tdrl.objectives.contract import EstimatorError, LossContract, check_multi_step
from tdrl.objectives.values import ScalarValues, Values

Members = Tensor | slice | None
"""Some members of a critic ensemble, or all of them."""
Critics = nn.Module | Sequence[nn.Module]
"""A `Critic`, a `ValueOperator`, or a list of networks for an ensemble."""


class ActorCriticLoss(LossContract, LossModule):
    """The base of off-policy losses with a continuous actor and an ensemble of critics.

    It reads `observation`, `action` and, under `next`, `observation`, `reward` and `terminated`.
    It honours `steps_to_next_obs` (n-step rows) and `priority_weight`, and writes the absolute
    `td_error`. `set_keys` renames any of these. Each `loss_*` term has gradients for its own
    parameters only, so one optimiser can take the sum.

    A subclass defines `next_action` and `policy_terms`, and adds what else it returns to
    `out_keys`. It may also override `predictions`, `more_terms`, `target_members`,
    `policy_members` and `policy_value`. In all of these, a batch has one dimension and the
    default keys, and actions lie in [-1, 1].

    Args:
        actor: An `Actor` with `bounds`, or one of TorchRL's. Its parameters are `actor_params`.
        critic: Maps observations and actions to [members, batch, outputs], as `Critic` does; or a
            list of `ValueOperator`s. The errors of a `DynamicsCritic` join `loss_qvalue`, and are
            reported as `prediction_error` and `dynamics_error`.
        values: What the critic's outputs mean.
        target_actor: Whether `target_actor_params` is a delayed copy, or the actor's own weights.
        target_critic: The same for `target_critic_params`.

    Attributes:
        caution: A `Caution` if the actions correct a controller, or else None.
    """

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"
        action: NestedKey = "action"
        reward: NestedKey = "reward"
        cost: NestedKey = "cost"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        steps_to_next_obs: NestedKey = "steps_to_next_obs"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.TD0
    actor_class: type = DeterministicActor
    """The role that a TorchRL actor is given."""

    actor: Any
    critic: Any
    actor_params: TensorDictParams
    critic_params: TensorDictParams
    target_actor_params: TensorDictParams
    target_critic_params: TensorDictParams
    discount: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        values: Values,
        discount: float,
        target_actor: bool,
        target_critic: bool = True,
    ) -> None:
        super().__init__()
        actor = as_actor(actor, self.actor_class)
        critic = as_critic(critic, actor)
        following = [("next", key) for key in ("observation", "reward", "terminated")]
        self.in_keys = ["observation", "action", *following]
        self.out_keys = ["loss_qvalue", "q_value", "loss_actor"]
        self.learns_dynamics = isinstance(critic, DynamicsCritic) and critic.can_predict
        if self.learns_dynamics:
            self.out_keys += critic.errors
        elif isinstance(critic, DynamicsCritic):
            log.warning(f"The critic's last layer is your own, so {FLAGS} have no effect.")
        self.convert_to_functional(actor, "actor", create_target_params=target_actor)
        self.convert_to_functional(critic, "critic", create_target_params=target_critic)
        self.values = values
        self.caution: Caution | None = None
        self.register_buffer("discount", torch.tensor(float(discount)))

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the scalars of `out_keys` for transitions of any batch shape."""
        self.check_networks()
        check_multi_step(tensordict, self)
        batch, counted = self._with_default_keys(tensordict), self.counted_rows(tensordict)
        if counted is not None:
            batch = batch[counted]
        terms, priority = self._terms(batch if batch.ndim == 1 else batch.reshape(-1))
        if counted is not None:
            priority = priority.new_zeros(counted.shape).masked_scatter(counted, priority)
        tensordict.set(self.tensor_keys.priority, priority.reshape(tensordict.shape))
        return TensorDict(terms)

    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the critics' value, [batch], of actions in the env's range. Nothing is changed."""
        with self.observing():
            return self.policy_value(observation, self.actor.bounds.to_unit(action))

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Set the discount, as in `make_value_estimator(gamma=0.98)`. Only TD(0) is possible."""
        if isinstance(value_type, TD0Estimator) and not value_type.average_rewards:
            value_type, hyperparams = None, {"gamma": value_type.gamma}
        others = sorted(hyperparams.keys() - {"gamma", "device"})
        if others or value_type not in (None, ValueEstimators.TD0, TD0Estimator):
            raise EstimatorError(
                f"{type(self).__name__} takes TD0 and its gamma, not {others or value_type}. For "
                "longer returns, sample n-step rows, which have `steps_to_next_obs`."
            )
        self.discount.fill_(float(hyperparams.get("gamma", self.discount)))

    @property
    def value_estimator(self) -> TD0Estimator:
        """A TD(0) estimator whose `gamma` is this loss's `discount`."""
        estimator = TD0Estimator(gamma=0.0, value_network=None)
        estimator.gamma = self.discount
        return estimator

    def next_action(self, observation: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the action to bootstrap from, and a bonus to its value, [batch, 1] or a number.

        It is called with the next observations, and without gradients.
        """
        raise NotImplementedError

    def policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        """Return the scalar `loss_actor`, and any other terms and metrics of the policy."""
        raise NotImplementedError

    def predictions(
        self, observation: Tensor, action: Tensor, next_observation: Tensor, next_action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the critics' outputs for these steps, and those to bootstrap from.

        Both are [members, batch, outputs]. No gradient flows through the second.
        """
        with torch.no_grad():
            targets, members = self.target_critic_params.data, self.target_members()
            ahead = self.predict(targets, next_observation, next_action, members)
        return self.predict(self.critic_params, observation, action), ahead

    def more_terms(
        self, batch: TensorDictBase, action: Tensor, next_action: Tensor, discount: Tensor
    ) -> dict[str, Tensor]:
        """Return the terms of further critics, which share the Bellman step's action and discount.

        `discount` has shape [batch, 1], and is zero after a termination.
        """
        return {}

    def target_members(self) -> Members:
        """Return the critics that this update bootstraps from."""
        return None

    def policy_members(self) -> Members:
        """Return the critics that the actor follows."""
        return slice(-1) if self._has_witness() else None

    def policy_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the value that the actor maximises, [batch]. It gives the critics no gradient."""
        critics, members = self.critic_params.detach(), self.policy_members()
        return self.values.for_policy(self.predict(critics, observation, action, members))

    def predict(
        self, params: TensorDictBase, observation: Tensor, action: Tensor, members: Members = None
    ) -> Tensor:
        """Return the outputs, [members, batch, outputs], of the critics with weights `params`."""
        if members is not None and self.critic.is_batched:  # the others need not be computed
            weights = params.values(True, True)
            if all(x.ndim > 1 and len(x) == self.critic.members for x in weights):
                params, members = params.apply(lambda weights: weights[members]), None
        prediction: Tensor = call_with(params, self.critic, observation, action)
        return prediction if members is None else prediction[members]

    def _terms(self, batch: TensorDictBase) -> tuple[dict[str, Tensor], Tensor]:
        observation, next_observation = batch["observation"], batch["next", "observation"]
        action = self.actor.bounds.to_unit(batch["action"])
        with torch.no_grad():
            discount = self._discounts(batch)
            next_action, bonus = self.next_action(next_observation)
            reward = batch["next", "reward"].reshape(-1, 1) + discount * bonus
        prediction, ahead = self.predictions(observation, action, next_observation, next_action)
        ahead = ahead.detach() if ahead.requires_grad else ahead
        errors = {}
        if self.learns_dynamics:
            critic, targets = self.critic, self.target_critic_params.data
            with torch.no_grad(), targets.to_module(critic, preserve_module_state=False):
                next_values, next_hidden = critic.values_and_hidden(next_observation, next_action)
            with self.critic_params.to_module(critic, preserve_module_state=False):
                values, hidden = critic.values_and_hidden(observation, action)
                change = (next_observation - observation).detach()
                errors = critic.prediction_errors(hidden, next_hidden, change)
            if self._predicts_plainly():  # the compiler then drops the passes of `predictions`
                prediction, ahead = values, next_values if len(ahead) == len(values) else ahead
        caution, has_witness = self.caution, self._has_witness()
        if caution is not None and has_witness:
            losses, priority = self.values.regress(prediction[:-1], ahead[:-1], reward, discount)
            squares, _ = self.values.regress(prediction[-1:], ahead[-1:], reward, discount)
            weights = caution.row_weights(priority.detach(), batch["next", "terminated"])
            losses = losses * weights + squares
        else:
            losses, priority = self.values.regress(prediction, ahead, reward, discount)
        loss = weighted_mean(self.critic.with_errors(losses, errors) if errors else losses, batch)

        q_value = self.values.for_policy(prediction.detach()).mean()
        terms = self.policy_terms(observation.detach(), action)  # an encoder learns from critics
        if caution is not None:
            seen, critics = observation.detach(), self.critic_params.detach()
            with self.actor_params.to_module(self.actor, preserve_module_state=False):
                best = self.actor.best_unit_action(seen)
            penalty = caution.penalty(best, priority)
            if has_witness:
                gains = self.predict(critics, seen, best) - self.predict(critics, seen, 0 * best)
                penalty = penalty + caution.hidden_loss(best, gains[..., 0], squares)
            terms["loss_actor"] = terms["loss_actor"] + penalty
        terms |= self.more_terms(batch, action, next_action, discount)
        terms |= {name: error.detach().mean() for name, error in errors.items()}
        return {"loss_qvalue": loss, "q_value": q_value, **terms}, priority.detach()

    def _has_witness(self) -> bool:
        """Whether the last critic checks the others, as `Caution` explains."""
        if self.caution is None or not isinstance(self.values, ScalarValues):
            return False
        return self.critic.members > 1 and self.target_members() is None

    def _discounts(self, batch: TensorDictBase) -> Tensor:
        # Only termination stops the bootstrap: a time limit is not part of the task.
        discount = self.discount * ~batch["next", "terminated"].reshape(-1, 1)
        if "steps_to_next_obs" in batch:
            discount = discount ** batch["steps_to_next_obs"].reshape(-1, 1)
        return discount

    def _predicts_plainly(self) -> bool:
        return self.critic.is_plain and all(
            getattr(getattr(self, name), "__func__", None) is function
            for name, function in _PLAIN_HOOKS.items()
        )

    def _with_default_keys(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Also in the networks' precision, since some of TorchRL's envs give float64."""
        batch, dtype = tensordict.copy(), self.discount.dtype
        for field, default in vars(self._AcceptedKeys()).items():
            name = getattr(self.tensor_keys, field)
            for source, place in ((name, default), (("next", name), ("next", default))):
                value = tensordict.get(source, None)
                if isinstance(value, Tensor) and value.dtype == torch.float64:
                    batch.set(place, value.to(dtype))
                elif name != default and value is not None:
                    batch.set(place, value)
                elif name != default:
                    batch.pop(place, None)
        return batch


_PLAIN_HOOKS = {name: getattr(ActorCriticLoss, name) for name in ("predictions", "predict")}


def call_with(params: TensorDictBase, network: nn.Module, *inputs: Tensor) -> Any:
    """Return `network(*inputs)` as computed with the weights `params`, such as a target's."""
    with params.to_module(network, preserve_module_state=False):
        return network(*inputs)


def weighted_mean(losses: Tensor, batch: TensorDictBase) -> Tensor:
    """Return the mean of the rows' losses, [batch], each times any `priority_weight`."""
    if "priority_weight" in batch:
        losses = losses * batch["priority_weight"].reshape(-1)
    return losses.mean()
