"""A buffer on disk: crashes, other processes, damage, and the documented format."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch

from tdrl import EpisodicBuffer, TdrlError
from tdrl.buffers import SliceSampler, merge_buffers
from tests.crashing import kill_writers
from tests.helpers import ROOT, episode, fingerprint, python, same


@pytest.fixture
def stored(tmp_path):
    with EpisodicBuffer(tmp_path / "buffer", 10_000, env="counter") as buffer:
        buffer.extend(torch.cat([episode(0, 7), episode(1, 3, "open")]))
    return buffer.path


@pytest.mark.slow
def test_sigkill_leaves_every_committed_row_and_no_torn_one(tmp_path):
    assert kill_writers(tmp_path, kills=8) > 8


@pytest.mark.slow
def test_a_script_that_just_ends_keeps_its_data(tmp_path):
    script = "import sys, tdrl, tests.helpers as h; b = tdrl.EpisodicBuffer(sys.argv[1], 9)"
    assert python("-c", f"{script}; b.extend(h.episode(0, 7))", tmp_path) == ("", "")
    assert same(episode(0, 7), EpisodicBuffer.open(tmp_path)[:])


def test_ctrl_c_at_any_line_of_a_write_loses_nothing_earlier(tmp_path):
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            writing = ("append", "append_to_all", "_begin", "_write", "_advance", "_finish")
            inside = frame.f_code.co_name in writing
            if inside and event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if inside else None

        return trace

    for line in range(0, 160):
        with EpisodicBuffer(tmp_path / str(line), 100) as buffer:
            buffer.extend(episode(0, 3, "open"))
            sys.settrace(interrupt_at(line))
            with contextlib.suppress(KeyboardInterrupt):
                buffer.extend(torch.cat([episode(0, 5, start=3), episode(1, 2)]))
            sys.settrace(None)
        reopened = EpisodicBuffer.open(buffer.path)
        assert reopened.episodes().lengths.tolist() in ([3], [5], [5, 2])
        assert len(reopened) == sum(map(len, reopened.episodes()))
    assert len(reopened) == 7  # the last lines lay past the end of the write


def test_a_new_writer_does_not_continue_an_old_episode(stored):
    with EpisodicBuffer.open(stored, write=True) as buffer:
        buffer.extend(episode(1, 7, start=3))  # it would fit, but comes from another run
    episodes = EpisodicBuffer.open(stored).episodes()
    assert episodes.ids.tolist() == [0, 1, 2]
    assert same(episode(1, 3, "truncated"), episodes[1])


def test_readers_see_commits_only(stored):
    with EpisodicBuffer.open(stored, write=True) as writer:
        writer.extend(episode(2, 2, "open"))
        writer.commit()
        reader = EpisodicBuffer.open(stored)
        writer.extend(episode(2, 9, start=2))
        assert same(episode(2, 2, "open"), reader.episodes()[-1])
        assert len(reader) == len(EpisodicBuffer.open(stored)) == 12
    reader.refresh()
    assert len(reader) == 19
    with pytest.raises(TdrlError, match="read-only"):
        reader.extend(episode(3, 1))


def test_a_reader_that_is_overtaken_never_returns_mixed_rows(tmp_path):
    with EpisodicBuffer(tmp_path, 50) as writer:
        writer.extend(episode(0, 20))
        writer.commit()
        sampling, iterating = (
            EpisodicBuffer.open(tmp_path, sampler=SliceSampler(5)) for _ in range(2)
        )
        episodes = iterating.episodes()
        for number in range(1, 60):
            writer.extend(episode(number, 13))
            observed = sampling.sample(8)["next", "observation"]
            assert (observed.diff(dim=1) == torch.tensor([0, 1])).all()
        assert observed[..., 0].min() > 0
        with pytest.raises(TdrlError, match="overwritten"):
            episodes[0]


def test_a_second_writer_is_refused(stored):
    with EpisodicBuffer.open(stored, write=True):
        before = fingerprint(stored)
        with pytest.raises(TdrlError, match="already has a writer"):
            EpisodicBuffer.open(stored, write=True)
        assert fingerprint(stored) == before
    assert len(EpisodicBuffer.open(stored, write=True)) == 10


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "not a buffer"),
        (lambda folder: (folder / "manifest.json").write_text('{"name": "an app"}'), "not a tdrl"),
        (lambda folder: os.truncate(folder / "manifest.json", 99), "damaged"),
        (edit_manifest(head=5), "checksum"),
        (edit_manifest(version=4), "version 4.*Upgrade"),
        (lambda folder: os.truncate(folder / "link.bin", 8), "link.bin is truncated"),
        (lambda folder: (folder / "index.bin").unlink(), "index.bin is missing"),
    ],
)
@pytest.mark.parametrize("write", [False, True])
def test_a_bad_folder_is_explained_and_left_alone(stored, spoil, message, write):
    spoil(stored)
    before = fingerprint(stored)
    with pytest.raises(TdrlError, match=message):
        EpisodicBuffer.open(stored, write=write)
    assert fingerprint(stored) == before


@pytest.mark.parametrize(
    "name", ["*observation.bin", "*action.bin", "link.bin", "episode.bin", "index.bin"]
)
def test_a_flipped_bit_is_found(stored, name, tmp_path):
    np.memmap(next(stored.glob(name)), np.uint8)[9] ^= 1
    with pytest.raises(TdrlError, match=r"damaged, in .*episode 0"):
        merge_buffers([stored], tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [stored]


def test_creating_never_overwrites(stored):
    before = fingerprint(stored.parent)
    for folder, message in ((stored, "already holds a buffer"), (stored.parent, "not an empty")):
        with pytest.raises(TdrlError, match=message):
            EpisodicBuffer(folder, 10)
    assert fingerprint(stored.parent) == before


def test_a_capacity_beyond_the_disk_is_refused(tmp_path):
    with pytest.raises(TdrlError, match=r"needs [\d,]+ more bytes .* and [\d,]+ are free"):
        EpisodicBuffer(tmp_path, shutil.disk_usage(tmp_path).free).declare(episode(0, 1))


def test_a_disk_that_fills_up_loses_nothing(stored, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with EpisodicBuffer.open(stored, write=True) as buffer:
        before = fingerprint(stored)
        with monkeypatch.context() as patch:
            patch.setattr("tdrl.buffers.storage.columns._allocate", full)
            with pytest.raises(TdrlError, match="No space left"):
                buffer.extend(episode(2, 5))
            assert fingerprint(stored) == before
            patch.setattr("os.fsync", full)
            with pytest.raises(TdrlError, match="No space left"):
                buffer.commit()
        assert same(episode(1, 3, "open"), EpisodicBuffer.open(stored).episodes()[-1])
        buffer.extend(episode(2, 5))
    assert EpisodicBuffer.open(stored).episodes().lengths.tolist() == [7, 3, 5]


def test_another_envs_data_is_not_merged(stored, tmp_path):
    with EpisodicBuffer(tmp_path / "other", 10, env="pendulum") as other:
        other.extend(episode(0, 2))
    with pytest.raises(TdrlError, match="data of pendulum, not of counter"):
        merge_buffers([stored, other.path], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_the_documented_numpy_reader_reads_a_wrapped_buffer(tmp_path):
    with EpisodicBuffer(tmp_path, 60) as buffer:
        for number in range(0, 200, 2):
            pair = torch.stack([episode(number, 7, "terminated"), episode(number + 1, 7)])
            buffer.extend(pair[:, :3])
            if number < 198:
                buffer.extend(pair[:, 3:])
    page = (ROOT / "docs" / "buffer-format.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    for theirs, ours in zip(namespace["read_episodes"](tmp_path), buffer.episodes(), strict=True):
        assert theirs["id"] == ours["episode"][0]
        assert theirs["terminated"] == ours["next", "terminated"][-1]
        assert theirs["truncated"] == ours["next", "truncated"][-1]
        np.testing.assert_array_equal(theirs["observation"][1:], ours["next", "observation"])
        np.testing.assert_array_equal(theirs["next.reward"], ours["next", "reward"])
