"""Whether the parts that a script has built do what its config says."""

from collections.abc import Sized
from typing import Any

from torchrl.data import ReplayBuffer

from tdrl.agents import Agent, Rewards
from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig
from tdrl.buffers import EpisodicBuffer
from tdrl.config.origin import is_ours
from tdrl.config.settings import as_flag
from tdrl.errors import TdrlError, log
from tdrl.modules import Explorer
from tdrl.objectives.max_entropy import MaxEntropyLoss
from tdrl.training.stock_replay import multi_steps


def not_applied(
    config: Any, chosen: set[str], agent: Agent, replay: Any, resuming: bool
) -> dict[str, Any]:
    """Return the settings that the parts do not follow, each with the value that they have.

    Raises:
        TdrlError: If the user has `chosen` one of them, or the earlier data is not in the replay.
    """
    if config.buffers and not resuming and isinstance(replay, Sized) and not len(replay):
        raise TdrlError(
            "This script's replay is empty, so --buffer has no effect. Use run.open_buffer(), or "
            "leave --buffer out."
        )
    if not isinstance(config, AlgorithmConfig):
        return {}
    found = {name: off for name, off in _missing(agent, replay).items() if hasattr(config, name)}
    if is_ours(type(config).__module__):  # another class may give its values any meaning
        found |= _numbers(config, agent, replay)
    found = {name: value for name, value in found.items() if getattr(config, name) != value}
    if refused := sorted(found.keys() & chosen):
        asked = as_flag(refused[0], getattr(config, refused[0]))
        raise TdrlError(
            f"This script does not apply {asked}: its parts have "
            f"{as_flag(refused[0], found[refused[0]])}. Build them from run.config, as "
            "recipes/sac_dmc.py does, or leave the setting out."
        )
    if found:
        flags = " ".join(as_flag(name, value) for name, value in found.items())
        log.info(f"In place of the config's defaults, this script's parts have: {flags}")
    return found


def _missing(agent: Agent, replay: Any) -> dict[str, Any]:
    """The features that the parts lack, each with the value of its setting that turns it off."""
    lacks: dict[str, Any] = {}
    if getattr(agent.learner, "max_grad_norm", True) is None:
        lacks["max_grad_norm"] = None
    if isinstance(agent.explorer, Explorer) and not agent.explorer.policy.normalizes:
        lacks["normalize"] = False
    if agent.rollouts is not None:
        return lacks
    rewards, loss = agent.rewards or Rewards(), agent.loss
    if rewards.scale is None:
        lacks["scale_rewards"] = False
    if rewards.novelty is None:
        lacks["novelty_bonus"] = 0.0
    if isinstance(loss, MaxEntropyLoss):
        lacks |= {} if loss.center_entropy else {"center_entropy": False}
        lacks |= {} if loss.min_temperature else {"min_temperature": 0.0}
    if isinstance(replay, ReplayBuffer):
        if not (getattr(replay, "n_step", 1) > 1 or multi_steps(replay.transform)):
            lacks["n_step"] = 1
        if not hasattr(replay.sampler, "recency"):
            lacks["recency"] = 0.0
        if not hasattr(replay.sampler, "alpha"):
            lacks["priority_alpha"] = 0.0
    return lacks


def _numbers(config: AlgorithmConfig, agent: Agent, replay: Any) -> dict[str, Any]:
    """The values that the parts have for settings that a script might spell out itself."""
    found: dict[str, Any] = {}
    rates = [group["lr"] for group in agent.optimizer.param_groups] if agent.optimizer else []
    if rates and config.lr not in rates:
        found["lr"] = float(rates[0])
    if isinstance(config, OffPolicyConfig) and agent.rollouts is None:
        found |= {name: getattr(agent, name) for name in ("warmup", "updates_per_step", "overlap")}
        if agent.batch_size != config.draws_per_update:
            found["batch_size"] = agent.batch_size
        if isinstance(replay, EpisodicBuffer):
            found["n_step"] = replay.n_step
    return found
