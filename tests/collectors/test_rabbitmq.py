"""Collecting through a real broker, with workers in threads."""

import itertools
import time

import pika
import pytest
import torch

from tdrl import EpisodicBuffer, TdrlError, codec
from tdrl.collectors import PrivateBroker, RabbitMQCollector
from tdrl.collectors.rabbitmq import chunks
from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.broker import free_ports
from tdrl.collectors.rabbitmq.link import connect
from tdrl.errors import BrokerError
from tests import toys
from tests.distributed import (
    TAGGED,
    Relay,
    assert_exactly_once,
    constant_policy,
    explorer,
    heavy_policy,
    url_of,
    wait_until,
    worker_thread,
)
from tests.helpers import episode, metrics, small_run


def collect(broker, policy=None, env=TAGGED, **options):
    options = {"broker": url_of(broker), "steps_per_batch": 5, "timeout": 30, **options}
    return RabbitMQCollector(env, policy or explorer(env), **options)


def store(collector, buffer, batches):
    for batch in itertools.islice(collector, batches):
        buffer.extend(batch)


def finish(collector, buffer, workers):
    for batch in collector.drain():
        buffer.extend(batch)
    collector.shutdown()
    buffer.close()
    assert_exactly_once(buffer.path, [row for worker in workers for row in worker.result(60)])


@pytest.mark.slow
def test_two_runs_share_a_broker_without_meeting(broker, tmp_path):
    buffers = [EpisodicBuffer(tmp_path / name, 10_000, drop=["is_init"]) for name in "ab"]
    runs = [
        collect(broker, label=f"pair-{b.path.name}", num_envs=2, commit=b.commit) for b in buffers
    ]
    for run in runs:
        run.start()
    workers = [[worker_thread(url_of(broker), f"pair-{name}") for _ in range(2)] for name in "ab"]
    with pytest.raises(BrokerError, match=r"--run: pair-a-\w+, pair-b-"):
        worker_thread(url_of(broker), "pair").result(60)
    for run, buffer, own in zip(runs, buffers, workers, strict=True):
        while "frames_1" not in run.metrics():
            store(run, buffer, 20)
        finish(run, buffer, own)
    envs = [set(buffer[:]["observation"][:, 0].tolist()) for buffer in buffers]
    assert len(envs[0]) == len(envs[1]) == 4 and not envs[0] & envs[1]


@pytest.mark.slow
def test_workers_have_their_own_seeds_and_are_held_back(broker):
    with collect(broker, env="Pendulum-v1", num_envs=2) as collector:
        hub = collector.start()
        workers = [worker_thread(url_of(broker), collector.name, env=None) for _ in range(2)]
        starts = []
        for batch in collector:
            starts += batch["observation"][:, 0].tolist() if batch["is_init"][0, 0] else []
            if "frames_1" in collector.metrics():
                break
        assert len({tuple(start) for start in starts}) == len(starts) >= 4
        wait_until(hub.inbox.full)
        time.sleep(1)
        assert len(list(collector.drain())) <= 4 + 2 + 2
    assert all(worker.result(60) for worker in workers)


def test_new_weights_reach_all_workers_and_a_late_one_at_once(broker):
    policy, own = constant_policy(), {"policy": "tests.distributed:constant_policy"}
    policy.module.ballast.fill_(0.1)
    with collect(broker, policy) as collector:
        for _ in range(2):
            worker_thread(url_of(broker), collector.name, **own)
        batches = iter(collector)
        while "frames_1" not in collector.metrics():
            assert (next(batches)["action"] == 0.1).all()
        policy.module.ballast.fill_(0.2)
        collector.update_policy_weights_()
        worker_thread(url_of(broker), collector.name, **own)
        stale = []
        while len(stale) < 40 or "frames_2" not in collector.metrics():
            batch = next(batches)
            stale.append(bool((batch["action"] == 0.1).all()))
            assert (batch["collector", "policy_lag"] == stale[-1]).all()
            assert not stale[-1] or batch["collector", "source"].max() < 3
    assert sum(stale) <= 4 + 2 + 2  # the queue, the learner's inbox, and one in each worker's hands


