"""What a run says when it does not learn, and that one that learns says nothing."""

import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import tdrl
from tdrl.algorithms import ALGORITHMS
from tdrl.cli import main
from tdrl.observers.diagnosis import FAULTS, NOT_LEARNING, Evidence
from tdrl.observers.trends import Trends
from tests.helpers import metrics, python, resume, small_config, small_run

QUIET = {"video": False, "eval_episodes": 2}


class Fuse(gymnasium.Env):
    """Each step costs 0.3 or more. Too much current blows the fuse, which costs only 2."""

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.current, self.t = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.current, self.t = 0.8 * self.current + 0.25 * float(action[0]), self.t + 1
        blown = abs(self.current) > 0.6
        reward = -2.0 if blown else -0.3 - 0.2 * abs(self.current - 0.2)
        return np.float32([self.current]), reward, blown, self.t == 200, {}


class Corridor(gymnasium.Env):
    """Each step costs 1 until the goal, so episodes rightly get shorter."""

    observation_space, action_space = Box(0, 8, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.x, self.t = 0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x, self.t = max(self.x + 2 * int(action) - 1, 0), self.t + 1
        return np.float32([self.x]), -1.0, self.x == 8, self.t == 200, {}


class Lever(gymnasium.Env):
    """Pays at random, and has no last state. Without a discount, its values are infinite."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), self.np_random.uniform(0.5, 1), False, self.t == 3, {}


def marks(run_dir):
    return [key[10:] for row in metrics(run_dir) for key in row if key.startswith("diagnosis/")]


def said(caplog):
    return [message for message in caplog.messages if message.startswith(NOT_LEARNING)]


def remedy(text):
    """The flags that a diagnosis says to try."""
    return shlex.split(re.search(r"Try (--.*?)(,|\.$)", text)[1])


# Real runs, with default settings but for the fault.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "algorithm", "env", "settings"),
    [
        ("constant_rewards", "sac", "tests.toys:Constant", {"steps": 3_000}),
        ("constant_rewards", "ppo", "MountainCar-v0", {"steps": 6_000}),
        ("early_endings", "ppo", f"{__name__}:Fuse", {"steps": 20_000}),
        ("runaway_values", "dqn", f"{__name__}:Lever", {"discount": 1.0}),
        ("exploded_temperature", "sac", "tests.toys:Reach", {"target_entropy": 5.0, "lr": 0.01}),
        ("collapsed_temperature", "sac", "MountainCarContinuous-v0", {"temperature": 1e-8}),
    ],
)
def test_a_run_names_its_fault_once(tmp_path, caplog, fault, algorithm, env, settings):
    tdrl.train(algorithm, env=env, run_dir=tmp_path, **QUIET, **{"steps": 5_000, **settings})
    assert marks(tmp_path) == [fault] and len(said(caplog)) == 1


@pytest.mark.slow
def test_the_remedy_keeps_the_fuse_whole(tmp_path, caplog):
    env = f"{__name__}:Fuse"
    blown = tdrl.train("sac", env=env, steps=4_000, run_dir=tmp_path / "blown", **QUIET)
    assert marks(blown) == ["early_endings"] and blown.last("eval/length") < 10
    flags = ["--env", env, "--steps", "4k", "--no-video", "--eval-episodes", "1"]
    main(["train", "sac", *flags, "--run-dir", str(tmp_path / "whole"), *remedy(said(caplog)[0])])
    whole = tdrl.Result(tmp_path / "whole")
    assert not marks(whole) and whole.eval_return / whole.last("eval/length") > -0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "steps", "good"),
    [
        ("ppo", f"{__name__}:Corridor", 16_000, -8),
        ("dqn", "CartPole-v1", 8_000, 50),
        ("sac", "tests.toys:Reach", 4_000, -2),
    ],
)
def test_a_run_that_learns_says_nothing(tmp_path, caplog, algorithm, env, steps, good):
    result = tdrl.train(algorithm, env=env, steps=steps, run_dir=tmp_path, **QUIET)
    assert result.eval_return >= good and not marks(tmp_path) and not said(caplog)


def test_a_resumed_run_does_not_say_it_again(tmp_path, caplog):
    settings = {"env": "tests.toys:Constant", "warmup": 900, "updates_per_step": 0.05}
    small_run("sac", tmp_path, steps=1_000, **settings)
    assert len(said(caplog)) == 1
    resume("sac", tmp_path, steps=1_200)
    assert marks(tmp_path) == ["constant_rewards"] and len(said(caplog)) == 1


def test_rewards_of_ones_own_are_not_judged_by_the_envs(tmp_path):
    settings = {"env": "tests.toys:Constant", "warmup": 900, "updates_per_step": 0.05}
    with tdrl.Run(small_config("sac", steps=1_000, run_dir=tmp_path, **settings)) as run:
        agent = run.config.build(run.spaces)
        rewards = replace(agent.rewards, own=lambda steps: -steps["action"].abs())
        buffer = run.open_buffer(**run.config.sampling())
        run.train(replace(agent, rewards=rewards), run.make_collector(agent.explorer), buffer)
    assert not marks(tmp_path)


@pytest.mark.slow
def test_an_offline_run_looks_at_its_data(tmp_path, caplog):
    def no_reward():
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda _: 0.0)

    data = small_run("sac", tmp_path / "data", env=no_reward, steps=400, warmup=999)
    for algorithm, expected in ("td3bc", ["constant_rewards"]), ("bc", []):
        settings = {"env": no_reward, "buffer": str(data), "learner": "compiled", "steps": 1_000}
        assert marks(small_run(algorithm, tmp_path / algorithm, **settings)) == expected
    assert "--buffer" in said(caplog)[0]


@pytest.mark.slow
def test_a_group_repeats_what_its_runs_said(tmp_path):
    flags = ["--env", "tests.toys:Constant", "--steps", "2k", "--no-video", "--seeds", "2"]
    out, _ = python("-m", "tdrl", "train", "ppo", *flags, "--run-dir", tmp_path)
    assert out.count(f": {NOT_LEARNING}every reward so far was 1") == 2


# The thresholds, on logs that are made up. A curve is a number, or a list that spans the run.


@pytest.fixture(scope="module")
def spaces():
    return tdrl.make_env("Pendulum-v1").spaces


@pytest.fixture
def diagnose(spaces):
    def first(curves, rewards, steps=100_000, **settings):
        """The step and the name of a run's first diagnosis; its text is in `first.text`."""
        config = ALGORITHMS["sac"](
            env="Pendulum-v1",
            steps=steps,
        ).resolved(spaces)
        config = SimpleNamespace(**vars(config) | settings, offline=False)
        trends = Trends()
        for step in range(1_000, steps + 1, 1_000):
            row = {"train/updates": step}
            for name, curve in curves.items():
                points = np.atleast_1d(curve)
                at = np.interp(step, np.linspace(1_000, steps, len(points)), points)
                row[name if "/" in name else f"train/{name}"] = float(at)
            if trends.add(step, row) or step == steps:
                run = Evidence(config, spaces, trends, lambda: [rewards], step == steps)
                for fault in FAULTS:
                    if text := fault(run):
                        first.text = text
                        return step, fault.__name__
        return None

    return first


def episodes(lengths, step, last, terminated=1.0, **more):
    totals = (np.array(lengths) - 1) * np.array(step) + np.array(last)
    return {
        "return": totals,
        "length": lengths,
        "terminated": terminated,
        "last_reward": last,
        **more,
    }


def scaled(curves, size):
    in_rewards = ("return", "last_reward", "q_value", "reward_unit")
    return {k: np.array(v) * size if k in in_rewards else v for k, v in curves.items()}


FLAT = episodes(200, -5.0, -5.0, 0.0, reward_unit=8.0, entropy=-1.0)
RISING = FLAT | {"return": [-1_000, -200, -150, -150]}
SHRINKING = [200, 20, 15, 15, 15, 15, 15, 15]
CASES = {
    "a sparse task": ("constant_rewards", episodes(500, 0.0, 0.0, 0.0), [0, 0]),
    "holes, and no reward": ("constant_rewards", episodes([9, 30], 0.0, 0.0), [0, 0]),
    "a goal out of reach": ("constant_rewards", episodes(200, -1.0, -1.0, 0.0), [-1, -1]),
    "an end at a fixed step": ("constant_rewards", episodes(20, 1.0, 1.0), [1, 1]),
    "a pole that falls": (None, episodes([20, 22, 21], 1.0, 1.0), [1, 1]),
    "a goal reached ever sooner": (None, episodes(SHRINKING, -1.0, -1.0), [-1, -1]),
    "a goal that is free": (None, episodes(SHRINKING, -1.0, 0.0), [-1, 0]),
    "ever softer landings": (None, episodes([200, 20, 15, 15], -1.0, [-30, -9, -3, -3]), [-50, -1]),
    "a goal with a fee": (None, episodes(SHRINKING, -1.0, -5.0, success=1.0), [-5, -1]),
    "crashes that cost more": (None, episodes([90, 40, 40, 40], -0.5, -100.0), [-100, 5]),
    "falls after good steps": (None, episodes(SHRINKING, 1.0, -1.0), [-1, 2]),
    "a cost at a fixed end": (None, episodes(20, -1.0, -5.0), [-9, 0]),
    "ever longer balancing": (None, episodes([8, 40, 200, 200], -0.3, -2.0), [-2, 0]),
    "trips by noise": (None, episodes(SHRINKING, -1.0, -2.0) | {"eval/length": 200}, [-3, 0]),
    "a trip": ("early_endings", episodes(SHRINKING, -0.3, -10.0), [-10, 0]),
    "a trip from the start": ("early_endings", episodes([6, 5, 5, 5], -0.3, -10.0), [-10, 0]),
    "a trip at the first step": ("early_endings", episodes([9, 1, 1, 1], -0.3, -1.0), [-1, 0]),
    "a pit": ("early_endings", episodes(SHRINKING, -1.0, -1.0, success=0.0), [-1, -1]),
    "the lowest true value": (None, FLAT | {"q_value": [-1, -3_200]}, [-16, 0]),
    "values past it": ("runaway_values", FLAT | {"q_value": [-1, 1e6]}, [-16, 0]),
    "a run that learns with them": (None, RISING | {"q_value": [-1, -1, 1e6]}, [-16, 0]),
    "values from another task": (None, FLAT | {"q_value": [1e6, 1e5]}, [-16, 0]),
    "a large entropy bonus": (
        None,
        FLAT | {"q_value": [0, 3e4], "alpha": 1, "entropy": 20},
        [-9, 0],
    ),
    "a rising temperature": ("exploded_temperature", FLAT | {"alpha": [0.1, 50]}, [-16, 0]),
    "a hot start": (None, FLAT | {"alpha": [100, 0.1, 0.1]}, [-16, 0]),
    "a temperature of 1e-4": (None, FLAT | {"alpha": [0.1, 1e-4, 1e-4]}, [-16, 0]),
    "one of 1e-7": ("collapsed_temperature", FLAT | {"alpha": [0.1, 1e-7, 1e-7]}, [-16, 0]),
    "a run that learns with it": (None, RISING | {"alpha": [0.1, 1e-7, 1e-7]}, [-16, 0]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_verdict_holds_for_rewards_of_any_size(diagnose, case):
    expected, curves, rewards = CASES[case]
    for size in (1.0, 1e-6, 1e6):
        found = diagnose(scaled(curves, size), [size * each for each in rewards])
        assert (found and found[1]) == expected, size


@pytest.mark.parametrize(("size", "alpha"), [(1e4, [1, 500]), (1e-6, [1, 1e-8, 1e-8])])
def test_a_temperature_may_follow_rewards_that_are_not_scaled(diagnose, size, alpha):
    curves = {name: curve for name, curve in FLAT.items() if name != "reward_unit"}
    assert diagnose(scaled(curves | {"alpha": alpha}, size), [-16 * size, 0]) is None
    assert diagnose(curves | {"alpha": alpha}, [-16, 0]) is not None


@pytest.mark.parametrize(("steps", "least"), [(20_000, 20_000), (120_000, 100_000), (10**6, 5e5)])
def test_a_sparse_task_has_time_for_its_first_reward(diagnose, steps, least):
    step, _ = diagnose(episodes(200, 0.0, 0.0, 0.0), [0, 0], steps)
    assert least <= step <= 1.1 * least


def test_a_policy_that_starts_perfect_is_not_blamed(diagnose):
    curves = episodes(500, 1.0, 1.0, 0.0)
    assert diagnose(curves, [1, 1]) and not diagnose(curves, [1, 1], init="earlier")


def test_the_log_tells_of_rewards_before_an_older_checkpoint(diagnose):
    assert diagnose(episodes([200] * 3, [-1.0, 0.0, 0.0], 0.0, 0.0), [0, 0]) is None


@pytest.mark.parametrize(
    "case", ["a trip", "values past it", "a rising temperature", "one of 1e-7"]
)
def test_a_remedy_is_flags_that_the_run_takes(diagnose, capsys, case):
    diagnose(*CASES[case][1:])
    main(["train", "sac", "--env", "Pendulum-v1", *remedy(diagnose.text), "--print-config"])
    assert capsys.readouterr().out.count("# given") > 1
