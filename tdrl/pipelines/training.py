"""Any algorithm, from its config to a finished run."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from torch import nn

from tdrl.algorithms import AlgorithmConfig, config_class
from tdrl.errors import TdrlError, suggest
from tdrl.modules import Networks
from tdrl.observers.metrics import Callback
from tdrl.pipelines.wiring import train_in
from tdrl.results import Result
from tdrl.training import Run


def train(
    algorithm: str | AlgorithmConfig,
    *,
    encoder: nn.Module | None = None,
    actor: nn.Module | None = None,
    critic: nn.Module | Sequence[nn.Module] | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Result:
    """Train, or with `resume=folder` go on.

    Args:
        algorithm: a name with `settings`, which are those of the flags; or a whole config.
        encoder, actor, critic: modules of your own, which are trained in place.
        callbacks: each gets every row of metrics.jsonl, and can return true to end the run.
    """
    config, own = _config(algorithm, settings), Networks(encoder, actor, critic)
    with Run[Any](config, callbacks) as run:
        train_in(run, own)
    return Result(run.path)


def _config(algorithm: str | AlgorithmConfig, settings: dict[str, Any]) -> AlgorithmConfig:
    kind = config_class(algorithm) if isinstance(algorithm, str) else type(algorithm)
    known = [field.name for field in fields(kind)]
    for name in sorted(settings.keys() - known):
        raise TdrlError(f"{kind.algorithm} has no setting {name!r}.{suggest(name, known)}")
    if not isinstance(algorithm, str):
        return replace(algorithm, **settings)
    return (
        kind.from_run(settings["resume"], **settings)
        if settings.get("resume")
        else kind(**settings)
    )
