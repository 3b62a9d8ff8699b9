"""Whether the parts that a script has built do what its config says."""

import math
from collections.abc import Sized
from typing import Any

from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.objectives import HardUpdate, SoftUpdate

from tdrl.agents import Agent, Rewards
from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig
from tdrl.buffers import NoveltyBonus, RewardScale
from tdrl.collectors.plant import PlantCollector
from tdrl.config.origin import is_ours
from tdrl.config.settings import as_flag, settings_of
from tdrl.errors import TdrlError, log
from tdrl.learners import EagerLearner, EpochLearner, TracedLearner
from tdrl.learners.optimizers import has_scheduler
from tdrl.modules import CorrelatedNoise, Explorer
from tdrl.objectives import Advantages
from tdrl.objectives.actor_critic import ActorCriticLoss
from tdrl.objectives.max_entropy import MaxEntropyLoss
from tdrl.objectives.values import ScalarValues
from tdrl.tracing.precision import compiling_in, uses_bfloat16
from tdrl.training.replays import discount_of, n_step_of, stores_of, transform_of

_PREDICTIONS = "self_prediction", "dynamics_weight"
_OFF = {
    **dict.fromkeys(("max_grad_norm", "recurrent", "final_entropy")),
    **dict.fromkeys(("normalize", "scale_rewards", "center_entropy", "record"), False),
    "convolve_grids": False,
    **dict.fromkeys(("novelty_bonus", "min_temperature", "recency", "priority_alpha"), 0),
    **dict.fromkeys(_PREDICTIONS, 0),
    **{"n_step": 1, "final_lr": 1, "lr_schedule": "constant", "precision": "float32"},
}
"""The value of each setting that turns its feature off."""


