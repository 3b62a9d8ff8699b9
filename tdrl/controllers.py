"""A user's controller: a function from the env's own observation to the env's own action."""

import copy
import inspect
import traceback
from collections.abc import Callable
from functools import reduce
from types import CellType, FunctionType
from typing import Any

import numpy as np

from tdrl.arrays import on_host
from tdrl.errors import EnvError, TdrlError, printable, suggest
from tdrl.importing import import_module
from tdrl.randomness import GlobalRandomState
from tdrl.spaces import ActionSpace

ControllerSource = Any
"""`module:name`; a function of the observation, or an object that is one; or what builds either."""

_FORMS = (
    "A controller is a function from the observation to the action, an object with `__call__` or "
    "`act`, or a class or function that builds one and needs no arguments."
)


class Controller:
    """Runs a controller for one env. It shares no state with others from the same source.

    One with a `reset` is built once, and that is called before each episode, with the first
    observation if it takes one. Any other is built or copied anew for each episode.

    Args:
        checks: Whether the first call makes sure that copies of it have no state in common.
    """

    def __init__(self, source: ControllerSource, checks: bool = False) -> None:
        self._source = _imported(source) if isinstance(source, str) else source
        self._own, self._has_begun = self._build(), False
        self._is_new, self._checks = True, checks

    def reset(self) -> None:
        """Take the next observation for the first of an episode."""
        self._has_begun = False

    def __call__(self, observation: Any) -> Any:
        """Return the controller's action, as it gives it."""
        try:
            if not self._has_begun:
                self._begin(observation)
            return getattr(self._own, "act", self._own)(observation)
        except TdrlError:
            raise
        except Exception as error:
            raise _blame() from error

    def _begin(self, observation: Any) -> None:
        if self._is_new and self._checks:
            _require_own_state(self._source, observation)
        if callable(reset := getattr(self._own, "reset", None)):
            reset() if _takes(reset, 0) else reset(observation)
        elif not self._is_new:
            self._own = self._build()
        self._has_begun, self._is_new = True, False

    def _build(self) -> Any:
        source = self._source
        if _is_factory(source):
            try:
                made = source()
            except Exception as error:
                raise _blame() from error
        else:
            made = _copied(source)
        act = getattr(made, "act", made)
        if isinstance(made, type) or not (callable(act) and _takes(act, 1)):
            raise EnvError(f"The controller is {made!r:.80}. {_FORMS}")
        return made


def flat_action(action: Any, box: ActionSpace, rows: tuple[int, ...] = ()) -> np.ndarray:
    """Return a controller's action as float64 [*rows, actions], clipped to the env's box."""
    try:
        numbers = box.from_env(action) if box.leaves else on_host(action)
        flat = np.asarray(numbers, np.float64).reshape(*rows, box.size)
    except (TypeError, ValueError, LookupError):
        flat = np.array(np.nan)
    if not np.isfinite(flat).all():
        shapes = [f"{leaf.name} of shape {rows + leaf.shape}" for leaf in box.leaves]
        raise EnvError(
            f"The controller's action is {action!r:.80}, and the env takes finite numbers: "
            f"{', '.join(shapes) or f'an array of shape {rows + box.shape}'}."
        )
    return np.minimum(np.maximum(flat, box.low), box.high)


def _require_own_state(source: ControllerSource, observation: Any) -> None:
    """Refuse a controller whose copies answer the same first observation in different ways."""
    answers = set()
    for _ in range(3):
        with GlobalRandomState().forked(0), np.printoptions(floatmode="unique"):
            answers.add(repr(Controller(source)(copy.deepcopy(observation))))
    if len(answers) > 1:
        raise EnvError(
            "New copies of the controller give different actions for the same observation. It "
            "reads a clock or an unseeded generator, or it keeps its state in a global variable, "
            "which all envs would share. Keep the state in a class, and give that class."
        )


def env_action(action: Any, space: ActionSpace) -> Any:
    """Return a controller's action as the env takes it: numbers clipped, and choices checked."""
    if not space.counts:
        return space.to_env(flat_action(action, space))
    try:
        with np.errstate(invalid="raise"):
            flat = space.from_env(action).reshape(len(space.columns))
    except (TypeError, ValueError, LookupError, FloatingPointError):
        flat = np.full(len(space.columns), np.nan)
    chosen = zip(flat[len(space.low) :], space.counts, strict=True)
    if not (np.isfinite(flat).all() and all(each in range(count) for each, count in chosen)):
        example = space.to_env(space.random(np.random.default_rng(0)))
        raise EnvError(
            f"The controller's action is {action!r:.80}, and the env takes finite numbers and "
            f"valid choices, such as {example!r:.200}."
        )
    return space.to_env(flat[0] if space.discrete else flat)


def _imported(name: str) -> Any:
    module, _, path = name.rpartition(":")
    if module == "object":
        raise TdrlError(
            printable(
                f"This run's controller was given as an object, {path:.60}. Give it again: from "
                "Python as controller=..., or as --controller module:name."
            )
        )
    if not module:
        raise TdrlError(f"--controller takes module:name or file.py:name, not {name!r:.80}.")

    def member(owner: Any, attribute: str) -> Any:
        if not hasattr(owner, attribute):
            known = [each for each in dir(owner) if not each.startswith("_")]
            raise TdrlError(f"{module} has no controller {path!r}.{suggest(attribute, known)}")
        return getattr(owner, attribute)

    try:
        return reduce(member, path.split("."), import_module(module))
    except (ImportError, ValueError) as error:
        raise TdrlError(f"Cannot import the module of {name!r}: {error}.") from error


def _is_factory(source: Any) -> bool:
    if not callable(source) or not _takes(source, 0):
        return False
    if isinstance(source, type):
        return True
    # A torch module, for one, takes any arguments.
    kinds = {each.kind for each in inspect.signature(source).parameters.values()}
    return inspect.Parameter.VAR_POSITIONAL not in kinds and not hasattr(source, "act")


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a compiled function has no signature
        return count == 1
    return True


def _copied(source: Any) -> Any:
    try:
        return _with_own_state(source, {})
    except Exception as error:
        raise EnvError(
            f"Each env needs a controller of its own, and this one cannot be copied ({error}). "
            "Give its class, or a function that builds one and needs no arguments."
        ) from error


def _with_own_state(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy. `deepcopy` alone would share a function's closure, defaults and attributes."""
    if inspect.ismodule(value):
        return value
    if id(value) in memo or not isinstance(value, FunctionType):
        return copy.deepcopy(value, memo)
    theirs = value.__closure__ or ()
    new = [cell for cell in theirs if id(cell) not in memo]
    cells = tuple(memo.setdefault(id(cell), CellType()) for cell in theirs)
    own = memo[id(value)] = FunctionType(value.__code__, value.__globals__, closure=cells)
    for cell in new:
        memo[id(cell)].cell_contents = _with_own_state(cell.cell_contents, memo)
    own.__defaults__ = copy.deepcopy(value.__defaults__, memo)
    own.__kwdefaults__ = copy.deepcopy(value.__kwdefaults__, memo)
    vars(own).update({name: _with_own_state(each, memo) for name, each in vars(value).items()})
    return own


def _blame() -> EnvError:
    return EnvError(f"The controller raised an exception:\n{traceback.format_exc().rstrip()}")
