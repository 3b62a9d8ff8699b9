import numpy as np
import pytest
import torch

from tdrl import EpisodicBuffer, TdrlError
from tdrl.buffers import DataOrigin, episodes, merge_buffers, plot_episodes
from tdrl.buffers.overview import ranges
from tests.helpers import episode, same

ORIGIN = DataOrigin("Pendulum-v1", {"g": 2})


@pytest.fixture
def buffer(tmp_path):
    """Episodes of 1 to 5 steps, whose returns are 1, 3, 6, 10 and 15. The last is unfinished."""
    with EpisodicBuffer(tmp_path / "all", 100, origin=ORIGIN) as new:
        for length, ending in enumerate(
            ["truncated", "terminated", "both", "truncated", "open"], 1
        ):
            new.extend(episode(length, length, ending))
    return EpisodicBuffer.open(tmp_path / "all")


def test_a_mask_gives_those_episodes(buffer):
    every = buffer.episodes()
    chosen = every[every.returns > 5]
    assert chosen.ids.tolist() == [2, 3, 4] and chosen.returns.tolist() == [6, 10, 15]
    assert same(episode(3, 3, "both"), chosen[0]) and len(chosen[-1]) == 5
    assert chosen[torch.tensor([True, False, True])].lengths.tolist() == [3, 5]
    assert every[np.argsort(-every.returns)[:2]].ids.tolist() == [4, 3]
    assert len(every[every.returns > 99]) == len(every[[]]) == 0
    with pytest.raises(IndexError, match="each of the 5 episodes"):
        every[[True, False]]


def test_chosen_episodes_are_written_whole_in_their_order(buffer, tmp_path):
    written = buffer.episodes()[[4, 1, 2]].write(tmp_path / "some")
    expected = episode(5, 5), episode(2, 2, "terminated"), episode(3, 3, "both")
    assert all(same(*pair) for pair in zip(expected, written.episodes(), strict=True))
    assert written.origin == ORIGIN


def test_recomputed_rewards_are_stored_and_recorded(buffer, tmp_path):
    def paying(weight):
        return lambda steps: weight * steps["observation"][:, 0]

    twice = buffer.episodes().write(tmp_path / "twice", paying(2))
    assert twice.episodes().returns.tolist() == [2, 8, 18, 32, 50]
    assert buffer.episodes().returns.tolist() == [1, 3, 6, 10, 15]
    again = buffer.episodes().write(tmp_path / "again", paying(2))
    assert len(merge_buffers([twice.path, again.path], tmp_path / "alike")) == 30
    for other in (buffer, buffer.episodes().write(tmp_path / "thrice", paying(3))):
        with pytest.raises(TdrlError, match=r"reward changes .* --accept rewards"):
            merge_buffers([twice.path, other.path], tmp_path / "unlike")


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (lambda steps: steps["observation"], r"episode 0 have the shape \[1, 2\]"),
        (lambda steps: 1 / (steps["observation"][:, 1] - 3), "step 3 in episode 3 is not finite"),
        (lambda steps: None, "not numbers"),
    ],
)
def test_bad_rewards_leave_nothing_behind(buffer, tmp_path, rewards, message):
    with pytest.raises(TdrlError, match=message):
        buffer.episodes().write(tmp_path / "new", rewards)
    assert [path.name for path in tmp_path.iterdir()] == ["all"]


@pytest.mark.parametrize("capacity", [40, 700, 5000])
def test_many_episodes_at_once_are_stored_as_one_by_one(tmp_path, capacity, monkeypatch):
    generator, endings = np.random.default_rng(0), ["truncated", "terminated", "both"]
    lengths = [*generator.integers(1, 6, 400), min(capacity, 300), *generator.integers(1, 6, 30)]
    parts = [episode(n, int(length), endings[n % 3]) for n, length in enumerate(lengths)]
    with (
        EpisodicBuffer(tmp_path / "a", capacity) as one_by_one,
        EpisodicBuffer(tmp_path / "b", capacity) as at_once,
    ):
        index = torch.cat([one_by_one.add_episode(part) for part in parts])
        steps = torch.cat(parts)
        cut = [at_once.extend(piece) for piece in (steps[:333], steps[333:])]
    assert torch.equal(torch.cat(cut) - index, torch.zeros_like(index)) or capacity < 5000
    assert np.array_equal(
        *(
            b.storage.ring.all_records()[["first", "last", "return", "length"]]
            for b in (one_by_one, at_once)
        )
    )
    monkeypatch.setattr(episodes, "_BLOCK_BYTES", 2000)
    assert same(
        torch.cat([e.rename(None) for e in one_by_one.episodes()]),
        torch.cat(list(at_once.episodes().blocks())),
    )
    assert all(len(steps) for steps in at_once.episodes())  # which checks each by itself


def test_blocks_part_interleaved_envs_and_notice_damage(tmp_path):
    with EpisodicBuffer(tmp_path / "data", 100) as new:
        both = torch.stack([episode(1, 6), episode(2, 6, "terminated")])
        for start in range(0, 6, 2):
            new.extend(both[:, start : start + 2])
    (block,) = new.episodes().blocks()
    assert same(both.reshape(-1), block)
    with (tmp_path / "data" / "0-action.bin").open("r+b") as file:
        file.seek(4 * int(new.storage.ring.rows_of(1)[2]))
        file.write(b"1234")
    with pytest.raises(TdrlError, match="damaged, in episode 1"):
        list(EpisodicBuffer.open(tmp_path / "data").episodes().blocks())


def test_ranges_and_the_picture(buffer, tmp_path):
    found = ranges(buffer.episodes())
    assert np.array_equal(found["observation"], [[1, 0], [5, 5]])
    assert np.array_equal(found["action"], [[1], [5]])
    plot_episodes(buffer.episodes(), tmp_path / "picture.svg", "Rig 7")
    drawn = (tmp_path / "picture.svg").read_text()
    assert all(
        text in drawn for text in ("Rig 7: 5 episodes, 15 steps", "observation[1]", "return")
    )
