"""Resolving is a pure function of a config's fields and its task."""

import copy
import json
import pickle
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import tdrl
from tdrl import TdrlError
from tdrl.algorithms import ALGORITHMS, PPOConfig, SACConfig
from tdrl.config.presets import presets_of
from tdrl.config.resolving import resolve
from tdrl.config.rules import Rules, Task
from tdrl.config.settings import AUTO, settings_of
from tdrl.training import Run

ENVS = ["cheetah-run", "humanoid-walk", "Hopper-v5", "Ant-v5", "CartPole-v1"]
# Each at the default, at a rule's value, and at neither.
VALUES = {
    "updates_per_step": (1.0, 2.0, 4.0),
    "hidden": ((128, 128), (256, 256), (8,)),
    "combine": ("mean", "min"),
    "critics": (1, 2, 5),
    "discount": (0.99, 0.98, 0.5),
    "tune_temperature": (True, False),
    "temperature": (0.05, 0.1, 0.3),
    "target_entropy": (-1.5, 0.2),
    "final_entropy": (None, 0.1),
    "lr_schedule": ("constant", "linear"),
    "scale_rewards": (True, False),
    "priority_alpha": (0.0, 0.6),
    "num_envs": (4, 256),
    "batch_size": (128, 8192),
    "steps": (100_000, 77),
    "action_repeat": (1, 2),
    "recurrent": (None, "gru"),
    "multiplier": ("pid", "ascent"),
    "distribution": ("categorical", "quantile"),
}


@cache
def task_of(env):
    return Task(tdrl.make_env(env).spaces)


def resolved(config):
    return resolve(config, task_of(config.env))


@st.composite
def configs(draw):
    kind = draw(st.sampled_from([SACConfig, SACConfig, SACConfig, *ALGORITHMS.values()]))
    values = {k: st.sampled_from(v) for k, v in VALUES.items() if k in settings_of(kind)}
    chosen = draw(st.lists(st.sampled_from(sorted(values)), max_size=4, unique=True))
    preset = draw(st.sampled_from(["fast", *presets_of(kind)]))
    env = draw(st.sampled_from(ENVS))
    return kind(env=env, preset=preset, **{name: draw(values[name]) for name in chosen})


@settings(max_examples=200)
@given(configs())
def test_a_config_is_its_fields_and_resolving_twice_changes_nothing(config):
    kind, result = type(config), resolved(config)
    fields = {name: getattr(config, name) for name in settings_of(kind)}
    copies = [kind(**fields), kind(**asdict(config)), replace(config), copy.deepcopy(config)]
    for other in [*copies, pickle.loads(pickle.dumps(config))]:
        assert other == config and resolved(other) == result
    assert all(getattr(result, name) is not AUTO for name in fields)
    assert resolved(result) == result == kind(**json.loads(json.dumps(result.as_json())))


@settings(max_examples=200)
@given(configs(), st.data())
def test_giving_the_values_in_use_changes_nothing(config, data):
    result = resolved(config)
    open_names = [name for name in settings_of(type(config)) if getattr(config, name) is AUTO]
    names = data.draw(st.sets(st.sampled_from([*open_names, "lr_schedule", "normalize"])))
    assert resolved(replace(config, **{name: getattr(result, name) for name in names})) == result


@pytest.mark.parametrize(
    "same",
    [
        {"tune_temperature": True},
        {"updates_per_step": 1},
        {"hidden": (128, 128)},
        {"combine": "mean"},
        {"discount": "auto"},
        {"hidden": None},
    ],
)
def test_the_default_run_on_a_suite_task(same):
    config = resolved(SACConfig(env="cheetah-run", **same))
    found = config.temperature, config.actor_every, config.critic_hidden, config.critics
    assert found == (0.1, 2, None, 2) and config.discount == 0.98


def test_the_name_of_the_calling_function_does_not_matter():
    def with_spaces(config):
        return replace(config, critics=3)

    assert resolved(with_spaces(SACConfig(env="cheetah-run"))).critics == 3


def test_the_order_is_default_rule_preset_inherited_given():
    def hidden(inherited, **given):
        task = replace(task_of("Ant-v5"), inherited=inherited)
        return resolve(PPOConfig(env="Ant-v5", init="earlier", **given), task).hidden

    assert hidden({}) == (256, 256)
    assert hidden({}, preset="paper") == (64, 64)
    assert hidden({"hidden": (7,)}, preset="paper") == (7,)
    assert hidden({"hidden": (7,)}, preset="paper", hidden=(64, 64)) == (64, 64)


def test_a_dict_of_the_fields_can_be_edited():
    config = SACConfig(**asdict(SACConfig()) | {"lr": 3e-4, "critics": 2})
    assert (config.lr, config.critics, config.discount) == (3e-4, 2, AUTO)


class Horizon(Rules):
    def n_step(self):
        return self.spaces.action.size if self.config.lr < 1 else AUTO


