"""TorchRL's DQN loss, fitted to `QNetwork`."""

from typing import Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import objectives
from torchrl.modules import QValueActor

from tdrl.modules import QNetwork


class DQNLoss(objectives.DQNLoss):
    """Deep Q-learning (Mnih et al. 2015); `double` as in van Hasselt et al. 2016.

    `error` "smooth_l1" is the paper's clipped error. `td_error` is the absolute error.
    """

    def __init__(
        self,
        network: QNetwork,
        *,
        discount: float = 0.99,
        double: bool = True,
        error: Literal["l2", "smooth_l1"] = "smooth_l1",
    ) -> None:
        actor = QValueActor(network, in_keys=["observation"], action_space="categorical")
        super().__init__(
            actor,
            loss_function=error,
            double_dqn=double,
            action_space="categorical",
            reduction="none",
        )
        self.make_value_estimator(gamma=discount)
        self.__dict__["network"] = network  # not a submodule: its parameters are listed already

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = tensordict.exclude("td_error")
        loss = super().forward(batch)["loss"].mean()  # TorchRL's mean divides by the summed weights
        # TorchRL squares the error, which would double the exponent of prioritised replay.
        tensordict.set("td_error", batch["td_error"].sqrt().squeeze(-1))
        return TensorDict(loss_qvalue=loss)

    @property
    def discount(self) -> Tensor:
        gamma: Tensor = self.value_estimator.gamma
        return gamma

    @torch.no_grad()
    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        values: Tensor = self.network(observation)
        return values.gather(-1, action[:, None]).squeeze(-1)
