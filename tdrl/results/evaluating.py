"""Evaluating a stored policy on new episodes."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

from tdrl.config.run_config import env_options
from tdrl.config.trust import require_named, with_secrets
from tdrl.envs import FlatEnv, make_env
from tdrl.envs.building.registry import NO_ENV
from tdrl.envs.engine.info import by_name
from tdrl.envs.evaluation import play
from tdrl.envs.plants import Plant
from tdrl.envs.probes.costs import per_cost
from tdrl.envs.probes.lasting import lasting_state
from tdrl.envs.simulators.mujoco_setup import enable_rendering
from tdrl.errors import TdrlError
from tdrl.modules import (
    DistributionActor,
    DistributionSampling,
    Explorer,
    GaussianActor,
    Policy,
    PolicySampling,
)
from tdrl.randomness import GlobalRandomState, derive_seed
from tdrl.results.runs import Result
from tdrl.results.statistics import Estimate, mean_with_interval
from tdrl.spaces import Spaces

_FRESH_STREAM = 6  # a branch of the seed that no run trains or selects on
_MAX_ENVS = 10


def evaluate_run(
    run: Result,
    episodes: int = 20,
    seed: int = 0,
    best: bool = False,
    env: str | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    stochastic: bool = False,
    real: bool | None = None,
    period: float | None = None,
) -> dict[str, Estimate]:
    """Play a run's policy on episodes that the run has never seen.

    Args:
        seed: Chooses the episodes.
        best: Whether to take the policy that did best in evaluation, and not the last one.
        env: Another env to play on. Otherwise it is the one that the run was evaluated on.
        env_kwargs: Arguments of the env's constructor, which join or replace the run's.
        stochastic: Whether to sample each action from the policy, and not take its best one.
        real: Whether the env is one physical plant. By default it is if the run's was.
        period: The seconds between that plant's frames; by default, the run's.

    Returns:
        The mean `return`, `length`, `movement` and any costs, `success` and `info/...`, each with a
        confidence interval.
    """
    policy, config = run.policy(best=best), run.config
    if config.get("pixels"):
        enable_rendering()
    stored: dict[str, Any] = {"env": config.get("eval_env") or config["env"]}
    stored["env_kwargs"] = config.get("env_kwargs")
    name, own_seed = env or stored["env"], derive_seed(seed, _FRESH_STREAM)
    if name == NO_ENV:
        raise TdrlError(f"{run.path} was trained without an env. Name one to play on with --env.")
    require_named(run.path, stored, {"env_kwargs": env_kwargs} | ({"env": env} if env else {}))
    acting = _Sampled(policy) if stochastic else policy
    options = env_options(config)
    kwargs = {**(options["kwargs"] or {}), **(env_kwargs or {})}
    options["kwargs"] = with_secrets({"env_kwargs": kwargs})["env_kwargs"]
    options["costs"] = None if env else policy.spaces.costs
    options["features"] = () if env else policy.spaces.features
    real = bool(config.get("real")) if real is None else real
    if period is not None and not real:
        raise TdrlError("--period has no effect without --real. Give both, or neither.")
    period = config.get("period") if period is None else period
    with _opened(name, own_seed, episodes, real, period, options) as simulators:
        if not _fits(policy.spaces, simulators.spaces, exactly=config["env"] != NO_ENV):
            raise TdrlError(
                f"{name} has other observations or actions than the policy of {run.path}."
            )
        if problem := lasting_state(simulators):
            raise TdrlError(problem)
        with GlobalRandomState().forked(own_seed):
            played = play(simulators, acting, episodes)
    columns: dict[str, list[float]] = {
        "return": [sum(one.rewards) for one in played],
        "length": [len(one.rewards) for one in played],
        "movement": [one.movement(simulators.spaces) for one in played],
    }
    costs = [per_cost("cost", np.ravel(one.cost)) for one in played]
    columns |= {key: [row[key] for row in costs] for key in costs[0]}
    columns |= by_name([one.info for one in played])
    return {key: mean_with_interval(values) for key, values in columns.items()}


@contextmanager
def _opened(
    name: Any, seed: int, episodes: int, real: bool, period: float | None, options: dict[str, Any]
) -> Iterator[FlatEnv]:
    if real:
        plant = Plant(name, options["kwargs"], period, seed, bool(options["pixels"]))
        with plant, plant.stepping():
            yield plant.env(seed, **options)
    else:
        with closing(make_env(name, seed, num_envs=min(episodes, _MAX_ENVS), **options)) as env:
            yield env


class _Sampled:
    """Acts by drawing from a policy's distribution, whatever exploration type is set."""

    def __init__(self, policy: Policy) -> None:
        actor, self.spaces = getattr(policy.module, "actor", None), policy.spaces
        if not isinstance(actor, GaussianActor | DistributionActor):
            raise TdrlError(
                "This policy is saved with no distribution to sample from, only with its best "
                "action. Leave out --stochastic."
            )
        strategy = PolicySampling() if isinstance(actor, GaussianActor) else DistributionSampling()
        self._explorer = Explorer(policy, strategy)

    def __call__(self, entries: TensorDictBase) -> TensorDictBase:
        with set_exploration_type(ExplorationType.RANDOM, thread_local=True):
            return self._explorer(entries)


def _fits(policy: Spaces, env: Spaces, exactly: bool) -> bool:
    """Bounds that came from a log need not be the env's, which clips actions to its own."""
    ours, theirs = ((s.observation_spec(), s.action.layout) for s in (policy, env))
    return bool(ours == theirs and (not exactly or policy.specs() == env.specs()))
