"""The settings that were varied among a method's experiments, and the scores at each value."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from tdrl.errors import printable
from tdrl.results.comparisons import best_first
from tdrl.results.experiments import Experiment
from tdrl.results.labels import SHOWN_LAST, flat, spelled

MAX_VALUES = 20
"""A setting with more values than this, as from a random search, is drawn only as dots."""
_MAX_TASKS = 10


class Sweep(NamedTuple):
    """One method on one env, at each value of a setting.

    Attributes:
        method: With any other arguments of the env that were varied.
        values: In ascending order.
        experiments: For each value, those that have it, the best first. They differ in others.
    """

    setting: str
    env: str
    method: str
    values: list[Any]
    experiments: list[list[Experiment]]


def sweeps(group: list[Experiment]) -> list[Sweep]:
    """Return a sweep for each setting or env argument in which a method differs on an env."""
    families: dict[tuple[str, str], list[Experiment]] = defaultdict(list)
    for each in group:
        if each.scored:
            families[each.env, each.method].append(each)
    found = []
    for (env, method), family in families.items():
        family = best_first(family)
        columns = _varied(family)
        for setting, column in columns.items():
            # Other arguments make another task, whose scores are no rivals: each gets a line.
            tasks = _tasks({k: v for k, v in columns.items() if k != setting}, len(family))
            lines: dict[str, dict[str, list[Experiment]]] = defaultdict(lambda: defaultdict(list))
            for task, value, each in sorted(zip(tasks, column, family, strict=True), key=_place):
                lines[method + task][value].append(each)
            for name, line in lines.items():
                found.append(Sweep(setting, env, name, [*map(json.loads, line)], [*line.values()]))
    return found


def order(value: Any) -> tuple[int, Any]:
    """Return a key by which JSON values of any kinds sort: none, numbers, lists, and the rest."""
    if isinstance(value, int | float):
        return 1, value
    if isinstance(value, list):
        return 2, list(map(order, value))
    return (0, "") if value is None else (3, str(value))


def _varied(family: list[Experiment]) -> dict[str, list[str]]:
    """Each experiment's value as JSON, by setting. What only follows from others is left out."""
    tables = [flat(each.settings) for each in family]
    keys = dict.fromkeys(key for table in tables for key in table if key != "own code")
    columns = {key: [json.dumps(each.get(key), sort_keys=True) for each in tables] for key in keys}
    chosen = {str(name) for each in family for name in each.runs[0].config.get("was_chosen", ())}
    differing = [key for key in keys if len(set(columns[key])) > 1]
    kept = [key for key in differing if key in {*chosen, "algorithm"} or key.startswith("env.")]

    def distinct(names: list[str]) -> int:
        return len(set(zip(*(columns[name] for name in names), strict=True))) or 1

    def rank(key: str) -> int:
        return SHOWN_LAST.index(key) if key in SHOWN_LAST else -1 - (key == "preset")

    for key in sorted(differing, key=rank):  # an older run does not say what was chosen
        if distinct([*kept, key]) > distinct(kept):
            kept.append(key)
    return {key: columns[key] for key in kept}


def _tasks(columns: dict[str, list[str]], count: int) -> list[str]:
    """The words for each experiment's arguments of the env, unless they make too many tasks."""
    keys = [key for key in columns if key.startswith("env.")]
    tasks = [
        printable("".join(f" {key}={spelled(json.loads(columns[key][row]))}" for key in keys))
        for row in range(count)
    ]
    return tasks if len(set(tasks)) <= _MAX_TASKS else [""] * count


def _place(row: tuple[str, str, Experiment]) -> Any:
    return row[0], order(json.loads(row[1]))
