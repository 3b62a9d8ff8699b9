"""Fill the tables of docs/performance.md from docs/data, with `tdrl report`.

    uv run python -m tests.benchmarks.page

The page marks a table's place with `<!-- REPORT: TITLE -->` and `<!-- end -->`. REPORT is a key of
`REPORTS`, and TITLE is the heading that `tdrl report` gives the table.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path

from tdrl.cli import main as tdrl

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "performance.md"
REPORTS = {
    "sac": "returns/fast.jsonl --beside references.csv"
    " --table time_to_900.csv --table steps_per_second.csv --table stock_losses.csv",
    "efficient": "returns/efficient.jsonl --beside references.csv",
    "long": "returns/long.jsonl --beside references_long.csv",
    "precision": "returns/precision.jsonl --beside envs_precision.csv",
    "baselines": "returns/baselines.jsonl --beside envs_baselines.csv",
    "family": "returns/family.jsonl --beside envs_family.csv --table on_policy.csv"
    " --table features.csv",
    "discrete": "returns/discrete.jsonl",
    "safety": "returns/safety.jsonl",
}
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


def narrowed(table):
    """Leave out the columns that are empty, and the lists of seeds that have only one."""
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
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

    def table(place):
        start, name, title, end = place.groups()
        return f"{start}\n\n{narrowed(tables[name][title])}\n\n{end}"

    return PLACE.sub(table, text)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
