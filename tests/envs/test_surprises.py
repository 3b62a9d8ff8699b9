"""Envs that are shared, changed, stateful or broken, and names that are nearly right."""

import copy
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import GymWrapper

from tdrl import EpisodicBuffer, TdrlError, make_env
from tdrl.builders import choose_termination
from tdrl.envs.building.factory import make_simulator
from tdrl.envs.building.registry import canonical_name
from tests import toys
from tests.envs.test_native import SHORT, collect
from tests.envs.test_vector import Masked, Plain
from tests.helpers import metrics, resume, same, small_config, small_run

ALONE = SHORT | {"num_envs": 1, "eval_every": 12, "log_every": 4}


def assert_whole_episodes(run_dir):
    steps = EpisodicBuffer.open(run_dir)[:]
    assert steps["next", "observation"][:, 2].tolist() == ([1, 2, 3, 4, 5] * 10)[:48]
    lengths = [row["eval/length"] for row in metrics(run_dir) if "eval/length" in row]
    assert lengths == [5] * 4


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper, GymWrapper])
def test_a_shared_simulator_is_told(wrap, tmp_path, caplog):
    env = toys.Counter()
    for episodes in (1, 2):
        with pytest.raises(TdrlError, match=r"share one simulator.*--num-envs 1"):
            small_run("sac", tmp_path / "a", env=lambda: wrap(env), eval_episodes=episodes, **SHORT)
    small_run("sac", tmp_path / "b", env=lambda: wrap(env), **ALONE)
    assert "share one simulator" in caplog.text
    assert_whole_episodes(tmp_path / "b")


def test_other_ways_of_sharing_are_told(tmp_path, caplog):
    env, batch = toys.Counter(), Plain()
    with pytest.raises(TdrlError, match="share one simulator"):
        make_env(SyncVectorEnv([lambda: env] * 2))
    with pytest.raises(TdrlError, match="share one simulator"):
        small_run("sac", tmp_path / "a", env=env, eval_env=env, num_envs=2, **SHORT)
    small_run("sac", tmp_path / "b", env=lambda: batch, eval_every=12, log_every=4, **SHORT)
    assert "only at the end" in caplog.text
    assert [row["step"] for row in metrics(tmp_path / "b") if "eval/length" in row] == [48]


@pytest.mark.parametrize("given", ["class", "class, one episode", "instance"])
def test_a_robot_that_exists_once_is_evaluated_between_episodes(given, tmp_path):
    built = []

    class Robot(toys.Counter):
        def __init__(self):
            if built:
                raise OSError("The port is busy.")
            super().__init__()
            self.port = (byte for byte in ())  # which cannot be copied
            built.append(self)

    env = Robot() if given == "instance" else Robot
    small_run("sac", tmp_path, env=env, eval_episodes=1 if "one" in given else 2, **ALONE)
    assert_whole_episodes(tmp_path)


def light_hopper():
    env = make_simulator("Hopper-v5", 0).env
    env.unwrapped.model.opt.gravity[2] = -1
    env.unwrapped._healthy_reward = 7
    return env


def test_copies_keep_what_was_changed_after_construction():
    copies = collect(make_env(light_hopper(), 0, num_envs=2, copies_only=True))
    assert same(collect(make_env(light_hopper, 0, num_envs=2)), copies)
    assert (copies["next", "reward"] > 6).all()


def test_members_in_other_processes_keep_what_was_set_on_them():
    batch = AsyncVectorEnv([partial(gymnasium.make, "Pendulum-v1")] * 2, context="fork")
    batch.set_attr("g", [1.0, 2.0])
    for copies_only in (True, False):
        env = make_env(batch, copies_only=copies_only)
        assert [each.env.unwrapped.g for each in env.episodes.batch.envs] == [1, 2]


class Engine(toys.Reach, EzPickle):
    """Like Box2D's envs, it has a part that cannot be copied."""

    class World:
        wind = 0.0

        def __reduce__(self):
            raise TypeError("cannot pickle the world")

    def __init__(self):
        toys.Reach.__init__(self)
        EzPickle.__init__(self)
        self.world, self.bonus = self.World(), 0.0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus + self.world.wind, *rest


