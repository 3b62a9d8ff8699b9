"""How an env behaves, as steps with random actions show it."""

import math
from dataclasses import dataclass

import numpy as np
from tensordict import NestedKey, TensorDictBase

from tdrl.protocols import AUTORESET

LONG = 500
"""The frames of each env in a usual warm-up. No longer time limit can be told from none."""
_LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # in steps
_FEWEST_STEPS, _MOST_ENTRIES = 200, 256


@dataclass(frozen=True)
class Behaviour:
    """What rules know of an env's episodes. The values are coarse, so that seeds seldom differ.

    Attributes:
        terminates: Whether episodes can terminate, or None if too little was seen to tell.
        time_limit: The frames after which they all end, if that is known and at most `LONG`.
        length: The frames that half of them last under random actions, to the nearest power of 2;
            or None if so many did not end.
        time_scale: The frames in which the state moves, from 1 to 64 steps; or None if unknown.
        shaped: Whether most rewards tell one state from another; or None if unknown.
        unit_sized: Whether observations suit a network as they are; or None if unknown.
    """

    terminates: bool | None = None
    time_limit: int | None = None
    length: int | None = None
    time_scale: int | None = None
    shaped: bool | None = None
    unit_sized: bool | None = None


def behaviour_of(steps: TensorDictBase, repeat: int = 1) -> Behaviour:
    """Measure steps of the shape [envs, time], which begin with resets and last `repeat` frames."""
    after = steps["next"]
    terminated, done = (after[key].numpy()[..., 0] for key in ("terminated", "done"))
    starts = np.ones_like(done)
    starts[:, 1:] = done[:, :-1]
    first = np.flatnonzero(starts)
    last = np.append(first[1:], done.size) - 1
    if AUTORESET in steps:  # a step that is spent on a reset is an episode of its own
        is_played = (first < last) | ~steps[AUTORESET].numpy().ravel()[first]
        first, last = first[is_played], last[is_played]
    frames, ended = (last - first + 1) * repeat, done.ravel()[last]
    cut = frames[ended & ~terminated.ravel()[last]]
    if ended.sum() > 3 and np.ptp(frames[ended]) == 0:  # also if the env calls that a termination
        cut = frames[ended]
    limit = int(cut.max()) if cut.size and cut.max() == frames.max() else None
    has_seen_enough = limit is not None or done.shape[1] * repeat >= LONG // 2
    half = np.median(frames[ended]) if 2 * ended.sum() > len(ended) else None
    can_tell = steps.numel() >= _FEWEST_STEPS and steps["action"].is_floating_point()
    scale = _time_scale(steps, np.cumsum(starts)) if can_tell else None
    return Behaviour(
        terminates=True if terminated.any() else False if has_seen_enough else None,
        time_limit=limit if limit and limit <= LONG else None,
        length=None if half is None else 2 ** round(math.log2(half)),
        time_scale=scale and scale * repeat,
        shaped=_is_shaped(steps) if can_tell else None,
        unit_sized=_is_unit_sized(steps) if can_tell else None,
    )


def _columns(steps: TensorDictBase, *keys: NestedKey) -> list[np.ndarray]:
    return [steps[key].numpy().reshape(steps.numel(), -1).astype(float) for key in keys]


def _is_shaped(steps: TensorDictBase) -> bool:
    """Tell whether the middle half of the rewards varies, and by more than a cost of the action."""
    reward, actions = _columns(steps, ("next", "reward"), "action")
    if np.isin(reward, [reward.min(), reward.max()]).mean() > 0.95:  # on or off, however often
        return False
    low, high = np.quantile(reward, [0.25, 0.75])
    is_usual = ((low <= reward) & (reward <= high)).all(1)
    costs = np.hstack([np.ones_like(reward), actions, np.abs(actions), actions**2])[is_usual]
    rest = reward[is_usual] - costs @ np.linalg.lstsq(costs, reward[is_usual])[0]
    return bool(high > low and rest.std() > 1e-3 * reward.std())


def _is_unit_sized(steps: TensorDictBase) -> bool:
    """Tell whether no entry is above 2 in size, and a quarter of those that vary spread by 0.01."""
    (state,) = _columns(steps, ("next", "observation"))
    spreads = state.std(0)[np.ptp(state, axis=0) > 0]
    return bool(spreads.size and np.abs(state).max() <= 2 and np.quantile(spreads, 0.75) >= 0.01)


def _time_scale(steps: TensorDictBase, episode: np.ndarray) -> int | None:
    """The fewest steps in which the state or the reward turns over, or the actions show.

    The last tells an arm, which drifts slowly and yet obeys at once, from an oven.
    """
    state, reward, actions = _columns(steps, ("next", "observation"), ("next", "reward"), "action")
    state = state[:, :: math.ceil(state.shape[1] / _MOST_ENTRIES)]
    state, reward = (_standardised(_moving(each, episode), episode) for each in (state, reward))
    shares = _shares_of_actions(state, _standardised(actions, np.zeros_like(episode)), episode)
    is_state = shares.max(0) < 0.9  # and no copy of an action
    if not is_state.any():
        return None
    explained = shares[:, is_state].cumsum(0).max(1)
    response = next((lag for lag in _LAGS if explained[lag - 1] >= 0.25), _LAGS[-1])
    of_state = np.sort(_turnover(state[:, is_state], episode))
    return int(min(response, of_state[len(of_state) // 2], *_turnover(reward, episode)))


def _changes(values: np.ndarray, episode: np.ndarray, lag: int) -> np.ndarray:
    changes: np.ndarray = (values[lag:] - values[:-lag])[episode[lag:] == episode[:-lag]]
    return changes


def _moving(values: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """Leave out constants, set points and clocks, whose change is nearly always the same."""
    changes = _changes(values, episode, 1)
    if not len(changes):
        return values[:, :0]
    rounding = 1e-6 * np.abs(values).max(0)
    return values[:, (np.abs(changes - np.median(changes, 0)) > rounding).mean(0) > 0.1]


def _standardised(values: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """Each episode is centred by itself, so that the spread of the resets does not count."""
    _, first, counts = np.unique(episode, return_index=True, return_counts=True)
    centred = values - np.repeat(np.add.reduceat(values, first) / counts[:, None], counts, 0)
    scaled: np.ndarray = centred / np.maximum(centred.std(0), 1e-300)
    return scaled


def _turnover(values: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """For each entry, the first lag over which it changes by as much as it spreads."""
    lags = np.full(values.shape[1], _LAGS[-1])
    for lag in reversed(_LAGS):
        changes = _changes(values, episode, lag)
        lags[(changes**2).sum(0) >= len(changes)] = lag  # true also if no episode is that long
    return lags


def _shares_of_actions(state: np.ndarray, actions: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """The share of each entry's variance that the action of so many steps before explains.

    Random actions are independent, so these shares add up. The shape is [lags, entries].
    """
    count, shares = len(state), []
    for lag in range(_LAGS[-1]):
        is_same = episode[lag:] == episode[: count - lag]
        correlations = actions[: count - lag][is_same].T @ state[lag:][is_same] / count
        shares.append((correlations**2 - is_same.mean() / count).sum(0))  # less what chance gives
    return np.array(shares)
