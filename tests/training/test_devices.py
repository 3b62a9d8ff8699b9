"""`--device auto`, with a pretended GPU, and keeping the link's thread off the device."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tdrl
from tdrl import codec
from tdrl.algorithms import ALGORITHMS
from tdrl.collectors.rabbitmq.planning import make_plan
from tdrl.collectors.rabbitmq.replies import Replies
from tdrl.spaces import Feature
from tdrl.training import devices
from tdrl.training.process import take_process
from tests.distributed import TAGGED, explorer
from tests.helpers import small_run


@pytest.fixture
def gpus(monkeypatch):
    """Pretends that there are two, and lists those that were made current."""
    taken = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(devices, "_check", lambda name: None)
    return taken


def chosen(algorithm, image=False, **settings):
    spaces = tdrl.make_env("tests.toys:Reach").spaces
    if image:
        spaces = replace(spaces, features=(Feature((), (84, 84, 3), image=True),))
    config = ALGORITHMS[algorithm](**{"device": "auto", "threads": 1} | settings)
    return devices.with_device(config.resolved(spaces), spaces).device


@pytest.mark.parametrize(
    ("algorithm", "settings", "device"),
    [
        ("sac", {}, "cpu"),
        ("sac", {"preset": "paper"}, "cpu"),
        ("ppo", {}, "cpu"),
        ("sac", {"image": True}, "cuda"),
        ("sac", {"hidden": (1024, 1024)}, "cuda"),
        ("sac", {"hidden": (1024, 1024), "threads": 16}, "cpu"),
        ("sac", {"batch_size": 8192}, "cuda"),
        ("redq", {"preset": "paper"}, "cuda"),
        ("ppo", {"hidden": (256, 256), "batch_size": None}, "cuda"),
        ("sac", {"image": True, "device": "cpu"}, "cpu"),
    ],
)
def test_auto_takes_a_gpu_for_large_work(gpus, algorithm, settings, device):
    assert chosen(algorithm, **settings) == device


@pytest.mark.parametrize(("ranks", "device", "taken"), [("2", "cuda", [1]), ("3", "cpu", [])])
def test_auto_needs_a_gpu_for_each_rank(gpus, monkeypatch, ranks, device, taken):
    for name, value in {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert devices.prepare_device("auto") == chosen("sac", image=True) == device and gpus == taken


def test_a_named_gpu_is_the_current_one_during_a_run(gpus, monkeypatch):
    current = [0]

    def exchange(index):
        before, current[0] = current[0], index
        return before

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    with ExitStack() as cleanup:
        take_process("cuda:1", 1, cleanup)
        assert current == [1]
    assert current == [0]


def test_a_run_records_what_auto_took(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    caplog.set_level("INFO", "tdrl")
    small_run("sac", tmp_path, env="tests.toys:Reach", steps=20, device="auto", batch_size=10**6)
    assert tdrl.Result(tmp_path).config["device"] == "cpu" and "no CUDA GPU" in caplog.text


def test_answering_a_worker_never_touches_the_policys_tensors():
    """A copy from a GPU in the link's thread would break the capture of a CUDA graph."""
    policy, touched = explorer(), set()
    options = {"num_envs": 1, "steps_per_batch": 5, "frames_per_batch": None, "seed": 0}
    replies = Replies(make_plan(TAGGED, {}, policy, None, **options).job, policy)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            touched.update(a.data_ptr() for a in args if isinstance(a, torch.Tensor) and a.numel())
            return function(*args, **kwargs or {})

    with Watch():
        answers = [
            replies.answer({"want": want, "worker": 1, "have": None})
            for want in ("job", "seed", "weights")
        ]
    assert codec.decode(answers[-1]).data.keys() and touched
    assert not touched & {tensor.data_ptr() for tensor in policy.state_dict().values()}
