"""CSV files with a row for each step, as a spreadsheet or a logger saves them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import orjson

from tdrl.datasets.cells import CellReader
from tdrl.datasets.rows import (
    ALIASES,
    IMAGES,
    KEYS,
    REQUIRED,
    SCALARS,
    Columns,
    Log,
    Rows,
    flag_of,
    ways_to_name,
)
from tdrl.errors import StorageError, TdrlError

_DELIMITERS = ",;\t| "
_MAX_PREAMBLE = 200  # lines before the titles
_KEYS = [key for key in KEYS if key.removeprefix("next_") not in IMAGES]
_SOUGHT = 16  # of a key's names, by which the titles are found


@contextmanager
def read_csv(path: Path, columns: Columns, decimal_comma: bool = False) -> Iterator[Log]:
    """Open a CSV file in UTF-8, UTF-16 or UTF-32.

    The titles are the first line that has the wanted columns, and that line shows the delimiter.
    Empty lines, and lines that start with `#`, are skipped.

    Args:
        columns: Each key's titles, in which `*` stands for any text. Letter case is ignored.
        decimal_comma: Whether numbers are written as `0,5`.
    """
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        beside = origin_file(path)
        origin = beside.read_text("utf-8", "replace") if beside.exists() else None
    except OSError as error:
        raise StorageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    # A byte of another encoding can only spoil a title, or a number that is then refused.
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        size = sum(1 for _ in file)
        file.seek(0)
        table = _Table(path, file, columns, decimal_comma)
        titles = {key: [table.titles[i] for i in places] for key, places in table.places.items()}
        used = {title for names in titles.values() for title in names}
        unused = [title for title in table.titles if title and title not in used]
        yield Log(path, "line", size, table.chunks, titles, unused, origin)


def write_csv(path: Path, chunks: Iterator[Rows], size: int, origin: str) -> None:
    """Write rows with the titles that `read_csv` looks for, and their origin in a file beside."""
    with path.open("w", encoding="utf-8", newline="") as file:
        for number, rows in enumerate(chunks):
            tables = {key: values.reshape(len(values), -1) for key, values in rows.items()}
            if not number:
                csv.writer(file, lineterminator="\n").writerow(
                    f"{key}_{index}" if rows[key].ndim > 1 else key
                    for key, table in tables.items()
                    for index in range(table.shape[1])
                )
            alike = groupby(tables.values(), lambda table: table.dtype)
            parts = [_as_text(np.hstack(list(own))) for _, own in alike]
            print(b"\n".join(map(b",".join, zip(*parts, strict=True))).decode(), file=file)
    origin_file(path).write_text(origin)


def origin_file(path: Path) -> Path:
    """Return the file that holds a CSV file's origin, which has no place in the table itself."""
    return path.with_name(f"{path.name}.origin.json")


