"""Any algorithm, from its config to a finished run, in one call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from torch import nn
from torchrl.record.loggers import Logger

from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig, OnPolicyConfig
from tdrl.algorithms.registry import check_class, config_class
from tdrl.buffers import POLICY_KEYS
from tdrl.config.origin import Code, Origin
from tdrl.config.settings import flag, settings_of
from tdrl.datasets import export_log, import_log
from tdrl.errors import TdrlError, suggest
from tdrl.modules import Networks
from tdrl.observers.metrics import Callback
from tdrl.results import Result
from tdrl.training import Run
from tdrl.training.setup import ConfigPrinted

__all__ = ["export_log", "import_log", "train"]

_OF_OUR_CRITICS = ("critic_hidden", "layer_norm", "residual_critics", "dynamics_weight")
Network = nn.Module | Callable[[], nn.Module]


def train(
    algorithm: str | AlgorithmConfig | type[AlgorithmConfig],
    *,
    encoder: Network | None = None,
    actor: Network | None = None,
    critic: Network | Sequence[Network] | None = None,
    callbacks: Sequence[Callback] = (),
    observers: Sequence[Any] = (),
    **settings: Any,
) -> Result:
    """Train a policy, or with `resume=folder` go on training one, and return the run.

    Args:
        algorithm: A name, `"module:Config"`, a config class, or a config.
        encoder: A class or a function that builds a module of your own, once the run has seeded
            the generators. Or a module, which is trained in place.
        actor: Likewise.
        critic: Likewise, or a list with one for each member of the ensemble.
        callbacks: Each gets every row of `metrics.jsonl`, and can return true to end the run.
        observers: `Observer`s, which hear of the run's events.
        **settings: Those of the flags. They replace a config's own. Beside names, `logger` also
            takes TorchRL `Logger` objects, which are not stored with the run. With
            `print_config=True` there is no run, and None is returned.
    """
    loggers = _take_logger_objects(settings)
    config = _config(algorithm, settings)
    networks = {"encoder": encoder, "actor": actor, "critic": critic}
    names = {role: _name_of(net) for role, net in networks.items() if net is not None}
    origin = Origin(Code.of_class(type(config)), networks=names, launcher=config._launcher)
    with suppress(ConfigPrinted):
        with Run[Any](config, callbacks, [*observers, *loggers], origin=origin) as run:
            if not run.was_finished or names:  # your modules get their weights
                _train_in(run, Networks(**{role: _built(net) for role, net in networks.items()}))
        return Result(run.path)
    return None  # type: ignore[return-value]


def _train_in(run: Run[Any], own: Networks) -> None:
    config = run.config
    names = sorted(run.setup.chosen.intersection(_OF_OUR_CRITICS))
    if names and own.critics and not hasattr(config, "cost_critics"):
        raise TdrlError(f"{flag(names[0])} has no effect on critics of your own. Leave it out.")
    agent = config.build(run.spaces, own)
    if isinstance(config, OnPolicyConfig):
        buffer = run.open_buffer(drop=POLICY_KEYS) if config.record else None
        run.train(agent, run.make_collector(agent.explorer, queue_length=1), buffer)
    else:
        buffer = run.open_buffer(drop=POLICY_KEYS, **config.sampling())
        run.train(agent, run.make_collector(agent.explorer), buffer)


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
    if unknown := sorted(settings.keys() - {field.name for field in fields(kind)}):
        nearest = suggest(unknown[0], settings_of(kind))
        raise TdrlError(f"{kind.algorithm} has no setting {unknown[0]!r}.{nearest}")
    if named is not kind:
        return replace(named, **settings)
    if settings.get("resume"):
        return kind.from_run(settings["resume"], **settings)
    return kind(**settings)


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


def _built(network: Any) -> Any:
    if isinstance(network, list | tuple):
        return [_built(member) for member in network]
    return network if isinstance(network, nn.Module) or not callable(network) else network()


def _name_of(network: Any) -> str:
    if isinstance(network, list | tuple) and network:
        return _name_of(network[0])
    builder = type(network) if isinstance(network, nn.Module) else getattr(network, "func", network)
    return str(getattr(builder, "__name__", type(builder).__name__))
