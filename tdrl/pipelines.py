"""Any algorithm, from its config to a finished run, group or search, in one call."""

import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar, overload

from torch import nn
from torchrl.record.loggers import Logger

from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig, OnPolicyConfig
from tdrl.algorithms.registry import check_class, config_class
from tdrl.buffers import POLICY_KEYS
from tdrl.config.origin import Code, Origin
from tdrl.config.settings import flag, settings_of
from tdrl.datasets import export_log, import_log
from tdrl.errors import TdrlError, suggest
from tdrl.groups.axes import ENV_ARGUMENT
from tdrl.groups.group import Group, as_stored
from tdrl.groups.program import Program
from tdrl.groups.search.tuning import SearchOptions, search
from tdrl.groups.search.verdict import Tuned
from tdrl.groups.starting import GroupOptions, axes_of, start, stored_group
from tdrl.modules import Networks
from tdrl.observers.metrics import Callback
from tdrl.results import Result
from tdrl.training import Run
from tdrl.training.setup import ConfigPrinted

__all__ = ["export_log", "import_log", "train", "tune"]

_OF_OUR_CRITICS = (
    *("critic_hidden", "layer_norm", "residual_critics"),
    *("self_prediction", "dynamics_weight"),
)
Network = nn.Module | Callable[[], nn.Module]
Options = TypeVar("Options", GroupOptions, SearchOptions)
Algorithm = str | AlgorithmConfig | type[AlgorithmConfig]


@overload
def train(algorithm: Algorithm, *, seeds: int, **settings: Any) -> list[Result]: ...
@overload
def train(algorithm: Algorithm, *, sweep: Mapping[str, Any], **settings: Any) -> list[Result]: ...
@overload
def train(algorithm: Algorithm, **settings: Any) -> Result: ...
def train(
    algorithm: Algorithm,
    *,
    encoder: Network | None = None,
    actor: Network | None = None,
    critic: Network | Sequence[Network] | None = None,
    callbacks: Sequence[Callback] = (),
    observers: Sequence[Any] = (),
    **settings: Any,
) -> Any:
    """Train a policy, or with `resume=folder` go on training one, and return the run's `Result`.

    With `seeds`, `sweep`, `launcher="slurm"` or a list of envs, and when it resumes a group, it
    returns a list with the `Result` of each run. Those runs get their own copies of any objects.

    Args:
        algorithm: A name, `"module:Config"`, a config class, or a config.
        encoder: A class or a function that builds a module of your own, once the run has seeded
            the generators. Or a module, which is trained in place.
        actor: Likewise.
        critic: Likewise, or a list with one for each member of the ensemble.
        callbacks: Each gets every row of `metrics.jsonl`, and can return true to end the run.
        observers: `Observer`s, which hear of the run's events.
        **settings: Those of the flags, such as `lr=3e-4` or `sweep={"lr": [1e-3, 3e-4]}`. They
            replace a config's own. Beside names, `logger` also takes TorchRL `Logger` objects,
            which are not stored with the run. With `print_config=True` there is no run, and None
            is returned.
    """
    networks = {"encoder": encoder, "actor": actor, "critic": critic}
    call = _Call(algorithm, settings, networks, callbacks, observers)
    options = call.take(GroupOptions)
    given = call.given(without=axes_of(call.kind, options.sweep))
    is_plain = options == GroupOptions() and not isinstance(given.get("env"), list | tuple)
    if is_plain and not stored_group(given):
        return call.run(call.config(settings))
    made = start(call.program(given), given, options)
    if isinstance(made, Group):
        return [Result(made.path / name) for name in made.runs]
    is_list = options.seeds or isinstance(given.get("env"), list | tuple)
    return [made] if made and is_list else made


def tune(
    algorithm: Algorithm,
    *,
    encoder: Network | None = None,
    actor: Network | None = None,
    critic: Network | Sequence[Network] | None = None,
    **settings: Any,
) -> Tuned:
    """Search for settings that beat the preset on one env, or go on with the search in `run_dir`.

    Args:
        algorithm: As for `train`, and so are the networks.
        **settings: The flags of `tdrl tune`, such as `minutes=10` or `space={"lr": [1e-4, 1e-2]}`.
            Every trial has the settings among them.
    """
    call = _Call(algorithm, settings, {"encoder": encoder, "actor": actor, "critic": critic})
    options, budget = call.take(GroupOptions), call.take(SearchOptions)
    given = call.given(without=axes_of(call.kind, budget.space))
    return search(call.program(given), given, options, budget)  # type: ignore[return-value]


