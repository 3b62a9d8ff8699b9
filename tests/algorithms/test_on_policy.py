"""Advantages, the on-policy losses and learners, and the loop's rollouts."""

import copy
import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.distributions import kl_divergence
from torch.nn.utils import parameters_to_vector
from torchrl.collectors import Collector
from torchrl.objectives.value.functional import generalized_advantage_estimate

from tdrl import EpisodicBuffer, TracedLearner, load_policy, make_env
from tdrl.agents import JoinedBatches
from tdrl.functional import conjugate_gradient
from tdrl.learners import EpochLearner, TrustRegionLearner
from tdrl.modules import (
    CategoricalActor,
    DistributionSampling,
    Explorer,
    NormalActor,
    Policy,
    StateValues,
)
from tdrl.objectives import A2CLoss, Advantages, Constraint, PPOLoss, ReturnScale, TRPOLoss
from tdrl.observers.tracking import ConstraintObserver
from tdrl.training import Rollouts, RunConfig, WholeEpisodes
from tests import toys
from tests.helpers import episode, metrics, small_run


def networks(discrete=False, hidden=(3,)):
    spaces = make_env(toys.DiscreteReach if discrete else toys.Reach).spaces
    actor = (CategoricalActor if discrete else NormalActor)(*spaces.specs(), hidden)
    for parameter in actor.parameters():
        parameter.data.normal_(std=0.5)
    return actor, StateValues(spaces.observation_spec(), hidden)


@torch.no_grad()
def sampled(actor, rows=64):
    observation = torch.randn(rows, 1, dtype=next(actor.parameters()).dtype)
    sample, log_prob = actor.sample(observation)
    entries = {"observation": observation, "sample": sample, "action_log_prob": log_prob}
    extras = {key: torch.randn_like(observation) for key in ("advantage", "value_target")}
    return TensorDict(entries | extras, [rows])


def test_advantages_do_not_leak_across_a_time_limit():
    rollout = torch.cat([episode(1, 3, rewards=[0] * 3), episode(100, 2, "open", rewards=[0] * 2)])
    estimate = Advantages(lambda observation: observation[..., :1], 1.0, 0.9, normalize=False)
    assert estimate(rollout)["advantage"].abs().max() == 0


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("truncated", [1.0625, 0.25, 1]), ("terminated", [0.96875, -0.125, -0.5])],
)
def test_advantages_by_hand(ending, expected):
    # Values 0, 1, 2, 3 and rewards 0.5, 0, 1.5 give errors 1, 0, and 1 or -0.5.
    rollout = episode(0, 3, ending, rewards=[0.5, 0, 1.5])
    Advantages(lambda observation: observation[..., 1:], 0.5, 0.5, normalize=False)(rollout)
    assert rollout["advantage"].flatten().tolist() == expected
    assert rollout["value_target"].flatten().tolist() == [a + v for v, a in enumerate(expected)]


def test_the_return_scale_is_the_deviation_of_discounted_sums():
    scale = ReturnScale(0.5)
    steps = torch.cat([episode(0, 3, rewards=[4, 0, 1]), episode(1, 1, rewards=[8])])
    scale.observe(steps[:2])
    scale.observe(steps[2:])
    assert scale.deviation == pytest.approx([np.std([4, 2, 2, 8])])


@pytest.mark.parametrize("kind", ["ranks", "workers"])
@pytest.mark.parametrize("user", ["rollouts", "constraint"])
def test_each_stream_has_discounted_sums_of_its_own(kind, user):
    streams = [episode(0, 2, rewards=[4, 0])[None], episode(1, 2, rewards=[8, 2])[None]]
    for worker, steps in enumerate(streams if kind == "workers" else []):
        labels = {"source": torch.full((1, 2), worker), "policy_lag": torch.zeros(1, 2)}
        steps["collector"] = labels
    state = ReturnScale(0.5).state_dict()
    for t in range(2):
        (scale := ReturnScale(0.5)).load_state_dict(state)
        batches = [steps[:, t : t + 1] for steps in streams]
        for together in [batches] if kind == "ranks" else [[batch] for batch in batches]:
            if user == "rollouts":
                Rollouts(scale=scale)(together[0], together)
                continue
            episodes = SimpleNamespace(latest_costs=[[]] * len(together))
            run = Mock(latest_batches=together, config=RunConfig(), agent=None)
            ConstraintObserver(Constraint([1], scale=scale), episodes).on_batch(run, together[0])
        state = scale.state_dict()
    assert scale.deviation == pytest.approx([np.std([4, 2, 8, 6])])