def test_a_copy_that_would_lose_a_change_inside_the_simulator_is_refused(tmp_path, caplog):
    plain, windy = Engine(), Engine()
    plain.bonus = windy.world.wind = 100
    assert (collect(make_env(plain, num_envs=3))["next", "reward"] > 90).all()
    assert not caplog.text
    with pytest.raises(TdrlError, match=r"Engine was changed after it was built.*--num-envs 1"):
        small_run("sac", tmp_path / "a", env=windy, num_envs=2, **SHORT)
    small_run("sac", tmp_path / "b", env=windy, **ALONE)
    assert metrics(tmp_path / "b")[-1]["eval/return"] > 700


def test_an_atari_game_is_copied_unless_its_emulator_was_changed():
    plain, slow = (gymnasium.make("ale_py:ALE/Pong-v5") for _ in range(2))
    assert make_env(plain, num_envs=2).reset().shape == (2,)
    slow.unwrapped.ale.setInt("frame_skip", 3)
    with pytest.raises(TdrlError, match="AtariEnv was changed"):
        make_env(slow, num_envs=2)


def test_members_in_other_processes_are_refused_if_a_change_cannot_be_read():
    class Windy(toys.Reach):
        def __init__(self):
            super().__init__()
            self.world = SimpleNamespace(wind=0)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + self.world.wind, *rest

    batch = AsyncVectorEnv([Windy] * 2, context="fork")
    batch.set_attr("world", SimpleNamespace(wind=5))
    with pytest.raises(TdrlError, match="AsyncVectorEnv was changed"):
        make_env(batch)
    batch.close()


def test_a_frame_stack_needs_images(tmp_path):
    with pytest.raises(TdrlError, match="--frame-stack 8 stacks images"):
        small_run("sac", tmp_path / "a", env="Pendulum-v1", frame_stack=8, **SHORT)

    def stacked():
        return wrappers.FrameStackObservation(toys.Counter(), 8)

    small_run("sac", tmp_path / "b", env=stacked, **SHORT)
    assert EpisodicBuffer.open(tmp_path / "b")[:]["observation"].shape == (48, 24)


@pytest.mark.parametrize(("env", "own"), [("Pendulum-v1", 200), (toys.Counter, 5), (Masked, 2)])
def test_a_limit_beyond_the_envs_own_is_told_once(env, own, tmp_path, caplog):
    small_run("sac", tmp_path / "a", env=env, max_episode_steps=300, **SHORT)
    assert caplog.text.count(f"by itself after {own} frames") == 1
    caplog.clear()
    small_run("sac", tmp_path / "b", env=env, max_episode_steps=2, **SHORT)
    assert "by itself" not in caplog.text


@pytest.mark.parametrize(
    ("env", "kwargs", "limit"),
    [
        ("Pendulum-v1", {"max_episode_steps": 300}, 300),
        ("cartpole-swingup", {"time_limit": 11}, 1100),
    ],
)
def test_the_envs_own_limit_is_raised_as_advised(env, kwargs, limit):
    assert len(make_env(env, kwargs=kwargs, max_episode_steps=limit).rollout(2000)) == limit


