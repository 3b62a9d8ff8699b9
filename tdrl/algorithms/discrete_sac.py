"""What SAC does on an env with discrete actions."""

import math
from typing import TYPE_CHECKING, Any

from tdrl.algorithms.off_policy import Agent
from tdrl.algorithms.rules import open_to_rules
from tdrl.config.settings import flag
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint, CategoricalActor, ChoiceSampling
from tdrl.objectives import DiscreteSACLoss

if TYPE_CHECKING:
    from tdrl.algorithms.sac import SACConfig

# Target entropies, as shares of that of a uniform choice.
_PAPER_ENTROPY, _FAST_ENTROPY = 0.98, 0.5
_FAST = {"n_step": 3, "combine": "min", "final_lr": 0.1}


def discrete_settings(config: "SACConfig", choices: int) -> dict[str, Any]:
    """Return the settings that suit so many choices, of those that were not given."""
    if config.correlated_noise:
        raise TdrlError("--correlated-noise is for continuous actions: leave it out.")
    most, paper = math.log(choices), config.preset == "paper"
    for name in ("target_entropy", "final_entropy"):
        if (entropy := getattr(config, name)) is not None and not 0 <= entropy <= most:
            raise TdrlError(
                f"With {choices} discrete actions, {flag(name)} must be from 0 to {most:.3f}, "
                f"which is the entropy of a uniform choice; not {entropy}."
            )
    settings = {} if paper or config.recurrent else open_to_rules(config, _FAST)
    if config.target_entropy is None:
        settings["target_entropy"] = most * (_PAPER_ENTROPY if paper else _FAST_ENTROPY)
    return settings


def make_discrete_agent(config: "SACConfig", plan: Blueprint) -> Agent:
    """Build a softmax actor, critics with a value for each action, and their loss."""
    actor = plan.actor(CategoricalActor, config.widths, "relu")
    critic = config.critic(plan, outputs=plan.spaces.action.choices)
    loss = DiscreteSACLoss(actor, critic, combine=config.combine, **config.loss_options())
    return config.assemble(plan, actor, loss, ChoiceSampling(), actor_every=config.actor_every)
