"""Our collector beside the stock one, and `CollectorState` with stock collectors."""

import pytest
import torch
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.envs import Compose, SerialEnv, Transform, TransformedEnv

from tdrl import make_env
from tdrl.collectors.local import CollectorState, make_collector
from tdrl.envs import ResetCost
from tdrl.files import tree_from_bytes, tree_to_bytes
from tdrl.modules import Explorer
from tests import masked_envs, stock_envs, toys
from tests.envs.test_foreign_batches import Lab
from tests.envs.test_vector import Pairs, Plain
from tests.helpers import same, small_config

pytestmark = pytest.mark.filterwarnings("ignore:.*VecNorm")


def ours(*transforms, name="CartPole-v1"):
    env = make_env(name, 1, num_envs=2, max_episode_steps=9)
    return TransformedEnv(env, Compose(*transforms)) if transforms else env


def straight_and_resumed(factory, failed=False, **options):
    """The third batch of one collector, and the first of another that has loaded its state."""
    first, second = (Collector(factory(), frames_per_batch=14, **options) for _ in range(2))
    batches, state, other = iter(first), CollectorState(first, None), CollectorState(second, None)
    for _ in range(2):
        next(batches)
    state.failed = failed
    other.load_state_dict(tree_from_bytes(tree_to_bytes(state.state_dict(), {})))
    results = []
    for each in (batches, iter(second)):
        torch.manual_seed(0)
        results.append(next(each))
    return *results, other.restarted


@pytest.mark.parametrize(
    "transforms",
    [
        lambda: [],
        lambda: [envs.RewardSum(), envs.StepCounter(5), envs.RewardScaling(0, 2)],
        lambda: [envs.CatFrames(3, dim=-1, in_keys=["observation"]), envs.RewardClipping(0, 0.5)],
        lambda: [envs.VecNormV2(["observation", "reward"])],
        lambda: [envs.VecNorm(["observation"]), envs.ObservationNorm(1.0, 2.0, ["observation"])],
        lambda: [ResetCost(3, max_steps=8)],
    ],
)
def test_ours_goes_on_exactly_under_known_transforms(transforms, caplog):
    straight, resumed, restarted = straight_and_resumed(lambda: ours(*transforms()))
    assert restarted == [] and not straight["is_init"][:, 0].all() and not caplog.messages
    assert same(straight, resumed)


def test_random_frames_are_not_played_again():
    def always_left(tensordict):
        return tensordict.set("action", torch.zeros(2, dtype=torch.long))

    options = {"policy": always_left, "init_random_frames": 28, "trust_policy": True}
    straight, resumed, _ = straight_and_resumed(ours, **options)
    assert same(straight, resumed) and not resumed["action"].any()


class Fading(Transform):
    """Its state is in no state_dict."""

    factor = 1.0

    def _step(self, tensordict, after):
        self.factor *= 0.9
        return after.set("reward", after["reward"] * self.factor)


@pytest.mark.parametrize(
    ("factory", "failed", "count", "reason"),
    [
        (lambda: ours(Fading(), envs.StepCounter()), False, 2, "Fading may remember"),
        (lambda: ours(envs.StepCounter()), True, 2, "2 of 2 envs."),
        (lambda: ours(envs.StepCounter(), name=toys.Unseeded), False, 2, "2 of 2 envs."),
        (stock_envs.dm_cartpole, False, 1, "1 of 1 envs."),
        (lambda: SerialEnv(2, stock_envs.stacked_and_scaled), False, 2, "2 of 2 envs."),
    ],
)
def test_otherwise_episodes_restart_and_it_is_told_once(factory, failed, count, reason, caplog):
    _, resumed, restarted = straight_and_resumed(factory, failed)
    assert restarted == list(range(count)) and not resumed["step_count"][..., 0, :].any()
    assert [reason in message for message in caplog.messages] == [True]


def test_statistics_outlive_a_restart():
    def factory():
        return TransformedEnv(stock_envs.gym_pendulum(), envs.VecNormV2(["observation"], decay=1))

    first, second = (Collector(factory(), frames_per_batch=50) for _ in range(2))
    next(iter(first))
    CollectorState(second, None).load_state_dict(CollectorState(first, None).state_dict())
    means = [each.env.transform.loc["observation"] for each in (first, second)]
    torch.testing.assert_close(*means, atol=0.1, rtol=0)