class _Table:
    """Finds the titles in a file, and then reads its rows."""

    def __init__(self, path: Path, file: TextIO, columns: Columns, decimal_comma: bool) -> None:
        self._path, self._file = path, file
        self._skipped, delimiter, self.titles = self._find_titles(columns)
        titles = _Titles(self.titles)
        places = {k: self._named(titles, k, columns[k]) for k in _KEYS if k in columns}
        titles = titles.without({place for own in places.values() for place in own})
        for key in (key for key in _KEYS if key not in columns):  # `episode_*` comes last
            required = [key] if key in REQUIRED else []
            places[key] = titles.usual(key) or self._named(titles, key, required)
            titles = titles.without({*places[key]})
        self.places = {key: places[key] for key in _KEYS if places[key]}
        taken, all_titles = [i for own in self.places.values() for i in own], Counter(self.titles)
        for place, count in Counter(taken).items():
            if max(count, all_titles[title := self.titles[place]]) > 1:
                raise StorageError(
                    f"In {path}, {title!r} is the title of two columns, or named twice."
                )
        for key, own in self.places.items():
            count = 1 if key in SCALARS else len(self.places.get(key.removeprefix("next_"), own))
            if len(own) != count:
                raise TdrlError(
                    f"{flag_of(key)} must name {count} of {path}'s columns, not {len(own)}."
                )
        self._reader = CellReader(path, self.titles, self.places, delimiter, decimal_comma)

    def chunks(self) -> Iterator[Rows]:
        self._file.seek(0)
        for _ in range(self._skipped):
            self._file.readline()
        return self._reader.chunks(self._file, self._skipped)

    def _find_titles(self, columns: Columns) -> tuple[int, str, list[str]]:
        """Return the number of the line that has most of the names, its delimiter and its cells."""
        names = [name for own in columns.values() for name in own[:_SOUGHT]]
        keys = [key for key in _KEYS if key not in columns]
        # Splitting every line of a wide file is slow, so a line must first have a word of a name.
        words = [[max(re.split(r'[\s*"]', name.lower()), key=len)] for name in names]
        words += [[key, *ALIASES.get(key, ())] for key in keys]
        best, found = (-1, 0, 0), (0, ",", list[str]())
        for number, line in enumerate(islice(self._file, _MAX_PREAMBLE), 1):
            lower = line.lower()
            most = sum(any(word in lower for word in own) for own in words)
            for delimiter in _DELIMITERS:
                if (most, delimiter != " ", 0 if most else line.count(delimiter) + 1) <= best:
                    continue
                with suppress(csv.Error):
                    text = [line.lstrip("#%\ufeff")]
                    cells = next(csv.reader(text, delimiter=delimiter, skipinitialspace=True), [])
                    titles = _Titles(clean := [" ".join(cell.split()) for cell in cells])
                    score = sum(map(bool, [*map(titles.named, names), *map(titles.usual, keys)]))
                    rank = score, delimiter != " ", len(clean) if not score else 0
                    if rank > best:
                        best, found = rank, (number, delimiter, clean)
        if not found[2]:
            raise StorageError(f"{self._path} is empty.")
        while found[2] and not found[2][-1]:
            found[2].pop()
        return found

    def _named(self, titles: "_Titles", key: str, names: Sequence[str]) -> list[int]:
        found = [titles.named(name) for name in names]
        if not all(found):
            missing = next(name for name, places in zip(names, found, strict=True) if not places)
            raise StorageError(
                f"{self._path} has no column {missing!r}. Line {self._skipped}, the likeliest row "
                f"of titles, has {self.titles!r:.300}. Name the columns with "
                f"{ways_to_name(key)}; the file needs a row of titles."
            )
        return [place for places in found for place in places]


class _Titles:
    """Finds columns by name. An empty title fits none."""

    def __init__(self, titles: list[str]) -> None:
        self._titles = titles
        self._by_name: dict[str, list[int]] = {}
        for place, title in enumerate(titles):
            self._by_name.setdefault(title.lower(), []).append(place)

    def without(self, places: set[int]) -> "_Titles":
        return _Titles(["" if i in places else title for i, title in enumerate(self._titles)])

    def named(self, name: str) -> list[int]:
        """Return the places of the titles that fit: by their numbers, if only those differ."""
        name = " ".join(name.split())
        if "*" not in name:  # the exact one first, so that `x` and `X` can both be named
            places = self._by_name.get(name.lower(), []) if name else []
            return [i for i in places if self._titles[i] == name] or list(places)
        return self._fitting("(.*)".join(map(re.escape, name.split("*", 2))))

    def usual(self, key: str) -> list[int]:
        """Return the places of the columns that a key has if it is not given any."""
        found = self.named(key)
        if not (found and key in SCALARS):
            found += self.named(f"{key}_*")
        for alias in ALIASES.get(key, ()):
            found = found or self._fitting(rf"{alias}(_?\d*)")
        return found

    def _fitting(self, expression: str) -> list[int]:
        for flags in (re.NOFLAG, re.IGNORECASE):
            pattern, titles = re.compile(expression, flags), enumerate(self._titles)
            if found := {i: m for i, title in titles if title and (m := pattern.fullmatch(title))}:
                numbers = {i: "".join(m.groups()).strip("_[]() ") for i, m in found.items()}
                numbered = all(number.isdecimal() for number in numbers.values())
                return sorted(found, key=lambda i: int(numbers[i]) if numbered else i)
        return []


def _as_text(table: np.ndarray) -> list[bytes]:
    """Return each row's cells, with the fewest digits that give the same numbers back."""
    if not np.isfinite(table).all():  # JSON has no words for these
        return [",".join(row).encode() for row in table.astype(str)]
    numbers = np.ascontiguousarray(table, np.uint8 if table.dtype == bool else None)
    text = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
    if table.dtype == np.float32:  # the one float32 whose digits round wrongly by way of float64
        text = text.replace(b"7.038531e-26", b"7.0385307e-26")
    return text[2:-2].split(b"],[")
