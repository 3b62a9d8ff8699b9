"""NPZ, HDF5 and CSV files, in and out, and training from them without an env."""

import shutil
import signal
import tracemalloc
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest

from tdrl import EpisodicBuffer, Result, TdrlError, load_policy
from tdrl.buffers import merge_buffers
from tdrl.buffers.transfer import open_all
from tdrl.cli import main
from tdrl.datasets.minari import import_minari
from tdrl.pipelines import export_log, import_log
from tdrl.training.checkpoint import read_checkpoint
from tests.helpers import differences, metrics, python, resume, same, small_run


def d4rl(rows=12, **changes):
    """Observations count the rows. Episodes end at row 3 by a terminal, and at 7 by a timeout."""
    count = np.arange(rows, dtype=np.float64)
    arrays = {
        "observations": np.stack([count, -count, count % 2], 1),
        "actions": np.sin(count)[:, None],
        "rewards": count,
        "terminals": count == 3,
        "timeouts": count == 7,
    }
    return arrays | changes


def save(name, arrays):
    if name.endswith(".npz"):
        np.savez_compressed(name, **arrays)
    else:
        with h5py.File(name, "w") as file:
            file.update(arrays)
    return name


def spoiled(key, row, value):
    arrays = d4rl()
    arrays[key][row] = value
    return arrays


@pytest.mark.parametrize("name", ["log.npz", "log.h5"])
def test_without_next_observations_a_timeouts_row_only_ends_its_episode(name, capsys):
    arrays = d4rl(observations=np.asfortranarray(d4rl()["observations"]))
    main(
        ["buffer", "import", save(name, arrays), "data", "--action-low", "-2", "--action-high", "2"]
    )
    data = EpisodicBuffer.open("data")
    assert data.episodes().returns.tolist() == [0 + 1 + 2 + 3, 4 + 5 + 6, 8 + 9 + 10]
    assert data[:]["next", "observation"][:, 0].tolist() == [1, 2, 3, 3, 5, 6, 7, 9, 10, 11]
    assert data[:]["next", "terminated"].nonzero()[:, 0].tolist() == [3]
    assert data.origin.spaces.action.high == (2,)
    out, err = capsys.readouterr()
    assert "mean 16, from 6 to 27" in out and "observation[1]   from -11 to" in out
    assert "2 of 12 rows end an episode" in err


def test_a_next_observation_that_is_not_the_next_rows_ends_the_episode():
    following = d4rl(13)["observations"][1:]
    following[9] = 99
    data = import_log(save("log.npz", d4rl(next_observations=following)), "data")
    assert data.episodes().lengths.tolist() == [4, 4, 2, 2]
    assert data.episodes()[2]["next", "observation"][-1].tolist() == [99] * 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (spoiled("observations", (5, 1), np.nan), r"row 5 of log.npz, 'observations\[1\]' is nan"),
        (spoiled("rewards", 11, np.inf), "row 11 of log.npz, 'rewards' is inf"),
        (spoiled("actions", 9, 2.5), "row 9 .* is 2.5, outside its bounds of -2.0 to 2.0"),
        (d4rl(actions=np.zeros((10, 1))), "ragged from row 10"),
        (d4rl(actions=np.array([[0], [0, 1]] * 6, object)), "ragged rows, text or pickled"),
        (d4rl(observations=np.zeros((12, 4))), r"shape \[4\], and the env's has 3"),
        ({"seen": np.zeros(3)}, "no array 'observations'.* --observations"),
    ],
)
def test_a_bad_file_is_refused_by_its_row_and_leaves_nothing(arrays, message):
    with pytest.raises(TdrlError, match=message):
        import_log(save("log.npz", arrays), "new/data", env="Pendulum-v1")
    assert [path.name for path in Path().rglob("*") if path.name != "new"] == ["log.npz"]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled():
    for key in ("rewards", "tdrl_origin"):
        with pytest.raises(TdrlError, match="pickled"):
            import_log(save("log.npz", d4rl(**{key: np.array([Trap()] * 12)})), "data")
    assert len(import_log(save("log.npz", d4rl(infos=np.array([Trap()]))), "data")) == 10
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [
        ("sac", {"env": "Pendulum-v1", "env_kwargs": {"g": 2}, "action_repeat": 2}),
        ("dqn", {"env": "CartPole-v1", "reset_cost": 3.0}),
    ],
)
def test_every_format_gives_back_the_steps_and_their_origin(algorithm, task):
    small_run(algorithm, "run", steps=120, max_episode_steps=10, eval_episodes=0, **task)
    before = EpisodicBuffer.open("run")
    (steps,) = before.episodes().blocks()
    for name in ("out.npz", "out.hdf5", "out.csv"):
        main(["buffer", "export", "run", name])
        after = import_log(name, name[4:])
        assert same(steps, after[:]) and after.origin == before.origin
        with pytest.raises(TdrlError, match="already exists"):
            export_log("run", name)
    assert np.load("out.npz")["rewards"].sum() == pytest.approx(before.episodes().returns.sum())