def test_statistics_and_exploration_state_travel(broker):
    policy = explorer()
    policy.strategy.std = 0
    with collect(broker, policy) as collector:
        worker_thread(url_of(broker), collector.name)
        for policy.warming_up in (True, False):
            policy.policy.observe(next(iter(collector)))
            collector.update_policy_weights_()
            batch = next(b for b in collector if not b["collector", "policy_lag"].any())
            expected = policy.policy(batch.select("observation"))["action"]
            assert torch.allclose(batch["action"], expected, atol=1e-5) != policy.warming_up


def test_a_21_mb_episode_and_20_mb_of_weights_pass_a_16_mib_limit(broker):
    policy, env = heavy_policy(), "tests.toys:Wide"
    policy.module.ballast[-1] = 0.5
    with collect(broker, policy, env) as collector:
        worker_thread(
            url_of(broker), collector.name, env=env, policy="tests.distributed:heavy_policy"
        )
        batch = next(iter(collector))[0]
    assert batch["next", "observation"].equal(torch.arange(525_000.0) + torch.arange(1, 6)[:, None])
    assert (batch["action"] == 0.5).all()


def test_malformed_messages_are_set_aside_and_counted(broker):
    with collect(broker) as collector, connect(broker.address) as connection:
        worker_thread(url_of(broker), collector.name)
        batches, channel = iter(collector), connection.channel()
        channel.confirm_delivery()
        good = next(batches).exclude("collector")
        spoiled = [good[:, :2], good.clone().set("action", good["action"] * torch.nan)]
        payloads = [b"junk" * 9, *(codec.encode(batch, {"version": 0}) for batch in spoiled)]
        bodies = [b"", *(next(chunks.split(p, 1, n)) for n, p in enumerate(payloads))]
        exchange = f"tdrl.training.{collector.name}"
        channel.basic_publish(exchange, "request", b"[" * 999, pika.BasicProperties(reply_to="x"))
        for body in bodies:
            channel.basic_publish(exchange, "data", body)
        while collector.metrics()["malformed"] < 4:
            assert next(batches)["observation"][0, 0, 0] == good["observation"][0, 0, 0]
        aside = f"{exchange}.rejected"
        wait_until(lambda: channel.queue_declare(aside, passive=True).method.message_count == 4)


@pytest.mark.slow
def test_silent_cuts_on_either_side_lose_nothing(broker, tmp_path):
    relays, buffer = (
        [Relay(broker), Relay(broker)],
        EpisodicBuffer(tmp_path, 10_000, drop=["is_init"]),
    )
    urls = [url_of(broker, "?heartbeat=1", relay.port) for relay in relays]
    collector = RabbitMQCollector(
        TAGGED, explorer(), broker=urls[0], steps_per_batch=5, commit=buffer.commit
    )
    worker = worker_thread(urls[1], collector.name)
    store(collector, buffer, 10)
    for relay in relays:
        relay.cut()
    store(collector, buffer, 30)
    assert collector.metrics()["reconnects"] >= 1 and collector.metrics()["duplicates"] >= 10
    finish(collector, buffer, [worker])


@pytest.mark.slow
def test_heartbeats_are_served_while_the_learner_and_the_env_are_busy(broker, monkeypatch, caplog):
    monkeypatch.setattr(toys.Tagged, "seconds", 0.8)
    url = url_of(broker, "?heartbeat=1")
    with RabbitMQCollector(TAGGED, explorer(), broker=url, steps_per_batch=5) as collector:
        worker_thread(url, collector.name)
        collector.start()
        time.sleep(5)
        assert next(iter(collector)).shape == (1, 5) and "Lost" not in caplog.text


def test_a_vanished_worker_does_not_block_eviction(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100)
    for number in range(60):
        steps = episode(number, 7, "truncated" if number else "open")
        buffer.extend(steps.set(("collector", "source"), torch.full((7,), min(number, 1))))
    assert buffer.episodes()[-1]["observation"][0, 0] == 59


def test_tls(broker):
    port, authority = broker.tls
    url = url_of(broker, port=port).replace("amqp:", "amqps:")
    with pytest.raises(BrokerError, match="certificate verify failed"):
        RabbitMQCollector(TAGGED, explorer(), broker=url)
    url += f"?cacertfile={authority}"
    with RabbitMQCollector(TAGGED, explorer(), broker=url, total_frames=100) as collector:
        worker_thread(url, collector.name)
        assert [batch.numel() for batch in collector] == [50, 50]


