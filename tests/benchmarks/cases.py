"""The settings on which `speed` races the libraries. RLtools forbids importing torch here."""

from dataclasses import dataclass, field

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Pictures(gymnasium.Env):
    """Stacks of four 84 x 84 pictures that cost nothing to make."""

    observation_space, action_space = Box(0, 255, (4, 84, 84), np.uint8), Discrete(6)

    def __init__(self):
        self.pictures = np.random.default_rng(0).integers(256, size=(16, 4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.pictures[0], {}

    def step(self, action):
        self.time += 1
        reward = float(action == self.time % 6)
        return self.pictures[self.time % 16], reward, False, self.time == 200, {}


gymnasium.register("Pictures-v0", Pictures)


@dataclass(frozen=True)
class Case:
    """A race.

    Attributes:
        title: Its name in the table.
        algorithm: tdrl's, with the `paper` preset.
        peers: The other contenders.
        turn: The steps that are timed at once: a whole number of batches.
        settings: tdrl's names for what all contenders share.
        ours: What only tdrl is told.
    """

    title: str
    algorithm: str
    peers: tuple[str, ...]
    turn: int
    settings: dict
    ours: dict = field(default_factory=dict)


def off_policy(env, width=256, batch_size=256, **settings):
    usual = {"warmup": 960, "lr": 3e-4, "steps_per_batch": 1, "updates_per_step": 1.0}
    return usual | {"env": env, "hidden": (width, width), "batch_size": batch_size} | settings


def on_policy(env, num_envs, steps_per_batch, epochs, batch_size):
    sizes = {"num_envs": num_envs, "steps_per_batch": steps_per_batch, "batch_size": batch_size}
    return sizes | {"env": env, "epochs": epochs, "hidden": (64, 64), "lr": 3e-4}


PENDULUM, MAZE = "Pendulum-v1", "gymnasium_robotics:PointMaze_UMaze-v3"
TORCH_PENDULUMS = "tests.benchmarks.batches:PendulumEnv"
BFLOAT16 = {"precision": "bfloat16"}
SMALL = off_policy(PENDULUM, 64, 100)
# Exploration is over, and Stable-Baselines3 always clips DQN's gradients.
DQN = {"batch_size": 32, "lr": 1e-4, "steps_per_batch": 16, "updates_per_step": 0.25}
DQN_OURS = {"epsilon_steps": 1, "max_grad_norm": 10}
PICTURES = off_policy("tests.benchmarks.cases:Pictures-v0", **DQN, capacity=5_000)

CASES = {
    "sac-64": Case(
        "SAC, 2 x 64, batch 100, an update after each step",
        "sac",
        ("rltools", "sb3", "sbx", "compile"),
        960,
        SMALL,
    ),
    "sac-64-blocks": Case(
        "the same, 20 updates after every 20 steps",
        "sac",
        ("rltools",),
        4800,
        SMALL | {"steps_per_batch": 20},
    ),
    "sac-256": Case(
        "SAC, 2 x 256, batch 256",
        "sac",
        ("rltools", "sb3", "sbx", "torchrl", "compile"),
        160,
        off_policy(PENDULUM),
    ),
    "sac-256-bfloat16": Case(
        "the same, tdrl in bfloat16", "sac", ("rltools",), 160, off_policy(PENDULUM), BFLOAT16
    ),
    "her": Case(
        "SAC with hindsight goals on PointMaze",
        "sac",
        ("sb3",),
        160,
        off_policy(MAZE, her=True),
    ),
    "td3": Case(
        "TD3 on walker-walk", "td3", ("sb3",), 320, off_policy("walker-walk", steps_per_batch=10)
    ),
    "tqc": Case("TQC on walker-walk", "tqc", ("sb3",), 12, off_policy("walker-walk")),
    "dqn": Case(
        "DQN on CartPole", "dqn", ("sb3",), 4800, off_policy("CartPole-v1", **DQN), DQN_OURS
    ),
    "pictures": Case("DQN on 4 x 84 x 84 pictures", "dqn", ("sb3",), 160, PICTURES, DQN_OURS),
    "pictures-bfloat16": Case(
        "the same, tdrl in bfloat16", "dqn", ("sb3",), 160, PICTURES, DQN_OURS | BFLOAT16
    ),
    "ppo": Case(
        "PPO, 4 envs x 1,024 steps, 2 epochs, batch 256",
        "ppo",
        ("rltools", "sb3"),
        16_384,
        on_policy(PENDULUM, 4, 1024, 2, 256),
    ),
    "ppo-vector": Case(
        "PPO, 64 envs x 64 steps, tdrl on EnvPool's Pendulum",
        "ppo",
        ("rltools",),
        32_768,
        on_policy(PENDULUM, 64, 64, 2, 256),
        {"simulator": "envpool"},
    ),
    "ppo-4096": Case(
        "PPO, 4,096 pendulums in torch x 16 steps, 4 epochs, batch 2,048",
        "ppo",
        ("rsl_rl", "sb3"),
        65_536,
        on_policy(TORCH_PENDULUMS, 4096, 16, 4, 2048),
    ),
}

WHOLE_RUNS = {
    "fast-sac": ("fast SAC on cheetah-run", "sac --env cheetah-run"),
    "fast-td3": ("fast TD3 on cheetah-run", "td3 --env cheetah-run"),
    "fast-dqn": ("fast DQN on CartPole", "dqn --env CartPole-v1"),
    "recurrent-ppo": (
        "fast PPO with a GRU on CartPole, 200k frames",
        "ppo --env CartPole-v1 --recurrent gru --steps 200000",
    ),
    "recurrent-sac": (
        "fast SAC with a GRU on Pendulum, 20k frames",
        "sac --env Pendulum-v1 --recurrent gru --steps 20000",
    ),
}
