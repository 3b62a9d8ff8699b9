"""Wrappers with statistics or a memory, which evaluation and the saved policy would lack."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from torchrl import envs
from torchrl.envs import GymWrapper, SerialEnv, TransformedEnv

from tdrl import Result, TdrlError
from tdrl.envs.checking import try_out
from tdrl.results import evaluate_run
from tests import toys
from tests.envs.test_native import SHORT
from tests.envs.test_vector import Plain
from tests.helpers import metrics, small_run

pytestmark = pytest.mark.filterwarnings("ignore:.*VecNorm")
BRIEF = SHORT | {"steps": 16, "num_envs": 2}
pendulum = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=10)


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env, forgets=False):
        super().__init__(env)
        self.forgets, self.mean = forgets, 0

    def reset(self, **options):
        self.mean *= not self.forgets
        return super().reset(**options)

    def observation(self, observation):
        self.mean = 0.9 * self.mean + 0.1 * observation
        return observation - self.mean


class Counted(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


class Noisy(Counted):
    def __init__(self, env):
        super().__init__(env)
        self.generator = np.random.default_rng()

    def step(self, action):
        return super().step(action + self.generator.normal())


def frozen(env, steps=0):
    env = wrappers.NormalizeObservation(env)
    for _ in range(steps):
        env.reset()
    env.update_running_mean = False
    return env


def transformed(transform):
    return TransformedEnv(GymWrapper(pendulum()), transform)


def measured():
    env = transformed(envs.ObservationNorm(in_keys=["observation"]))
    env.transform.init_stats(5)
    return env


def normalized():
    return wrappers.NormalizeReward(pendulum())


def vec_norm(kind=envs.VecNormV2):
    return transformed(kind(["observation"]))


REFUSED = [
    (normalized, "NormalizeReward changes"),
    (lambda: wrappers.NormalizeObservation(pendulum()), "NormalizeObservation changes"),
    (lambda: GymWrapper(normalized()), "NormalizeReward changes"),
    (lambda: wrappers.vector.NormalizeReward(Plain()), "NormalizeReward changes"),
    (lambda: VectorWrapper(AsyncVectorEnv([normalized], context="fork")), "Reward changes"),
    (vec_norm, "VecNormV2 changes"),
    (partial(vec_norm, envs.VecNorm), "VecNorm changes"),
    (lambda: TransformedEnv(SerialEnv(2, vec_norm), envs.RewardSum()), "VecNormV2 changes"),
    (lambda: VecMonitor(VecNormalize(DummyVecEnv([pendulum]))), "VecNormalize changes"),
    (lambda: SubprocVecEnv([normalized], "fork"), "Reward changes"),
    (measured, "ObservationNorm has other statistics"),
    (lambda: frozen(pendulum(), steps=3), "NormalizeObservation has other statistics"),
    (lambda: Counted(Centred(pendulum())), "Centred keeps state"),
]


@pytest.mark.parametrize(("factory", "cause"), REFUSED)
def test_state_that_the_copies_would_not_share_is_refused(factory, cause, tmp_path):
    with pytest.raises(TdrlError, match=cause):
        small_run("sac", tmp_path / "run", env=factory, **BRIEF)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"env": normalized, "eval_env": pendulum},
        {"env": pendulum, "eval_env": normalized},
        {"env": normalized, "subprocess_envs": True},
    ],
)
def test_it_is_refused_wherever_it_is_stepped(settings, tmp_path):
    with pytest.raises(TdrlError, match="NormalizeReward changes"):
        small_run("sac", tmp_path, **settings, **BRIEF)
    assert "NormalizeReward" in try_out(normalized, 5).problems["wrapper"]


def test_a_stored_policy_is_not_evaluated_under_running_statistics(tmp_path):
    run = Result(small_run("sac", tmp_path, env=f"{__name__}:pendulum", **BRIEF))
    with pytest.raises(TdrlError, match="NormalizeReward changes"):
        evaluate_run(run, env=f"{__name__}:normalized")


def frozen_vec_norm():
    env = vec_norm()
    env.set_seed(0)
    for _ in range(5):
        env.reset()
    env.transform.freeze()
    return env


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"env": lambda: frozen(pendulum())},
        lambda: {"env": frozen(pendulum(), steps=3)},
        lambda: {"env": measured()},
        lambda: {"env": frozen_vec_norm},
        lambda: {"env": VecNormalize(DummyVecEnv([pendulum] * 2), training=False)},
        lambda: {"env": lambda: Centred(pendulum(), forgets=True)},
        lambda: {"env": lambda: Centred(pendulum()), "eval_env": pendulum},
        lambda: {"env": lambda: Noisy(pendulum())},
        lambda: {"env": lambda: Counted(wrappers.TimeLimit(toys.Counter(length=99), 10))},
    ],
)
def test_the_remedies_and_harmless_wrappers_train(settings, tmp_path, caplog):
    small_run("sac", tmp_path, **settings(), **BRIEF | {"warmup": 8})
    assert metrics(tmp_path)[-1]["eval/length"] == 10 and not caplog.text
