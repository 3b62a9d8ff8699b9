"""The commands and recipes, as users type them."""

import ctypes.util
import importlib.metadata
import json
import runpy
import subprocess
import sys

import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest

from tdrl import EpisodicBuffer, load_policy
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.envs.simulators.mujoco_setup import import_suite
from tdrl.training import Run
from tests.helpers import (
    ROOT,
    fingerprint,
    metrics,
    python,
    same,
    small_flags,
    small_run,
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def refusal(capsys, command):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert stop.value.code != 0
    message = capsys.readouterr().err
    assert len(message.splitlines()) < 12
    return message


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train"),
        ("train sacc", "Did you mean sac"),
        ("train sac --env cheeta-run", "Did you mean cheetah-run"),
        ("train sac --step 5", "Did you mean --steps"),
        ("train sac --steps many", "--steps takes a whole number, not 'many'"),
        ("train sac --steps", "--steps takes one value"),
        ("train sac Hopper-v5", "belongs to no flag"),
        ("train sac --cost-limit 5", "a setting of: sac-lag, ppo-lag, trpo-lag"),
        ("train ppo-lag --env Pendulum-v1", "gives no costs"),
        ("train sac-lag --env tests.toys:SpendTwice --cost-limit 5", "one limit per cost"),
        ("train ppo --num-envs 2 --steps-per-batch 8", "16 steps: too few for --batch-size 128"),
        (
            "train a2c --preset paper --num-envs 1 --steps-per-batch 1",
            "too few for normalising advantages",
        ),
        ("train sac --steps 0", "--steps must be at least 1"),
        ("train sac --lr nan", "--lr must be above 0"),
        ("train sac --discount 1.5", "at most 1"),
        ("train sac --preset slow", "fast, paper"),
        ("train sac --device tpu", "'tpu' is not available"),
        ("train sac --device cuda:99", "'cuda:99' is not available"),
        ("train td3 --env CartPole-v1", "For discrete actions, use: a2c, dqn, ppo"),
        ("train dqn --env Pendulum-v1", "td3"),
        ("train sac --capacity 1e15", "past the limit"),
        ("train sac --capacity 100 --steps-per-batch 100", "Raise --capacity"),
        ("train sac --resume nowhere", "nowhere is not a run"),
        ("train sac --buffer nowhere", "nowhere is not a buffer"),
        ("train iql", "give --buffer"),
        ("train redq --subset 9", "--subset 9 cannot be drawn"),
        ("train tqc --drop-per-critic 25", "must be below"),
        ("train mbpo --termination maybe", "auto, learned, never"),
        ("buffer info .", "is not a buffer"),
        ("buffer import no/such-v0 out", "no Minari dataset"),
    ],
)
def test_mistakes_get_a_short_message_and_leave_nothing(capsys, tmp_path, command, message):
    assert message in refusal(capsys, command)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_folder_in_use_is_not_touched(capsys, tmp_path):
    small_run("sac", "done", env="Pendulum-v1", steps=20)
    before = fingerprint(tmp_path)
    assert f"--resume {tmp_path / 'done'}" in refusal(capsys, "train sac --run-dir done")
    assert "a run of sac, not of td3" in refusal(capsys, "train td3 --resume done")
    assert "stays in its folder" in refusal(capsys, "train --resume done --run-dir other")
    with Run(SACConfig.from_run("done")):
        assert "still going" in refusal(capsys, "train --resume done")
    assert fingerprint(tmp_path) == before


def test_flags_are_read_as_people_type_them(tmp_path):
    flags = (
        "--env pendulum_v1 --steps 2e1 --start_seed 3 --capacity=1k --eval_episodes 1 --no_video"
    )
    main(["train", "SAC", *flags.split(), "--preset", "paper", "--lr", "1e-2"])
    config = json.loads(next(tmp_path.glob("runs/*/config.json")).read_text())
    expected = {"env": "Pendulum-v1", "steps": 20, "seed": 3, "capacity": 1000, "lr": 0.01}
    assert config.items() >= (expected | {"batch_size": 256}).items()


@pytest.mark.slow
def test_a_recipe_shows_its_progress_and_its_files_and_warns_of_nothing(tmp_path):
    flags = small_flags(steps=400, warmup=200, max_episode_steps=60, actor_every=2)
    out, err = python(ROOT / "recipes" / "sac_dmc.py", *flags, "--run-dir", "a", cwd=tmp_path)
    (notice,) = err.splitlines()
    assert notice.startswith("Chosen for this task") and imageio.imread("a/curves.png").std() > 10
    assert all(word in out for word in ("steps/s", "left", "a/curves.png", "a/buffer", "a/policy"))


def run_recipe(monkeypatch, name, *flags):
    path = str(ROOT / "recipes" / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [path, *flags])
    runpy.run_path(path, run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sorted({p.stem for p in ROOT.glob("recipes/*.py")} - {"custom_loop", "custom_optuna_search"}),
)
def test_every_recipe_trains(monkeypatch, name):
    settings = {"steps": 50, "max_episode_steps": 20, "learner": "eager", "run_dir": "run"}
    settings |= {"workers": 0, "num_envs": 4, "steps_per_batch": 5}
    if "offline" in name or "reuse" in name:
        settings["buffer"] = small_run("sac", "earlier", steps=40, max_episode_steps=20)
    expected = {"train/loss_qvalue", "eval/return", "eval/value_estimate"}
    if name in ("custom_algorithm", "custom_torchrl_parts"):
        expected.remove("eval/value_estimate")
    if name == "bc_offline":
        expected = {"train/loss_actor", "eval/return"}
    if name == "sac_lag_safety":  # its preset's batch of 80 frames would outlast the run
        settings["action_repeat"] = 1
    if name.startswith(("ppo", "a2c", "trpo")):
        settings |= {"num_envs": 2, "steps_per_batch": 16, "capacity": None}
        expected = {"train/loss_objective", "train/loss_critic", "eval/return"}
    elif "offline" not in name:
        settings |= {"warmup": 40, "updates_per_step": 0.5}
    run_recipe(monkeypatch, name, *small_flags(**settings))
    assert expected <= metrics("run")[-1].keys()


