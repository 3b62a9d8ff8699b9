"""Config classes and scripts of the user's, with many kinds of fields and defaults."""

import json
import sys
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum

import pytest

import tdrl
from tdrl.algorithms import SACConfig
from tdrl.algorithms.registry import config_class
from tdrl.cli import launch
from tdrl.cli.settings import read_settings
from tdrl.groups.group import as_stored
from tdrl.training import Run
from tests.helpers import ROOT

Mode, Level = Enum("Mode", "A B"), IntEnum("Level", "LOW HIGH")
Way = StrEnum("Way", {"UP": "u", "DOWN": "d"})
BRIEF = {"env": "Pendulum-v1", "steps": 20, "eval_episodes": 0, "video": False, "learner": "eager"}
GIVEN = {"level": Level.HIGH, "way": Way.DOWN, "modes": (Mode.B,), "pairs": ((3, 4),)}
GIVEN |= {"levels": (Level.HIGH, Level.LOW)}


@dataclass(frozen=True, kw_only=True, slots=True)
class Varied(SACConfig):
    level: Level = Level.LOW
    way: Way | None = None
    modes: tuple[Mode, ...] = ()
    levels: tuple[Level, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()


def test_a_resumed_run_has_the_values_that_it_was_given(tmp_path):
    resumed = Varied.from_run(tdrl.train(Varied(**GIVEN, **BRIEF, run_dir=tmp_path)))
    assert repr({name: getattr(resumed, name) for name in GIVEN}) == repr(GIVEN)


def test_init_takes_the_shape_of_an_algorithms_own_critics(tmp_path):
    kind = config_class(f"{ROOT}/recipes/custom_algorithm.py:CrossQConfig")
    source = tdrl.train(kind, critic_hidden=(8, 8), **BRIEF, run_dir=tmp_path)
    spaces = source.policy().spaces
    assert kind(init=source).resolved(spaces).critic_hidden == (8, 8)
    assert kind(init=source, critic_hidden=(4,)).resolved(spaces).critic_hidden == (4,)


def test_a_group_hands_its_runs_the_values_that_it_was_given(tmp_path):
    (file := tmp_path / "member.json").write_text(json.dumps(as_stored(GIVEN)))
    assert repr(read_settings(Varied, [f"--config={file}"])) == repr(GIVEN)


@pytest.mark.parametrize("use", ["steps * 2", "steps > 5", "1 - steps", "steps % 2", "int(steps)"])
def test_computing_with_an_undecided_setting_names_the_cause(use):
    with pytest.raises(TypeError, match="still AUTO"):
        eval(use, {"steps": SACConfig().steps})


def test_a_scripts_default_may_be_idle_and_a_flag_may_not(tmp_path, monkeypatch, capsys):
    def start(*flags):
        def main(config):
            with Run(config) as run:
                periods.append(run.config.video_every)

        monkeypatch.setattr(sys, "argv", ["script.py", "--no-video", *flags])
        launch(SACConfig, main, env="Pendulum-v1", video_every=500, run_dir=tmp_path)

    periods = []
    start()
    with pytest.raises(SystemExit):
        start("--video-every", "100")
    assert periods == [500] and "no effect without --video" in capsys.readouterr().err
