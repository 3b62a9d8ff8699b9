"""`tdrl worker`."""

import argparse
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tdrl.cli.reporting import Parser, short_errors
from tdrl.cli.values import read_kwargs
from tdrl.errors import TdrlError, log


def worker_command(arguments: list[str]) -> None:
    """Run `tdrl worker`, which collects for a run until that ends."""
    parser = Parser(prog="tdrl worker", description="Collect for a run, until it ends.")
    add = parser.add_argument
    add("--broker", required=True, metavar="URL", help="amqp[s]://user:password@host:port/vhost")
    add("--run", default="", help="the start of the run's name, if the broker has several runs")
    add("--env", help="module:factory, if the run's env is not one that tdrl knows by name")
    add(
        "--env-kwargs",
        nargs="*",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="as the run has them",
    )
    add("--policy", help="module:function that builds the run's own policy for an env")
    add("--processes", type=int, default=1, metavar="N", help="workers to start (default: 1)")
    add("--patience", type=float, default=600, metavar="SECONDS", help="(default: 600)")
    add("--attached", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.processes < 1 or not options.patience > 0:
        raise TdrlError("--processes and --patience must be above 0.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if options.processes == 1:
        if options.attached:
            _exit_after(lambda: os.read(0, 1))
        _work(options)
    else:
        _supervise(options)


def _work(options: argparse.Namespace, parent: int | None = None) -> None:
    from tdrl.collectors import work

    def orphaned() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)

    if parent is not None:
        _exit_after(orphaned)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.ERROR if options.attached else logging.INFO)  # the learner reports
    log.propagate = False
    with short_errors():
        own = {name: getattr(options, name) for name in ("env", "policy", "patience")}
        work(options.broker, options.run, env_kwargs=read_kwargs(options.env_kwargs), **own)


def _supervise(options: argparse.Namespace) -> None:
    import tdrl.collectors  # noqa: F401  once, for all the forks to share

    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers = [
        context.Process(target=_work, args=(options, os.getpid())) for _ in range(options.processes)
    ]
    for worker in workers:
        worker.start()

    def stop_all(after_input_ends: bool = False) -> None:
        if after_input_ends:
            os.read(0, 1)
        for worker in workers:
            worker.kill()

    if options.attached:
        threading.Thread(target=stop_all, args=[True], daemon=True).start()
    try:
        for worker in workers:
            worker.join()
    finally:
        stop_all()
    raise SystemExit(any(worker.exitcode for worker in workers))


def _exit_after(wait: Callable[[], object]) -> None:
    threading.Thread(target=lambda: (wait(), os._exit(0)), daemon=True).start()