@dataclass(frozen=True, kw_only=True)
class Ruled(SACConfig):
    RULES: ClassVar = (Horizon,)

    discount: float = 0.9


def test_a_subclass_adds_rules_and_its_defaults_turn_those_of_its_base_off():
    config = resolved(Ruled(env="Ant-v5"))
    assert (config.n_step, config.discount, config.combine) == (8, 0.9, "min")
    assert resolved(Ruled(env="Ant-v5", lr=2)).n_step == 2


def test_values_from_numpy_and_hydra_are_plain():
    hydra = OmegaConf.create({"widths": [16, 8], "kwargs": {"g": 9, "more": [{"a": 1}]}})
    config = SACConfig(
        seed=np.int64(1),
        hidden=np.array([32, 32]),
        critic_hidden=hydra.widths,
        env_kwargs=hydra.kwargs,
        lr=np.float32(0.5),
        discount=torch.tensor(0.5),
        steps=np.float64(1e3),
        video=np.False_,
        env=np.str_("Pendulum-v1"),
    )
    plain = {"seed": 1, "hidden": (32, 32), "critic_hidden": (16, 8), "lr": 0.5, "discount": 0.5}
    plain |= {"env_kwargs": {"g": 9, "more": [{"a": 1}]}, "steps": 1000, "video": False}
    assert repr(config) == repr(SACConfig(**plain, env="Pendulum-v1"))


def test_a_run_takes_such_values(tmp_path):
    sizes = {"steps": 20, "warmup": 8, "learner": "eager", "video": False, "eval_episodes": 1}
    values = {"seed": np.int64(1), "hidden": OmegaConf.create([8]), "env_kwargs": {"g": np.int8(5)}}
    run = tdrl.train("sac", env="Pendulum-v1", run_dir=tmp_path, **sizes, **values)
    assert [run.config[name] for name in values] == [1, [8], {"g": 5}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr": "fast"}, "--lr must be a number, not 'fast'"),
        ({"seed": 1.5}, "--seed must be a whole number"),
        ({"steps": [1, 2]}, "--steps must be a whole number"),
        ({"hidden": np.array([8, 0])}, "--hidden must be at least 1"),
        ({"logger": "csv"}, "--logger must be one of tensorboard, wandb"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(values, message):
    with pytest.raises(TdrlError, match=message):
        SACConfig(**values)


@pytest.mark.parametrize(
    ("algorithm", "idle", "remedy"),
    [
        ("sac", {"memory_size": 8}, {"recurrent": "gru"}),
        ("sac", {"her_share": 0.5}, None),
        ("sac", {"polyak": 0.1, "hard_update_every": 5}, {"hard_update_every": 0}),
        ("sac", {"target_entropy": -3, "tune_temperature": False}, {"tune_temperature": True}),
        ("sac", {"image_shift": 2}, None),
        ("sac", {"catch_up": 5}, None),
        ("td3", {"noise_theta": 0.5}, {"noise": "ou"}),
        ("d4pg", {"atoms": 11}, {"distribution": "categorical"}),
        ("ppo", {"warmup": 100}, None),
        ("ppo", {"capacity": 99_999}, {"record": True}),
        ("ppo", {"central_critic": False}, None),
    ],
)
def test_a_setting_that_nothing_applies_is_refused(algorithm, idle, remedy, tmp_path):
    config = ALGORITHMS[algorithm](env="Pendulum-v1", eval_episodes=1, run_dir=tmp_path / "run")
    name = next(iter(idle))
    with pytest.raises(TdrlError, match=f"{name.replace('_', '-')}.* has no effect without"):
        Run(replace(config, **idle)).__enter__()
    assert not (tmp_path / "run").exists()
    with Run(replace(config, **idle | remedy) if remedy else config) as run:
        assert remedy is None or getattr(run.config, name) == idle[name]


def test_a_run_says_what_the_rules_chose_and_that_it_made_no_update(tmp_path, caplog, capsys):
    caplog.set_level("INFO", "tdrl")
    sizes = {"steps": 40, "video": False, "eval_episodes": 0}
    tdrl.train("sac", env="cheetah-run", critics=3, run_dir=tmp_path, **sizes)
    (line,) = [message for message in caplog.messages if message.startswith("Chosen")]
    assert "--discount 0.98" in line and "--residual-critics" in line and "--critics" not in line
    out = capsys.readouterr().out
    assert "made no update: the warm-up is 2,000 frames" in out and "Trained" not in out
    assert tdrl.Result(tmp_path).finished


def test_a_setting_of_our_critics_is_refused_beside_ones_own(tmp_path):
    with pytest.raises(TdrlError, match="--dynamics-weight has no effect on critics of your own"):
        tdrl.train("sac", critic=torch.nn.Linear(6, 1), dynamics_weight=3, run_dir=tmp_path)
