"""The rules of the tuned presets, and that the reward's unit does not matter to them."""

from dataclasses import dataclass, replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from tdrl import EpisodicBuffer, TdrlError, load_policy, make_env
from tdrl.algorithms import ALGORITHMS, SACConfig
from tdrl.builders import annealing_schedules
from tdrl.config.resolving import resolve
from tdrl.config.rules import Task
from tdrl.envs.probes.behaviour import Behaviour
from tdrl.learners.recorded import RecordedUpdate
from tdrl.modules import CorrelatedNoise
from tdrl.modules.networks.layers import Residual
from tests.helpers import metrics, small_run


def resolved(config):
    return config.resolved(make_env(config.env).spaces)


def assert_has(config, **expected):
    assert {name: getattr(config, name) for name in expected} == expected


FALLS = Behaviour(terminates=True, time_scale=1, shaped=True)
ENDLESS = replace(FALLS, terminates=False)
SPARSE, SLOW = replace(ENDLESS, shaped=False), replace(ENDLESS, time_scale=16)


def after(behaviour, **settings):
    """SAC's settings once the warm-up has shown this."""
    config = SACConfig(**settings)
    return resolve(config, Task(make_env(config.env).spaces, behaviour=behaviour))


@pytest.mark.parametrize(
    ("behaviour", "settings", "expected"),
    [
        (ENDLESS, {"env": "cheetah-run"}, (0.98, 2, "mean", 0.2)),
        (ENDLESS, {"env": "cheetah-run", "action_repeat": 4}, (0.961, 2, "mean", 0.2)),
        (ENDLESS, {"env": "cheetah-run", "max_episode_steps": 400}, (0.975, 2, "min", 0.35)),
        (ENDLESS, {"env": "reacher-easy", "max_episode_steps": 400}, (0.975, 2, "mean", 0.2)),
        (ENDLESS, {"env": "humanoid-run"}, (0.99, 2, "mean", 0)),
        (ENDLESS, {"env": "Swimmer-v5"}, (0.995, 6, "mean", 0.2)),
        (SPARSE, {"env": "finger-spin"}, (0.98, 1, "mean", 0.2)),
        (SPARSE, {"env": "hopper-stand"}, (0.98, 2, "mean", 0.2)),
        (SPARSE, {"env": "finger-spin", "max_episode_steps": 100}, (0.96, 1, "mean", 0.2)),
        (SLOW, {"env": "cartpole-swingup"}, (0.97, 4, "min", 0)),
        (SLOW, {"env": "cartpole-swingup", "action_repeat": 16}, (0.923, 6, "mean", 0.2)),
        (SLOW, {"env": "Pusher-v5"}, (0.95, 2, "min", 0.35)),
        (FALLS, {"env": "Hopper-v5"}, (0.995, 3, "min", 0.2)),
        (FALLS, {"env": "Hopper-v5", "max_episode_steps": 5}, (0.95, 2, "min", 0.2)),
        (FALLS, {"env": "Hopper-v5", "scale_rewards": False}, (0.995, 3, "min", 0)),
        (FALLS, {"env": "Ant-v5"}, (0.99, 2, "min", 0)),
        (FALLS, {"env": "Hopper-v5", "recurrent": "gru"}, (0.99, 1, "mean", 0)),
        (FALLS, {"env": "Hopper-v5", "task_rules": False}, (0.99, 1, "mean", 0)),
        (FALLS, {"env": "Hopper-v5", "preset": "paper"}, (0.99, 1, "min", 0)),
    ],
)
def test_sacs_settings_follow_the_task(behaviour, settings, expected):
    config = after(behaviour, **settings)
    assert (config.discount, config.n_step, config.combine, config.novelty_bonus) == expected
    assert resolved(config) == config


@pytest.mark.parametrize(
    ("behaviour", "settings", "dynamics", "damps"),
    [
        (SPARSE, {"env": "finger-spin"}, 10, False),
        (SPARSE, {"env": "finger-spin", "scale_rewards": False}, 0, False),
        (ENDLESS, {"env": "cheetah-run"}, 0, False),
        (SPARSE, {"env": "humanoid-run"}, 0, False),
        (FALLS, {"env": "Ant-v5"}, 0, True),
        (FALLS, {"env": "Ant-v5", "normalize": False}, 0, False),
    ],
)
def test_what_the_networks_learn_and_see_follows_the_task(behaviour, settings, dynamics, damps):
    config = after(behaviour, **settings)
    assert_has(config, self_prediction=100, dynamics_weight=dynamics, damp_spikes=damps)


