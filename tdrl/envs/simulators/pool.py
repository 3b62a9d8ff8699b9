"""EnvPool's batches, under the task names and the observation layout of the usual simulators."""

from typing import Any

from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.errors import EnvError, require_package
from tdrl.global_state import without_warnings
from tdrl.spaces import Spaces


def is_pool(env: object) -> bool:
    """Tell whether an env is one of EnvPool's, without any wrapper."""
    return hasattr(type(env), "all_env_ids")


def make_pool(name: str, is_suite_task: bool, spaces: Spaces, count: int, seed: int) -> Any:
    """Build EnvPool's version of a task, and check that it has all that `spaces` describe.

    Those are the usual simulator's. `seed` is the first env's, from which the others count up.
    """
    require_package("envpool", "--simulator envpool", "'tdrl[envpool]'")
    import envpool

    words = name.replace("-", "_").split("_")
    task = "".join(word[0].upper() + word[1:] for word in words) + "-v1" if is_suite_task else name
    if task not in envpool.list_all_envs():
        raise EnvError(f"EnvPool has no {name}. Leave out --simulator.")
    with without_warnings():  # of the precision of its spaces' bounds
        pool = envpool.make_gymnasium(task, num_envs=count, seed=seed)
        own = gymnasium_spaces(pool.single_observation_space, pool.single_action_space)
    fits = own.action.layout == spaces.action.layout
    if not fits or not set(spaces.features) <= set(own.features):
        raise EnvError(f"EnvPool's {name} has other observations or actions: drop --simulator.")
    return pool


def reseeded(pool: Any, seed: int | None = None) -> Any:
    """Build another pool like this one, which is the only way to copy it or to change its seed."""
    config = pool.spec.config
    config = config if seed is None else config._replace(seed=seed, env_seed=[])
    return type(pool)(type(pool.spec)(config))
