"""What the ranks of a run exchange besides gradients: its folder, its state and its batches."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from tdrl import codec, system
from tdrl.errors import StorageError
from tdrl.files import tree_from_bytes, tree_to_bytes, write_atomically
from tdrl.learners.team import Team
from tdrl.protocols import Stateful
from tdrl.randomness import derive_seed
from tdrl.training.checkpoint import plain_states, read_checkpoint, restore
from tdrl.training.states import from_plain

_RANK_STREAM = 5  # a branch of the run's seed
_OWN_PARTS = {"replay", "novelty", "source", "random", "metrics"}


def follow(config: Any, team: Team, leaders_folder: Path | None) -> Any:
    """Return this rank's config. Each after rank 0 has its own seed, and a folder in rank 0's."""
    path = team.gather(os.fsencode(leaders_folder or ""))[0]
    if team.rank == 0:
        return config
    folder = str(Path(os.fsdecode(path), "ranks", str(team.rank)))
    place = {"resume": folder, "run_dir": None} if config.resume else {"run_dir": folder}
    seed = derive_seed(config.seed, _RANK_STREAM, team.rank)
    return replace(config, seed=seed, eval_episodes=0, video=False, logger=(), **place)


def exchange(team: Team, value: Any) -> list[Any]:
    """Return the JSON value that each rank has given, in the order of the ranks."""
    return [json.loads(text) for text in team.gather(json.dumps(value).encode())]


def align(team: Team, parts: Mapping[str, Stateful]) -> None:
    """Take over rank 0's state: at the start, or if one rank had saved alone."""
    if team.size > 1:
        shared = {name: part for name, part in parts.items() if name not in _OWN_PARTS}
        states = {} if team.rank else plain_states(shared)
        leaders = tree_from_bytes(team.gather(tree_to_bytes(states, {}))[0])
        if team.rank:
            restore(shared, from_plain(leaders))


@contextmanager
def saving_together(team: Team, checkpoint: Path) -> Iterator[None]:
    """Keep the checkpoint that is replaced inside, until every rank has replaced its own."""
    if team.size > 1:
        write_atomically(_earlier(checkpoint), checkpoint.read_bytes())
    yield
    if team.size > 1:
        team.gather(b"")
        _earlier(checkpoint).unlink()


def common_checkpoint(team: Team, checkpoint: Path, states: Any) -> Any:
    """Return the `states` to resume from, or the earlier ones if a kill left some rank at those."""
    steps = exchange(team, states and states["run"]["step"])
    if None in steps:  # all start anew, if the kill came before the first step
        if any(steps):
            raise StorageError(f"Rank {steps.index(None)} has lost its folder, and cannot resume.")
        return None
    if (earlier := _earlier(checkpoint)).exists():
        if (before := read_checkpoint(earlier))["run"]["step"] == min(steps) < steps[team.rank]:
            system.replace(earlier, checkpoint)
            return before
        earlier.unlink()
    return states


def _earlier(checkpoint: Path) -> Path:
    return checkpoint.with_name("earlier.safetensors")


def batches_of_all(team: Team, batch: TensorDictBase) -> list[TensorDictBase]:
    """Return every rank's batch, so that statistics and multipliers also stay the same on all."""
    if team.size == 1 or batch.is_empty():
        return [batch] * team.size
    return [codec.decode(payload).data for payload in team.gather(codec.encode(batch))]
