"""Reading the spaces of Gymnasium, dm_env and TorchRL."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import dm_env
import gymnasium
import torch
from gymnasium import spaces as gym_spaces
from torchrl import data
from torchrl.envs import EnvBase

from tdrl.envs.specs.actions import MAX_DEPTH, read_actions, torchrl_actions
from tdrl.errors import EnvError, log, printable
from tdrl.spaces import Feature, Spaces

Path = tuple[str | int, ...]
_BOOKKEEPING = "is_init|step_count|traj_count|episode_reward|recurrent_state.*"  # of transforms
_OBSERVED = r"observation|pixels(_\d+)?"
_GOALS = "(achieved_|desired_)?goal"


def gymnasium_spaces(observation: gymnasium.Space[Any], action: gymnasium.Space[Any]) -> Spaces:
    """Describe a Gymnasium env's spaces. Dict keys are taken in sorted order."""
    if not (features := tuple(_gym_features(observation))):
        raise EnvError("The env observes no numbers. Wrap it so that its text becomes an array.")
    return Spaces(features, read_actions(action))


def dm_spaces(env: dm_env.Environment) -> Spaces:
    """Describe a dm_env's specs. Dict keys are taken in the spec's own order."""
    return Spaces(tuple(_dm_features(env.observation_spec())), read_actions(env.action_spec()))


def torchrl_spaces(env: EnvBase) -> Spaces:
    """Describe one env of an `EnvBase`. The features' paths are its keys, in sorted order."""
    features = torchrl_entries(env)
    # With an "observation" or "pixels" entry, the others but goals are taken for bookkeeping.
    if any(re.fullmatch(_OBSERVED, str(f.path[0])) for f in features):
        seen = [f for f in features if re.fullmatch(f"{_OBSERVED}|{_GOALS}", str(f.path[0]))]
    else:
        seen = [f for f in features if not re.fullmatch(_BOOKKEEPING, str(f.path[-1]))]
    return Spaces(tuple(seen or features), torchrl_actions(env))


def _gym_features(space: gymnasium.Space[Any], path: Path = ()) -> Iterator[Feature]:
    if len(path) > MAX_DEPTH:
        raise EnvError(f"The env's observation is nested deeper than {MAX_DEPTH} levels.")
    if isinstance(space, gym_spaces.Dict):
        for key in sorted(space.spaces):
            yield from _gym_features(space[key], (*path, key))
    elif isinstance(space, gym_spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _gym_features(part, (*path, index))
    elif isinstance(space, gym_spaces.Discrete):
        yield Feature(path, (), (int(space.n),), (int(space.start),))
    elif isinstance(space, gym_spaces.MultiDiscrete):
        sizes, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
        yield Feature(path, space.shape, sizes, starts)
    elif isinstance(space, gym_spaces.Box | gym_spaces.MultiBinary):
        yield Feature.of_array(path, space.shape, space.dtype)
    elif space.dtype is not None and space.dtype.kind == "U":
        _leave_out_text(Feature(path, ()).name)
    else:
        raise EnvError(
            f"The env observes a {type(space).__name__}, which has no fixed layout. Pad it into a "
            "Box, or use Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
        )


@cache
def _leave_out_text(name: str) -> None:
    log.info(printable(f"{name:.200} is text, so it is left out: the policy does not see it."))


def _dm_features(spec: Any, path: Path = ()) -> Iterator[Feature]:
    if isinstance(spec, Mapping | list | tuple):
        for key, part in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            yield from _dm_features(part, (*path, key))
    elif isinstance(spec, dm_env.specs.DiscreteArray):
        yield Feature(path, (), (int(spec.num_values),), (0,))
    else:
        yield Feature.of_array(path, tuple(spec.shape), spec.dtype)


def torchrl_entries(env: EnvBase) -> list[Feature]:
    """Describe every entry that an `EnvBase` observes, also those that a policy is not given."""
    specs = {
        (key,) if isinstance(key, str) else key: spec
        for key, spec in env.full_observation_spec_unbatched.items(True, True)
        if key != "cost" and not isinstance(spec, data.NonTensor)
    }
    return [torchrl_feature(path, specs[path]) for path in sorted(specs)]


def torchrl_feature(path: Path, spec: Any) -> Feature:
    """Describe the spec of one entry."""
    if type(spec) is data.Categorical and spec.dtype != torch.bool:
        count = spec.shape.numel()
        return Feature(path, tuple(spec.shape), (int(spec.n),) * count, (0,) * count)
    return Feature.of_array(path, tuple(spec.shape), spec.dtype)
