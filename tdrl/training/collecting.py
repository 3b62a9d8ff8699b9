"""Building the source that a run's settings ask for, and choosing the driver of any source."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn
from torchrl.collectors import Collector, MultiCollector, MultiSyncCollector
from torchrl.envs import EnvBase

from tdrl.buffers import EpisodicBuffer
from tdrl.collectors import NoCollection, RabbitMQCollector, make_collector
from tdrl.collectors.plant import PlantCollector
from tdrl.config.run_config import RunConfig
from tdrl.errors import TdrlError
from tdrl.modules import Explorer
from tdrl.training.envs import RunEnvs
from tdrl.training.no_env import NoEnvs
from tdrl.training.plants import PlantDriver
from tdrl.training.sources import LocalDriver, ProcessDriver, SourceDriver, WorkerDriver
from tdrl.training.transforms import require_same_transforms
from tdrl.training.workers import start_workers

if TYPE_CHECKING:
    from tdrl.training.run import Run


def make_source(
    run: "Run[Any]", policy: nn.Module, steps: int, env: EnvBase | None, **for_workers: Any
) -> Any:
    """Do the work of `Run.make_collector`."""
    config = run.config
    if config.offline:
        return NoCollection(steps)
    if not config.distributed:
        env = run.make_env() if env is None else env
        if config.real:
            run.cleanup.callback((from_plant := PlantCollector(env, policy, steps)).halt)
            return from_plant
        if isinstance(policy, Explorer) and config.learner == "compiled":
            policy.use_compiler()
        return make_collector(env, policy, steps)
    if env is not None and not run.setup.envs.has_built(env):
        raise TdrlError(
            "Workers build their own envs from --env, and would not see this one. Give a "
            "function that builds it, as --env module:factory."
        )
    label = f"rank{run.rank}" if run.rank else run.path.absolute().name
    for_workers |= {"steps_per_batch": steps, "label": label}
    # Batches are acknowledged by checkpoints.
    collector = start_workers(config, policy, run.spaces.costs, commit=run.save, **for_workers)
    run.cleanup.callback(collector.suspend)
    return collector


def drive(
    source: Any,
    config: RunConfig,
    envs: RunEnvs | NoEnvs,
    policy: nn.Module,
    buffer: EpisodicBuffer | None,
    cleanup: ExitStack,
) -> SourceDriver:
    """Return the driver for a source, which is None if a loop of your own collects by itself."""
    if isinstance(source, RabbitMQCollector):
        return WorkerDriver(source, buffer)
    if isinstance(source, MultiCollector):
        cleanup.callback(source.shutdown)
    if isinstance(source, PlantCollector):
        require_same_transforms(source.env, source.policy, envs.evaluation, config)
        return PlantDriver(source, buffer)
    if config.real and not isinstance(source, NoCollection):
        raise TdrlError(
            "This script collects by itself, so --real cannot keep it from resetting the plant "
            "between steps. Use run.make_collector()."
        )
    if config.distributed:
        raise TdrlError(
            "This script collects by itself, so --workers and --broker have no effect. Use "
            "run.make_collector(), or leave them out."
        )
    if isinstance(source, Collector | MultiCollector):
        for option in ("split_trajs", "replay_buffer"):
            if getattr(source, option, None) not in (None, False):
                raise TdrlError(f"A loop takes a collector's batches as they are: drop {option}.")
    if isinstance(source, MultiCollector):
        _check_processes(source, envs, config)
        return ProcessDriver(source, buffer, config.seed)
    if not hasattr(source, "env"):
        return SourceDriver(None if isinstance(source, NoCollection) else source, buffer)
    envs.admit(source.env)
    require_same_transforms(source.env, getattr(source, "policy", None), envs.evaluation, config)
    driver = LocalDriver(source, buffer, policy)
    # A shared simulator is evaluated on during collection, which the learner must not overlap.
    driver.can_overlap = isinstance(source, Collector) and not envs.shared
    return driver


def _check_processes(source: Any, envs: RunEnvs | NoEnvs, config: RunConfig) -> None:
    if not isinstance(source, MultiSyncCollector) or source.cat_results not in (None, "stack"):
        raise TdrlError(
            f"This {type(source).__name__} would splice its workers' episodes. Use a "
            'MultiSyncCollector with cat_results="stack", or a RabbitMQCollector.'
        )
    make = source.create_env_fn[0]
    env = make if isinstance(make, EnvBase) else make(**source.create_env_kwargs[0])
    try:
        require_same_transforms(env, source.policy, envs.evaluation, config)
    finally:
        if env is not make:
            env.close(raise_if_closed=False)
