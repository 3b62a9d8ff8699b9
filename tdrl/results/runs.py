"""Runs as they lie on disk, and which of them are seeds of one experiment."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tdrl.config.origin import Origin
from tdrl.config.record import CONFIG_FILE, RECORD_KEYS, origin_of, read_config
from tdrl.config.run_config import NO_EFFECT_ON_LEARNING
from tdrl.errors import StorageError, log
from tdrl.modules import Policy, load_policy
from tdrl.observers.metrics import read_metrics


class Result(os.PathLike[str]):
    """A run's folder, read once. It can stand wherever a path can.

    Args:
        path: The folder.
        name: What reports call the run; by default, the folder's name.
    """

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

    @cached_property
    def origin(self) -> Origin:
        """The code of the user's that made the run."""
        return origin_of(self.path, self.config)

    @property
    def name(self) -> str:
        """What reports call the run."""
        return self._name or self.path.absolute().name

    @property
    def step(self) -> int:
        """The step of the last row of metrics."""
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    @property
    def finished(self) -> bool:
        """Whether the run has reached its `steps`."""
        return bool(self.step >= self.config["steps"])

    @property
    def eval_return(self) -> float | None:
        """The mean return of the last evaluation, or None if there was none."""
        return self.last("eval/return")

    @property
    def info_names(self) -> list[str]:
        """The names, after `eval/`, of what evaluations have logged from the env's `info`."""
        keys = (key for row in self.metrics for key in row)
        return sorted({key[5:] for key in keys if key.startswith(("eval/success", "eval/info/"))})

    def last(self, key: str) -> float | None:
        """Return the last logged value of a metric, or None if it was never logged."""
        points = self.curve(key)
        return points[-1][1] if points else None

    def curve(self, key: str, against: str = "step") -> list[tuple[float, float]]:
        """Return a metric's logged values, each after its `step`, or its `time` in seconds."""
        return [(row[against], row[key]) for row in self.metrics if row.get(key) is not None]

    def policy(self, **options: Any) -> Policy:
        """Load the run's policy. The options, such as `best=True`, are those of `load_policy`."""
        return load_policy(self.path, **options)


@dataclass
class Experiment:
    """Runs of the same code that differ only in their seed and in what does not affect learning."""

    env: str
    settings: dict[str, Any]
    runs: list[Result]
    label: str = ""

    @property
    def finished(self) -> list[Result]:
        """The runs that count in scores: those that have finished, and have an evaluation."""
        return [run for run in self.runs if run.finished and run.eval_return is not None]


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """Read the runs at `paths`. Each is a run, or a folder with runs up to two levels down."""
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
    """Sort runs into experiments, and label each by its algorithm and what tells it apart."""
    every: list[Experiment] = []
    for run, settings in zip(runs, _comparable_settings(runs), strict=True):
        if not run.finished:
            log.warning(
                f"{run.path} is unfinished, at step {run.step:,} of {run.config['steps']:,}."
            )
        new = Experiment(run.config["env"], settings, [])
        own = next((each for each in every if _are_alike(each, new, run.origin)), new)
        every += [new] * (own is new)
        if any(other.config["seed"] == run.config["seed"] for other in own.runs):
            log.warning(f"{run.path} repeats the seed of another run, so they are not independent.")
        if own.runs and _digests(own.runs[0]) != _digests(run):
            log.warning(f"The code was edited between {own.runs[0].path} and {run.path}.")
        own.runs.append(run)
    _name_by_code(every)
    every.sort(key=lambda each: (each.env, each.settings["algorithm"]))
    for each in every:
        rivals = [o for o in every if o.settings["algorithm"] == each.settings["algorithm"]]
        each.label = unused(_label(each, rivals), [o.label for o in every if o.env == each.env])
    return every


def unused(name: str, taken: Container[str]) -> str:
    """Return `name`, or if it is taken, `name (2)`, `name (3)` and so on."""
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _comparable_settings(runs: list[Result]) -> list[dict[str, Any]]:
    """A run that is older than a setting gets the value that newer runs record as its default."""
    left_out = {*RECORD_KEYS, *NO_EFFECT_ON_LEARNING, "env", "seed"}
    defaults: dict[str, dict[str, Any]] = defaultdict(dict)

    def family(run: Result) -> str:
        return repr((run.config["algorithm"], run.config.get("preset"), bool(run.origin.config)))

    for run in runs:
        changed = run.config.get("not_default", run.config)
        defaults[family(run)] |= {k: v for k, v in run.config.items() if k not in changed}
    filled = (run.config | defaults[family(run)] | run.config for run in runs)
    return [{key: value for key, value in each.items() if key not in left_out} for each in filled]


def _are_alike(known: Experiment, new: Experiment, origin: Origin) -> bool:
    texts = {json.dumps([each.env, each.settings], sort_keys=True) for each in (known, new)}
    return len(texts) == 1 and known.runs[0].origin.matches(origin)


def _digests(run: Result) -> list[str | None]:
    return [code.digest for code in run.origin.codes]


def _name_by_code(every: list[Experiment]) -> None:
    """Replace each `algorithm` by a name that no other code among the experiments has."""
    codes = [(each.runs[0].origin, each.settings["algorithm"]) for each in every]
    named: list[tuple[Origin, str, str]] = []
    for each, (origin, algorithm) in sorted(
        zip(every, codes, strict=True), key=lambda p: bool(p[1][0])
    ):
        name = next((n for o, a, n in named if a == algorithm and o.matches(origin)), None)
        if name is None:
            name = origin.title(algorithm)
            if any(o.title(a) == name and not o.matches(origin) for o, a in codes) and origin.codes:
                name += f" of {origin.codes[-1].place}"
            name = unused(name, [n for *_, n in named])
            named.append((origin, algorithm, name))
        each.settings["algorithm"] = name


def _label(experiment: Experiment, rivals: list[Experiment]) -> str:
    """By the settings that tell experiments on one env apart, so that it holds across envs."""
    by_env = [[r for r in rivals if r.env == env] for env in dict.fromkeys(r.env for r in rivals)]
    keys = list(dict.fromkeys(key for own in by_env for key in differing(own)))
    shown = ["preset"] if "preset" in keys else keys[:3]
    if not shown:  # then by the settings that only some have
        shared = [set.intersection(*({*each.settings} for each in own)) for own in by_env]
        shown = [key for key in experiment.settings if any(key not in s for s in shared)][:3]
    words = (f"{key}={experiment.settings.get(key)}" for key in shown)
    return " ".join([experiment.settings["algorithm"], *words])


def differing(group: list[Experiment]) -> list[str]:
    """Return the settings with more than one value among the experiments that have them."""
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
