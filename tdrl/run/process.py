"""What a run takes over in its process: the device, the threads, the ranks and the notices."""

import logging
import os
from contextlib import ExitStack

import torch

from tdrl.config.run_config import RunConfig
from tdrl.errors import TdrlError, log
from tdrl.learners.team import Team
from tdrl.observers.progress import Notices

_going: list[RunConfig] = []


def take_process(config: RunConfig, cleanup: ExitStack) -> Team:
    """Set the process up for a run until `cleanup` closes, and return the ranks that it joined."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ:
        _take_own_gpu(config.device, int(os.environ["LOCAL_RANK"]))
    _check_device(config.device)
    team = cleanup.enter_context(Team.joined(config.device))
    notices = Notices()
    notices.install(logging.WARNING if team.rank else logging.INFO)
    cleanup.callback(notices.uninstall)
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


def _take_own_gpu(device: str, number: int) -> None:
    """Before anything touches a GPU, which would leave every rank with a context on the first."""
    if device.startswith("cuda:"):
        raise TdrlError(f"--device {device} would put all ranks on one GPU. Use --device cuda.")
    if device == "cuda" and torch.cuda.is_available():
        if number >= (count := torch.cuda.device_count()):
            raise TdrlError(f"Each rank needs a GPU of its own, and this machine has {count}.")
        torch.cuda.set_device(number)


def _check_device(name: str) -> None:
    try:
        torch.ones(1, device=name).cpu()
    except Exception as error:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        choices = "cpu" if accelerator is None else f"cpu or {accelerator.type}"
        reason = next(iter(str(error).splitlines()), "")[:200]
        raise TdrlError(
            f"The device {name!r} is not available here ({reason}). Use --device {choices}."
        ) from error
