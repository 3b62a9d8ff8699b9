"""Rewards of one's own are of single steps, come before sums and scaling, and are never stored."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl import data
from torchrl.collectors import Collector

import tdrl
from tdrl import EpisodicBuffer, Run, TdrlError, builders
from tdrl.agents import Rewards
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.buffers import MixedReplay, RewardScale
from tests import goal_envs, own_envs, toys
from tests.helpers import SMALL_MODEL, differences, episode, metrics, training_state
from tests.training.test_resume import Crash, crash_at

TINY = {"env": toys.Drift, "hidden": (8,), "batch_size": 16, "num_envs": 2, "steps": 120}
TINY |= {"learner": "eager", "eval_episodes": 0, "video": False, "log_every": 40}


def with_reward(algorithm, make, **settings):
    @dataclass(frozen=True, kw_only=True)
    class Own(ALGORITHMS[algorithm]):
        def make_reward(self, spaces):
            return make()

    if Own.offline:
        usual = {"steps": 20, "steps_per_batch": 5}
    elif issubclass(Own, OnPolicyConfig):
        usual = {"steps_per_batch": 16, "epochs": 1}
    else:
        usual = {"warmup": 40, "updates_per_step": 0.2}
    model = SMALL_MODEL | {"model_max_updates": 5, "rollouts": 50} if algorithm == "mbpo" else {}
    return Own(**TINY | usual | model | settings)


class Rows(tdrl.Observer):
    """Keeps the rewards that the learner gets."""

    def on_start(self, run):
        self.agent, self.rows = run.agent, []
        for name in ("start", "update_many") if run.agent.rollouts is None else ("learn",):
            setattr(run.agent.learner, name, self.noting(getattr(run.agent.learner, name)))

    def noting(self, learn):
        def call(rows):
            self.rows.append(rows.clone())
            return learn(rows)

        return call


def seven(steps):
    assert steps.ndim == 1 and (steps.get("steps_to_next_obs", torch.ones(1)) == 1).all()
    return steps["next", "reward"].fill_(7)  # in place, which must reach nothing else


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / "run"
    return str(tdrl.train("sac", run_dir=folder, warmup=200, **TINY).path)


CASES = {
    "one step": ("sac", {"n_step": 1, "overlap": False}),
    "three steps": ("sac", {"n_step": 3}),
    "compiled": ("sac", {"n_step": 3, "learner": "compiled"}),
    "priorities": ("sac", {"n_step": 3, "priority_alpha": 0.5}),
    "copied data": ("sac", {"n_step": 3, "buffer": True}),
    "shared data": ("sac", {"n_step": 3, "buffer": True, "buffer_share": 0.5}),
    "memory": ("sac", {"n_step": 2, "recurrent": "gru", "sequence_length": 4, "burn_in": 2}),
    "hindsight": ("sac", {"env": goal_envs.Ledge, "her": True}),
    "agents": ("sac", {"env": own_envs.Team}),
    "images": ("sac", {"env": own_envs.Guess, "env_kwargs": {"view": "image"}}),
    "dqn": ("dqn", {"env": toys.DiscreteReach}),
    "mbpo": ("mbpo", {}),
    "offline": ("td3bc", {"buffer": True, "n_step": 3}),
    "ppo": ("ppo", {"record": True}),
    "trpo": ("trpo", {"record": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_learner_gets_their_sums_and_nothing_else_does(case, earlier, tmp_path):
    algorithm, settings = CASES[case]
    settings = settings | {"run_dir": tmp_path, "scale_rewards": False}
    settings |= {"buffer": earlier} if "buffer" in settings else {}
    settings |= {} if algorithm in ("ppo", "trpo") else {"novelty_bonus": 0.0}
    config = with_reward(algorithm, lambda: seven, discount=0.5, **settings)
    tdrl.train(config, observers=[seen := Rows()])
    assert seen.rows
    for rows in seen.rows:
        reward = rows["next", "reward"].reshape(rows.numel(), -1)
        steps = rows.get("steps_to_next_obs", torch.ones(1)).reshape(-1, 1)
        assert_close(reward, (14 * (1 - 0.5**steps)).expand_as(reward))
    assert steps.max() == settings.get("n_step", steps.max())
    stored = EpisodicBuffer.open(tmp_path)
    assert stored[:]["next", "reward"].max() <= 1
    returns = [row["train/return"] for row in metrics(tmp_path) if "train/return" in row]
    assert config.offline or max(returns) <= stored.episodes().returns.max() + 1e-4


@pytest.mark.parametrize("case", ["three steps", "shared data", "offline", "ppo", "costs"])
def test_they_train_as_if_the_env_paid_them_whatever_their_unit(case, earlier, tmp_path):
    """A power of two changes no rounding, so the scale must take it out exactly."""
    algorithm, settings = CASES.get(case, ("sac-lag", {"env": toys.Spend, "cost_limit": (1.0,)}))
    settings = settings | ({"buffer": earlier} if "buffer" in settings else {})
    for name, reward in {
        "plain": None,
        "own": lambda steps: 1024 * steps["next", "reward"],
    }.items():
        tdrl.train(with_reward(algorithm, lambda r=reward: r, run_dir=tmp_path / name, **settings))
    plain, own = (tdrl.load_policy(tmp_path / name).state_dict() for name in ("plain", "own"))
    assert_close(own, plain, rtol=0, atol=0)


class Fading(tdrl.Observer):
    """Its size is only known once the run starts, and falls a millionfold at step 10."""

    def on_start(self, run):
        self.on_step(run)

    def on_step(self, run):
        self.size = 1e3 if run.step < 10 else 1e-3

    def __call__(self, steps):
        return torch.full(steps.shape, self.size)


@pytest.mark.parametrize("case", ["three steps", "shared data", "mbpo", "offline"])
def test_the_unit_follows_a_reward_that_drifts(case, earlier, tmp_path):
    algorithm, settings = CASES[case]
    settings = settings | ({"buffer": earlier} if "buffer" in settings else {})
    config = with_reward(algorithm, Fading, run_dir=tmp_path, novelty_bonus=0.0, **settings)
    tdrl.train(config, observers=[seen := Rows()])
    assert 1e-4 < seen.agent.rewards.scale.unit <= 1e-3
    for rows in (seen.rows[0], seen.rows[-1]):
        assert 0.5 < rows["next", "reward"].min() < 10


class Learned(tdrl.Observer):
    """It has no state_dict, and layers that act otherwise in training."""

    def __init__(self):
        self.net = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01)

    def __call__(self, steps):
        assert not self.net.training and not torch.is_grad_enabled()
        return self.net(steps["observation"])

    def on_step(self, run):
        assert self.net.training
        self.optimizer.zero_grad()
        (self.net(torch.randn(8, 1)) - 1).square().mean().backward()
        self.optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["compiled", "shared data", "mbpo", "offline", "trpo"])
def test_a_reward_that_learns_resumes_exactly(case, earlier, tmp_path, monkeypatch):
    algorithm, settings = CASES[case]
    settings = settings | ({"buffer": earlier} if "buffer" in settings else {})
    config = with_reward(algorithm, Learned, run_dir=tmp_path / "whole", **settings)
    config = replace(config, checkpoint_every=config.steps // 4)
    tdrl.train(config)
    crash_at(monkeypatch, config.steps // 2)
    with pytest.raises(Crash):
        tdrl.train(config, run_dir=tmp_path / "resumed")
    tdrl.train(type(config), resume=tmp_path / "resumed", env=toys.Drift)
    assert differences(tmp_path / "resumed", tmp_path / "whole") == []
    assert {"reward's net", "reward's optimizer"} <= {k[0] for k in training_state(config.run_dir)}


def test_a_module_gets_the_steps_on_its_own_device():
    class Elsewhere(nn.Linear):
        def forward(self, steps):
            assert steps["observation"].device == self.weight.device
            return torch.ones(len(steps), dtype=torch.float64)

    reward = Rewards(own=Elsewhere(1, 1, device="meta")).relabel(episode(0, 3))["next", "reward"]
    assert_close(reward, torch.ones(3, 1))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda steps: None, "returned None"),
        (lambda steps: steps["observation"], r"shape \[3, 2\], where \[3, 1\]"),
        (lambda steps: -steps["next", "reward"].log().log(), "not finite"),
    ],
)
def test_wrong_rewards_are_named(reward, message):
    with pytest.raises(TdrlError, match=message):
        Rewards(own=reward).relabel(episode(0, 3))


def stock(**options):
    return data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(500), **options)


def script(config, make_replay, postproc=None, **attributes):
    with Run(config, observers=[seen := Rows()]) as run:
        agent = replace(run.config.build(run.spaces), **attributes)
        source = Collector(run.make_env(), agent.explorer, frames_per_batch=20, postproc=postproc)
        run.train(agent, source, make_replay(run))
    return seen


def test_they_reach_every_replay_of_a_script_that_builds_its_own_scale(earlier, tmp_path):
    def mixed(run):
        sums = {"n_step": 2, "discount": 0.0}
        return MixedReplay(run.open_buffer(**sums), EpisodicBuffer.open(earlier, **sums), 0.5)

    for name, make in {"mixed": mixed, "stock": lambda _: stock()}.items():
        config = with_reward("sac", lambda: seven, run_dir=tmp_path / name, discount=0.0)
        seen = script(config, make, rewards=builders.make_rewards(False, 0, 1))
        assert (seen.rows[-1]["next", "reward"] == 7).all()


def test_the_scale_is_of_a_buffers_own_reward_function(tmp_path):
    config = with_reward("sac", lambda: None, run_dir=tmp_path, discount=0.0)
    seen = script(config, lambda run: run.open_buffer(reward=lambda s: s["next", "reward"] * 0 + 7))
    assert seen.agent.rewards.scale.unit == pytest.approx(7)


@pytest.mark.parametrize(
    ("make_replay", "postproc", "message"),
    [
        (lambda _: stock(), data.MultiStep(0.9, 3), "only their n-step sums"),
        (lambda _: stock(transform=RewardScale()), None, "RewardScale would act on the env's"),
        (lambda run: run.open_buffer(reward=seven), None, "Leave one out"),
    ],
)
def test_a_replay_that_would_undo_them_is_refused(make_replay, postproc, message, tmp_path):
    with pytest.raises(TdrlError, match=message):
        script(with_reward("sac", lambda: seven, run_dir=tmp_path), make_replay, postproc)
