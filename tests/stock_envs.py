"""TorchRL's envs as users bring them. Runs name them as tests.stock_envs:NAME."""

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import (
    CatFrames,
    Compose,
    DMControlEnv,
    EnvBase,
    GymEnv,
    RewardScaling,
    RewardSum,
    StepCounter,
    TransformedEnv,
)

from tdrl import make_env


class Counters(EnvBase):
    """A batch by itself. Env i observes (i, episode, step), and pays the step's number.

    Its episodes last 2 + i % 3 steps; they terminate if i is even, and are truncated otherwise.
    Like many simulators, it overwrites the tensors that it has handed out.
    """

    def __init__(self, num_envs=4, device=None, images=False):
        batch = (num_envs,) if isinstance(num_envs, int) else tuple(num_envs)
        super().__init__(batch_size=batch, device=device)
        self.observation_spec = Composite(
            observation=Unbounded((*batch, 3), dtype=torch.float64),
            cost=Unbounded((*batch, 1)),
            shape=batch,
        )
        if images:
            self.observation_spec["pixels"] = Bounded(0, 255, (*batch, 5, 6, 1), dtype=torch.uint8)
        self.action_spec = Bounded(-1, 1, (*batch, 1))
        self.reward_spec = Unbounded((*batch, 1))
        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=batch)
        self.images = images
        self.counts = torch.zeros(*batch, 3, dtype=torch.float64, device=device)
        self.counts[..., 0] = torch.arange(self.batch_size.numel()).view(batch)
        self.counts[..., 1] = -1

    def _set_seed(self, seed):
        self.counts[..., 1] = -1

    def _reset(self, tensordict, **_):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        chosen = torch.ones_like(self.counts[..., 0]) > 0 if chosen is None else chosen[..., 0]
        self.counts[..., 1] += chosen
        self.counts[..., 2] *= ~chosen
        return self.observe(0.0)

    def _step(self, tensordict):
        self.counts[..., 2] += 1
        index, _, step = self.counts.clone().split(1, -1)
        done, even = step == 2 + index % 3, index % 2 == 0
        flags = {"done": done, "terminated": done & even, "truncated": done & ~even}
        return self.observe(0.5).update({"reward": step.float(), **flags})

    def observe(self, cost):
        entries = {"observation": self.counts, "cost": torch.full((*self.batch_size, 1), cost)}
        if self.images:
            entries["pixels"] = self.counts[..., 2, None, None, None].expand(-1, 5, 6, 1).byte()
        return TensorDict(entries, self.batch_size, device=self.device)


class Targets(EnvBase):
    """A batch by itself that pays for naming its random observation, once per episode."""

    def __init__(self, num_envs=16):
        super().__init__(batch_size=(num_envs,))
        self.observation_spec = Composite(target=Unbounded((num_envs, 1)), shape=(num_envs,))
        self.action_spec = Bounded(-1, 1, (num_envs, 1))
        self.reward_spec = Unbounded((num_envs, 1))

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict, **_):
        return TensorDict({"target": torch.rand(*self.batch_size, 1) * 2 - 1}, self.batch_size)

    def _step(self, tensordict):
        reward = -(tensordict["action"] - tensordict["target"]).abs()
        entries = {"target": tensordict["target"], "reward": reward, "done": reward < 1}
        return TensorDict(entries, self.batch_size)


def gym_pendulum():
    return GymEnv("Pendulum-v1", max_episode_steps=10)


def gym_cartpole():
    return GymEnv("CartPole-v1")


def dm_cartpole():
    env = DMControlEnv("cartpole", "balance")
    return TransformedEnv(env, Compose(StepCounter(10), RewardSum()))


def stacked_and_scaled(num_envs=None):
    """Transforms with and without a state, around an env of ours."""
    stack = CatFrames(2, dim=-1, in_keys=["observation"])
    transforms = Compose(stack, RewardScaling(loc=0, scale=0.1), StepCounter(7))
    return TransformedEnv(make_env("Pendulum-v1", num_envs=num_envs), transforms)


def batch_of_ours():
    return stacked_and_scaled(num_envs=3)
