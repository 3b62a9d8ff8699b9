"""The parts of a model-based algorithm."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tdrl.buffers import EpisodicBuffer
from tdrl.envs.registry import import_function, is_suite_task
from tdrl.errors import TdrlError, log
from tdrl.model_based import (
    EnsembleFitter,
    ImaginedReplay,
    ProbabilisticEnsemble,
    Termination,
    known_termination,
)
from tdrl.model_based.terminations import never
from tdrl.modules import Explorer


def make_imagined_replay(
    buffer: EpisodicBuffer,
    explorer: Explorer,
    termination: Termination | None,
    *,
    hidden: Sequence[int] = (128, 128, 128),
    members: int = 4,
    elites: int = 3,
    lr: float = 1e-3,
    batch_size: int = 128,
    max_updates: int | None = 400,
    patience: int = 5,
    mode: Literal["compiled", "traced", "eager"] = "compiled",
    device: str = "cpu",
    **imagining: Any,
) -> ImaginedReplay:
    """Return MBPO's replay, which mixes real steps with the rollouts of a dynamics ensemble.

    Args:
        buffer: Holds the real steps.
        explorer: Acts in the imagined rollouts.
        termination: Tells which next observations end an episode. If None, that is learned.
        hidden: The widths of each model's hidden layers.
        members: How many models there are.
        elites: How many of the best make the rollouts.
        lr: The models' learning rate.
        batch_size: The rows for each member in an update.
        max_updates: The most updates in a refit; if None, until the holdout error stops falling.
        patience: The epochs without a lower holdout error that end a refit.
        mode: How the models' updates run, as in `TracedLearner`.
        device: Where the models live.
        imagining: Further arguments of `ImaginedReplay`, such as `horizon` and `real_ratio`.
    """
    model = ProbabilisticEnsemble(
        *explorer.policy.spaces.specs(),
        hidden,
        members=members,
        elites=elites,
        learn_termination=termination is None,
    )
    fitter = EnsembleFitter(
        model.to(device),
        lr=lr,
        batch_size=batch_size,
        patience=patience,
        max_updates=max_updates,
        mode=mode,
    )
    return ImaginedReplay(buffer, fitter, explorer, termination, **imagining)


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
    if is_suite_task(env) and not env.startswith("lqr"):
        return never
    known = known_termination(env, kwargs)
    if known is None:
        log.info(f"There is no termination function for {env}, so the model will learn one.")
    return known
