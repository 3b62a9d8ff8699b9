"""Killing a buffer's writer at random moments. Shared by a test and a benchmark."""

import multiprocessing
import random
import time

import torch

from tdrl import EpisodicBuffer
from tests.helpers import episode, same

ENVS, LENGTH, CAPACITY = 3, 7, 300


def write_forever(path, committed, writing):
    buffer = EpisodicBuffer.open(path, write=True)
    first = int(buffer.episodes().ids[-1]) + 1
    pattern = torch.stack([episode(env, LENGTH) for env in range(ENVS)])
    shift = torch.zeros_like(pattern).apply(torch.zeros_like)
    shift["observation"][..., 0] = shift["next", "observation"][..., 0] = shift["action"][...] = 1
    while True:
        steps = pattern.apply(
            lambda a, b, n=first: a + n * b if a.is_floating_point() else a, shift
        )
        for start in range(0, LENGTH, 3):
            buffer.extend(steps[:, start : start + 3])
            if random.random() < 0.05:
                buffer.commit()
                committed.value = (first + ENVS - 1) * 100 + min(start + 3, LENGTH)
                writing.set()
        first += ENVS


def kill_writers(path, kills, seed=0):
    """Each kill must leave all committed steps, and only sound ones. Returns the last id."""
    with EpisodicBuffer(path, CAPACITY) as buffer:
        buffer.add_episode(episode(0, LENGTH))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    delays = random.Random(seed)
    for _ in range(kills):
        committed, writing = context.RawValue("q", 0), context.Event()
        writer = context.Process(target=write_forever, args=(path, committed, writing))
        writer.start()
        try:
            assert writing.wait(120)
            time.sleep(delays.uniform(0, 0.1))
            assert writer.is_alive()
        finally:
            writer.kill()
            writer.join()

        episodes = EpisodicBuffer.open(path).episodes()
        assert episodes.ids[-1] * 100 + episodes.lengths[-1] >= committed.value
        assert episodes.lengths.max() <= LENGTH
        assert episodes.lengths.sum() > min(CAPACITY - ENVS * LENGTH, episodes.ids[-1]) - 1
        for number, finished, steps in zip(episodes.ids, episodes.finished, episodes, strict=True):
            assert same(
                episode(int(number), len(steps), "truncated" if finished else "open"), steps
            )
    return int(episodes.ids[-1])
