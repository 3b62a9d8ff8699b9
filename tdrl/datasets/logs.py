"""Buffers to and from NPZ, HDF5 and CSV files."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from tdrl.buffers import DataOrigin, EpisodicBuffer
from tdrl.buffers.scratch import scratch_beside
from tdrl.buffers.storage.manifest import Field
from tdrl.buffers.storage.origin import task_id
from tdrl.buffers.transfer import new_buffer, open_all
from tdrl.config.trust import remember
from tdrl.datasets import arrays, marks, tables
from tdrl.datasets.filling import Bound, LogFiller, log_keys
from tdrl.datasets.rows import IMAGES, KEYS, Columns, Log, Rows
from tdrl.envs import make_env
from tdrl.envs.building.registry import canonical_name
from tdrl.errors import StorageError, TdrlError, log, suggest
from tdrl.files import require_own
from tdrl.spaces import MASK, PRIVILEGED, Spaces

_WRITERS = {
    ".npz": arrays.write_npz,
    ".h5": arrays.write_hdf5,
    ".hdf5": arrays.write_hdf5,
    ".csv": tables.write_csv,
}
_TABLES = (".csv", ".tsv", ".txt", ".log", ".dat")
_NO_REWARDS = "no function yet (all 0)"


def import_log(
    file: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    action_low: Bound = None,
    action_high: Bound = None,
    choices: int | None = None,
    decimal_comma: bool = False,
    env: str | None = None,
    **settings: Any,
) -> EpisodicBuffer:
    """Read a file with a row for each step into a new buffer, and return that for reading.

    Args:
        file: NPZ, HDF5 or CSV, by its suffix.
        destination: A new folder. It appears only if the whole file is sound.
        columns: What the file calls `observations`, `actions`, `rewards`, `next_observations`,
            `terminals`, `timeouts`, `episode_starts`, `episode`, `costs`, `action_masks` and
            `privileged`. With `rewards` empty, they are all 0. With `episode` empty, no column
            has to mark episodes.
        action_low: The actions' lower bound, for all or for each. Without bounds, choices or an
            env, the bounds are the range of the file's actions.
        action_high: Their upper bound.
        choices: The number of discrete actions, which count from 0.
        decimal_comma: Whether a CSV file writes its numbers as `0,5`.
        env: The env that the log is from, which is built to learn its spaces.
        **settings: `env_kwargs`, `max_episode_steps`, `action_repeat` and `reset_cost` to record.
    """
    path, folder = Path(file).expanduser(), Path(destination).expanduser()
    columns = columns or {}
    with (
        scratch_beside(folder) as scratch,
        _open_with_marks(path, columns, decimal_comma, scratch) as rows,
    ):
        origin = declared_origin(_stored_origin(rows), env, **settings)
        if "rewards" not in rows.titles:
            origin = replace(origin, rewards=(*origin.rewards, _NO_REWARDS))
        if env is not None and origin.spaces is None:
            # Only the user's own arguments reach the env, and never those in the file.
            built = make_env(str(origin.env), 0, kwargs=settings.get("env_kwargs"), costs=0)
            built.close()
            origin = replace(origin, spaces=built.spaces)
        one_episode = not columns.get("episode", True)
        filler = LogFiller(rows, origin.spaces, (action_low, action_high), choices, one_episode)
        with new_buffer(folder, 2 * rows.size or 1, origin=origin) as buffer:
            spaces = filler.fill(buffer)
            buffer.storage.ring.manifest.set_origin(replace(origin, spaces=spaces))
    return EpisodicBuffer.open(folder)


def export_log(path: str | os.PathLike[str], file: str | os.PathLike[str]) -> Path:
    """Write a buffer as a new NPZ, HDF5 or CSV file with D4RL's keys, and return that file.

    Args:
        path: The buffer's folder, or its run's.
        file: Its suffix chooses the format. A CSV file gets its origin in a second file beside it.
    """
    buffers, target = open_all(path), Path(file).expanduser()
    buffer, size = buffers[0], sum(map(len, buffers))
    if target.suffix.lower() not in _WRITERS:
        raise TdrlError(f"The file must end in {', '.join(_WRITERS)}, and {target} does not.")
    if target.exists():
        raise StorageError(f"{target} already exists. Name a new file.")
    if target.suffix.lower() == ".csv":
        require_own(tables.origin_file(target), '"action_repeat"', "origin")
    keys, origin = {field.key for field in buffer.fields}, buffer.origin
    seen = [key for key in ("observation", *IMAGES) if (key,) in keys]
    if not size or not seen or ("action",) not in keys:
        raise StorageError(f"{buffer.path} has no steps with an observation and an action.")
    if origin.spaces and origin.spaces.agents:
        raise TdrlError("D4RL's keys are for one agent, and this buffer has several.")
    if "pixels" in seen and target.suffix.lower() == ".csv":
        raise TdrlError("A CSV file cannot hold images. Export to .npz or .h5.")
    observed = [*seen, *(key for key in (MASK, PRIVILEGED) if (key,) in keys)]
    if origin.spaces and origin.spaces.seen_keys != tuple(seen):
        origin = replace(origin, spaces=None)
    known = {("action",), ("next", "reward"), ("next", "cost"), *((key,) for key in observed)}
    others = [field for field in buffer.fields if field.key not in known]
    blocks = (block for each in buffers for block in each.episodes().blocks())
    chunks = (_as_rows(block, observed, others, origin.spaces) for block in blocks)
    with scratch_beside(target) as scratch:
        write = _WRITERS[target.suffix.lower()]
        write(scratch / target.name, chunks, size, json.dumps(origin.to_json()))
        target.parent.mkdir(parents=True, exist_ok=True)
        for made in sorted(scratch.iterdir(), reverse=True):  # the table itself comes last
            made.replace(target.with_name(made.name))
    return target


def is_log(file: str | os.PathLike[str]) -> bool:
    """Tell whether a name is that of a file, and not the id or the folder of a Minari dataset."""
    path = Path(file).expanduser()
    return path.suffix.lower() in (*_WRITERS, *_TABLES) or path.is_file()


def declared_origin(origin: DataOrigin, env: str | None = None, **settings: Any) -> DataOrigin:
    """Return a file's origin, with what the user says of it in place of what the file says."""
    given = {name: value for name, value in settings.items() if value is not None}
    known = ("env_kwargs", "max_episode_steps", "action_repeat", "reset_cost")
    if unknown := given.keys() - known:
        name = min(unknown)
        raise TdrlError(f"An import has no setting {name!r}.{suggest(name, known)}")
    if env is not None:
        given["env"] = canonical_name(env)
    if env and task_id(given["env"]) != task_id(origin.env or ""):
        origin = replace(origin, wrappers=(), evaluation=None)  # they were another env's
    if env and origin.env and task_id(given["env"]) != task_id(origin.env):
        log.warning(f"The data says that it is from {origin.env!r}; {env} is recorded instead.")
    remember({name: given.get(name) for name in ("env", "env_kwargs")})
    if given.keys() - {"action_repeat"}:
        given["env_kwargs"] = (origin.env_kwargs or {}) | given.get("env_kwargs", {})
    return DataOrigin.from_json(replace(origin, **given).to_json())


