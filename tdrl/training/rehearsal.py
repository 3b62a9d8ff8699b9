"""Compiling a plant's learner before the first step, by updates that are then taken back."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from tensordict import TensorDictBase

from tdrl.errors import DivergedError
from tdrl.protocols import Stateful
from tdrl.randomness import GlobalRandomState
from tdrl.spaces import MASK

EpisodeMaker = Callable[[int], TensorDictBase]


@contextmanager
def rehearsing(source: Any, parts: Mapping[str, Stateful]) -> Iterator[EpisodeMaker]:
    """Give a function that makes up an episode of a given length, and then restore the parts."""
    kept = {name: part for name, part in parts.items() if name != "replay"}
    states = copy.deepcopy({name: part.state_dict() for name, part in kept.items()})
    with GlobalRandomState().forked(0):
        with suppress(DivergedError):  # on made-up steps, that means nothing
            yield lambda steps: _made_up(source.blank_batch(steps))
        for name, part in kept.items():
            part.load_state_dict(states[name])


def _made_up(blank: TensorDictBase) -> TensorDictBase:
    after = blank["next"]
    for key, column in after.items(True, True):
        if key in (MASK, "alive"):
            column.fill_(True)
            blank[key].fill_(True)
        elif column.is_floating_point():
            column.copy_(torch.rand(column.shape))
            if key in blank.keys(True):
                blank[key][:, 1:] = column[:, :-1]
    blank["is_init"][:, 0] = after["done"][:, -1] = after["truncated"][:, -1] = True
    return blank
