"""A simulator in a closed loop with a controller, which acts at every frame."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tdrl.controllers import Controller, ControllerSource, env_action, flat_action
from tdrl.envs.batches.member import Member
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.simulators.adapters import Simulator
from tdrl.errors import EnvError
from tdrl.spaces import CONTROLLER_ACTION, UNBOUNDED, ActionSpace, Feature, Spaces

USUAL_CORRECTION = 0.2  # of the action's range, either way
NEEDS_SINGLES = (
    "--controller needs single envs, and this is a batch with no members. Give a function that "
    "builds one env, and no --simulator."
)
_CHECKED = range(1, 5)  # the members that look for a shared state, which cannot harm a lone one


def with_correction(spaces: Spaces, most: Sequence[float] = ()) -> Spaces:
    """Return the spaces of a policy that sees a controller's action, and adds at most `most`."""
    box = spaces.action
    if box.kind != "continuous" or spaces.agents:
        raise EnvError(
            "Only one agent's continuous actions can be corrected, so train without --controller. "
            "`tdrl eval --controller` compares with any controller."
        )
    if len(most) not in (0, 1, box.size):
        raise EnvError(
            f"--max-correction takes one number, or one for each of the env's {box.size} actions."
        )
    ranges = np.subtract(box.high, box.low)
    if not most and (ranges > UNBOUNDED).any():
        raise EnvError("The env's actions are unbounded, so give --max-correction, in their units.")
    if any(feature.path == (CONTROLLER_ACTION,) for feature in spaces.features):
        raise EnvError(
            f"With --controller, the observation's key {CONTROLLER_ACTION!r} needs another name."
        )
    high = np.broadcast_to(np.array(most or USUAL_CORRECTION * ranges, np.float32), box.size)
    action = ActionSpace((box.size,), "float32", tuple((-high).tolist()), tuple(high.tolist()))
    features = (*spaces.features, Feature((CONTROLLER_ACTION,), (box.size,)))
    return replace(spaces, features=features, action=action, corrected=box)


def make_member(
    simulator: Simulator, spaces: Spaces, controller: ControllerSource, index: int, **options: Any
) -> Member:
    """Return the `Member` for a place in a batch, with any controller of `with_correction`."""
    if controller is None:
        return Member(simulator, spaces, **options)
    return _CorrectedMember(simulator, spaces, controller, index, **options)


class _CorrectedMember(Member):
    """A member whose actions are added to a controller's, and whose vector ends with that one."""

    def __init__(
        self, simulator: Simulator, spaces: Spaces, controller: Any, index: int, **options: Any
    ) -> None:
        super().__init__(simulator, spaces.uncorrected, **options)
        self.spaces, self._controller = spaces, Controller(controller, index in _CHECKED)

    def begin(self, seed: int, within: bool) -> dict[str, Any] | None:
        self._controller.reset()
        return super().begin(seed, within)

    def load_start(self, start: dict[str, Any]) -> None:
        self._controller.reset()
        super().load_start(start)

    def step(self, action: Any, observes: bool) -> tuple[Any, bool, bool, np.ndarray | None]:
        return super().step(self._env_spaces.action.to_env(self._proposal + action), True)

    def _observe(self, raw: Any, over: bool = False) -> None:
        super()._observe(raw, over)
        self._proposal = flat_action(self._controller(raw), self._env_spaces.action)
        self.entries = self.spaces.with_controller_action(self.entries, self._proposal)


@contextmanager
def driven_by(env: FlatEnv, controller: ControllerSource) -> Iterator[None]:
    """Have a controller act for each of the env's members, whatever actions the env is given."""
    members: list[Any] = getattr(env.episodes.batch, "members", [None])
    if not all(isinstance(member, Member) for member in members):
        raise EnvError(NEEDS_SINGLES)
    simulators = [member.simulator for member in members]
    try:
        for index, member in enumerate(members):
            member.simulator = _Driven(member.simulator, controller, index)
        yield
    finally:
        for member, simulator in zip(members, simulators, strict=True):
            member.simulator = simulator


class _Driven:
    """Stands for a simulator, and gives it a controller's actions."""

    def __init__(self, simulator: Simulator, source: ControllerSource, index: int) -> None:
        self._simulator, self._controller = simulator, Controller(source, index in _CHECKED)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._simulator, name)

    def reset(self, seed: int) -> Any:
        self._controller.reset()
        self._raw = self._simulator.reset(seed)
        return self._raw

    def step(self, _: Any) -> tuple[Any, ...]:
        simulator, action = self._simulator, self._controller(self._raw)
        if not simulator.spaces.agents:
            action = env_action(action, simulator.spaces.action)
        simulator.observes = True
        self._raw, *outcome = simulator.step(action)
        return self._raw, *outcome