@pytest.mark.parametrize("discrete", [False, True])
def test_samples_follow_the_distribution(discrete):
    actor, observation = networks(discrete)[0], torch.ones(20_000, 1)
    sample, log_prob = actor.sample(observation)
    distribution = actor.distribution(observation)
    torch.testing.assert_close(log_prob, distribution.log_prob(sample), atol=1e-4, rtol=0)
    assert -log_prob.mean().item() == pytest.approx(distribution.entropy()[0].item(), abs=0.03)


def test_ppo_and_a2c_by_hand():
    actor, critic = networks()
    batch = sampled(actor, 4)
    log_prob = batch["action_log_prob"]
    batch["action_log_prob"] = log_prob - torch.tensor([1.5, 1.5, 0.5, 0.5]).log()
    batch["advantage"] = torch.tensor([[1.0], [-1], [1], [-1]])
    batch["value_target"] = critic(batch["observation"]).detach() + 3
    entropy = (actor.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum().item()
    for kind, objective in (
        (PPOLoss, -(1.2 - 1.5 + 0.5 - 0.8) / 4),
        (A2CLoss, -(log_prob * batch["advantage"][:, 0]).mean().item()),
    ):
        terms = kind(actor, critic, entropy_weight=0.1, critic_weight=0.5)(batch)
        found = [terms[f"loss_{name}"].item() for name in ("objective", "critic", "entropy")]
        assert found == pytest.approx([objective, 4.5, -0.1 * entropy], abs=1e-5)


@pytest.mark.parametrize("kind", [PPOLoss, A2CLoss])
@pytest.mark.parametrize("discrete", [False, True])
def test_the_traced_update_is_the_eager_one(kind, discrete):
    first = networks(discrete)
    batch, weights = sampled(first[0]), []
    for mode, parts in (("traced", copy.deepcopy(first)), ("eager", first)):
        loss = kind(*parts, entropy_weight=0.1)
        optimizer = torch.optim.Adam(loss.parameters(), 0.01)
        learner = TracedLearner(loss, optimizer, mode=mode, max_grad_norm=0.5)
        learner.update_many(batch.reshape(4, 16))
        assert learner.mode == mode
        weights.append(parameters_to_vector(loss.parameters()))
    torch.testing.assert_close(*weights)


def test_large_rows_are_shuffled_a_few_minibatches_at_a_time():
    class Recorder:
        loss = optimizer = None

        def update_many(self, batches):
            seen.append(batches["number"].flatten().tolist())
            return {"mean": batches["number"].mean().item()}

    seen, pixels = [], torch.zeros((), dtype=torch.uint8).expand(10, 2_000_000)
    rollout = TensorDict(number=torch.arange(10.0), pixels=pixels, batch_size=[10])
    learner = EpochLearner(Recorder(), lambda rollout: rollout, epochs=1, batch_size=2)
    assert learner.learn(rollout) == pytest.approx({"mean": 4.5})
    assert list(map(len, seen)) == [4, 4, 2]
    assert sorted(number for block in seen for number in block) == list(range(10))


def test_a_rollout_of_one_batch_copies_all_but_its_images():
    steps = TensorDict(pixels=torch.zeros(2, 3, 1), reward=torch.zeros(2, 3, 1), batch_size=[2, 3])
    batch = steps.clone().set("next", steps)
    rollout = JoinedBatches(1, shared=["pixels"])(batch)
    batch.add_(1)
    means = {key: value.mean().item() for key, value in rollout.items(True, True)}
    assert means == {"pixels": 1, "reward": 0, ("next", "pixels"): 1, ("next", "reward"): 0}


def test_each_pass_takes_each_row_once():
    class Recorder:
        loss = optimizer = None

        def update_many(self, batches):
            seen.append(batches["observation"].flatten().tolist())
            assert batches.shape == (4, 16)
            return {}

    seen, batch = [], sampled(networks()[0])
    EpochLearner(Recorder(), lambda rollout: rollout, epochs=3, batch_size=16).learn(batch)
    assert len({tuple(rows) for rows in seen}) == 3
    assert all(sorted(rows) == sorted(batch["observation"].flatten().tolist()) for rows in seen)


@given(st.integers(1, 8), st.integers(0, 999))
def test_conjugate_gradient_solves(size, seed):
    torch.manual_seed(seed)
    root, b = torch.randn(size, size).double(), torch.randn(size).double()
    matrix = root @ root.T + torch.eye(size)
    found = conjugate_gradient(matrix.mv, b, 2 * size)
    torch.testing.assert_close(found, torch.linalg.solve(matrix, b), atol=1e-5, rtol=0)


def trust_region(actor, critic, **options):
    loss = TRPOLoss(actor, critic)
    fit = TracedLearner(loss.critic_loss, torch.optim.Adam(critic.parameters()), mode="eager")
    return TrustRegionLearner(loss, EpochLearner(fit, Advantages(critic)), **options)


@pytest.mark.parametrize("discrete", [False, True])
def test_trpos_step_matches_an_explicit_fisher_matrix(discrete):
    actor, critic = (network.double() for network in networks(discrete))
    batch, parameters = sampled(actor, 16), list(actor.parameters())

    def slope(scalar):
        parts = torch.autograd.grad(scalar, parameters, retain_graph=True, materialize_grads=True)
        return parameters_to_vector([part.contiguous() for part in parts])

    # The closed forms: sum of p * score * score', and J' diag(1 / std^2) J plus 2 per log std.
    outputs, fisher = actor.net(batch["observation"]), 0
    for row in outputs:
        if discrete:
            terms = [(log_p.exp(), slope(log_p)) for log_p in row.log_softmax(-1)]
        else:
            terms = [((-2 * s).exp(), slope(m)) for m, s in zip(row, actor.log_std, strict=True)]
            terms += [(2, slope(s)) for s in actor.log_std]
        fisher += sum(weight * torch.outer(v, v) for weight, v in terms).detach() / len(outputs)
    log_prob = actor.distribution(batch["observation"]).log_prob(batch["sample"])
    gradient = slope((log_prob * batch["advantage"][:, 0]).mean())
    damped = fisher + 0.1 * torch.eye(len(fisher))
    direction = torch.linalg.solve(damped, gradient)
    expected = direction * (2 * 0.01 / (direction @ damped @ direction)).sqrt()

    before = parameters_to_vector(parameters)
    fraction = trust_region(actor, critic, cg_steps=60).step(batch)["step_fraction"]
    assert fraction >= 0.8
    step = parameters_to_vector(parameters) - before
    torch.testing.assert_close(step, fraction * expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("discrete", [False, True])
def test_trpos_compiled_steps_are_the_eager_ones(discrete, monkeypatch):
    monkeypatch.setattr("tdrl.learners.trust_region._ROWS", 16)
    actor, critic = networks(discrete)
    twin = copy.deepcopy(actor)
    eager, compiled = trust_region(twin, critic), trust_region(actor, critic, compiled=True)
    for rows in (40, 7, 32):  # the last part is seldom full
        batch = sampled(twin, rows)
        assert eager.step(batch)["step_fraction"] == compiled.step(batch)["step_fraction"] > 0
        ours, theirs = (parameters_to_vector(each.parameters()) for each in (actor, twin))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert [function.reason for function in compiled._fisher._compiled.values()] == [None]


@given(st.booleans(), st.floats(1e-3, 5), st.sampled_from([1e-4, 0.1]), st.integers(0, 999))
def test_trpo_never_exceeds_its_bound(discrete, max_kl, damping, seed):
    torch.manual_seed(seed)
    actor, critic = networks(discrete)
    batch, old = sampled(actor), copy.deepcopy(actor)
    outcome = trust_region(actor, critic, max_kl=max_kl, damping=damping, backtracks=2).step(batch)
    kl = kl_divergence(*(a.distribution(batch["observation"]) for a in (old, actor))).mean()
    assert kl <= max_kl
    if not outcome["step_fraction"]:
        assert parameters_to_vector(actor.parameters()).equal(
            parameters_to_vector(old.parameters())
        )


def test_whole_episodes_are_whole_and_none_is_lost():
    env, gather = make_env(toys.counters(3, 5, 7), num_envs=3), WholeEpisodes(4)
    rollouts = [gather(batch) for batch in Collector(env, frames_per_batch=6, total_frames=126)]
    rollouts = [rollout for rollout in rollouts if rollout is not None]
    assert all(r["next", "done"].sum() >= 4 and r["next", "done"][-1] for r in rollouts)
    rows = torch.cat(rollouts)["observation"]
    for number, length in enumerate((3, 5, 7)):
        own = rows[rows[:, 0] == number]
        assert (own[:, 1] * length + own[:, 2]).tolist() == list(range(len(own)))
        assert len(own) >= 35


def test_ppo_learns_in_a_bare_torchrl_loop():
    env = make_env(toys.Spend, num_envs=8)
    actor, critic = NormalActor(*env.spaces.specs(), (8,)), StateValues(env.observation_spec, (8,))
    policy, loss = Policy(env.spaces, actor), PPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), 0.05)
    explorer = Explorer(policy, DistributionSampling())
    for rollout in Collector(env, explorer, frames_per_batch=160, total_frames=3200):
        terms = loss(Advantages(critic, 0.5)(rollout).reshape(-1))
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"]).backward()
        optimizer.step()
    assert policy.act([0.0]) > 0.9


