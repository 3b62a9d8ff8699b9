"""NPZ and HDF5 files of arrays with D4RL's keys. Nothing in them is unpickled."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tdrl.datasets.rows import (
    ALIASES,
    KEYS,
    REQUIRED,
    SCALARS,
    Columns,
    Log,
    Rows,
    flag_of,
    ways_to_name,
)
from tdrl.errors import StorageError, TdrlError, require_package

_ORIGIN = "tdrl_origin"
_DONES = ("dones", "done")
_CHUNK_BYTES = 4 << 20
_REMEDY = "Only data in the file itself is read. Copy the arrays into one new file."
_UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@contextmanager
def read_npz(path: Path, columns: Columns, scratch: Path) -> Iterator[Log]:
    """Open an NPZ file, whose arrays are unpacked into the folder `scratch` and mapped there."""
    arrays: dict[str, Any] = {}
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        titles = _choose(path, [name for name in members if name != _ORIGIN], columns)
        for key, name in (titles | {_ORIGIN: _ORIGIN} if _ORIGIN in members else titles).items():
            unpacked = scratch / str(len(arrays))
            with archive.open(members[name]) as packed, unpacked.open("wb") as file:
                shutil.copyfileobj(packed, file)
            try:
                arrays[key] = np.lib.format.open_memmap(unpacked, "r")
            except ValueError as error:
                if "objects" not in str(error):
                    raise
                raise _not_numbers(path, name) from None
        origin = str(arrays.pop(_ORIGIN)[()]) if _ORIGIN in arrays else None
    yield _as_log(path, {"": titles}, lambda _: arrays, members, origin)


@contextmanager
def read_hdf5(path: Path, columns: Columns) -> Iterator[Log]:
    """Open an HDF5 file. A column's name may be a path, such as `infos/qpos`.

    If the actions lie in several groups, as robomimic's do, each group is an episode, and names
    start from there.
    """
    with _explained(path):
        file = import_h5py().File(path, "r")
    with file:
        with _explained(path):
            groups = _by_group(dataset_names(path, file), columns)
            titles = {group: _choose(path, own, columns, group) for group, own in groups.items()}
            origin = file.attrs.get(_ORIGIN)

        def arrays(group: str) -> dict[str, Any]:
            own = titles[group].items()
            with _explained(path):
                return {key: own_dataset(path, file, f"{group}/{name}") for key, name in own}

        names = next(iter(groups.values()))
        yield _as_log(path, titles, arrays, names, None if origin is None else str(origin))


def write_npz(path: Path, chunks: Iterator[Rows], size: int, origin: str) -> None:
    """Write `size` rows as an NPZ file. Each array is first a file of its own beside it."""
    first = next(chunks)
    files = {key: path.with_name(f"{i}.npy") for i, key in enumerate((*first, _ORIGIN))}
    np.save(files[_ORIGIN], np.array(origin))
    for key, values in first.items():
        header = {"descr": values.dtype.str, "fortran_order": False}
        with files[key].open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, header | {"shape": (size, *values.shape[1:])}
            )
    for rows in chain([first], chunks):
        for key, values in rows.items():
            with files[key].open("ab") as file:
                file.write(values.tobytes())
    with zipfile.ZipFile(path, "w") as archive:
        for key, own in files.items():
            archive.write(own, f"{key}.npy")
            own.unlink()


def write_hdf5(path: Path, chunks: Iterator[Rows], size: int, origin: str) -> None:
    """Write `size` rows as an HDF5 file."""
    with import_h5py().File(path, "w") as file:
        file.attrs[_ORIGIN], start = origin, 0
        for rows in chunks:
            stop = start + len(rows["actions"])
            for key, values in rows.items():
                shape = (size, *values.shape[1:])
                file.require_dataset(key, shape, values.dtype)[start:stop] = values
            start = stop


def import_h5py() -> Any:
    """Return the module, or refuse with how to install it."""
    require_package("h5py", "HDF5")
    import h5py

    return h5py


def dataset_names(path: Path, file: Any) -> list[str]:
    """Return the names of an open file's datasets, and refuse a link to another file."""
    h5py, links = import_h5py(), dict[str, Any]()
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise StorageError(f"In {path}, {name!r} is a link to another file. {_REMEDY}")
    for name, link in list(links.items()):  # a visit does not enter a soft link
        if isinstance(link, h5py.SoftLink) and isinstance(group := file.get(name), h5py.Group):
            group.visit(lambda member, name=name: links.update({f"{name}/{member}": None}))
    return [name for name in links if isinstance(file.get(name), h5py.Dataset)]


def own_dataset(path: Path, file: Any, name: str) -> Any:
    """Return a dataset, and refuse one whose numbers lie elsewhere."""
    dataset = file[name]
    if dataset.is_virtual or dataset.external:
        kind = "a virtual" if dataset.is_virtual else "an external"
        raise StorageError(f"In {path}, {name!r} is {kind} dataset. {_REMEDY}")
    return dataset


def _by_group(names: list[str], columns: Columns) -> dict[str, list[str]]:
    """Return the names within each episode's group, in the order of the groups' numbers."""
    for actions in columns.get("actions") or ("actions", *ALIASES["actions"]):
        if actions in names:
            break
        if found := [n.removesuffix(f"/{actions}") for n in names if n.endswith(f"/{actions}")]:
            # Its siblings count too, so that one without actions is refused and not left out.
            stems = {re.sub(r"\d+", "0", group) for group in found}
            groups: dict[str, list[str]] = {}
            for parts in (name.split("/") for name in names):
                for depth in range(1, len(parts)):
                    if re.sub(r"\d+", "0", group := "/".join(parts[:depth])) in stems:
                        groups.setdefault(group, []).append("/".join(parts[depth:]))
                        break
            return {group: groups[group] for group in sorted(groups, key=_by_numbers)}
    return {"": names}