def test_logs_with_bounds_of_their_own_merge_into_the_widest_and_must_fit_an_env():
    for name, scale in {"weak": 1, "strong": 3}.items():
        arrays = d4rl(actions=scale * np.resize([[-1.0], [0.5]], (12, 1)))
        import_log(save("log.npz", arrays), name)
    action = merge_buffers(["weak", "strong"], "both").origin.spaces.action
    assert (action.low, action.high) == ((-3,), (1.5,))
    small_run("td3", "run", env="Pendulum-v1", buffer="weak", steps=20, eval_episodes=0)
    with pytest.raises(TdrlError, match=r"from \[-3.\] to \[1.5\], and those of Pendulum-v1"):
        small_run("td3", "refused", env="Pendulum-v1", buffer="strong")


def test_memory_does_not_grow_with_the_rows():
    peaks = []
    for rows in (200_000, 800_000):
        save("log.h5", d4rl(rows, timeouts=np.arange(rows) % 1000 == 999))
        tracemalloc.start()
        export_log(import_log("log.h5", str(rows)).path, f"{rows}.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.slow
def test_offline_training_needs_no_env_and_resumes_exactly(caplog, capsys):
    import_log(save("log.npz", d4rl(200)), "data", action_low=-1, action_high=1.5)
    settings = {"buffer": "data", "video": True, "lr_schedule": "constant", "log_every": 50}
    small_run("iql", "whole", steps=100, **settings)
    assert "evaluation and video are off" in caplog.text
    assert not any(key.startswith("eval/") for row in metrics("whole") for key in row)
    assert Result("whole").config["env"] == "no-env" and not Path("whole/videos").exists()
    assert load_policy("whole").spaces.action.high == (1.5,)
    resume("iql", small_run("iql", "parts", steps=50, **settings), steps=100)
    assert not differences("whole", "parts")

    with pytest.raises(SystemExit):
        main(["eval", "whole"])
    assert "without an env. Name one to play on with --env" in capsys.readouterr().err
    main(["eval", "whole", "--env", "Pendulum-v1", "--episodes", "2"])
    assert "return" in capsys.readouterr().out
    for env in (None, "no-env"):
        with pytest.raises(TdrlError, match="--env"):
            small_run("sac", "online", buffer="data", env=env)


@pytest.mark.parametrize("name", ["log.npz", "log.h5", "log.csv"])
def test_episode_starts_need_no_flag(name):
    count = np.arange(18.0)
    arrays = {"obs": count, "actions": np.sin(count), "rewards": count}
    arrays["episode_starts"] = np.isin(count, [0, 5, 12])
    if name.endswith(".csv"):
        table = np.stack(list(arrays.values()), 1)
        np.savetxt(name, table, delimiter=",", header=",".join(arrays))
    else:
        save(name, arrays)
    data = import_log(name, "data")
    assert data.episodes().lengths.tolist() == [4, 6, 5]
    assert (data[:]["next", "observation"] == data[:]["observation"] + 1).all()


def test_rows_that_may_be_of_several_episodes_are_not_joined():
    arrays = {key: d4rl()[key] for key in ("observations", "actions", "rewards")}
    save("log.npz", arrays | {"done": d4rl()["timeouts"]})
    with pytest.raises(TdrlError, match=r"'done' may mark episodes.*--one-episode"):
        import_log("log.npz", "data")
    with pytest.raises(TdrlError, match="Sort the rows by episode"):
        import_log(save("mixed.npz", d4rl(episode=np.arange(12) % 2)), "data")
    main(["buffer", "import", "log.npz", "whole", "--one-episode"])
    assert EpisodicBuffer.open("whole").episodes().lengths.tolist() == [11]
    assert len(import_log("log.npz", "cut", columns={"timeouts": "done"})) == 10


@pytest.mark.parametrize(
    ("actions", "played"),
    [
        (np.arange(12.0) % 3, {"choices": 3, "start": 0}),
        (np.arange(12)[:, None] % 3 - 1, {"choices": 3, "start": -1}),
        (np.arange(12)[:, None] % [2, 4], {"parts": (2, 4)}),
        (np.arange(12.0) * 500, {"high": (5000,)}),
        (np.append(np.ones(10), [0.5, 1]), {"low": (0.5,)}),
    ],
)
def test_whole_numbers_stay_choices(actions, played):
    export_log(import_log(save("log.npz", d4rl(actions=actions)), "first").path, "log.csv")
    Path("log.csv.origin.json").unlink()
    for data in (EpisodicBuffer.open("first"), import_log("log.csv", "second")):
        space = data.origin.spaces.action
        assert {name: getattr(space, name) for name in played} == played
        kept = np.delete(actions, [7, 11], 0)
        assert (np.ravel(space.to_env(data[:]["action"].numpy())) == kept.ravel()).all()


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [
        ("dqn", {"env": "Taxi-v4"}),
        ("sac", {"env": "tests.masked_envs:Secret", "privileged": ("secret",)}),
    ],
)
def test_masks_and_privileged_entries_come_back(algorithm, task):
    settings = {"steps": 40, "max_episode_steps": 10, "eval_episodes": 0, "warmup": 100}
    before = EpisodicBuffer.open(small_run(algorithm, "run", **settings, **task))
    (steps,) = before.episodes().blocks()
    assert before.origin.spaces.extra_keys
    for name in ("out.npz", "out.csv", "out-v0"):
        main(["buffer", "export", "run", name])
        main(["buffer", "import", name, name[4:]])
        after = EpisodicBuffer.open(name[4:])
        assert same(steps, after[:]) and after.origin == before.origin
    Path("out.csv.origin.json").unlink()
    assert same(steps, import_log("out.csv", "bare")[:])
    run = small_run("bc", "offline", buffer="bare", steps=5, learner="eager")
    assert load_policy(run).spaces.extra_keys == before.origin.spaces.extra_keys


