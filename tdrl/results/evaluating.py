"""Evaluating a stored policy, a controller or both on new episodes."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

from tdrl.config.run_config import env_options
from tdrl.config.stored import is_label
from tdrl.config.trust import require_named, with_secrets
from tdrl.controllers import ControllerSource
from tdrl.envs import FlatEnv, make_env
from tdrl.envs.batches.controlled import driven_by
from tdrl.envs.building.factory import EnvSource, name_of
from tdrl.envs.building.registry import NO_ENV
from tdrl.envs.engine.info import by_name
from tdrl.envs.evaluation import PolicyCall, play
from tdrl.envs.plants import Plant
from tdrl.envs.probes.costs import per_cost
from tdrl.envs.probes.lasting import lasting_state
from tdrl.envs.simulators.mujoco_setup import enable_rendering
from tdrl.errors import TdrlError
from tdrl.importing import short_name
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
_EPISODES, _PAIRED_EPISODES = 20, 100  # what is left to gain over a good controller is small
_NO_RUN = {"env": NO_ENV, "action_repeat": 1, "max_episode_steps": None}
Columns = dict[str, list[float]]
Estimates = dict[str, Estimate]


@dataclass(frozen=True)
class Comparison:
    """Means over the same episodes, by name, each with its interval.

    Attributes:
        policy: The policy's; empty if the controller has played alone.
        controller: The controller's; empty if there was none.
        difference: The policy's less the controller's, episode by episode; empty without both.
    """

    policy: Estimates
    controller: Estimates
    difference: Estimates
    episodes: int

    @property
    def verdict(self) -> str:
        """Who has the higher return by the interval: "policy", "controller", or "" for neither."""
        _, low, high = self.difference.get("return", Estimate(0))
        return "policy" if (low or 0) > 0 else "controller" if (high or 0) < 0 else ""


def evaluate_run(
    run: Result,
    episodes: int = 20,
    seed: int = 0,
    best: bool = False,
    env: EnvSource = None,
    *,
    controller: ControllerSource = None,
    **options: Any,
) -> Estimates:
    """Play a run's policy on episodes that the run has never seen. `compare` has the arguments.

    Here, `controller` is the one that the policy corrects, and does not play by itself.

    Returns:
        The mean `return`, `length`, `movement` and any costs, `success` and `info/...`, each with a
        confidence interval.
    """
    if controller is not None and not run.config.get("controller"):
        raise TdrlError(f"{run.path} corrects no controller. To play one beside it, call compare.")
    return _compare(run, controller, None, episodes, seed, best, env, **options).policy


def compare(
    run: Result | None,
    controller: ControllerSource = None,
    episodes: int | None = None,
    seed: int = 0,
    best: bool = False,
    env: EnvSource = None,
    **options: Any,
) -> Comparison:
    """Play a run's policy and a controller, or either alone, on the same new episodes.

    Args:
        controller: It acts at every frame. If it has the name of the one that the policy corrects,
            or that one was given as an object, then it also stands for that one.
        episodes: By default 20, or 100 if both play on a simulator.
        seed: Chooses the episodes.
        best: Whether to take the policy that did best in evaluation, and not the last one.
        env: Another env to play on. Otherwise it is the one that the run was evaluated on.
        **options: `env_kwargs` join or replace the run's, and `max_episode_steps` replaces its
            own. With `stochastic`, each action is sampled from the policy. `real` says whether the
            env is one physical plant, and `period` is its clock; both default to the run's.
    """
    if run is None and (controller is None or env is None):
        raise TdrlError("Give a run; or give --controller and --env, to play a controller alone.")
    if run is None and (best or options.get("stochastic")):
        raise TdrlError("--best and --stochastic are of a run's policy. Leave them out.")
    stored = run.config.get("controller") if run is not None else None
    corrected = controller if stored and _stands_for(controller, stored) else None
    return _compare(run, corrected, controller, episodes, seed, best, env, **options)


def _compare(
    run: Result | None,
    corrected: ControllerSource,
    rival: ControllerSource,
    episodes: int | None,
    seed: int,
    best: bool,
    env: EnvSource,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    stochastic: bool = False,
    real: bool | None = None,
    period: float | None = None,
) -> Comparison:
    config: Mapping[str, Any] = _NO_RUN if run is None else run.config
    policy = None if run is None else run.policy(best=best)
    acting = _Sampled(policy) if policy is not None and stochastic else policy
    given = {"env": env, "env_kwargs": env_kwargs, "controller": corrected}
    source, options = _env_to_play(run, {k: v for k, v in given.items() if v is not None})
    options["max_episode_steps"] = max_episode_steps or options["max_episode_steps"]
    if policy is not None and env is None:
        options |= {"costs": policy.spaces.costs, "features": policy.spaces.features}
    if policy is not None and policy.spaces.corrected:
        options["max_correction"] = policy.spaces.action.high
    if rival is not None:  # it needs the env's own observations, in this process
        options |= {"subprocess": False, "simulator": "default"}
    real = bool(config.get("real")) if real is None else real
    if period is not None and not real:
        raise TdrlError("--period has no effect without --real. Give both, or neither.")
    period = config.get("period") if period is None else period
    if episodes is None:
        episodes = _EPISODES if real or run is None or rival is None else _PAIRED_EPISODES
    seed = derive_seed(seed, _FRESH_STREAM)
    with _opened(source, seed, episodes, real, period, options) as simulators:
        exactly = config["env"] != NO_ENV
        if run and policy is not None and not _fits(policy.spaces, simulators.spaces, exactly):
            raise TdrlError(
                f"{name_of(source)} has other observations or actions than the policy of "
                f"{run.path}."
            )
        if policy is not None and policy.spaces.history and not exactly:
            # A history begins with an action within the bounds, and the policy's are a log's.
            simulators.episodes.spaces = replace(simulators.spaces, action=policy.spaces.action)
        if problem := lasting_state(simulators):
            raise TdrlError(problem)
        theirs: Columns = {}
        if rival is not None:  # first, since it is the likelier to fail
            with nullcontext() if rival is corrected else driven_by(simulators, rival):
                theirs = _columns(simulators, _idle(simulators.spaces), episodes, seed)
            if rival is not corrected:  # its actions bypass the batch
                del theirs["movement"]
            simulators.set_seed(seed)
        ours = {} if acting is None else _columns(simulators, acting, episodes, seed)
    shared = (key for key in ours if len(ours[key]) == len(theirs.get(key, ())) == episodes)
    differences = {key: np.subtract(ours[key], theirs[key]).tolist() for key in shared}
    return Comparison(_estimates(ours), _estimates(theirs), _estimates(differences), episodes)


def _stands_for(controller: ControllerSource, stored: str) -> bool:
    if isinstance(controller, str) and not is_label(stored):
        return short_name(controller) == short_name(stored)
    name = getattr(controller, "__qualname__", type(controller).__name__)
    return is_label(stored) or name == stored.rpartition(":")[2]


def _env_to_play(run: Result | None, given: dict[str, Any]) -> tuple[EnvSource, dict[str, Any]]:
    """The run's env and the options of `make_env`, with what the user has `given` in place."""
    config: Mapping[str, Any] = _NO_RUN if run is None else run.config
    if config.get("pixels"):
        enable_rendering()
    stored = {name: config.get(name) for name in ("env_kwargs", "controller")}
    stored["env"] = config.get("eval_env") or config["env"]
    source = given.get("env", stored["env"])
    if run is not None:
        if source == NO_ENV:
            raise TdrlError(
                f"{run.path} was trained without an env. Name one to play on with --env."
            )
        require_named(
            run.path, stored, given | ({"env": name_of(source)} if "env" in given else {})
        )
    options = env_options({**config, "controller": given.get("controller", stored["controller"])})
    kwargs = {**(options["kwargs"] or {}), **given.get("env_kwargs", {})}
    return source, options | {"kwargs": with_secrets({"env_kwargs": kwargs})["env_kwargs"]}


def _columns(env: FlatEnv, policy: PolicyCall, episodes: int, seed: int) -> Columns:
    """The values of each episode, in an order that does not depend on who plays."""
    with GlobalRandomState().forked(seed):
        played = sorted(play(env, policy, episodes), key=lambda one: one.place)
    columns: Columns = {
        "return": [sum(one.rewards) for one in played],
        "length": [len(one.rewards) for one in played],
        "movement": [one.movement(env.spaces) for one in played],
    }
    costs = [per_cost("cost", np.ravel(one.cost)) for one in played]
    columns |= {key: [row[key] for row in costs] for key in costs[0]}
    return columns | by_name([one.info for one in played])


def _estimates(columns: Columns) -> Estimates:
    return {key: mean_with_interval(values) for key, values in columns.items()}


def _idle(spaces: Spaces) -> PolicyCall:
    """The policy that corrects nothing."""
    spec = spaces.action_spec()
    return lambda entries: entries.set("action", spec.zero(entries.shape))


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