@pytest.mark.parametrize(
    ("behaviour", "env", "correlated"),
    [(ENDLESS, "cheetah-run", False), (FALLS, "Hopper-v5", True), (SPARSE, "hopper-stand", True)],
)
def test_noise_is_independent_where_rewards_guide_many_joints(behaviour, env, correlated):
    agent = after(behaviour, env=env).build(make_env(env).spaces)
    assert isinstance(agent.explorer.strategy, CorrelatedNoise) == correlated


@pytest.mark.parametrize(
    ("seen", "settings", "normalizes"),
    [
        ({}, {}, False),
        ({"time_scale": 24}, {}, False),
        ({"unit_sized": False}, {}, True),
        ({"unit_sized": None}, {}, True),
        ({"terminates": True}, {}, True),
        ({}, {"history": 2}, True),
        ({}, {"damp_spikes": True}, True),
    ],
)
def test_a_staged_task_keeps_observations_that_are_unit_sized(seen, settings, normalizes):
    behaviour = replace(ENDLESS, **{"unit_sized": True} | seen)
    assert after(behaviour, env="Pusher-v5", **settings).normalize is normalizes


def test_a_slow_plant_has_small_critics_and_stays_noisy():
    config = after(SLOW, env="MountainCarContinuous-v0")
    assert_has(config, action_repeat=5, critic_widths=(48, 48, 48), final_entropy=None, recency=0)
    assert after(SLOW, env="MountainCarContinuous-v0", smoothness=4).final_entropy == -1.5


@pytest.mark.parametrize(
    "source",
    [
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=80),
        gymnasium.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=80),
    ],
)
def test_the_rules_see_the_time_limit_of_a_users_env(source):
    spaces, usual = make_env(source).spaces, make_env("Pendulum-v1").spaces
    assert SACConfig(env=source).resolved(spaces).discount == 0.975
    assert spaces == usual and spaces.to_json() == usual.to_json()
    assert "time_limit" not in spaces.to_json()


@dataclass(frozen=True, kw_only=True)
class OneStep(SACConfig):
    n_step: int = 1


def test_what_is_chosen_wins_over_the_rules_even_if_it_is_the_default():
    assert_has(resolved(SACConfig(env="Hopper-v5", discount=0.99)), discount=0.99, n_step=3)
    assert_has(resolved(replace(SACConfig(env="Hopper-v5"), combine="mean")), combine="mean")
    assert_has(resolved(OneStep(env="Hopper-v5")), discount=0.995, n_step=1)


def test_a_rule_does_not_undo_a_related_choice():
    choices = {"target_entropy": -4, "lr_schedule": "linear", "priority_alpha": 0.5}
    config = resolved(SACConfig(env="Hopper-v5", hidden=(8, 16), **choices))
    assert_has(config, final_entropy=None, final_lr=1, recency=0, critic_widths=(8, 16, 16))


def test_efficient_spends_more_on_each_step():
    fast, efficient = (
        resolved(SACConfig(env="Hopper-v5", preset=p)) for p in ("fast", "efficient")
    )
    assert_has(fast, updates_per_step=1, critic_widths=(128, 128, 128))
    assert_has(efficient, updates_per_step=3, critic_widths=(128, 128, 128), n_step=3)


@pytest.mark.parametrize(
    ("behaviour", "settings", "expected"),
    [
        (SPARSE, {"env": "humanoid-walk"}, (1, 1, 5e-4, 10, -10.5)),
        (SPARSE, {"env": "humanoid-walk", "scale_rewards": False}, (1, 1, 5e-4, 0, -10.5)),
        (SPARSE, {"env": "humanoid-walk", "task_rules": False}, (2, 3, 1e-3, 0, -5.25)),
        (SPARSE, {"env": "humanoid-walk", "preset": "fast"}, (2, 1, 1e-3, 0, -5.25)),
        (ENDLESS, {"env": "humanoid-walk"}, (1, 3, 1e-3, 0, -5.25)),
        (FALLS, {"env": "Humanoid-v5"}, (1, 3, 1e-3, 0, -4.25)),
        (SPARSE, {"env": "quadruped-walk"}, (2, 3, 1e-3, 0, -3)),
    ],
)
def test_efficient_suits_a_body_of_many_joints(behaviour, settings, expected):
    config = after(behaviour, **{"preset": "efficient"} | settings)
    names = "action_repeat", "updates_per_step", "lr", "dynamics_weight", "target_entropy"
    assert tuple(getattr(config, name) for name in names) == expected


