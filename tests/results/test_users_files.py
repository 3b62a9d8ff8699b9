"""Reports beside a user's own files, and tables as spreadsheets save them."""

from unittest import mock

import pytest

from tdrl import TdrlError
from tdrl.cli import main
from tdrl.results.references import read_references
from tests.helpers import ROOT
from tests.results.test_results import fake_run


@pytest.fixture(autouse=True)
def a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_run(tmp_path / "run", [1, 2, 3])


def test_a_report_overwrites_only_reports(tmp_path, capsys, caplog):
    page, markdown = tmp_path / "results.html", tmp_path / "results.md"
    for _ in range(2):
        main(["report", "run", "-o", "results.html"])
        assert "and results.md" in capsys.readouterr().out
    markdown.write_text(notes := markdown.read_text() + "My notes\n")
    main(["report", "run", "-o", "results.html"])
    assert markdown.read_text() == notes and "results.md is not a tdrl report" in caplog.text
    assert "results.md" not in capsys.readouterr().out
    page.write_text("<html>Mine</html>")
    with pytest.raises(SystemExit):
        main(["report", "run", "-o", "results.html"])
    assert page.read_text() == "<html>Mine</html>"


@pytest.mark.parametrize(
    "command",
    [
        "plot run -o mine.png",
        "plot run -o mine.svg",
        "plot run -o mine.pdf",
        "buffer plot trained -o mine.png",
        "report run -o mine.jsonl",
        "export trained -o mine.pt2",
        "export trained -o mine.onnx",
        "export trained -o mine.c",
    ],
)
def test_a_command_replaces_its_own_file_and_no_other(tmp_path, capsys, monkeypatch, command):
    (tmp_path / "trained").symlink_to(ROOT / "tests" / "stored" / "v1" / "trained" / "sac")
    (out := tmp_path / command.split()[-1]).write_text("Mine")
    with pytest.raises(SystemExit):
        main(command.split())
    assert "is left as it is" in capsys.readouterr().err and out.read_text() == "Mine"
    out.unlink()
    main(command.split())
    # The second time stops where the slow work would begin.
    for name in ("curves.plot_experiments", "exporting.PurePolicy", "summaries.write_atomically"):
        monkeypatch.setattr(f"tdrl.results.{name}", mock.Mock(side_effect=InterruptedError))
    monkeypatch.setattr(
        "tdrl.buffers.overview._sample_columns", mock.Mock(side_effect=InterruptedError)
    )
    with pytest.raises(InterruptedError):
        main(command.split())


def test_a_csv_export_leaves_a_users_file_beside_it_alone(tmp_path):
    (beside := tmp_path / "steps.csv.origin.json").write_text("Mine")
    with pytest.raises(SystemExit):
        main(["buffer", "export", str(ROOT / "tests/stored/v1/trained/sac"), "steps.csv"])
    assert beside.read_text() == "Mine" and not (tmp_path / "steps.csv").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_filling_a_page_changes_no_byte_outside_its_marks(tmp_path, encoding):
    before, after = (
        "é\xa0a\r\n<!-- made by tdrl report -->",
        "<!-- end of tdrl report -->\r\n\xa0\r",
    )
    (tmp_path / "real.md").write_bytes(f"{before}old{after}".encode(encoding))
    (tmp_path / "page.md").symlink_to("real.md")
    (tmp_path / "real.md").chmod(0o600)
    main(["report", "run", "-o", "page.md"])
    assert (tmp_path / "real.md").stat().st_mode & 0o777 == 0o600
    text = (tmp_path / "real.md").read_bytes().decode(encoding)
    assert text.startswith(f"{before}\r\n\r\n## Scores\r\n") and text.endswith(after)


@pytest.mark.parametrize(
    "content",
    [
        "env,A,B\nx,1.5,\ny,-20.25,3",
        "env,A,B\nx,1.5,n/a\ny,-20.25,3\nTotal,-18.75,3",
        "env;A;B\nx;1,5;-\ny;-20,25;3,0\n;-18,75;3",
        "sep=;\r\nenv;A;B\r\nx;1,5;#N/A\r\ny;\N{MINUS SIGN}20,25;3",
        'Scores of 2026,,\n\nenv,A,B\nx,"1,5",NA\ny,-20.25,3',
        "```csv\nenv,A,B\nx,1.5,\ny,-20.25,3\n```",
        "Scores, by task\nenv\tA\tB\nx\t1.5\t\ny\t-20.25\t3",
    ],
)
def test_a_table_from_a_spreadsheet_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    scores = {each.env: each.scores for each in read_references(tmp_path / "a.csv")}
    assert scores == {"x": {"A": 1.5, "B": None}, "y": {"A": -20.25, "B": 3}}


def test_a_comma_that_could_mean_two_things_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("env;A\nx;1,024")
    with pytest.raises(TdrlError, match=r"A on x is '1,024'.*thousands or decimals"):
        read_references(tmp_path / "a.csv")


def test_a_name_with_a_hidden_character_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("env,A\nwalker-walk\N{ZERO WIDTH SPACE},1")
    with pytest.raises(TdrlError, match=r"walk.u200b.* cannot be printed"):
        read_references(tmp_path / "a.csv")
