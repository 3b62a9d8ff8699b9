"""Many runs' settings and curves in one small file, which plots and reports can be made from."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tdrl.config.record import check_config
from tdrl.errors import StorageError
from tdrl.files import check_format, read_text, require_own, write_atomically
from tdrl.results.runs import Result, find_runs

_FORMAT, _VERSION, _MAX_BYTES = "tdrl summary", 1, 2**26
_CURVES = {f"{kind}/{what}" for kind in ("eval", "train") for what in ("return", "cost", "success")}
_OF_THE_MACHINE = ("command", "run_dir", "resume", "broker")


class SummarizedRun(Result):
    """A run as a summary holds it. Its `path` is the summary's, so it has no policy."""

    def __init__(self, path: Path, entry: Any) -> None:
        self.path, self._name = path, str(entry["name"])
        self.config, self.metrics = check_config(path, entry["config"]), entry["metrics"]
        for row in self.metrics:
            numbers = all(isinstance(value, int | float) for value in row.values())
            if not (numbers and {"step", "time"} <= row.keys()):
                raise ValueError(f"{self._name} has a row that is not a step, a time and numbers")


def write_summary(runs: Iterable[Result], path: Path) -> None:
    """Write the runs' settings and curves to `path`, which must be new or another summary."""
    require_own(path, json.dumps(_FORMAT), "summary")
    lines: list[Any] = [{"format": _FORMAT, "version": _VERSION}]
    for run in runs:
        config = {key: value for key, value in run.config.items() if key not in _OF_THE_MACHINE}
        if run.origin or "made_by" in config:
            config["made_by"] = asdict(run.origin.without_paths())
        kept = sorted({*_CURVES, *(f"eval/{name}" for name in run.info_names)})
        rows = [
            {key: _short(row[key]) for key in ("step", "time", *kept) if _has(row, key)}
            for row in run.metrics
            if row is run.metrics[-1] or _CURVES & row.keys()
        ]
        lines.append({"name": run.name, "config": config, "metrics": rows})
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    write_atomically(path.resolve(), text.encode())


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """Read the runs at `paths`. Each is a summary, a run, or a folder of runs."""
    given = list(dict.fromkeys(Path(path).expanduser() for path in paths))
    summaries = [path for path in given if path.is_file() and path.suffix.lower() == ".jsonl"]
    in_folders = find_runs(path for path in given if path not in summaries)
    return in_folders + [run for path in summaries for run in _read_summary(path)]


def _read_summary(path: Path) -> list[Result]:
    try:
        lines = [
            json.loads(line) for line in read_text(path, _MAX_BYTES).split("\n") if line.strip()
        ]
        check_format(path, next(iter(lines), None), _FORMAT, _VERSION)
        if len(lines) == 1:
            raise ValueError("it holds no runs")
        return [SummarizedRun(path, entry) for entry in lines[1:]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error


def _has(row: dict[str, Any], key: str) -> bool:
    return row.get(key) is not None


def _short(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.6g}")
