"""Between a run's settings and the origin of data: what a run records, and what it inherits."""

from dataclasses import replace
from typing import Any, TypeVar

from tdrl.buffers.storage.origin import DataOrigin, task_id
from tdrl.config.origin import printable
from tdrl.config.run_config import RunConfig
from tdrl.config.trust import require_named, unnamed_kwargs
from tdrl.envs.registry import NO_ENV, canonical_name
from tdrl.errors import EnvError, TdrlError, log
from tdrl.spaces import Spaces

Config = TypeVar("Config", bound=RunConfig)


def origin_of_run(config: RunConfig, spaces: Spaces, data: DataOrigin | None = None) -> DataOrigin:
    """Return the origin of a run's buffer.

    Args:
        config: The run's settings, with its env filled in.
        spaces: Its observations and actions.
        data: The origin of the data that it starts from, which is all that an offline run has.
    """
    origin = DataOrigin(
        config.env_name,
        config.as_json()["env_kwargs"],
        config.max_episode_steps,
        config.action_repeat or 1,
        config.reset_cost,
    )
    if data is not None and config.env_name == NO_ENV:
        origin = replace(data, mixed=())
    elif data is not None:
        offline, task = getattr(config, "offline", False), _task_to_play(config, data)
        origin = replace(origin, rewards=data.rewards * offline)
        # Only the user's own env can have the wrappers, and nothing tells whether it does.
        stands_in = task.wrappers and not _is_same_env(config, task)
        if stands_in or (
            task is data.evaluation and not origin.differences(task).keys() - {"rewards"}
        ):
            origin = replace(data, mixed=(), action_repeat=origin.action_repeat)
        for name in data.rewards * offline:
            log.warning(printable(f"The data's rewards are by {name}; evaluations use the env's."))
    return replace(origin, spaces=spaces).accepting(getattr(config, "accept", ()))


def inherit(config: Config, data: DataOrigin, name: object) -> Config:
    """Fill a config's unset env settings from the data that it starts with.

    A setting that the config accepts a difference in stays unset. Arguments that are given join
    the data's. What could name code is not taken on a file's word, and has to be given again.

    Args:
        config: The settings as they were given.
        data: The origin of the data.
        name: What the messages call the data.
    """
    repeat, data = data.action_repeat, _task_to_play(config, data)
    env = _inherited_env(config, data, name) if config.env is None else config.env
    config = replace(config, env=env, action_repeat=config.action_repeat or repeat)
    if config.env_name == NO_ENV or not _is_same_env(config, data):
        return config
    accepted, taken = getattr(config, "accept", ()), dict[str, Any]()
    if data.wrappers and "env" not in accepted:
        raise TdrlError(
            printable(
                f"{name} is of {data.env} under {' and '.join(data.wrappers):.200}, and data "
                "cannot choose code to run. Build that env in a function, and give "
                "--env module:function"
                + f"; or --env {NO_ENV}, for no evaluations" * getattr(config, "offline", False)
                + ". To use the bare env all the same, add --accept env"
            )
        )
    for setting in ("max_episode_steps", "reset_cost"):
        is_open = getattr(config, setting) is None and setting.replace("_", "-") not in accepted
        if is_open and getattr(data, setting) is not None:
            taken[setting] = getattr(data, setting)
    kwargs = {k: v for k, v in (data.env_kwargs or {}).items() if k != "render_mode"}
    kwargs = {k: v for k, v in kwargs.items() if k not in config.env_kwargs}
    stored = {"env": data.env, "env_kwargs": data.env_kwargs}
    given = {"env": config.env_name, "env_kwargs": config.env_kwargs | {"render_mode": None}}
    if "env-kwargs" in accepted:
        unnamed = unnamed_kwargs(stored, given)
        kwargs = {k: v for k, v in kwargs.items() if config.env_kwargs and k not in unnamed}
    else:
        require_named(name, stored, given)
    if kwargs:
        taken["env_kwargs"] = kwargs | config.env_kwargs
    return replace(config, **taken)


def _task_to_play(config: RunConfig, data: DataOrigin) -> DataOrigin:
    """An offline run's env serves only to evaluate."""
    return data.evaluation if data.evaluation and getattr(config, "offline", False) else data


def _inherited_env(config: RunConfig, data: DataOrigin, name: object) -> str:
    offline = getattr(config, "offline", False)
    if data.env is None and offline:
        return NO_ENV
    hint = ""
    if data.env is not None and ":" in data.env:
        hint = f" It names {data.env}, but a file's word is not enough to import a module."
    elif data.env is not None:
        try:
            return canonical_name(data.env)
        except EnvError:
            hint = f" It names {data.env}: if a module registers that, give MODULE:{data.env}."
    hint += f" With --env {NO_ENV}, it is learned from without evaluations." * offline
    raise TdrlError(printable(f"Say with --env which env the data in {name} is from.{hint}"))


def _is_same_env(config: RunConfig, data: DataOrigin) -> bool:
    name = canonical_name(config.env) if isinstance(config.env, str) else config.env_name
    return data.env is None or task_id(name) == task_id(data.env)
