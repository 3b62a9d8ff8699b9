import gc
import os

import numpy as np
import pytest
import torch
import trustme
from filelock import FileLock
from hypothesis import HealthCheck, settings
from torchrl.envs import set_exploration_type

from tdrl.collectors import PrivateBroker
from tdrl.collectors.rabbitmq.broker import free_ports
from tests.distributed import install_rabbitmq

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run in parallel, and so do their children
torch.set_num_threads(1)
gc.freeze()  # or every full collection walks all of torch

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, unless all are asked for, or one by its name."""
    if not (config.getoption("all") or any("::" in argument for argument in config.args)):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)
    with set_exploration_type(None):  # TorchRL's collectors in threads can leave theirs behind
        yield


@pytest.fixture(autouse=True, scope="session")
def own_state(tmp_path_factory):
    """Runs leave their marks here, and not in the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """A plot takes longer than most small runs. Those in child processes still draw theirs."""
    monkeypatch.setattr("tdrl.observers.outputs.plot_curves", lambda *_: None)


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    with FileLock(tmp_path_factory.getbasetemp().parent / "rabbitmq.lock"):
        if not install_rabbitmq():
            pytest.skip("RabbitMQ is missing, and there is no apt or conda to install it with")


@pytest.fixture(scope="session")
def broker(rabbitmq, tmp_path_factory):
    """A node with RabbitMQ 4's limit on a message. `tls` is its TLS port and its authority."""
    folder, authority, (port,) = tmp_path_factory.mktemp("tls"), trustme.CA(), free_ports(1)
    certificate = authority.issue_cert("127.0.0.1")
    files = {"cacertfile": authority.cert_pem, "keyfile": certificate.private_key_pem}
    settings = [f"listeners.ssl.1 = 127.0.0.1:{port}", f"max_message_size = {16 * 2**20}"]
    for name, content in {**files, "certfile": certificate.cert_chain_pems[0]}.items():
        content.write_to_path(folder / name)
        settings.append(f"ssl_options.{name} = {folder / name}")
    with PrivateBroker(settings="\n".join([*settings, "ssl_options.verify = verify_none"])) as node:
        node.tls = port, folder / "cacertfile"
        yield node


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if "SumSegmentTreeFp32 is not available" in str(error) and torch.__version__ < (2, 16):
            pytest.xfail("TorchRL's own prioritised samplers do not load beside this torch")
        raise


def pytest_sessionfinish(session):
    """In CI, a test skipped for a missing part is a failure; only a GPU may be missing."""
    gc.unfreeze()  # triton reports what is left at exit as leaks
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    if os.environ.get("CI") and any("GPU" not in str(report.longrepr) for report in skipped):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
