"""Runs a RabbitMQ node and its port mapper until standard input closes. It is run as a script.

A learner cannot clean up after its own SIGKILL, but its end of the pipe does close.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock


def main(folder: str, epmd: str, server: str) -> None:
    """Run the programs `epmd` and `server` for the node in `folder`, until told to stop."""
    finished = threading.Event()

    def after(wait: Callable[[], object]) -> None:
        wait()
        finished.set()

    signal.signal(signal.SIGTERM, lambda *_: finished.set())
    threading.Thread(target=after, args=[lambda: os.read(0, 1)], daemon=True).start()
    with FileLock(Path(folder, "node.lock")):  # an earlier node may still be stopping
        mapper = subprocess.Popen([epmd], stdin=subprocess.DEVNULL)
        node = subprocess.Popen([server], stdin=subprocess.DEVNULL, start_new_session=True)
        Path(folder, "node.pid").write_text(str(node.pid))
        threading.Thread(target=after, args=[node.wait], daemon=True).start()
        finished.wait()
        # All that it confirmed is on disk, and an orderly stop takes many seconds.
        with suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        node.wait()
        mapper.kill()
        mapper.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
