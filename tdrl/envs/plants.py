"""An env that is one physical plant: it is opened once, never tried out, and always closed."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase

from tdrl.arrays import Array
from tdrl.envs.batches.singles import SimulatorEnv
from tdrl.envs.building.factory import EnvSource, SimulatorFactory
from tdrl.envs.engine.episodes import Arrays
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.making import make_env
from tdrl.envs.stock.clock import LATE, StepClock
from tdrl.errors import EnvError, log
from tdrl.global_state import collect_garbage, unwinding_on_sigterm, without_pauses
from tdrl.spaces import MASK
from tdrl.system import real_time_priority

_SECONDS_TO_ACT = 1.0
_HIDDEN_MASK = (
    f"The plant gives an {MASK} in `info`, which is only seen after a reset, and --real tries "
    "nothing out. Return the mask from a method `action_masks()` too. To ignore it, give "
    "--no-action-masks."
)


class Plant:
    """The one instance of an env, which all envs from `env` take turns on.

    It is a context that closes the instance, also on SIGTERM.

    Args:
        source: As for `make_env`, and so are `kwargs` and `seed`.
        period: The seconds from one frame to the next, if they are to keep a clock.
        render: Whether its rendered frames will be observed.

    Attributes:
        clock: The frames' `StepClock`, or None.
    """

    def __init__(
        self,
        source: EnvSource,
        kwargs: Mapping[str, Any] | None = None,
        period: float | None = None,
        seed: int = 0,
        render: bool = False,
    ) -> None:
        self.clock = None if period is None else StepClock(period)
        with ExitStack() as stack:
            stack.enter_context(unwinding_on_sigterm())
            self.simulator = own = SimulatorFactory(source, kwargs, render).take_only(seed)
            self._instance = stack.enter_context(ExitStack())
            self._instance.callback(self._tell_of_late_steps)
            self._instance.callback(own.close)
            self._cleanup = stack.pop_all()
        self._own_reset, self._own_step = own.reset, own.step
        self._may_hide_masks, own.may_hide_masks = own.may_hide_masks, False  # or it is tried out
        self._refuses_masks = self._has_begun = False
        vars(own).update(reset=self._reset, step=self._step, close=lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def close(self) -> None:
        """Close the instance ahead of the context's end."""
        self._instance.close()

    def stepping(self) -> AbstractContextManager[None]:
        """Return a context for the thread that takes the steps, which a clock makes urgent."""
        return nullcontext() if self.clock is None else real_time_priority()

    def may_act(self, is_stopping: Callable[[], object]) -> bool:
        """Wait until the next step is near, unless there is to be none. A period can be long."""
        while not is_stopping():
            if self.clock is None or self.clock.seconds_left < _SECONDS_TO_ACT:
                return True
            time.sleep(0.1)
        return False

    def env(self, seed: int, **options: Any) -> FlatEnv:
        """Return a batch of this one env, without touching it. `options` are `make_env`'s."""
        options |= {"num_envs": 1, "kwargs": None, "subprocess": False, "simulator": "default"}
        options["costs"] = options.get("costs") or 0  # or a copy is tried out
        env = make_env(self.simulator, seed, **options)
        takes_masks = options.get("action_masks", True) and env.spaces.action.kind != "continuous"
        self._refuses_masks = self._may_hide_masks and takes_masks and not env.spaces.masks
        return env

    def _tell_of_late_steps(self) -> None:
        if (clock := self.clock) is not None and clock.late_steps:
            log.warning(
                f"{clock.late_steps:,} of {clock.steps:,} steps were more than "
                f"{LATE * clock.period:g} s late, and the worst by {clock.max_lateness:.3g} s."
            )

    def _reset(self, seed: int) -> Any:
        if self.clock is not None:
            if not self._has_begun:
                self._instance.enter_context(without_pauses())
            collect_garbage()
            self.clock.restart()
        self._has_begun = True
        observation = self._own_reset(seed)
        if self._refuses_masks and isinstance(info := self.simulator.info, Mapping):
            infos = [info.get(agent, ()) for agent in self.simulator.spaces.agents] or [info]
            if any(MASK in each for each in infos):
                raise EnvError(_HIDDEN_MASK)
        return observation

    def _step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        if self.clock is not None:
            self.clock.wait()
        return self._own_step(action)


class PlantEnv(SimulatorEnv):
    """An env of a `Plant` whose episodes begin with `begin_episode` alone.

    A collector resets its env when it is built, and as soon as an episode ends. Here that only
    reads the latest observation, which is all zeros before the first episode.

    Attributes:
        is_playing: Whether an episode has begun. The collector clears it when one ends.
    """

    def __init__(self, plant: Plant, seed: int, **options: Any) -> None:
        super().__init__(plant.env(seed, **options).episodes)
        self.plant, self.is_playing = plant, False
        blank = self.observation_spec.zero().exclude("is_init", "cost")
        self.episodes.entries = {
            key: np.ones_like(x.numpy()) if key in (MASK, "alive") else x.numpy()
            for key, x in blank.items()
        }

    def begin_episode(self) -> None:
        """Reset the plant."""
        self.episodes.reset()
        self.is_playing = True

    def advance(self, action: Array, chosen: np.ndarray | None = None) -> Arrays:
        if not self.is_playing:
            raise EnvError("With --real, only the collector of run.make_collector() takes steps.")
        return super().advance(action, chosen)

    def reset_ended(self, after: Arrays) -> bool:
        return False

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        return self.start_of_step()
