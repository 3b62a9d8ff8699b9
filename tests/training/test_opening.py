"""Rules read how an env behaves in the run's own warm-up, and never its name."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from tensordict import TensorDict

import tdrl
from tdrl import EpisodicBuffer, Run, TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.envs.probes.behaviour import behaviour_of
from tdrl.results.experiments import experiments
from tdrl.results.runs import find_runs
from tests.benchmarks import plants
from tests.helpers import differences, resume, small_config, small_run

QUICK = {"warmup": 200, "eval_episodes": 0, "updates_per_step": 0.1, "learner": "eager"}


class Stock(plants.Inventory):
    """It truncates itself after 30 frames, and counts the frames of all its copies."""

    frames = 0

    def step(self, action):
        Stock.frames += 1
        return super().step(action)


class EndlessStock(plants.Inventory):
    length = 10**9


class LongStock(plants.Inventory):
    length = 50


def config_of(run_dir):
    return json.loads((run_dir / "config.json").read_text())


def train_alike(first, second):
    """Whether two checkpoints differ only in how their buffers describe the env."""
    return all(key[:2] == ("replay", "manifest") for key in differences(first, second))


def steps_of(observation, action, terminated=(), truncated=()):
    """One env's steps, which end at these times."""
    count = len(action)
    ends = [np.isin(np.arange(count), at)[:, None] for at in (terminated, truncated)]
    after = {"observation": observation, "reward": np.zeros((count, 1))}
    after |= {"terminated": ends[0], "done": ends[0] | ends[1]}
    return TensorDict({"action": action, "next": after}, [count]).unsqueeze(0)


@pytest.mark.parametrize(
    ("count", "terminated", "truncated", "expected"),
    [
        (100, (), (), (None, None, None)),
        (300, (), (), (False, None, None)),
        (100, (), (29, 59, 89), (False, 30, 32)),
        (100, (6, 14, 53), (44,), (True, None, 8)),  # the last episode outlasts the truncated one
        (60, (6, 14, 53), (44,), (True, 30, 8)),
        (700, (), (599,), (False, None, None)),
        (130, (29, 59, 89, 119), (), (True, 30, 32)),
    ],
)
def test_how_episodes_end(count, terminated, truncated, expected):
    seen = behaviour_of(steps_of(*np.zeros((2, count, 1)), terminated, truncated))
    assert (seen.terminates, seen.time_limit, seen.length) == expected


@pytest.mark.parametrize(
    ("reward", "shaped"),
    [
        (lambda x, a: -np.abs(x), True),
        (lambda x, a: 1e-6 * x + 5, True),
        (lambda x, a: 0.01 * x + 10 * (x > 2.5), True),
        (lambda x, a: 0 * x - 1, False),
        (lambda x, a: 1.0 * (x > 1), False),
        (lambda x, a: 1.0 * (x > 0), False),
        (lambda x, a: 1.0 * (x > 0) + 1.0 * (x > 0.02), False),
        (lambda x, a: 100 * (x > 2.5) - 0.1 * a**2, False),
    ],
)
def test_a_reward_is_shaped_if_it_mostly_follows_the_state(reward, shaped):
    state, action = np.random.default_rng(0).normal(size=(2, 1_000, 1))
    steps = steps_of(state, action).set(("next", "reward"), reward(state, action)[None])
    assert behaviour_of(steps).shaped is shaped


@pytest.mark.parametrize(
    ("sizes", "offset", "unit_sized"),
    [
        ((0.1, 0.1, 1e-4, 0, 0, 0, 0, 0, 0), 1, True),
        ((0.1, 0.1, 5), 0, False),
        ((0.1, 0.1), -300, False),
        ((1e-3, 1e-3, 1e-3, 1e-3, 0.5), 0, False),
        ((0, 0), 0, False),
    ],
)
def test_observations_are_unit_sized_if_neither_large_nor_tiny(sizes, offset, unit_sized):
    state = np.random.default_rng(0).uniform(-1, 1, (300, len(sizes)))
    steps = steps_of(state * sizes + offset, state[::-1, :1].copy())
    assert behaviour_of(steps).unit_sized is unit_sized


def test_the_time_scale_is_that_of_the_state_whatever_else_is_observed():
    generator = np.random.default_rng(0)
    action = generator.uniform(-1, 1, (4_000, 1))

    def lagging(kept):
        return np.convolve(action[:, 0], kept ** np.arange(500))[:4_000, None]

    def scale(*entries):
        return behaviour_of(steps_of(np.hstack(entries), action)).time_scale

    # The last k actions explain 1 - 0.99 ** (2 k) of the slow entry: a quarter at k = 14.
    slow, quick, clock = lagging(0.99), lagging(0.5), np.arange(4_000.0)[:, None]
    assert scale(slow) in (12, 16) and scale(quick) == scale(slow, slow, quick) == 1
    sensor = 1e6 * (slow + generator.normal(0, 0.2, slow.shape)) + 5
    assert scale(sensor, clock, 0 * clock, 3 * action, np.roll(action, 2)) == scale(slow)
    assert scale(clock, action) is None


def test_a_dm_control_task_trains_alike_under_a_plain_name(tmp_path):
    names = "cartpole-swingup", "tests.benchmarks.suite:cartpole_swingup"
    named, plain = (
        small_run("sac", tmp_path / str(i), env=env, action_repeat=2, steps=320, **QUICK)
        for i, env in enumerate(names)
    )
    assert train_alike(named, plain)
    assert config_of(plain)["measured_behaviour"]["decided"]


