"""`RabbitMQCollector` by the contract of TorchRL's `BaseCollector`, through a real broker."""

import copy
import itertools
import json
import os
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import EnvCreator, GymEnv, InitTracker, RewardSum, StepCounter, TransformedEnv
from torchrl.modules import LSTMModule

from tdrl import EpisodicBuffer, make_env
from tdrl.collectors import RabbitMQCollector
from tdrl.collectors.rabbitmq.factories import importable_name
from tdrl.errors import BrokerError
from tdrl.modules import Explorer
from tests import toys
from tests.distributed import TAGGED, constant_policy, explorer, url_of, worker_thread

HERE = "tests.collectors.test_contract"


def stock_env(steps=7):
    env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(steps))
    return env.append_transform(RewardSum())


def our_env_transformed():
    env = TransformedEnv(make_env("Pendulum-v1", num_envs=2), StepCounter(7))
    return env.append_transform(RewardSum())


def linear_policy():
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])


def collect(broker, env=TAGGED, policy=None, **options):
    options = {"broker": url_of(broker), "frames_per_batch": 10, "timeout": 60, **options}
    return RabbitMQCollector(env, policy, **options)


def fresh(collector):
    """The next batch that was collected with the newest weights."""
    return next(batch for batch in collector if not batch["collector", "policy_lag"].any())


