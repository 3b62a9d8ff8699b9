"""Collecting through a private broker.

    uv run python -m tests.benchmarks.distributed [scaling intake memory cut]

`memory` takes 20 minutes. `cut` needs root and iproute2, for network namespaces of its own.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pika
import psutil
import torch

from tdrl import EpisodicBuffer, codec, make_env
from tdrl.collectors import PrivateBroker, RabbitMQCollector, make_collector
from tdrl.collectors.rabbitmq import chunks
from tdrl.collectors.rabbitmq.link import connect
from tests.distributed import (
    TAGGED,
    Relay,
    assert_exactly_once,
    confirmed_in,
    explorer,
    url_of,
)
from tests.helpers import metrics

SLEEPY = "tests.toys:Sleepy"
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def rate(collector, workers, seconds):
    """Frames per second once every worker has been heard, with new weights for each batch."""
    batches = iter(collector)
    while f"frames_{workers - 1}" not in collector.metrics():
        next(batches)
    for _ in range(2 * workers):
        next(batches)
    frames, started = 0, time.perf_counter()
    while time.perf_counter() < started + seconds:
        for batch in itertools.islice(batches, workers):
            frames += batch.numel()
            collector.update_policy_weights_()
    return frames / (time.perf_counter() - started)


def scaling(broker, folder):
    rates = {}
    for workers in (1, 16):
        options = {"broker": url_of(broker), "workers": workers, "steps_per_batch": 50}
        with RabbitMQCollector(SLEEPY, explorer(SLEEPY), **options) as collector:
            rates[workers] = rate(collector, workers, 15)
    print(
        f"1 worker: {rates[1]:.1f} frames/s; 16: {rates[16]:.1f}; {rates[16] / rates[1]:.1f} times"
    )


def intake(broker, folder):
    """The queue is filled beforehand, since this machine has no cores for fifty workers."""
    policy = explorer("walker-walk", (128, 128))
    for envs, steps in ((1, 25), (4, 250)):
        options = {"broker": url_of(broker), "num_envs": envs, "steps_per_batch": steps}
        with RabbitMQCollector("walker-walk", policy, workers=1, **options) as collector:
            made = rate(collector, 1, 8)
        batch = next(iter(make_collector(make_env("walker-walk", num_envs=envs), policy, steps)))
        batch["next", "truncated"][:, -1] = batch["next", "done"][:, -1] = True
        payload, count = codec.encode(batch.exclude("collector"), {"version": 0}), 1000
        buffer = EpisodicBuffer(folder / str(steps), 2_000_000)
        with RabbitMQCollector("walker-walk", policy, commit=buffer.commit, **options) as collector:
            collector.start().link.call(lambda channel: None, 10)
            with connect(broker.address) as connection:
                channel = connection.channel()
                channel.confirm_delivery()
                for number in range(count):
                    (chunk,) = chunks.split(payload, 1, number)
                    channel.basic_publish(
                        f"tdrl.training.{collector.name}", "data", chunk, PERSISTENT
                    )
            started = time.perf_counter()
            for batch in itertools.islice(collector, count):
                buffer.extend(batch)
            collector.acknowledge()
            taken = len(buffer) / (time.perf_counter() - started)
        print(
            f"{envs} x {steps} steps in {len(payload):,} bytes: a worker makes {made:,.0f}/s; "
            f"the learner stores {taken:,.0f}; {taken / made:.0f} times"
        )


def memory(folder, minutes=20):
    flags = f"--env {SLEEPY} --workers 4 --num-envs 1 --steps-per-batch 25 --steps 1e9"
    flags += f" --capacity 20k --updates-per-step 0.04 --learner traced --run-dir {folder}"
    command = [sys.executable, "-m", "tdrl", "train", "sac", *flags.split()]
    learner = psutil.Popen(command, stdout=subprocess.DEVNULL)
    try:
        for minute in range(2, minutes + 3, 2):
            time.sleep(120)
            family, sizes = learner.children(recursive=True), {}
            for process in (learner, *family):
                role = "workers" if "worker" in process.cmdline() else "broker"
                role = "learner" if process is learner else role
                sizes[role] = sizes.get(role, 0) + process.memory_info().rss // 2**20
            print(f"minute {minute}, step {metrics(folder)[-1]['step']:,}, MB: {sizes}", flush=True)
    finally:
        learner.terminate()
        learner.wait()
    print("left behind:", psutil.wait_procs(family, timeout=5)[1])


def cut(broker, folder):
    """A worker in a namespace of its own, whose link is down for 15 s."""
    inside, buffer = f"tdrl-{os.getpid()}", EpisodicBuffer(folder / "buffer")

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    ip(f"netns add {inside}")
    try:
        ip(f"link add near type veth peer name far netns {inside}")
        for side, name, number in (("", "near", 1), (f"-n {inside}", "far", 2)):
            ip(f"{side} addr add 192.0.2.{number}/30 dev {name}")
            ip(f"{side} link set {name} up")
        port = Relay(broker, "192.0.2.1").port
        url = url_of(broker, "?heartbeat=2", port).replace("127.0.0.1", "192.0.2.1")
        collector = RabbitMQCollector(
            TAGGED, explorer(), broker=url_of(broker), commit=buffer.commit
        )
        command = ["ip", "netns", "exec", inside, sys.executable, "-m", "tests.distributed"]
        worker = subprocess.Popen([*command, folder / "log"], env={**os.environ, "BROKER": url})
        for number, batch in enumerate(itertools.islice(collector, 100)):
            buffer.extend(batch)
            if number == 50:
                ip("link set near down")
                time.sleep(15)
                ip("link set near up")
        for batch in collector.drain():
            buffer.extend(batch)
        collector.shutdown()
        buffer.close()
        assert worker.wait(60) == 0
    finally:
        ip(f"netns delete {inside}")
    confirmed = confirmed_in(folder / "log")
    assert_exactly_once(buffer.path, confirmed)
    print(f"{len(confirmed):,} steps confirmed and {len(buffer):,} stored, each once")


def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ["scaling", "intake", "memory"]:
        with tempfile.TemporaryDirectory() as folder:
            if name == "memory":  # its run starts a node of its own
                memory(Path(folder))
            elif name == "cut" and "TDRL_ISOLATED" not in os.environ:
                script = f'ip link set lo up && exec "$0" -m {__spec__.name} cut'
                isolated = ["unshare", "--net", "sh", "-c", script, sys.executable]
                subprocess.run(isolated, env={**os.environ, "TDRL_ISOLATED": "1"}, check=True)
            else:
                with PrivateBroker() as broker:
                    {"scaling": scaling, "intake": intake, "cut": cut}[name](broker, Path(folder))


if __name__ == "__main__":
    main()
