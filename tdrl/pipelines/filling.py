"""From the rows of a log to the steps of a buffer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tensordict import TensorDict, TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.overview import actions_within, ranges
from tdrl.datasets.rows import Log, Rows, as_steps
from tdrl.errors import StorageError, TdrlError, log
from tdrl.spaces import ActionSpace, Feature, Spaces

Bound = float | Sequence[float] | None


class LogFiller:
    """Checks a log's rows against what is known of its spaces, and adds them to a buffer.

    Args:
        rows: The open log.
        spaces: Those of its env, if they are known.
        bounds: The actions' lower and upper bounds, which replace those of `spaces`.
        choices: The number of discrete actions, likewise.
    """

    def __init__(
        self, rows: Log, spaces: Spaces | None, bounds: tuple[Bound, Bound], choices: int | None
    ) -> None:
        if (bounds[0] is None) != (bounds[1] is None) or (choices and bounds[0] is not None):
            raise TdrlError("Give both --action-low and --action-high, or else --choices.")
        self._log, self._spaces, self._bounds, self._choices = rows, spaces, bounds, choices
        self._rows, self._guessed = 0, False

    def fill(self, buffer: EpisodicBuffer) -> Spaces:
        """Add all steps, tell what was made of the rows, and return the spaces."""
        for steps in as_steps(map(self._encode, self._log.checked())):
            buffer.extend(self._as_transitions(steps))
        path, episodes = self._log.path, buffer.episodes()
        if self._spaces is None or not len(buffer):
            raise StorageError(f"{path} has no step: that takes two rows of one episode.")
        if episodes.ids[0]:
            raise StorageError(f"{path} grew while it was read. Import a copy.")
        for key, titles in self._log.titles.items():
            log.info(f"{key}: {titles!r:.500}")
        if self._log.unused:
            log.info(f"not read: {self._log.unused!r:.500}")
        if spare := self._rows - len(buffer):
            (log.warning if spare > len(buffer) / 2 else log.info)(
                f"{spare:,} of {self._rows:,} rows end an episode, and give only its last "
                "observation. The rows of each episode must follow each other, in order of time."
            )
        if not self._log.titles.keys() & {"terminals", "timeouts", "episode", "next_observations"}:
            log.warning(
                f"All of {path} is taken as one episode. If it has several, name a column with "
                "--episode, --terminals or --timeouts."
            )
        if not self._guessed:
            return self._spaces
        discrete = self._spaces.action.discrete
        flags = "--choices" if discrete else "--action-low and --action-high"
        log.warning(f"A policy will keep to the range of the log's actions. {flags} can widen it.")
        return replace(self._spaces, action=actions_within(*ranges(episodes)["action"], discrete))

    def _encode(self, rows: Rows) -> Rows:
        """Return the rows with their observations and actions as a buffer holds them."""
        spaces = self._spaces = self._spaces if self._rows else self._first_spaces(rows)
        assert spaces is not None
        self._rows += (count := len(rows["place"]))
        rows["actions"] = self._actions(rows, spaces.action)
        for key in (key for key in ("observations", "next_observations") if key in rows):
            rows[key] = self._observations(rows[key], spaces)
        rows.setdefault("rewards", np.zeros(count))
        return rows

    def _first_spaces(self, rows: Rows) -> Spaces:
        seen, actions, known = rows["observations"], rows["actions"], self._spaces
        features = (Feature.of_array((), seen.shape[1:] or (1,), seen.dtype),)
        if self._choices:
            action = ActionSpace((), "int64", choices=self._choices)
        elif self._bounds[0] is not None:
            action = self._box(actions[0].size)
        elif known:
            action = known.action
        elif actions.ndim == 1 and actions.dtype.kind in "iu":
            action, self._guessed = ActionSpace((), "int64", choices=2**20), True
        else:
            infinite = np.full(actions[0].size, np.finfo(np.float32).max)
            action, self._guessed = actions_within(-infinite, infinite), True
        costs = rows["costs"][0].size if "costs" in rows else 0
        if known and known.agents:
            raise TdrlError("D4RL's keys are for one agent, and this env has several.")
        return replace(known or Spaces(features, action), action=action, costs=costs)

    def _box(self, size: int) -> ActionSpace:
        low, high = (np.asarray(bound, np.float32).ravel() for bound in self._bounds)
        if not {len(low), len(high)} <= {1, size}:
            raise TdrlError(f"--action-low and --action-high take one number, or all {size}.")
        if not (np.isfinite(high - low) & (low < high)).all():
            raise TdrlError("--action-low must be below --action-high, and both must be finite.")
        return actions_within(np.resize(low, size), np.resize(high, size))

    def _actions(self, rows: Rows, space: ActionSpace) -> np.ndarray:
        actions = rows["actions"].reshape(len(rows["place"]), -1)
        counts = (space.choices,) if space.discrete else space.parts
        if actions.shape[1] != (size := len(counts or space.low)):
            raise StorageError(
                f"An action in {self._log.path} has {actions.shape[1]} numbers, not {size}."
            )
        if counts:
            index = actions.astype(np.float64) - (space.starts or space.start)
            wrong = (index != index.round()) | (index < 0) | (index >= counts)
            self._log.refuse_where(wrong, rows, "actions", "which is none of the choices.")
            return index.astype(np.int64).reshape(-1, *([] if space.discrete else [size]))
        low, high = np.array(space.low, np.float32), np.array(space.high, np.float32)
        if (wrong := (actions < low) | (actions > high)).any():
            at = int(wrong.argmax()) % size
            why = (
                f"outside its bounds of {low[at]!s} to {high[at]!s}. Clip it, or widen the bounds."
            )
            self._log.refuse_where(wrong, rows, "actions", why)
        return actions.astype(np.float32)

    def _observations(self, values: np.ndarray, spaces: Spaces) -> np.ndarray:
        shape, first = values.shape[1:], spaces.features[0]
        if not spaces.images and math.prod(shape) == spaces.observation_size:
            return values.reshape(len(values), -1).astype(np.float32)
        if len(spaces.features) == 1 and not first.path:
            if first.image and shape == first.image_shape != first.shape:
                return values.astype(np.uint8)
            if math.prod(shape) == math.prod(first.shape) and (
                shape == first.shape or not first.image
            ):
                try:
                    return first.encode(values.reshape(-1, *first.shape)).astype(
                        np.uint8 if first.image else np.float32
                    )
                except ValueError as error:
                    raise StorageError(f"In {self._log.path}, {error!s:.200}.") from error
        raise StorageError(
            f"An observation in {self._log.path} has the shape {list(shape)}, and the env's has "
            f"{spaces.observation_size} numbers" + " beside its images" * bool(spaces.images) + "."
        )

    def _as_transitions(self, steps: Rows) -> TensorDictBase:
        assert self._spaces is not None
        seen, count = self._spaces.keys[0], len(steps["place"])
        after = {
            seen: steps["next_observations"],
            "reward": steps["rewards"].astype(np.float32)[:, None],
            "terminated": steps["terminals"][:, None],
            "truncated": steps["timeouts"][:, None],
        }
        if "costs" in steps:
            after["cost"] = steps["costs"].astype(np.float32).reshape(count, self._spaces.costs)
        before = {seen: steps["observations"], "action": steps["actions"]}
        return TensorDict({**before, "next": after}, [count])
