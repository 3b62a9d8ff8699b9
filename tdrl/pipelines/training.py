"""Any algorithm, from its config to a finished run."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn
from torchrl.record.loggers import Logger

from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig, OnPolicyConfig
from tdrl.algorithms.registry import check_class, config_class
from tdrl.config import record
from tdrl.config.origin import noting, present_origin
from tdrl.errors import TdrlError, suggest
from tdrl.modules import Networks
from tdrl.observers.metrics import Callback
from tdrl.pipelines.wiring import train_in
from tdrl.results import Result
from tdrl.training import Run


def train(
    algorithm: str | AlgorithmConfig | type[AlgorithmConfig],
    *,
    encoder: nn.Module | None = None,
    actor: nn.Module | None = None,
    critic: nn.Module | Sequence[nn.Module] | None = None,
    callbacks: Sequence[Callback] = (),
    observers: Sequence[Any] = (),
    **settings: Any,
) -> Result:
    """Train a policy, or with `resume=folder` go on training one, and return the run.

    Args:
        algorithm: A name, `"module:Config"`, a config class, or a config.
        encoder: A module of your own, which is trained in place.
        actor: Likewise.
        critic: Likewise, or one module for each member of the ensemble.
        callbacks: Each gets every row of `metrics.jsonl`, and can return true to end the run.
        observers: `Observer`s, which hear of the run's events.
        **settings: Those of the flags. They replace a config's own. Beside names, `logger` also
            takes TorchRL `Logger` objects, which are not stored with the run.
    """
    loggers = _take_logger_objects(settings)
    config, own = _config(algorithm, settings), Networks(encoder, actor, critic)
    with noting(networks=_class_names(encoder=encoder, actor=actor, critic=critic), wiring=None):
        if config.resume is not None:  # before any env is built
            folder = Path(config.resume).expanduser()
            record.require_origin(folder, record.read_config(folder), present_origin(type(config)))
        with Run[Any](config, callbacks, [*observers, *loggers]) as run:
            train_in(run, own)
    return Result(run.path)


def _config(algorithm: Any, settings: dict[str, Any]) -> AlgorithmConfig:
    named: Any = config_class(algorithm) if isinstance(algorithm, str) else algorithm
    kind = named if isinstance(named, type) else type(named)
    check_class(kind)
    if not issubclass(kind, OffPolicyConfig | OnPolicyConfig):
        raise TdrlError(
            f"{kind.__name__} does not say how to train. Subclass OffPolicyConfig or "
            "OnPolicyConfig; or build the parts yourself inside a Run, and start that with "
            "tdrl.cli.launch."
        )
    known = [field.name for field in fields(kind)]
    for name in sorted(settings.keys() - known):
        raise TdrlError(f"{kind.algorithm} has no setting {name!r}.{suggest(name, known)}")
    if named is not kind:
        return replace(named, **settings)
    return (
        kind.from_run(settings["resume"], **settings)
        if settings.get("resume")
        else kind(**settings)
    )


def _take_logger_objects(settings: dict[str, Any]) -> list[Logger]:
    """Leave only names in `logger`. Objects alone leave the stored or default names in force."""
    given = settings.get("logger")
    loggers = given if isinstance(given, list | tuple) else [given]
    objects = [logger for logger in loggers if isinstance(logger, Logger)]
    if objects:
        settings["logger"] = tuple(logger for logger in loggers if not isinstance(logger, Logger))
        if not settings["logger"]:
            del settings["logger"]
    return objects


def _class_names(**networks: Any) -> dict[str, str]:
    first = {k: v[0] if isinstance(v, Sequence) and v else v for k, v in networks.items()}
    return {role: type(net).__name__ for role, net in first.items() if isinstance(net, nn.Module)}
