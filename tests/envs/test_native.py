"""A batched `EnvBase` with no member envs."""

import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data import Unbounded
from torchrl.envs import GymEnv, RewardScaling, SerialEnv, TransformedEnv, check_env_specs

from tdrl import EpisodicBuffer, TdrlError, make_env
from tdrl.cli import main
from tdrl.collectors import make_collector
from tests import toys
from tests.helpers import metrics, resume, same, small_run
from tests.stock_envs import Counters, Targets

SHORT = {"steps": 48, "warmup": 24, "steps_per_batch": 4, "learner": "eager"}


def collect(env, steps=14):
    def policy(tensordict):
        return tensordict.set("action", env.action_spec.zero())

    return next(iter(make_collector(env, policy, steps)))


def singles(count):
    """The same envs as `Counters`, one by one."""
    members = iter(range(count))

    def factory():
        index = next(members)
        return toys.Counter(index, 2 + index % 3, terminated=index % 2 == 0, truncated=index % 2)

    return factory


@settings(max_examples=20)
@given(
    st.sampled_from([1, 6, (2, 3)]), st.integers(1, 3), st.sampled_from([None, 1, 3]), st.booleans()
)
def test_a_native_batch_gives_the_steps_of_single_envs(batch, repeat, limit, has_device):
    options = {"action_repeat": repeat, "max_episode_steps": limit}
    env = make_env(Counters(batch, "cpu" if has_device else None), **options)
    expected = collect(make_env(singles(env.members), num_envs=env.members, costs=0, **options))
    found = collect(env)
    assert same(expected, found)
    frames = (found["next", "observation"] - found["observation"])[..., 2:]
    assert found["next", "cost"].equal(frames / 2)


def test_specs_hold_and_images_are_stacked_for_each_env():
    env = make_env(partial(Counters, 3, images=True), frame_stack=2)
    steps = collect(env, 5)
    assert steps["pixels"][0, :, :, 0, 0].tolist() == [[0, 0], [0, 1], [0, 0], [0, 1], [0, 0]]
    assert steps["next", "pixels"][1, :, :, 0, 0].tolist() == [
        [0, 1],
        [1, 2],
        [2, 3],
        [0, 1],
        [1, 2],
    ]
    check_env_specs(env)


def test_a_reset_cost_carries_episodes_on():
    steps = collect(make_env(Counters(1), reset_cost=10, max_episode_steps=5), 5)[0]
    assert steps["next", "reward"][:, 0].tolist() == [1, -8, 1, -8, 1]
    assert steps["next", "done"][:, 0].tolist() == [False] * 4 + [True]


def test_python_work_does_not_grow_with_the_batch():
    def calls(count):
        env, seen = make_env(Counters(count)), []
        collect(env)
        sys.setprofile(lambda *_: seen.append(1))
        try:
            collect(env)
        finally:
            sys.setprofile(None)
        return len(seen)

    assert calls(3000) < 1.02 * calls(6)


def test_transforms_around_a_stock_batch_are_kept():
    members = SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    steps = collect(make_env(TransformedEnv(members, RewardScaling(0, 3))), 30)
    assert (steps["next", "reward"] == 3).all() and steps["next", "terminated"].any()
    ended = steps["next", "terminated"][..., 0]
    assert (steps["next", "observation"][ended][:, 2].abs() > 0.2).all()  # the pole has fallen


def test_a_seed_fixes_the_episodes_and_leaves_the_global_generator():
    before = torch.get_rng_state()
    first, again, other = (collect(make_env(Targets, seed))["observation"] for seed in (1, 1, 2))
    assert first.equal(again) and len(torch.cat([first, other]).unique()) == 2 * first.numel()
    assert before.equal(torch.get_rng_state())


@pytest.mark.parametrize("asked", [1, 9])
def test_another_size_than_the_batchs_own_is_refused(asked, tmp_path):
    with pytest.raises(TdrlError, match=f"--num-envs {asked} cannot be .* a batch of 4 envs"):
        small_run("sac", tmp_path, env=Counters, num_envs=asked, **SHORT)


@pytest.mark.parametrize("env", [Counters(), Counters, "tests.stock_envs:Counters"])
def test_a_native_batch_trains_and_is_evaluated(env, tmp_path):
    small_run("sac", tmp_path, env=env, eval_episodes=3, **SHORT)
    row = metrics(tmp_path)[-1]
    assert (row["eval/length"], row["eval/cost"]) == (3, 1.5)
    assert row["eval/return"] == pytest.approx((3 + 6 + 10) / 3)
    steps = EpisodicBuffer.open(tmp_path)[:]
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 0, 1])).all()
    assert steps["observation"][:, 0].unique().tolist() == [0, 1, 2, 3]


def test_it_is_learned_resumed_with_new_episodes_checked_and_evaluated(tmp_path, capsys, caplog):
    options = {"steps_per_batch": 8, "lr": 0.01, "learner": "eager", "eval_episodes": 32}
    small_run("ppo", tmp_path, env="tests.stock_envs:Targets", steps=1280, record=True, **options)
    assert metrics(tmp_path)[-1]["eval/return"] > -0.2
    resume("ppo", tmp_path, steps=1408)
    assert "16 of 16 envs" in caplog.text
    assert len(EpisodicBuffer.open(tmp_path)[:]["observation"].unique()) == 1408
    main(["eval", str(tmp_path), "--episodes", "40"])
    main(["check", "tests.stock_envs:Targets", "--steps", "20"])
    assert "No problems" in capsys.readouterr().out


class Broken(Counters):
    def observe(self, cost):
        entries = super().observe(cost).clone()
        entries["observation"][2] /= self.counts[2, 2] != 2
        return entries


def test_what_does_not_fit_is_told(tmp_path):
    with pytest.raises(TdrlError, match=r"Env 2 of the batch failed at step 2.*observation"):
        collect(make_env(Broken))
    with pytest.raises(TdrlError, match="--subprocess-envs needs single envs"):
        make_env(Counters, subprocess=True)
    with pytest.raises(TdrlError, match="also give --num-envs 4"):
        small_run("sac", tmp_path, env=Counters, eval_env=Counters, num_envs=2, **SHORT)
    team = Counters()
    team.reward_spec = Unbounded((4, 2, 1))
    with pytest.raises(TdrlError, match="one reward"):
        make_env(team)
