"""Which runs are seeds of one experiment, and what each experiment is called."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from tdrl.algorithms import OffPolicyConfig
from tdrl.config.record import RECORD_KEYS
from tdrl.config.settings import free_settings
from tdrl.errors import log, printable
from tdrl.results.labels import distinguishing_words, flat, shortened
from tdrl.results.runs import Result
from tdrl.results.statistics import Estimate, interquartile_mean
from tdrl.results.summaries import published_config, rounded
from tdrl.secrecy import without_paths

_MAX_WARNINGS = 10


@dataclass
class Experiment:
    """Runs that are known to differ only in their seed and in what does not affect learning.

    Attributes:
        method: Their name or algorithm.
        label: That, and the settings that tell them from others on their env.
    """

    env: str
    settings: dict[str, Any]
    runs: list[Result]
    method: str = ""
    label: str = ""

    @cached_property
    def seeds(self) -> list[Result]:
        """One run for each seed, in their order. Of several, it is the one that got furthest."""
        ranked = sorted(self.runs, key=lambda r: (not _has_score(r), -r.step, r.name, str(r.path)))
        chosen = {run.config["seed"]: run for run in reversed(ranked)}
        return [chosen[seed] for seed in sorted(chosen)]

    @cached_property
    def scored(self) -> list[Result]:
        """The `seeds` that count in scores: those that have ended with an evaluation."""
        return [run for run in self.seeds if _has_score(run)]

    @cached_property
    def score(self) -> Estimate:
        """The interquartile mean of the scored runs' final returns, of which there must be one."""
        return interquartile_mean([self.finals()])

    def finals(self, key: str = "eval/return") -> list[float]:
        """Return a metric of each scored run's last evaluation."""
        return [value for run in self.scored if (value := run.final(key)) is not None]

    def why_left_out(self, run: Result) -> str:
        """Return why one of the runs does not count in scores, or "" if it does."""
        if not (run.finished or run.stopped):
            return f"unfinished, at step {run.step:,} of {run.config['steps']:,}"
        if not _has_score(run):
            return "no return from a final evaluation"
        counted = next(each for each in self.seeds if each.config["seed"] == run.config["seed"])
        return "" if counted is run else f"repeats the seed of {counted.name}"


def experiments(runs: list[Result]) -> list[Experiment]:
    """Sort runs into experiments, and label each by its name and what tells it apart."""
    runs, found = without_copies(runs), dict[Hashable, Experiment]()
    for run, settings in zip(runs, _comparable_settings(runs), strict=True):
        env = run.config["env"]
        text = json.dumps(without_paths([env, settings]), sort_keys=True)  # as in a summary
        key = text, _code(run), _owner(run)
        found.setdefault(key, Experiment(env, settings, [])).runs.append(run)
    every = list(found.values())
    _label(every)
    every.sort(key=lambda each: (each.env, _title(each.runs[0])))
    left_out = [(r.name, why) for each in every for r in each.runs if (why := each.why_left_out(r))]
    for name, why in left_out[:_MAX_WARNINGS]:
        log.warning(printable(f"{name} is left out of the scores: {why}."))
    if more := len(left_out[_MAX_WARNINGS:]):
        log.warning(f"{more} more are left out. A report's table of runs names them.")
    return every


def without_copies(runs: list[Result]) -> list[Result]:
    """Return each run once, though its folder was copied or it is also in a summary."""
    found: dict[str, Result] = {}
    for run in runs:
        end = run.step, rounded(run.outline.seconds), rounded(run.eval_return or 0)
        found.setdefault(json.dumps([published_config(run), end], sort_keys=True), run)
    return list(found.values())


def differing(group: list[Experiment]) -> list[str]:
    """Return the settings with more than one value among the experiments that have them."""
    values: dict[str, set[str]] = defaultdict(set)
    for each in group:
        for key, value in flat(each.settings).items():
            values[key].add(json.dumps(value, sort_keys=True))
    return [key for key in values if len(values[key]) > 1 and key != "algorithm"]


def unique_name(name: str, taken: Container[str]) -> str:
    """Return `name`, or if it is taken, `name (2)`, `name (3)` and so on."""
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _has_score(run: Result) -> bool:
    return (run.finished or run.stopped) and run.final("eval/return") is not None


