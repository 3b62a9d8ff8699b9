"""Data knows where it came from: a run inherits that, and a difference is refused by name."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium
import minari
import pytest
import torch

from tdrl import EpisodicBuffer, Result, TdrlError
from tdrl.algorithms import IQLConfig, TD3Config
from tdrl.buffers import DataOrigin, MixedReplay
from tdrl.buffers.storage.manifest import Manifest
from tdrl.cli import main
from tdrl.results.evaluating import evaluate_run
from tests.helpers import ROOT, differences, episode, inherited, resume, small_flags, small_run

TASK = {"env_kwargs": {"g": 2}, "max_episode_steps": 20, "reset_cost": 1.0}
BRIEF = {"steps": 40, "eval_episodes": 0}


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """A run on Pendulum with weak gravity, short episodes and a reset cost."""
    return small_run("sac", tmp_path_factory.mktemp("light"), env="Pendulum-v1", **TASK, **BRIEF)


def follow_advice(capsys, *command):
    """Run a command that is refused, then again with the flags that its error ends in."""
    command = list(map(str, command))
    with pytest.raises(SystemExit):
        main(command)
    error = capsys.readouterr().err
    main([*command, *shlex.split(re.search(r"add (--.*)$", error.strip())[1])])
    return error


def stored(origin, steps=None):
    with EpisodicBuffer("data", 100_000, origin=origin) as buffer:
        buffer.extend(pendulum_like(1, 9) if steps is None else steps)
    return "data"


def pendulum_like(number, length):
    steps = episode(number, length)
    for entries in (steps, steps["next"]):
        entries["observation"] = entries["observation"][:, [0, 1, 1]]
    return steps


def record(env, name, **options):
    observations, actions, rewards = [env.reset(seed=0)[0]], [], []
    for _ in range(20):
        actions.append(env.action_space.sample())
        observation, reward, *_ = env.step(actions[-1])
        observations, rewards = [*observations, observation], [*rewards, reward]
    if isinstance(observation, dict):
        observations = {key: [each[key] for each in observations] for key in observation}
    ends = {"terminations": [False] * 20, "truncations": [False] * 19 + [True]}
    steps = minari.data_collector.EpisodeBuffer(
        observations=observations, actions=actions, rewards=rewards, **ends
    )
    minari.create_dataset_from_buffers(name, [steps], env=env, **options)


@pytest.mark.slow
def test_a_run_inherits_the_task_of_its_data_and_resumes_with_it(light):
    settings = {"buffer": light, "warmup": 0, "eval_episodes": 0, "log_every": 20}
    config = Result(small_run("td3", "whole", steps=40, **settings)).config
    assert {name: config[name] for name in TASK} == TASK
    assert EpisodicBuffer.open("whole").origin == EpisodicBuffer.open(light).origin
    resume("td3", small_run("td3", "parts", steps=20, **settings), steps=40)
    assert not differences("whole", "parts")


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--env-kwargs g=3", "env arguments g=2, not g=3"),
        ("--max-episode-steps 30", "time limit 20, not 30"),
        (
            "--reset-cost 5 --action-repeat 2",
            "reset cost 1.0, not 5.0; and .* action repeat 1, not 2",
        ),
    ],
)
def test_a_difference_is_refused_with_advice_that_works(light, capsys, flags, told):
    command = ["train", "td3", "--buffer", light, "--run-dir", "run", *small_flags(**BRIEF)]
    assert re.search(told, follow_advice(capsys, *command, *flags.split()))
    assert flags.split()[0][2:] in EpisodicBuffer.open("run").origin.mixed


def test_an_accepted_setting_is_not_inherited(light):
    config = inherited(TD3Config(buffer=light, accept=("env-kwargs", "reset-cost")))
    assert (config.env_kwargs, config.reset_cost, config.max_episode_steps) == ({}, None, 20)


def test_a_merge_keeps_the_origin_and_tells_a_difference(light, capsys, caplog):
    other = stored(DataOrigin("Pendulum-v1", {}, 20, reset_cost=1.0))
    main(["buffer", "merge", str(light), str(light), "-o", "same"])
    assert EpisodicBuffer.open("same").origin == EpisodicBuffer.open(light).origin
    error = follow_advice(capsys, "buffer", "merge", light, other, "-o", "mixed")
    assert (
        "env arguments none, not g=2" in error and "mixed in env-kwargs" in capsys.readouterr().out
    )
    small_run("td3", "run", buffer="mixed", **BRIEF)
    assert "may mix data that differs in env-kwargs" in caplog.text
    assert EpisodicBuffer.open("run").origin.mixed == ("env-kwargs",)


def test_two_spellings_of_one_task_do_not_differ():
    plain = DataOrigin("Pendulum-v1", {})
    assert not plain.differences(DataOrigin("gymnasium:Pendulum-v1", {"render_mode": "human"}, 500))
    assert not plain.differences(DataOrigin()) and not DataOrigin().differences(plain)
    assert plain.differences(DataOrigin("Pendulum-v1", {}, 50)) == {
        "max-episode-steps": ("200", "50")
    }


def test_recomputed_rewards_pass_offline_and_are_refused_beside_the_envs(light, capsys):
    EpisodicBuffer.open(light).episodes().write("data", lambda e: -e["action"].abs(), name="thrift")
    small_run("td3bc", "offline", buffer="data", steps=50, eval_episodes=0)
    assert EpisodicBuffer.open("offline").origin.rewards == ("thrift",)
    command = ["train", "td3", "--buffer", "offline", *small_flags(**BRIEF)]
    assert "reward changes thrift, not none" in follow_advice(capsys, *command)


def test_what_a_file_names_is_not_imported_or_handed_to_an_env(capsys):
    with pytest.raises(TdrlError, match="To import that, pass --env this:s"):
        inherited(IQLConfig(buffer=stored(DataOrigin("this:s", {}))))
    assert "this" not in sys.modules
    shutil.rmtree("data")
    data = stored(DataOrigin("Pendulum-v1", {"g": 2, "parts": [{"kind": "os.system"}]}))
    with pytest.raises(
        TdrlError, match=re.escape("""--env-kwargs 'parts=[{"kind":"os.system"}]'""")
    ):
        inherited(TD3Config(buffer=data))
    given = {"parts": [{"kind": "os.system"}]}
    assert inherited(TD3Config(buffer=data, env_kwargs=given)).env_kwargs == {"g": 2, **given}


def test_a_version_1_buffer_takes_the_rest_from_its_runs_config():
    run = shutil.copytree(ROOT / "tests/stored/v1/trained/sac", Path("run"))
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | TASK))
    assert not Manifest.read(run / "buffer").origin
    assert inherited(TD3Config(buffer=run)).env_kwargs == {"g": 2}
    assert EpisodicBuffer.open(shutil.move(run / "buffer", "alone")).origin.env_kwargs is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("limit", [20, 300])
def test_minaris_env_spec_travels_in_and_out(limit):
    record(gymnasium.make("Pendulum-v1", g=1, max_episode_steps=limit), "theirs-v0")
    main(["buffer", "import", "theirs-v0", "data"])
    run = Result(small_run("td3bc", "run", buffer="data", steps=50, eval_episodes=1))
    assert run.config["env_kwargs"]["g"] == 1 and run.last("eval/length") == limit
    main(["buffer", "export", "run", "ours-v0"])
    env = minari.load_dataset("ours-v0").recover_environment()
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (1, limit)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_offline_run_is_evaluated_on_minaris_eval_env_spec():
    other = gymnasium.make("Pendulum-v1", g=3, max_episode_steps=7)
    record(gymnasium.make("Pendulum-v1", g=1), "theirs-v0", eval_env=other)
    main(["buffer", "import", "theirs-v0", "data"])
    run = Result(small_run("bc", "run", buffer="data", steps=5, eval_episodes=1, learner="eager"))
    assert run.config["env_kwargs"] == {"g": 3} and run.last("eval/length") == 7
    origin = EpisodicBuffer.open(resume("bc", "run", steps=200)).origin
    assert (origin.env_kwargs, origin.max_episode_steps, origin.mixed) == ({"g": 1}, None, ())
    assert inherited(TD3Config(buffer="data")).env_kwargs == {"g": 1}


def halved():
    return gymnasium.wrappers.RescaleObservation(gymnasium.make("Pendulum-v1"), -0.5, 0.5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_datasets_wrappers_have_to_be_built_by_the_user(capsys):
    record(gymnasium.wrappers.RecordEpisodeStatistics(halved()), "theirs-v0")
    main(["buffer", "import", "theirs-v0", "data"])
    command = ["train", "td3", "--buffer", "data", *small_flags(**BRIEF)]
    assert "Pendulum-v1 under RescaleObservation, and" in follow_advice(capsys, *command)
    run = small_run("td3", "run", env=f"{__name__}:halved", buffer="data", **BRIEF)
    seen = EpisodicBuffer.open(run)[:]["observation"]
    assert len(seen) == 60 and seen.abs().max() <= 0.5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gymnasium_id_is_the_same_env_with_its_module():
    name = "gymnasium_robotics:PointMaze_UMaze-v3"
    record(gymnasium.make(name), "maze-v0")
    main(["buffer", "import", "maze-v0", "data"])
    assert EpisodicBuffer.open("data").env == "PointMaze_UMaze-v3"
    assert len(EpisodicBuffer.open(small_run("td3", "run", env=name, buffer="data", **BRIEF))) == 60


@pytest.mark.parametrize("env", ["Pendulum-v1", None])
def test_a_log_written_as_float64_trains(env):
    steps = pendulum_like(1, 9).apply(lambda x: x.double() if x.is_floating_point() else x)
    small_run("iql", "run", env=env, buffer=stored(None, steps), steps=50, eval_episodes=0)
    assert torch.equal(EpisodicBuffer.open("run")[:]["action"], steps["action"].float())
    mixed = MixedReplay(EpisodicBuffer.open("run"), EpisodicBuffer.open("data"), 0.5)
    assert mixed.sample(4)["next", "observation"].dtype == torch.float32


def test_reusing_short_episodes_takes_no_step_for_each(monkeypatch):
    """Writing calls tdrl at least once for each episode, and reusing them must take far less."""
    steps = pendulum_like(1, 20_000)
    steps["next", "terminated"] = steps["next", "done"] = torch.ones(20_000, 1, dtype=torch.bool)
    data, calls = stored(DataOrigin("Pendulum-v1"), steps), []
    assert len(EpisodicBuffer.open(data).episodes()) == 20_000

    def count(frame, event, _):
        if event == "call" and re.search(
            r"tdrl\.(buffers|modules)", frame.f_globals.get("__name__", "")
        ):
            calls.append(frame.f_code.co_name)

    sys.setprofile(count)
    try:
        small_run("td3", "run", buffer=data, capacity=50_000, warmup=10**6, **BRIEF)
    finally:
        sys.setprofile(None)
    calls = [name for name in calls if name != "<listcomp>"]  # no calls from Python 3.12 on
    assert len(EpisodicBuffer.open("run")) == 20_040 and len(calls) < 10_000
    assert Result("run").policy().module.normalizer.moments[0, 0] == 20_040


def test_eval_takes_other_arguments_and_sampled_actions(light, capsys):
    def mean(*flags):
        main(["eval", str(light), "--episodes", "2", *flags])
        return capsys.readouterr().out.splitlines()[1]

    assert mean() == mean("--env-kwargs", "g=2") != mean("--env-kwargs", "g=20")
    assert mean("--stochastic") == mean("--stochastic") != mean()
    with pytest.raises(TdrlError, match="Leave out --stochastic"):
        evaluate_run(Result(ROOT / "tests/stored/v1/trained/dqn"), stochastic=True)
    sampled, best = (
        evaluate_run(Result(ROOT / "tests/stored/v1/trained/ppo"), 2, stochastic=s)
        for s in (True, False)
    )
    assert sampled["return"] != best["return"]
