"""The masks and privileged entries of a run that starts from earlier data."""

from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeVar

from tdrl.buffers import EpisodicBuffer
from tdrl.config.run_config import RunConfig
from tdrl.envs import make_env
from tdrl.envs.roles import key_of
from tdrl.errors import TdrlError
from tdrl.spaces import MASK

Config = TypeVar("Config", bound=RunConfig)


def inherit_roles(config: Config, data: EpisodicBuffer) -> Config:
    """Fill in `privileged` from the data, and refuse data that lacks the env's masks."""
    spaces = data.origin.spaces
    if spaces is not None and spaces.privileged and not config.privileged:
        keys = dict.fromkeys(key_of(feature, spaces) for feature in spaces.privileged)
        config = replace(config, privileged=tuple(keys))
    kinds = {field.key: field.dtype[1] for field in data.fields}
    lacks_masks = kinds.get(("action",)) == "i" and (MASK,) not in kinds
    if lacks_masks and config.action_masks and _has_masks(config):
        raise TdrlError(
            f"The env has action masks, and {data.path} has none. Use data that was collected "
            "with them. To ignore the masks and allow forbidden actions, give --no-action-masks."
        )
    return config


def _has_masks(config: RunConfig) -> bool:
    options = {"kwargs": config.env_kwargs, "copies_only": True, "costs": 0}
    # The env's faults are reported where it is really used.
    with suppress(Exception), closing(make_env(config.env, 0, **options)) as env:  # type: ignore[arg-type]
        return bool(env.spaces.masks)
    return False
