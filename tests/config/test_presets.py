"""A config has its preset's values, however it came by the preset."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdrl
from tdrl import TdrlError
from tdrl.algorithms import ALGORITHMS, SACConfig, SACLagConfig
from tdrl.cli import main
from tdrl.config.presets import presets_of
from tdrl.config.settings import AUTO, settings_of
from tests.helpers import SMALL


@dataclass(frozen=True, kw_only=True)
class Hasty(SACConfig):
    hasty: ClassVar[dict[str, Any]] = {"lr": 0.5, "batch_size": 4}
    colours: ClassVar[dict[str, int]] = {"red": 1}


@dataclass(frozen=True, kw_only=True)
class Hastier(Hasty):
    preset: str = "hasty"


def test_a_class_declares_presets_and_its_subclasses_inherit_them():
    assert presets_of(Hastier).keys() == {*presets_of(SACConfig), "hasty"}
    assert (Hasty().lr, Hasty(preset="hasty").lr, Hastier().lr) == (AUTO, 0.5, 0.5)
    assert (Hastier(preset="paper").lr, Hastier(lr=0.25).lr) == (3e-4, 0.25)
    with pytest.raises(TdrlError, match="must be one of fast, paper"):
        SACConfig(preset="hasty")


def test_a_preset_of_ones_own_works_under_a_cost_limit():
    @dataclass(frozen=True, kw_only=True)
    class Careful(SACLagConfig):
        hasty: ClassVar[dict[str, Any]] = {"lr": 0.5}

    assert Careful(preset="hasty").multiplier_scale() is not None
    config = Careful(preset="hasty", env="tests.toys:Spend")
    assert config.resolved(tdrl.make_env(config.env).spaces).constraint().limits == (25.0,)


def test_a_misspelt_setting_in_a_preset_is_named():
    class Misspelt(SACConfig):
        hasty: ClassVar[dict[str, Any]] = {"lr": 0.5, "batchsize": 4}

    with pytest.raises(TdrlError, match="Did you mean batch_size"):
        Misspelt(preset="hasty")


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_replace_changes_the_preset_both_ways(kind):
    for preset in presets_of(kind):
        assert replace(kind(), preset=preset) == kind(preset=preset)
        assert replace(kind(preset=preset), preset="fast") == kind()


def test_replace_changes_the_preset_of_a_mixins_settings():
    @dataclass(frozen=True, kw_only=True)
    class Effort:
        effort: float = 1.0

    @dataclass(frozen=True, kw_only=True)
    class Mixed(SACConfig, Effort):
        gentle: ClassVar[dict[str, Any]] = {"effort": 2.0}

    assert replace(Mixed(), preset="gentle").effort == 2
    assert replace(Mixed(), preset="gentle", effort=1.0).effort == 1


def test_replace_changes_the_preset_of_a_resolved_config():
    spaces, given = tdrl.make_env("Pendulum-v1").spaces, {"env": "Pendulum-v1", "n_step": 2}
    fast = SACConfig(**given).resolved(spaces)
    paper = replace(replace(fast, recency=fast.recency), preset="paper").resolved(spaces)
    assert paper == SACConfig(**given, recency=1.0, preset="paper").resolved(spaces)
    assert replace(fast, seed=1).hidden == fast.hidden != paper.hidden


# Each setting at the value of either preset, where giving it is easiest to overlook.
VALUES = {"batch_size": (128, 256), "lr": (1e-3, 3e-4), "num_envs": (4, 1), "seed": (0, 1)}
CHOICES = {name: st.sampled_from(values) for name, values in VALUES.items()}
CHANGES = st.fixed_dictionaries(
    {}, optional=CHOICES | {"preset": st.sampled_from(["fast", "paper"])}
)


@given(st.lists(CHANGES, min_size=2, max_size=4))
def test_any_series_of_replacements_equals_giving_all_at_once(series):
    config, everything = SACConfig(**series[0]), dict(series[0])
    for changes in series[1:]:
        config = replace(copy.deepcopy(config), **changes)
        everything |= changes
    assert config == SACConfig(**everything)


def test_train_takes_the_preset_and_a_resumed_run_keeps_what_was_given(tmp_path, capsys):
    settings = SMALL | {"env": "Pendulum-v1", "steps": 10, "batch_size": 128, "learner": "eager"}
    run = tdrl.train(SACConfig(**settings), preset="paper", n_step=1, run_dir=tmp_path)
    for _ in range(2):
        values = [run.config[name] for name in ("preset", "lr", "polyak", "batch_size", "hidden")]
        assert values == ["paper", 3e-4, 0.005, 128, [32, 32]]
        run = tdrl.train("sac", resume=run, steps=20)
    assert run.config.keys() >= settings_of(SACConfig).keys() and "_unset" not in run.config
    with pytest.raises(TdrlError, match="--preset paper"):
        tdrl.train(SACConfig.from_run(run), preset="fast")
    with pytest.raises(SystemExit):
        main(["train", "--config", str(tmp_path / "config.json"), "--preset", "fast"])
    assert "would change none" in capsys.readouterr().err
