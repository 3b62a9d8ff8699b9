"""NPZ and HDF5 files of arrays with D4RL's keys. Nothing in them is unpickled."""

import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tdrl.datasets.rows import FLAGS, KEYS, REQUIRED, Columns, Log, Rows, flag_of
from tdrl.errors import StorageError, TdrlError, require_package

_ORIGIN = "tdrl_origin"
_CHUNK_BYTES = 4 << 20
_UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@contextmanager
def read_npz(path: Path, columns: Columns, scratch: Path) -> Iterator[Log]:
    """Open an NPZ file, whose arrays are unpacked into the folder `scratch` and mapped there."""
    arrays, origin = {}, None
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        titles = _choose(path, [name for name in members if name != _ORIGIN], columns)
        for key, name in (titles | {_ORIGIN: _ORIGIN} if _ORIGIN in members else titles).items():
            with archive.open(members[name]) as packed, (scratch / key).open("wb") as file:
                shutil.copyfileobj(packed, file)
            try:
                arrays[key] = np.lib.format.open_memmap(scratch / key, "r")
            except ValueError as error:
                if "objects" not in str(error):
                    raise
                raise _not_numbers(path, name) from None
        origin = str(arrays.pop(_ORIGIN)[()]) if _ORIGIN in arrays else None
    yield _as_log(path, arrays, titles, members, origin)


@contextmanager
def read_hdf5(path: Path, columns: Columns) -> Iterator[Log]:
    """Open an HDF5 file. A column's name may be a path, such as `infos/qpos`."""
    h5py = _import_h5py()
    with _explained(path):
        file = h5py.File(path, "r")
    with file:
        with _explained(path):
            names: list[str] = []
            file.visititems(lambda n, v: names.append(n) if isinstance(v, h5py.Dataset) else None)
            titles = _choose(path, names, columns)
            arrays = {key: file[name] for key, name in titles.items()}
            origin = file.attrs.get(_ORIGIN)
        yield _as_log(path, arrays, titles, names, None if origin is None else str(origin))


def write_npz(path: Path, chunks: Iterator[Rows], size: int, origin: str) -> None:
    """Write `size` rows as an NPZ file. Each array is first a file of its own beside it."""
    first = next(chunks)
    files = {key: path.with_name(f"{key}.npy") for key in (*first, _ORIGIN)}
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
        for own in files.values():
            archive.write(own, own.name)
            own.unlink()


def write_hdf5(path: Path, chunks: Iterator[Rows], size: int, origin: str) -> None:
    """Write `size` rows as an HDF5 file."""
    with _import_h5py().File(path, "w") as file:
        file.attrs[_ORIGIN], start = origin, 0
        for rows in chunks:
            stop = start + len(rows["actions"])
            for key, values in rows.items():
                shape = (size, *values.shape[1:])
                file.require_dataset(key, shape, values.dtype)[start:stop] = values
            start = stop


def _choose(path: Path, names: list[str], columns: Columns) -> dict[str, str]:
    """Return the name of each key's array."""
    titles = {}
    for key in KEYS:
        wanted = columns.get(key, [key])
        if len(wanted) > 1:
            raise TdrlError(f"For {path}, {flag_of(key)} takes the name of one array.")
        if wanted and wanted[0] in names:
            titles[key] = wanted[0]
        elif wanted and (key in REQUIRED or key in columns):
            raise StorageError(
                f"{path} has no array {wanted[0]!r}, only {names!r:.300}. "
                f"Name the one to take with {flag_of(key)}."
            )
    return titles


def _as_log(
    path: Path,
    arrays: Mapping[str, Any],
    titles: dict[str, str],
    names: Iterable[str],
    origin: str | None,
) -> Log:
    for key, array in arrays.items():
        if array.dtype.kind not in "biuf" + "SU" * (key == "episode"):
            raise _not_numbers(path, titles[key])
        if not array.shape or not array.size:
            raise StorageError(f"In {path}, {titles[key]!r} has no rows.")
        if key in (*FLAGS, "rewards", "episode") and array.size != len(array):
            raise StorageError(
                f"In {path}, {titles[key]!r} has the shape {array.shape}, and needs one value in "
                "each row. Join episodes and envs end to end."
            )
    size, shape = len(arrays["observations"]), arrays["observations"].shape
    for key, array in arrays.items():
        if len(array) != size:
            raise StorageError(
                f"{path} is ragged from row {min(size, len(array))}: {titles[key]!r} has "
                f"{len(array):,} rows, and {titles['observations']!r} has {size:,}."
            )
        if key == "next_observations" and array.shape != shape:
            raise StorageError(f"In {path}, {titles[key]!r} is {array.shape}, and not {shape}.")

    def chunks() -> Iterator[Rows]:
        count = _CHUNK_BYTES * size // sum(array.nbytes for array in arrays.values()) + 1
        for start in range(0, size, count):
            with _explained(path):
                rows = {
                    key: np.array(array[start : start + count]) for key, array in arrays.items()
                }
            flat = {key: rows[key].ravel() for key in (*FLAGS, "rewards", "episode") if key in rows}
            yield rows | flat | {"place": np.arange(start, min(start + count, size))}

    unused = [name for name in names if name not in (*titles.values(), _ORIGIN)]
    return Log(path, "row", size, chunks(), {k: [v] for k, v in titles.items()}, unused, origin)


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


def _import_h5py() -> Any:
    require_package("h5py", "HDF5")
    import h5py

    return h5py