def test_a_wrapped_goal_env_keeps_its_goal():
    keys = ("achieved_goal", "desired_goal", "observation")
    space = spaces.Dict({key: spaces.Box(0, 9, (1,)) for key in keys})
    observation = {key: np.full(1, index, np.float32) for index, key in enumerate(keys)}
    env = wrappers.TransformObservation(toys.Counter(), lambda _: observation, space)
    assert make_env(GymWrapper(env)).reset()["observation"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("reward", [None, np.ones(2), [1.0, 2.0], "high"])
def test_a_reward_that_is_no_number_is_told(reward):
    with pytest.raises(TdrlError, match=r"reward is .* must be one number"):
        collect(make_env(wrappers.TransformReward(toys.Counter(), lambda _: reward)))


def test_an_old_reset_and_a_setting_of_the_wrong_kind_are_told():
    class Old(toys.Counter):
        def reset(self):
            return super().reset()

    with pytest.raises(TdrlError, match=r"reset\(self, \*, seed=None"):
        make_env(Old).reset()
    with pytest.raises(TdrlError, match="--recurrent must be one of gru, lstm; not True"):
        small_config("ppo", recurrent=True)


class Fragile(toys.Counter):
    num_costs = 0

    def step(self, action):
        return 1 / 0 if self.episode == 2 else super().step(action)


class FragileBatch(Plain):
    def step(self, action):
        return 1 / 0 if self.counts[0, 1] == 2 else super().step(action)


@pytest.mark.parametrize("env", ["Fragile", "FragileBatch"])
def test_an_env_that_raises_is_reported_and_the_run_resumes(env, tmp_path, monkeypatch):
    told = r"(?s)in step\n.*1 / 0.*ZeroDivisionError.*checkpoint of step [1-9]"
    with pytest.raises(TdrlError, match=told):
        small_run("sac", tmp_path, env=f"{__name__}:{env}", eval_episodes=0, **SHORT)
    monkeypatch.setattr(globals()[env], "step", globals()[env].__base__.step)
    assert len(EpisodicBuffer.open(resume("sac", tmp_path))) > 32


def test_names_without_a_version_or_a_module():
    assert canonical_name("Hopper") == canonical_name("hopper") == "Hopper-v5"
    with pytest.raises(TdrlError, match="--env module:Mine/Maze-v0"):
        canonical_name("Mine/Maze-v0")


def test_ataris_module_is_named(monkeypatch):
    for name in [name for name in gymnasium.registry if name.startswith("ALE/")]:
        monkeypatch.delitem(gymnasium.registry, name)
    with pytest.raises(TdrlError, match="--env ale_py:ALE/Pong-v5"):
        canonical_name("ALE/Pong-v5")


def test_an_id_of_the_users_script_has_a_video(tmp_path, monkeypatch):
    class Drawn(toys.Counter):
        metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

        def __init__(self, render_mode=None):
            super().__init__()
            self.render_mode = render_mode

        def render(self):
            return np.full((16, 16, 3), 40 * self.t, np.uint8)

    spec = gymnasium.envs.registration.EnvSpec("Drawn-v0", Drawn)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    small_run("sac", tmp_path, env="Drawn", video=True, video_format="gif", **SHORT)
    assert (tmp_path / "videos" / "final.gif").stat().st_size > 0


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Hopper-v5", {}),
        ("Hopper-v5", {"terminate_when_unhealthy": False}),
        ("Hopper-v5", {"healthy_z_range": [1.2, 2], "healthy_angle_range": [-1, 1]}),
        ("Walker2d-v5", {"exclude_current_positions_from_observation": False}),
    ],
)
def test_imagined_episodes_end_where_the_envs_do(name, kwargs):
    steps = collect(make_env(name, 0, kwargs=kwargs), 200)["next"]
    imagined = choose_termination("auto", name, kwargs)(steps["observation"])
    assert imagined.equal(steps["terminated"][:, 0])
    assert imagined.any() == kwargs.get("terminate_when_unhealthy", True)


def test_an_atari_game_is_loaded_once_and_plays_as_if_it_were_loaded_each_time(monkeypatch):
    simulator = make_simulator("ale_py:ALE/Breakout-v5", 0)
    plain, kind = gymnasium.make("ALE/Breakout-v5"), type(simulator.env.unwrapped)
    loads, load = [], kind.load_game
    monkeypatch.setattr(kind, "load_game", lambda env: loads.append(env) or load(env))
    for seed in (0, 1, 2**32 - 1):
        assert np.array_equal(simulator.reset(seed), plain.reset(seed=seed)[0])
        for action in np.random.default_rng(0).integers(4, size=40):
            assert np.array_equal(simulator.step(action)[0], plain.step(action)[0])
    assert loads.count(simulator.env.unwrapped) == 1
    assert copy.deepcopy(simulator.env).reset(seed=0)


def test_a_repeated_action_of_the_suite_observes_its_last_frame():
    def final(repeat):
        env = make_env("cartpole-swingup", 0, action_repeat=repeat, kwargs={"time_limit": 0.1})
        steps = env.rollout(20, lambda td: td.set("action", torch.ones(1)))["next"]
        return steps["observation"][-1], steps["reward"].sum()

    torch.testing.assert_close(final(3), final(1))
