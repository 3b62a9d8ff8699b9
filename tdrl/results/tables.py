"""The tables of a report, as rows of plain text."""

import statistics
from collections.abc import Sequence

from tdrl.results.comparisons import Improvement, Scales, normalized, on_one_scale, scores_by_label
from tdrl.results.experiments import Experiment, differing
from tdrl.results.formats import INTERVAL, Table
from tdrl.results.labels import flat, spelled
from tdrl.results.statistics import Estimate, Number, interquartile_mean, number
from tdrl.results.sweeps import MAX_VALUES, Sweep

_IQM = f"IQM{INTERVAL}"
_MAX_COLUMNS = 6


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
            figures = [each.score.cell, number(statistics.mean(returns))]
            figures.append(interquartile_mean([normalized(each, scales)]).cell if scales else "")
            others = (each.finals(f"eval/{name}") for name in ("cost", *infos))
            figures += [_mean(values, len(runs)) for values in others]
            figures.append(Number(f"{minutes:.1f}", minutes))
        left_out = len(each.runs) - len(runs)
        seeds = f"{len(runs)}, and {left_out} left out" if left_out else str(len(runs))
        rows.append([each.env, each.label, Number(seeds, len(runs)), _steps(each), *figures])
    return _without_empty_columns(rows)


def side_by_side(group: list[Experiment]) -> Table:
    """Return the scores with a row for each env and a column for each of a few labels, or none."""
    cells = {(each.env, each.label): each.score.cell for each in group if each.scored}
    envs, labels = (dict.fromkeys(key[part] for key in cells) for part in range(2))
    if len(envs) < 2 or not 2 <= len(labels) <= _MAX_COLUMNS:
        return []
    return [["Env", *labels], *([env, *(cells.get((env, n), "") for n in labels)] for env in envs)]


def aggregates(group: list[Experiment], scales: Scales | None) -> dict[str, Estimate]:
    """Return the score of each label that has scores on several envs of one scale."""
    found = scores_by_label(on_one_scale(group, scales), scales).items()
    return {label: interquartile_mean(list(own.values())) for label, own in found if len(own) > 1}


def across_envs(group: list[Experiment], scales: Scales | None = None) -> Table:
    """Return a row for each of the `aggregates`, or else no table."""
    group = on_one_scale(group, scales)
    envs, by_label = dict.fromkeys(each.env for each in group), scores_by_label(group)
    title = "Normalized" if scales else "Return on dm_control"
    rows = [["Experiment", "Envs", f"{title}: {_IQM}", "Has no score on"]]
    for label, score in aggregates(group, scales).items():
        lacking = ", ".join(env for env in envs if env not in by_label[label])
        rows.append([label, number(len(by_label[label])), score.cell, lacking])
    return _without_empty_columns(rows)


def improvements(pairs: Sequence[Improvement]) -> Table:
    """Return a row for each pair of labels, or else no table."""
    rows = [[each.label, each.other, number(each.envs), each.probability.cell] for each in pairs]
    return _without_empty_columns(
        [["Experiment", "Beats", "Envs", f"Probability{INTERVAL}"], *rows]
    )


def sweeps(found: Sequence[Sweep]) -> Table:
    """Return a row for each value of each swept setting, or else no table.

    Where other settings differ too, it has the best experiment at that value, and their median.
    """
    titles = [f"Return: {_IQM}", "Best of", "Their median"]
    rows = [["Env", "Method", "Setting", "Value", *titles]]
    for sweep in (each for each in found if len(each.values) <= MAX_VALUES):
        for value, same in zip(sweep.values, sweep.experiments, strict=True):
            median = statistics.median(each.score.value for each in same)
            rows.append(
                [sweep.env, sweep.method, sweep.setting, spelled(value), same[0].score.cell]
            )
            rows[-1] += [number(len(same)), number(median)] if len(same) > 1 else ["", ""]
    return _without_empty_columns(rows)


def normalization(scales: Scales | None) -> Table:
    """Return a row for each env with the returns that count as 0 and as 1, or else no table."""
    rows = [[env, *(Number(f"{v:g}", v) for v in ends)] for env, ends in (scales or {}).items()]
    return [["Env", "Return for 0", "Return for 1"], *rows] if rows else []


def settings(group: list[Experiment]) -> Table:
    """Return the settings in which the experiments differ, or else no table.

    A few experiments have a column each, and more have a row each.
    """
    if not (keys := differing(group)):
        return []
    own = [flat(each.settings) for each in group]
    values = [[str(table.get(key, "")) for key in keys] for table in own]
    if len(group) > _MAX_COLUMNS:
        rows = [[each.env, each.label, *row] for each, row in zip(group, values, strict=True)]
        return [["Env", "Experiment", *keys], *rows]
    titles = ["Setting", *(f"{each.label} on {each.env}" for each in group)]
    return [titles, *map(list, zip(keys, *values, strict=True))]


def runs(group: list[Experiment]) -> Table:
    """Return a row for each run, with a note on any that was stopped or does not count."""
    infos = _info_names(group)
    figures = ["Return", "Cost", *map(_info_title, infos)]
    rows = [["Run", "Env", "Experiment", "Seed", "Step", *figures, "Note"]]
    for each in group:
        for run in each.runs:
            finals = (run.last(f"eval/{key}") for key in ("return", "cost", *infos))
            seed = run.config["seed"]
            note = each.why_left_out(run) or ("stopped early" if run.stopped else "")
            rows.append([run.name, each.env, each.label, Number(str(seed), seed), number(run.step)])
            rows[-1] += [*("" if value is None else number(value) for value in finals), note]
    return _without_empty_columns(rows)


def _info_names(group: list[Experiment]) -> list[str]:
    names = {name for each in group for run in each.runs for name in run.info_names}
    return sorted(names, key=lambda name: (name != "success", name))


def _info_title(name: str) -> str:
    return "Success" if name == "success" else name.removeprefix("info/")


def _steps(experiment: Experiment) -> str:
    planned = experiment.settings["steps"]
    steps = sorted({min(run.step, planned) for run in experiment.scored} or {planned})
    span = f"{steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"{steps[0]:,}"
    return number(planned) if steps == [planned] else f"{span} of {planned:,}"


def _mean(values: list[float], seeds: int) -> str:
    if not values:
        return ""
    mean = number(statistics.mean(values))
    return mean if len(values) == seeds else f"{mean} ({len(values)} of {seeds} seeds)"


def _without_empty_columns(rows: Table) -> Table:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]
