"""Running a function in a fork, and finding the processes that it leaves behind."""

import multiprocessing
import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def forked(function, folder):
    """A fork that works in `folder`. So does all that it starts, by which `left_in` knows them."""

    def work():
        os.chdir(folder)
        function()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def working_in(folder):
    """The live processes, other than this one, whose working folder is inside `folder`."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and Path(process.cwd()).is_relative_to(folder.resolve()):
                found.append(process)
    return found


def left_in(folder, seconds=5):
    """The command lines of those that are still there after `seconds`. They are then killed."""
    deadline = time.monotonic() + seconds
    while (left := working_in(folder)) and time.monotonic() < deadline:
        time.sleep(0.01)
    commands = []
    for process in left:
        with suppress(psutil.Error):
            commands.append(process.cmdline())
            process.kill()
    return commands
