"""Choosing a run's device and its precision, and checking that they are there."""

import itertools
import math
import os
from dataclasses import replace
from typing import Any, TypeVar

import torch

from tdrl.algorithms import AlgorithmConfig
from tdrl.config.run_config import RunConfig
from tdrl.errors import TdrlError, log
from tdrl.spaces import Spaces
from tdrl.tracing.precision import torch_allows_bfloat16
from tdrl.tracing.toolchain import has_bfloat16

Config = TypeVar("Config", bound=RunConfig)
# Below this, an update takes a core a few milliseconds, and a GPU's copies and launches eat most of
# what it saves. It is an estimate: nothing was timed on a GPU.
_WORK_FOR_A_GPU = 100_000_000
_WORK_PER_PIXEL = 1_000  # about that of the usual convolutions


def prepare_device(name: str) -> str:
    """Check the device, and give a rank its own GPU. Return the one that ranks prepare for."""
    has_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ
    if name == "auto":
        name = "cuda" if has_ranks and _has_gpus() else "cpu"
    if has_ranks:
        _take_own_gpu(name, int(os.environ["LOCAL_RANK"]))
    _check(name)
    return name


def with_device(config: Config, spaces: Spaces) -> Config:
    """Return the config with `auto` replaced: by `cuda` if there is a GPU and the work is large."""
    if config.device != "auto":
        return config
    work = update_work(config, spaces)
    if not _has_gpus():
        device, reason = "cpu", "there is no CUDA GPU for each learner"
    else:
        device = "cuda" if work >= _WORK_FOR_A_GPU * config.thread_count else "cpu"
        reason = f"a batch takes about {work / 1e6:,.0f} million multiplications"
    log.info(f"--device auto takes {device}: {reason}.")
    _check(device)
    return replace(config, device=device)


def with_precision(config: Any) -> Any:
    """Return a resolved config with the precision that its updates will have on this machine.

    A new run that was given bfloat16 in vain is refused. Any other takes float32 in its place.
    """
    if not isinstance(config, AlgorithmConfig):
        return config
    is_given = "precision" not in {*config._unset, *config._decided}
    if config.precision == "float32" and (is_given or not torch_allows_bfloat16()):
        return config
    if config.learner != "compiled":
        obstacle = f"--learner {config.learner} does not compile the updates"
    elif torch.device(config.device).type != "cpu":
        obstacle = f"the updates run on {config.device}"
    elif not has_bfloat16():
        obstacle = "this machine has no processor with AVX-512 BF16, or no C++ compiler"
    else:
        return replace(config, precision="bfloat16")
    if config.resume:
        log.warning(f"From here on, the run's products are in float32, because {obstacle}.")
    elif is_given:
        raise TdrlError(
            f"--precision bfloat16 cannot be applied, because {obstacle}. Leave it out, or give "
            "--precision float32."
        )
    return replace(config, precision="float32")


def update_work(config: Any, spaces: Spaces) -> int:
    """Estimate from the settings how many multiplications one batch takes through the networks."""

    def weights(inputs: int, hidden: tuple[int, ...]) -> int:
        return sum(a * b for a, b in itertools.pairwise([inputs, *hidden]))

    def setting(name: str, otherwise: Any) -> Any:
        return getattr(config, name, None) or otherwise

    hidden, inputs = setting("hidden", (256, 256)), spaces.observation_size
    critic = weights(inputs + spaces.action.size, setting("critic_hidden", hidden))
    pixels = sum(math.prod(image.image_shape[1:]) for image in spaces.images.values())
    per_row = weights(inputs, hidden) + setting("critics", 1) * critic + _WORK_PER_PIXEL * pixels
    rows = setting("batch_size", config.num_envs * setting("steps_per_batch", 1))
    return int(rows * max(len(spaces.agents), 1) * per_row)


def _has_gpus() -> bool:
    learners = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return torch.cuda.is_available() and torch.cuda.device_count() >= learners


def _take_own_gpu(device: str, number: int) -> None:
    """Before anything touches a GPU, which would leave every rank with a context on the first."""
    if device.startswith("cuda:"):
        raise TdrlError(f"--device {device} would put all ranks on one GPU. Use --device cuda.")
    if device == "cuda" and torch.cuda.is_available():
        if number >= (count := torch.cuda.device_count()):
            raise TdrlError(f"Each rank needs a GPU of its own, and this machine has {count}.")
        torch.cuda.set_device(number)


def _check(name: str) -> None:
    try:
        torch.ones(1, device=name).cpu()
    except Exception as error:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        choices = "cpu" if accelerator is None else f"cpu or {accelerator.type}"
        reason = next(iter(str(error).splitlines()), "")[:200]
        raise TdrlError(
            f"The device {name!r} is not available here ({reason}). Use --device {choices}."
        ) from error
