"""TD3 with behaviour cloning."""

from dataclasses import dataclass
from typing import ClassVar

from tdrl.algorithms.families import OfflineConfig, SmoothedTargets
from tdrl.algorithms.off_policy import Agent
from tdrl.modules import DeterministicActor, GaussianNoise
from tdrl.objectives import TD3BCLoss
from tdrl.spaces import Spaces
from tdrl.training.settings import NotNegative


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(SmoothedTargets, OfflineConfig):
    """TD3+BC: offline RL from --buffer, for continuous actions. Steps count updates."""

    algorithm: ClassVar[str] = "td3bc"

    bc_alpha: NotNegative = 2.5
    """The weight of the value against behaviour cloning; 0 only clones."""

    def build(self, spaces: Spaces) -> Agent:
        actor = DeterministicActor(*spaces.specs(), self.widths)
        loss = TD3BCLoss(actor, self.critic(spaces), bc_alpha=self.bc_alpha, **self.smoothing())
        return self.assemble(spaces, actor, loss, GaussianNoise(0), **self.delays())
