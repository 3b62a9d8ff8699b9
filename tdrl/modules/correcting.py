"""How a policy that corrects a controller acts outside its env."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tdrl.controllers import Controller, flat_action
from tdrl.errors import TdrlError
from tdrl.modules.acting import Entries
from tdrl.spaces import Spaces


class Correcting:
    """Adds a correction to a controller's action at every frame, and holds it as training did.

    Attributes:
        controller: What is asked if no action of a controller is given.
        held: The frames from one correction to the next.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._spaces, self._box = spaces, spaces.uncorrected.action
        self.controller: Controller | None = None
        self.held = max(spaces.held, 1)
        self._frames, self._correction = 0, np.zeros(0)

    def reset(self, is_partial: bool) -> None:
        """Begin a new episode."""
        if is_partial and self.held > 1:
            raise TdrlError(
                "This policy holds a correction for several frames, so all rows of a batch have "
                "to start together. Call reset(), or load one policy for each env."
            )
        self._frames = 0
        if self.controller is not None:
            self.controller.reset()

    def act(
        self, observation: Any, entries: Entries, given: Any, decide: Callable[[Entries], Any]
    ) -> Any:
        """Return the env's own action.

        Args:
            entries: Those of the `observation`.
            given: The controller's action, or None.
            decide: Returns the correction for the entries with the controller's action.
        """
        rows = self._spaces.uncorrected.batch_shape(entries)
        if given is None and self.controller is None:
            raise TdrlError(
                "This policy corrects a controller, which is not stored with it. Give it, as "
                "load_policy(run, controller=...), or give act(observation, controller_action=...)."
            )
        if given is None and rows:
            raise TdrlError("A controller serves one env. For a batch, give controller_action=.")
        if given is None and self.controller is not None:
            given = self.controller(observation)
        proposal = flat_action(given, self._box, rows)
        if self._correction.shape != proposal.shape:
            self._frames = 0
        if self._frames == 0:
            self._correction = decide(self._spaces.with_controller_action(entries, proposal))
        self._frames = (self._frames + 1) % self.held
        return self._box.to_env(proposal + self._correction)
