"""On-policy rollouts take from all workers."""

import heapq
from collections import Counter

import pytest
import torch
from tensordict import TensorDict

from tdrl.agents.rollouts import Rollouts
from tests.distributed import TAGGED, url_of, worker_thread
from tests.helpers import metrics, small_run


def simulate(seconds, until=400, dies=None):
    """Workers that take so many `seconds` for a batch. Returns who gave to each rollout."""
    rollouts, version, given = Rollouts(), 0, []
    pending = sorted((time, worker, 0) for worker, time in enumerate(seconds))
    while pending[0][0] < until:
        time, worker, used = heapq.heappop(pending)
        labels = {"source": worker + 1, "policy_lag": version - used}
        batch = {"collector": {k: torch.full((1, 2), v) for k, v in labels.items()}}
        if worker != dies or time < until / 2:
            heapq.heappush(pending, (time + seconds[worker], worker, version))
        rollout = rollouts(TensorDict(batch | {"worker": torch.full((1, 2), worker)}, [1, 2]))
        if rollout is not None:
            version += 1
            given.append(Counter(rollout["worker"][:, 0].tolist()))
    return given, rollouts.stale


@pytest.mark.parametrize("workers", [4, 8, 16])
def test_many_workers_give_a_batch_each(workers):
    given, stale = simulate([1] * workers, until=20)
    assert stale == 0 and len(given) >= 18
    assert all(each == Counter(range(workers)) for each in given[3:])


def test_a_slow_worker_is_waited_for_and_a_dead_one_is_not():
    given, stale = simulate([1, 1, 1, 10])
    assert stale <= 2 and all(len(each) == 4 for each in given[-20:])
    given, stale = simulate([1] * 4, until=40, dies=0)
    assert stale == 0 and given[-10:] == [Counter([1, 2, 3])] * 10


@pytest.mark.slow
def test_every_counted_step_of_five_remote_workers_is_learned_from(broker, tmp_path, monkeypatch):
    def noting(self, *arguments):
        rollout = call(self, *arguments)
        sizes.append(0 if rollout is None else rollout.numel())
        return rollout

    call, sizes = Rollouts.__call__, []
    monkeypatch.setattr(Rollouts, "__call__", noting)
    workers = [worker_thread(url_of(broker), "five") for _ in range(5)]
    settings = {"env": TAGGED, "num_envs": 2, "steps_per_batch": 16, "epochs": 1, "steps": 6400}
    run = small_run("ppo", tmp_path / "five", **settings, learner="eager", broker=url_of(broker))
    last = max((row for row in metrics(run) if "workers/frames_0" in row), key=lambda r: r["step"])
    stale = max(row.get("workers/stale", 0) for row in metrics(run))
    assert all(worker.result(60) for worker in workers) and "workers/frames_4" in last
    held = next(count for count, size in enumerate(reversed(sizes)) if size)
    assert stale <= 5 and 0 <= 6400 - sum(sizes) <= 32 * held and max(sizes) >= 5 * 32
