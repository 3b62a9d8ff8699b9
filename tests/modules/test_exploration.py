"""The `Explorer`: exploration types, replaced parts and compiled acting."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type

from tdrl import make_env
from tdrl.collectors import make_collector
from tdrl.modules import (
    CorrelatedNoise,
    DeterministicActor,
    DistributionSampling,
    EpsilonGreedy,
    Explorer,
    GaussianActor,
    GaussianNoise,
    NormalActor,
    Policy,
    PolicySampling,
    QNetwork,
)
from tdrl.tracing.function import CompiledFunction

PARTS = {
    "sac": ("Pendulum-v1", GaussianActor, PolicySampling),
    "td3": ("Pendulum-v1", DeterministicActor, lambda: GaussianNoise(0.3)),
    "ppo": ("Pendulum-v1", NormalActor, DistributionSampling),
    "dqn": ("Acrobot-v1", QNetwork, lambda: EpsilonGreedy(0.3, 0.3, 1)),
}


def build(kind):
    name, network, strategy = PARTS[kind]
    env = make_env(name, 0, num_envs=32)
    policy = Policy(env.spaces, network(*env.spaces.specs(), (8,)), normalize=True)
    policy.observe(env.rollout(3))
    return env, Explorer(policy, strategy())


def act(explorer, start):
    torch.manual_seed(1)
    return explorer(start.clone()).select(*explorer.out_keys)


def compiled_runs(monkeypatch):
    """Return a list that grows with each call that compiled code answers."""
    runs, call = [], CompiledFunction.on_arrays

    def counted(self, arrays):
        runs.extend([1] if self.reason is None else [])
        return call(self, arrays)

    monkeypatch.setattr(CompiledFunction, "on_arrays", counted)
    return runs


@pytest.mark.parametrize("kind", PARTS)
def test_it_explores_unless_told_not_to(kind):
    env, explorer = build(kind)
    start = env.reset()
    best, bare = explorer.policy(start.clone())["action"], act(explorer, start)["action"]
    assert not bare.equal(best)
    with set_exploration_type(ExplorationType.RANDOM):
        assert act(explorer, start)["action"].equal(bare)
    explorer.use_compiler()
    for explorer.warming_up in (True, False):
        for mode in (ExplorationType.DETERMINISTIC, ExplorationType.MODE, ExplorationType.MEAN):
            with set_exploration_type(mode):
                torch.testing.assert_close(act(explorer, start)["action"], best)


@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
def test_a_collector_sets_the_type(mode):
    env, explorer = build("ppo")
    steps = next(iter(Collector(env, explorer, frames_per_batch=64, exploration_type=mode)))
    best = explorer.policy(steps.clone())["action"]
    assert torch.allclose(steps["action"], best) == (mode == ExplorationType.DETERMINISTIC)
    network = explorer.policy.module
    distribution = network.actor.distribution(network.normalizer(steps["observation"]))
    torch.testing.assert_close(steps["action_log_prob"], distribution.log_prob(steps["sample"]))


class Clock(nn.Module):
    extra_keys = ("began",)

    def forward(self, actor, observation, is_init, step):
        return torch.full((len(observation), 1), step / 10), is_init


def test_a_replaced_strategy_acts_and_its_keys_are_declared():
    env, explorer = build("sac")
    explorer.use_compiler()
    act(explorer, env.reset())
    explorer.strategy, explorer.step = Clock(), 7
    assert explorer.out_keys == ["action", "began"]
    for _ in range(2):
        outputs = act(explorer, env.reset())
        assert (outputs["action"] == 0.7).all() and outputs["began"].all()


def new_data(network):
    for weight in network.parameters():
        weight.data = torch.randn_like(weight)


def new_actor(network):
    network.actor = copy.deepcopy(network.actor)
    network.actor.net[2].weight.data.normal_()


def new_layer(network):
    network.actor.net[1] = nn.Softsign()
    network.actor.net[0].weight.data *= 9


CHANGES = [
    lambda network: network.actor.net[2].weight.data.normal_(),
    new_data,
    new_actor,
    new_layer,
    lambda network: setattr(network.actor.net[0], "bias", nn.Parameter(torch.randn(8) * 5)),
    lambda network: setattr(network, "normalizer", nn.Identity()),
    lambda network: network.actor.net[0].register_forward_hook(lambda _, x, y: -y),
    lambda network: network.normalizer.register_forward_hook(lambda _, x, y: -y),
]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["sac", "td3", "dqn"])
def test_compiled_acting_follows_every_change(kind, change, monkeypatch):
    env, plain = build(kind)
    compiled, start = Explorer(plain.policy, plain.strategy), env.reset()
    compiled.use_compiler()
    before = act(compiled, start)
    runs = compiled_runs(monkeypatch)
    torch.testing.assert_close(act(compiled, start), act(plain, start))
    assert runs == [1]
    change(plain.policy.module)
    assert not act(plain, start)["action"].equal(before["action"])
    for _ in range(3):
        torch.testing.assert_close(act(compiled, start), act(plain, start))
    if change in CHANGES[:3]:
        assert len(runs) >= 3
    torch.testing.assert_close(act(copy.deepcopy(compiled), start), act(plain, start))


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.parametrize("first_std", [None, 0.3])
def test_compiled_acting_has_the_same_correlated_noise(first_std, monkeypatch):
    env, explorer = build("sac")
    plain, compiled = (Explorer(explorer.policy, CorrelatedNoise(first_std)) for _ in range(2))
    compiled.use_compiler()
    start, runs = env.reset(), compiled_runs(monkeypatch)
    for step in range(8):
        start["is_init"] = torch.rand(32, 1) < 0.3
        if step == 4:
            plain.strategy.std = compiled.strategy.std = 0.05
        if step == 6:
            new_actor(plain.policy.module)
        torch.testing.assert_close(act(compiled, start), act(plain, start))
    assert len(runs) >= 8


@pytest.mark.parametrize("change", CHANGES[1:4])
def test_a_collector_follows_changes_between_its_batches(change):
    env, explorer = build("dqn")
    explorer.strategy = EpsilonGreedy(0, 0, 1)
    explorer.use_compiler()
    batches = iter(make_collector(env, explorer, 3))
    for _ in range(2):
        steps = next(batches)
        assert steps["action"].equal(explorer.policy(steps.clone())["action"])
        change(explorer.policy.module)
        assert act(explorer, steps[:, 0])["action"].equal(
            explorer.policy(steps[:, 0].clone())["action"]
        )
        change(explorer.policy.module)


@pytest.mark.parametrize("hooked", ["strategy", "layer"])
def test_a_hook_gets_inputs_that_are_whole_and_its_own(hooked):
    env, explorer = build("td3")
    explorer.policy.module.normalizer, explorer.step, seen = nn.Identity(), 12, []
    module = explorer.strategy if hooked == "strategy" else explorer.policy.module.actor.net[0]
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    explorer.use_compiler()
    collector = make_collector(env, explorer, 3)
    seen.clear()
    steps = next(iter(collector))
    assert len(seen) == 3
    for inputs, step in zip(seen, steps.unbind(1), strict=True):
        if hooked == "strategy":
            _, *inputs, is_init, count = inputs
            assert is_init.equal(step["is_init"]) and count == 12
        assert inputs[0].equal(step["observation"])


def test_dropout_that_is_added_later_rests(monkeypatch):
    env, plain = build("td3")
    compiled, start = Explorer(plain.policy, plain.strategy), env.reset()
    compiled.use_compiler()
    act(compiled, start)
    plain.policy.module.actor.net[1] = dropout = nn.Dropout(0.5)
    runs = compiled_runs(monkeypatch)
    torch.testing.assert_close(act(compiled, start), act(plain, start))
    assert runs and dropout.training


def test_the_compiled_chance_of_a_random_action_falls_with_the_step(monkeypatch):
    env, explorer = build("dqn")
    explorer.strategy, runs = EpsilonGreedy(1, 0, 100), compiled_runs(monkeypatch)
    explorer.use_compiler()
    start, shares = env.reset(), []
    best = explorer.policy(start.clone())["action"]
    for explorer.step in (0, 50, 100, 1000):
        actions = torch.stack([explorer(start.clone())["action"] for _ in range(40)])
        shares.append((actions != best).float().mean().item())
    assert shares == pytest.approx([2 / 3, 1 / 3, 0, 0], abs=0.04)  # of three actions
    assert len(runs) == 160


def test_an_env_without_is_init_is_acted_on_compiled(monkeypatch):
    env, plain = build("ppo")
    compiled, start = Explorer(plain.policy, plain.strategy), env.reset().select("observation")
    compiled.use_compiler()
    runs = compiled_runs(monkeypatch)
    torch.testing.assert_close(act(compiled, start), act(plain, start))
    assert runs == [1]
