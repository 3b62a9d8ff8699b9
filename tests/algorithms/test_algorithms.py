"""Every algorithm learns a toy task, explores as it should, and has its paper's settings."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tdrl import EpisodicBuffer, load_policy, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.modules import (
    DeterministicActor,
    EpsilonGreedy,
    Explorer,
    GaussianActor,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    Policy,
    PolicySampling,
    QNetwork,
)
from tests.helpers import metrics, small_run

TOY = {"env": "tests.toys:Reach", "steps": 1000, "warmup": 300, "discount": 0.8, "lr": 3e-3}
TOY |= {"polyak": 0.05, "updates_per_step": 1, "eval_episodes": 20}
SOLVED = -1.8  # the best policy returns about -1.1, and a random one -6
ONLINE = {
    "sac": {},
    "td3": {"steps": 1700},  # its actor moves in every second update
    "ddpg": {"noise": "ou"},
    "tqc": {"quantiles": 8},
    "redq": {"critics": 4},
    "mbpo": {"real_ratio": 0.0, "horizon": (2, 2), "actor_every": 1, "model_lr": 0.01},
    "d4pg": {"quantiles": 8},
    "d4pg categorical": {"distribution": "categorical", "support": (-8, 0), "atoms": 21},
    "dqn": {
        "env": "tests.toys:DiscreteReach",
        "n_step": 1,
        "epsilon_steps": 800,
        "priority_alpha": 0.6,
        "steps_per_batch": 5,
        "novelty_bonus": 0,  # it would not have faded yet
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE)
def test_learns_to_reach(name, tmp_path):
    small_run(name.split()[0], tmp_path, **TOY | ONLINE[name])
    assert metrics(tmp_path)[-1]["eval/return"] > SOLVED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("td3bc", {"bc_alpha": 25}), ("iql", {"inverse_temperature": 10})]
)
def test_offline_algorithms_learn_to_reach_from_random_data(algorithm, settings, tmp_path):
    data = small_run("sac", tmp_path / "data", **TOY | {"steps": 2000, "warmup": 2000})
    assert EpisodicBuffer.open(data).episodes().returns.mean() < -5
    small_run(algorithm, tmp_path / "run", **TOY | {"warmup": 0, "buffer": data} | settings)
    assert metrics(tmp_path / "run")[-1]["eval/return"] > SOLVED
    assert len(EpisodicBuffer.open(tmp_path / "run")) == 2000


DISCRETE = {"warmup": 500, "lr": 3e-3, "discount": 0.8, "n_step": 1, "polyak": 0.05}
DISCRETE |= {"updates_per_step": 0.25}


def test_an_observation_of_one_category_trains(tmp_path):
    lake = {"desc": ["SH", "FG"], "is_slippery": False}
    small_run("dqn", tmp_path, env="FrozenLake-v1", env_kwargs=lake, steps=800, **DISCRETE)
    policy = load_policy(tmp_path)
    assert [policy.act(0), policy.act(2)] == [1, 2]  # down, and then right


def test_a_tuple_of_categories_trains(tmp_path):
    small_run("dqn", tmp_path, env="Blackjack-v1", steps=2000, **DISCRETE | {"batch_size": 128})
    policy = load_policy(tmp_path)

    def hits(totals):
        return np.mean([policy.act((total, card, 0)) for total in totals for card in range(1, 11)])

    assert hits([19, 20, 21]) < 0.15 and hits([9, 10, 11]) > 0.5


def act(explorer, rows, is_init=False):
    size = explorer.policy.spaces.observation_size
    inputs = {
        "observation": torch.zeros(rows, size),
        "is_init": torch.as_tensor(is_init).expand(rows, 1),
    }
    return explorer(TensorDict(inputs, [rows]))["action"]


def explorer_for(env, network, strategy):
    spaces = make_env(env).spaces
    return Explorer(Policy(spaces, network(*spaces.specs(), (8,))), strategy)


@pytest.mark.parametrize(
    ("network", "strategy", "warming_up"),
    [
        (GaussianActor, PolicySampling(), True),
        (GaussianActor, PolicySampling(), False),
        (DeterministicActor, GaussianNoise(0.5), False),
        (DeterministicActor, OrnsteinUhlenbeckNoise((5000, 2), std=0.5), False),
    ],
)
def test_exploration_stays_inside_the_bounds_and_reaches_both_ends(network, strategy, warming_up):
    explorer = explorer_for("tests.toys:Reach", network, strategy)
    explorer.warming_up = warming_up
    actions, low, high = act(explorer, 5000), torch.tensor([0.0, -2.0]), torch.tensor([5.0, -1.0])
    assert (actions >= low).all() and (actions <= high).all()
    assert ((actions.amin(0) - low) / (high - low) < 0.02).all()
    assert ((high - actions.amax(0)) / (high - low) < 0.02).all()


def test_ornstein_uhlenbeck_noise_is_correlated_and_resets_per_env():
    strategy = OrnsteinUhlenbeckNoise((4000, 2), std=0.2, theta=0.15)
    explorer = explorer_for("tests.toys:Reach", DeterministicActor, strategy)
    for _ in range(40):
        act(explorer, 4000)
    before = strategy.noise[:, 0].clone()
    assert before.std().item() == pytest.approx(0.2 / (1 - 0.85**2) ** 0.5, rel=0.05)
    act(explorer, 4000, is_init=(torch.arange(4000) < 2000)[:, None])
    halves = zip(before.chunk(2), strategy.noise[:, 0].chunk(2), strict=True)
    assert [np.corrcoef(*pair)[0, 1] for pair in halves] == pytest.approx([0, 0.85], abs=0.07)


@pytest.mark.parametrize(("step", "epsilon"), [(0, 1.0), (50, 0.6), (500, 0.2)])
def test_epsilon_anneals_and_is_drawn_per_env(step, epsilon):
    explorer = explorer_for("CartPole-v1", QNetwork, EpsilonGreedy(1.0, 0.2, steps=100))
    explorer.step = step
    greedy = explorer.policy.act(np.zeros(4))
    assert (act(explorer, 5000) != greedy).float().mean().item() == pytest.approx(
        epsilon / 2, abs=0.03
    )


def resolved(algorithm, env, **settings):
    return ALGORITHMS[algorithm](env=env, **settings).resolved(make_env(env).spaces)


COMMON = {"hidden": (256, 256), "lr": 3e-4, "batch_size": 256, "discount": 0.99, "polyak": 0.005}
COMMON |= {"updates_per_step": 1, "warmup": 10_000, "action_repeat": 1, "n_step": 1}
COMMON |= {"normalize": False, "layer_norm": False, "actor_every": 1, "priority_alpha": 0}


@pytest.mark.parametrize(
    ("algorithm", "env", "expected"),
    [
        ("sac", "walker-walk", {"critics": 2, "combine": "min", "target_entropy": -6}),
        ("ddpg", "Hopper-v5", {"critics": 1, "noise_std": 0.1}),
        (
            "td3",
            "Hopper-v5",
            {"actor_every": 2, "target_noise": 0.2, "combine": "min", "noise_std": 0.1},
        ),
        ("tqc", "Hopper-v5", {"critics": 5, "quantiles": 25, "drop_per_critic": 5}),
        (
            "redq",
            "Hopper-v5",
            {"critics": 10, "updates_per_step": 20, "actor_every": 20, "warmup": 5000},
        ),
        (
            "mbpo",
            "Hopper-v5",
            {"horizon": (1, 15), "target_entropy": -1, "updates_per_step": 20, "warmup": 5000},
        ),
        ("d4pg", "walker-walk", {"support": (-150, 150), "n_step": 5, "priority_alpha": 0.6}),
    ],
)
def test_paper_presets(algorithm, env, expected):
    config, expected = resolved(algorithm, env, preset="paper"), COMMON | expected
    assert {name: getattr(config, name) for name in expected} == expected


def test_fast_presets_scale_by_rule():
    small, large, gym = (
        resolved("sac", env) for env in ("cheetah-run", "humanoid-run", "Hopper-v5")
    )
    assert (small.hidden, large.hidden) == ((128, 128), (256, 256))
    assert (small.action_repeat, gym.action_repeat) == (2, 1)
