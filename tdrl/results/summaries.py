"""Many runs' settings and curves in one small file, which plots and reports can be made from."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tdrl.config.record import check_config
from tdrl.errors import StorageError
from tdrl.files import check_format, read_text, require_own, write_atomically
from tdrl.results.runs import Result, find_runs
from tdrl.secrecy import without_paths

_FORMAT, _VERSION, _MAX_BYTES = "tdrl summary", 2, 2**26  # version 1 had no group
_CURVES = {f"{kind}/{what}" for kind in ("eval", "train") for what in ("return", "cost", "success")}
_OF_THE_MACHINE = ("command", "run_dir", "resume", "broker")


class SummarizedRun(Result):
    """A run as a summary holds it. Its `path` is the summary's, so it has no policy."""

    def __init__(self, path: Path, entry: Any) -> None:
        self.path, self._name = path, str(entry["name"])
        self.config, self._rows = check_config(path, entry["config"]), list(entry["metrics"])
        self.group = str(entry.get("group", ""))
        for row in self.metrics:
            numbers = all(isinstance(value, int | float) for value in row.values())
            if not (numbers and {"step", "time"} <= row.keys()):
                raise ValueError(f"{self._name} has a row that is not a step, a time and numbers")


def write_summary(runs: Iterable[Result], path: Path, metrics: Sequence[str] = ()) -> None:
    """Write the runs' settings and curves to `path`, which must be new or another summary.

    Args:
        metrics: Whose curves it holds beside return, cost, success and the env's info.
    """
    require_own(path, json.dumps(_FORMAT), "summary")
    lines: list[Any] = [{"format": _FORMAT, "version": _VERSION}]
    for run in runs:
        name, config = without_paths(run.name), published_config(run)
        rows = _rows(run, {kind + name for kind in ("", "eval/", "train/") for name in metrics})
        lines.append({"name": name, "group": run.group, "config": config, "metrics": rows})
    content = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()
    if len(content) > _MAX_BYTES:
        raise StorageError(
            f"A summary holds {_MAX_BYTES >> 20} MiB at most, and these runs need "
            f"{len(content) >> 20}. Write several: plot and report take any number."
        )
    write_atomically(path.resolve(), content)


def published_config(run: Result) -> dict[str, Any]:
    """Return a run's config as a summary holds it. That of a `SummarizedRun` comes back equal."""
    config = {key: value for key, value in run.config.items() if key not in _OF_THE_MACHINE}
    if run.origin or "made_by" in config:
        config["made_by"] = asdict(run.origin.without_paths())
    return dict(without_paths(config))


def rounded(value: float) -> float:
    """Return a number as a summary holds it."""
    return value if isinstance(value, int) else float(f"{value:.6g}")


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """Read the runs at `paths`. Each is a summary, a run, or a folder of runs."""
    given = list(dict.fromkeys(Path(path).expanduser() for path in paths))
    summaries = [path for path in given if path.is_file() and path.suffix.lower() == ".jsonl"]
    in_folders = find_runs(path for path in given if path not in summaries)
    return in_folders + [run for path in summaries for run in _read_summary(path)]


def _read_summary(path: Path) -> list[Result]:
    try:
        text = read_text(path, _MAX_BYTES)
        lines = [json.loads(line) for line in text.split("\n") if line.strip()]
        check_format(path, next(iter(lines), None), _FORMAT, _VERSION)
        if len(lines) == 1:
            raise ValueError("it holds no runs")
        return [SummarizedRun(path, entry) for entry in lines[1:]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error


def _rows(run: Result, more: set[str]) -> list[dict[str, float]]:
    rows: dict[tuple[int, float], dict[str, float]] = defaultdict(dict)
    rows[run.step, run.outline.seconds] = {}
    for key in sorted({*_CURVES, *more, *(f"eval/{name}" for name in run.info_names)}):
        for step, seconds, value in run.outline.points(key):
            rows[step, seconds][key] = rounded(value)
    return [{"step": step, "time": rounded(at), **rows[step, at]} for step, at in sorted(rows)]