def robomimic(name="demos.hdf5"):
    """The position counts the rows of each demo, from 100 times its number."""
    with h5py.File(name, "w") as file:
        for number, length in ((0, 5), (2, 7), (10, 6)):
            demo, time = file.create_group(f"data/demo_{number}"), np.arange(length + 1.0)
            seen = {"position": (100 * number + time)[:, None], "grip": np.stack([time, -time], 1)}
            seen["camera"] = np.full((length + 1, 32, 32, 3), 200, np.uint8)
            for key, values in seen.items():
                demo[f"obs/{key}"], demo[f"next_obs/{key}"] = values[:-1], values[1:]
            demo["actions"], demo["rewards"] = np.sin(time[:-1, None]), time[:-1]
            demo["dones"] = (time[:-1] >= 4) & (number > 0)
        file["mask/train"] = np.array([b"demo_0"])
    return name


def test_each_of_robomimics_groups_is_an_episode():
    data = import_log(robomimic(), "data")
    episodes, steps = data.episodes(), data[:]
    assert episodes.lengths.tolist() == [5, 7, 6] and steps["pixels"].shape == (18, 3, 32, 32)
    assert episodes[2]["next", "observation"][-1].tolist() == [6, -6, 1006]
    assert steps["next", "terminated"].nonzero()[:, 0].tolist() == [11, 17]
    assert same(steps, import_log(export_log("data", "out.h5"), "again")[:])

    chosen = {"observations": ["obs/position", "obs/grip"], "timeouts": "dones"}
    steps = import_log("demos.hdf5", "some", columns=chosen)[:]
    assert steps["next", "observation"][-1].tolist() == [1006, 6, -6]
    assert len(steps) == 18 and not steps["next", "terminated"].any()
    policy = load_policy(small_run("bc", "run", buffer="some", steps=5, learner="eager"))
    assert policy.act({"position": np.zeros(1), "grip": np.zeros(2)}).shape == (1,)

    with h5py.File("demos.hdf5", "a") as file:
        del file["data/demo_2/actions"]
    with pytest.raises(TdrlError, match=r"'data/demo_2' in demos.hdf5 has no array 'actions'"):
        import_log("demos.hdf5", "refused")


