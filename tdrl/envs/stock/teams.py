"""Batches whose envs each have a group of agents, in TorchRL's layout, as VMAS has."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from tdrl.envs.specs.reading import torchrl_spaces
from tdrl.envs.stock.translation import Translation
from tdrl.errors import EnvError
from tdrl.spaces import Feature


def team_of(env: EnvBase) -> str | None:
    """Return the key under which an env has its agents, or None if it has no agents."""
    groups = {key[0] for key in env.action_keys if isinstance(key, tuple)}
    teams = sorted(name for name in groups if (name, "reward") in env.reward_keys)
    if not teams or env.full_reward_spec[teams[0], "reward"].ndim != len(env.batch_size) + 2:
        return None
    if len(teams) > 1:
        raise EnvError(
            f"The env has the groups {', '.join(teams)}, and tdrl trains one. Build it with "
            "group_map=MarlGroupMapType.ALL_IN_ONE_GROUP."
        )
    return teams[0]


class TeamTranslation(Translation):
    """A `Translation` for the `observation`, `action` and `reward` of the agents under `team`.

    Those have the shape [*batch, agents, ...], and `done` is the whole env's.
    """

    def __init__(self, env: EnvBase, team: str) -> None:
        self._batch, self._observation_key = tuple(env.batch_size), (team, "observation")
        self._action_key, self._reward_key = (team, "action"), (team, "reward")
        self._action_spec = env.full_action_spec[self._action_key]
        observed = env.full_observation_spec_unbatched[team]
        actions = env.full_action_spec_unbatched[self._action_key]
        each = [
            SimpleNamespace(
                full_observation_spec_unbatched=Composite(
                    observation=observed[index]["observation"]
                ),
                action_spec_unbatched=actions[index],
            )
            for index in range(observed.shape[0])
        ]
        first, *others = map(torchrl_spaces, each)
        (feature, *more) = first.features
        if more or feature.image or feature.categories or any(other != first for other in others):
            raise EnvError(
                "The agents of a batch must all observe one vector of the same size, and have the "
                "same actions. Pad them, or give the env as a PettingZoo parallel env."
            )
        names = (getattr(env, "group_map", None) or {}).get(team) or range(len(each))
        features = tuple(Feature((name,), feature.shape) for name in names)
        self.spaces = replace(first, features=features, agents=tuple(names))

    def observation(self, tensordict: TensorDictBase) -> Any:
        """Return the agents' observations on the CPU, as one tensor of [*batch, agents, ...]."""
        return tensordict.get(self._observation_key).detach().cpu()
