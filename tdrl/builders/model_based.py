"""The parts of a model-based algorithm."""

from collections.abc import Mapping
from typing import Any

from tdrl.envs.building.registry import import_function
from tdrl.errors import TdrlError, log
from tdrl.model_based import (
    Termination,
    known_termination,
)
from tdrl.model_based.terminations import never


def choose_termination(
    choice: str, env: str, kwargs: Mapping[str, Any] | None = None
) -> Termination | None:
    """Return the function that ends imagined episodes, or None if the model is to learn it.

    Args:
        choice: "learned", "never", "module:function", or "auto" for the env's known function.
        env: The env's name.
        kwargs: The arguments that it is built with.
    """
    if ":" in choice:
        return import_function(choice)
    if choice in ("learned", "never"):
        return never if choice == "never" else None
    if choice != "auto":
        raise TdrlError("--termination must be auto, learned, never or module:function.")
    known = known_termination(env, kwargs)
    if known is None:
        log.info(f"There is no termination function for {env}, so the model will learn one.")
    return known
