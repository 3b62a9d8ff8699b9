"""A RabbitMQ node of one's own: on loopback, with its own folder, ports and password."""

import base64
import hashlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from tdrl import system
from tdrl.children import Family
from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.link import connect
from tdrl.errors import BrokerError, log

_SECONDS_TO_START = 120


def find_server() -> Path | None:
    """Return RabbitMQ's start script, or None. The one on PATH would switch to a system user."""
    prefixes = [Path(found).parent.parent for found in [shutil.which("rabbitmq-server")] if found]
    prefixes += [Path("/usr"), Path(sys.prefix)]
    folders = ("lib/rabbitmq/bin", "lib/rabbitmq/sbin", "opt/rabbitmq/sbin")
    scripts = (prefix / folder / "rabbitmq-server" for prefix in prefixes for folder in folders)
    return next((script for script in scripts if script.is_file()), None)


class PrivateBroker:
    """A context in which a RabbitMQ node runs on loopback, at `address`.

    Args:
        folder: Where its queues stay afterwards; a temporary folder if None.
        settings: Further lines of rabbitmq.conf.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, settings: str = "") -> None:
        if not (here := system.current()).posix:
            raise BrokerError(
                f"A private RabbitMQ node cannot run on {here.name}. Start one yourself, and give "
                "its URL as --broker; --workers then use that."
            )
        server = find_server()
        if server is None:
            raise BrokerError(
                "RabbitMQ is missing: apt install rabbitmq-server, or conda install -c conda-forge "
                "rabbitmq-server; or give --broker."
            )
        self._server, self._settings = server, settings
        self.keep_data = folder is not None
        self.folder = Path(folder or tempfile.mkdtemp(prefix="tdrl-broker-")).absolute()
        self._home = self.folder / "home"
        self._ports = free_ports(3)
        self.address = Address(f"amqp://tdrl@127.0.0.1:{self._ports[0]}/", secrets.token_hex(16))
        self._node: subprocess.Popen[bytes] | None = None
        self._running = ExitStack()

    def __enter__(self) -> Self:
        log.info("Starting a private RabbitMQ node.")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if not self.keep_data:
            shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> None:
        """Start the node, and wait up to two minutes until it takes connections."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(self.folder / "node.lock", thread_local=False)
        try:
            self._running.enter_context(lock.acquire(timeout=10))
        except Timeout:
            raise BrokerError(f"Another RabbitMQ node is running in {self.folder}.") from None
        environment, output = self._configure(), self._home / "output.log"
        epmd = shutil.which("epmd", path=environment["PATH"]) or "epmd"
        family = self._running.enter_context(Family())
        with output.open("wb") as file:
            place = {"stdout": file, "stderr": file, "cwd": self._home, "env": environment}
            try:
                family.start([epmd], **place)
                self._node = node = family.start([self._server], **place)
            except OSError as error:
                raise BrokerError(f"The private RabbitMQ node did not start: {error}.") from error
        (self.folder / "node.pid").unlink(missing_ok=True)
        with suppress(ProcessLookupError):  # its process group, for whoever wants to signal it
            (self.folder / "node.pid").write_text(str(os.getpgid(node.pid)))
        deadline = time.monotonic() + _SECONDS_TO_START
        while node.poll() is None and time.monotonic() < deadline:
            try:
                connect(self.address).close()
            except BrokerError:
                time.sleep(0.2)
            else:
                return
        last_lines = output.read_text(errors="replace").strip().splitlines()[-5:]
        raise BrokerError("\n".join(["The private RabbitMQ node did not start:", *last_lines]))

    def revive(self) -> None:
        """Start the node again if it has died."""
        if self._node is not None and self._node.poll() is not None:
            log.warning("The private RabbitMQ node has died; starting it again.")
            self.stop()
            self.start()

    def stop(self) -> None:
        """Kill the node: all that it has confirmed is on disk, and an orderly stop is slow."""
        self._node = None
        self._running.close()

    def _configure(self) -> dict[str, str]:
        """Write the node's files, and return its environment."""
        # Erlang runs what it finds in its home and its working folder, so that starts empty.
        shutil.rmtree(self._home, ignore_errors=True)
        try:
            self._home.mkdir(mode=0o700)
        except OSError as error:
            raise BrokerError(f"Cannot make {self._home}: {error.strerror}. Remove it.") from error
        self._running.callback(shutil.rmtree, self._home, ignore_errors=True)
        (amqp, distribution, mapper), salt = self._ports, secrets.token_bytes(4)
        digest = salt + hashlib.sha256(salt + self.address.password.encode()).digest()
        user = {"name": "tdrl", "password_hash": base64.b64encode(digest).decode(), "tags": ""}
        rights = {"user": "tdrl", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
        accounts = {
            "users": [{**user, "hashing_algorithm": "rabbit_password_hashing_sha256"}],
            "vhosts": [{"name": "/"}],
            "permissions": [rights],
        }
        files = {
            "accounts.json": json.dumps(accounts),
            "plugins": "[].",
            "env.conf": "",
            "rabbitmq.conf": f"listeners.tcp.1 = 127.0.0.1:{amqp}\n"
            f"load_definitions = accounts.json\n{self._settings}\n",
        }
        for name, text in files.items():
            (self._home / name).write_text(text)
        paths = {
            "HOME": "",
            "RABBITMQ_CONFIG_FILE": "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": "advanced.config",
            "RABBITMQ_CONF_ENV_FILE": "env.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": "plugins",
            "RABBITMQ_PLUGINS_EXPAND_DIR": "expanded",
            "RABBITMQ_PID_FILE": "pid",
            "RABBITMQ_LOG_BASE": "log",
        }
        erlang = self._server.parents[3] / "bin"
        return {
            **{name: str(self._home / path) for name, path in paths.items()},
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "PATH": os.pathsep.join([str(erlang), os.environ.get("PATH", os.defpath)]),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(mapper),
            "RABBITMQ_NODENAME": "tdrl@localhost",
            "RABBITMQ_DIST_PORT": str(distribution),
            # Erlang's schedulers would otherwise spin while they wait, on the learner's cores.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} "
            "-start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none",
        }


def free_ports(count: int) -> list[int]:
    """Return `count` different ports on loopback that are free at this moment."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
