"""Between the entries of a stock `EnvBase` and tdrl's flat observations and actions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.nn.functional import one_hot
from torchrl.data import Composite, MultiOneHot, OneHot
from torchrl.envs import EnvBase

from tdrl.arrays import Array, copy_as
from tdrl.envs.specs.actions import read_actions
from tdrl.envs.specs.reading import torchrl_feature, torchrl_spaces
from tdrl.errors import EnvError
from tdrl.spaces import Feature, Leaf, Spaces

Arrays = dict[str, Array]


class Translation:
    """Reads the steps of an `EnvBase` and writes its actions, for a whole batch at once.

    Its `spaces` describe one env of the batch, and their features' paths are the env's own keys.
    """

    def __init__(self, env: EnvBase) -> None:
        self.spaces, self._envs = torchrl_spaces(env), env.batch_size.numel()
        for specs in (env.observation_spec, env.full_reward_spec):
            if "cost" in specs:
                count = specs["cost"].shape[len(env.batch_size) :].numel()
                self.spaces = replace(self.spaces, costs=count)
        leaves = self.spaces.action.leaves if len(env.action_keys) > 1 else (Leaf(),)
        keys = [leaf.path or env.action_key for leaf in leaves]
        self._actions = [
            (leaf, key, env.full_action_spec[key]) for leaf, key in zip(leaves, keys, strict=True)
        ]
        self._reward_key = next(key for key in env.reward_keys if key != "cost")

    @property
    def on_gpu(self) -> bool:
        """Whether the env takes its actions on a GPU."""
        return any(spec.device and spec.device.type != "cpu" for *_, spec in self._actions)

    def encode(self, tensordict: TensorDictBase, gpu: torch.device | None = None) -> Arrays:
        """Return the flat entries of what the envs observe, [envs, ...], on the host or a `gpu`."""
        spaces = self.spaces
        paths = [f.path for f in (*spaces.features, *spaces.privileged, *spaces.masks)]
        raw = tensordict.select(*paths).detach()
        # Unless it is told how to copy, a TensorDict waits for the GPU afterwards.
        raw = raw.cpu() if gpu is None else raw.to(gpu, non_blocking=False)
        return spaces.encode(raw.reshape(-1))

    def set_action(self, tensordict: TensorDictBase, action: Any) -> TensorDictBase:
        """Write what `Spaces.to_env` returns, with the key, shape, type and device of the spec."""
        for leaf, key, spec in self._actions:
            own = torch.as_tensor(leaf.take(action), device=spec.device)
            if isinstance(spec, MultiOneHot):
                own = torch.cat([one_hot(own[..., i], n) for i, n in enumerate(spec.nvec)], -1)
            elif isinstance(spec, OneHot):
                own = one_hot(own, spec.shape[-1])
            tensordict.set(key, own.to(spec.dtype).reshape(spec.shape))
        return tensordict

    def outcome(self, after: TensorDictBase) -> tuple[np.ndarray, ...]:
        """Read reward, terminated, truncated and cost from the entries under `next`.

        Each has shape [envs, n], where n is 1 for the flags. An episode that is done without
        having terminated counts as truncated.
        """
        keys = [self._reward_key, "terminated", "done"]
        keys += ["truncated"] if "truncated" in after else []
        keys += ["cost"] if self.spaces.costs else []
        reward, terminated, done, *rest = _read([after.get(key) for key in keys], self._envs)
        cost = rest.pop() if self.spaces.costs else np.zeros((self._envs, 0), np.float32)
        truncated = done & ~terminated
        return reward, terminated, truncated | rest[0] if rest else truncated, cost


class TeamTranslation(Translation):
    """For envs that each have a group of agents under the key `team`, as VMAS's have.

    Their entries have the shape [*batch, agents, ...], and `done` is the whole env's.
    """

    def __init__(self, env: EnvBase, team: str) -> None:
        self._envs, self._observation_key = env.batch_size.numel(), (team, "observation")
        key, self._reward_key = (team, "action"), (team, "reward")
        if env.action_keys != [key]:
            raise EnvError(
                f"The agents of a batch must have one action entry, {key}. Join theirs, or give "
                "the env as a PettingZoo parallel env."
            )
        self._actions = [(Leaf(), key, env.full_action_spec[key])]
        observed = env.full_observation_spec_unbatched[team]
        actions = env.full_action_spec_unbatched[key]
        agents = range(observed.shape[0])
        specs = [observed[agent]["observation"] for agent in agents]
        is_nested = any(isinstance(spec, Composite) for spec in specs)
        seen = set() if is_nested else {torchrl_feature((), spec) for spec in specs}
        taken = {read_actions(actions[agent]) for agent in agents}
        if len(seen) != 1 or len(taken) != 1 or any(f.image or f.categories for f in seen):
            raise EnvError(
                "The agents of a batch must all observe one vector of the same size, and have the "
                "same actions. Pad them, or give the env as a PettingZoo parallel env."
            )
        names = (getattr(env, "group_map", None) or {}).get(team) or agents
        features = tuple(Feature((name,), tuple(specs[0].shape)) for name in names)
        self.spaces = Spaces(features, taken.pop(), agents=tuple(names))

    def encode(self, tensordict: TensorDictBase, gpu: torch.device | None = None) -> Arrays:
        ended = tensordict["terminated"].numpy(force=True).reshape(-1, 1, 1)
        ended = ended.repeat(len(self.spaces.agents), 1)  # all stay to the episode's end
        rows = tensordict[self._observation_key].detach()
        rows = copy_as(rows.numpy(force=True) if gpu is None else rows.to(gpu), np.float32)
        rows = rows.reshape(*ended.shape[:2], -1)
        return {"observation": rows, "alive": ~ended, "agent_terminated": ended}


def _read(columns: list[torch.Tensor], envs: int) -> list[np.ndarray]:
    """Return tensors as arrays of shape [envs, n]. From a GPU they come in one copy."""
    device = columns[0].device
    if device.type == "cpu":
        return [column.numpy(force=True).reshape(envs, -1) for column in columns]
    columns = [column.to(device).reshape(envs, -1) for column in columns]
    parts = torch.cat(columns, 1).detach().cpu().split([x.shape[1] for x in columns], 1)
    return [part.to(x.dtype).contiguous().numpy() for part, x in zip(parts, columns, strict=True)]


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


def require_single_agent(env: EnvBase) -> None:
    """Refuse an `EnvBase` unless each of its envs has one reward and one `done` flag."""
    rewards = [env.full_reward_spec[key] for key in env.reward_keys if key != "cost"]
    specs = [*rewards[:1], env.full_done_spec.get("done", None)]
    if any(spec is None or spec.shape.numel() != env.batch_size.numel() for spec in specs):
        raise EnvError(
            f"An EnvBase needs one reward and one `done` for each env, but with batch size "
            f"{list(env.batch_size)} this one has rewards of shape {list(rewards[0].shape)} and "
            f"the flags {env.done_keys}. Give several agents as a PettingZoo parallel env."
        )


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed torch's global generators inside the block, and put them back after it.

    Many `EnvBase`s seed those generators and draw from them, and so does the learner.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        yield
