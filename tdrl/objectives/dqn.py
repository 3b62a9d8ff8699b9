"""Deep Q-learning for a `QNetwork`, with the parameters and value estimators of TorchRL's."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import QValueActor

from tdrl.modules import QNetwork
from tdrl.modules.adapters.loss_networks import as_actor
from tdrl.modules.networks.extras import join_extras
from tdrl.objectives.contract import LossContract, check_multi_step
from tdrl.spaces import MASK


class DQNLoss(LossContract, objectives.DQNLoss):
    """Deep Q-learning (Mnih et al. 2015, algorithm 1).

    It reads transitions whose actions are indices or one-hot, honours `steps_to_next_obs` and
    `priority_weight`, writes the absolute `td_error`, and returns `loss_qvalue`. Targets take the
    best of the actions that the next state's mask allows.

    Args:
        network: A `QNetwork`, or a `QValueActor`.
        double: The network picks the next action that its target values (van Hasselt et al. 2016).
        error: The squared error, or "smooth_l1" for the paper's clipped one.
    """

    @dataclass
    class _AcceptedKeys(objectives.DQNLoss.default_keys):
        observation: NestedKey = "observation"

    default_keys = _AcceptedKeys
    network: QNetwork

    def __init__(
        self,
        network: nn.Module,
        *,
        discount: float = 0.99,
        double: bool = True,
        error: Literal["l2", "smooth_l1"] = "smooth_l1",
    ) -> None:
        network = as_actor(network, QNetwork)
        actor = QValueActor(network, in_keys=["observation"], action_space="categorical")
        super().__init__(
            actor,
            loss_function=error,
            double_dqn=double,
            action_space="categorical",
            reduction="none",
        )
        super().make_value_estimator(gamma=discount)
        self.__dict__["network"] = network  # not a submodule: its parameters are listed already
        following = [("next", key) for key in ("observation", "reward", "done", "terminated")]
        self.in_keys = ["observation", "action", *following]
        self.out_keys = ["loss_qvalue", "q_value"]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return `loss_qvalue` and the mean `q_value` for transitions of any batch shape."""
        self.check_networks()
        check_multi_step(tensordict, self)
        keys, online = self.tensor_keys, self.value_network_params
        # A batch that no policy has prepared still has its masks as entries.
        apart = self.network.mask_size and MASK in tensordict
        batch = join_extras(tensordict, [MASK] if apart else [])
        values = self._values(online, batch[keys.observation])
        value = _chosen(values, tensordict[keys.action])
        with torch.no_grad():
            following = batch["next", keys.observation]
            own = self._values(online.data, following) if self.double_dqn else None
            ahead = self._values(self.target_value_network_params, following)
            choices = self.network.masked(ahead if own is None else own, following)
            ahead = ahead.gather(-1, choices.argmax(-1, keepdim=True))
            target = self.value_estimator.value_estimate(tensordict.copy(), next_value=ahead)
        target = target.squeeze(-1).to(value.dtype)
        # TorchRL squares the error, which would double the exponent of prioritised replay.
        tensordict.set(keys.priority, (value.detach() - target).pow(2).sqrt())
        losses = objectives.distance_loss(value, target, self.loss_function)
        if (weight := tensordict.get(keys.priority_weight, None)) is not None:
            losses = losses * weight.reshape(losses.shape)
        counted = self.counted_rows(tensordict)
        if counted is not None:
            losses, value = losses[counted], value[counted]
        return TensorDict(loss_qvalue=losses.mean(), q_value=value.detach().mean())

    @property
    def discount(self) -> Tensor:
        """The discount of one step."""
        return self.value_estimator.gamma

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Choose TD(0), TD(1) or TD(lambda), as in TorchRL. Without `gamma`, the discount stays."""
        super().make_value_estimator(value_type, **{"gamma": float(self.discount), **hyperparams})
        self._forward_value_estimator_keys()

    def _forward_value_estimator_keys(self, **_: Any) -> None:
        names = ("reward", "done", "terminated")  # it is given the values, and needs no others
        self.value_estimator.set_keys(**{name: getattr(self.tensor_keys, name) for name in names})

    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the network's value, [batch], of these actions. Nothing is changed."""
        with self.observing():
            return _chosen(self.network(self.network.seen(observation)), action)

    def _values(self, params: TensorDictBase, observation: Tensor) -> Tensor:
        if observation.dtype == torch.float64:  # as some of TorchRL's envs give it
            observation = observation.to(next(self.parameters()).dtype)
        with params.to_module(self.value_network, preserve_module_state=False):
            return self.network(self.network.seen(observation))


def _chosen(values: Tensor, action: Tensor) -> Tensor:
    if action.shape == values.shape and values.shape[-1] > 1:
        action = action.long().argmax(-1)
    return values.gather(-1, action.reshape(*values.shape[:-1], 1)).squeeze(-1)
