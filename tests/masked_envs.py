"""Envs that forbid actions, or that have entries which only critics may see."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

LENGTH = 5


class Doors(gymnasium.Env):
    """Pays for high choices, of which a random few are open. It raises on any other.

    Its mask cannot be told from its observation, and is empty after the last step.
    """

    def __init__(self, source="observation", parts=None, empty_at=None, secret=False):
        self.source, self.empty_at, self.sizes = source, empty_at, parts or [4]
        self.action_space = spaces.MultiDiscrete(parts) if parts else spaces.Discrete(4, start=1)
        entries = {"x": spaces.Box(-9, 9, (2,))}
        entries |= {"secret": spaces.Box(-99, 99, (3,))} if secret else {}
        if source == "observation":
            entries["action_mask"] = spaces.MultiBinary(sum(self.sizes))
        self.observation_space = spaces.Dict(entries)
        if source == "method":
            self.action_masks = lambda: self.open  # an array for each part
            if not parts:
                self.action_masks = lambda: self.open[0].tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        choices = np.ravel(action) - self.action_space.start
        assert all(part[i] for part, i in zip(self.open, choices, strict=True)), "forbidden"
        self.t += 1
        observation, info = self.observe()
        return observation, float(choices.sum()), self.t == LENGTH, False, info

    def observe(self):
        draw = self.np_random
        self.open = [draw.permutation(n) <= draw.integers(n - 1) for n in self.sizes]
        if self.t in (LENGTH, self.empty_at):
            self.open[-1][:] = False
        self.mask = np.concatenate(self.open).astype(np.int8)
        entries = {"x": draw.normal(size=2), "secret": 50 + draw.normal(size=3)}
        entries["action_mask"] = self.mask
        info = {"cost": 0.0} | ({"action_mask": self.mask} if self.source == "info" else {})
        return {key: entries[key] for key in self.observation_space}, info


class DoorTeam:
    """Two `Doors` as a PettingZoo parallel env. The first agent leaves after 2 steps."""

    possible_agents = ("left", "right")

    def __init__(self, **options):
        self.own = {agent: Doors(**options) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        starts = {a: self.own[a].reset(seed=seed + i) for i, a in enumerate(self.agents)}
        return tuple({a: start[i] for a, start in starts.items()} for i in range(2))

    def step(self, actions):
        steps = {a: list(self.own[a].step(action)) for a, action in actions.items()}
        if "left" in steps and self.own["left"].t == 2:
            steps["left"][2] = True
            self.own["left"].mask[:] = 0
        self.agents = [a for a, step in steps.items() if not step[2]]
        return tuple({a: step[i] for a, step in steps.items()} for i in range(5))

    def close(self):
        pass


class BatchOfDoors(EnvBase):
    """Three envs as one batch, with TorchRL's entry `action_mask` and an entry `secret`."""

    def __init__(self, empty_at=None):
        super().__init__(batch_size=[3])
        self.empty_at, self.t = empty_at, torch.zeros(3, 1)
        self.observation_spec = Composite(
            observation=Unbounded((3, 1)),
            secret=Unbounded((3, 2)),
            action_mask=Binary(shape=(3, 4), dtype=torch.bool),
            shape=[3],
        )
        self.action_spec, self.reward_spec = Categorical(4, (3,)), Unbounded((3, 1))

    def _reset(self, tensordict):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        self.t = self.t * (False if chosen is None else ~chosen)
        return self.observe()

    def _step(self, tensordict):
        action = tensordict["action"][:, None]
        assert tensordict["action_mask"].gather(1, action).all(), "forbidden"
        self.t = self.t + 1
        done = self.t == LENGTH
        return self.observe().update({"reward": action.float(), "done": done, "terminated": done})

    def observe(self):
        mask = (torch.rand(3, 4).argsort(1) < 2) & (self.t != LENGTH)
        mask[1] &= self.t.flatten()[1].item() != self.empty_at
        entries = {"observation": self.t.clone(), "secret": torch.ones(3, 2), "action_mask": mask}
        return TensorDict(entries, [3])

    def _set_seed(self, seed):
        pass


class Secret(gymnasium.Env):
    """Episodes of one step, which pay for a small action and add a `secret` of -1 or 1."""

    observation_space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), secret=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random
        self.seen = {"x": draw.uniform(-1, 1, 2), "secret": draw.choice([-1.0, 1.0], 1)}
        return self.seen, {}

    def step(self, action):
        return (
            self.seen,
            float(self.seen["secret"][0] - 0.1 * action[0] ** 2),
            True,
            False,
            {"cost": 0.0},
        )
