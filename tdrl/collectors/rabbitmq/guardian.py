"""For programs that run a node through this module. `PrivateBroker` does without it."""

import os
import sys
import threading
from pathlib import Path

from filelock import FileLock

from tdrl.children import Family


def main(folder: str, epmd: str, server: str) -> None:
    """Run the programs `epmd` and `server` for the node in `folder`, until stdin closes."""
    with FileLock(Path(folder, "node.lock")), Family() as family:
        family.start([epmd])
        node = family.start([server])
        Path(folder, "node.pid").write_text(str(os.getpgid(node.pid)))

        def stop_at_end_of_input() -> None:
            os.read(0, 1)
            node.kill()

        threading.Thread(target=stop_at_end_of_input, daemon=True).start()
        node.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
