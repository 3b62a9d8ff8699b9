"""Runs as they lie on disk, and which of them are seeds of one experiment."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdrl.config.run_config import CONFIG_FILE, NO_EFFECT_ON_LEARNING, RECORD_KEYS, read_config
from tdrl.errors import StorageError, log
from tdrl.modules import Policy, load_policy
from tdrl.observers.metrics import read_metrics


class Result(os.PathLike[str]):
    """A run's folder, read once. It can stand wherever a path can."""

    def __init__(self, path: str | os.PathLike[str], name: str = "") -> None:
        self.path, self._name = Path(path).expanduser(), name
        self.config = read_config(self.path)
        log_file = self.path / "metrics.jsonl"
        self.metrics = read_metrics(log_file) if log_file.exists() else []
        """The rows of metrics.jsonl, which `pandas.DataFrame` takes as they are."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Result({str(self.path)!r}, step={self.step}, eval_return={self.eval_return})"

    @property
    def name(self) -> str:
        return self._name or self.path.absolute().name

    @property
    def step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    @property
    def finished(self) -> bool:
        return bool(self.step >= self.config["steps"])

    @property
    def eval_return(self) -> float | None:
        return self.last("eval/return")

    def last(self, key: str) -> float | None:
        points = self.curve(key)
        return points[-1][1] if points else None

    def curve(self, key: str, against: str = "step") -> list[tuple[float, float]]:
        return [(row[against], row[key]) for row in self.metrics if row.get(key) is not None]

    def policy(self, **options: Any) -> Policy:
        """By `load_policy`, which gets the options."""
        return load_policy(self.path, **options)


@dataclass
class Experiment:
    """Runs that differ only in their seed, and in what has no effect on learning."""

    env: str
    settings: dict[str, Any]
    runs: list[Result]
    label: str = ""

    @property
    def finished(self) -> list[Result]:
        return [run for run in self.runs if run.finished and run.eval_return is not None]


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """Each path is a run, or a folder with runs up to two levels down."""
    found: dict[Path, Result] = {}
    for path in (Path(given).expanduser() for given in paths):
        if not path.is_dir():
            raise StorageError(f"There is no run at {path}: it is not a folder.")
        folders = _runs_in(path, depth=2)
        if not folders:
            raise StorageError(f"{path} is not a run, and holds none: there is no {CONFIG_FILE}.")
        for folder in folders:
            name = str(folder if folder == path else folder.relative_to(path))
            found.setdefault(folder.resolve(), Result(folder, name))
    return list(found.values())


def experiments(runs: list[Result]) -> list[Experiment]:
    grouped: dict[str, Experiment] = {}
    left_out = {*RECORD_KEYS, *NO_EFFECT_ON_LEARNING, "env", "seed"}
    for run in runs:
        if not run.finished:
            log.warning(
                f"{run.path} is unfinished, at step {run.step:,} of {run.config['steps']:,}."
            )
        settings = {key: value for key, value in run.config.items() if key not in left_out}
        key = json.dumps([run.config["env"], settings], sort_keys=True)
        own = grouped.setdefault(key, Experiment(run.config["env"], settings, []))
        if any(other.config["seed"] == run.config["seed"] for other in own.runs):
            log.warning(f"{run.path} repeats the seed of another run, so they are not independent.")
        own.runs.append(run)
    every = sorted(grouped.values(), key=lambda each: (each.env, each.settings["algorithm"]))
    for each in every:
        rivals = [o for o in every if o.settings["algorithm"] == each.settings["algorithm"]]
        each.label = _label(each, rivals)
        taken = [o.label for o in every if o is not each and o.env == each.env]
        if count := sum(label.startswith(each.label) for label in taken if each.label in taken):
            each.label += f" ({count + 1})"
    return every


def _label(experiment: Experiment, rivals: list[Experiment]) -> str:
    """By the settings that tell experiments on one env apart, so that it holds across envs."""
    by_env = ([r for r in rivals if r.env == env] for env in dict.fromkeys(r.env for r in rivals))
    keys = list(dict.fromkeys(key for own in by_env for key in differing(own)))
    shown = ["preset"] if "preset" in keys else keys[:3]
    words = (f"{key}={experiment.settings.get(key)}" for key in shown)
    return " ".join([experiment.settings["algorithm"], *words])


def differing(group: list[Experiment]) -> list[str]:
    """The settings with more than one value among the experiments that have them."""
    keys = dict.fromkeys(key for each in group for key in each.settings)
    values = {
        key: {repr(each.settings[key]) for each in group if key in each.settings} for key in keys
    }
    return [key for key in keys if len(values[key]) > 1 and key != "algorithm"]


def _runs_in(folder: Path, depth: int) -> list[Path]:
    if (folder / CONFIG_FILE).is_file():
        return [folder]
    children = sorted(child for child in folder.iterdir() if child.is_dir()) if depth else []
    return [run for child in children for run in _runs_in(child, depth - 1)]
