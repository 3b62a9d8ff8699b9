"""From the rows of a log to the steps of a buffer."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.overview import actions_within, ranges
from tdrl.datasets.marks import is_unmarked, refuse_unread_marks
from tdrl.datasets.rows import OBSERVED, Log, Rows, as_steps
from tdrl.errors import StorageError, TdrlError, log
from tdrl.spaces import MASK, PRIVILEGED, ActionSpace, Feature, Leaf, Spaces

Bound = float | Sequence[float] | None
LOG_KEYS = {"observation": "observations", MASK: "action_masks", PRIVILEGED: "privileged"}
"""What a log calls a buffer's entries, where that is not their own name."""

_MOST_CHOICES = 1024  # whole numbers that span more are measurements


class LogFiller:
    """Checks a log's rows against what is known of its spaces, and adds them to a buffer.

    Args:
        spaces: Those of the log's env, if they are known.
        bounds: The actions' lower and upper bounds, which replace those of `spaces`.
        choices: The number of discrete actions, likewise.
        one_episode: Whether the user has said that no column marks episodes.
    """

    def __init__(
        self,
        rows: Log,
        spaces: Spaces | None,
        bounds: tuple[Bound, Bound],
        choices: int | None,
        one_episode: bool = False,
    ) -> None:
        if (bounds[0] is None) != (bounds[1] is None) or (choices and bounds[0] is not None):
            raise TdrlError("Give both --action-low and --action-high, or else --choices.")
        self._log, self._spaces, self._bounds, self._choices = rows, spaces, bounds, choices
        self._rows, self._guessed = 0, False
        self._is_unmarked = not one_episode and is_unmarked(rows)
        if not one_episode:
            refuse_unread_marks(rows)
        before = {key for key in rows.titles if key.partition("/")[0] in OBSERVED}
        after = {key.removeprefix("next_") for key in rows.titles if key.startswith("next_")}
        if after and before != after:
            key = min(before ^ after)
            has, lacks = (key, f"next_{key}") if key in before else (f"next_{key}", key)
            raise StorageError(f"{rows.path} has {has}, so it needs {lacks} too.")

    def fill(self, buffer: EpisodicBuffer) -> Spaces:
        """Add all steps, tell what was made of the rows, and return the spaces."""
        self._settle_spaces()
        cut_off = 0
        for steps in as_steps(map(self._encode, self._log.checked())):
            buffer.extend(self._as_transitions(steps))
            cut_off += int((steps["timeouts"] & ~steps["terminals"]).sum())
        path, episodes, spare = self._log.path, buffer.episodes(), self._rows - len(buffer)
        if self._spaces is None or not len(buffer):
            raise StorageError(f"{path} has no step: that takes two rows of one episode.")
        if episodes.ids[0]:
            raise StorageError(f"{path} grew while it was read. Import a copy.")
        if spare - cut_off > max(self._rows / 10, 2):
            raise StorageError(
                f"{spare - cut_off:,} of the {self._rows:,} rows of {path} are episodes by "
                "themselves, which give no step. Sort the rows by episode, and then by time."
            )
        for key, titles in self._log.titles.items():
            log.info(f"{key}: {titles!r:.500}")
        if self._log.unused:
            log.info(f"not read: {self._log.unused!r:.500}")
        if spare:
            log.info(
                f"{spare:,} of {self._rows:,} rows end an episode, and give only its last "
                "observation."
            )
        if self._is_unmarked:
            log.warning(f"Nothing in {path} marks episodes, so all of it is one.")
        if not self._guessed:
            return self._spaces
        if self._spaces.action.kind != "continuous":
            log.warning(
                "The actions are whole numbers, so they are taken as choices. For continuous "
                "ones, give --action-low and --action-high; for more choices, --choices."
            )
            return self._spaces
        log.warning(
            "A policy will keep to the range of the log's actions. --action-low and "
            "--action-high can widen it."
        )
        return replace(self._spaces, action=actions_within(*ranges(episodes)["action"]))

    def _settle_spaces(self) -> None:
        """Complete the spaces by the first rows."""
        if (rows := next(self._log.checked(), None)) is None:
            return
        known, size = self._spaces, rows["actions"][0].size
        if known and known.agents:
            raise TdrlError("D4RL's keys are for one agent, and this env has several.")
        masks = rows["action_masks"][0].size if "action_masks" in rows else 0
        if self._choices:
            action = ActionSpace((), "int64", choices=self._choices)
        elif self._bounds[0] is not None:
            action = self._box(size)
        elif known:
            action = known.action
        elif masks and size == 1:
            action = ActionSpace((), "int64", choices=masks)
        else:
            infinite = np.full(size, np.finfo(np.float32).max)
            action = self._whole_numbers() or actions_within(-infinite, infinite)
            self._guessed = True
        spaces = known or Spaces(_features(rows), action)
        if "privileged" not in rows:
            spaces = replace(spaces, privileged=())
        elif not known:
            spaces = replace(
                spaces, privileged=(Feature((PRIVILEGED,), (rows[PRIVILEGED][0].size,)),)
            )
        if masks and masks != action.mask_size:
            raise StorageError(
                f"A mask in {self._log.path} has {masks} flags, which are not the actions' choices."
            )
        costs = rows["costs"][0].size if "costs" in rows else 0
        self._spaces = replace(with_masks(spaces, masks), action=action, costs=costs)

    def _whole_numbers(self) -> ActionSpace | None:
        """Return the choices that hold all actions, if those are whole numbers."""
        low, high = np.zeros(1), np.zeros(1)  # choices count from 0, unless some are below it
        for rows in self._log.checked():
            actions = rows["actions"].reshape(len(rows["place"]), -1).astype(np.float64)
            low, high = np.minimum(low, actions.min(0)), np.maximum(high, actions.max(0))
            is_index = rows["actions"].ndim == 1 and rows["actions"].dtype.kind in "iu"
            if (actions % 1).any() or (high - low).max() >= (2**20 if is_index else _MOST_CHOICES):
                return None
        starts, counts = (tuple(map(int, values)) for values in (low, high - low + 1))
        if len(counts) == 1:
            return ActionSpace((), "int64", choices=counts[0], start=starts[0])
        return ActionSpace((len(counts),), "int64", parts=counts, starts=starts)

    def _encode(self, rows: Rows) -> Rows:
        """Return the rows with their observations and actions as a buffer holds them."""
        spaces = self._spaces
        assert spaces is not None
        self._rows += (count := len(rows["place"]))
        steps = {key: values for key, values in rows.items() if not _is_observed(key)}
        steps["actions"] = self._actions(rows, spaces.action)
        steps.setdefault("rewards", np.zeros(count))
        for when in ("", "next_") if any(key.startswith("next_") for key in rows) else ("",):
            own = {k.removeprefix(when): v for k, v in rows.items() if k.startswith(when)}
            try:
                entries = self._entries(own, spaces)
            except ValueError as error:  # a value that its space does not have
                raise StorageError(f"In {self._log.path}, {error!s:.200}.") from error
            steps |= {when + LOG_KEYS.get(key, key): value for key, value in entries.items()}
        return steps

    def _entries(self, rows: Rows, spaces: Spaces) -> Rows:
        """Return what was observed, under a buffer's keys."""
        count = len(next(iter(rows.values())))
        if parts := _parts(rows):
            entries = self._by_name(parts, spaces)
        elif len(spaces.seen_keys) == 1:
            entries = {spaces.seen_keys[0]: self._observations(rows["observations"], spaces)}
        else:  # as an export has them
            names = zip(spaces.seen_keys, log_keys(spaces.seen_keys), strict=True)
            shapes = {key: feature.image_shape for key, feature in spaces.images.items()}
            entries = {}
            for key, name in names:
                shape = shapes.get(key, (spaces.observation_size,))
                if name not in rows or rows[name].shape[1:] != shape:
                    raise StorageError(f"{self._log.path} needs {name} of the shape {list(shape)}.")
                entries[key] = rows[name].astype(np.uint8 if key in shapes else np.float32)
        if spaces.masks:
            entries[MASK] = rows["action_masks"].reshape(count, -1) != 0
        if spaces.privileged:
            entries[PRIVILEGED] = rows["privileged"].reshape(count, -1).astype(np.float32)
        return entries

    def _by_name(self, parts: Rows, spaces: Spaces) -> Rows:
        raw: dict[Any, Any] = {}
        for feature in spaces.features:
            values = parts.get("/".join(map(str, feature.path)))
            if values is None or values[0].size != math.prod(feature.shape):
                raise StorageError(
                    f"The env has {feature.name} of the shape {list(feature.shape)}, and "
                    f"{self._log.path} has no such array among {list(parts)!r:.300}."
                )
            *folders, name = feature.path
            folder = reduce(lambda tree, key: tree.setdefault(key, {}), folders, raw)
            folder[name] = values.reshape(-1, *feature.shape)
        return spaces.encode_seen(raw)

    def _box(self, size: int) -> ActionSpace:
        low, high = (np.asarray(bound, np.float32).ravel() for bound in self._bounds)
        if not {len(low), len(high)} <= {1, size}:
            raise TdrlError(f"--action-low and --action-high take one number, or all {size}.")
        if not (np.isfinite(high - low) & (low < high)).all():
            raise TdrlError("--action-low must be below --action-high, and both must be finite.")
        return actions_within(np.resize(low, size), np.resize(high, size))

    def _actions(self, rows: Rows, space: ActionSpace) -> np.ndarray:
        actions = rows["actions"].reshape(len(rows["place"]), -1)
        if actions.shape[1] != (size := len(space.columns)):
            raise StorageError(
                f"An action in {self._log.path} has {actions.shape[1]} numbers, not {size}."
            )
        named = _by_title(self._log.titles["actions"], space)
        flat = space.from_row(actions[:, named].astype(np.float64))
        columns = np.array(space.columns)[np.argsort(named)]  # where each of the log's has gone
        low, high = (limit.astype(np.float32) for limit in space.limits)
        outside, fractions = (flat < low) | (flat > high), (flat != flat.round()) & space.is_whole
        unknown = (outside | fractions) & (np.arange(size) >= len(space.low))
        refuse = self._log.refuse_where
        refuse(unknown[:, columns], rows, "actions", "which is none of the choices.")
        refuse(fractions[:, columns], rows, "actions", "and the env takes a whole number there.")
        if (wrong := outside[:, columns]).any():
            at = columns[int(wrong.argmax()) % size]
            why = f"outside its bounds of {low[at]!s} to {high[at]!s}."
            refuse(wrong, rows, "actions", f"{why} Clip it, or widen the bounds.")
        flat = flat.astype(np.float32 if space.low else np.int64)
        return flat[:, 0] if space.discrete else flat

    def _observations(self, values: np.ndarray, spaces: Spaces) -> np.ndarray:
        shape, first = values.shape[1:], spaces.features[0]
        if not spaces.images and math.prod(shape) == spaces.observation_size:
            return values.reshape(len(values), -1).astype(np.float32)
        if len(spaces.features) == 1 and not first.path:
            if first.image and shape == first.image_shape != first.shape:
                return values.astype(np.uint8)
            same_size = math.prod(shape) == math.prod(first.shape)
            if shape == first.shape or (same_size and not first.image):
                encoded = first.encode(values.reshape(-1, *first.shape))
                return encoded.astype(np.uint8 if first.image else np.float32)
        besides = " beside its images" if spaces.images else ""
        raise StorageError(
            f"An observation in {self._log.path} has the shape {list(shape)}, and the env's has "
            f"{spaces.observation_size} numbers{besides}."
        )

    def _as_transitions(self, steps: Rows) -> TensorDictBase:
        spaces, count = self._spaces, len(steps["place"])
        assert spaces is not None
        names = {key: LOG_KEYS.get(key, key) for key in (*spaces.seen_keys, *spaces.extra_keys)}
        after = {
            **{key: steps[f"next_{name}"] for key, name in names.items()},
            "reward": steps["rewards"].astype(np.float32)[:, None],
            "terminated": steps["terminals"][:, None],
            "truncated": steps["timeouts"][:, None],
        }
        if "costs" in steps:
            after["cost"] = steps["costs"].astype(np.float32).reshape(count, spaces.costs)
        before = {key: steps[name] for key, name in names.items()} | {"action": steps["actions"]}
        return TensorDict({**before, "next": after}, [count])


