"""Finding wrappers whose state outlives `reset`, so that no two copies of the env agree."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import vector

from tdrl.envs.nesting import nested, share_a_simulator
from tdrl.randomness import GlobalRandomState

_TRIAL_STEPS, _MAX_DEPTH = 20, 4
_NORMALIZING = ("NormalizeObservation", "NormalizeReward")


def lasting_state(env: Any, make_spare: Callable[[], Any] | None = None) -> str | None:
    """Say which of an env's Gymnasium wrappers remembers earlier episodes, if one does.

    Args:
        env: Any env. It is only looked at.
        make_spare: Builds another like it, on which wrappers from outside Gymnasium are tried out.
    """
    wrappers = _wrappers(env)
    names = [
        type(wrapper).__name__
        for wrapper in wrappers
        if type(wrapper).__name__ in _NORMALIZING and getattr(wrapper, "update_running_mean", True)
    ]
    if not names and make_spare is not None and any(map(_is_unknown, wrappers)):
        # The env's faults are reported where it is really used.
        with suppress(Exception), GlobalRandomState().forked(0):
            spare = make_spare()
            if not share_a_simulator(env, spare):
                names = _try_out(_wrappers(spare))
                spare.close()
    if not names:
        return None
    return (
        f"The env's {names[0]} keeps state from one episode to the next. Each copy of the env has "
        "its own, and no checkpoint or policy holds it. If it changes observations or rewards, one "
        "policy will evaluate to different returns. Freeze it, or leave it out: tdrl normalises "
        "by itself."
    )


def _wrappers(env: Any) -> list[Any]:
    return [
        each for each in nested(env) if isinstance(each, gymnasium.Wrapper | vector.VectorWrapper)
    ]


def _is_unknown(wrapper: Any) -> bool:
    return not type(wrapper).__module__.startswith(("gymnasium.", "safety_gymnasium."))


def _try_out(wrappers: list[Any]) -> list[str]:
    """Name the wrappers that differ between two resets with one seed, with steps in between."""
    env, unknown = wrappers[0], list(filter(_is_unknown, wrappers))

    def states() -> list[Any]:
        env.reset(seed=0)
        return [_numbers({**vars(wrapper), "env": None}) for wrapper in unknown]

    before = states()
    env.action_space.seed(0)
    for _ in range(_TRIAL_STEPS):
        if np.any(env.step(env.action_space.sample())[-3:-1]):
            break
    pairs = zip(unknown, before, states(), strict=True)
    return [type(wrapper).__name__ for wrapper, old, new in pairs if old != new]


def _numbers(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return the numbers that an object holds, in a form that can be compared."""
    if isinstance(value, int | float | np.generic | np.ndarray | torch.Tensor):
        return repr(
            torch.as_tensor(value).tolist() if torch.is_tensor(value) else np.ravel(value).tolist()
        )
    if not depth or isinstance(value, gymnasium.Env | vector.VectorEnv | gymnasium.Space):
        return None
    if isinstance(value, list | tuple | deque | set):
        return [_numbers(part, depth - 1) for part in value]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: _numbers(part, depth - 1) for key, part in parts.items()} or None
