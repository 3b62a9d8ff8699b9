"""Behaviour cloning."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from tdrl import builders
from tdrl.agents import Agent
from tdrl.algorithms.families import OfflineConfig
from tdrl.config.presets import defaults_of
from tdrl.config.settings import (
    Count,
    flag,
)
from tdrl.errors import TdrlError
from tdrl.modules import Actor, Blueprint, DeterministicActor
from tdrl.objectives import BCLoss
from tdrl.spaces import Spaces

_OF_CRITICS = (
    *("critics", "critic_hidden", "layer_norm", "residual_critics", "actor_every", "discount"),
    *("n_step", "polyak", "hard_update_every", "novelty_bonus", "smoothness"),
    *("self_prediction", "dynamics_weight"),
)


@dataclass(frozen=True, kw_only=True)
class BCConfig(OfflineConfig):
    """Behaviour cloning: imitates the actions in --buffer, of any kind. Steps count updates."""

    algorithm: ClassVar[str] = "bc"
    supports: ClassVar[set[str]] = OfflineConfig.supports | {"discrete", "multi-discrete", "mixed"}

    steps: Count = 20_000
    scale_rewards: bool = False
    lr_schedule: Literal["constant", "linear", "cosine"] = "cosine"

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        defaults = defaults_of(type(self), self.preset)
        for name in _OF_CRITICS:
            if getattr(self, name) != defaults[name]:
                raise TdrlError(f"bc learns no values, so {flag(name)} does not apply.")

    def make_agent(self, plan: Blueprint) -> Agent:
        if plan.own.critics:
            raise TdrlError("bc has one network. Give it as the actor.")
        actor: Any
        if plan.spaces.action.kind == "continuous":
            actor = plan.actor(DeterministicActor, self.widths)
        else:
            actor = builders.make_distribution_actor(plan, self.widths, "relu")
        return self.assemble(plan, actor, BCLoss(actor), _BestAction())


class _BestAction(nn.Module):
    def forward(self, actor: Actor, observation: Tensor, *_: Any) -> Tensor:
        return actor.best_action(observation)
