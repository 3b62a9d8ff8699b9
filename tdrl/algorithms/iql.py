"""Implicit Q-Learning."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tdrl.agents import Agent
from tdrl.algorithms.families import OfflineConfig
from tdrl.config.settings import (
    Fraction,
    NotNegative,
    Range,
)
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint, DeterministicActor, GaussianNoise
from tdrl.modules.networks.layers import mlp
from tdrl.modules.networks.predicting import FLAGS
from tdrl.objectives import IQLLoss
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class IQLConfig(OfflineConfig):
    """IQL: offline RL from --buffer, for continuous actions. Steps count updates."""

    algorithm: ClassVar[str] = "iql"
    paper: ClassVar[dict[str, Any]] = OfflineConfig.paper | {"lr_schedule": "cosine"}

    critics: Annotated[int, Range(2)] = 2
    """Members of the critic ensemble."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate falls to 0 over the run."""
    expectile: Fraction = 0.7
    """Of the action values, which the state value is fitted to; 0.5 is their mean."""
    inverse_temperature: NotNegative = 3.0
    """How strongly the actor favours advantageous actions; 0 only clones."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if self.dynamics_weight or self.self_prediction:
            raise TdrlError(f"iql's loss is TorchRL's, to which {FLAGS} do not apply.")

    def make_agent(self, plan: Blueprint) -> Agent:
        actor = plan.actor(DeterministicActor, self.widths)
        critics = [plan.own_critic([network], 1) for network in plan.own.critics]
        loss = IQLLoss(
            actor,
            critics or [self.critic(plan, members=1) for _ in range(self.critics)],
            mlp(plan.critic_inputs, self.critic_widths, 1),
            discount=self.discount,
            expectile=self.expectile,
            inverse_temperature=self.inverse_temperature,
        )
        return self.assemble(plan, actor, loss, GaussianNoise(0))
