"""Steps that keep a clock."""

import math
import time
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import Transform

from tdrl.errors import EnvError

LATE = 0.2  # of a period


class StepClock:
    """Gives each step its moment, `period` seconds after that of the step before.

    A step that comes more than a fifth of a period after its moment is late. The clock then goes
    on from that step, so no burst of steps makes up for the lost time.

    Attributes:
        steps: How many it has let pass.
        late_steps: How many of them were late.
        max_lateness: The longest that a step came after its moment, in seconds.
    """

    def __init__(self, period: float) -> None:
        if not 0 < period < math.inf:
            raise EnvError(f"A period is a number of seconds above 0, not {period}.")
        self.period = period
        self.steps = self.late_steps = 0
        self.max_lateness = 0.0
        self._due, self._is_first = -math.inf, True

    @property
    def seconds_left(self) -> float:
        """The time until the next step's moment."""
        return self._due - time.perf_counter()

    def restart(self) -> None:
        """Note a reset, which may take any time: the next step cannot be late, nor come early."""
        self._is_first = True

    def wait(self) -> None:
        """Return at the next step's moment."""
        now = time.perf_counter()
        if self._is_first:
            self._due, self._is_first = max(self._due, now), False
        if now < self._due:
            time.sleep(self._due - now)
            now = time.perf_counter()
        self.steps += 1
        self.max_lateness = max(self.max_lateness, now - self._due)
        if now - self._due > LATE * self.period:
            self.late_steps += 1
            self._due = now
        self._due += self.period


class FixedPeriod(Transform):
    """Steps any TorchRL env every `period` seconds. Its `clock` counts the late steps."""

    def __init__(self, period: float) -> None:
        super().__init__()
        self.clock = StepClock(period)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.clock.wait()
        return tensordict

    def _reset(self, tensordict: Any, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self.clock.restart()
        return tensordict_reset
