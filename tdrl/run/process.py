"""What a run takes over in its process: the device, the threads, the ranks and the notices."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from tdrl.children import ending_with_parent
from tdrl.config.run_config import RunConfig
from tdrl.errors import log
from tdrl.global_state import shared_context
from tdrl.learners.team import Team
from tdrl.observers.progress import Notices
from tdrl.run.devices import prepare_device

_going: list[RunConfig] = []


def take_process(config: RunConfig, cleanup: ExitStack) -> Team:
    """Set the process up for a run until `cleanup` closes, and return the ranks that it joined."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        cleanup.enter_context(ending_with_parent())  # a killed torchrun would leave its ranks going
    team = cleanup.enter_context(Team.joined(prepare_device(config.device)))
    cleanup.enter_context(_printing_notices(logging.WARNING if team.rank else logging.INFO))
    _going.append(config)
    cleanup.callback(_going.pop)
    if len(_going) > 1:
        log.warning(
            "Another run is going in this process, as when threads train at once. They share the "
            "global random generators, so neither repeats its seed's result or resumes exactly. "
            "Give each run a process of its own, as --seeds does."
        )
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(config.threads or 1)
    return team


@shared_context
def _printing_notices(level: int) -> Iterator[None]:
    notices = Notices()
    notices.install(level)
    try:
        yield
    finally:
        notices.uninstall()
