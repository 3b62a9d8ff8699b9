"""A paper's tables and figures, from `tdrl report` and `tdrl.Report`."""

import csv
import io
import json
from pathlib import Path

import pytest
from matplotlib.text import Text

from tdrl import Report, TdrlError
from tdrl.cli import main
from tdrl.results.formats import as_csv, as_latex
from tdrl.results.runs import find_runs
from tdrl.results.statistics import Estimate, number
from tests.helpers import fingerprint
from tests.results.test_comparing import edit, method
from tests.results.test_results import fake_run

ODD = r"=a_b $\nothing{ & 5%$"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def variant(folder, score, chosen=(), **settings):
    fake_run(Path("runs", str(folder)), [0, score / 2, score], **settings)
    edit(Path("runs", str(folder)), was_chosen=list(chosen))


def test_runs_are_found_at_any_depth_among_other_files():
    for name in ("a/b/c/d/e/run", "a/b/c/d/e/run/ranks/1", ".trash/run"):
        variant(name, 1)
    Path("runs/a/config.json").write_text('{"model_type": "bert"}')
    Path("runs/a/b/loop").symlink_to(Path("runs").absolute())
    assert [run.name for run in find_runs(["runs"])] == ["a/b/c/d/e/run"]
    Path("runs/a/policy.safetensors").touch()
    with pytest.raises(TdrlError, match="not a tdrl run file"):
        find_runs(["runs"])


@pytest.mark.slow
def test_a_folder_gets_each_table_and_figure_and_keeps_the_users_files(tmp_path, capsys):
    method(tmp_path, "A", ("walker-walk", "cheetah-run"), (900, 100.125))
    method(tmp_path, ODD, ("walker-walk", "cheetah-run"), (895, 50))
    Path("paper").mkdir()
    Path("paper/runs.csv").write_text("Mine")
    before = fingerprint("paper")
    with pytest.raises(SystemExit):
        main(["report", "runs", "-o", "paper"])
    assert "runs.csv is not a tdrl" in capsys.readouterr().err and fingerprint("paper") == before

    Path("paper/runs.csv").unlink()
    report = Report("runs")
    assert report.save("paper") == report.save("paper")
    assert {path.stem for path in Path("paper").glob("*.pdf")} == {
        *("across-envs", "curves-of-return", "performance-profiles", "probability-of-improvement")
    }
    assert b"/Type3" not in Path("paper/curves-of-return.pdf").read_bytes()
    latex = Path("paper/scores-by-env.tex").read_text()
    assert r"walker-walk & 900 (895 to 905) & 905 (900 to 910) \\" in latex
    row = list(csv.DictReader(io.StringIO(Path("paper/scores.csv").read_text())))[1]
    figures = [row[f"Return: IQM{end}"] for end in ("", " low", " high")]
    assert (row["Experiment"], figures) == ("A", ["105.125", "100.125", "110.125"])
    # It wins all 4 pairs on one env, and 3 on the other.
    assert report.tables["Probability of improvement"][1][:3] == ["A", ODD, "2"]
    assert report.tables["Probability of improvement"][1][3].values[0] == 0.875
    for figure in report.figures.values():
        texts = [text for text in figure.findobj(Text) if ODD in text.get_text()]
        assert texts and not any(text.get_parse_math() for text in texts)


def test_single_files_replace_only_their_own_and_refuse_what_they_cannot_show(capsys):
    variant(0, 5)
    for name in ("a.tex", "a.csv", "a.pdf"):
        Path(name).write_text("Mine")
        with pytest.raises(TdrlError, match="left as it is"):
            Report("runs").save(name)
        Path(name).unlink()
        assert Report("runs").save(name) == Report("runs").save(name) == [Path(name)]
    with pytest.raises(SystemExit):
        main(["report", "runs", "-o", "a.tex", "--metrics", "return"])
    assert "no place for --metrics" in capsys.readouterr().err


def test_text_stays_text_in_latex_and_csv():
    table = [["[x]", "Score"], [r"\a_{b}&#%$~^", Estimate(-1.5, -2, 1e-7).cell], ["λ<a--b", ""]]
    assert as_latex(table).splitlines()[1:7] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"{[}x{]} & Score \\",
        r"\midrule",
        r"\textbackslash{}a\_\{b\}\&\#\%\$\textasciitilde{}\textasciicircum{} & "
        r"$-$1.5 ($-$2 to 1e-07) \\",
        r"$\lambda$\textless{}a-{}-b &  \\",
    ]
    cells = ["=1+1", " @sum(a)", "-1+cmd", "+x", "-0.5", 'a,"b"\nc', number(-1234.5)]
    rows = csv.reader(io.StringIO(as_csv([["-a"], *([cell] for cell in cells)])))
    quoted = [f"'{cell}" for cell in ("-a", *cells[:4])]
    assert [cell for (cell,) in rows] == [*quoted, "-0.5", 'a,"b"\nc', "-1234.5"]


