"""docs/performance.md against its data."""

import shutil

import pytest

from tdrl.cli import main
from tests.helpers import ROOT
from tests.test_docs import blocks, commands


@pytest.mark.parametrize("name", ["performance.md", "long-runs.md", "baselines.md"])
def test_a_page_of_results_is_what_its_data_gives(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    page = tmp_path / "docs" / name
    page.write_text("<!-- made by tdrl report --><!-- end of tdrl report -->")
    _, block = blocks(f"docs/{name}")[-1]
    main(commands(block)[-1][1:])
    assert page.read_text().count("\n|") > 12
    assert page.read_text() in (ROOT / "docs" / name).read_text()