def collector_pair(algorithm, factory, compiles=False, **settings):
    """A stock collector and ours, each with an env and an explorer of its own."""

    def parts():
        torch.manual_seed(0)
        env = factory()
        config = small_config(algorithm, num_envs=env.batch_size[0], **settings)
        return env, config.resolved(env.spaces).build(env.spaces).explorer

    env, explorer = parts()
    options = {"track_traj_ids": False, "trust_policy": True}
    stock = Collector(env, explorer, frames_per_batch=7 * env.batch_size[0], **options)
    env, explorer = parts()
    if compiles:
        explorer.use_compiler()
    return stock, make_collector(env, explorer, 7)


def assert_same_batch(iterators, seed):
    batches = []
    for each in iterators:
        torch.manual_seed(seed)
        batches.append(next(each))
    torch.testing.assert_close(*(batch.to_dict() for batch in batches))
    assert batches[0].shape == batches[1].shape and batches[0].names == batches[1].names
    return batches[1]


def short(name, **options):
    return lambda: make_env(name, 1, num_envs=3, max_episode_steps=5, **options)


KINDS = {
    "repeat": ("sac", short("Pendulum-v1", action_repeat=2), {"correlated_noise": True}),
    "costs": ("ppo", short(toys.Spend), {}),
    "masks": ("dqn", short(masked_envs.Doors), {}),
    "memory": ("ppo", short("CartPole-v1"), {"recurrent": "lstm"}),
    "agents": ("ppo", lambda: make_env(Pairs(), 1), {}),
    "steps spent on resets": ("ddpg", lambda: make_env(Plain(), 1), {}),
    "no final observations": ("ppo", lambda: make_env(Lab(), 1), {}),
}


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_our_batches_are_those_of_the_stock_collector(kind, compiles):
    algorithm, factory, settings = KINDS[kind]
    pair = collector_pair(algorithm, factory, compiles, **settings)
    iterators = [iter(each) for each in pair]
    for seed in range(3):
        assert_same_batch(iterators, seed)
    if compiles:
        assert pair[1].policy._compiled._function.reason is None


def test_ours_keeps_the_collectors_contract():
    pair = collector_pair("td3", short("Pendulum-v1"))
    iterators, calls = [iter(each) for each in pair], []
    assert_same_batch(iterators, 0).exclude(("next", "reward"), inplace=True).share_memory_()
    changes = [
        lambda collector: collector.reset(index=[1]),
        lambda collector: setattr(collector, "postproc", lambda batch: batch.exclude("action")),
        lambda collector: setattr(collector, "pre_collect_hook", lambda: calls.append(1)),
        lambda collector: setattr(collector, "init_random_frames", 100),
        lambda collector: collector.reset(),
        lambda collector: setattr(collector, "exploration_type", envs.ExplorationType.MODE),
        lambda collector: collector.policy.register_forward_hook(lambda *_: calls.append(1)),
    ]
    for seed, change in enumerate(changes):
        for collector in pair:
            change(collector)
        assert_same_batch(iterators, seed)
    assert len(calls) == 2 * (5 + 7)


@pytest.mark.parametrize("patched", ["explorer's class", "env", "env's class"])
def test_a_patched_step_is_called(patched, monkeypatch):
    collector, calls = collector_pair("td3", short("Pendulum-v1"))[1], []
    owner, name = {
        "explorer's class": (Explorer, "forward"),
        "env": (collector.env, "step_and_maybe_reset"),
        "env's class": (type(collector.env), "step_and_maybe_reset"),
    }[patched]
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *inputs: calls.append(1) or plain(*inputs))
    next(iter(collector))
    assert len(calls) == 7


def test_what_a_hook_changes_within_a_batch_is_followed():
    pair = collector_pair("td3", short("Pendulum-v1"), compiles=True)
    for collector in pair:
        collector.policy.register_forward_hook(lambda self, *_: setattr(self.strategy, "std", 0))
    assert_same_batch([iter(each) for each in pair], 0)


def test_a_strategy_with_nested_keys_is_collected_too():
    class Nested(torch.nn.Module):
        extra_keys = (("own", "began"),)

        def forward(self, actor, observation, is_init, step):
            return actor.best_action(observation), is_init

    explorer = collector_pair("td3", short("Pendulum-v1"))[0].policy
    explorer.strategy = Nested()
    batch = next(iter(make_collector(short("Pendulum-v1")(), explorer, 7)))
    assert batch["own", "began"].equal(batch["is_init"]) and batch["is_init"].sum() == 6
