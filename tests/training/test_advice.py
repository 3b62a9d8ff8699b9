"""What cannot work is refused before the first step, and what an error advises then works."""

import re
import shlex

import pytest

import tdrl
from tdrl.cli import main
from tests import toys
from tests.helpers import differences, metrics, resume, small_run
from tests.training.test_resume import Crash, crash_at

QUICK = "--env tests.toys:Reach --steps 40 --no-video --eval-episodes 1 --learner eager --hidden 8"
IDLE = {"warmup": 10**6, "eval_episodes": 0, "learner": "eager"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags, quick=QUICK):
    algorithm, *rest = shlex.split(flags)
    main(["train", algorithm, *quick.split(), *rest])


def refusal(capsys, flags, quick=QUICK):
    with pytest.raises(SystemExit):
        train(flags, quick)
    return capsys.readouterr().err


class Endless(toys.Counter):
    def observe(self):
        return super().observe() * [0, 0, 1]


def endless():
    return Endless(length=-1)


def test_too_small_a_capacity_is_refused_at_the_start_and_the_advised_one_lasts(capsys, caplog):
    flags = "sac --env Pendulum-v1 --num-envs 16 --max-episode-steps 200 --steps 8k --run-dir run"
    quick = "--no-video --eval-episodes 0 --warmup 1M"
    message = refusal(capsys, f"{flags} --capacity 3000", quick)
    assert "16 episodes in progress, of up to 200 decisions each" in message
    advised = re.search(r"--capacity to (\d+)", message)[1]
    train(f"{flags} --capacity {advised}", quick)
    episodes = tdrl.EpisodicBuffer.open("run").episodes()
    assert set(episodes.lengths[:-16]) == {200} and "in parts" not in caplog.text


@pytest.mark.parametrize(
    ("env", "decisions"),
    [("Pendulum-v1", "200"), ("cartpole-swingup", "500"), ("Pendulum-v1 --subprocess-envs", "200")],
)
def test_an_envs_own_time_limit_counts(capsys, env, decisions):
    flags = f"sac --env {env} --num-envs 2 --capacity 300 --eval-episodes 1"
    assert f"of up to {decisions} decisions" in refusal(capsys, flags, "")


@pytest.mark.parametrize(
    ("algorithm", "settings", "least"),
    [
        ("sac", {"num_envs": 20, "max_episode_steps": 10**5, "steps": 10**7}, 2 * 10**6),
        ("sac", {"max_episode_steps": 10**9, "steps": 10**7}, 10**7),
        ("ppo", {"record": True, "steps_per_batch": 4096}, 40 * 16 * 4096),
    ],
)
def test_the_default_capacity_grows_to_fit(algorithm, settings, least):
    class Stop(tdrl.Observer):
        def on_start(self, run):
            assert least <= run.buffer.capacity == run.config.capacity < 2.1 * least
            raise Crash

    with pytest.raises(Crash):
        tdrl.train(algorithm, env="tests.toys:Reach", observers=[Stop()], **settings)


def test_episodes_of_unknown_length_are_stored_in_parts_and_resume_exactly(monkeypatch, caplog):
    settings = {"env": f"{__name__}:endless", "steps": 1200, "capacity": 400, **IDLE}
    small_run("sac", "whole", **settings, checkpoint_every=500)
    assert caplog.text.count("stores them in parts") == 1
    steps = tdrl.EpisodicBuffer.open("whole")[:]
    assert len(steps) >= 100 and not steps["next", "terminated"].any()
    assert (steps["next", "observation"][:, 2] == steps["observation"][:, 2] + 1).all()
    crash_at(monkeypatch, 700)
    with pytest.raises(Crash):
        small_run("sac", "cut", **settings, checkpoint_every=500)
    assert differences("whole", resume("sac", "cut")) == []


def test_a_short_run_that_is_extended_past_its_capacity_goes_on():
    small_run("sac", "run", env="Pendulum-v1", steps=100, capacity=300, **IDLE)
    assert resume("sac", "run", steps=1000) and len(tdrl.EpisodicBuffer.open("run")) >= 75


