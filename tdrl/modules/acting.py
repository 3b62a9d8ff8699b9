"""From what an env itself gives `Policy.act` to the entries that a network takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tdrl.errors import TdrlError
from tdrl.spaces import MASK, Spaces

Entries = dict[str, np.ndarray]


def entries_of(spaces: Spaces, observation: Any, action_mask: Any) -> Entries:
    """Return the entries of one step, for a raw observation, a flat one, or a batch of either."""
    first = spaces.features[0]
    # Only an observation that is a container or a category can be told from its flat form.
    distinct = bool(first.path or first.categories) and not spaces.images
    is_float = isinstance(observation, np.ndarray) and observation.dtype.kind == "f"
    if distinct and is_float and observation.shape[-1:] == (spaces.unstacked.observation_size,):
        entries = {"observation": observation.astype(np.float32)}
    else:
        entries = spaces.encode_seen(observation)
    if spaces.masks:
        shape = (*spaces.batch_shape(entries), *spaces.agent_shape, spaces.action.mask_size)
        entries[MASK] = np.array(np.broadcast_to(_mask(spaces, observation, action_mask), shape))
    elif action_mask is not None:
        raise TdrlError("This policy was trained without action masks, and takes none.")
    return entries


class Stacks:
    """The earlier steps of the episodes that `act` is playing, stacked as the env would have.

    Attributes:
        rows: The batch shape of the latest step, or None before the first.
        last_action: The flat action that has followed that step.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._stacks: Entries = {}
        self._restarted = np.zeros((), bool)
        self.rows: tuple[int, ...] | None = None
        self.last_action = np.zeros(0)

    def restart(self, envs: np.ndarray) -> None:
        """Take the next step for an episode's first, in the rows that are true."""
        self._restarted = self._restarted | envs

    def push(self, entries: Entries, applied: Any = None) -> Entries:
        """Return a new step's stacks and `is_init`. The env's action `applied` led to it."""
        spaces, rows = self._spaces, self._spaces.batch_shape(entries)
        if rows != self.rows:
            self._stacks, self._restarted = {}, np.zeros((), bool)
        if applied is not None and spaces.history and self._stacks:
            self.last_action = self._flat(applied)
        is_init = np.broadcast_to(self._restarted, rows).copy()
        stacks = spaces.stack(entries, self._stacks, self.last_action)
        if is_init.any():
            for key, fresh in spaces.stack(entries, {}).items():
                stacks[key][is_init] = fresh[is_init]
        self._stacks, self.rows, self._restarted = stacks, rows, np.zeros((), bool)
        return stacks | {"is_init": is_init}

    def _flat(self, action: Any) -> np.ndarray:
        spaces, flat = self._spaces, self.last_action.copy()
        try:
            if spaces.agents:
                for agent in action:
                    flat[spaces.agents.index(agent)] = spaces.action.from_env(action[agent])
            else:
                flat[...] = spaces.action.from_env(action).reshape(flat.shape)
        except (LookupError, TypeError, ValueError) as error:
            raise TdrlError(f"last_action must be like what act returns: {error}") from error
        if not np.isfinite(flat).all():
            raise TdrlError(f"last_action must be finite, not {action}.")
        return flat


def _mask(spaces: Spaces, observation: Any, given: Any) -> np.ndarray:
    mask: np.ndarray
    if given is None and spaces.mask_source == "observation":
        if isinstance(observation, np.ndarray):
            raise TdrlError("This observation has no mask: give it as act(..., action_mask=).")
        mask = spaces.flatten(observation, spaces.masks) != 0
    else:
        missing = given is None
        if isinstance(given, Mapping) and isinstance(observation, Mapping):
            missing = any(given.get(agent) is None for agent in observation)
        if missing:
            each = ", with a dict that has each acting agent's mask" if spaces.agents else ""
            raise TdrlError(
                "The policy was trained with action masks, and could take a forbidden action "
                f"without one. Call act(observation, action_mask){each}."
            )
        mask = spaces.encode_mask(given)
    if not spaces.agents and spaces.action.dead_ends(mask).any():
        raise TdrlError("The action mask forbids every action, so the policy cannot act.")
    return mask