def test_a_repeat_that_the_spaces_decide_reaches_training_and_evaluation(tmp_path):
    settings = {"env": "cartpole-swingup", "preset": "efficient", "max_episode_steps": 40}
    settings |= {"steps": 240, "warmup": 160}
    ruled = small_run("sac", tmp_path / "ruled", **settings)
    given = small_run("sac", tmp_path / "given", action_repeat=2, **settings)
    assert metrics(ruled) == metrics(given) and "eval/return" in metrics(ruled)[-1]


def test_sac_lag_needs_no_flags_for_a_wheeled_robot():
    config = resolved(ALGORITHMS["sac-lag"](env="SafetyPointCircle1-v0"))
    assert_has(config, action_repeat=4, discount=0.976, n_step=3, target_entropy=-5)
    assert_has(config, cost_critics=2, cost_combine="max", multiplier_hold=0.1)
    assert config.multiplier_gains == (0.5, 0.06, 0)


@pytest.mark.parametrize("algorithm", ["ppo-lag", "trpo-lag"])
def test_on_policy_lagrangians_need_no_flags_for_a_wheeled_robot(algorithm):
    kind, env = ALGORITHMS[algorithm], "SafetyPointCircle1-v0"
    assert_has(resolved(kind(env=env)), action_repeat=4, discount=0.961, gae_lambda=0.9)
    assert_has(resolved(kind(env=env, preset="paper")), frames_per_decision=1, task_rules=False)


@pytest.mark.parametrize(
    ("settings", "epochs", "gains"),
    [
        ({}, 2, (1, 0.2, 0.5)),
        ({"multiplier": "ascent"}, 2, (0, 0.05, 0)),
        ({"num_envs": 128}, 4, (1, 0.2, 0.5)),
        ({"task_rules": False}, 10, (1, 0.1, 0.5)),
        ({"preset": "paper"}, 10, (0, 0.035, 0)),
    ],
)
def test_ppo_lag_makes_few_passes_over_a_rollout(settings, epochs, gains):
    config = resolved(ALGORITHMS["ppo-lag"](env="SafetyPointCircle1-v0", **settings))
    assert_has(config, epochs=epochs, multiplier_gains=gains)


def test_dqns_recency_gives_way_to_prioritised_replay():
    assert resolved(ALGORITHMS["dqn"](env="CartPole-v1")).recency == 1
    assert resolved(ALGORITHMS["dqn"](env="CartPole-v1", priority_alpha=0.5)).recency == 0


@pytest.mark.parametrize(
    ("settings", "novelty"),
    [
        ({}, 0.3),
        ({"env": "Taxi-v4"}, 0),
        ({"scale_rewards": False}, 0),
        ({"recurrent": "gru"}, 0),
        ({"task_rules": False}, 0),
        ({"preset": "paper"}, 0),
    ],
)
def test_dqn_seeks_novelty_on_small_tasks(settings, novelty):
    config = resolved(ALGORITHMS["dqn"](**{"env": "MountainCar-v0"} | settings))
    assert config.novelty_bonus == novelty


@pytest.mark.parametrize("algorithm", ["td3", "tqc", "redq", "d4pg"])
def test_sacs_relatives_have_its_rules(algorithm):
    kind = ALGORITHMS[algorithm]
    config = resolved(kind(env="Hopper-v5"))
    assert_has(config, discount=0.995, n_step=3, novelty_bonus=0.2, residual_critics=True)
    assert config.recency == (0 if config.priority_alpha else 1)
    without = resolved(kind(env="Hopper-v5", task_rules=False))
    assert_has(without, discount=0.99, n_step=1, novelty_bonus=0, residual_critics=False)


