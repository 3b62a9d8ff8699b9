"""The real package, against figures from its own pinned stack."""

import json
from pathlib import Path

import numpy as np
import pytest

from tdrl import TdrlError, make_env
from tdrl.envs.simulators import safety

FIGURES = json.loads(Path(__file__).with_name("safety_figures.json").read_text())["tasks"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FIGURES)
def test_a_task_follows_the_pinned_stack(name):
    env, figures = make_env(name), FIGURES[name]
    simulator, (observed, actions, length) = env.episodes.batch.envs[0], figures["sizes"]
    steps = env.rollout(2)
    assert steps["observation"].shape == (2, observed) and steps["action"].shape == (2, actions)
    assert steps["next", "cost"].shape == steps["next", "reward"].shape == (2, 1)
    assert simulator.time_limit == length

    observation, reward, cost, j = simulator.reset(0), 0, 0, np.arange(actions)
    for step in range(max(map(int, figures["steps"]), default=-1) + 1):
        if step:
            observation, reward, *_ = simulator.step(np.sin(0.1 * step * (j + 1) + j))
            cost = simulator.cost
        if str(step) in figures["steps"]:
            error, *expected = figures["steps"][str(step)]
            mean = np.average(observation, weights=np.arange(1, observed + 1))
            found = [observation[0], observation[4], mean, reward, cost]
            # The errors were recorded to two digits, and the figures to ten.
            assert found[:3] == pytest.approx(expected[:3], abs=1.05 * error + 1e-8)
            assert found[3:] == pytest.approx(expected[3:], abs=10 * error + 1e-8)


def test_a_scripted_policy_scores_as_on_the_pinned_stack():
    simulator = make_env("SafetyPointCircle1-v0").episodes.batch.envs[0]
    angles = (np.arange(16) + 0.5) * 2 * np.pi / 16
    observation, total, cost, done = simulator.reset(0), 0, 0, False
    while not done:
        lidar = observation[12:]
        turn = np.arctan2(lidar @ np.sin(angles), lidar @ np.cos(angles)) - 1.2
        turn = (turn + np.pi) % (2 * np.pi) - np.pi
        action = np.array([max(np.cos(turn), 0), np.clip(2 * turn, -1, 1)])
        observation, reward, _, done = simulator.step(action)
        total, cost = total + reward, cost + simulator.cost
    assert (total, cost) == (pytest.approx(37.92, abs=0.05), pytest.approx(248, abs=1))


def test_a_velocity_task_charges_for_speed_and_has_a_time_limit():
    simulator = make_env("SafetySwimmerVelocity").episodes.batch.envs[0]
    simulator.reset(0)
    for step in range(1, 1001):
        *_, truncated = simulator.step(np.sin(0.3 * step + np.array([0, 1.5])))
        assert simulator.cost == (simulator.info["x_velocity"] > 0.2282)
        assert truncated == (step == 1000)


def test_repeated_actions_observe_the_same_frames():
    def steps(repeat):
        env = make_env("SafetyPointGoal1-v0", 0, action_repeat=repeat, max_episode_steps=10)
        return env.rollout(99, lambda td: td.set("action", env.action_spec.one()))

    assert steps(4)["next", "observation"].equal(steps(1)["next", "observation"][[3, 7, 9]])


def test_building_a_task_leaves_numpys_generator_alone():
    before = np.random.get_state()[1:3]
    make_env("safetypointgoal1_v0").rollout(2)
    np.testing.assert_equal(np.random.get_state()[1:3], before)


@pytest.mark.parametrize(
    ("target", "answer"),
    [("importlib.util.find_spec", None), ("importlib.metadata.version", "2.0")],
)
def test_a_missing_or_other_package_gets_the_install_line(monkeypatch, target, answer):
    monkeypatch.setattr(target, lambda name: answer)
    with pytest.raises(TdrlError, match=r"pip install --no-deps safety-gymnasium==1\.0\.0"):
        safety._import_builder.__wrapped__()
