"""The settings that a run takes from the run that `--init` names."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from tdrl.config.origin import printable
from tdrl.config.presets import defaults_of
from tdrl.config.record import read_config
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import values_if_absent
from tdrl.config.trust import require_named
from tdrl.envs.registry import NO_ENV, canonical_name
from tdrl.errors import TdrlError
from tdrl.modules.saving.form import stored_spaces

Config = TypeVar("Config", bound=RunConfig)

_OF_THE_POLICY = (
    *("hidden", "activation", "dueling", "normalize", "recurrent", "memory_size"),
    *("share_parameters", "pixels", "pixel_size", "frame_stack", "action_repeat", "damp_spikes"),
    *("action_low", "action_high"),
)
_OF_THE_CRITICS = (
    *("critics", "cost_critics", "critic_hidden", "layer_norm", "residual_critics"),
    "dynamics_weight",
    *("central_critic", "quantiles", "atoms", "distribution", "support", "scale_rewards"),
)
_OF_THE_TASK = ("max_episode_steps", "reset_cost", "simulator", "privileged", "action_masks")
_SMALL_STD = 0.2
_UPDATES_FOR_STALE_CRITICS, _UPDATES_FOR_NEW_CRITICS = 1_000, 5_000


def with_init(config: Config) -> Config:
    """Fill the settings that were not given from the run that the config's `init` names.

    These are the env, the shape of the policy, and for the same algorithm that of the critics.
    Exploration that only suits a new policy is turned off.
    """
    if config.init is None:
        if config.catch_up:
            raise TdrlError("--catch-up is for the critics of a run that starts with --init.")
        return config
    source = Path(config.init).expanduser().absolute()
    kind, given = type(config), set(vars(config).get("_given", ()))
    own = {field.name for field in fields(kind)}
    # A resumed run has taken them already, and its source may be gone.
    folder = source if config.resume is None else Path(config.resume).expanduser()
    stored = read_config(folder)
    same_algorithm = stored["algorithm"] == kind.algorithm
    earlier = defaults_of(kind) | values_if_absent(kind) | {"activation": "relu"} | stored

    names = [*_OF_THE_POLICY, *_OF_THE_CRITICS * same_algorithm]
    taken: dict[str, Any] = {name: earlier[name] for name in names if name in own}
    if "squash_mean" in own:
        taken |= _on_policy_actor(folder, stored)
    taken |= {"novelty_bonus": 0.0, "epsilon_start": getattr(config, "epsilon_end", None)}
    if config.pixels != stored.get("pixels", False) and "pixels" in given:
        del taken["frame_stack"]
    taken = {k: v for k, v in taken.items() if k in own and k not in given}
    taken |= _task(config, stored, source)
    config = replace(config, **taken, init=str(source))
    if config.catch_up is not None:
        return config
    if config.resume is not None:
        return replace(config, catch_up=stored.get("catch_up"))
    updates = _UPDATES_FOR_STALE_CRITICS if same_algorithm else _UPDATES_FOR_NEW_CRITICS
    frames = updates * config.frames_per_decision / getattr(config, "updates_per_step", 1)
    return replace(config, catch_up=min(round(frames), config.steps // 4))


def _on_policy_actor(folder: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which an on-policy actor acts as the stored one, with little noise."""
    if "initial_std" in stored:
        return {
            "squash_mean": stored.get("squash_mean", False),
            "initial_std": stored["initial_std"],
        }
    spaces = stored_spaces(str(folder))
    is_continuous = spaces is not None and spaces.action.kind == "continuous"
    return {"squash_mean": True, "initial_std": _SMALL_STD} if is_continuous else {}


def _task(config: RunConfig, stored: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """The source's env and its arguments, as far as the config names no others."""
    env = stored["env"]
    if config.env is None and (":" in env or env == NO_ENV):
        if getattr(config, "buffer", None):
            return {}
        why = "it had none" if env == NO_ENV else "a file's word is not enough to import a module"
        raise TdrlError(printable(f"Give --env: that of {source} is {env:.80}, and {why}."))
    name = canonical_name(config.env) if isinstance(config.env, str) else config.env_name
    if config.env is not None and (name != env or not isinstance(config.env, str)):
        return {}
    given = vars(config).get("_given", ())
    taken = {k: stored[k] for k in _OF_THE_TASK if k in stored and k not in given}
    kwargs = stored.get("env_kwargs") or {}
    require_named(
        source, {"env": env, "env_kwargs": kwargs}, {"env": env, "env_kwargs": config.env_kwargs}
    )
    return taken | {"env": env, "env_kwargs": kwargs | config.env_kwargs}