def _comparable_settings(runs: list[Result]) -> list[dict[str, Any]]:
    """A run that is older than a setting gets the value that newer runs record as its default."""
    left_out = {*RECORD_KEYS, *free_settings(OffPolicyConfig), "env", "seed"}
    defaults: dict[str, dict[str, Any]] = defaultdict(dict)

    def family(run: Result) -> str:
        return repr((run.config["algorithm"], run.config.get("preset"), bool(run.origin.config)))

    for run in runs:
        changed = run.config.get("not_default", run.config)
        defaults[family(run)] |= {k: v for k, v in run.config.items() if k not in changed}
    comparable = []
    for run in runs:
        filled = run.config | defaults[family(run)] | run.config
        filled = json.loads(json.dumps(filled), parse_float=_whole_if_it_is)
        comparable.append({key: value for key, value in filled.items() if key not in left_out})
        imports = run.config.get("own_code", {}).get("imports")
        if imports and not run.config.get("name"):
            comparable[-1]["own code"] = "+".join(str(digest)[:7] for digest in imports)
    return _pool_measured(runs, comparable)


def _pool_measured(runs: list[Result], settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Seeds that differ only in what their warm-ups have decided all take the first's settings."""
    firsts: dict[str, dict[str, Any]] = {}
    pooled = list(settings)
    for index, run in sorted(enumerate(runs), key=lambda pair: pair[1].config["seed"]):
        if decided := run.config.get("measured_behaviour", {}).get("decided"):
            own = settings[index] | dict.fromkeys(decided)
            key = [run.config["env"], own, decided, run.config.get("packages")]
            text = json.dumps(without_paths(key), sort_keys=True)
            pooled[index] = dict(firsts.setdefault(text, settings[index]))
    return pooled


def _whole_if_it_is(text: str) -> float:
    """A setting of 1 from Python is the same as one of 1.0 from a flag."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


def _code(run: Result) -> Hashable:
    """The code that two runs must share. By a name, the user vouches for the files."""
    networks = tuple(sorted(run.origin.networks.items()))
    if name := run.config.get("name"):
        return str(name), networks
    files = ((code.name.partition(":")[2], code.digest) for code in run.origin.codes)
    return tuple(files), networks


def _owner(run: Result) -> Result | str:
    """What a run with objects and no name is known to be like: its group, or else only itself."""
    return run.group or run if _has_objects(run) and not run.config.get("name") else ""


def _has_objects(run: Result) -> bool:
    """Whether anything but its settings and its files may have shaped the run."""
    origin, settings = run.origin, {k: v for k, v in run.config.items() if k not in RECORD_KEYS}
    kind = origin.config.name if origin.config else ""
    is_in_script = origin.wiring or kind.startswith("__main__:")
    return bool(
        origin.networks
        or run.config.get("own_code", {}).get("objects")
        or '"object:' in json.dumps(settings)
        or "<locals>" in kind
        or any(code.digest is None for code in origin.codes)
        or (is_in_script and not origin.launcher)
    )


def _title(run: Result) -> str:
    return str(run.config.get("name") or run.origin.title(run.config["algorithm"]))


def _label(every: list[Experiment]) -> None:
    """A label is unique on its env, and is shared across envs only by runs of the same code."""
    by_code: dict[Hashable, list[Experiment]] = defaultdict(list)
    for each in every:
        by_code[_title(each.runs[0]), _code(each.runs[0])].append(each)
    namesakes = Counter(_title(same[0].runs[0]) for same in by_code.values())
    titles: set[str] = set()
    for same in sorted(by_code.values(), key=lambda same: bool(same[0].runs[0].origin)):
        title, origin = _title(same[0].runs[0]), same[0].runs[0].origin
        if namesakes[title] > 1 and origin.codes and not same[0].runs[0].config.get("name"):
            title += f" of {origin.codes[-1].place}"
        titles.add(title := unique_name(title, titles))
        found = distinguishing_words([each.env for each in same], [each.settings for each in same])
        for each, words in zip(same, found, strict=True):
            each.method, each.label = printable(title), " ".join([title, *words])
    owners: dict[str, set[Result | str]] = defaultdict(set)
    for each in every:
        owners[each.label].add(_owner(each.runs[0]))
    tags: dict[Result | str, str] = {}
    taken: dict[str, set[str]] = defaultdict(set)
    for each in every:
        if (owner := _owner(each.runs[0])) and len(owners[each.label]) > 1:
            if owner not in tags:
                name = owner.name if isinstance(owner, Result) else PurePath(owner).name
                tags[owner] = unique_name(shortened(name, 40), tags.values())
            each.label += f" [{tags[owner]}]"
        each.label = unique_name(printable(each.label), taken[each.env])
        taken[each.env].add(each.label)
