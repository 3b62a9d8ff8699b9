"""The latest observations and actions of an episode, as one vector."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tdrl.arrays import Array, beside, copy_as, join, where
from tdrl.spaces.actions import ActionSpace


@dataclass(frozen=True)
class History:
    """Joins observations and the actions that led to them, newest first: o(t), a(t-1), o(t-1)...

    So the vector begins with the env's own observation. An action is in the env's units, or one-hot
    if it is a choice, and is followed by a 1. Before an episode's start, its first observation is
    repeated, and each action is the one nearest to 0, followed by a 0.

    Args:
        observation_size: The length of one observation.
        length: How many observations there are.
        actions: How many actions there are: as many, or one fewer.
    """

    observation_size: int
    action: ActionSpace
    length: int
    actions: int

    @cached_property
    def stride(self) -> int:
        """The distance from one observation to the next."""
        return self.observation_size + len(self._no_action)

    @cached_property
    def size(self) -> int:
        """The length of the vector."""
        return self.length * self.observation_size + self.actions * len(self._no_action)

    def begin(self, observation: Array) -> Array:
        """Return the vector at an episode's first observation, [..., observation_size]."""
        no_action = observation[..., :1] * 0 + beside(self._no_action, observation)
        return join(([observation, no_action] * self.length)[: self.length + self.actions], -1)

    def push(self, before: Array, action: Array, observation: Array) -> Array:
        """Return the vector after a policy's `action` has led to `observation`."""
        older = [before[..., : self.size - self.stride]] if self.length > 1 else []
        return join([observation, self._taken(action, observation), *older], -1, np.float32)

    def gather(self, observations: Array, actions: Array, were_taken: np.ndarray) -> Array:
        """Return the vectors for whole stretches of steps, as `begin` and `push` would.

        Args:
            observations: Shape [*batch, length, ..., observation_size], newest first.
            actions: The action that led to each.
            were_taken: Shape [*batch, length]. False where no action did.
        """
        time = were_taken.ndim - 1
        taken = were_taken.reshape(were_taken.shape + (1,) * (observations.ndim - 1 - time))
        actions = where(taken, self._taken(actions, observations), self._no_action)
        steps = join([observations, actions], -1, np.float32).swapaxes(time, -2)
        return copy_as(steps.reshape(*steps.shape[:-2], -1)[..., : self.size], np.float32)

    def last_action(self, vector: Array) -> tuple[Array, Array]:
        """Return the latest action as `ActionSpace.encode` does, and whether there was one."""
        return vector[..., self.observation_size : self.stride - 1], vector[..., self.stride - 1]

    def _taken(self, action: Array, observation: Array) -> Array:
        encoded = self.action.encode(action.reshape(*observation.shape[:-1], -1))
        return join([encoded, encoded[..., :1] * 0 + 1], -1)

    @cached_property
    def _no_action(self) -> np.ndarray:
        nothing = np.zeros(self.action.encoded_size + 1, np.float32)
        nothing[: len(self.action.low)] = np.clip(0, self.action.low, self.action.high)
        return nothing
