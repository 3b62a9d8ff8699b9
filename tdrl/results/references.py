"""Other people's scores from a CSV file, and tables of ours beside them."""

import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tdrl.errors import TdrlError, log, suggest
from tdrl.files import read_text
from tdrl.results.comparisons import Scales
from tdrl.results.experiments import Experiment
from tdrl.results.formats import Table
from tdrl.results.statistics import number

_MAX_BYTES = 2**20
_NO_SCORE = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "na", "none", "null"}
_NO_ENV = {"", "total", "totals", "sum", "mean", "average", "median"}
_ENDS = (
    {"0", "zero", "low", "min", "worst", "random"},
    {"1", "one", "high", "max", "best", "expert", "human"},
)


@dataclass
class Reference:
    """Others' scores on an env, which is listed under its first group and counts in all."""

    env: str
    groups: list[str]
    scores: dict[str, float | None]


def read_table(path: Path) -> Table:
    """Read a CSV file with a row of titles, whose cells commas, semicolons or tabs part.

    Lines of a single cell above the titles, such as a heading or Excel's `sep=;`, are passed over.
    """
    text = read_text(path, _MAX_BYTES).strip("\n ")
    # Semicolons come first, since such a file may have as many decimal commas.
    delimiter = max(";\t,", key=lambda mark: sum(mark in line for line in text.split("\n")))
    try:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = [[cell.strip() for cell in row] for row in reader if "".join(row).strip("` \t")]
    except csv.Error as error:
        raise TdrlError(f"Cannot read {path}: {error}.") from error
    if any(sum(map(bool, row)) > 1 for row in rows):
        rows = list(itertools.dropwhile(lambda row: sum(map(bool, row)) < 2, rows))
    if len(rows) < 2:
        raise TdrlError(f"{path} needs a row of titles, and at least one more.")
    width = max(index + 1 for index, title in enumerate(rows[0]) if title)
    for row in rows:
        if any(row[width:]):
            raise TdrlError(
                f"In {path}, the row of {row[0]!r} has more cells than its first row has titles."
            )
    return [(row + [""] * width)[:width] for row in rows]


def read_references(path: Path) -> list[Reference]:
    """Read a CSV file with a column `env`, one for each source, and optionally `groups`."""
    found = []
    for env, cells in _rows_by_env(path).items():
        groups = [group.strip() for group in cells.pop("groups", "").split("|") if group.strip()]
        scores = {name: _score(cell, f"In {path}, {name} on {env}") for name, cell in cells.items()}
        found.append(Reference(env, groups or ["Scores"], scores))
    return found


def read_scales(path: Path, envs: Iterable[str]) -> Scales:
    """Read the returns that count as 0 and as 1 on each of `envs`, from a CSV file."""
    rows = {env.lower(): cells for env, cells in _rows_by_env(path).items()}
    titles = list(next(iter(rows.values())))
    lows, highs = ([title for title in titles if title.lower() in words] for words in _ENDS)
    ends = [*lows, *highs] if len(lows) == len(highs) == 1 else titles
    if len(ends) != 2:
        raise TdrlError(f"{path} needs the columns env, low and high: the returns for 0 and for 1.")
    scales: Scales = {}
    for env in envs:
        if env.lower() not in rows:
            raise TdrlError(f"{path} has no row for {env}. Add one.{suggest(env.lower(), rows)}")
        low, high = (_score(rows[env.lower()][end], f"In {path}, {end} on {env}") for end in ends)
        if low is None or high is None or low >= high:
            raise TdrlError(
                f"In {path}, {env} needs a number under {ends[0]}, which counts as 0, and a higher "
                f"one under {ends[1]}, which counts as 1."
            )
        scales[env] = low, high
    return scales


def beside(experiments: list[Experiment], references: list[Reference]) -> dict[str, Table]:
    """Return tables, by their titles, that set the experiments' returns beside the references.

    A group's mean is left out unless every env of the group has a score.
    """
    by_env = {reference.env.lower(): reference for reference in references}
    names, labels = list(references[0].scores), list(dict.fromkeys(e.label for e in experiments))
    ours = {(each.env.lower(), each.label): each.finals() for each in experiments}
    for env in dict.fromkeys(each.env for each in experiments if each.env.lower() not in by_env):
        log.warning(f"There is no reference score for {env}.")
        by_env[env.lower()] = Reference(env, ["Without a reference"], dict.fromkeys(names))

    def scores(reference: Reference) -> list[float | None]:
        own = (ours.get((reference.env.lower(), label)) for label in labels)
        return [*(statistics.mean(r) if r else None for r in own), *reference.scores.values()]

    means, sections = [["Group", "Envs", *labels, *names]], dict[str, Table]()
    for group in dict.fromkeys(group for each in by_env.values() for group in each.groups):
        members = [scores(each) for each in by_env.values() if group in each.groups]
        means.append([group, str(len(members)), *map(_mean, zip(*members, strict=True))])
    for env, reference in by_env.items():
        header = ["Env", *labels, *names, *(f"Each seed of {label}" for label in labels)]
        seeds = ("; ".join(map(number, ours.get((env, label), []))) for label in labels)
        row = [reference.env, *(_mean([score]) for score in scores(reference)), *seeds]
        sections.setdefault(reference.groups[0], [header]).append(row)
    return {"Mean returns": means, **sections}


def _rows_by_env(path: Path) -> dict[str, dict[str, str]]:
    titles, *rows = read_table(path)
    titles = [title.lower() if title.lower() in ("env", "groups") else title for title in titles]
    if "env" not in titles or len(set(titles)) < len(titles):
        raise TdrlError(f"{path} needs a column named env, and no title twice.")
    found, seen = dict[str, dict[str, str]](), set[str]()
    for cells in (dict(zip(titles, row, strict=True)) for row in rows):
        env = cells.pop("env")
        if env.lower().rstrip(":") in _NO_ENV:
            log.warning(f"In {path}, the row {env!r} is of no env, and is left out.")
            continue
        if env.lower() in seen:
            raise TdrlError(f"{path} lists {env} twice.")
        if not env.isprintable():
            raise TdrlError(f"In {path}, the name {env!r} has a character that cannot be printed.")
        seen.add(env.lower())
        found[env] = cells
    if not found:
        raise TdrlError(f"{path} lists no env.")
    return found


def _mean(scores: Sequence[float | None]) -> str:
    known = [score for score in scores if score is not None]
    return number(statistics.mean(known)) if len(known) == len(scores) else ""


def _score(cell: str, where: str) -> float | None:
    if cell.lower() in _NO_SCORE:
        return None
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell):
        raise TdrlError(f"{where} is {cell!r}, whose comma may part thousands or decimals.")
    # Before a decimal mark of another kind, a mark can only part thousands.
    if grouped := re.fullmatch(r"\D?\d{1,3}([,. ])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+", cell):
        cell = cell.replace(grouped[1], "")
    with suppress(ValueError):
        if math.isfinite(score := float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))):
            return score
    raise TdrlError(f"{where} is {cell!r}. Give a plain number, or leave it empty.")
