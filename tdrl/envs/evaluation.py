"""Deterministic episodes, and how the critic's estimates compare with their returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdrl.envs.batches.singles import SimulatorEnv
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.engine.info import REACHED, SUCCESS, by_name
from tdrl.envs.probes.costs import per_cost
from tdrl.envs.specs.reading import torchrl_entries
from tdrl.envs.specs.roles import with_roles
from tdrl.envs.stock.progress import layers
from tdrl.envs.stock.translation import Translation
from tdrl.errors import EnvError
from tdrl.internals.envs import unchecked_tensordict
from tdrl.protocols import AUTORESET
from tdrl.spaces import Spaces

MAX_DECISIONS = 100_000
ValueFunction = Callable[[Tensor, Tensor], Tensor]
PolicyCall = Callable[[TensorDictBase], TensorDictBase]


@dataclass
class _Episode:
    observations: list[Any] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    cost: np.ndarray = field(default_factory=lambda: np.zeros(()))
    terminated: bool = False
    info: dict[str, float] = field(default_factory=dict)
    place: tuple[int, int] = (0, 0)
    """With single envs, which one it was and how many episodes were left. These decide its seed."""

    def add(self, observation: Any, action: np.ndarray, reward: float, cost: np.ndarray) -> None:
        if len(self.rewards) >= MAX_DECISIONS:
            raise EnvError(
                f"An evaluation episode has not ended after {MAX_DECISIONS:,} decisions. "
                "Give the env a time limit, or set --max-episode-steps."
            )
        self.observations.append(observation)
        self.actions.append(action)
        self.rewards.append(reward)
        self.cost = self.cost + cost

    def movement(self, spaces: Spaces) -> float:
        """The sum of the action's changes, in ranges or switches, as a mean over its parts."""
        space, rows = spaces.network_action, (len(self.actions), *spaces.agent_shape)
        actions = np.reshape(self.actions, (*rows, -1))
        if spaces.corrected is not None:
            space, end = spaces.corrected, spaces.unstacked.observation_size
            proposed = np.array(self.observations[: len(actions)])[:, end - space.size : end]
            actions = np.clip(proposed + actions, space.low, space.high)
        encoded = space.encode(actions)
        return float(space.distance(encoded[1:], encoded[:-1]).sum(0).mean())


@torch.no_grad()
def evaluate(
    env: EnvBase,
    policy: PolicyCall,
    episodes: int,
    value: ValueFunction | None = None,
    discount: float = 0.99,
) -> dict[str, float]:
    """Play whole episodes without exploration, as `env.rollout` would, and average them.

    Args:
        env: Any `EnvBase`, with its transforms. Each env of a batch plays a fixed share of the
            episodes, so that short ones are not favoured.
        policy: A function or module that sets the action in a TensorDict. One of tdrl's also
            plays on a stock env with the keys and the action encoding of that env.
        episodes: How many to play in all.
        value: A critic's estimate, of shape [steps], for `observation`s and actions.
        discount: The discount of that estimate.

    Returns:
        `return`, `return_std`, `length` in decisions, and any costs, `success` and `info/...`.
        On an env from `make_env`, also `movement`, the summed change of the action.
        With `value`, also the mean `value_estimate`, and beside it the discounted return,
        `value_monte_carlo`.
    """
    return summarize(env, play(env, policy, episodes), policy, value, discount)


@torch.no_grad()
def summarize(
    env: EnvBase,
    played: list[_Episode],
    policy: PolicyCall,
    value: ValueFunction | None = None,
    discount: float = 0.99,
) -> dict[str, float]:
    """Return the results of `evaluate`, for the episodes that `play` has returned."""
    returns = [sum(episode.rewards) for episode in played]
    results = {
        "return": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "length": float(np.mean([len(episode.rewards) for episode in played])),
    }
    if isinstance(env, FlatEnv):
        results["movement"] = float(np.mean([episode.movement(env.spaces) for episode in played]))
    results |= per_cost("cost", np.mean([episode.cost for episode in played], axis=0))
    told = by_name([episode.info for episode in played])
    results |= {name: float(np.mean(values)) for name, values in told.items()}
    if value is not None:
        pairs = [_estimates_and_returns(episode, policy, value, discount) for episode in played]
        estimates, discounted = np.concatenate(pairs, axis=1).mean(1).tolist()
        results |= {"value_estimate": estimates, "value_monte_carlo": discounted}
    return results


