"""What the continuous off-policy losses share: networks with targets, and the Bellman step."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import LossModule

from tdrl.objectives.values import Values

Members = Tensor | slice | None
"""Some members of a critic ensemble, or all of them."""


class ActorCriticLoss(LossModule):
    """Reads `observation`, `action` and, under `next`, `observation`, `reward` and `terminated`.

    It honours `steps_to_next_obs` (n-step rows) and `priority_weight`, and writes `td_error`.
    Each `loss_*` term has gradients for its own parameters only, so one optimiser can take the sum.
    """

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
        critic: nn.Module,
        values: Values,
        discount: float,
        target_actor: bool,
    ) -> None:
        super().__init__()
        self.in_keys: list[Any] = ["observation", "action"]
        self.in_keys += [("next", key) for key in ("observation", "reward", "terminated")]
        self.convert_to_functional(actor, "actor", create_target_params=target_actor)
        self.convert_to_functional(critic, "critic", create_target_params=True)
        self.values = values
        self.register_buffer("discount", torch.tensor(float(discount)))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = tensordict if tensordict.ndim == 1 else tensordict.reshape(-1)
        observation, next_observation = batch["observation"], batch["next", "observation"]
        action = self.actor.bounds.to_unit(batch["action"])

        with torch.no_grad():
            # Only termination stops the bootstrap: a time limit is not part of the task.
            discount = self.discount * ~batch["next", "terminated"].reshape(-1, 1)
            if "steps_to_next_obs" in batch:
                discount = discount ** batch["steps_to_next_obs"].reshape(-1, 1)
            next_action, bonus = self._next_action(next_observation)
            reward = batch["next", "reward"].reshape(-1, 1) + discount * bonus
            next_prediction = self._predict(
                self.target_critic_params.data,
                next_observation,
                next_action,
                self._target_members(),
            )
        prediction = self._predict(self.critic_params, observation, action)
        losses, priority = self.values.regress(prediction, next_prediction, reward, discount)
        if "priority_weight" in batch:
            losses = losses * batch["priority_weight"].reshape(-1)
        tensordict.set("td_error", priority.detach().reshape(tensordict.shape))

        q_value = self.values.for_policy(prediction.detach()).mean()
        terms = self._policy_terms(observation.detach(), action)  # an encoder learns from critics
        terms |= self._more_terms(batch, action, next_action, discount)
        return TensorDict(loss_qvalue=losses.mean(), q_value=q_value, **terms)

    @torch.no_grad()
    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """[B]: the critics' value of actions in the env's own range."""
        return self._policy_value(observation, self.actor.bounds.to_unit(action))

    def _next_action(self, observation: Tensor) -> tuple[Tensor, Tensor | float]:
        """The action to bootstrap from, and what is added to its value ([B, 1])."""
        raise NotImplementedError

    def _policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _more_terms(
        self, batch: TensorDictBase, action: Tensor, next_action: Tensor, discount: Tensor
    ) -> dict[str, Tensor]:
        """Of further critics, which share the Bellman step's action and discount."""
        return {}

    def _target_members(self) -> Members:
        return None

    def _policy_members(self) -> Members:
        return None

    def _policy_value(self, observation: Tensor, action: Tensor) -> Tensor:
        critics, members = self.critic_params.detach(), self._policy_members()
        return self.values.for_policy(self._predict(critics, observation, action, members))

    def _predict(
        self, params: TensorDictBase, observation: Tensor, action: Tensor, members: Members = None
    ) -> Tensor:
        if members is not None and self.critic.is_batched:  # the others need not be computed
            params, members = params.apply(lambda weights: weights[members]), None
        prediction: Tensor = call_with(params, self.critic, observation, action)
        return prediction if members is None else prediction[members]


def call_with(params: TensorDictBase, network: nn.Module, *inputs: Tensor) -> Any:
    with params.to_module(network, preserve_module_state=False):
        return network(*inputs)
