"""Deterministic episodes, and how the critic's estimates compare with their returns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tdrl.envs import SimulatorEnv
from tdrl.envs.costs import per_cost
from tdrl.errors import EnvError

MAX_DECISIONS = 100_000
ValueFunction = Callable[[Tensor, Tensor], Tensor]


class _Episode:
    def __init__(self) -> None:
        self.observations: list[Any] = []
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.cost: np.ndarray = np.zeros(())
        self.terminated = False


@torch.no_grad()
def evaluate(
    env: SimulatorEnv,
    policy: Callable[[TensorDictBase], TensorDictBase],
    episodes: int,
    value: ValueFunction | None = None,
    discount: float = 0.99,
) -> dict[str, float]:
    """Mean results of `episodes` episodes, with lengths in decisions.

    Each env plays a fixed share of them, so that short episodes are not favoured. With `value`, a
    critic's estimate for raw observations and actions, the result also has the value diagnostic.
    """
    played = play(env, policy, episodes)
    returns = [sum(episode.rewards) for episode in played]
    results = {
        "return": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "length": float(np.mean([len(episode.rewards) for episode in played])),
    }
    results |= per_cost("cost", np.mean([episode.cost for episode in played], axis=0))
    if value is not None:
        pairs = [_estimates_and_returns(episode, policy, value, discount) for episode in played]
        estimates, discounted = np.concatenate(pairs, axis=1).mean(1).tolist()
        results |= {"value_estimate": estimates, "value_monte_carlo": discounted}
    return results


def play(
    env: SimulatorEnv, policy: Callable[[TensorDictBase], TensorDictBase], episodes: int
) -> list[_Episode]:
    streams = env.streams
    left = [len(range(index, episodes, len(streams))) for index in range(len(streams))]
    current, played = [_Episode() for _ in streams], []
    env.reset()
    while any(left):
        inputs = {key: np.array([s.entries[key] for s in streams]) for key in env.spaces.keys}
        inputs["is_init"] = np.array([[stream.frames == 0] for stream in streams])
        actions = policy(TensorDict(inputs, [len(streams)]))["action"].numpy()
        for index in np.flatnonzero(left).tolist():
            streams[index].prepare(actions[index, ...])
        for index, (stream, episode) in enumerate(zip(streams, current, strict=True)):
            if not left[index]:
                continue
            episode.observations.append(stream.entries.get("observation"))
            episode.actions.append(actions[index, ...])
            reward, episode.terminated, truncated = stream.step(actions[index, ...])
            episode.rewards.append(float(np.sum(reward)) if env.spaces.agents else reward)
            episode.cost = episode.cost + stream.cost
            if episode.terminated or truncated:
                episode.observations.append(stream.entries.get("observation"))
                played.append(episode)
                current[index], left[index] = _Episode(), left[index] - 1
                if left[index]:
                    stream.reset()
            elif len(episode.rewards) == MAX_DECISIONS:
                raise EnvError(
                    f"An evaluation episode has not ended after {MAX_DECISIONS:,} decisions. "
                    "Give the env a time limit, or set --max-episode-steps."
                )
    return played


def _act(policy: Callable[[TensorDictBase], TensorDictBase], observations: Tensor) -> Tensor:
    action: Tensor = policy(TensorDict({"observation": observations}, [len(observations)]))[
        "action"
    ]
    return action


def _estimates_and_returns(
    episode: _Episode,
    policy: Callable[[TensorDictBase], TensorDictBase],
    value: ValueFunction,
    discount: float,
) -> np.ndarray:
    """[2, steps]. The critic also values what lies past a time limit, where no reward was seen.

    So the tail of a truncated episode is filled in by the critic, and only the first half of its
    steps count, where that tail weighs least.
    """
    observations = torch.from_numpy(np.array(episode.observations))
    actions = torch.from_numpy(np.array(episode.actions))
    estimates = value(observations, torch.cat([actions, _act(policy, observations[-1:])])).tolist()
    returns = [0.0 if episode.terminated else estimates[-1]]
    for reward in reversed(episode.rewards):
        returns.append(reward + discount * returns[-1])
    count = len(actions) if episode.terminated else (len(actions) + 1) // 2
    return np.array([estimates[:count], returns[::-1][:count]])
