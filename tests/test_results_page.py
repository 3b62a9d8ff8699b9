"""docs/performance.md against its data, and the README against that page."""

import re
import statistics

from tests.benchmarks import returns
from tests.benchmarks.page import DOCS, PAGE, PLACE, filled
from tests.helpers import ROOT


def test_the_tables_are_what_the_data_gives():
    page = PAGE.read_text()
    empty, places = PLACE.subn(r"\1\4", page)
    assert places > 10 and empty.count("\n|") < page.count("\n|") - 100
    assert filled(empty) == page


def test_the_data_holds_only_runs_of_the_benchmark():
    cases = {case.name for case in returns.all_cases()}
    summaries = returns.DATA.glob("*.jsonl")
    runs = {f"{path.stem}/{run.name}" for path in summaries for run in returns.summarized(path)}
    assert runs and runs <= cases


def test_the_readme_repeats_figures_of_the_page():
    readme, page = (ROOT / "README.md").read_text(), PAGE.read_text()
    means = re.search(r"\| dm._control \| 15 \| (.+) \|\n", page)[1].split(" | ")
    fast, sac, _, tdmpc, bro = means
    assert f"| {fast} | published: SAC {sac}, TD-MPC2 {tdmpc}, BRO {bro} |" in readme
    race = (DOCS / "data" / "time_to_900.csv").read_text()
    seconds = map(int, re.findall(r"^tdrl,\d,(\d+)", race, re.MULTILINE))
    assert f"| {statistics.median(seconds)} | SBX" in readme
