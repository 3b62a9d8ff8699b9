"""What the ranks of a run exchange besides gradients: its folder, its state and its batches."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from tdrl import codec
from tdrl.envs.episodes import derive_seed
from tdrl.files import tree_from_bytes, tree_to_bytes
from tdrl.learners.team import Team
from tdrl.run.checkpoint import Stateful, restore

_RANK_STREAM = 5  # a branch of the run's seed
_OWN_PARTS = {"replay", "source", "workers", "random", "metrics"}


def follow(config: Any, team: Team, leaders_folder: Path | None) -> Any:
    """For the ranks after 0: their own seed, and a folder for their data inside rank 0's."""
    path = team.gather(os.fsencode(leaders_folder or ""))[0]
    if team.rank == 0:
        return config
    folder = str(Path(os.fsdecode(path), "ranks", str(team.rank)))
    place = {"resume": folder, "run_dir": None} if config.resume else {"run_dir": folder}
    seed = derive_seed(config.seed, _RANK_STREAM, team.rank)
    return replace(config, seed=seed, eval_episodes=0, video=False, logger=(), **place)


def exchange(team: Team, value: Any) -> list[Any]:
    """Every rank's JSON value."""
    return [json.loads(text) for text in team.gather(json.dumps(value).encode())]


def align(team: Team, parts: Mapping[str, Stateful]) -> None:
    """Take over rank 0's state: at the start, or if a kill came between two ranks' checkpoints."""
    if team.size > 1:
        shared = {name: part for name, part in parts.items() if name not in _OWN_PARTS}
        states = {} if team.rank else {name: part.state_dict() for name, part in shared.items()}
        leaders = tree_from_bytes(team.gather(tree_to_bytes(states, {}))[0])
        if team.rank:
            restore(shared, leaders)


def batches_of_all(team: Team, batch: TensorDictBase) -> list[TensorDictBase]:
    """So that statistics and multipliers, which no gradient moves, also stay the same."""
    if team.size == 1 or batch.is_empty():
        return [batch] * team.size
    return [codec.decode(payload).data for payload in team.gather(codec.encode(batch))]
