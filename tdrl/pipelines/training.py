"""Any algorithm, from its config to a finished run."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from torch import nn

from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig, OnPolicyConfig, config_class
from tdrl.collectors import NoCollection
from tdrl.errors import TdrlError, suggest
from tdrl.modules import Networks
from tdrl.results import Result
from tdrl.training import Run, train_off_policy, train_on_policy
from tdrl.training.outputs import Callback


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
        (_on_policy if isinstance(config, OnPolicyConfig) else _off_policy)(run, own)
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


def _off_policy(run: Run[OffPolicyConfig], own: Networks) -> None:
    config = run.config
    agent = config.build(run.spaces, own)
    run.constraint = agent.constraint
    buffer = run.open_buffer(config.capacity, config.buffer, **config.sampling())
    if config.offline:
        source = NoCollection(config.steps_per_batch)
    else:
        source = run.make_collector(agent.explorer, config.steps_per_batch)
    train_off_policy(
        run,
        source,
        config.replay(run, buffer, agent),
        agent.learner,
        agent.explorer,
        warmup=config.warmup or 0,
        batch_size=config.draws_per_update,
        updates_per_step=config.updates_per_step,
        schedules=config.schedules(agent.learner.optimizer, buffer),
        overlap=config.overlap,
    )


def _on_policy(run: Run[OnPolicyConfig], own: Networks) -> None:
    config = run.config
    agent = config.build(run.spaces, own)
    run.constraint = agent.constraint
    if config.record:
        run.open_buffer(config.capacity)
    train_on_policy(
        run,
        run.make_collector(agent.explorer, config.steps_per_collection, queue_length=1),
        agent.rollouts,
        agent.learner,
        agent.explorer,
        schedules=config.schedules(agent.learner),
    )
