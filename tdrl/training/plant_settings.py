"""What `--real` means for the other settings. It is known before the plant is opened."""

import math
import os
from typing import Any

from tdrl.algorithms import OnPolicyConfig
from tdrl.config.resolving import resolve
from tdrl.config.rules import Task
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import as_flag
from tdrl.errors import TdrlError

_FEWEST_ROLLOUTS = 8
_NEEDED = {
    "num_envs": 1,
    "video": False,
    "video_every": 0,
    "workers": 0,
    "subprocess_envs": False,
    "simulator": "default",
}


def plant_settings(config: RunConfig, task: Task, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that `real` replaces, and refuse what was given against it.

    Args:
        stored: The config.json of the run that is resumed, if one is.
    """
    early = resolve(config, task)
    if stored and bool(stored.get("real")) != early.real:
        raise TdrlError(
            f"{config.resume} was started {'without' if early.real else 'with'} --real, and "
            f"resuming cannot change that. Start a new run with --init {config.resume}."
        )
    if not early.real:
        if early.period and config.has_given("period"):
            raise TdrlError("--period has no effect without --real. Give both, or neither.")
        return {"period": None} if early.period else {}
    against = [
        as_flag(name, getattr(early, name))
        for name, value in _NEEDED.items()
        if config.has_given(name) and getattr(early, name) != value
    ]
    against += [as_flag(name, "") for name in ("eval_env", "broker") if getattr(early, name)]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        against.append("a second rank")
    if against:
        raise TdrlError(
            f"--real opens one instance of the env and no other, so it does not take {against[0]}. "
            "Leave that out."
        )
    found: dict[str, Any] = {k: v for k, v in _NEEDED.items() if getattr(early, k) != v}
    if isinstance(early, OnPolicyConfig) and not config.has_given("steps_per_batch"):
        # One env collects the rollout that several would have, if the run is long enough.
        length = early.steps_per_batch
        fewest = math.ceil((early.batch_size or 1) / length)
        most = early.steps // (early.frames_per_decision * length * _FEWEST_ROLLOUTS)
        own = length * max(min(early.num_envs, most), fewest)
        found["steps_per_batch"] = stored.get("steps_per_batch", own)
    return found
