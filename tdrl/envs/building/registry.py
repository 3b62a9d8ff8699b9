"""From an env's name to what builds it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from tdrl.envs.simulators.adapters import DmEnvSimulator, Simulator
from tdrl.envs.simulators.mujoco_setup import (
    import_suite,
    refuse_without_labmaze,
    tolerate_missing_renderer,
)
from tdrl.envs.simulators.safety import (
    SAFETY_TASKS,
    VELOCITY_TASKS,
    SafetySimulator,
    VelocitySimulator,
)
from tdrl.errors import EnvError, suggest
from tdrl.global_state import without_warnings
from tdrl.importing import import_module

NO_ENV = "no-env"
"""The env of an offline run that has only its data."""

_MODULES = {"ale": "ale_py"}  # that register the ids of a namespace


def suite_tasks() -> dict[str, tuple[str, str]]:
    """Return the domain and task of each name in the dm_control suite."""
    return {f"{domain}-{task}": (domain, task) for domain, task in import_suite().ALL_TASKS}


def canonical_name(name: str) -> str:
    """Return the registered spelling of `name`, ignoring letter case and `_` for `-`.

    A Gymnasium id without a version gets its newest.
    """
    if name.startswith("object:"):
        raise EnvError(
            f"This run's env was given as an object, {name[7:]}. Give it again, from Python: "
            "train(config.from_run(folder, env=...))."
        )
    if ":" in name or name in gymnasium.registry or name == NO_ENV:
        return name
    known = [*suite_tasks(), *gymnasium.registry, *SAFETY_TASKS, *VELOCITY_TASKS]
    for candidate in known:
        if _loosely(candidate) == _loosely(name):
            return candidate
    if newest := _newest_version(name):
        return newest
    if "/" in name:
        space = name.partition("/")[0]
        if space not in {spec.namespace for spec in gymnasium.registry.values()}:
            module = _MODULES.get(space.lower(), "module")
            raise EnvError(
                f"Unknown env {name!r}: no module has registered the ids of {space}. Put the one "
                f"that does in front, as module:Id: --env {module}:{name}"
            )
    raise EnvError(
        f"Unknown env {name!r}.{suggest(name, known)}\nName a dm_control task (cheetah-run), "
        "a Gymnasium id (Hopper-v5), a Safety-Gymnasium task (SafetyPointGoal1-v0) or your own "
        "factory (module:function). For an id that a module of yours registers, write module:Id."
    )


def _newest_version(name: str) -> str | None:
    versions = {}
    for known in (*gymnasium.registry, *SAFETY_TASKS, *VELOCITY_TASKS):
        base, _, version = known.rpartition("-v")
        if version.isdigit() and _loosely(base) == _loosely(name):
            versions[int(version)] = known
    return versions[max(versions)] if versions else None


def is_suite_task(name: str) -> bool:
    """Tell whether a canonical name is that of a task in the dm_control suite."""
    return ":" not in name and name not in gymnasium.registry and name in suite_tasks()


def is_registered_by_user(name: str) -> bool:
    """Tell whether a name is a Gymnasium id that a new process would not know."""
    if name not in gymnasium.registry or name in SAFETY_TASKS:
        return False
    return f'id="{name}"' not in Path(gymnasium.envs.__file__).read_text()


def factory_of(name: str) -> Any:
    """Return what builds the named env, or the env itself if a module holds one by that name."""
    name = canonical_name(name)
    if name == NO_ENV:
        raise EnvError("There is no env: only offline training does without. Name one with --env.")
    if is_suite_task(name):
        return partial(_load_suite_task, name)
    if name in SAFETY_TASKS:
        return partial(SafetySimulator, name)
    if name in VELOCITY_TASKS:
        return partial(VelocitySimulator, name)
    return import_function(name) if ":" in name else partial(_make_gymnasium, name)


def _loosely(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _load_suite_task(name: str, seed: int, **task_kwargs: Any) -> Simulator:
    domain, task = suite_tasks()[name]
    # The lqr tasks have no time limit of their own; 30 s is the suite's usual 1,000 steps.
    limit = {"time_limit": 30} if domain == "lqr" else {}
    env = import_suite().load(domain, task, task_kwargs={"random": seed, **limit, **task_kwargs})
    if name == "quadruped-escape":  # its reset sends new terrain to the renderer
        tolerate_missing_renderer(env.physics)
    return DmEnvSimulator(env, built_with_seed=seed)


def _make_gymnasium(name: str, /, render_mode: str | None = None, **options: Any) -> Any:
    if render_mode:
        options["render_mode"] = render_mode
    if "mujoco" in str(gymnasium.registry[name].entry_point):
        import_suite()
    try:
        with without_warnings(DeprecationWarning):  # "a newer version exists"
            return gymnasium.make(name, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ImportError) as error:
        refuse_without_labmaze(error)
        raise EnvError(f"Gymnasium cannot build {name}: {error}") from error


def import_function(name: str) -> Callable[..., Any]:
    """Import what `module:function`, `file.py:function` or `module:GymnasiumId-v0` names."""
    module_name, _, attribute = name.rpartition(":")
    try:
        module = import_module(module_name)
    except (ImportError, ValueError) as error:
        refuse_without_labmaze(error)
        raise EnvError(f"Cannot import the module of {name!r}: {error}.") from error
    if not hasattr(module, attribute):
        known = attribute if attribute in gymnasium.registry else _newest_version(attribute)
        if known in gymnasium.registry:
            return partial(_make_gymnasium, known)
    factory: Callable[..., Any] | None = getattr(module, attribute, None)
    if factory is None:
        names = [name for name, value in vars(module).items() if callable(value)]
        raise EnvError(f"Module {module_name} has no {attribute!r}.{suggest(attribute, names)}")
    return factory