@pytest.mark.parametrize(
    ("env", "policy", "own", "envs"),
    [
        (stock_env, linear_policy, {"env": f"{HERE}:stock_env"}, 1),
        (f"{HERE}:stock_env", partial(explorer, "Pendulum-v1"), {"env": f"{HERE}:stock_env"}, 2),
        (partial(stock_env, steps=7), linear_policy, {"env": stock_env}, 2),
        (lambda: our_env_transformed(), partial(explorer, "Pendulum-v1"), None, 2),
        (EnvCreator(lambda: stock_env()), linear_policy, None, 1),
    ],
    ids=["function", "name", "partial", "lambda", "creator"],
)
def test_a_factorys_transforms_arrive_in_the_batches(broker, tmp_path, env, policy, own, envs):
    policy, buffer = policy(), EpisodicBuffer(tmp_path, 1000, drop=["is_init"])
    with collect(broker, env, policy, num_envs=envs, workers=int(own is None)) as collector:
        if own is not None:
            factory = None if isinstance(policy, Explorer) else linear_policy
            kwargs = getattr(env, "keywords", None)
            worker_thread(url_of(broker), collector.name, policy=factory, env_kwargs=kwargs, **own)
        for batch in itertools.islice(collector, 3):
            assert batch.shape == (envs, 10 // envs)
            buffer.extend(batch)
    first = buffer.episodes()[0]
    assert first["step_count"][:, 0].tolist() == list(range(7))
    torch.testing.assert_close(first["next", "episode_reward"], first["next", "reward"].cumsum(0))
    if not isinstance(policy, Explorer):
        torch.testing.assert_close(first["action"], policy.module(first["observation"]).detach())


@pytest.mark.slow
def test_local_workers_import_a_partial_and_a_stock_policys_factory(broker):
    env = partial(stock_env, steps=3)
    assert importable_name(env) == (f"{HERE}:stock_env", {"steps": 3})
    with collect(broker, env, policy_factory=linear_policy, workers=1, timeout=200) as collector:
        batch = collector.next()[0]
    assert batch["step_count"][:4, 0].tolist() == [0, 1, 2, 0]
    expected = collector.policy.module(batch["observation"]).detach()
    torch.testing.assert_close(batch["action"], expected)


def test_a_gymnasium_class_is_adapted_as_its_name_would_be(broker):
    with collect(broker, toys.Tagged, explorer()) as collector:
        worker_thread(url_of(broker), collector.name)
        assert collector.next()["observation"][0, :, 2].tolist() == [*range(7), 0, 1, 2]


def test_a_stock_recurrent_policy_carries_its_state(broker):
    memory = LSTMModule(input_size=3, hidden_size=2, in_key="observation", out_key="features")
    policy = TensorDictSequential(memory, TensorDictModule(nn.Linear(2, 1), "features", "action"))

    def build():
        env = stock_env().append_transform(InitTracker())
        return env.append_transform(memory.make_tensordict_primer())

    with collect(broker, build, policy, workers=1) as collector:
        batch = collector.next()[0]
    assert batch["recurrent_state_h"][1:7].equal(batch["next", "recurrent_state_h"][:6])
    assert batch["recurrent_state_h"][6].any() and not batch["recurrent_state_h"][7].any()


class Push(nn.Module):
    """A user's strategy, with a learned part, a scheduled number and a counter of its own."""

    def __init__(self):
        super().__init__()
        self.offset, self.scale, self.calls = nn.Parameter(torch.zeros(1)), 1.0, 0

    def forward(self, actor, observation, is_init, step):
        self.calls += 1
        return (self.offset * self.scale + self.calls * 1e-4).expand(len(observation), 1).clone()


def test_forked_workers_take_a_users_strategy_and_end_with_the_collector(broker):
    policy = Explorer(explorer().policy, Push())
    with collect(broker, TAGGED, policy, workers=2) as collector:
        while "frames_1" not in collector.metrics():
            collector.next()
        forks = list(collector._workers._forks)
        policy.strategy.offset.data.fill_(20)
        policy.strategy.scale = 0.5
        collector.update_policy_weights_()
        actions = fresh(collector)["action"]
    assert actions.max() < 11 and actions.min() > 10.001
    for pid in forks:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_without_fork_a_closure_is_refused(broker, monkeypatch):
    monkeypatch.setattr("tdrl.collectors.rabbitmq.collector.CAN_FORK", False)
    with pytest.raises(BrokerError, match="import the env here"):
        collect(broker, lambda: toys.Tagged(), explorer(), workers=1)
    with pytest.raises(BrokerError, match="import the policy_factory here"):
        collect(broker, TAGGED, constant_policy(), workers=1)


def test_a_remote_worker_needs_the_factory_from_its_own_user(broker):
    def refusal(env):
        return str(worker_thread(url_of(broker), collector.name, env=env).exception(60))

    with collect(broker, lambda: stock_env(), linear_policy()) as collector:
        collector.start()
        assert "imports nothing that a message names" in refusal(None)
        assert "other observations" in refusal(lambda: GymEnv("Pendulum-v1"))


@pytest.mark.parametrize("ours", [True, False])
def test_given_weights_reach_the_workers_and_leave_the_policy_alone(broker, ours):
    policy = explorer() if ours else linear_policy()
    parts = [lambda p: p, lambda p: p.policy, lambda p: p.policy.module.actor][: 1 + 2 * ours]
    forms = [lambda part: part, TensorDict.from_module, lambda part: part.state_dict()]
    with collect(broker, TAGGED, policy, frames_per_batch=2) as collector:
        worker_thread(url_of(broker), collector.name, policy=None if ours else linear_policy)
        before = copy.deepcopy(policy.state_dict())
        if ours:
            policy.strategy.std = 0
        for part, form in itertools.product(parts, forms):
            other = explorer() if ours else linear_policy()
            for weight in other.parameters():
                weight.data.normal_(std=0.3)
            collector.update_policy_weights_(form(part(other)))
            batch = fresh(collector)
            expected = (other.policy if ours else other)(batch.select("observation"))["action"]
            torch.testing.assert_close(batch["action"], expected.detach())
    assert all(value.equal(before[name]) for name, value in policy.state_dict().items())


def test_hooks_postproc_length_and_state(broker):
    events = []
    options = {
        "total_frames": 25,
        "pre_collect_hook": lambda: events.append("pre"),
        "postproc": lambda batch: batch.set("mark", torch.ones(batch.shape)).reshape(-1),
        "post_collect_hook": lambda batch: events.append(int(batch["mark"].sum())),
    }
    collector = collect(broker, policy=explorer(), **options)
    worker = worker_thread(url_of(broker), collector.name)
    assert len(collector) == 3 and collector.next().shape == (10,)
    state = collector.state_dict()
    saved = json.dumps(state)
    collector.acknowledge()
    collector.suspend()

    collector = collect(broker, policy=explorer(), **options)
    collector.load_state_dict(state)
    collector.pre_collect_hook = lambda: events.append("replaced")
    assert len(list(collector)) == 2 and collector.next() is None and json.dumps(state) == saved
    assert events == ["pre", 10, "replaced", 10, "replaced", 10]
    assert collector.stats()["frames"] == 30
    collector.shutdown()
    collector.total_frames = -1
    with pytest.raises(BrokerError, match="shut down"):
        collector.next()
    assert worker.result(60)


def test_reset_and_set_seed_start_afresh(broker, tmp_path):
    buffer = EpisodicBuffer(tmp_path, 1000, drop=["is_init"])
    # A fork has generators of its own, which a thread would share with this test.
    env = lambda: make_env("Pendulum-v1")  # noqa: E731
    with collect(broker, env, explorer("Pendulum-v1"), workers=1) as collector:
        assert collector.set_seed(5) == 5
        seeded = [collector.next(), collector.next()]
        collector.reset()
        after_reset = collector.next()
        collector.set_seed(5)
        again = collector.next()
        collector.set_seed(6)
        other = collector.next()
    for key in ("observation", "action"):
        assert seeded[0][key].equal(again[key]) and not seeded[0][key].equal(other[key])
    assert after_reset["is_init"][0, 0] and not seeded[1]["is_init"].any()
    assert not after_reset["observation"].equal(again["observation"])
    for batch in (*seeded, after_reset):
        buffer.extend(batch)
    assert buffer.episodes().lengths.tolist() == [20, 10] and not buffer.episodes().finished.any()


def test_what_cannot_be_honoured_is_refused(broker):
    policy = linear_policy()
    with collect(broker, TAGGED, policy) as collector:
        update = collector.update_policy_weights_
        other = {**collector.state_dict(), "name": "other"}
        flat = {name: torch.zeros(1) for name in policy.state_dict()}
        collector.start()
        calls = {
            "Missing: ..module.bias": partial(update, {"module.weight": torch.zeros(1, 3)}),
            "another shape: ..module.weight": partial(update, flat),
            "do not fit": partial(update, {0: TensorDict.from_module(policy)}),
            "leave out worker_ids": partial(update, worker_ids=[0]),
            "one model": partial(update, weights_dict={"critic": policy}),
            "one argument only": partial(update, policy, weights=policy),
            "leave out index": partial(collector.reset, [0]),
            "before this one starts": partial(collector.load_state_dict, other),
            "multiple of the 3 envs": partial(collect, broker, TAGGED, policy, num_envs=3),
            "either frames_per_batch": partial(collect, broker, TAGGED, policy, steps_per_batch=5),
            "builds its own env": partial(collect, broker, stock_env(), policy),
            "builds 2 envs": partial(collect, broker, our_env_transformed, policy, num_envs=5),
            "Give a policy": partial(collect, broker),
            "init_random_frames": partial(collect, broker, TAGGED, policy, init_random_frames=9),
        }
        for message, call in calls.items():
            with pytest.raises((BrokerError, TypeError, ValueError), match=message):
                call()
        assert collector.state_dict()["version"] == 0