@pytest.mark.parametrize(
    ("behaviour", "settings", "entropies"),
    [
        (SPARSE, {"env": "reacher-easy"}, (-0.5, -4)),
        (SPARSE, {"env": "reacher-easy", "target_entropy": -1}, (-1, None)),
        (SPARSE, {"env": "humanoid-run"}, (-5.25, -31.5)),
        (ENDLESS, {"env": "reacher-easy"}, (-0.5, -3)),
        (ENDLESS, {"env": "Pusher-v5"}, (-1.75, None)),
    ],
)
def test_how_narrow_the_policy_gets_follows_the_task(behaviour, settings, entropies):
    config = after(behaviour, **settings)
    assert (config.target_entropy, config.final_entropy) == entropies


def test_the_temperatures_floor_reaches_the_loss():
    config = after(SPARSE, env="reacher-easy", min_temperature=0.01)
    assert config.build(make_env(config.env).spaces).learner.loss.min_temperature == 0.01


@pytest.mark.parametrize("algorithm", ["sac", "td3", "tqc", "redq", "d4pg", "dqn", "mbpo"])
def test_paper_presets_have_none_of_the_parts(algorithm):
    env = "CartPole-v1" if algorithm == "dqn" else "Pendulum-v1"
    agent = ALGORITHMS[algorithm](env=env, preset="paper").build(make_env(env).spaces)
    assert not (agent.schedules or agent.rewards.scale or agent.rewards.novelty)
    assert not getattr(agent.learner.loss, "center_entropy", False)


@pytest.mark.parametrize(
    ("algorithm", "noise"), [("sac", {}), ("td3", {"noise": "correlated"}), ("tqc", None)]
)
def test_the_settings_reach_the_parts(algorithm, noise):
    settings = {"residual_critics": True, "novelty_bonus": 0.3, "recency": 2}
    settings |= {"correlated_noise": True} if noise is None else noise
    config = resolved(ALGORITHMS[algorithm](env="Pendulum-v1", **settings))
    agent = config.build(make_env(config.env).spaces)
    assert isinstance(agent.explorer.strategy, CorrelatedNoise)
    assert sum(isinstance(m, Residual) for m in agent.learner.loss.critic.modules()) == 2
    assert agent.rewards.novelty.weight == 0.3 and config.sampling()["sampler"].recency == 2


@pytest.mark.parametrize(
    ("progress", "expected"),
    [(0, (0.2, 1e-3, -0.25)), (0.6, (0.1, 1e-3, -1)), (1.5, (0, 6e-4, -2.125))],
)
def test_annealing_by_hand(progress, expected):
    agent = SACConfig(env="Pendulum-v1").build(make_env("Pendulum-v1").spaces)
    learner, novelty = agent.learner, agent.rewards.novelty
    for schedule in annealing_schedules(
        learner, novelty, final_lr=0.2, final_entropy=-2.75, span=2
    ):
        schedule(progress)
    found = novelty.weight, learner.optimizer.param_groups[0]["lr"], learner.loss.target_entropy
    assert tuple(map(float, found)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("sac", {"recency": 1, "priority_alpha": 0.5}, "--recency"),
        ("sac", {"final_lr": 0.5, "lr_schedule": "linear"}, "--final-lr"),
        ("d4pg", {"distribution": "categorical", "scale_rewards": True}, "--no-scale-rewards"),
    ],
)
def test_settings_that_exclude_each_other_are_refused(algorithm, settings, message):
    with pytest.raises(TdrlError, match=message):
        resolved(ALGORITHMS[algorithm](env="Pendulum-v1", **settings))


class Corridor(gymnasium.Env):
    """Five steps to the right lead to an exit, which ends the episode; the limit is 30 steps.

    Each step costs `unit`; or, if it is `sparse`, only the exit pays that.
    """

    observation_space = Box(-1, 1, (1,))

    def __init__(self, unit, sparse=False, discrete=False):
        self.unit, self.sparse = unit, sparse
        self.action_space = Discrete(3, start=-1) if discrete else Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        self.x, self.t = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x, self.t = np.clip(self.x + 0.22 * np.ravel(action)[0], -0.5, 1), self.t + 1
        out = bool(self.x == 1)
        reward = self.unit * (out if self.sparse else -1)
        return np.array([self.x], np.float32), reward, out, self.t == 30, {"cost": 0.0}


def leave_the_corridor(algorithm, run_dir, settings=(), **task):
    task["discrete"] = algorithm == "dqn"
    options = {"steps": 1200, "warmup": 500, "lr": 3e-3, "polyak": 0.05, "log_every": 100}
    options |= {"env": Corridor, "env_kwargs": task, "updates_per_step": 0.5} | dict(settings)
    small_run(algorithm, run_dir, **options)
    return metrics(run_dir)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("preset", ["fast", "efficient"])