def test_the_bare_torchrl_loop_learns(monkeypatch):
    flags = "--env tests.toys:Drift --steps 600 --warmup 200 --run-dir run"
    run_recipe(monkeypatch, "custom_loop", *flags.split())
    assert len(EpisodicBuffer.open("run")) == 600
    assert load_policy("run").act([0.5]) < -0.3 and load_policy("run").act([-0.5]) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["cartpole-swingup", "Hopper-v5", "Pendulum-v1", "SafetyPointGoal1-v0"]
)
def test_the_video_has_real_frames(env):
    if sys.platform == "linux" and not any(map(ctypes.util.find_library, ("EGL", "OSMesa"))):
        pytest.skip("no GL library")
    small_run("sac", "run", env=env, steps=20, max_episode_steps=24, video=True)
    frames = np.array(imageio.mimread("run/videos/final.mp4"))
    assert len(frames) > 2 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


@pytest.mark.slow
def test_without_gl_one_line_says_what_to_install(monkeypatch, capsys):
    import_suite()  # so that only the renderer's process sees the backend that cannot work
    monkeypatch.setenv("MUJOCO_GL", "glfw" if sys.platform == "linux" else "egl")
    for display in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(display, raising=False)
    small_run("sac", "run", steps=20, max_episode_steps=24, video=True)
    assert "apt install libegl1" in capsys.readouterr().out.splitlines()[-1]


def test_info_and_merge(capsys):
    for seed in (0, 1):
        small_run("sac", f"run{seed}", env="Pendulum-v1", steps=1000, seed=seed)
    main(["buffer", "merge", "run0", "run1/buffer", "--out", "merged"])
    capsys.readouterr()
    main(["buffer", "info", "merged"])
    out = capsys.readouterr().out
    assert "Pendulum-v1, action repeat 1" in out and "2,000 of" in out and "16, of which 0" in out
    assert same(
        EpisodicBuffer.open("run1")[:].select("observation"), EpisodicBuffer.open("merged")[1000:]
    )
    assert "already exists" in refusal(capsys, "buffer merge run0 --out merged")


@pytest.mark.parametrize(("algorithm", "env"), [("sac", "cheetah-run"), ("dqn", "CartPole-v1")])
def test_minari_round_trip(capsys, algorithm, env):
    pytest.importorskip("minari")
    small_run(algorithm, "run", env=env, steps=240, num_envs=1, max_episode_steps=30)
    main(["buffer", "export", "run", "test/data-v0"])
    main(["buffer", "import", "test/data-v0", "back"])
    original, back = EpisodicBuffer.open("run"), EpisodicBuffer.open("back")
    assert (back.env, back.action_repeat) == (env, original.action_repeat)
    assert same(original[:-1], back[:-1]) and back[-1]["next", "done"]
    assert "already exists" in refusal(capsys, "buffer export run test/data-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("algorithm", "env"), [("dqn", "Blackjack-v1"), ("td3bc", "Pendulum-v1")])
def test_minaris_own_datasets_can_be_trained_from(algorithm, env):
    minari = pytest.importorskip("minari")
    pytest.importorskip("h5py")
    simulator, recorded = gymnasium.make(env), []
    for seed in range(5):
        observations, steps, done = [simulator.reset(seed=seed)[0]], [], False
        while not done:
            action = simulator.action_space.sample()
            observation, reward, terminated, truncated, _ = simulator.step(action)
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
            done = terminated or truncated
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(list, zip(*steps, strict=True)),
                strict=True,
            )
        )
        if isinstance(observation, tuple):
            observations = tuple(map(list, zip(*observations, strict=True)))
        recorded.append(minari.data_collector.EpisodeBuffer(observations=observations, **columns))
    minari.create_dataset_from_buffers("theirs-v0", recorded, env=env)
    main(["buffer", "import", "theirs-v0", "data"])
    returns = EpisodicBuffer.open("data").episodes().returns
    np.testing.assert_allclose(returns, [sum(episode.rewards) for episode in recorded], rtol=1e-6)
    small_run(algorithm, "run", buffer="data", steps=50, warmup=0)
    assert "train/loss_qvalue" in metrics("run")[-1]


@pytest.mark.parametrize(
    ("words", "start"),
    [
        ("--help", "usage: tdrl"),
        ("--version", f"tdrl {importlib.metadata.version('tdrl')}"),
        ("trian", "error: Unknown command 'trian'. Did you mean train"),
        ("buffer import --help", "usage: tdrl buffer import"),
        ("eval run --bets", "error: unrecognized arguments: --bets"),
    ],
)
def test_help_and_mistakes_are_answered_without_torch(words, start):
    program = "import sys; sys.modules['torch'] = None; from tdrl.cli import main; main()"
    command = [sys.executable, "-c", program, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout + done.stderr).startswith(start)
