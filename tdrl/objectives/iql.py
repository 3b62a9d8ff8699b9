"""TorchRL's IQL loss, fitted to our networks."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import IndependentNormal, ProbabilisticActor

from tdrl.modules import Critic, DeterministicActor


class IQLLoss(objectives.IQLLoss):
    """Implicit Q-Learning (Kostrikov et al. 2022, equations 5 to 7).

    `critics` have one member each, and `value` maps observations to [B, 1]. The actor is the mean
    of a Gaussian with a learned, state-independent deviation, as in the paper.
    """

    def __init__(
        self,
        actor: DeterministicActor,
        critics: Sequence[Critic],
        value: nn.Module,
        *,
        discount: float = 0.99,
        expectile: float = 0.7,
        inverse_temperature: float = 3.0,
    ) -> None:
        gaussian = TensorDictModule(_Gaussian(actor), ["observation"], ["loc", "scale"])
        keys = ["observation", "action"], ["state_action_value"]
        super().__init__(
            ProbabilisticActor(gaussian, ["loc", "scale"], distribution_class=IndependentNormal),
            [TensorDictModule(_OnlyMember(critic), *keys) for critic in critics],
            TensorDictModule(value, ["observation"], ["state_value"]),
            num_qvalue_nets=len(critics),
            loss_function="l2",
            temperature=inverse_temperature,
            expectile=expectile,
        )
        self.make_value_estimator(gamma=discount)
        self.bounds = actor.bounds

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = tensordict.copy().set("action", self.bounds.to_unit(tensordict["action"]))
        terms = super().forward(batch)
        tensordict.set("td_error", batch["td_error"].sqrt())
        return terms.exclude("entropy")  # TorchRL's is the cross-entropy with the data

    @property
    def discount(self) -> Tensor:
        gamma: Tensor = self.value_estimator.gamma
        return gamma

    @torch.no_grad()
    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        inputs = {"observation": observation, "action": self.bounds.to_unit(action)}
        batch = TensorDict(inputs, [len(action)])
        values: Tensor = self._vmap_qvalue_networkN0(batch, self.qvalue_network_params)[
            "state_action_value"
        ]
        return values.amin(0).squeeze(-1)


class _Gaussian(nn.Module):
    def __init__(self, actor: DeterministicActor) -> None:
        super().__init__()
        self.actor = actor
        self.log_std = nn.Parameter(torch.zeros(actor.bounds.size))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.actor(observation)
        return mean, self.log_std.clamp(-5, 2).exp().expand_as(mean)


class _OnlyMember(nn.Module):
    def __init__(self, critic: Critic) -> None:
        super().__init__()
        if critic.members != 1:
            raise ValueError("IQLLoss takes a list of critics with members=1.")
        self.critic = critic

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        value: Tensor = self.critic(observation, action)[0]
        return value
