import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_runs(monkeypatch):
    """A group is planned and stored, and none of its runs starts."""
    monkeypatch.setattr("tdrl.groups.supervisor._show_progress", lambda *_: None)
