"""NPZ, HDF5 and CSV files, in and out, and training from them without an env."""

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from tdrl import EpisodicBuffer, Result, TdrlError, load_policy
from tdrl.buffers import merge_buffers
from tdrl.cli import main
from tdrl.pipelines import export_log, import_log
from tests.helpers import differences, metrics, resume, same, small_run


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
        ({"obs": np.zeros(3)}, "no array 'observations'.* --observations"),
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