def test_a_curve_of_any_metric_has_its_interval_also_from_a_summary():
    for seed, loss in enumerate((1, 3)):
        variant(seed, 5, seed=seed)
        rows = [{"step": step, "time": 1, "train/loss": loss * step} for step in (100, 300)]
        Path(f"runs/{seed}/metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    main(["report", "runs", "-o", "all.jsonl", "--metrics", "loss"])
    for source, metric in (("runs", "train/loss"), ("all.jsonl", "loss")):
        (axes,) = Report(source, metrics=metric).figures[f"Curves of {metric}"].axes
        assert axes.lines[0].get_xydata().tolist() == [[100, 200], [300, 600]]
        assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {100, 300, 900}
    with pytest.raises(TdrlError, match=r"no metric 'train/los'.*train/loss"):
        Report("runs", metrics=["train/los"])


def test_the_score_against_each_swept_setting_leaves_out_what_follows_from_them():
    scores = {(0.1, 1): 10, (0.1, 2): 30, (0.01, 1): 20, (0.01, 2): 15}
    for index, ((lr, repeat), score) in enumerate(scores.items()):
        own = {"lr": lr, "action_repeat": repeat, "discount": 0.99**repeat}
        variant(index, score, ["lr", "action_repeat"], **own)
    report = Report("runs")
    assert [row[2:] for row in report.tables["Swept settings"][1:]] == [
        ["action_repeat", "1", "20", "2", "15"],
        ["action_repeat", "2", "30", "2", "22.5"],
        ["lr", "0.01", "20", "2", "17.5"],
        ["lr", "0.1", "30", "2", "20"],
    ]
    dots, line = report.figures["Score against lr"].axes[0].lines[:2]
    assert len(dots.get_xdata()) == 4 and line.get_xydata().tolist() == [[0.01, 20], [0.1, 30]]


def test_each_argument_of_the_env_has_its_own_line_and_values_may_be_of_any_kind():
    for row, hidden in enumerate([(64, 64), (8,)]):
        for column, mode in enumerate([r"$\x$", None, 2]):
            variant(f"{row}{column}", 10 * row + column, hidden=hidden, env_kwargs={"mode": mode})
    figures = Report("runs").figures
    (axes,) = figures["Score against env.mode"].axes
    assert [text.get_text() for text in axes.get_xticklabels()] == ["None", "2", r"$\x$"]
    axes.figure.savefig(io.BytesIO())
    (axes,) = figures["Score against hidden"].axes
    assert [text.get_text() for text in axes.get_xticklabels()] == ["8", "64,64"]
    assert axes.get_legend().get_texts()[1].get_text() == "sac env.mode=2"


def test_profiles_are_of_the_same_envs_on_one_scale(tmp_path):
    method(tmp_path, "A", ("Ant-v5", "Hopper-v5"), (100, 10))
    method(tmp_path, "B", ("Ant-v5", "Hopper-v5"), (0, 0))
    method(tmp_path, "partial", ("Ant-v5",), (900,))
    assert "Performance profiles" not in Report("runs").figures
    Path("scale.csv").write_text("env,low,high\nAnt-v5,0,200\nHopper-v5,0,10")
    report = Report("runs", normalize="scale.csv", baseline="B")
    first, _ = report.figures["Performance profiles"].axes[0].lines
    thresholds, shares = first.get_data()  # of the scores 0.5, 0.55, 1 and 2
    assert [shares[thresholds > each][0] for each in (0.4, 0.52, 0.9, 1.5)] == [1, 0.75, 0.5, 0.25]
    pairs = [row[:3] for row in report.tables["Probability of improvement"][1:]]
    assert sorted(pairs) == [["A", "B", "2"], ["partial", "B", "1"]]
    with pytest.raises(TdrlError, match="'C' is no label"):
        Report("runs", baseline="C")


def test_of_many_experiments_all_are_listed_and_the_best_are_drawn():
    for index in range(40):
        variant(index, (7 * index) % 40, lr=(index + 1) / 1000)
    report = Report("runs")
    assert [row[4] for row in report.tables["Scores"][1:]] == [str(n) for n in range(39, -1, -1)]
    (axes,) = report.figures["Curves of return"].axes
    assert [line.get_ydata()[-1] for line in axes.lines] == list(range(39, 29, -1))
    assert len(report.figures["Score against lr"].axes[0].lines[0].get_xdata()) == 40
    assert "the best 10 are drawn" in report._repr_html_()
