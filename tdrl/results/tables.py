"""The tables of a report, as rows of plain text."""

import re
import statistics
from collections import defaultdict

from tdrl.envs.building.registry import is_suite_task
from tdrl.results.experiments import Experiment, differing
from tdrl.results.statistics import interquartile_mean, number

Table = list[list[str]]
"""Its first row is the header."""
Scales = dict[str, tuple[float, float]]
"""For each env, the returns that count as 0 and as 1."""
_IQM = "IQM (95% interval)"


def scores(group: list[Experiment], scales: Scales | None = None) -> Table:
    """Return a row for each experiment, with the final return and cost of its scored runs."""
    infos = _info_names(group)
    titles = [f"Return: {_IQM}", "Mean", f"Normalized: {_IQM}", "Cost", *map(_info_title, infos)]
    rows = [["Env", "Experiment", "Seeds", "Steps", *titles, "Minutes"]]
    for each in group:
        runs, figures = each.scored, [""] * (len(titles) + 1)
        if runs:
            returns = each.finals()
            minutes = statistics.median(run.outline.seconds for run in runs) / 60
            figures = [str(interquartile_mean([returns])), number(statistics.mean(returns))]
            figures.append(str(interquartile_mean([_normalized(each, scales)])) if scales else "")
            others = (each.finals(f"eval/{name}") for name in ("cost", *infos))
            figures += [_mean(values, len(runs)) for values in others]
            figures.append(f"{minutes:.1f}")
        left_out = len(each.runs) - len(runs)
        seeds = f"{len(runs)}, and {left_out} left out" if left_out else str(len(runs))
        rows.append([each.env, each.label, seeds, _steps(each), *figures])
    return _without_empty_columns(rows)


def across_envs(group: list[Experiment], scales: Scales | None = None) -> Table:
    """Return a row for each label that has scores on several envs, or else no table.

    Without `scales` only dm_control's tasks count, whose returns all go from 0 to 1,000.
    """
    group = [each for each in group if each.scored and (scales or is_suite_task(each.env))]
    by_label: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for each in group:
        by_label[each.label][each.env] = _normalized(each, scales) if scales else each.finals()
    envs = dict.fromkeys(each.env for each in group)
    title = "Normalized" if scales else "Return on dm_control"
    rows = [["Experiment", "Envs", f"{title}: {_IQM}", "Has no score on"]]
    for label, tasks in by_label.items():
        if len(tasks) > 1:
            score = interquartile_mean(list(tasks.values()))
            lacking = ", ".join(env for env in envs if env not in tasks)
            rows.append([label, str(len(tasks)), str(score), lacking])
    return _without_empty_columns(rows)


def normalization(scales: Scales | None) -> Table:
    """Return a row for each env with the returns that count as 0 and as 1, or else no table."""
    rows = [[env, f"{low:g}", f"{high:g}"] for env, (low, high) in (scales or {}).items()]
    return [["Env", "Return for 0", "Return for 1"], *rows] if rows else []


def settings(group: list[Experiment]) -> Table:
    """Return a row for each setting in which the experiments differ, or else no table."""
    rows = [[key, *(str(each.settings.get(key, "")) for each in group)] for key in differing(group)]
    return [["Setting", *(f"{each.label} on {each.env}" for each in group)], *rows] if rows else []


def runs(group: list[Experiment]) -> Table:
    """Return a row for each run, with a note on any that was stopped or does not count."""
    infos = _info_names(group)
    figures = ["Return", "Cost", *map(_info_title, infos)]
    rows = [["Run", "Env", "Experiment", "Seed", "Step", *figures, "Note"]]
    for each in group:
        for run in each.runs:
            finals = (run.last(f"eval/{key}") for key in ("return", "cost", *infos))
            note = each.why_left_out(run) or ("stopped early" if run.stopped else "")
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


def _steps(experiment: Experiment) -> str:
    planned = experiment.settings["steps"]
    steps = sorted({min(run.step, planned) for run in experiment.scored} or {planned})
    span = f"{steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"{steps[0]:,}"
    return span if steps == [planned] else f"{span} of {planned:,}"


def _mean(values: list[float], seeds: int) -> str:
    if not values:
        return ""
    mean = number(statistics.mean(values))
    return mean if len(values) == seeds else f"{mean} ({len(values)} of {seeds} seeds)"


def _normalized(experiment: Experiment, scales: Scales) -> list[float]:
    low, high = scales[experiment.env]
    return [(value - low) / (high - low) for value in experiment.finals()]


def _without_empty_columns(rows: Table) -> Table:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]