@pytest.mark.parametrize("kind", ["an external", "a virtual", "a link"])
@pytest.mark.parametrize("is_minari", [False, True])
def test_only_an_hdf5_files_own_bytes_are_read(kind, is_minari):
    save("other.h5", d4rl())
    path, name = save("log.h5", d4rl()), "rewards"
    if is_minari:
        main(["buffer", "export", str(import_log(path, "first").path), "out-v0"])
        path, name = "minari/out-v0/data/main_data.hdf5", "episode_0/rewards"
    with h5py.File(path, "a") as file:
        shape = file.pop(name).shape
        if kind == "an external":
            file.create_dataset(name, shape, "u1", external=[("other.h5", 0, shape[0])])
        elif kind == "a virtual":
            layout = h5py.VirtualLayout(shape, "f8")
            layout[:] = h5py.VirtualSource("gone.h5", "rewards", shape)
            file.create_virtual_dataset(name, layout)
        else:
            file[name] = h5py.ExternalLink("other.h5", "rewards")
    with pytest.raises(TdrlError, match=f"'/?{name}' is {kind}"):
        import_minari("out-v0", "data") if is_minari else import_log(path, "data")


STEP = np.array([0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3])
UNMARKED = {key: d4rl()[key] for key in ("observations", "actions", "rewards")}


