"""Runs that are started again and again by one command, end at a return, and keep checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save

import tdrl
from tdrl import Run, TdrlError, load_policy
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.envs.building.registry import NO_ENV
from tdrl.observers.outputs import Summary
from tdrl.training.checkpoint import Checkpoint, read_checkpoint
from tdrl.training.kept import kept_states
from tests.helpers import ROOT, fingerprint, metrics, python
from tests.training.test_resume import Crash, assert_identical, crash_at

JOB = {"env": "tests.toys:Reach", "steps": 160, "warmup": 40, "updates_per_step": 0.1}
JOB |= {"hidden": (8,), "batch_size": 8, "learner": "eager", "video": False, "capacity": 1000}
JOB |= {"num_envs": 2, "steps_per_batch": 10, "eval_episodes": 1, "lr": 0.03}
JOB |= {"eval_every": 40, "checkpoint_every": 40, "keep_checkpoints": 3}


def job(run_dir, algorithm="sac", **settings):
    return tdrl.train(algorithm, run_dir=run_dir, **{"resume_if_exists": True, **JOB, **settings})


def crash_once(monkeypatch, owner, method, when=lambda *_: True):
    original = getattr(owner, method)

    def crashing(*arguments):
        if when(*arguments):
            monkeypatch.setattr(owner, method, original)
            raise Crash
        return original(*arguments)

    monkeypatch.setattr(owner, method, crashing)


def kept(run_dir):
    """The bytes of each file's tensors. Its header's entries are in no fixed order."""
    return {path.name: save(load_file(path)) for path in (run_dir / "checkpoints").glob("step_*")}


def weights(path):
    return load_policy(path).module.state_dict()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return job(tmp_path_factory.mktemp("whole"))


def test_the_same_call_goes_on_after_each_kill_and_then_does_nothing(whole, tmp_path, monkeypatch):
    def kills():
        monkeypatch.setattr("tdrl.training.folder.RunFolder.abandon", lambda own: own.release())
        yield crash_once(monkeypatch, Checkpoint, "save")  # before the first checkpoint
        yield crash_at(monkeypatch, 60)
        yield crash_once(monkeypatch, Checkpoint, "save", lambda c: c.parts["run"].step == 120)
        yield crash_once(monkeypatch, Summary, "on_finish")

    for _ in kills():
        with pytest.raises(Crash):
            job(tmp_path)
    assert "has_finished" not in tdrl.Result(tmp_path).config
    assert job(tmp_path).config["has_finished"]
    assert_identical(tmp_path, whole.path)
    assert kept(tmp_path) == kept(whole.path)

    before = fingerprint(tmp_path)
    assert job(tmp_path).eval_return == whole.eval_return
    assert fingerprint(tmp_path) == before
    assert job(tmp_path, steps=200).step == 200


def test_a_script_gets_the_parts_of_its_finished_run(tmp_path):
    def script():
        with Run(SACConfig(run_dir=str(tmp_path), resume_if_exists=True, **JOB)) as run:
            agent = run.config.build(run.spaces)
            buffer = run.open_buffer(**run.config.sampling())
            run.train(agent, run.make_collector(agent.explorer), buffer)
            return run.was_finished, run.step, run.policy.module.state_dict()

    first, before = script(), fingerprint(tmp_path)
    second = script()
    assert (first[:2], second[:2]) == ((False, 160), (True, 160))
    torch.testing.assert_close(second[2], first[2], rtol=0, atol=0)
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lr": 0.01}, "started with --lr 0.03"),
        ({"hidden": "auto"}, "started with --hidden 8. Give that again"),
        ({"max_episode_steps": 3, "seed": 1}, "started with --seed 0"),
        ({"algorithm": "td3"}, "run of sac, not of td3"),
        ({"steps": 80}, "already at step 160"),
    ],
)
def test_a_second_call_for_another_run_is_refused(whole, change, cause):
    before = fingerprint(whole.path)
    with pytest.raises(TdrlError, match=cause):
        job(whole.path, **change)
    assert fingerprint(whole.path) == before


def test_flags_that_could_have_no_effect_are_refused(tmp_path):
    with pytest.raises(TdrlError, match="needs --run-dir"):
        job(None)
    with pytest.raises(TdrlError, match="without evaluations"):
        job(tmp_path, stop_at_return=1, eval_episodes=0)
    with pytest.raises(TdrlError, match="without --checkpoint-every"):
        job(tmp_path, checkpoint_every=0)


def test_an_offline_job_without_an_env_goes_on(whole, tmp_path):
    settings = {"buffer": whole.path, "env": NO_ENV, "learner": "eager", "batch_size": 8}
    settings |= {"run_dir": tmp_path, "resume_if_exists": True, "hidden": (8,)}
    first = tdrl.train("bc", steps=10, **settings).step
    assert tdrl.train("bc", steps=first + 10, **settings).step > first


def test_a_run_finishes_at_the_first_evaluation_that_reaches_the_return(
    whole, tmp_path, monkeypatch
):
    step, goal = max(whole.curve("eval/return")[:-1], key=lambda point: point[1])
    crash_once(monkeypatch, Summary, "on_finish")
    with pytest.raises(Crash):
        job(tmp_path, stop_at_return=goal)
    run = job(tmp_path, stop_at_return=goal)
    assert (run.step, run.eval_return, run.finished, run.stopped) == (step, goal, True, False)
    assert job(tmp_path, stop_at_return=goal, steps=400).step == step

    assert job(tmp_path, stop_at_return=1e9).step == 160
    assert metrics(tmp_path) == metrics(whole.path)


def test_a_run_that_a_callback_has_stopped_goes_on(tmp_path):
    assert job(tmp_path, callbacks=[lambda row: True]).stopped
    assert job(tmp_path, callbacks=[lambda row: False]).finished


def test_the_last_checkpoints_stay_and_hold_the_networks_of_their_step(whole, tmp_path):
    assert kept(whole.path).keys() == {f"step_{step}.safetensors" for step in (80, 120, 160)}
    job(tmp_path, callbacks=[lambda row: row["step"] == 80])
    file = whole.path / "checkpoints" / "step_80.safetensors"
    torch.testing.assert_close(weights(file), weights(tmp_path), rtol=0, atol=0)
    then = read_checkpoint(tmp_path / "checkpoints" / "latest.safetensors")["learner"]["loss"]
    torch.testing.assert_close(kept_states(file)["learner"]["loss"], then, rtol=0, atol=0)


def test_a_kept_checkpoint_is_evaluated_as_the_run_was_then(whole, tmp_path, capsys):
    job(tmp_path, callbacks=[lambda row: row["step"] == 80])
    capsys.readouterr()
    paths = whole.path, tmp_path, whole.path / "checkpoints" / "step_80.safetensors"
    main(["eval", *map(str, paths), "--episodes", "2", "--env", JOB["env"]])
    last, then, own = (line for line in capsys.readouterr().out.split("\n") if "  return " in line)
    assert own == then != last


@pytest.mark.parametrize(
    ("name", "critics"),
    [
        ("best.safetensors", "step_160"),
        ("checkpoints/step_80.safetensors", "step_80"),
        ("checkpoints/latest.safetensors", "step_160"),
    ],
)
def test_a_run_starts_from_any_saved_policy(whole, tmp_path, name, critics):
    brief = {"env": JOB["env"], "steps": 8, "warmup": 100, "learner": "eager", "video": False}
    tdrl.train("sac", init=whole.path / name, run_dir=tmp_path, eval_episodes=0, **brief)
    source = whole.path if "latest" in name else whole.path / name
    torch.testing.assert_close(weights(tmp_path), weights(source), rtol=0, atol=0)
    own = read_checkpoint(tmp_path / "checkpoints" / "latest.safetensors")["learner"]["loss"]
    theirs = kept_states(whole.path / "checkpoints" / f"{critics}.safetensors")["learner"]["loss"]
    names = [name for name in own if name.startswith(("qvalue", "critic"))]
    assert names and all(torch.equal(own[name], theirs[name]) for name in names)


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_a_policy_that_has_left_its_run_brings_its_shape(whole, tmp_path, algorithm):
    file = shutil.copy(whole.path / "best.safetensors", tmp_path / "mine.safetensors")
    brief = {"init": file, "steps": 8, "learner": "eager", "video": False, "eval_episodes": 1}
    with pytest.raises(TdrlError, match="name its env with --env"):
        tdrl.train(algorithm, run_dir=tmp_path / "run", **brief)
    run = tdrl.train(algorithm, run_dir=tmp_path / "run", env=JOB["env"], **brief)
    best = max(value for _, value in whole.curve("eval/return"))
    assert run.curve("eval/return")[0] == (0, pytest.approx(best))


def test_what_is_no_policy_is_refused(tmp_path):
    for name, cause in {"policy.onnx": "is an export", "notes.txt": "unreadable"}.items():
        (tmp_path / name).write_text("text")
        with pytest.raises(TdrlError, match=cause):
            job(tmp_path / "run", init=tmp_path / name)
    with pytest.raises(TdrlError, match="does not exist"):
        job(tmp_path / "run", init=tmp_path / "missing")


def test_a_folder_with_logs_takes_a_run_and_one_with_other_files_does_not(tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / "slurm-7.out").write_text("started")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(TdrlError, match="already in use"):
        job(tmp_path)
    (tmp_path / "notes.txt").unlink()
    assert job(tmp_path, steps=20).finished
    assert (tmp_path / "slurm-7.out").read_text() == "started"


@pytest.mark.slow
def test_the_same_command_finds_its_group(tmp_path, capsys):
    flags = ["train", "sac", "--env", JOB["env"], "--steps", "8", "--no-video", "--seeds", "2"]
    flags += ["--learner", "eager", "--run-dir", str(tmp_path), "--resume-if-exists"]
    main(flags)
    capsys.readouterr()
    main([*flags, "--print-config"])
    assert "# stored" in capsys.readouterr().out


HYDRA_SCRIPT = f"""
import hydra
from hydra.core.hydra_config import HydraConfig

import tdrl


@hydra.main(version_base="1.3")
def main(settings):
    folder = HydraConfig.get().runtime.output_dir
    own = {JOB} | dict(settings)
    tdrl.train("sac", run_dir=folder, resume_if_exists=True, **own)


main()
"""


@pytest.mark.slow
def test_a_sweep_of_hydras_trains_in_the_folders_that_it_makes(tmp_path):
    (tmp_path / "study.py").write_text(HYDRA_SCRIPT)
    flags = ["--multirun", "+lr=0.01,0.02", "hydra.job.chdir=True"]
    python("study.py", *flags, cwd=tmp_path, PYTHONPATH=str(ROOT))
    configs = [json.loads(file.read_text()) for file in tmp_path.glob("multirun/*/*/*/config.json")]
    assert {(each["lr"], each["has_finished"]) for each in configs} == {(0.01, True), (0.02, True)}
