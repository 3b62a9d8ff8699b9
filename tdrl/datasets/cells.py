"""The lines below a CSV file's titles, as arrays."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from tdrl.datasets.rows import FLAGS, SCALARS, Rows
from tdrl.errors import StorageError

_CHUNK_CHARACTERS = 2 << 20
_TRUTH = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_SUMMARY = re.compile(r"\s*(grand |sub)?(totals?|sum|mean|average)\b", re.IGNORECASE)
_MAYBE_NO_ROW = re.compile(rf'[\s",;|\x1a]*+(#|$|{_SUMMARY.pattern})', re.IGNORECASE)


class CellReader:
    """Reads lines in chunks. NumPy parses each, and one that it refuses is read cell by cell.

    That is slow, but takes odd rows, and names the line and the cause of a fault.

    Args:
        places: Each key's columns among `titles`.
    """

    def __init__(
        self,
        path: Path,
        titles: list[str],
        places: dict[str, list[int]],
        delimiter: str,
        decimal_comma: bool,
    ) -> None:
        self._path, self._titles, self._places = path, titles, places
        self._delimiter, self._decimal_comma = delimiter, decimal_comma
        # With the marks swapped, NumPy reads `0,5`, and refuses `1.500`.
        self._swap = str.maketrans(",.", ".,") if decimal_comma else {}

    def chunks(self, file: TextIO, before: int) -> Iterator[Rows]:
        """Yield the rest of a file, of which `before` lines were read."""
        while lines := file.readlines(_CHUNK_CHARACTERS):
            try:
                rows, before = self._at_once(lines, before), before + len(lines)
            except (ValueError, csv.Error, StorageError):
                rows, before = self._cell_by_cell(lines, file, before)
            if rows:
                yield rows | {key: rows[key].ravel() for key in SCALARS if key in rows}

    def _at_once(self, lines: list[str], before: int) -> Rows:
        kept = [i for i, line in enumerate(lines) if line[0] in "-0123456789" or self._is_row(line)]
        if not kept:
            return {}
        lines, width = [lines[i] for i in kept], len(self._titles)
        if '"' in "".join(lines):
            list(self._split(lines))  # NumPy would read `"1"2` as 12
        keys = {place: key for key, places in self._places.items() for place in places}
        kinds = {place: "O" if key == "episode" else "f8" for place, key in keys.items()}
        spare = range(width, len(next(self._split(lines[:1]))) if self._delimiter != " " else 0)
        words = {key: cache(partial(self._word, key)) for key in self._places}
        table = np.loadtxt(
            [line.translate(self._swap) for line in lines] if self._swap else lines,
            [(str(place), kinds.get(place, "U1")) for place in (*range(width), *spare)],
            comments=None,
            delimiter=self._delimiter.translate(self._swap).strip(" ") or None,
            converters={i: words[key] for i, key in keys.items() if _has_words(key)},
            ndmin=1,
            quotechar='"',
        )
        if len(table) != len(lines) or lines[-1].count('"') % 2:
            raise ValueError("A cell has several lines.")
        if any((table[str(place)] != "").any() for place in spare):
            raise ValueError("A cell has no title.")
        rows = {k: np.stack([table[str(i)] for i in own], 1) for k, own in self._places.items()}
        return rows | {"place": np.array(kept) + before + 1}

    def _is_row(self, line: str) -> bool:
        if line.isspace():
            return False
        return not _MAYBE_NO_ROW.match(line) or self._holds_step(0, next(self._split([line])))

    def _word(self, key: str, cell: str) -> float | str:
        if '"' in cell:
            raise ValueError("NumPy takes a quote after a space for text.")
        return self._value(key, cell.translate(self._swap))

    def _cell_by_cell(self, lines: list[str], rest: TextIO, before: int) -> tuple[Rows, int]:
        """Return the rows, and the number of the last line, which a quote may take from `rest`."""
        reader, line = self._split(chain(lines, rest)), before
        rows: dict[str, list[Any]] = {key: [] for key in ("place", *self._places)}
        try:
            while reader.line_num < len(lines):
                cells, line = next(reader), before + reader.line_num
                if self._holds_step(line, cells):
                    rows["place"].append(line)
                    for key, places in self._places.items():
                        rows[key].append([self._cell(line, key, cells, i) for i in places])
        except csv.Error as error:
            raise StorageError(
                f"{self._path} is not valid CSV after line {line}: {error}. Check its quotes."
            ) from error
        kinds = {"place": int, "episode": object}
        return {key: np.array(own, kinds.get(key, float)) for key, own in rows.items() if own}, line

    def _split(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)

    def _holds_step(self, line: int, cells: list[str]) -> bool:
        """Tell a step from an empty row or a comment, and refuse any other row."""
        is_comment = len(cells) != len(self._titles) and "".join(cells[:1]).startswith("#")
        if is_comment or not re.search(r"[^\s\x1a]", "".join(cells)):
            return False
        where, width = f"Line {line} of {self._path}", len(self._titles)
        if [cell.strip("#%\ufeff ") for cell in cells[:width]] == self._titles:
            raise StorageError(f"{where} repeats the titles. Import each log by itself, and merge.")
        if _SUMMARY.match(first := next(cell for cell in cells if cell.strip())):
            raise StorageError(f"{where} is a summary, {first!r:.40}, and no step. Remove it.")
        if first.startswith("#"):  # skipping it would join two steps that are apart
            raise StorageError(
                f"{where} has a row's cells, but starts with {first!r:.40}. Mend it."
            )
        if len(cells) < width or "".join(cells[width:]).strip():
            raise StorageError(
                f"{where} is ragged: it has {len(cells)} cells, and there are {width} titles. It "
                f"starts with {self._delimiter.join(cells)!r:.60}."
            )
        return True

    def _cell(self, line: int, key: str, cells: list[str], place: int) -> float | str:
        try:
            return self._value(key, cells[place])
        except ValueError as error:
            raise StorageError(
                f"In line {line} of {self._path}, {self._titles[place]!r} is "
                f"{cells[place]!r:.40}. {error}"
            ) from None

    def _value(self, key: str, cell: str) -> float | str:
        if not (text := cell.strip()):
            raise ValueError("Every row needs a value there.")
        if key == "episode":
            return text
        if _is_flag(key) and text.casefold() in _TRUTH:
            return _TRUTH[text.casefold()]
        if self._decimal_comma and "." in text:
            raise ValueError("With --decimal-comma, a number has no point.")
        with suppress(ValueError):
            plain = text.replace("\N{MINUS SIGN}", "-")
            return float(plain.replace(",", ".") if self._decimal_comma else plain)
        if key not in FLAGS and re.fullmatch(r"\D?\d*,\d+(e.?\d+)?", text, re.IGNORECASE):
            raise ValueError("If that comma is a decimal mark, add --decimal-comma")
        raise ValueError(
            "It must be 0, 1, true or false."
            if key in FLAGS
            else "It must be a plain number, without units or thousands separators."
        )


def _is_flag(key: str) -> bool:
    return key in FLAGS or key.endswith("action_masks")


def _has_words(key: str) -> bool:
    return key == "episode" or _is_flag(key)