def test_a_run_whose_evaluation_never_ends_resumes_with_a_limit(monkeypatch, capsys, caplog):
    monkeypatch.setattr("tdrl.envs.evaluation.MAX_DECISIONS", 100)
    flags = f"sac --env {__name__}:endless --steps 200 --eval-every 100 --run-dir run"
    message = refusal(capsys, flags, "--no-video --eval-episodes 1")
    assert "set --max-episode-steps" in message and "for --resume" in message
    main(["train", "--resume", "run", "--max-episode-steps", "10"])
    assert metrics("run")[-1]["eval/length"] == 10 and "From here on" in caplog.text
    origin = tdrl.EpisodicBuffer.open("run").origin
    assert (origin.max_episode_steps, origin.mixed) == (10, ("max-episode-steps",))
    with pytest.raises(tdrl.TdrlError, match="cannot change that"):
        resume("sac", "run", steps=300, max_episode_steps=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "advice", "remedy"),
    [
        ("sac --capacity 100 --steps-per-batch 100", r"--capacity to (\d+)", "--capacity {}"),
        ("sac --capacity 1e15", "lower capacity", "--capacity 1k"),
        ("sac --reset-cost 1", "set --max-episode-steps", "--max-episode-steps 9"),
        ("sac --recurrent gru --priority-alpha .5", "--priority-alpha 0", "--priority-alpha 0"),
        ("sac --recurrent gru --recency 1", "--recency .* set it to 0", "--recency 0"),
        ("sac --recurrent gru --n-step 9", "at most --sequence-length", "--sequence-length 9"),
        ("sac --final-lr .5 --lr-schedule linear", r"give (--lr-schedule \w+)", "{}"),
        ("sac --temperature 0", r"with (--no-tune-temperature)", "{}"),
        ("sac --device tpu", r"Use (--device cpu)", "{}"),
        (
            "d4pg --distribution categorical --support -5 5 --scale-rewards",
            r"give (--no-scale-rewards)",
            "{}",
        ),
        ("mbpo --n-step 2", "--n-step must be 1", "--n-step 1"),
        ("ppo --num-envs 2 --steps-per-batch 8", r"has (\d+) steps", "--batch-size {}"),
        ("sac --buffer data --action-repeat 2", r"use it with (--action-repeat \d)", "{}"),
        ("sac --buffer data --max-episode-steps 4", r"add (--accept .*)", "{}"),
        ("sac --buffer data --capacity 5", r"has (\d+) steps.*--capacity", "--capacity {}0"),
        ("iql --steps-per-batch 20", "give --buffer DIR", "--buffer data"),
    ],
)
def test_a_refused_command_runs_once_its_advice_is_followed(capsys, flags, advice, remedy):
    if "data" in flags + remedy:
        train("sac --run-dir data --steps-per-batch 8 --steps 32")
    found = re.search(advice, refusal(capsys, f"{flags} --run-dir run"))
    train(f"{flags} --run-dir run {remedy.format(*found.groups())}")
    assert tdrl.Result("run").finished


@pytest.mark.parametrize("first", ["sac", "ppo --num-envs 2 --steps-per-batch 8 --batch-size 8"])
def test_a_refused_resume_names_only_what_a_new_run_can_take(capsys, first):
    train(f"{first} --run-dir run")
    message = refusal(capsys, f"{first} --resume run --lr 0.5")
    ways = re.findall(r"with (--init|--buffer)", message)
    assert ways == ["--init", "--buffer"][: 1 + (first == "sac")]
    train(f"{first} --lr 0.5 --run-dir new " + " ".join(f"{way} run" for way in ways))
    assert tdrl.Result("new").finished


def test_a_diverged_run_advises_a_new_start_from_its_last_weights(capsys):
    message = refusal(capsys, "sac --warmup 20 --steps 200 --lr 1e30 --run-dir run")
    assert "diverged" in message
    train(f"sac --warmup 20 --run-dir new {re.search('--init .*', message)[0]}")
    assert tdrl.Result("new").finished
