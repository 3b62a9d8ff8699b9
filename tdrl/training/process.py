"""What a run takes over in its process: the device, the threads, the ranks and the notices."""

import logging
import os
import threading
from contextlib import ExitStack

import torch

from tdrl.children import ending_with_parent
from tdrl.errors import log
from tdrl.learners.team import Team
from tdrl.observers.progress import Notices
from tdrl.randomness import GlobalRandomState
from tdrl.training.devices import prepare_device

_turns: dict[int, "threading.RLock"] = {}  # by process, since a fork would inherit a held lock
_going: list[ExitStack] = []


def take_process(device: str, threads: int, cleanup: ExitStack) -> Team:
    """Set the process up for a run until `cleanup` closes, and return the ranks that it joined.

    A seed gives its result only while one run has the global random generators. So runs in
    threads take turns, and a run inside another hands the generators back as it found them.
    """
    turn = _turns.setdefault(os.getpid(), threading.RLock())
    if not turn.acquire(blocking=False):
        log.warning("This run waits for one in another thread. Processes can train at once.")
        turn.acquire()
    cleanup.callback(turn.release)
    if _going:
        generators = GlobalRandomState()
        cleanup.callback(generators.load_state_dict, generators.state_dict())
    _going.append(cleanup)
    cleanup.callback(_going.pop)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        cleanup.enter_context(ending_with_parent())  # a killed torchrun would leave its ranks going
    device = prepare_device(device)
    if device.startswith("cuda:"):  # torch and TensorDict wait for the current GPU, whichever it is
        cleanup.enter_context(torch.cuda.device(device))
    team = cleanup.enter_context(Team.joined(device))
    notices = Notices()
    notices.install(logging.WARNING if team.rank else logging.INFO)
    cleanup.callback(notices.uninstall)
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    return team