def test_sac_takes_the_exit_whatever_the_rewards_unit(preset, sparse, tmp_path):
    for unit in (0.001, 1000):
        folder = tmp_path / str(unit)
        rows = leave_the_corridor("sac", folder, {"preset": preset}, unit=unit, sparse=sparse)
        assert rows[-1]["eval/length"] <= 7
        stored = EpisodicBuffer.open(folder)[:]["next", "reward"]
        assert stored.abs().max().item() == pytest.approx(unit)
        assert rows[-1]["eval/return"] == pytest.approx(
            unit if sparse else -unit * rows[-1]["eval/length"]
        )
        assert 0.1 < abs(rows[-1]["eval/value_estimate"]) / unit < 10
        assert 0.1 < abs(rows[-1]["train/q_value"]) / unit < 10


@pytest.mark.slow
@pytest.mark.parametrize("unit", [0.001, 1000])
@pytest.mark.parametrize("algorithm", ["dqn", "mbpo"])
def test_others_take_the_exit_whatever_the_rewards_unit(algorithm, unit, tmp_path):
    assert leave_the_corridor(algorithm, tmp_path, unit=unit)[-1]["eval/length"] <= 7


def test_without_the_scale_the_entropy_keeps_sac_from_the_exit(tmp_path):
    rows = leave_the_corridor("sac", tmp_path, {"preset": "plain"}, unit=0.001)
    assert rows[-1]["eval/length"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac-lag", "td3", "ddpg", "tqc", "redq", "d4pg", "dqn"])
def test_a_run_is_the_same_for_rewards_that_differ_by_a_power_of_two(algorithm, tmp_path):
    settings = {"steps": 200, "warmup": 100, "updates_per_step": 0.2, "learner": "eager"}
    settings |= {"cost_limit": -1, "multiplier_period": 20} if algorithm == "sac-lag" else {}
    small, large = (
        leave_the_corridor(algorithm, tmp_path / str(unit), settings, unit=unit)[-1]
        for unit in (2**-10, 2**10)
    )
    assert large["train/reward_unit"] == small["train/reward_unit"] * 2**20
    losses = [key for key in small if "loss" in key]
    assert losses and [small[key] for key in losses] == [large[key] for key in losses]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "trpo", "ppo-lag", "trpo-lag", "iql", "td3bc"])
def test_a_policy_is_the_same_for_rewards_that_differ_by_a_power_of_two(algorithm, tmp_path):
    def weights(unit):
        settings = {"env": Corridor, "env_kwargs": {"unit": unit}, "learner": "eager"}
        if ALGORITHMS[algorithm].offline:
            data = small_run("td3", tmp_path / f"data{unit}", steps=200, warmup=200, **settings)
            settings |= {"buffer": data, "steps": 50}
        else:
            settings |= {"num_envs": 4, "steps_per_batch": 32, "epochs": 1, "steps": 384}
        settings |= {"cost_limit": -1} if "lag" in algorithm else {}
        return load_policy(small_run(algorithm, tmp_path / str(unit), **settings)).state_dict()

    torch.testing.assert_close(weights(2**-10), weights(2**10), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "sac-lag"])
def test_schedules_and_scales_do_not_make_the_update_be_traced_again(
    algorithm, tmp_path, monkeypatch, caplog
):
    record, recordings = RecordedUpdate.__init__, []
    monkeypatch.setattr(
        RecordedUpdate, "__init__", lambda *a, **k: recordings.append(record(*a, **k))
    )
    settings = {"steps": 300, "warmup": 100, "anneal_steps": 300}
    leave_the_corridor(algorithm, tmp_path, settings, unit=3)
    assert len(recordings) == 1 and "eagerly" not in caplog.text


def test_reused_data_sets_the_unit(tmp_path):
    leave_the_corridor("sac", tmp_path / "data", {"steps": 600, "warmup": 600}, unit=1000)
    settings = {"buffer": tmp_path / "data", "steps": 20, "warmup": 0, "learner": "eager"}
    rows = leave_the_corridor("sac", tmp_path / "run", settings, unit=1000)
    assert 900 < rows[-1]["train/reward_unit"] <= 1000  # its own 5 steps an env would give 96
