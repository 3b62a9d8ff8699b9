"""Fill the tables of docs/performance.md from docs/data, with `tdrl report`.

    uv run python -m tests.benchmarks.page

The page marks a table's place with `<!-- REPORT: TITLE -->` and `<!-- end -->`. REPORT is a key of
`REPORTS`, and TITLE is the heading that `tdrl report` gives the table. The one table of success
rates is `successes: Meta-World`.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path
from statistics import mean

from tdrl.cli import main as tdrl
from tdrl.results.references import read_references
from tdrl.results.summaries import read_runs

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "performance.md"
REPORTS = {
    "sac": "returns/fast.jsonl --beside references.csv"
    " --table time_to_900.csv --table steps_per_second.csv --table stock_losses.csv",
    "efficient": "returns/efficient.jsonl --beside references.csv",
    "others": "returns/others.jsonl returns/efficient-others.jsonl",
    "long": "returns/long.jsonl --beside references_long.csv",
    "precision": "returns/precision.jsonl --beside envs_precision.csv",
    "baselines": "returns/baselines.jsonl --beside envs_baselines.csv",
    "family": "returns/family.jsonl --beside envs_family.csv --table on_policy.csv"
    " --table features.csv",
    "gymnasium": "returns/gymnasium.jsonl --beside references_gymnasium.csv",
    "efficient_gymnasium": "returns/efficient-gymnasium.jsonl --beside references_gymnasium.csv",
    "discrete": "returns/discrete.jsonl returns/minatar.jsonl",
    "safety": "returns/safety.jsonl",
}
META_WORLD = {"fast": "meta-world.jsonl", "efficient": "efficient-meta-world.jsonl"}
PLACE = re.compile(r"(<!-- (\w+): (.+?) -->).*?(<!-- end -->)", re.DOTALL)


def report(arguments):
    """Return the tables of one `tdrl report`, by their titles."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(DOCS / "data"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        tdrl(["report", *arguments.split(), "-o", f"{folder}/tables.md"])
        text = Path(folder, "tables.md").read_text()
    sections = re.findall(r"^## (.+)\n\n((?:\|.*\n)+)", text, re.MULTILINE)
    return {title.replace("\\", ""): table for title, table in sections}


def seeds_by_task(summary):
    """Return the success rate of each seed of each task."""
    rates = {}
    for run in sorted(read_runs([DOCS / "data" / "returns" / summary]), key=lambda run: run.name):
        rates.setdefault(run.name.rpartition("_")[0], []).append(run.final("eval/success"))
    return rates


def successes():
    """Return a table of Meta-World's success rates, where `tdrl report` would compare returns."""
    presets = {preset: seeds_by_task(summary) for preset, summary in META_WORLD.items()}
    references = read_references(DOCS / "data" / "references_meta_world.csv")
    rows, groups = [], {}
    for task in references:
        seeds = [tasks[task.env] for tasks in presets.values()]
        rates = [*map(mean, seeds), *task.scores.values()]
        rows.append((task.env, rates, seeds))
        for group in task.groups:
            groups.setdefault(group, []).append(rates)
    means = {group: [mean(x) for x in zip(*rates, strict=True)] for group, rates in groups.items()}
    rows += [(group, means[group], [[]] * len(presets)) for group in sorted(means, reverse=True)]
    lines = [["Task", *presets, *references[0].scores, *(f"Each seed of {p}" for p in presets)], []]
    for name, rates, seeds in rows:
        lists = ("; ".join(map("{:.2f}".format, each)) for each in seeds)
        lines.append([name, *map("{:.2f}".format, rates), *lists])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def narrowed(table):
    """Leave out what is empty, and the lists of seeds that have only one."""
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    rows = [row for row in rows if any(row[1:])]
    columns = [
        (title, *cells)
        for title, *cells in zip(header, *rows, strict=True)
        if any(";" in cell if title.startswith("Each seed") else cell for cell in cells)
    ]
    first, *others = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([first, "|---" * len(columns) + "|", *others])


def filled(text):
    """Return the text of a page with every marked table made anew."""
    tables = {name: report(arguments) for name, arguments in REPORTS.items()}
    tables["successes"] = {"Meta-World": successes()}

    def table(place):
        start, name, title, end = place.groups()
        return f"{start}\n\n{narrowed(tables[name][title])}\n\n{end}"

    return PLACE.sub(table, text)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