def not_applied(
    config: Any, chosen: set[str], agent: Agent, source: Any, replay: Any, resuming: bool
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
    values = [*_of_policy(agent).items(), *_of_optimizer(config, agent).items()]
    values += [*_of_source(config, source).items(), ("precision", _precision(agent.learner))]
    if agent.rollouts is not None:
        values += _on_policy(agent, replay).items()
    elif isinstance(config, OffPolicyConfig):
        values += [*_of_learner(config, agent).items(), *_of_loss(agent.loss).items()]
        values += [*_of_loop(config, agent, replay).items(), *_of_replay(replay, source).items()]
    if not is_ours(type(config).__module__):  # another class may give its numbers any meaning
        values = [(name, value) for name, value in values if name in _OFF and value == _OFF[name]]
    found = {name: value for name, value in values if _differs(config, name, value)}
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


def _differs(config: AlgorithmConfig, name: str, value: Any) -> bool:
    if name not in settings_of(type(config)):
        return False
    asked = getattr(config, name)
    if isinstance(asked, int | float) and isinstance(value, float):
        return not math.isclose(asked, value, rel_tol=1e-5)  # a loss holds it in float32
    return bool(asked != value)


def _rounded(number: Any) -> float:
    return float(f"{float(number):.6g}")


def _precision(learner: Any) -> str:
    learner = getattr(learner, "critic_learner", learner)
    learner = learner.learner if isinstance(learner, EpochLearner) else learner
    if not isinstance(learner, TracedLearner) or learner.mode != "compiled":
        return "float32"
    with compiling_in(learner.precision):
        is_rounded = learner.parameters[0].is_cpu and uses_bfloat16()
    return "bfloat16" if is_rounded else "float32"


def _of_policy(agent: Agent) -> dict[str, Any]:
    if not isinstance(agent.explorer, Explorer):
        return {}
    policy = agent.explorer.policy
    stateless = {} if policy.module.state_size else {"recurrent": None}
    correlated = isinstance(agent.explorer.strategy, CorrelatedNoise)
    has_vector = policy.spaces.observation_size or policy.spaces.privileged
    normalize = {"normalize": policy.normalizes} if has_vector else {}
    flat = {} if policy.encoder and policy.encoder.grids else {"convolve_grids": False}
    return {**normalize, "correlated_noise": correlated, **stateless, **flat}


def _of_source(config: AlgorithmConfig, source: Any) -> dict[str, Any]:
    if not isinstance(source, Collector | PlantCollector):
        return {}
    envs = source.env.batch_size.numel()
    steps = source.requested_frames_per_batch // envs
    length = {} if steps == config.steps_per_collection else {"steps_per_batch": steps}
    return {"num_envs": envs, **length}


def _of_optimizer(config: AlgorithmConfig, agent: Agent) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if agent.optimizer is None or has_scheduler(agent.optimizer):
        found |= {"final_lr": 1.0, "lr_schedule": "constant"}
    if agent.optimizer is not None:
        rates = [group.get("initial_lr", group["lr"]) for group in agent.optimizer.param_groups]
        found |= {} if config.lr in rates else {"lr": float(rates[0])}
    return found


def _on_policy(agent: Agent, record: Any) -> dict[str, Any]:
    assert agent.rollouts is not None
    found: dict[str, Any] = {"record": False} if record is None else {}
    found["scale_rewards"] = agent.rollouts.scale is not None
    learner = getattr(agent.learner, "critic_learner", agent.learner)
    if isinstance(learner, EpochLearner):
        found |= {"epochs": learner.epochs, "batch_size": learner.batch_size}
        found |= {"refresh_advantages": learner.refresh}
        found |= {"max_grad_norm": learner.learner.max_grad_norm}
        if isinstance(advantages := learner.estimator, Advantages):
            found |= {"discount": advantages.discount, "gae_lambda": advantages.gae_lambda}
    return found


def _of_learner(config: OffPolicyConfig, agent: Agent) -> dict[str, Any]:
    if not isinstance(learner := agent.learner, EagerLearner):
        return {}
    found = {"max_grad_norm": learner.max_grad_norm}
    found["actor_every"] = learner.every.get("loss_actor", 1)
    updater: Any = learner.target_updater
    if type(updater) is SoftUpdate:
        found |= {"hard_update_every": 0, "polyak": _rounded(1 - updater.eps)}
    elif type(updater) is HardUpdate:
        updates = updater.value_network_update_interval * learner.target_every
        if abs(updates - config.hard_update_every) >= learner.target_every:  # it was rounded
            found["hard_update_every"] = updates
    return found


def _of_loss(loss: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if (discount := discount_of(loss)) is not None:
        found["discount"] = _rounded(discount)
    if isinstance(loss, ActorCriticLoss):
        critic = loss.critic if loss.learns_dynamics else None
        found |= {name: getattr(critic, name, 0.0) for name in _PREDICTIONS}
    if not isinstance(loss, MaxEntropyLoss):
        return found | {"final_entropy": None}
    found |= {"center_entropy": loss.center_entropy, "min_temperature": loss.min_temperature}
    found["temperature"] = _rounded(loss.log_alpha.detach().exp())
    found["tune_temperature"] = loss.log_alpha.requires_grad
    if loss.log_alpha.requires_grad:
        found["target_entropy"] = _rounded(loss.target_entropy)
    if isinstance(loss.values, ScalarValues):
        found["combine"] = loss.values.target
    return found


def _of_loop(config: OffPolicyConfig, agent: Agent, replay: Any) -> dict[str, Any]:
    found = {name: getattr(agent, name) for name in ("warmup", "updates_per_step", "overlap")}
    if agent.batch_size != config.draws_per_update:
        found["batch_size"] = agent.batch_size
    rewards = agent.rewards or Rewards()
    scales = rewards.scale, transform_of(replay, RewardScale)
    found["scale_rewards"] = any(scale is not None for scale in scales)
    bonuses = rewards.novelty, transform_of(replay, NoveltyBonus)
    found["novelty_bonus"] = _rounded(sum(each.weight for each in bonuses if each is not None))
    return found


def _of_replay(replay: Any, source: Any) -> dict[str, Any]:
    if not isinstance(store := stores_of(replay)[0], ReplayBuffer):
        return {}
    found: dict[str, Any] = {"n_step": n_step_of(replay, source)}
    found["capacity"] = getattr(store, "capacity", store.storage.max_size)
    found["recency"] = getattr(store.sampler, "recency", 0.0)
    found["priority_alpha"] = getattr(store.sampler, "alpha", 0.0)
    return found