TOY = {"steps": 6000, "num_envs": 16, "steps_per_batch": 16, "discount": 0.8, "eval_episodes": 20}
LEARNERS = {
    "ppo": {"lr": 3e-3, "epochs": 4, "batch_size": 64},
    "ppo episodes": {"lr": 3e-3, "epochs": 4, "batch_size": 64, "episodes_per_batch": 32},
    "a2c": {"lr": 1e-2, "batch_size": None, "steps_per_batch": 8},
    "trpo": {"max_kl": 0.05, "epochs": 2, "batch_size": 64},
}


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Reach", "DiscreteReach"])
@pytest.mark.parametrize("name", LEARNERS)
def test_learns_to_reach(name, env, tmp_path):
    small_run(name.split()[0], tmp_path, env=f"tests.toys:{env}", **TOY | LEARNERS[name])
    # The best is about -1.1, pacing over the origin about -2.3, and a random policy -6.
    assert metrics(tmp_path)[-1]["eval/return"] > (-2.6 if name == "a2c" else -1.8)
    policy = load_policy(tmp_path)
    assert np.ravel(policy.act([1000.8]))[0] < np.ravel(policy.act([999.2]))[0]


def test_recorded_rollouts_serve_an_off_policy_run(tmp_path):
    settings = {"env": "tests.toys:Reach", "num_envs": 4, "steps_per_batch": 16, "learner": "eager"}
    recorded = small_run("ppo", tmp_path / "ppo", steps=128, record=True, initial_std=3, **settings)
    actions = EpisodicBuffer.open(recorded)[:]["action"]
    assert actions.amin(0).tolist() == [0, -2] and actions.amax(0).tolist() == [5, -1]
    small_run("sac", tmp_path / "sac", steps=64, buffer=recorded, warmup=128, **settings)
    assert len(EpisodicBuffer.open(tmp_path / "sac")) == 192


