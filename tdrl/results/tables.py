"""The tables of a report, as rows of plain text."""

import re
import statistics
from collections import defaultdict

from tdrl.envs.registry import is_suite_task
from tdrl.results.runs import Experiment, differing
from tdrl.results.statistics import interquartile_mean, number

Table = list[list[str]]
"""Its first row is the header."""


def scores(group: list[Experiment]) -> Table:
    """Return a row for each experiment, with the final return and cost of its finished runs."""
    told = _info_names(group)
    rows = [
        [
            "Env",
            "Experiment",
            "Seeds",
            "Steps",
            "Return: IQM (95% interval)",
            "Mean",
            "Cost",
            *map(_info_title, told),
            "Minutes",
        ]
    ]
    for each in group:
        runs, figures = each.finished, [""] * (4 + len(told))
        if runs:
            returns = _finals(each)
            minutes = statistics.median(run.metrics[-1]["time"] for run in runs) / 60
            figures = [str(interquartile_mean([returns])), number(statistics.mean(returns))]
            others = (_finals(each, f"eval/{name}") for name in ("cost", *told))
            figures += [number(statistics.mean(values)) if values else "" for values in others]
            figures.append(f"{minutes:.1f}")
        left_out = f", and {len(each.runs) - len(runs)} left out" * (len(each.runs) > len(runs))
        rows.append(
            [
                each.env,
                each.label,
                f"{len(runs)}{left_out}",
                f"{each.settings['steps']:,}",
                *figures,
            ]
        )
    return _without_empty_columns(rows)


def across_envs(group: list[Experiment]) -> Table:
    """Return a row for each label that has finished on all of several envs, or else no table."""
    by_label: dict[str, dict[str, list[float]]] = defaultdict(dict)
    pooled: dict[str, list[float]] = defaultdict(list)
    for each in group:
        pooled[each.env] += _finals(each)
        if each.finished:
            by_label[each.label][each.env] = _finals(each)
    same_scale = all(map(is_suite_task, pooled))
    title = "Return" if same_scale else "Score, from each env's worst run (0) to its best (1)"
    rows = [["Experiment", "Envs", f"{title}: IQM (95% interval)"]]
    for label, tasks in by_label.items():
        if len(tasks) == len(pooled) > 1:
            scaled = [
                own if same_scale else _rescale(own, pooled[env]) for env, own in tasks.items()
            ]
            rows.append([label, str(len(tasks)), str(interquartile_mean(scaled))])
    return rows if len(rows) > 1 else []


def settings(group: list[Experiment]) -> Table:
    """Return a row for each setting in which the experiments differ, or else no table."""
    rows = [[key, *(str(each.settings.get(key, "")) for each in group)] for key in differing(group)]
    return [["Setting", *(f"{each.label} on {each.env}" for each in group)], *rows] if rows else []


def runs(group: list[Experiment]) -> Table:
    """Return a row for each run, with a note on any that does not count in the scores."""
    told = _info_names(group)
    figures = ["Return", "Cost", *map(_info_title, told)]
    rows = [["Run", "Env", "Experiment", "Seed", "Step", *figures, "Note"]]
    for each in group:
        for run in each.runs:
            finals = (run.last(f"eval/{key}") for key in ("return", "cost", *told))
            note = "" if run in each.finished else "no evaluation" if run.finished else "unfinished"
            rows.append([run.name, each.env, each.label, str(run.config["seed"]), f"{run.step:,}"])
            rows[-1] += [*("" if value is None else number(value) for value in finals), note]
    return _without_empty_columns(rows)


def escaped(text: str) -> str:
    """Return `text` on one line, with Markdown's marks escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$!#@])", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    """Return a table in Markdown."""
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])


def _info_names(group: list[Experiment]) -> list[str]:
    names = {name for each in group for run in each.runs for name in run.info_names}
    return sorted(names, key=lambda name: (name != "success", name))


def _info_title(name: str) -> str:
    return "Success" if name == "success" else name.removeprefix("info/")


def _finals(experiment: Experiment, key: str = "eval/return") -> list[float]:
    return [value for run in experiment.finished if (value := run.last(key)) is not None]


def _rescale(values: list[float], everyone: list[float]) -> list[float]:
    low, high = min(everyone), max(everyone)
    return [(value - low) / (high - low) if high > low else 1.0 for value in values]


def _without_empty_columns(rows: Table) -> Table:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]
