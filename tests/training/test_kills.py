"""A few of the kills of tests/benchmarks/kills.py: one in each phase of a run."""

import random

import pytest

import tdrl
from tdrl.observers.video import Recorder
from tests.helpers import small_run
from tests.killing import PHASES, TINY, Trial


@pytest.mark.slow
def test_a_run_killed_in_any_phase_resumes_exactly_and_leaves_no_process(tmp_path):
    flags = f"sac --warmup 40 --capacity 100 --subprocess-envs --learner eager {TINY}"
    trial, chance = Trial(tmp_path, flags), random.Random(0)
    hits = {trial.kill_and_resume(phase, chance) for phase in PHASES}
    assert set(PHASES) <= set(trial.spans) and len(hits - {None}) >= 3


def test_a_video_that_a_kill_cut_short_is_made_on_resume(tmp_path, monkeypatch):
    def dying(*_):
        raise KeyboardInterrupt

    def filming(self, path, *_):
        path.parent.mkdir(exist_ok=True)
        path.touch(exist_ok=False)
        return True

    settings = {"env": "tests.toys:Reach", "steps": 60, "video": True, "video_every": 20}
    monkeypatch.setattr(Recorder, "prepare", lambda _: None)
    monkeypatch.setattr(Recorder, "record", dying)
    with pytest.raises(KeyboardInterrupt):
        small_run("sac", tmp_path, **settings)
    monkeypatch.setattr(Recorder, "record", filming)
    tdrl.train("sac", resume=tmp_path)
    assert {video.stem for video in tmp_path.glob("videos/*")} == {"step_20", "step_40", "final"}
