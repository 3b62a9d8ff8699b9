"""Envs whose actions are dicts, tuples, integers, or numbers and choices together."""

import gymnasium
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "mixed": spaces.Dict(
        valve=spaces.Box(0.1, 0.7, (2,), np.float64),
        gear=spaces.Discrete(3, start=-1),
        line=spaces.Tuple(
            [spaces.MultiBinary(2), spaces.Box(np.array([0, 2]), np.array([1000, 4]), dtype=int)]
        ),
    ),
    "boxes": spaces.Dict(b=spaces.Box(-1, 1, ()), a=spaces.Box(2, 5, (2, 1))),
    "orders": spaces.Box(0, 100, (2,), np.int32),
    "switches": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 5]), spaces.Discrete(2)]),
    "one choice": spaces.Dict({7: spaces.Discrete(3, start=2)}),
}


class Panel(gymnasium.Env):
    """Refuses any action outside its space, or that its mask forbids. It keeps the others."""

    num_costs = 1

    def __init__(self, action="mixed", flags=0):
        self.action_space, self.flags, self.taken = ACTIONS[action], flags, []
        self.observation_space = spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.flags:  # the mask forbids one value of the first choice
            first = action["gear"] + 1 if isinstance(action, dict) else action[0][0] - 1
            assert first != self.t % 2
        self.taken.append(action)
        self.t += 1
        reward = float(np.sin(spaces.flatten(self.action_space, action).sum()))
        observation, info = self.observe()
        return observation, reward, False, self.t == 7, info | {"cost": 0.1}

    def observe(self):
        info = {"action_mask": np.arange(self.flags) != self.t % 2} if self.flags else {}
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), info


class Gearbox(gymnasium.Env):
    """Pays up to 1 a step for the gear that suits the load, with the throttle that suits that gear.

    Another gear pays up to 0.5. A fan is to be on when it is hot. Episodes have 10 steps.
    """

    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=1), throttle=spaces.Box(0, 1, (1,)), fan=spaces.MultiBinary(1)
    )
    observation_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        load, heat = self.state
        best = 1 + (load > -1 / 3) + (load > 1 / 3)
        throttle = {1: 0.8, 2: 0.2, 3: 0.6}[action["gear"]] + 0.1 * heat
        reward = 1 - 0.5 * (action["gear"] != best) - 2 * abs(action["throttle"][0] - throttle)
        reward -= 0.3 * (action["fan"][0] != (heat > 0))
        self.t += 1
        return self.observe(), float(reward), self.t == 10, False, {}

    def observe(self):
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.state


class Lamps(Gearbox):
    """Its reward spells out the action that it got."""

    action_space = spaces.Dict(
        mode=spaces.Discrete(3),
        lamps=spaces.Dict(levels=spaces.MultiDiscrete([2, 4]), power=spaces.Box(0, 90, (1,), int)),
    )

    def step(self, action):
        assert self.action_space.contains(action), action
        code = action["lamps"]["power"][0] + 100 * action["lamps"]["levels"][1]
        return self.observe(), float(code + 1000 * action["mode"]), False, False, {}

    def observe(self):
        return np.full(2, 0.5, np.float32)
