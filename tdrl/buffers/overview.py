"""What a buffer holds: the ranges of its numbers, its spaces, and a picture."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from tdrl.buffers.episodes import Episodes
from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.errors import StorageError
from tdrl.pictures import check_picture, save_picture
from tdrl.spaces import ActionSpace, Feature, Spaces

_VECTORS = {
    "observation": ("observation",),
    "action": ("action",),
    "reward": ("next", "reward"),
    "cost": ("next", "cost"),
}
_DRAWN_STEPS, _DRAWN_EPISODES, _DRAWN_DIMENSIONS = 100_000, 5_000, 12


def ranges(*episodes: Episodes) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the least and the greatest `observation`, `action`, `reward` and `cost`, flattened."""
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for block in (block for each in episodes for block in each.blocks()):
        for name, key in _VECTORS.items():
            for value in (block.get(each, None) for each in (key, ("next", *key))):
                if isinstance(value, Tensor):
                    rows = value.numpy().reshape(len(block), -1)
                    low, high = found.get(name, (rows[0], rows[0]))
                    found[name] = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
    return found


def actions_within(low: np.ndarray, high: np.ndarray, discrete: bool = False) -> ActionSpace:
    """Return the smallest action space that holds actions from `low` to `high`, shape [actions]."""
    if discrete:
        return ActionSpace((), "int64", choices=int(high[0]) + 1)
    low, high = low.astype(np.float32), high.astype(np.float32)
    room = np.where(low == high, np.maximum(abs(low), 1) / 1000, 0)  # a box needs a width
    return ActionSpace(
        low.shape, "float32", tuple((low - room).tolist()), tuple((high + room).tolist())
    )


def widest(each: Sequence[Spaces]) -> Spaces:
    """Return the first of several spaces, with room for the actions of those of the same kind."""
    first = each[0]
    alike = [spaces.action for spaces in each if spaces.action.kind == first.action.kind]
    if first.action.discrete:
        return replace(first, action=max(alike, key=lambda action: action.choices))
    if first.action.parts:
        parts = [a.parts for a in alike if len(a.parts) == len(first.action.parts)]
        return replace(first, action=replace(first.action, parts=tuple(np.max(parts, 0).tolist())))
    boxes = np.array([(a.low, a.high) for a in alike if a.size == first.action.size])
    low, high = tuple(boxes[:, 0].min(0).tolist()), tuple(boxes[:, 1].max(0).tolist())
    return replace(first, action=replace(first.action, low=low, high=high))


def spaces_of_data(buffer: EpisodicBuffer) -> Spaces:
    """Return spaces that fit a buffer's steps, with action bounds as wide as its actions range."""
    fields = {field.key: field for field in buffer.fields}
    observation, action = fields.get(("observation",)), fields.get(("action",))
    if not (observation and action and len(buffer)) or len(observation.shape + action.shape) > 2:
        raise StorageError(
            f"Without an env, {buffer.path} needs steps with one flat `observation` and one "
            "`action`. Name its env with --env."
        )
    discrete = not action.shape and np.dtype(action.dtype).kind in "iu"
    actions = actions_within(*ranges(buffer.episodes())["action"], discrete)
    costs = math.prod(fields["next", "cost"].shape) if ("next", "cost") in fields else 0
    return Spaces((Feature((), observation.shape or (1,)),), actions, costs)


def plot_episodes(episodes: Episodes, path: str | Path, title: str = "") -> None:
    """Draw returns and lengths by episode, and histograms of rewards, actions and observations.

    `path` is a PNG, SVG or PDF file, which must be new or an earlier plot.
    """
    from matplotlib.figure import Figure  # slow to import

    check_picture(path := Path(path).expanduser())
    if not len(episodes):
        raise StorageError("There are no episodes to draw.")
    columns = _sample_columns(episodes)
    rows = math.ceil((2 + len(columns)) / 4)
    figure = Figure(figsize=(12, 2.3 * rows + 0.4), dpi=100, layout="constrained")
    counts = f"{len(episodes):,} episodes, {episodes.lengths.sum():,} steps"
    figure.suptitle(f"{title}: {counts}" if title else counts, parse_math=False)
    shown = slice(None, None, math.ceil(len(episodes) / _DRAWN_EPISODES))
    totals = {"return": episodes.returns, "length": episodes.lengths}
    for place, (name, values) in enumerate(totals.items(), 1):
        axes = figure.add_subplot(rows, 4, place, title=name, xlabel="episode")
        axes.plot(episodes.ids[shown], values[shown], ".", markersize=4)
    for place, (name, values) in enumerate(columns.items(), 3):
        axes = figure.add_subplot(rows, 4, place, title=name, yticks=[])
        axes.hist(values, bins=40, color="C1" if name.startswith("action") else "C0")
    save_picture(figure, path)


def _sample_columns(episodes: Episodes) -> dict[str, np.ndarray]:
    """A random share of the steps, since every n-th would keep in step with episodes of n."""
    share, generator = _DRAWN_STEPS / episodes.lengths.sum(), np.random.default_rng(0)
    parts: dict[str, list[np.ndarray]] = {}
    for block in episodes.blocks():
        chosen = generator.random(len(block)) < share
        for name in ("reward", "cost", "action", "observation"):
            if isinstance(value := block.get(_VECTORS[name], None), Tensor):
                table = value.numpy().reshape(len(block), -1)[chosen, :_DRAWN_DIMENSIONS]
                for index, column in enumerate(table.T.astype(np.float64)):
                    label = f"{name}[{index}]" if table.shape[1] > 1 else name
                    parts.setdefault(label, []).append(column)
    return {label: np.concatenate(columns) for label, columns in parts.items()}
