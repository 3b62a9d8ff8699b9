"""The collector and the buffer that a run's settings describe."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from tdrl.buffers import EpisodicBuffer
from tdrl.collectors import make_collector
from tdrl.config.inheriting import origin_of_run
from tdrl.errors import TdrlError
from tdrl.modules import Explorer
from tdrl.parallel.workers import start_workers

if TYPE_CHECKING:
    from tdrl.run.run import Run


def local_collector(
    run: "Run[Any]", policy: nn.Module, steps_per_batch: int, env: EnvBase | None
) -> BaseCollector:
    """Return TorchRL's `Collector` of `env`, or else of the run's own env."""
    if isinstance(policy, Explorer) and run.config.learner == "compiled":
        policy.use_compiler()
    return make_collector(run.make_env() if env is None else env, policy, steps_per_batch)


def remote_collector(
    run: "Run[Any]", policy: nn.Module, steps_per_batch: int, env: EnvBase | None, **options: Any
) -> BaseCollector:
    """Return a `RabbitMQCollector` whose batches are acknowledged by the run's checkpoints."""
    if env is not None and not any(env is own for own in run.training_envs):
        raise TdrlError(
            "Workers build their own envs from --env, and would not see this one. Give a function "
            "that builds it, as --env module:factory."
        )
    collector = start_workers(
        run.config,
        policy,
        run.spaces.costs,
        steps_per_batch=steps_per_batch,
        label=f"rank{run.team.rank}" if run.team.rank else run.path.absolute().name,
        folder=run.folder.broker,
        commit=run.save,
        waiting=run.stop_if_signalled,
        **options,
    )
    run.cleanup.callback(collector.suspend)
    return collector


def open_buffer(
    run: "Run[Any]", capacity: int, start_from: Sequence[str | Path], sampling: dict[str, Any]
) -> Any:
    """Reopen a resumed run's buffer or create one, and return it with the data in `start_from`."""
    config, folder, accept = run.config, run.folder.buffer, sampling.pop("accept", ())
    sampling |= {"frame_stack": run.spaces.frame_stack, "stacked_input": True}
    sampling |= run.reuse.hindsight()
    sampling.setdefault("drop", ["is_init"])  # our envs always give it
    earlier = run.reuse.open_sources(start_from, sampling)
    if run.resuming:
        buffer = EpisodicBuffer.open(folder, write=True, **sampling)
    else:
        origin = origin_of_run(config, run.spaces, earlier[0].origin if earlier else None)
        origin = origin.accepting(accept)
        buffer = EpisodicBuffer(folder, capacity, origin=origin, **sampling)
    run.buffer = buffer
    # Only checkpoints commit, or the buffer would get ahead of the rest of the run.
    run.cleanup.callback(buffer.close, commit=False)
    # The files grow as they are filled, so a short run needs room only for its own steps.
    copied = 0 if run.reuse.share else sum(map(len, earlier))
    own = 0 if getattr(config, "offline", False) else config.steps // run.frames_per_row
    buffer.declare(run.envs.evaluation.fake_tensordict(), max(copied + own, len(buffer), 1))
    if run.resuming:
        buffer.verify()
    return run.reuse.join(buffer, earlier)


def note_time_limit(buffer: EpisodicBuffer, limit: int | None) -> None:
    """Record in a resumed run's buffer that its episodes have a new time limit from now on."""
    played = buffer.origin.evaluation or buffer.origin
    if limit not in (None, buffer.origin.max_episode_steps, played.max_episode_steps):
        origin = replace(buffer.origin, max_episode_steps=limit).accepting("max-episode-steps")
        buffer.storage.ring.manifest.set_origin(origin)