@contextmanager
def _open_with_marks(
    path: Path, columns: Mapping[str, str | Sequence[str]], decimal_comma: bool, scratch: Path
) -> Iterator[Log]:
    with _open(path, columns, decimal_comma, scratch) as rows:
        if "episode" in columns or not (counter := marks.step_counter(rows)):
            yield marks.with_true_terminals(rows)
            return
    (again := scratch / "again").mkdir()
    with _open(path, {**columns, "episode": counter}, decimal_comma, again) as rows:
        yield marks.by_counter(rows)


def _open(
    path: Path, columns: Mapping[str, str | Sequence[str]], decimal_comma: bool, scratch: Path
) -> AbstractContextManager[Log]:
    if unknown := columns.keys() - KEYS:
        key = min(unknown)
        raise TdrlError(f"A log has no key {key!r}.{suggest(key, KEYS)}")
    named: Columns = {k: [v] if isinstance(v, str) else list(v) for k, v in columns.items()}
    if not all(named.get(key, True) for key in ("observations", "actions")):
        raise TdrlError("A log needs observations and actions.")
    if not path.is_file():
        raise StorageError(f"There is no file {path}.")
    if (suffix := path.suffix.lower()) in _TABLES:
        return tables.read_csv(path, named, decimal_comma)
    if suffix not in _WRITERS:
        raise TdrlError(f"{path} must end in {', '.join(_WRITERS)}. Save it as one of those.")
    if suffix == ".npz":
        return arrays.read_npz(path, named, scratch)
    return arrays.read_hdf5(path, named)


def _stored_origin(rows: Log) -> DataOrigin:
    try:
        return DataOrigin.from_json(json.loads(rows.origin or "{}"))
    except (ValueError, RecursionError) as error:
        raise StorageError(f"The origin that came with {rows.path} is damaged: {error}.") from error


def _as_rows(
    block: TensorDictBase, observed: list[str], others: list[Field], spaces: Spaces | None
) -> Rows:
    after, actions = block["next"], block["action"]
    if spaces and (spaces.action.counts or spaces.action.leaves):
        actions = torch.from_numpy(spaces.action.to_row(actions.numpy()))
    names = dict(zip(log_keys(observed), observed, strict=True))
    rows = {name: block[key] for name, key in names.items()} | {"actions": actions}
    rows |= {f"next_{name}": after[key] for name, key in names.items()}
    scalars = {"rewards": "reward", "terminals": "terminated", "timeouts": "truncated"}
    for key, name in (scalars | ({"costs": "cost"} if "cost" in after else {})).items():
        rows[key] = after[name].reshape(len(block), -1).squeeze(1)
    for field in others:
        name = "/".join(field.key)
        rows[f"infos/{name}"] = block[field.key]
        if field.kind == "observation":
            rows[f"infos/next/{name}"] = after[field.key]
    return {key: value.numpy() for key, value in rows.items()}
