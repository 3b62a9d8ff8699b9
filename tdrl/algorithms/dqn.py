"""Deep Q-Networks."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tdrl.agents import Agent
from tdrl.algorithms.off_policy import OffPolicyConfig
from tdrl.algorithms.rules import TaskRules, TunedRules
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import AUTO, Count, Fraction, Inherited, Positive, Search
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint, EpsilonGreedy, QNetwork
from tdrl.objectives import DQNLoss


class _DQNRules(Rules):
    def epsilon_start(self) -> Any:
        return AUTO if self.config.init is None else self.config.epsilon_end


class _TunedDQNRules(TunedRules):
    polyak = 0.03

    def recency(self) -> float:
        return 0.0 if self.config.priority_alpha else 1.0

    def novelty_bonus(self) -> float:
        # Single random actions cancel out, so they seldom lead far from the start.
        suits = self.config.scale_rewards and not self.is_large and self.config.init is None
        return 0.3 if suits else 0.0

    def updates_per_step(self) -> Any:
        # Through a convolution, one update takes as long as 15 decisions.
        if not self.config.convolve_grids:
            return AUTO
        decisions = self.config.steps / self.config.frames_per_decision
        return float(round(min(max(60_000 / decisions, 0.05), 0.5), 2))


@dataclass(frozen=True, kw_only=True)
class DQNConfig(TaskRules, OffPolicyConfig):
    """Deep Q-learning, for discrete actions."""

    algorithm: ClassVar[str] = "dqn"
    default_env: ClassVar[str] = "CartPole-v1"
    supports: ClassVar[set[str]] = {"discrete", "images", "encoder", "memory", "agents"}
    paper: ClassVar[dict[str, Any]] = {
        **OffPolicyConfig.paper,
        **TaskRules.paper,
        "steps_per_batch": 16,
        "updates_per_step": 0.25,
        "batch_size": 32,
        "lr": 1e-4,
        "hard_update_every": 2_500,
        "epsilon_end": 0.1,
        "epsilon_steps": 100_000,
        "double": False,
        "dueling": False,
        "error": "smooth_l1",
    }
    RULES: ClassVar[RuleGroups] = (_DQNRules, _TunedDQNRules)

    scale_rewards: bool = True
    steps_per_batch: Count = 10
    """Decisions per env between two blocks of updates."""
    updates_per_step: Positive = 0.5
    """Updates per decision."""
    n_step: Count = 3
    """Rewards summed before bootstrapping."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls to 0 over the run."""
    epsilon_start: Fraction = 1.0
    """The chance of a random action at step 0."""
    epsilon_end: Annotated[Fraction, Search((0.01, 0.15))] = 0.05
    """The chance from --epsilon-steps on."""
    epsilon_steps: Annotated[Count, Search(times=(0.25, 3))] = 20_000
    """Frames over which the chance falls."""
    double: bool = True
    """The online network picks the action that the target network values."""
    dueling: Annotated[bool, Inherited.POLICY] = True
    """Predict a state value and advantages."""
    error: Literal["l2", "smooth_l1"] = "l2"
    """Squared error, or Huber's."""

    def make_agent(self, plan: Blueprint) -> Agent:
        if plan.own.critics:
            raise TdrlError("dqn has one network. Give it as the actor.")
        network = plan.actor(QNetwork, self.widths, self.dueling)
        loss = DQNLoss(network, discount=self.discount, double=self.double, error=self.error)
        exploration = EpsilonGreedy(self.epsilon_start, self.epsilon_end, self.epsilon_steps)
        return self.assemble(plan, network, loss, exploration)
