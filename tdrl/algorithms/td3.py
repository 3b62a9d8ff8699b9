"""Twin Delayed DDPG."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tdrl.algorithms.families import DeterministicConfig, SmoothedTargets
from tdrl.algorithms.off_policy import Agent
from tdrl.objectives import TD3Loss
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class TD3Config(SmoothedTargets, DeterministicConfig):
    """Twin Delayed DDPG, for continuous actions."""

    algorithm: ClassVar[str] = "td3"
    paper: ClassVar[dict[str, Any]] = DeterministicConfig.paper | {
        "combine": "min",
        "steps_per_batch": 10,
    }

    combine: Literal["min", "mean"] = "mean"
    """How the critics' values become one target."""

    def build(self, spaces: Spaces) -> Agent:
        actor = self.actor(spaces)
        loss = TD3Loss(actor, self.critic(spaces), combine=self.combine, **self.smoothing())
        return self.assemble(spaces, actor, loss, self.exploration(spaces), **self.delays())
