"""Between the entries of a stock `EnvBase` and tdrl's flat observations and actions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import OneHot
from torchrl.envs import EnvBase

from tdrl.envs.specs.reading import torchrl_spaces
from tdrl.errors import EnvError


class Translation:
    """Reads the steps of an `EnvBase` and writes its actions, for a whole batch at once.

    Its `spaces` describe one env of the batch, and their features' paths are the env's own keys.
    """

    def __init__(self, env: EnvBase) -> None:
        self.spaces, self._batch = torchrl_spaces(env), tuple(env.batch_size)
        for specs in (env.observation_spec, env.full_reward_spec):
            if "cost" in specs:
                count = specs["cost"].shape[len(self._batch) :].numel()
                self.spaces = replace(self.spaces, costs=count)
        self._action_key, self._action_spec = env.action_key, env.action_spec
        self._reward_key = next(key for key in env.reward_keys if key != "cost")

    def observation(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the entries that the features name, on the CPU."""
        spaces = self.spaces
        paths = [f.path for f in (*spaces.features, *spaces.privileged, *spaces.masks)]
        return tensordict.select(*paths).detach().cpu()

    def set_action(self, tensordict: TensorDictBase, action: Any) -> TensorDictBase:
        """Write what `Spaces.to_env` returns, with the key, shape, type and device of the spec."""
        spec = self._action_spec
        action = torch.as_tensor(action, device=spec.device)
        if isinstance(spec, OneHot):
            action = torch.nn.functional.one_hot(action, spec.shape[-1])
        return tensordict.set(self._action_key, action.to(spec.dtype).reshape(spec.shape))

    def outcome(self, after: TensorDictBase) -> tuple[np.ndarray, ...]:
        """Read reward, terminated, truncated and cost from the entries under `next`.

        Each has shape [*batch, n], where n is 1 for the flags. An episode that is done without
        having terminated counts as truncated.
        """

        def read(key: Any) -> np.ndarray:
            array: np.ndarray = after.get(key).numpy(force=True).reshape(*self._batch, -1)
            return array

        terminated = read("terminated")
        truncated = read("done") & ~terminated
        if "truncated" in after:
            truncated |= read("truncated")
        cost = read("cost") if self.spaces.costs else np.zeros((*self._batch, 0), np.float32)
        return read(self._reward_key), terminated, truncated, cost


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