@torch.no_grad()
def play(env: EnvBase, policy: PolicyCall, episodes: int) -> list[_Episode]:
    """Play the episodes of `evaluate`, and return the `rewards` and the summed `cost` of each."""
    if episodes < 1:
        raise EnvError(f"An evaluation needs at least 1 episode, not {episodes}.")
    with set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True):
        # A stock module may need more than the observation, such as its own earlier outputs.
        stock = hasattr(policy, "in_keys") and _spaces_of(policy) is None
        if type(env) is SimulatorEnv and not stock:
            return _play_singles(env, policy, episodes)
        return _play_batch(env, policy, episodes)


def _spaces_of(policy: Any) -> Spaces | None:
    """Return the spaces of a `Policy` or an `Explorer`, and None for any other policy."""
    spaces = getattr(getattr(policy, "policy", policy), "spaces", None)
    return spaces if isinstance(spaces, Spaces) else None


def _shares(episodes: int, envs: int) -> list[int]:
    return [len(range(index, episodes, envs)) for index in range(envs)]


def _play_batch(env: EnvBase, policy: PolicyCall, episodes: int) -> list[_Episode]:
    """Step the whole batch of any env, and follow no more of its envs than there are episodes."""
    envs = env.batch_size.numel()
    left = _shares(episodes, min(envs, episodes))
    current, played = [_Episode() for _ in left], []
    rewards = [key for key in env.reward_keys if key != "cost"]
    ends = ["done"] if "done" in env.done_keys else env.done_keys

    def rows(entries: TensorDictBase, key: Any) -> Any:
        value = entries.get(key, None)
        if not torch.is_tensor(value):
            return [None] * len(left)
        own = value.reshape(envs, *value.shape[len(env.batch_size) :])
        return own[: len(left)].numpy(force=True).copy()

    spaces, translated = _spaces_of(policy), None
    base = layers(env)[-1]
    if spaces is not None and not isinstance(base, FlatEnv):
        translated = _Translated(policy, spaces, env)
    state, done = env.reset(), np.ones(envs, bool)
    while any(left):
        before = rows(state, "observation")  # an env may overwrite its tensors
        state = translated(state, done) if translated else policy(state)
        step, state = env.step_and_maybe_reset(state)
        after, actions = step.get("next"), rows(step, "action")
        paid, costs = [rows(after, key) for key in rewards], rows(after, "cost")
        done = torch.cat([after.get(key).reshape(envs, -1) for key in ends], 1).any(1).cpu().numpy()
        unplayed, reached = rows(step, AUTORESET), rows(after, REACHED)
        for index in np.flatnonzero(left).tolist():
            episode = current[index]
            if unplayed[index] and not episode.rewards:  # a step that was spent on a reset
                continue
            reward = sum(float(np.sum(part[index])) for part in paid)
            cost = np.ravel([] if costs[index] is None else costs[index])
            episode.add(before[index], actions[index], reward, cost)
            if reached[index] is not None:
                best = max(episode.info.get("success", 0.0), float(np.mean(reached[index])))
                episode.info = {"success": best}
            if done[index]:
                episode.observations.append(rows(after, "observation")[index])
                episode.terminated = bool(np.any(rows(after, "terminated")[index]))
                if isinstance(base, FlatEnv):
                    episode.info = base.episode_info(index)
                elif SUCCESS in after:
                    episode.info = {"success": float(np.mean(rows(after, SUCCESS)[index]))}
                played.append(episode)
                current[index], left[index] = _Episode(), left[index] - 1
    return played