def log_keys(keys: Sequence[str]) -> list[str]:
    """Return what a log calls these observed entries of a buffer. The first is `observations`."""
    return ["observations", *(LOG_KEYS.get(key, key) for key in keys[1:])]


def with_masks(spaces: Spaces, size: int) -> Spaces:
    """Return the spaces of data whose action masks have `size` flags, or none if that is 0."""
    if not size:
        return replace(spaces, masks=(), mask_source="")
    if spaces.masks:
        return spaces
    return replace(spaces, masks=(Feature((MASK,), (size,)),), mask_source="info")


def _by_title(titles: Sequence[str], space: ActionSpace) -> list[int]:
    """Return the log's column for each element of an action: by the env's keys, or in order."""

    def words(text: object) -> str:
        return " " + " ".join(re.findall(r"[^\W\d_]+|\d+", str(text).lower())) + " "

    order, found = list(range(len(space.columns))), dict[Leaf, list[int]]()
    left = dict(enumerate(map(words, titles)))
    # Longer names go first, so that "valve" does not take the column of "valve_2".
    for leaf in sorted(space.leaves, key=lambda leaf: -len(leaf.name)):
        keys = [words(key) for key in leaf.path if isinstance(key, str)]
        found[leaf] = [index for index, title in left.items() if keys and keys[-1] in title]
        if len(found[leaf]) != len(leaf.columns):
            found[leaf] = [i for i in found[leaf] if all(key in left[i] for key in keys)]
        if len(found[leaf]) != len(leaf.columns):
            return order
        left = {index: title for index, title in left.items() if index not in found[leaf]}
    return [index for leaf in space.leaves for index in found[leaf]] or order


def _is_observed(key: str) -> bool:
    return key.removeprefix("next_").partition("/")[0] in OBSERVED


def _parts(rows: Rows) -> Rows:
    """Return the arrays of an observation that has several, by name."""
    start = "observations/"
    return {key.removeprefix(start): rows[key] for key in rows if key.startswith(start)}


def _features(rows: Rows) -> tuple[Feature, ...]:
    parts = {tuple(name.split("/")): values for name, values in _parts(rows).items()}
    return tuple(
        Feature.of_array(path, values.shape[1:] or (1,), values.dtype)
        for path, values in (parts or {(): rows["observations"]}).items()
    )