def _by_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _choose(path: Path, names: list[str], columns: Columns, group: str = "") -> dict[str, str]:
    """Return the name of each key's array."""
    titles: dict[str, str] = {}
    named = {name for own in columns.values() for name in own}
    for key in KEYS:
        usual = (key, *ALIASES.get(key, ()), *(_DONES if group and key == "terminals" else ()))
        choices = [columns[key]] if key in columns else [[n] for n in usual if n not in named]
        if key == "next_observations" and key not in columns and "observations" in columns:
            choices.insert(0, [f"next_{name}" for name in columns["observations"]])
        found = next(filter(None, (_arrays_of(key, wanted, names) for wanted in choices)), {})
        if len(found) > 1 and not key.endswith("observations"):
            raise TdrlError(f"For {path}, {flag_of(key)} takes the name of one array.")
        if not found and columns.get(key, key in REQUIRED):
            missing = next(n for n in columns.get(key, [key]) if not _arrays_of(key, [n], names))
            where = f"{group!r} in {path}" if group else path
            raise StorageError(
                f"{where} has no array {missing!r}, only {names!r:.300}. Name the one to take with "
                f"{ways_to_name(key)}."
            )
        titles |= found
    return titles


def _arrays_of(key: str, wanted: Sequence[str], names: list[str]) -> dict[str, str]:
    """Return the named arrays, or none if one is missing. Observations may be named by a group."""
    found: list[str] = []
    for name in wanted:
        members = (n for n in names if key.endswith("observations") and n.startswith(f"{name}/"))
        if not (own := [name] if name in names else sorted(members)):
            return {}
        found += own
    if len(found) == 1 and found[0] in wanted:
        return {key: found[0]}
    entries = [re.sub(r"^next_", "", name).split("/", 1)[-1] for name in found]
    return {
        f"{key}/{entry if entries.count(entry) == 1 else name.removeprefix('next_')}": name
        for entry, name in zip(entries, found, strict=True)
    }


def _as_log(
    path: Path,
    titles: Mapping[str, dict[str, str]],
    arrays_of: Callable[[str], Mapping[str, Any]],
    names: Iterable[str],
    origin: str | None,
) -> Log:
    """Describe the file, given the titles in each group. Without groups, there is only ""."""
    groups, size = list(titles), 0
    first = {key: array.shape[1:] for key, array in arrays_of(groups[0]).items() if array.shape}
    for group in groups:
        arrays = arrays_of(group)
        size += _check(
            path, arrays, {k: f"{group}/{v}".lstrip("/") for k, v in titles[group].items()}
        )
        if {key: array.shape[1:] for key, array in arrays.items()} != first:
            raise StorageError(f"In {path}, {group!r} has other arrays than {groups[0]!r}.")

    def chunks() -> Iterator[Rows]:
        for number, group in enumerate(groups):
            arrays = arrays_of(group)
            length = len(arrays["actions"])
            count = _CHUNK_BYTES * length // sum(array.nbytes for array in arrays.values()) + 1
            for start in range(0, length, count):
                with _explained(path):
                    rows = {
                        key: np.array(own[start : start + count]) for key, own in arrays.items()
                    }
                rows |= {key: rows[key].ravel() for key in SCALARS if key in rows}
                rows["place"] = np.arange(start, min(start + count, length))
                if group:
                    rows["episode"] = np.full(len(rows["place"]), number)
                    # robomimic sets `dones` from a success on, while the episode continues.
                    for key in (key for key, name in titles[group].items() if name in _DONES):
                        rows[key] = np.where(rows["place"] == length - 1, rows[key], False)
                yield rows

    used = {key: [name] for key, name in titles[groups[0]].items()}
    unused = [name for name in names if [name] not in used.values() and name != _ORIGIN]
    return Log(path, "row", size, chunks, used, unused, origin, groups if groups[0] else ())


def _check(path: Path, arrays: Mapping[str, Any], titles: dict[str, str]) -> int:
    """Refuse arrays that do not make a table of numbers, and return its rows."""
    for key, array in arrays.items():
        if array.dtype.kind not in ("biufSU" if key == "episode" else "biuf"):
            raise _not_numbers(path, titles[key])
        if not array.shape or not array.size:
            raise StorageError(f"In {path}, {titles[key]!r} has no rows.")
        if key in SCALARS and array.size != len(array):
            raise StorageError(
                f"In {path}, {titles[key]!r} has the shape {array.shape}, and needs one value in "
                "each row. Join episodes and envs end to end."
            )
    size = len(arrays[first := next(iter(arrays))])
    for key, array in arrays.items():
        if len(array) != size:
            raise StorageError(
                f"{path} is ragged from row {min(size, len(array))}: {titles[key]!r} has "
                f"{len(array):,} rows, and {titles[first]!r} has {size:,}."
            )
        if array.shape != (shape := arrays.get(key.removeprefix("next_"), array).shape):
            raise StorageError(f"In {path}, {titles[key]!r} is {array.shape}, and not {shape}.")
    return size


def _not_numbers(path: Path, name: str) -> StorageError:
    return StorageError(
        f"In {path}, {name!r} holds ragged rows, text or pickled objects, which are not read. "
        "Save it as one rectangular array of numbers."
    )


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise StorageError(f"Cannot read {path}: {error}.") from error
