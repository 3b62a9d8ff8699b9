"""Runs as they lie on disk."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tdrl.config.origin import Origin
from tdrl.config.record import CONFIG_FILE, group_of, origin_of, read_config, run_of
from tdrl.errors import StorageError, TdrlError, log, printable, suggest
from tdrl.modules import Policy, load_policy
from tdrl.modules.saving.form import POLICY_FILE
from tdrl.observers.metrics import Outline, read_metrics
from tdrl.secrecy import without_paths

_SHORT_LOG_BYTES = 2**20


class Result(os.PathLike[str]):
    """A run's folder. It can stand wherever a path can.

    It is read at once, except for a log of more than 1 MiB, which is read when it is needed.

    Args:
        path: The folder.
        name: What reports call the run; by default, the folder's name.
    """

    def __init__(self, path: str | os.PathLike[str], name: str = "") -> None:
        self.path, self._name = Path(path).expanduser(), name
        self.config = read_config(self.path)
        log_file = self.path / "metrics.jsonl"
        self._rows: list[dict[str, Any]] | None = None
        if not log_file.exists():
            self._rows = []
        elif log_file.stat().st_size <= _SHORT_LOG_BYTES:
            self._rows = self.metrics

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Result({str(self.path)!r}, step={self.step}, eval_return={self.eval_return})"

    @cached_property
    def origin(self) -> Origin:
        """The code of the user's that made the run."""
        return origin_of(self.path, self.config)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """All rows of metrics.jsonl, which `pandas.DataFrame` takes as they are."""
        if self._rows is None:
            self._rows = list(self._each_row())
        return self._rows

    @cached_property
    def outline(self) -> Outline:
        """The log with its curves thinned, for plots and reports."""
        return Outline(self._each_row())

    @cached_property
    def group(self) -> str:
        """The folder of the group that started the run, or "" if none did."""
        folder = group_of(self.path)
        return str(without_paths(str(folder))) if folder else ""

    @property
    def name(self) -> str:
        """What reports call the run."""
        return self._name or self.path.absolute().name

    @property
    def step(self) -> int:
        """The step of the last row of metrics."""
        return self.outline.step

    @property
    def finished(self) -> bool:
        """Whether the run has reached its `steps`, or its `stop_at_return`."""
        return bool(self.step >= self.config["steps"] or self.config.get("has_finished"))

    @property
    def stopped(self) -> bool:
        """Whether a callback or an observer has ended the run before its `steps`."""
        return self.config.get("stopped_at") == self.step and not self.finished

    @property
    def eval_return(self) -> float | None:
        """The mean return of the last evaluation, or None if there was none."""
        return self.last("eval/return")

    @property
    def info_names(self) -> list[str]:
        """The names, after `eval/`, of what evaluations have logged from the env's `info`."""
        keys = self.outline.names
        return sorted({key[5:] for key in keys if key.startswith(("eval/success", "eval/info/"))})

    def last(self, key: str) -> float | None:
        """Return the last logged value of a metric, or None if it was never logged."""
        points = self.outline.points(key)
        return points[-1][2] if points else None

    def final(self, key: str) -> float | None:
        """Return a metric's value at the run's last step, or None if it has none there."""
        points = self.outline.points(key)
        return points[-1][2] if points and points[-1][0] == self.step else None

    def curve(self, key: str, against: str = "step") -> list[tuple[float, float]]:
        """Return a metric's logged values, each after its `step`, or its `time` in seconds."""
        return [(row[against], row[key]) for row in self._each_row() if row.get(key) is not None]

    def policy(self, **options: Any) -> Policy:
        """Load the run's policy. The options, such as `best=True`, are those of `load_policy`."""
        return load_policy(self.path, **options)

    def _each_row(self) -> Iterable[dict[str, Any]]:
        return read_metrics(self.path / "metrics.jsonl") if self._rows is None else self._rows


class RunWithPolicy(Result):
    """A run, named by one of its policy files, such as a kept checkpoint. That is its policy."""

    def __init__(self, file: Path) -> None:
        if (folder := run_of(file.absolute())) is None:
            raise StorageError(f"{file} is not in a run's folder, whose {CONFIG_FILE} has its env.")
        super().__init__(folder)
        self.file = file

    def policy(self, **options: Any) -> Policy:
        """Load the file's policy."""
        if options.get("best"):
            raise TdrlError("Give either a policy's file, or a run with --best.")
        return load_policy(self.file, **options)


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """Read the runs at `paths`. Each is a run, or a folder with runs at any depth."""
    found: dict[Path, Result] = {}
    for path in (Path(given).expanduser() for given in paths):
        if not path.is_dir():
            raise StorageError(f"There is no run at {path}: it is not a folder.")
        folders = list(_runs_in(path))
        if not folders:
            raise StorageError(f"{path} is not a run, and holds none: no {CONFIG_FILE} is tdrl's.")
        for folder in folders:
            name = str(folder if folder == path else folder.relative_to(path))
            if (place := folder.resolve()) not in found:
                found[place] = Result(folder, name)
    return list(found.values())


def require_metrics(runs: Sequence[Result], metrics: str | Sequence[str]) -> list[str]:
    """Return `metrics` as a list, or refuse one that no run has, even after eval/ or train/."""
    metrics = [metrics] if isinstance(metrics, str) else list(metrics)
    known = sorted({name for run in runs for name in run.outline.names}) if metrics else []
    for metric in metrics:
        if not {metric, f"eval/{metric}", f"train/{metric}"}.intersection(known):
            others = suggest(metric, known) or f" They have: {', '.join(known) or 'none':.600}."
            raise TdrlError(printable(f"These runs have no metric {metric!r:.80}.{others}"))
    return metrics


def _runs_in(top: Path) -> Iterator[Path]:
    """Links are followed, each folder once. Hidden folders and those in a run are passed over."""

    def warn(error: OSError) -> None:
        log.warning(printable(f"Cannot look for runs in {error.filename}: {error.strerror}."))

    seen = set[Path]()
    for name, children, files in os.walk(top, onerror=warn, followlinks=True):
        folder = Path(name)
        is_new = (place := folder.resolve()) not in seen
        seen.add(place)
        if is_run := is_new and CONFIG_FILE in files and _is_ours(folder):
            yield folder
        is_open = is_new and not is_run
        children[:] = sorted(child for child in children if is_open and not child.startswith("."))


def _is_ours(folder: Path) -> bool:
    """Other programs have a config.json too. A damaged one of ours is not to be passed over."""
    try:
        return (folder / POLICY_FILE).exists() or b"tdrl run" in (folder / CONFIG_FILE).read_bytes()
    except OSError:
        return True
