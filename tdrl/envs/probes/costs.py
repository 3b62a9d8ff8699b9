"""Finding out whether a user's env gives costs, which no space declares."""

import time
from collections.abc import Iterable, Mapping

import numpy as np

from tdrl.envs.building.factory import SimulatorFactory
from tdrl.envs.probes.masks import present_mask
from tdrl.envs.simulators.adapters import Simulator
from tdrl.spaces import Spaces

# An env may name a cost only in the steps that have one, so one step is not enough to tell.
_MAX_STEPS, _MAX_SECONDS = 1_000, 0.5


def count_costs(
    first: Simulator, factory: SimulatorFactory, known: int | None, spaces: Spaces
) -> int:
    """Return the number of costs: as `first` declares, as is `known`, or as a spare env shows."""
    if not first.may_hide_costs:
        return first.spaces.costs
    if known is not None:
        return known
    return factory.try_spare(first, lambda spare: _costs_seen(spare, spaces)) or 0


def _costs_seen(spare: Simulator, spaces: Spaces) -> int:
    generator, raw = np.random.default_rng(0), spare.reset(0)
    mask, deadline = None, time.monotonic() + _MAX_SECONDS
    for _ in range(_MAX_STEPS):
        if spaces.masks:
            mask = present_mask(spare, spaces, raw)
            mask = mask | spaces.action.dead_ends(mask)
        raw, _, *ended = spare.step(spaces.to_env(spaces.random_action(generator, mask)))
        if any(ended) or spare.cost is not None or time.monotonic() > deadline:
            break
    return 0 if spare.cost is None else int(np.size(spare.cost))


def per_cost(name: str, values: Iterable[float]) -> dict[str, float]:
    """Name costs for a log: their sum is `name`, and several are also `name_0`, `name_1`..."""
    values = [float(value) for value in values]
    if len(values) <= 1:
        return {name: values[0]} if values else {}
    return {name: sum(values)} | {f"{name}_{index}": value for index, value in enumerate(values)}


def costs_in(results: Mapping[str, float], name: str, count: int) -> list[float]:
    """Read `count` costs back from what `per_cost` returned."""
    return [results[name if count == 1 else f"{name}_{index}"] for index in range(count)]
