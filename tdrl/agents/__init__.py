"""An agent, and what it does to experience before it learns from it."""

from tdrl.agents.agent import Agent
from tdrl.agents.rewards import Rewards, StepReward
from tdrl.agents.rollouts import JoinedBatches, Rollouts, WholeEpisodes

__all__ = ["Agent", "JoinedBatches", "Rewards", "Rollouts", "StepReward", "WholeEpisodes"]
