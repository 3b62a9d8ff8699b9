"""Success rates and `--info`, from the env to the report."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from tdrl import Result, make_env
from tdrl.cli import main
from tdrl.envs.evaluation import evaluate
from tdrl.errors import EnvError
from tests.distributed import url_of
from tests.helpers import small_run

SHORT = {"steps": 48, "num_envs": 2, "steps_per_batch": 12, "batch_size": 8, "epochs": 1}
SHORT |= {"learner": "eager", "env": f"{__name__}:Counting", "eval_episodes": 4}
EXPECTED = {"success": 0.5, "info/t": 3, "info/t_mean": 2, "info/parts.late": 15}
EXPECTED["info/parts.late_mean"] = 12.5


class Counting(gymnasium.Env):
    """Episodes of 3 steps. Every second one tells of a success, and the others of nothing."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    ended = 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {"t": 0, "is_success": True}

    def step(self, action):
        self.t += 1
        self.ended += self.t == 3
        info = {"t": self.t, "text": "far"}
        info |= {"parts": {"late": np.array([4, 6]) * self.t}} if self.t > 1 else {}
        info |= {"is_success": np.True_} if self.t == 3 and self.ended % 2 else {}
        return np.float32([self.t]), 0.0, self.t == 3, False, info


def logged(run, kind):
    return {name: Result(run).last(f"{kind}/{name}") for name in EXPECTED}


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"subprocess_envs": True}, {"workers": 1}], ids=str)
def test_metrics_have_them(more, tmp_path, request):
    more = (
        more | {"broker": url_of(request.getfixturevalue("broker"))} if "workers" in more else more
    )
    run = small_run("ppo", tmp_path, info=["t", "parts.late"], **SHORT, **more)
    assert logged(run, "train") == EXPECTED
    assert logged(run, "eval") == EXPECTED | {"success": 1}  # each env's first episode


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vector_env_has_them(mode):
    class AsGiven(VectorWrapper):
        pass

    vector = AsGiven(gymnasium.vector.SyncVectorEnv([Counting] * 2, autoreset_mode=mode))
    env = make_env(vector, info=["t", "parts.late"])
    results = evaluate(env, env.rand_action, 4)
    assert {name: results[name] for name in EXPECTED} == EXPECTED
    assert env.episodes.finished.take()["episodes"][1] == 4


def test_eval_and_reports_have_success_unasked(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_run("ppo", "run", **SHORT)
    main(["eval", "run", "--episodes", "20"])
    assert "success 0.5" in " ".join(capsys.readouterr().out.split())
    main(["report", "run", "-o", "summary.jsonl"])
    main(["report", "summary.jsonl", "-o", "page.html"])
    header, _, row = (tmp_path / "page.md").read_text().splitlines()[2:5]
    assert float(row.split("|")[header.split("|").index(" Success ")]) == 1


def test_a_key_that_cannot_be_logged_is_told(tmp_path, caplog):
    small_run("ppo", tmp_path / "a", info="tt", **SHORT)
    assert "--info names tt, which" in caplog.text
    with pytest.raises(EnvError, match=r"info\['text'\] is 'far', and only numbers"):
        small_run("ppo", tmp_path / "b", info="text", **SHORT)


class Passing(Counting):
    """Every second episode passes its goal in the middle, as Meta-World tells it."""

    def step(self, action):
        return *super().step(action)[:4], {"success": float(self.t == 2 and self.ended % 2)}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("repeat", [1, 3])
def test_success_counts_at_any_step(mode, repeat):
    source = mode and VectorWrapper(SyncVectorEnv([Passing] * 2, autoreset_mode=mode))
    env = make_env(source or Passing, num_envs=2, action_repeat=repeat)
    assert evaluate(env, env.rand_action, 8)["success"] == 0.5


def test_a_success_that_is_no_number_is_left_alone():
    class Chatty(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"success": "the solver converged"}

    env = make_env(Chatty, num_envs=1)
    assert "success" not in evaluate(env, env.rand_action, 1)


@pytest.mark.parametrize(("gain", "expected"), [(0, 0), (10, 1)])
def test_a_point_maze_has_a_success_rate(gain, expected):
    def steer(entries):
        place, goal, _, speed = entries["observation"].split(2, -1)
        return entries.set("action", gain * (goal - place) - speed)

    corridor = {"maze_map": [[1] * 5, [1, "r", 0, "g", 1], [1] * 5], "max_episode_steps": 150}
    env = make_env("gymnasium_robotics:PointMaze_UMaze-v3", 0, num_envs=1, kwargs=corridor)
    assert evaluate(env, steer, 2)["success"] == expected