@pytest.mark.parametrize(
    ("more", "columns", "message"),
    [
        ({"done": STEP == 3, "timeouts": d4rl()["timeouts"]}, {}, "'done' may"),
        ({"dones": STEP == 3, "next_obs": d4rl(13)["observations"][1:]}, {}, "'dones' may"),
        ({"terminals": d4rl()["terminals"], "episode_id": np.arange(12) // 4}, {}, "'episode_id'"),
        ({"episodeStart": STEP == 0}, {}, "'episodeStart' may"),
        ({"is_init": STEP == 0}, {}, "'is_init' may"),
        ({"episode_starts": STEP == 0}, {"terminals": "episode_starts"}, "marks first rows"),
    ],
)
def test_a_mark_of_episodes_is_not_left_unread_or_misread(more, columns, message):
    with pytest.raises(TdrlError, match=message):
        import_log(save("log.npz", UNMARKED | more), "data", columns=columns)


def test_done_beside_timeouts_is_a_terminal_only_in_the_other_rows():
    more = {"done": STEP == 3, "timeouts": d4rl()["timeouts"], "episode_return": STEP}
    data = import_log(save("log.npz", UNMARKED | more), "data", columns={"terminals": "done"})
    ends = [(len(each), each["next", "terminated"][-1].item()) for each in data.episodes()]
    assert ends == [(4, True), (3, False), (4, True)]


def test_an_episode_begins_where_a_count_of_steps_goes_back():
    data = import_log(save("log.npz", UNMARKED | {"timestep": STEP}), "data")
    assert data.episodes().lengths.tolist() == [3, 3, 3]
    for name, counts, lengths in (("resets", STEP, [3, 3, 3]), ("one", range(12), [11])):
        lines = [f"{count},{row},0.5,1" for row, count in enumerate(counts)]
        Path("log.csv").write_text("\n".join(["Step,obs,action,reward", *lines]))
        assert import_log("log.csv", name).episodes().lengths.tolist() == lengths


def test_a_run_stands_for_the_data_of_all_its_ranks(capsys):
    settings = {"env": "Pendulum-v1", "steps": 40, "eval_episodes": 0, "warmup": 100}
    small_run("td3", "run", **settings)
    small_run("td3", "run/ranks/1", seed=1, **settings)
    shutil.copytree("run/buffer", "run/ranks/2/buffer")  # as an offline run's ranks have
    main(["buffer", "info", "run"])
    assert "steps     80 of" in capsys.readouterr().out
    main(["buffer", "plot", "run"])
    main(["buffer", "export", "run", "out-v0"])
    assert minari.load_dataset("out-v0").total_steps == 80
    assert len(np.unique(np.load(export_log("run", "out.npz"))["rewards"])) == 80
    assert len(merge_buffers(["run"], "merged")) == 80
    assert len(EpisodicBuffer.open(small_run("td3", "more", buffer="run", **settings))) == 120
    with pytest.raises(TdrlError, match="tdrl buffer merge run"):
        EpisodicBuffer.open("run")


def test_earlier_data_that_each_rank_has_copied_counts_once():
    settings = {"env": "Pendulum-v1", "steps": 40, "eval_episodes": 0, "warmup": 1000}
    small_run("td3", "old", seed=9, **settings)
    for rank, folder in enumerate(["run", "run/ranks/1", "run/ranks/2"]):
        small_run("td3", folder, seed=rank, buffer="old", **settings)
    rewards = np.load(export_log("run", "out.npz"))["rewards"]
    assert len(rewards) == len(np.unique(rewards)) == len(merge_buffers(["run"], "merged")) == 160
    settings |= {"seed": 5, "buffer": "run"}
    assert len(EpisodicBuffer.open(small_run("td3", "more", **settings))) == 200
    shared = small_run("td3", "shared", buffer_share=0.5, **settings | {"warmup": 0})
    assert read_checkpoint(shared / "checkpoints/latest.safetensors")["run"]["reused_frames"] == 160
    last = open_all("run")[-1]
    assert set(last.sample(2000)["next", "reward"].flatten().tolist()) == set(rewards[-40:])
    assert len(EpisodicBuffer.open("run/ranks/1")) == 80


TERMINATED = """
import os, signal, sys
from tdrl.buffers import EpisodicBuffer, Episodes
from tdrl.cli import main

EpisodicBuffer.extend = Episodes.blocks = Episodes.__getitem__ = (
    lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
)
for command in ("import log.npz new", "export data out.h5", "export data out-v0"):
    try:
        main(["buffer", *command.split()])
    except SystemExit as stop:
        print(stop.code)
"""


@pytest.mark.slow
def test_sigterm_leaves_nothing_behind():
    import_log(save("log.npz", d4rl()), "data")
    out, _ = python("-c", TERMINATED, cwd=Path.cwd())
    assert out.split() == [str(128 + signal.SIGTERM)] * 3
    assert {path.name for path in Path().glob("*")} == {"data", "log.npz", "minari"}
    assert not any(Path("minari").iterdir())


def test_episodes_that_are_sealed_in_parts_pass_their_checks(monkeypatch):
    monkeypatch.setattr("tdrl.buffers.storage.ring._ROWS_SEALED_AT_ONCE", 7)
    monkeypatch.setattr("tdrl.datasets.arrays._CHUNK_BYTES", 30)  # every episode spans writes
    steps = np.arange(50, dtype=np.float32)
    np.savez(
        "a.npz", observations=steps, actions=steps / 9, rewards=steps, terminals=steps % 5 == 4
    )
    blocks = import_log("a.npz", "buffer").episodes().blocks()
    assert [x for block in blocks for x in block["next", "reward"][:, 0].tolist()] == [*range(50)]