class _Translated:
    """Gives a policy of tdrl's its flat entries on a stock env, and that env its own actions."""

    def __init__(self, policy: PolicyCall, spaces: Spaces, env: EnvBase) -> None:
        self._policy, self._translation = policy, Translation(env)
        own, keys = self._translation.spaces, env.observation_spec.keys(True, True)
        spaces = replace(spaces, privileged=())  # the policy acts without them
        if all(feature.path and feature.path in keys for feature in spaces.features):
            own = self._translation.spaces = replace(own, features=spaces.features)
        if spaces.masks:
            own = self._translation.spaces = with_roles(own, others=torchrl_entries(env))
        same_actions = own.action.layout == spaces.action.layout
        if own.observation_spec() != spaces.observation_spec() or not same_actions:
            raise EnvError(
                "The env has other observations or actions than the policy. If the policy stacks "
                "steps, evaluate it on make_env(env, frame_stack=...) or (env, history=...)."
            )

    def __call__(self, state: TensorDictBase, is_init: np.ndarray) -> TensorDictBase:
        entries = self._translation.encode(state) | {"is_init": is_init[:, None]}
        action = self._policy(TensorDict(entries, [len(is_init)]))["action"].numpy(force=True)
        return self._translation.set_action(state, self._translation.spaces.to_env(action))


def _play_singles(env: SimulatorEnv, policy: PolicyCall, episodes: int) -> list[_Episode]:
    """Step the simulators themselves, so that those that have played their share can rest."""
    engine, batch = env.episodes, env.episodes.batch
    left, shape = _shares(episodes, batch.size), torch.Size([batch.size])
    current, played = [_Episode() for _ in left], []
    env.reset()
    while playing := np.flatnonzero(left).tolist():
        before: Any = engine.entries.get("observation", [None] * batch.size)
        inputs = {key: torch.from_numpy(engine.entries[key].copy()) for key in env.spaces.keys}
        inputs["is_init"] = torch.from_numpy(batch.frames == 0)
        actions = policy(unchecked_tensordict(inputs, shape))["action"].numpy(force=True)
        chosen = None if all(left) else batch.mask_of(playing)
        _, terminated, _, done = engine.step(actions, chosen)
        rewards, again = engine.exact_reward.sum(1).tolist(), []
        for index in playing:
            episode = current[index]
            episode.add(before[index], actions[index, ...], rewards[index], engine.cost[index])
            if done[index, 0]:
                episode.observations.append(engine.entries.get("observation", before)[index])
                episode.terminated, episode.info = terminated[index, 0], env.episode_info(index)
                episode.place = index, left[index]
                played.append(episode)
                current[index], left[index] = _Episode(), left[index] - 1
                if left[index]:
                    again.append(index)
        if again:
            engine.reset(batch.mask_of(again))
    return played


def _estimates_and_returns(
    episode: _Episode, policy: PolicyCall, value: ValueFunction, discount: float
) -> np.ndarray:
    """[2, steps]. The critic also values what lies past a time limit, where no reward was seen.

    So the tail of a truncated episode is filled in by the critic, and only the first half of its
    steps count, where that tail weighs least.
    """
    observations = torch.from_numpy(np.array(episode.observations))
    actions = torch.from_numpy(np.array(episode.actions))
    with set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True):
        last_action = policy(TensorDict({"observation": observations[-1:]}, [1]))["action"]
    estimates = value(observations, torch.cat([actions, last_action])).tolist()
    returns = [0.0 if episode.terminated else estimates[-1]]
    for reward in reversed(episode.rewards):
        returns.append(reward + discount * returns[-1])
    count = len(actions) if episode.terminated else (len(actions) + 1) // 2
    return np.array([estimates[:count], returns[::-1][:count]])
