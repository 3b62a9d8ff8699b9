"""`tdrl worker`."""

import argparse
import logging
import multiprocessing
import os
from typing import Any

from tdrl import system
from tdrl.children import Family
from tdrl.cli.reporting import Parser, short_errors
from tdrl.cli.values import read_kwargs
from tdrl.errors import TdrlError, log
from tdrl.global_state import importing, load

_OWN = "env", "policy", "controller", "patience"


def worker_command(arguments: list[str]) -> None:
    """Run `tdrl worker`, which collects for a run until that ends."""
    parser = Parser(prog="tdrl worker", description="Collect for a run, until it ends.")
    add = parser.add_argument
    add("--broker", required=True, metavar="URL", help="amqp[s]://user:password@host:port/vhost")
    add("--run", default="", help="the start of the run's name, if the broker has several runs")
    add("--env", help="module:factory, if the run's env is not one that tdrl knows by name")
    parser.add_env_kwargs("as the run has them")
    add("--policy", help="module:function that builds the run's own policy for an env")
    add("--controller", help="module:name, if the run corrects a controller")
    add("--processes", type=int, default=1, metavar="N", help="workers to start (default: 1)")
    waiting = "how long to wait for the learner (default: 600)"
    add("--patience", type=float, default=600, metavar="SECONDS", help=waiting)
    add("--attached", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.processes < 1 or not options.patience > 0:
        raise TdrlError("--processes and --patience must be above 0.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if options.processes == 1:
        _work(options)
        return

    load("tdrl.collectors")  # once, for all the forks to share
    with Family() as family:
        start = _fork_all if system.current().forks_workers else _start_all
        raise SystemExit(any(start(options, family)))


def _work(options: argparse.Namespace) -> None:
    with importing():
        from tdrl.collectors import work
        from tdrl.config.trust import with_secrets

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.ERROR if options.attached else logging.INFO)  # the learner reports
    log.propagate = False
    with short_errors():
        own = {name: getattr(options, name) for name in _OWN}
        own |= with_secrets({"env_kwargs": read_kwargs(options.env_kwargs)})
        work(options.broker, options.run, **own)


def _fork_all(options: argparse.Namespace, family: Family) -> list[int | None]:
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=_work, args=[options]) for _ in range(options.processes)]
    with family.forking():
        for worker in workers:
            worker.start()
    for worker in workers:
        worker.join()
    return [worker.exitcode for worker in workers]


def _start_all(options: argparse.Namespace, family: Family) -> list[int | None]:
    from tdrl.collectors.rabbitmq.address import Address
    from tdrl.collectors.rabbitmq.local_workers import start_worker

    flags: dict[str, Any] = {n: getattr(options, n) for n in ("run", *_OWN)}
    address, kwargs = Address.parse(options.broker), read_kwargs(options.env_kwargs)
    workers = [
        start_worker(family, address, flags, kwargs, options.attached)
        for _ in range(options.processes)
    ]
    return [worker.wait() for worker in workers]