def test_trpos_bound_can_fall_over_the_run(tmp_path):
    settings = {"env": "tests.toys:Reach", "num_envs": 4, "steps_per_batch": 25, "log_every": 100}
    rows = metrics(small_run("trpo", tmp_path, steps=1000, anneal_kl=True, **settings))
    shares = [row["train/kl"] / (0.02 * (1 - index / 10)) for index, row in enumerate(rows)]
    assert len(shares) == 10
    assert 0.3 < np.median(shares) <= max(shares) <= 1


@pytest.mark.parametrize("compiles", [False, True])
def test_advantages_are_torchrls_and_follow_the_critic(compiles):
    torch.manual_seed(0)
    critic = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    path, done = torch.randn(3, 201, 3), torch.rand(3, 200, 1) < 0.05
    after = {"observation": path[:, 1:] + done, "reward": torch.randn(3, 200, 1), "done": done}
    after["terminated"] = done & (torch.rand(3, 200, 1) < 0.5)
    steps = TensorDict({"observation": path[:, :-1], "next": after}, [3, 200])
    estimate = Advantages(critic, 0.9, 0.8, normalize=False)
    if compiles:
        estimate.use_compiler()
    for _ in range(2):
        found = estimate(steps.clone())
        with torch.no_grad():
            values = [critic[2](critic[0](x)) for x in (path[:, :-1], after["observation"])]
        outcomes = after["reward"], done, after["terminated"]
        expected = generalized_advantage_estimate(0.9, 0.8, *values, *outcomes)
        torch.testing.assert_close((found["advantage"], found["value_target"]), expected)
        critic[0].weight.data = torch.randn(8, 3) / 2
