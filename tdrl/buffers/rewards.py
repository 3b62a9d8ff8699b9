"""Recomputing the rewards of stored episodes."""

import zlib
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from tensordict import TensorDictBase

from tdrl.buffers.storage.journal import REWARD
from tdrl.errors import StorageError

RewardFunction = Callable[[TensorDictBase], Any]
"""Maps steps of any shape to their rewards, in that shape or with a last dimension of 1."""


@torch.no_grad()
def with_rewards(episode: TensorDictBase, function: RewardFunction) -> TensorDictBase:
    """Return an episode, of shape [time], with the rewards that `function` gives for it."""
    old, where = episode[REWARD], f"episode {int(episode['episode'][0])}"
    given = function(episode.clone())  # it may work in place
    try:
        new = torch.as_tensor(given, device="cpu").to(torch.promote_types(old.dtype, torch.float32))
    except (TypeError, ValueError, RuntimeError):
        raise StorageError(f"The rewards for {where} are not numbers: {given!r:.60}.") from None
    if new.shape[:1] != old.shape[:1] or new.numel() != old.numel():
        raise StorageError(
            f"The rewards for {where} have the shape {list(new.shape)}, where {list(old.shape)} "
            "is needed: one for each step."
        )
    if not new.isfinite().all():
        step = int((~new.isfinite()).nonzero()[0, 0])
        raise StorageError(f"The new reward of step {step} in {where} is not finite.")
    return episode.set(REWARD, new.reshape(old.shape))


def name_of_function(function: RewardFunction) -> str:
    """Return a function's name with a digest, which tells one lambda or one weight from another."""
    parts: list[Any] = [function]
    if isinstance(function, FunctionType):
        code, known = function.__code__, function.__globals__
        parts = [_content(code), function.__defaults__, function.__kwdefaults__]
        parts += [cell.cell_contents for cell in function.__closure__ or ()]
        parts += [known[name] for name in code.co_names if isinstance(known.get(name), int | float)]
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name}#{zlib.crc32(repr(parts).encode()):08x}"


def _content(code: CodeType) -> Any:
    constants = [_content(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
