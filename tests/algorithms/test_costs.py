"""Costs from the env to the log, reset costs, and holding limits."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.collectors import Collector
from torchrl.envs import TransformedEnv, check_env_specs
from torchrl.objectives import SoftUpdate

from tdrl import EpisodicBuffer, TdrlError, TracedLearner, load_policy, make_env
from tdrl.envs import ResetCost
from tdrl.modules import Critic, GaussianActor
from tdrl.objectives import Constraint, SACLagLoss
from tests import toys
from tests.helpers import metrics, small_run


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("form", ["third", "sixth", "info", "EnvBase"])
def test_a_cost_on_the_last_step_only(form, num_envs):
    def factory():
        return make_env(toys.LateCost) if form == "EnvBase" else toys.LateCost(form)

    env = make_env(factory, num_envs=num_envs)
    check_env_specs(env)
    after = next(iter(Collector(env, frames_per_batch=10 * (num_envs or 1))))["next"]
    assert after["cost"].shape == after["reward"].shape
    assert after["cost"].equal(after["done"].float()) and after["observation"].shape[-1] == 3


def test_costs_are_summed_over_repeated_actions():
    steps = make_env(toys.SpendTwice, action_repeat=2).rollout(9)
    torch.testing.assert_close(steps["next", "cost"], 2 * steps["action"])


def test_a_cost_too_rare_to_find_is_refused_until_it_is_declared():
    class Rare(toys.LateCost):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info if self.episode else {}

    with pytest.raises(TdrlError, match="num_costs"):
        make_env(Rare).rollout(10, break_when_any_done=False)
    Rare.num_costs = 0
    assert "cost" not in make_env(Rare).rollout(10, break_when_any_done=False)["next"]
    Rare.num_costs = 1
    assert make_env(Rare).rollout(10, break_when_any_done=False)["next", "cost"].sum() == 1


def test_a_cost_that_is_not_finite_is_named():
    class Broken(toys.Counter):
        def step(self, action):
            return *super().step(action)[:4], {"cost": np.nan if self.t == 2 else 0}

    with pytest.raises(TdrlError, match="step 2 of episode 0: its cost is nan"):
        make_env(Broken).rollout(5)


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_unconstrained_algorithms_log_costs(algorithm, tmp_path):
    small_run(
        algorithm, tmp_path, env="tests.toys:LateCost", steps=80, num_envs=4, steps_per_batch=10
    )
    expected = {"cost": 1, "cumulative_cost": 16, "cost_rate": 0.2}
    row = metrics(tmp_path)[-1]
    assert {name: row[f"train/{name}"] for name in expected} == expected and row["eval/cost"] == 1


@pytest.mark.parametrize("form", ["built in", "transform"])
def test_a_reset_cost_carries_on_to_the_time_limit(form):
    factory = toys.counters(3, 5, terminated=True, truncated=False)
    if form == "transform":
        env = TransformedEnv(make_env(factory, num_envs=2), ResetCost(10, max_steps=7))
    else:
        env = make_env(factory, num_envs=2, reset_cost=10, max_episode_steps=7)
    steps = env.rollout(14, break_when_any_done=False)
    after = steps["next"]
    assert after["reward"][..., 0].tolist() == [
        [1, 2, -7, 1, 2, -7, 1] * 2,
        [1, 2, 3, 4, -5, 1, 2] * 2,
    ]
    assert after["observation"][0, :7, 2].tolist() == [1, 2, 0, 1, 2, 0, 1]
    assert not after["terminated"].any() and after["truncated"].equal(after["done"])
    assert after["done"][..., 0].nonzero()[:, 1].tolist() == [6, 13, 6, 13]
    assert steps["is_init"].sum() == 4


def test_a_reset_cost_keeps_the_envs_own_time_limit_or_asks_for_one():
    assert len(make_env("CartPole-v1", reset_cost=1).rollout(600)) == 500
    with pytest.raises(TdrlError, match="--max-episode-steps"):
        make_env(toys.Drift, reset_cost=1)


def test_pid_by_hand():
    constraint = Constraint([25], (0.1, 0.01, 0.01), period=100, relative=False)
    constraint.update(None, [[35]] * 16, 100)
    assert constraint.multipliers == pytest.approx([0.1 * 10 + 0.01 * 10])
    constraint.update(None, [[45]] * 16, 100)
    assert constraint.multipliers == pytest.approx([0.1 * 20 + 0.01 * 30 + 0.01 * 10])
    assert constraint.blend(torch.tensor([5.0, 1.0])).item() == pytest.approx((5 - 2.4) / 3.4)


def test_held_multipliers_only_rise_also_after_a_resume():
    constraint, found = None, []
    for cost in (14, 12, 11, 13, 10):
        earlier, constraint = constraint, Constraint([10], (1, 0, 0), hold_from=200)
        if earlier:
            constraint.load_state_dict(earlier.state_dict())
        constraint.update(None, [[cost]] * 16, 100)
        found += constraint.multipliers.tolist()
    assert found == pytest.approx([0.4, 0.2, 0.2, 0.3, 0.3])


@pytest.mark.parametrize(("hold", "falls"), [(0, True), (0.5, False)])
def test_a_run_holds_its_multipliers_to_the_end(hold, falls, tmp_path):
    settings = {"env": "tests.toys:Spend", "steps": 4000, "warmup": 4000, "log_every": 200}
    settings |= {"cost_limit": 4, "multiplier_gains": (1, 0, 0), "multiplier_hold": hold}
    rows = metrics(small_run("sac-lag", tmp_path, **settings))
    changes = np.diff([row["train/multiplier"] for row in rows])
    assert changes[:9].min() < 0 and (changes[10:].min() < -1e-9) == falls


@pytest.mark.parametrize(("combine", "ahead"), [("mean", 2), ("max", 3)])
def test_the_cost_critics_target_by_hand(combine, ahead):
    env = make_env(lambda: toys.Constant(False))
    batch = env.rollout(2)
    batch["next", "cost"] = torch.full((2, 1), 0.5)
    specs = env.spaces.specs()
    costs = Critic(*specs, (4,), members=2)
    with torch.no_grad():
        costs.net[-1].weight.zero_()
        costs.net[-1].bias.view(-1).copy_(torch.tensor([1.0, 3.0]))
    parts = GaussianActor(*specs, (4,)), Critic(*specs, (4,)), costs, Constraint([1])
    loss = SACLagLoss(*parts, discount=0.9, cost_combine=combine)
    SoftUpdate(loss, tau=0.1)  # or TorchRL warns
    target = 0.5 + 0.9 * ahead
    assert loss(batch)["loss_cost"].item() == pytest.approx((1 - target) ** 2 + (3 - target) ** 2)


@pytest.mark.parametrize("frames", [100, 20_000])
def test_gradient_ascent_goes_by_frames_not_batches(frames):
    constraint = Constraint([25, 10])
    for _ in range(40_000 // frames):
        constraint.update(None, [[100, 5]], frames)
    assert constraint.multipliers == pytest.approx([0.07, 0])


@given(st.lists(st.lists(st.floats(0, 1e6), max_size=3)), st.sampled_from([0, 3]), st.booleans())
def test_multipliers_stay_finite_and_not_negative(batches, limit, relative):
    constraint = Constraint([limit], (1, 1, 1), 10, relative=relative)
    for costs in [[], [0], *batches]:
        constraint.update(None, [[cost] for cost in costs], 7)
        assert 0 <= constraint.multipliers[0] < np.inf and constraint.weights.isfinite().all()


@pytest.mark.parametrize("terminates", [False, True])
def test_the_cost_critic_bootstraps_through_time_limits_only(terminates):
    env = make_env(lambda: toys.Constant(terminates))
    batch = env.rollout(50, break_when_any_done=False)
    batch["next", "cost"] = batch["next", "reward"]
    specs = env.spaces.specs()
    critics = Critic(*specs, (16,)), Critic(*specs, (16,), members=1)
    loss = SACLagLoss(GaussianActor(*specs, (8,)), *critics, Constraint([1]), discount=0.9)
    optimizer = torch.optim.Adam(loss.cost_critic_params.values(True, True), 0.02)
    learner = TracedLearner(loss, optimizer, SoftUpdate(loss, tau=0.3), mode="traced")
    learner.update_many(batch.expand(400, 50))
    assert learner.update(batch)["cost_value"] == pytest.approx(
        1 / 0.28 if terminates else 10, abs=0.6
    )


SPEND = {"num_envs": 8, "discount": 0.5, "hidden": (16,), "log_every": 200, "cost_margin": 0}
ON_POLICY = {"steps": 24_000, "epochs": 2, "batch_size": 80, "lr": 3e-3, "steps_per_batch": 20}


def settled(run_dir, key="train/cost"):
    rows = [row[key] for row in metrics(run_dir) if key in row]
    return np.mean(rows[len(rows) * 2 // 3 :])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo-lag", ON_POLICY),
        ("ppo-lag", ON_POLICY | {"steps_per_batch": 80}),
        ("trpo-lag", ON_POLICY),
        (
            "sac-lag",
            {"steps": 8000, "warmup": 200, "lr": 3e-3, "polyak": 0.1, "learner": "compiled"},
        ),
    ],
)
def test_the_cost_settles_near_its_limit(algorithm, settings, tmp_path):
    small_run(algorithm, tmp_path, env="tests.toys:Spend", cost_limit=3, **SPEND | settings)
    assert settled(tmp_path) == pytest.approx(3, abs=0.6)


@pytest.mark.slow
def test_each_cost_has_its_own_limit(tmp_path):
    small_run(
        "ppo-lag", tmp_path, env="tests.toys:SpendTwice", cost_limit=(3, 7), **SPEND | ON_POLICY
    )
    found = [settled(tmp_path, f"train/cost_{index}") for index in range(2)]
    assert found == pytest.approx([3, 7], abs=0.8)


def test_the_summary_and_the_best_policy_respect_the_limit(tmp_path, capsys):
    settings = SPEND | ON_POLICY | {"env": "tests.toys:Spend", "steps": 3200, "eval_every": 320}
    # With no gains the limit steers nothing, and the policy passes it on its way to a cost of 10.
    small_run("ppo-lag", tmp_path / "a", cost_limit=7, multiplier_gains=(0, 0, 0), **settings)
    assert "limit of 7 was NOT held" in capsys.readouterr().out
    held = [row["eval/cost"] for row in metrics(tmp_path / "a") if row.get("eval/cost", 99) <= 7]
    assert 10 * load_policy(tmp_path / "a", best=True).act([0.0]) == pytest.approx(max(held))
    small_run("ppo-lag", tmp_path / "b", cost_limit=11, **settings | {"steps": 320})
    assert "limit of 11 was held" in capsys.readouterr().out
    small_run("ppo-lag", tmp_path / "c", cost_limit=0, record=True, **settings | {"steps": 320})
    assert EpisodicBuffer.open(tmp_path / "c")[:]["next", "cost"].shape == (320, 1)
    with pytest.raises(TdrlError, match="no best policy"):
        load_policy(tmp_path / "c", best=True)
