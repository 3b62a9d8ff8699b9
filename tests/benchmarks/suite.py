"""A wide suite of tasks, each as a user's own env would come.

The task `walker-run` is the env `tests.benchmarks.suite:walker_run`. Settings are chosen on the
tasks that are `tuned`, and the others are only reported on. The split was made before any run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np

from tests.benchmarks import plants


class MetaWorld(gymnasium.Env):
    """EnvPool's task, with the goal in view. As published, the last of 200 frames must succeed."""

    num_costs = 0

    def __init__(self, name):
        self.name = f"MetaWorld/{name.title().replace('-', '')}-v3"
        self.build(0)
        self.action_space = self.pool.single_action_space
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64)

    def build(self, seed):
        import envpool

        options = {"partially_observable": False, "max_episode_steps": 200}
        self.pool = envpool.make_gymnasium(self.name, num_envs=1, seed=seed % 2**31, **options)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.build(seed)
        return self.pool.reset()[0][0], {}

    def step(self, action):
        observation, reward, _, truncated, info = self.pool.step(action[None])
        return observation[0], reward[0], False, truncated[0], {"is_success": info["success"][0]}


def dm_control(name, seed):
    from tdrl.envs.simulators.mujoco_setup import import_suite

    return import_suite().load(*name.split("-"), task_kwargs={"random": seed})


@dataclass(frozen=True)
class Task:
    """An env, and how it is scored.

    Attributes:
        good: A good return, which scores 1: the most there is, a published one or the controller's.
        action_repeat: That of the family's published protocol, if it has one.
    """

    name: str
    family: str
    tuned: bool
    make: Callable
    good: float
    action_repeat: int | None = None

    @property
    def settings(self):
        repeat = {"action_repeat": self.action_repeat} if self.action_repeat else {}
        return {"env": f"{__name__}:{self.name.replace('-', '_')}", **repeat}

    def score(self, episode_return):
        """Return 1 for a good return, and about 0 for a very poor one."""
        return self.good / episode_return if self.good < 0 else max(episode_return / self.good, 0)


def _control(tuned, names):
    return [Task(x, "dm_control", tuned, partial(dm_control, x), 1000, 2) for x in names.split()]


def _meta_world(tuned, names):
    return [Task(x, "Meta-World", tuned, partial(MetaWorld, x), 1600, 2) for x in names.split()]


def _gymnasium(tuned, name, good, **options):
    return Task(name, "Gymnasium", tuned, partial(gymnasium.make, name, **options), good)


TASKS = [
    *_control(True, "cheetah-run walker-run finger-spin hopper-stand"),
    *_control(True, "reacher-hard pendulum-swingup finger-turn_hard"),
    *_control(False, "acrobot-swingup cartpole-balance cartpole-swingup finger-turn_easy"),
    *_control(False, "hopper-hop reacher-easy walker-stand walker-walk"),
    *_meta_world(True, "button-press coffee-push door-open peg-unplug-side sweep"),
    *_meta_world(False, "bin-picking box-close hand-insert plate-slide-side stick-push"),
    _gymnasium(True, "Hopper-v5", 3500),
    _gymnasium(True, "Ant-v5", 4000),
    _gymnasium(True, "BipedalWalker-v3", 300),
    _gymnasium(False, "Walker2d-v5", 4500),
    _gymnasium(False, "HalfCheetah-v5", 7500),
    _gymnasium(False, "Humanoid-v5", 5000),
    _gymnasium(False, "Swimmer-v5", 346),
    _gymnasium(False, "LunarLander-v3", 280, continuous=True),
    Task("oven", "control", True, plants.Oven, -1013),
    Task("motor", "control", True, plants.Motor, -1113),
    Task("inventory", "control", False, plants.Inventory, -416),
    Task("crane", "control", False, plants.Crane, -174),
]
globals().update({task.name.replace("-", "_"): task.make for task in TASKS})
