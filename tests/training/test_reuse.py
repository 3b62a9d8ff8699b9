"""Several --buffer sources, --buffer-share and --her, in whole runs."""

import json
import shutil

import pytest
import torch

from tdrl import EpisodicBuffer, TdrlError, load_policy
from tdrl.algorithms import SACConfig
from tdrl.cli.settings import read_settings
from tdrl.training import Run
from tests.helpers import fingerprint, inherited, metrics, resume, small_config, small_run
from tests.training.test_resume import SHORT, Crash, assert_identical, crash_at

QUICK = SHORT | {"learner": "eager", "updates_per_step": 0.1, "eval_episodes": 0}
LEDGE = {"env": "tests.goal_envs:Ledge"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Random data: 100 steps, and 300."""
    folder, settings = tmp_path_factory.mktemp("sources"), QUICK | LEDGE | {"warmup": 1000}
    return [
        small_run("td3", folder / str(steps), **settings | {"steps": steps, "seed": steps})
        for steps in (100, 300)
    ]


def names(steps):
    return set(steps["observation"][..., 2].flatten().tolist())


def test_several_sources_are_copied_in_order(sources, tmp_path):
    run = small_run("bc", tmp_path, buffer=sources, steps=10, capacity=None, **LEDGE)
    stored = [EpisodicBuffer.open(path)[:]["observation"] for path in (*sources, run)]
    assert torch.equal(torch.cat(stored[:2]), stored[2])
    folders = [str(path / "buffer") for path in sources]
    assert json.loads((run / "config.json").read_text())["buffer"] == folders


def test_one_source_stays_one_path(sources):
    assert inherited(SACConfig(buffer=[sources[0]], **LEDGE)).buffer == str(sources[0] / "buffer")
    for words, value in [("a", "a"), ("a b", ("a", "b")), ("a --buffer b", ("a", "b"))]:
        assert read_settings(SACConfig, ["--buffer", *words.split()])["buffer"] == value


@pytest.mark.parametrize("more", [{}, {"priority_alpha": 0.5}, {"her": True, "n_step": 3}])
def test_every_batch_has_the_share_and_each_earlier_step_the_same_chance(more, sources, tmp_path):
    settings = LEDGE | {"buffer": sources, "buffer_share": 0.25, "run_dir": tmp_path} | more
    with Run(small_config("sac", **settings)) as run:
        config = run.config
        replay = run.open_buffer(config.capacity, config.buffer, **config.sampling())
        assert len(run.buffer) == 0 and run.data.reused_frames == 400
        replay.extend(run.make_env().rollout(20, break_when_any_done=False))
        sample, new = replay.sample((100, 40)), names(run.buffer[:])
    small, large = (names(EpisodicBuffer.open(path)[:]) for path in sources)
    assert names(sample[:, :30]) <= new and names(sample[:, 30:]) <= small | large
    from_small = torch.isin(sample[:, 30:]["observation"][..., 2], torch.tensor([*small])).float()
    assert [half.mean() for half in from_small.chunk(2)] == pytest.approx([0.25] * 2, abs=0.06)
    # The env's goals are all above 0.5, and the walk goes either way.
    assert (sample[:, 30:]["observation"][..., 1] < 0).any() == ("her" in more)


def test_shared_data_counts_towards_the_warmup_and_the_statistics(sources, tmp_path):
    before = [fingerprint(path) for path in sources]
    settings = QUICK | LEDGE | {"buffer": sources, "buffer_share": 0.5, "warmup": 400, "steps": 40}
    run = small_run("sac", tmp_path, **settings)
    assert "train/loss_qvalue" in metrics(run)[0]
    assert load_policy(run).module.normalizer.moments[0, 0] == 440
    assert len(EpisodicBuffer.open(run)) == 40
    assert before == [fingerprint(path) for path in sources]


def test_the_statistics_of_goals_cover_those_that_were_reached(sources, tmp_path):
    settings = QUICK | LEDGE | {"buffer": sources[0], "her": True, "steps": 40}
    run = small_run("td3", tmp_path, **settings)
    steps = EpisodicBuffer.open(run)[:]
    goals = torch.cat([steps["observation"][:, 1], steps["next", "observation"][:, 0]])
    assert load_policy(run).module.normalizer.mean[1].isclose(goals.mean(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("sac", {"buffer_share": 0.5, "her": True, "n_step": 2}),
        ("sac", {"buffer_share": 0.5, "recurrent": "gru", "burn_in": 2, "memory_size": 8}),
        ("td3", {"priority_alpha": 0.5, "buffer_share": 0.3}),
        ("td3bc", {"her": True, "warmup": 0, "updates_per_step": 1, "steps": 180}),
        ("dqn", {"her": True, "env": "tests.goal_envs:BitFlip", "buffer": None}),
    ],
)
def test_resuming_is_exact(algorithm, settings, sources, tmp_path, monkeypatch):
    settings = QUICK | LEDGE | {"buffer": sources, "steps_per_batch": 10} | settings
    whole = small_run(algorithm, tmp_path / "whole", **settings)
    crash_at(monkeypatch, 170)
    with pytest.raises(Crash):
        small_run(algorithm, tmp_path / "resumed", **settings)
    assert_identical(resume(algorithm, tmp_path / "resumed"), whole)


def test_a_shared_source_that_has_changed_or_gone_is_told(sources, tmp_path, caplog):
    data = shutil.copytree(sources[0] / "buffer", tmp_path / "data")
    settings = QUICK | LEDGE | {"buffer": data, "buffer_share": 0.5, "steps": 20}
    run = resume("td3", small_run("td3", tmp_path / "run", **settings), steps=40)
    assert "has changed" not in caplog.text
    with EpisodicBuffer.open(data, write=True) as buffer:
        buffer.add_episode(buffer.episodes()[0].exclude("episode"))
    resume("td3", run, steps=60)
    assert f"{data} has changed" in caplog.text
    shutil.rmtree(data)
    with pytest.raises(TdrlError, match=rf"in place.*{data}.*Put it back"):
        resume("td3", run, steps=80)
    assert len(EpisodicBuffer.open(run)) == 60


def test_point_maze_is_relabelled_by_its_own_functions(tmp_path):
    maze = {
        "env": "gymnasium_robotics:PointMaze_UMaze-v3",
        "env_kwargs": {"continuing_task": False},
    }
    with Run(small_config("sac", her=True, her_share=1, n_step=1, run_dir=tmp_path, **maze)) as run:
        buffer = run.open_buffer(1000, **run.config.sampling())
        buffer.extend(run.make_env().rollout(100, break_when_any_done=False))
        after = buffer.sample(300)["next"]
    near = (after["observation"][:, :2] - after["observation"][:, 2:4]).norm(dim=1) <= 0.45
    assert 0 < near.sum() < 300
    assert after["reward"][:, 0].tolist() == after["terminated"][:, 0].tolist() == near.tolist()


@pytest.mark.parametrize("task", ["FetchPush-v4", "HandReach-v3", "HandManipulatePenRotate-v1"])
def test_fetch_and_hand_tasks_are_relabelled_as_they_come(task, tmp_path):
    settings = {"env": f"gymnasium_robotics:{task}", "num_envs": 1, "eval_episodes": 1}
    with Run(small_config("sac", her=True, n_step=1, run_dir=tmp_path, **settings)) as run:
        buffer = run.open_buffer(1000, **run.config.sampling())
        buffer.extend(run.make_env().rollout(20))
        after, goals = buffer.sample(100)["next"], run.data._goals
    seen = after["observation"]
    reached = (seen[:, goals.achieved] == seen[:, goals.desired]).all(1)
    assert reached.any() and not after["reward"][reached].any() and not after["terminated"].any()


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("sac", {"her": True, "env": "Pendulum-v1"}, "compute_reward"),
        ("sac", {"her": True, "action_repeat": 2}, "action repeat"),
        ("sac", {"her": True, "recurrent": "gru"}, "--recurrent"),
        ("mbpo", {"her": True}, "--her"),
        ("sac", {"buffer_share": 0.5}, "between --buffer and new data"),
        ("bc", {"buffer_share": 0.5, "buffer": [0]}, "between --buffer and new data"),
        ("sac", {"buffer_share": 0.001, "buffer": [0]}, "less than one row"),
        ("sac", {"buffer": [0, 0]}, "twice"),
        ("sac", {"buffer_share": 0.5, "buffer": [0], "env": "Pendulum-v1"}, "Ledge"),
    ],
)
def test_refusals(algorithm, settings, message, sources, tmp_path):
    settings = LEDGE | settings | {"buffer": [sources[i] for i in settings.get("buffer", ())]}
    with pytest.raises(TdrlError, match=message):
        small_run(algorithm, tmp_path / "run", **settings)


def test_a_script_with_another_buffer_does_not_ignore_the_flag(tmp_path):
    with Run(small_config("sac", her=True, run_dir=tmp_path, **LEDGE)) as run:
        explorer = run.config.build(run.spaces).explorer
        with pytest.raises(TdrlError, match="--her acts on"):
            run.begin(explorer)
