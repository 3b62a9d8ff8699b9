"""Random sequences of operations on a buffer, checked against a plain list of episodes."""

import copy
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tdrl import EpisodicBuffer
from tdrl.buffers import MixedReplay, PrioritizedSampler, SliceSampler, merge_buffers
from tests.helpers import episode, same

CAPACITY, ENVS, LONGEST = 400, 3, 40
endings = st.sampled_from(["truncated", "terminated", "both"])
lengths = st.integers(1, LONGEST)


@dataclass
class Expected:
    number: int
    planned: int
    ending: str
    length: int = 0

    def steps(self):
        return episode(
            self.number, self.length, self.ending if self.length == self.planned else "open"
        )

    def cut_short(self):
        if self.length < self.planned:
            self.planned, self.ending = self.length, "truncated"


class BufferMachine(RuleBasedStateMachine):
    READING = {"n_step": 3, "discount": 0.5, "frame_stack": 2}  # noqa: RUF012

    @initialize()
    def create(self):
        self.root = Path(tempfile.mkdtemp())
        self.buffer = EpisodicBuffer(self.root / "0", CAPACITY, **self.sampling())
        self.episodes = {}  # by number, which every observation holds
        self.playing = [None] * ENVS
        self.count = 0

    def teardown(self):
        self.buffer.close()
        shutil.rmtree(self.root)

    def sampling(self):
        return {"sampler": PrioritizedSampler(), **self.READING}

    def begin(self, planned, ending):
        self.count += 1
        return self.episodes.setdefault(self.count, Expected(self.count, planned, ending))

    def abandon(self):
        for expected in filter(None, self.playing):
            expected.cut_short()
        self.playing = [None] * ENVS

    @rule(
        batches=st.integers(1, 12),
        size=st.integers(1, 20),
        plans=st.lists(st.tuples(lengths, endings), min_size=1, max_size=5),
    )
    def collect(self, batches, size, plans):
        for _ in range(batches):
            pieces, filled = [[] for _ in range(ENVS)], [0] * ENVS
            while min(filled) < size:  # episodes begin in order of time, then of env
                env = filled.index(min(filled))
                now = self.playing[env] or self.begin(*plans[self.count % len(plans)])
                taken = min(now.planned - now.length, size - filled[env])
                now.length, filled[env] = now.length + taken, filled[env] + taken
                pieces[env].append(now.steps()[-taken:])
                self.playing[env] = now if now.length < now.planned else None
            batch = torch.stack([torch.cat(own) for own in pieces])
            self.buffer.add(batch[:, 0]) if size == 1 else self.buffer.extend(batch)

    @rule(length=st.integers(1, CAPACITY), ending=endings)
    def add_episode(self, length, ending):
        self.buffer.end_episodes()  # or it might have to evict one that is in progress
        self.abandon()
        expected = self.begin(length, ending)
        expected.length = length
        self.buffer.add_episode(expected.steps())

    @rule()
    def reopen(self):
        self.buffer.close()
        self.abandon()
        self.buffer = EpisodicBuffer.open(self.buffer.path, write=True, **self.sampling())

    @rule(lost=st.integers(1, 20))
    def roll_back(self, lost):
        bookmark = self.buffer.state_dict()
        kept = copy.deepcopy((self.episodes, self.playing, self.count))
        self.collect(1, lost, [(3, "terminated")])
        self.buffer.close(commit=False)
        self.buffer = EpisodicBuffer.open(self.buffer.path, write=True, **self.sampling())
        self.buffer.load_state_dict(bookmark)
        self.episodes, self.playing, self.count = kept

    @rule(length=lengths)
    def merge(self, length):
        self.buffer.close()
        self.abandon()
        expected = self.begin(length, "terminated")
        expected.length = length
        with EpisodicBuffer(self.root / f"other {self.count}", length) as other:
            other.add_episode(expected.steps())
        merged = merge_buffers(
            [self.buffer.path, other.path], self.root / str(self.count), CAPACITY
        )
        self.buffer = EpisodicBuffer.open(merged.path, write=True, **self.sampling())

    @invariant()
    def holds_the_newest_episodes_whole(self):
        held = self.buffer.episodes()
        numbers = list(self.episodes)
        evicted = [self.episodes.pop(number) for number in numbers[: len(numbers) - len(held)]]
        if evicted:  # only when full, which short episodes bring about sooner
            assert len(self.buffer) + evicted[-1].length > 0.7 * CAPACITY
        assert held.lengths.tolist() == [e.length for e in self.episodes.values()]
        assert held.returns.tolist() == [
            e.length * (e.length + 1) / 2 for e in self.episodes.values()
        ]
        assert held.ids.tolist() == [number - 1 for number in self.episodes]
        assert len(self.buffer) == held.lengths.sum() <= CAPACITY
        if self.episodes:
            assert same(torch.cat([e.steps() for e in self.episodes.values()]), self.buffer[:])
        else:
            assert not numbers

    @precondition(lambda self: self.episodes)
    @rule(slice_length=st.integers(1, 5))
    def sample(self, slice_length):
        self.buffer.commit()
        self.buffer.verify()
        uniform = EpisodicBuffer.open(self.buffer.path, **self.READING)
        for replay in (self.buffer, uniform, MixedReplay(self.buffer, uniform, 0.5)):
            batch = replay.sample(12)
            replay.update_tensordict_priority(batch.set("td_error", torch.rand(12)))
            for row in batch:
                self.check_n_step(row)
        everything = {(n, t) for n, e in self.episodes.items() for t in range(e.length)}
        assert set(map(tuple, uniform.sample(10_000)["observation"][:, 2:].tolist())) == everything
        if any(e.length >= slice_length for e in self.episodes.values()):
            for steps in EpisodicBuffer.open(
                uniform.path, sampler=SliceSampler(slice_length)
            ).sample(6):
                number, start = map(int, steps["observation"][0])
                assert same(self.episodes[number].steps()[start : start + slice_length], steps)

    def check_n_step(self, row):
        number, start = map(int, row["observation"][2:])
        steps = self.episodes[number].steps()[start : start + 3]
        end = start + len(steps)
        assert row["observation"].tolist() == [number, max(start - 1, 0), number, start]
        assert row["next", "observation"].tolist() == [number, end - 1, number, end]
        assert row["next", "reward"] == sum(0.5**k * (start + k + 1) for k in range(len(steps)))
        assert row["steps_to_next_obs"] == len(steps)
        assert row["action"] == steps["action"][0]
        assert same(steps["next"][-1].select("done", "terminated", "truncated"), row["next"])


TestBufferMachine = BufferMachine.TestCase
TestBufferMachine.settings = settings(max_examples=25, stateful_step_count=20)
