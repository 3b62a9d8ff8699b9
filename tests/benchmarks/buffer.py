"""The buffer's cost beside NumPy indexing on the same files, and how it grows with size.

    uv run python -m tests.benchmarks.buffer [FOLDER]

Rows are walker-sized. It needs 2 GB of disk, in FOLDER or the temporary folder.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from tdrl import EpisodicBuffer
from tdrl.buffers import SliceSampler

ENVS, STEPS, BATCH, EPISODE = 4, 5, 128, 500  # as the loop calls it with the fast preset
RAW_ROW_BYTES = 4 * (24 + 6 + 1) + 2


def episodes(envs=ENVS):
    observations = torch.randn(envs, EPISODE + 1, 24)
    after = {"observation": observations[:, 1:], "reward": torch.rand(envs, EPISODE, 1)}
    last = (torch.arange(EPISODE) == EPISODE - 1).expand(envs, -1)[..., None]
    after |= {"terminated": torch.zeros_like(last), "truncated": last, "done": last}
    steps = {
        "observation": observations[:, :-1],
        "action": torch.rand(envs, EPISODE, 6),
        "next": after,
    }
    return TensorDict(steps, [envs, EPISODE])


def filled(folder, capacity):
    buffer, block = EpisodicBuffer(folder, capacity), episodes(20)
    for _ in range(int(1.15 * capacity) // block.numel()):  # once round the files
        buffer.extend(block)
    buffer.commit()
    return buffer


def medians(calls, rounds, between=lambda: None):
    """Microseconds per call, with the calls interleaved."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        between()
        for own, call in zip(times, calls, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [1e6 * statistics.median(own) for own in times]


def against_numpy(buffer):
    batches = [batch.contiguous() for batch in episodes().split(STEPS, dim=1)]
    files = {
        f.key[-1]: np.asarray(np.memmap(buffer.path / f.file, f.dtype)).reshape(-1, *f.shape)
        for f in buffer.fields
    }
    link = np.asarray(np.memmap(buffer.path / "link.bin", "<i4"))
    random, count, turn = np.random.default_rng(0), ENVS * STEPS, iter(range(10**9))
    # The same values are written back, so that the buffer stays sound.
    rows = np.arange(count) + len(link) // 2
    values = [(array, array[rows]) for array in (*files.values(), link)]

    def numpy_add():
        for array, value in values:
            array[rows] = value

    def numpy_sample():
        picks = random.integers(len(link) - 1, size=count * BATCH)
        return [array[picks] for array in (*files.values(), link)], files["observation"][picks + 1]

    def add():
        buffer.extend(batches[next(turn) % len(batches)])

    calls = [add, numpy_add, lambda: buffer.sample((count, BATCH)), numpy_sample]
    adding, np_adding, sampling, np_sampling = medians(calls, rounds=2000)
    print("| Microseconds per turn of the loop | tdrl | NumPy | Ratio |\n|---|---|---|---|")
    for name, ours, theirs in (
        (f"add {count} rows", adding, np_adding),
        (f"sample {count * BATCH:,} rows", sampling, np_sampling),
        ("both", adding + sampling, np_adding + np_sampling),
    ):
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


def against_size(small, large):
    both, block = (small, large), episodes()
    opening = medians([lambda b=b: EpisodicBuffer.open(b.path) for b in both], 100)
    committing = medians([b.commit for b in both], 40, lambda: [b.extend(block) for b in both])
    readers = [EpisodicBuffer.open(b.path, sampler=SliceSampler(32)) for b in both]
    slicing = medians([lambda r=r: r.sample(16) for r in readers], 3000)
    print("\n| Microseconds | 1M rows | 10M rows | Ratio |\n|---|---|---|---|")
    results = {
        "open": opening,
        "commit 2,000 new rows": committing,
        "sample 16 slices of 32": slicing,
    }
    for name, (at_small, at_large) in results.items():
        print(f"| {name} | {at_small:.0f} | {at_large:.0f} | {at_large / at_small:.2f} |")
    for buffer in both:
        size = sum(file.stat().st_size for file in buffer.path.iterdir())
        print(f"Files / raw data, {len(buffer):,} rows: {size / (len(buffer) * RAW_ROW_BYTES):.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as root,
        filled(Path(root, "small"), 10**6) as small,
        filled(Path(root, "large"), 10**7) as large,
    ):
        against_numpy(small)
        against_size(small, large)
