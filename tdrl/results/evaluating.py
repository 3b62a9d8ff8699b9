"""Evaluating a stored policy on new episodes."""

import numpy as np

from tdrl.config.run_config import env_options
from tdrl.envs import make_env
from tdrl.envs.costs import per_cost
from tdrl.envs.episodes import derive_seed
from tdrl.envs.evaluation import play
from tdrl.envs.mujoco_setup import enable_rendering
from tdrl.errors import TdrlError
from tdrl.results.runs import Result
from tdrl.results.statistics import Estimate, mean_with_interval

_FRESH_STREAM = 6  # a branch of the seed that no run trains or selects on
_MAX_ENVS = 10


def evaluate_run(
    run: Result, episodes: int = 20, seed: int = 0, best: bool = False, env: str | None = None
) -> dict[str, Estimate]:
    """Play a run's policy without exploration, on episodes that the run has never seen.

    Args:
        run: The run.
        episodes: How many to play.
        seed: Chooses the episodes.
        best: Whether to take the policy that did best in evaluation, and not the last one.
        env: Another env to play on. Otherwise it is the one that the run was evaluated on.

    Returns:
        The mean `return`, `length` and any costs, each with a confidence interval.
    """
    policy, config = run.policy(best=best), run.config
    if config.get("pixels"):
        enable_rendering()
    name, own_seed = (
        env or config.get("eval_env") or config["env"],
        derive_seed(seed, _FRESH_STREAM),
    )
    options = env_options(config)
    options["costs"] = None if env else policy.spaces.costs
    options["features"] = () if env else policy.spaces.features
    simulators = make_env(name, own_seed, num_envs=min(episodes, _MAX_ENVS), **options)
    try:
        ours, theirs = simulators.spaces, policy.spaces
        if ours.specs() != theirs.specs():
            raise TdrlError(
                f"{name} has other observations or actions than the policy of {run.path}."
            )
        played = play(simulators, policy, episodes)
    finally:
        simulators.close()
    rows = [
        {
            "return": sum(one.rewards),
            "length": len(one.rewards),
            **per_cost("cost", np.ravel(one.cost)),
        }
        for one in played
    ]
    return {key: mean_with_interval([row[key] for row in rows]) for key in rows[0]}