@pytest.mark.parametrize("query", ["cacertfile=ca.pem", "certfile=a&keyfile=b", "cacertfile="])
def test_certificates_without_tls_are_refused(query):
    with pytest.raises(BrokerError, match="must start with amqps://"):
        Address.parse(f"amqp://lab@127.0.0.1/?{query}")


@pytest.mark.slow
def test_a_private_node_runs_nothing_from_its_folder(rabbitmq, tmp_path):
    mark, folder = tmp_path / "ran", tmp_path / "broker"
    for place in (folder, folder / "home"):
        place.mkdir()
        (place / ".erlang").write_text(f'file:write_file("{mark}", "").\n')
        (place / "advanced.config").write_text("[{rabbit, this would stop the node")
    with PrivateBroker(folder) as node:
        connect(node.address).close()
    assert not mark.exists() and not list(folder.rglob(".erlang.cookie"))


def test_an_unreachable_broker_and_a_wrong_password(broker, tmp_path):
    nobody = f"amqp://tdrl:hunter2@127.0.0.1:{free_ports(1)[0]}"
    wrong = broker.address.url.replace("tdrl@", "tdrl:hunter2@")
    cases = {
        nobody: "Cannot reach.*refused",
        wrong: "password",
        url_of(broker) + "no": "virtual host",
    }
    for url, message in cases.items():
        with pytest.raises(BrokerError, match=message) as refusal:
            small_run("sac", tmp_path / "run", env=TAGGED, broker=url)
        assert "hunter2" not in str(refusal.value) and not (tmp_path / "run").exists()
        with pytest.raises(BrokerError, match=message):
            worker_thread(url).result(60)


@pytest.mark.slow
def test_a_worker_that_does_not_match_says_so(broker, monkeypatch):
    def refusal(**options):
        return str(worker_thread(url_of(broker), collector.name, **options).exception(60))

    with collect(broker, constant_policy()) as collector:
        collector.start()
        assert "imports nothing that a message names" in refusal(env=None)
        assert "env is Pendulum-v1" in refusal(env="Pendulum-v1")
        assert "--policy module:function" in refusal()
        assert "do not fit" in refusal(policy="tests.distributed:heavy_policy")
        monkeypatch.setattr(toys.Tagged, "num_costs", 1)
        assert "other observations, actions or costs" in refusal()
        monkeypatch.setattr("tdrl.collectors.rabbitmq.job.tdrl_version", lambda: "9.9")
        assert "this worker 9.9" in refusal()
    assert "--patience" in refusal(patience=3)


def test_a_run_without_workers_saves_and_stops(broker, tmp_path):
    with pytest.raises(TdrlError, match=r"(?s)No worker has sent a batch for 0.5 s.*--resume"):
        small_run("sac", tmp_path, env=TAGGED, broker=url_of(broker), worker_timeout=0.5)


def test_a_missing_rabbitmq_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr("tdrl.collectors.rabbitmq.broker.find_server", lambda: None)
    with pytest.raises(TdrlError, match=r"^[^\n]*apt install rabbitmq-server[^\n]*$"):
        small_run("sac", tmp_path, env=TAGGED, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ddpg", {"steps": 1200, "warmup": 300, "polyak": 0.05, "noise": "ou", "num_envs": 2}),
        ("ppo", {"steps": 8000, "num_envs": 8, "steps_per_batch": 16, "batches_per_rollout": 2}),
    ],
)
def test_algorithms_learn_from_workers(broker, tmp_path, algorithm, settings):
    env, run_dir = "tests.toys:Reach", tmp_path / f"learn-{algorithm}"
    workers = [worker_thread(url_of(broker), run_dir.name, env=env) for _ in range(2)]
    options = {"discount": 0.8, "lr": 3e-3, "eval_episodes": 20, "broker": url_of(broker)}
    options["worker_timeout"] = 30
    small_run(algorithm, run_dir, env=env, **options | settings)
    last = metrics(run_dir)[-1]
    assert last["eval/return"] > -2.5 and all(worker.exception(60) is None for worker in workers)
    assert last["workers/frames_0"] + last["workers/frames_1"] == last["step"]
    assert {"workers/policy_lag", "workers/queue_depth", "workers/reconnects"} <= last.keys()