class _Call:
    """The arguments of `train` or `tune`, sorted into settings and objects."""

    def __init__(
        self,
        algorithm: Any,
        settings: dict[str, Any],
        networks: dict[str, Any],
        callbacks: Sequence[Callback] = (),
        observers: Sequence[Any] = (),
    ) -> None:
        self._name = algorithm if isinstance(algorithm, str) else None
        named: Any = config_class(algorithm) if isinstance(algorithm, str) else algorithm
        self.kind: Any = named if isinstance(named, type) else type(named)
        self._base = None if named is self.kind else named
        self._observers = [*observers, *_take_logger_objects(settings)]
        self._settings, self._callbacks = settings, callbacks
        self._networks = {role: net for role, net in networks.items() if net is not None}
        _require_trainable(self.kind)

    def take(self, options: type[Options]) -> Options:
        """Remove the arguments that are these options, and not settings of the algorithm."""
        names = {each.name for each in fields(options)} - settings_of(self.kind).keys()
        return options(**{name: self._settings.pop(name) for name in names & {*self._settings}})

    def config(self, settings: dict[str, Any]) -> AlgorithmConfig:
        """Return the config of a single run."""
        return self._make(settings) if self._base is None else replace(self._base, **settings)

    def given(self, without: Collection[str]) -> dict[str, Any]:
        """Return the call's settings, over those of its config that are not among `without`."""
        if unknown := sorted(self._settings.keys() - {each.name for each in fields(self.kind)}):
            nearest = suggest(unknown[0], [*settings_of(self.kind), *settings_of(GroupOptions)])
            raise TdrlError(f"{self.kind.algorithm} has no setting {unknown[0]!r}.{nearest}")
        if (base := self._base) is None:
            return self._settings
        own = {name: getattr(base, name) for name in settings_of(self.kind) if name not in without}
        own = {k: v for k, v in own.items() if (k, v) not in base._unset.items()}
        if arguments := own.get("env_kwargs"):
            own["env_kwargs"] = {
                k: v for k, v in arguments.items() if ENV_ARGUMENT + k not in without
            }
        return own | self._settings

    def program(self, given: dict[str, Any]) -> Program:
        """Return what makes the runs of a group that has these settings."""
        origin, command = self._origin(()), []
        has_objects = self._networks or self._callbacks or self._observers
        stored = json.dumps(as_stored(given))
        if not (has_objects or re.search('"(object|__main__):', stored)) and (
            name := self._named()
        ):
            command = [sys.executable, "-m", "tdrl", "train", name]
        return Program(self.kind, self._make, self.run, origin, command, wire=self._wire)

    def run(self, config: AlgorithmConfig) -> Result | None:
        """Make one run."""
        origin = self._origin(config._launcher)
        with suppress(ConfigPrinted):
            with Run[Any](config, self._callbacks, self._observers, origin=origin) as run:
                if not run.was_finished or self._networks:  # your modules get their weights
                    self._wire(run)
            return Result(run.path)
        return None

    def _make(self, settings: dict[str, Any]) -> Any:
        if settings.get("resume"):
            return self.kind.from_run(settings["resume"], **settings)
        return self.kind(**settings)

    def _wire(self, run: Run[Any]) -> None:
        train_in(run, Networks(**{role: _built(net) for role, net in self._networks.items()}))

    def _origin(self, launcher: tuple[str, ...]) -> Origin:
        names = {role: _name_of(network) for role, network in self._networks.items()}
        return Origin(Code.of_class(self.kind), networks=names, launcher=launcher)

    def _named(self) -> str | None:
        """The name by which another process finds the config class, if it can."""
        code = Code.of_class(self.kind)
        if code is None:
            return str(self.kind.algorithm)
        if self._name and ":" in self._name:
            return self._name
        if "<locals>" in code.name:
            return None
        module, _, name = code.name.partition(":")
        return code.name if module != "__main__" else code.file and f"{code.file}:{name}"


def train_in(run: Run[Any], own: Networks | None = None) -> None:
    """Build the algorithm of a run's config, around the user's `own` networks, and train it."""
    config, own = run.config, own or Networks()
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


def _require_trainable(kind: Any) -> None:
    check_class(kind)
    if not issubclass(kind, OffPolicyConfig | OnPolicyConfig):
        raise TdrlError(
            f"{kind.__name__} does not say how to train. Subclass OffPolicyConfig or "
            "OnPolicyConfig; or build the parts yourself inside a Run, and start that with "
            "tdrl.cli.launch."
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


def _built(network: Any) -> Any:
    if isinstance(network, list | tuple):
        return [_built(member) for member in network]
    return network if isinstance(network, nn.Module) or not callable(network) else network()


def _name_of(network: Any) -> str:
    if isinstance(network, list | tuple) and network:
        return _name_of(network[0])
    builder = type(network) if isinstance(network, nn.Module) else getattr(network, "func", network)
    return str(getattr(builder, "__name__", type(builder).__name__))
