"""A resumed run against an uninterrupted one."""

import random
import shlex
import signal
import time

import pytest

from tdrl import EpisodicBuffer, TdrlError
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.training import Run, checkpoint
from tests.helpers import (
    differences,
    fingerprint,
    metrics,
    python,
    resume,
    same,
    small_flags,
    small_run,
    start_python,
)


class Crash(BaseException):
    pass


def crash_at(monkeypatch, step):
    """Nothing is saved on the way out, as with SIGKILL."""
    advance = Run.advance

    def crashing(run, batch, **options):
        if run.step >= step:
            monkeypatch.setattr(Run, "advance", advance)
            raise Crash
        advance(run, batch, **options)

    monkeypatch.setattr(Run, "advance", crashing)


def assert_identical(resumed, whole):
    assert differences(resumed, whole) == []
    assert metrics(resumed) == metrics(whole)
    assert same(EpisodicBuffer.open(whole)[:], EpisodicBuffer.open(resumed)[:])


SHORT = {"env": "tests.toys:Reach", "steps": 240, "warmup": 60, "updates_per_step": 0.33}
SHORT |= {"checkpoint_every": 100, "log_every": 30, "eval_every": 60}
VARIANTS = {
    "ddpg": {"noise": "ou", "lr_schedule": "cosine"},
    "d4pg": {"hard_update_every": 7, "distribution": "categorical"},
    "dqn": {"env": "tests.toys:DiscreteReach", "priority_alpha": 0.6, "epsilon_steps": 300},
    "mbpo": {
        "subset": 2,
        "critics": 3,
        "horizon": (1, 3),
        "horizon_steps": (0, 200),
        "refit_every": 40,
    },
    "ppo": {"env": "CartPole-v1", "reset_cost": 5, "max_episode_steps": 45},
    "a2c": {"env": "tests.toys:Drift", "episodes_per_batch": 5, "batch_size": None},
    "ppo-lag": {"env": "tests.toys:CostlyReach", "cost_limit": 1},
    "trpo-lag": {
        "env": "SafetyPointCircle1-v0",
        "action_repeat": 1,
        "cost_limit": -1,
        "max_episode_steps": 25,
    },
    "sac-lag": {"env": "tests.toys:CostlyReach", "cost_limit": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_resumes_exactly(algorithm, tmp_path, monkeypatch, caplog):
    compiled = algorithm in ("sac", "d4pg", "dqn", "ppo", "sac-lag")
    settings = SHORT | {"learner": "compiled" if compiled else "traced"}
    settings |= VARIANTS.get(algorithm, {})
    if ALGORITHMS[algorithm].offline:
        data = small_run("sac", tmp_path / "data", **{**SHORT, "warmup": 1000})
        settings |= {"buffer": data, "warmup": 0, "updates_per_step": 1, "steps_per_batch": 25}
    if issubclass(ALGORITHMS[algorithm], OnPolicyConfig):
        del settings["updates_per_step"]
        settings |= {"num_envs": 4, "steps_per_batch": 9, "epochs": 2, "record": True}
    whole = small_run(algorithm, tmp_path / "whole", **settings)
    crash_at(monkeypatch, 170)
    with pytest.raises(Crash):
        small_run(algorithm, tmp_path / "resumed", **settings)
    assert_identical(resume(algorithm, tmp_path / "resumed"), whole)
    assert "The update " not in caplog.text  # it never had to settle for a slower mode


GUESS, TEAM = {"env": "tests.own_envs:Guess"}, {"env": "tests.own_envs:spread"}
PPO = {"num_envs": 4, "steps_per_batch": 8, "epochs": 2, "record": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("sac", GUESS | {"env_kwargs": {"view": "both"}, "frame_stack": 2, "image_shift": 1}),
        ("sac", GUESS | {"env_kwargs": {"view": "cue"}, "recurrent": "lstm", "burn_in": 2}),
        ("ppo", GUESS | PPO | {"env_kwargs": {"view": "image"}, "recurrent": "gru"}),
        ("dqn", TEAM | {"share_parameters": False}),
        ("ppo", TEAM | PPO | {"subprocess_envs": True}),
        ("sac", {"env": "tests.own_envs:three_reaches"}),
    ],
)
def test_images_memory_and_agents_resume_exactly(algorithm, settings, tmp_path, monkeypatch):
    settings = SHORT | {"updates_per_step": 0.1, "learner": "eager"} | settings
    if algorithm == "ppo":
        del settings["updates_per_step"]
    whole = small_run(algorithm, tmp_path / "whole", **settings)
    crash_at(monkeypatch, 170)
    with pytest.raises(Crash):
        small_run(algorithm, tmp_path / "resumed", **settings)
    assert_identical(resume(algorithm, tmp_path / "resumed"), whole)


WRAPPING = {"steps": 1600, "warmup": 100, "updates_per_step": 0.05, "capacity": 200}
WRAPPING |= {"max_episode_steps": 30, "action_repeat": 1, "priority_alpha": 0.6, "n_step": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "num_envs", "step"),
    [
        ("reacher-easy", 1, 1300),
        ("reacher-easy", 3, 330),
        ("Hopper-v5", 1, 330),
        ("Hopper-v5", 3, 1300),
    ],
)
def test_simulators_resume_before_and_after_the_ring_wraps(
    tmp_path, monkeypatch, env, num_envs, step
):
    settings = {**WRAPPING, "env": env, "num_envs": num_envs, "checkpoint_every": 0}
    whole = small_run("sac", tmp_path / "whole", **settings)
    crash_at(monkeypatch, step)
    with pytest.raises(Crash):
        small_run("sac", tmp_path / "resumed", **settings)
    assert_identical(resume("sac", tmp_path / "resumed"), whole)