def test_an_env_that_truncates_itself_trains_as_one_with_a_time_limit(tmp_path):
    envs = [
        {"env": LongStock},
        {"env": lambda: TimeLimit(EndlessStock(), 50)},
        {"env": EndlessStock, "max_episode_steps": 50},
    ]
    first, *others = (
        small_run("sac", tmp_path / str(i), steps=300, **QUICK | env) for i, env in enumerate(envs)
    )
    assert all(train_alike(first, other) for other in others)
    stored = config_of(first)
    assert (stored["discount"], stored["measured_behaviour"]["time_limit"]) == (0.95, 50)


@pytest.mark.slow
def test_the_measured_steps_are_the_runs_own_and_resume_exactly(tmp_path):
    settings, Stock.frames = QUICK | {"env": Stock, "steps": 300, "log_every": 20}, 0
    whole = small_run("sac", tmp_path / "whole", **settings)
    buffer = EpisodicBuffer.open(whole / "buffer")
    assert Stock.frames == len(buffer) == 300

    config = small_config("sac", run_dir=tmp_path / "parts", **settings)
    parts = tdrl.train(config, callbacks=[lambda row: True])
    assert parts.step < 200
    assert differences(whole, resume("sac", parts.path, env=Stock)) == []
    assert config_of(parts.path)["measured_behaviour"] == config_of(whole)["measured_behaviour"]

    decided = {
        name: config_of(whole)[name] for name in config_of(whole)["measured_behaviour"]["decided"]
    }
    assert differences(whole, small_run("sac", tmp_path / "given", **settings | decided)) == []


@pytest.mark.slow
def test_a_batch_that_cannot_be_replayed_resumes_within_the_warm_up(tmp_path):
    class Batch(gymnasium.vector.SyncVectorEnv):
        def step(self, actions):
            return super().step(actions)

    def make():
        return Batch([EndlessStock] * 2)

    config = small_config("sac", env=make, run_dir=tmp_path, steps=300, log_every=20, **QUICK)

    class Stop(tdrl.Observer):
        def on_step(self, run):
            run.stop()

    tdrl.train(config, observers=[Stop()])
    episodes = EpisodicBuffer.open(resume("sac", tmp_path, env=make) / "buffer").episodes()
    assert sorted(map(len, episodes)) == [50, 50, 100, 100]


def test_a_plant_goes_on_with_the_discount_of_its_model(tmp_path):
    run = small_run("sac", tmp_path, env="Pendulum-v1", steps=8, **QUICK)
    seen = {"terminates": False, "time_limit": 100, "decided": []}
    (run / "config.json").write_text(json.dumps(config_of(run) | {"measured_behaviour": seen}))
    spaces = tdrl.make_env("Pendulum-v1").spaces
    plant = SACConfig(env="rig:Pendulum", init=str(run), real=True)
    assert plant.resolved(spaces).discount == 1 - 1 / 50
    assert replace(plant, max_episode_steps=160).resolved(spaces).discount == 0.988


def test_printing_the_config_takes_no_step(capsys):
    Stock.frames = 0
    main(["train", "sac", "--env", f"{__name__}:Stock", "--n-step", "2", "--print-config"])
    lines = {
        line.split()[0]: " ".join(line.split()[2:]) for line in capsys.readouterr().out.splitlines()
    }
    assert lines["discount"] == lines["action_repeat"] == '"auto" # decided later'
    assert lines["n_step"] == "2 # given" and Stock.frames == 0


@pytest.mark.slow
def test_a_slow_plant_gets_a_repeat_and_a_second_warm_up(tmp_path, capsys):
    settings = {"env": plants.Oven, "steps": 4_200, **QUICK, "warmup": 2_000, "eval_episodes": 1}
    run = small_run("sac", tmp_path / "run", **settings)
    buffer = EpisodicBuffer.open(run / "buffer")
    assert config_of(run)["action_repeat"] == buffer.action_repeat == 5
    assert "hold each action for 5 frames" in capsys.readouterr().out
    assert len(buffer) == (4_200 - 2_000) // 5 and max(map(len, buffer.episodes())) == 110
    later = SACConfig(env=plants.Oven, init=str(run)).resolved(tdrl.make_env(plants.Oven).spaces)
    assert (later.action_repeat, later.n_step) == (5, 4)

    config = small_config("sac", run_dir=tmp_path / "own", **settings)
    with pytest.raises(TdrlError, match="--action-repeat 1"), Run(config) as own:
        assert own.setup.envs.evaluation.episodes.action_repeat == 5
        agent = own.config.build(own.spaces)
        collector = own.make_collector(agent.explorer, env=tdrl.make_env(plants.Oven, num_envs=4))
        own.train(agent, collector, own.open_buffer(**own.config.sampling()))


@pytest.mark.slow
def test_seeds_that_measure_differently_are_one_experiment(tmp_path):
    env, settings = f"{__name__}:Stock", QUICK | {"steps": 200}
    runs = [small_run("sac", tmp_path / str(n), env=env, seed=n, **settings) for n in range(2)]
    (runs[1] / "config.json").write_text(json.dumps(config_of(runs[1]) | {"discount": 0.5}))
    assert len(experiments(find_runs([tmp_path]))) == 1
    small_run("sac", tmp_path / "given", env=env, seed=2, discount=0.5, **settings)
    assert len(experiments(find_runs([tmp_path]))) == 2
