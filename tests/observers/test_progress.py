"""The speed that a run shows, and the size of its buffer."""

import re
import sys
from types import SimpleNamespace

import pytest

import tdrl
from tdrl.observers import progress
from tests.helpers import metrics, small_run


@pytest.mark.parametrize("terminal", [True, False])
def test_the_speed_forgets_a_quick_warm_up(monkeypatch, capsys, terminal):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "120")
    shown, step = progress.Progress(0, 32_000), 0
    for speed in [10_000] * 8 + [100] * 56:
        clock.now, step = clock.now + 0.25, step + speed // 4
        shown.show(step, {}, important=clock.now == 16)
    shown.close()
    last = re.findall(r"([\d,]+) steps/s, (\S+) left", capsys.readouterr().out)[-1]
    assert last == ("100", "01:46")


def test_rows_have_the_buffers_steps_and_episodes(tmp_path):
    settings = {"steps": 400, "log_every": 80, "capacity": 200, "warmup": 999}
    rows = metrics(small_run("sac", tmp_path, env="tests.toys:Reach", **settings))
    assert (rows[0]["buffer/steps"], rows[0]["buffer/episodes"]) == (80, 12)
    buffer = tdrl.EpisodicBuffer.open(tmp_path)
    assert rows[-1]["buffer/steps"] == len(buffer) <= 200
    assert rows[-1]["buffer/episodes"] == len(buffer.episodes())


def test_progress_and_rows_tell_how_episodes_end(tmp_path, capsys):
    rows = metrics(small_run("sac", tmp_path, env="tests.toys:counter7", steps=40, warmup=99))
    assert "train return 28.0, length 7," in capsys.readouterr().out
    assert (rows[0]["train/terminated"], rows[0]["train/last_reward"]) == (0, 7)