@pytest.mark.slow
@pytest.mark.parametrize("failing_save", [1, 5])
def test_a_crash_between_the_buffers_commit_and_the_checkpoint(tmp_path, monkeypatch, failing_save):
    settings = {**WRAPPING, "env": "tests.toys:Reach"}
    whole = small_run("sac", tmp_path / "whole", **settings)
    save, saves = checkpoint.save_tree, iter(range(1, 99))

    def crashing(*arguments):
        if next(saves) == failing_save:
            monkeypatch.setattr(
                "tdrl.training.folder.RunFolder.abandon", lambda self: self.release()
            )
            raise Crash
        save(*arguments)

    monkeypatch.setattr(checkpoint, "save_tree", crashing)
    with pytest.raises(Crash):
        small_run("sac", tmp_path / "resumed", **settings)
    assert_identical(resume("sac", tmp_path / "resumed"), whole)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_a_random_moment(tmp_path, number):
    settings = {**WRAPPING, "env": "Pendulum-v1", "steps": 3000, "log_every": 100}
    run_dir, log = tmp_path / "a run", tmp_path / "a run" / "metrics.jsonl"
    child = start_python("-m", "tdrl", "train", "sac", *small_flags(**settings, run_dir=run_dir))
    try:
        rows = random.Random(number).randrange(2, 15)
        while child.poll() is None and not (log.exists() and log.read_text().count("\n") >= rows):
            time.sleep(0.005)
        child.send_signal(number)
        message = child.communicate(timeout=120)[1]
    finally:
        child.kill()
    if number == signal.SIGKILL:
        assert child.returncode == -number
        resume("sac", run_dir)
    else:
        assert child.returncode == 128 + number
        assert len(EpisodicBuffer.open(run_dir).episodes()) and "Traceback" not in message
        python(*shlex.split(message.splitlines()[-1])[1:])
    assert_identical(run_dir, small_run("sac", tmp_path / "whole", **settings))


def test_a_finished_run_can_be_extended(tmp_path):
    small_run("sac", tmp_path / "resumed", **{**SHORT, "steps": 120})
    resume("sac", tmp_path / "resumed")  # nothing is left to do, and nothing is logged twice
    assert_identical(
        resume("sac", tmp_path / "resumed", steps=240),
        small_run("sac", tmp_path / "whole", **SHORT),
    )


@pytest.mark.parametrize("env", ["Unseeded", "counter7"])
def test_an_env_that_cannot_be_replayed_is_truncated_with_a_notice(tmp_path, caplog, env):
    small_run("sac", tmp_path, env=f"tests.toys:{env}", steps=20, num_envs=1)
    resume("sac", tmp_path, steps=30)
    assert "closed as truncated" in caplog.text
    episodes = EpisodicBuffer.open(tmp_path).episodes()
    assert episodes.lengths.tolist() == ([8, 8, 4, 8, 2] if env == "Unseeded" else [7, 7, 6, 7, 3])
    assert episodes[2]["next", "truncated"][-1]


def add_to_buffer(run_dir):
    with EpisodicBuffer.open(run_dir, write=True) as buffer:
        buffer.add_episode(buffer.episodes()[0])


def keep_only_the_buffer(run_dir):
    (run_dir / "checkpoints" / "latest.safetensors").unlink()
    (run_dir / "metrics.jsonl").unlink()


def flip_a_bit(run_dir):
    path = run_dir / "checkpoints" / "latest.safetensors"
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "changes", "message"),
    [
        (None, {"lr": 0.5}, "started with --lr 0.001"),
        (None, {"steps": 20}, "already at step 40"),
        (flip_a_bit, {}, "latest.safetensors is damaged"),
        (keep_only_the_buffer, {}, "is missing"),
        (add_to_buffer, {}, "has changed since the checkpoint"),
    ],
)
def test_what_cannot_resume_is_refused_and_left_alone(tmp_path, spoil, changes, message):
    small_run("sac", tmp_path, env="tests.toys:Reach", steps=40)
    if spoil:
        spoil(tmp_path)
    before = fingerprint(tmp_path)
    with pytest.raises(TdrlError, match=message):
        resume("sac", tmp_path, **changes)
    assert fingerprint(tmp_path) == before


def test_a_checkpoint_does_not_grow_with_the_capacity(tmp_path):
    sizes = []
    for capacity in (1_000, 10_000_000):
        run_dir = small_run("d4pg", tmp_path / str(capacity), **SHORT, capacity=capacity)
        sizes.append((run_dir / "checkpoints" / "latest.safetensors").stat().st_size)
        assert sum(file.stat().st_size for file in (run_dir / "buffer").iterdir()) < 1e6
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
