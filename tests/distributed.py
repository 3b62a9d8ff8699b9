"""Workers and checks for the tests and benchmarks that use a broker.

As a program, it is a worker that writes each step that the broker confirms to a file.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import torch
from tensordict.nn import TensorDictModule

from tdrl import EpisodicBuffer, make_env
from tdrl.collectors import work
from tdrl.collectors.rabbitmq.broker import find_server
from tdrl.files import cache_folder
from tdrl.modules import DeterministicActor, Explorer, GaussianNoise, Policy

TAGGED = "tests.toys:Tagged"


def install_rabbitmq():
    """Debian's package as root, or else conda-forge's. Tells whether it is there now."""
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    os.environ["PATH"] += f"{os.pathsep}{cache_folder() / 'rabbitmq' / 'bin'}"
    if not find_server() and shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"])
        subprocess.run(["apt-get", "install", "-y", "-qq", "rabbitmq-server"])
    if not find_server() and conda:
        place = ["-p", cache_folder() / "rabbitmq", "--override-channels", "-c", "conda-forge"]
        subprocess.run([conda, "create", "-y", *place, "rabbitmq-server"])
    return find_server() is not None


def url_of(broker, query="", port=None):
    url = broker.address.url.replace("tdrl@", f"tdrl:{broker.address.password}@")
    return (url if port is None else f"{url.rpartition(':')[0]}:{port}/") + query


def explorer(env=TAGGED, hidden=(8,)):
    spaces = make_env(env).spaces
    actor = DeterministicActor(*spaces.specs(), hidden)
    return Explorer(Policy(spaces, actor, normalize=True), GaussianNoise(0.1))


class Constant(torch.nn.Module):
    def __init__(self, ballast=1):
        super().__init__()
        self.register_buffer("ballast", torch.zeros(ballast))

    def forward(self, observation):
        return self.ballast[-1].expand(*observation.shape[:-1], 1).clone()


def constant_policy(env=None, ballast=1):
    return TensorDictModule(Constant(ballast), ["observation"], ["action"])


def heavy_policy(env=None):
    return constant_policy(ballast=5_000_000)


def worker_thread(url, run="", **options):
    """A future of the observations whose steps the broker confirmed."""
    future, confirmed = Future(), []

    def note(batch):
        confirmed.extend(batch["observation"][..., :3].flatten(0, 1).tolist())

    def serve():
        try:
            work(url, run, **{"env": TAGGED, "patience": 60, **options}, confirmed=note)
            future.set_result(confirmed)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=serve, daemon=True).start()
    return future


def confirmed_in(*files):
    lines = [line for file in files if file.exists() for line in file.read_text().split("\n")[:-1]]
    return [row for line in lines for row in json.loads(line)]


def assert_exactly_once(path, confirmed):
    """Every confirmed step is stored, none twice, and no episode is spliced or needlessly cut."""
    episodes = EpisodicBuffer.open(path).episodes()
    stored = [tuple(row) for steps in episodes for row in steps["observation"].tolist()]
    assert (
        confirmed and len(set(stored)) == len(stored) and set(map(tuple, confirmed)) <= set(stored)
    )
    for steps, finished in zip(episodes, episodes.finished, strict=True):
        before, after = steps["observation"], steps["next", "observation"]
        assert (after[:, :2] == before[0, :2]).all()
        assert after[:, 2].tolist() == list(range(1, 8 if finished else len(steps) + 1))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


class Relay:
    """Forwards a port to the broker. `cut` loses all that the present connections send."""

    def __init__(self, broker, host="127.0.0.1"):
        self._listener = socket.create_server((host, 0))
        self.port, self._target = self._listener.getsockname()[1], broker.address.parameters().port
        self._era = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._era += 1

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
            for pair in (ends, ends[::-1]):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(*pair, self._era), daemon=True).start()

    def _pump(self, source, sink, era):
        with suppress(OSError):
            while data := source.recv(2**16):
                if era == self._era:
                    sink.sendall(data)
            if era == self._era:
                sink.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a", buffering=1) as log:
        work(
            os.environ["BROKER"],
            *sys.argv[2:],
            env=TAGGED,
            confirmed=lambda batch: print(batch["observation"].flatten(0, 1).tolist(), file=log),
        )
