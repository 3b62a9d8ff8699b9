"""The buffer with TorchRL's samplers, transforms and modules, by TorchRL's contract."""

import itertools
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import replay_buffers as stock
from torchrl.envs import (
    GymEnv,
    InitTracker,
    ObservationNorm,
    RenameTransform,
    RewardScaling,
    SerialEnv,
    TransformedEnv,
)
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from tdrl import EpisodicBuffer, TdrlError, make_env
from tdrl.algorithms import SACConfig
from tdrl.buffers import PrioritizedSampler, SliceSampler, UniformSampler, merge_buffers
from tdrl.files import tree_from_bytes, tree_to_bytes
from tests.helpers import differences, episode, resume, same, small_run, training_state

CAPACITY = 120
LENGTHS = (3, 8, 13)
SAMPLERS = {
    "random": stock.RandomSampler,
    "without replacement": stock.SamplerWithoutReplacement,
    "prioritized": lambda: stock.PrioritizedSampler(CAPACITY, 0.7, 0.5),
    "slices": lambda: stock.SliceSampler(slice_len=4),
    "slices by end": lambda: stock.SliceSampler(num_slices=3, end_key=("next", "done")),
    "slices by id": lambda: stock.SliceSampler(slice_len=4, traj_key=("collector", "traj_ids")),
    "slices, fragmented": lambda: stock.SliceSampler(slice_len=4, fragmented=True),
    "slices in rows": lambda: stock.SliceSampler(slice_len=4, output_layout="batch_time"),
    "slices without replacement": lambda: stock.SliceSamplerWithoutReplacement(
        slice_len=4, strict_length=False, output_layout="batch_time"
    ),
    "slices, prioritized": lambda: stock.PrioritizedSliceSampler(CAPACITY, 0.7, 0.5, slice_len=4),
}


def steps_of_three_envs(start, stop, lengths=LENGTHS):
    """Shape [3, time]. An episode observes (its own number, step), and step t earns t + 1."""
    time, length = torch.arange(start, stop), torch.tensor(lengths)[:, None]
    number, step = time // length * 3 + torch.arange(3)[:, None], time % length
    last = (step + 1 == length)[..., None]
    ends_task = (number % 2 == 0)[..., None]
    after = {
        "observation": torch.stack([number, step + 1], -1).float(),
        "reward": step[..., None] + 1.0,
        "terminated": last & ends_task,
        "truncated": last & ~ends_task,
        "done": last,
    }
    before = torch.stack([number, step], -1).float()
    return TensorDict(
        {"observation": before, "action": -before[..., :1], "next": after}, step.shape
    )


def turns(count=70, size=7):
    """Enough to go twice round the files of a buffer of CAPACITY."""
    return (steps_of_three_envs(size * turn, size * (turn + 1)) for turn in range(count))


def names(steps):
    return [tuple(pair) for pair in steps["observation"].reshape(-1, 2).long().tolist()]


def through_a_checkpoint(state):
    return tree_from_bytes(tree_to_bytes(state, {}))


@settings(max_examples=8)
@given(st.tuples(*[st.integers(1, 13)] * 3), st.integers(1, 9), st.integers(2, 6))
def test_an_index_names_its_step_until_eviction(tmp_path_factory, lengths, size, read_every):
    buffer, written = EpisodicBuffer(tmp_path_factory.mktemp("index"), CAPACITY), {}
    for turn in range(230 // size):
        steps = steps_of_three_envs(size * turn, size * (turn + 1), lengths)
        index = buffer.add(steps[:, 0]) if size == 1 else buffer.extend(steps)
        written |= dict(zip(names(steps), index.tolist(), strict=True))
        if turn % read_every == 0:
            held = names(buffer[:])
            assert same(buffer[:], buffer[[written[name] for name in held]])
            assert held == [name for steps in buffer.episodes() for name in names(steps)]
    assert same(steps.reshape(-1), buffer[index])
    with pytest.raises(IndexError, match="not in the buffer any more"):
        buffer[written[0, 0]]


def test_indices_survive_conversion_and_places_still_count_episode_by_episode(tmp_path):
    buffer, steps = EpisodicBuffer(tmp_path, CAPACITY), steps_of_three_envs(0, 4)
    index = buffer.extend(steps)
    assert same(steps, buffer[index.view(3, 4)]) and same(steps[1, 1], buffer[int(index[5])])
    assert same(steps.reshape(-1), buffer[index.numpy()])
    assert names(buffer[torch.tensor([3, 0])]) == [(1, 0), (0, 0)] and names(buffer[-1]) == [(3, 0)]
    batch, info = buffer.sample(30, return_info=True)
    assert same(batch.exclude("row", "index"), buffer[info["index"]])
    for beyond in (12, index.max() + 9):
        with pytest.raises(IndexError):
            buffer[beyond]


def test_stacked_images_come_back_as_they_were_added(tmp_path):
    frames = torch.tensor([0, 0, 1, 2, 3], dtype=torch.uint8).unfold(0, 2, 1).view(4, 2, 1, 1)
    steps = episode(0, 3).set("pixels", frames[:-1]).set(("next", "pixels"), frames[1:])
    buffer = EpisodicBuffer(tmp_path, 10, frame_stack=2, stacked_input=True)
    assert same(steps, buffer[buffer.extend(steps)])


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_stock_sampler_gives_held_steps_with_their_n_step_returns(tmp_path, kind):
    sampler = SAMPLERS[kind]()
    buffer = EpisodicBuffer(tmp_path, CAPACITY, sampler=sampler, n_step=2, discount=0.5)
    assert buffer.sampler is sampler and not buffer.can_sample(12)
    for steps in turns():
        buffer.extend(steps)
        batch = buffer.sample(12)
        assert buffer[batch["index"]]["observation"].equal(batch["observation"])
        (number, step), reach = batch["observation"].unbind(-1), batch["steps_to_next_obs"][..., 0]
        assert batch["next", "reward"][..., 0].equal(step + 1 + (reach - 1) * 0.5 * (step + 2))
        ended = step + reach == torch.tensor(LENGTHS)[number.long() % 3]
        assert batch["next", "terminated"][..., 0].equal(ended & (number % 2 == 0))
        assert batch["next", "truncated"][..., 0][ended & (number % 2 == 1)].all()
        if kind.startswith("slices"):
            real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))
            strides = batch["observation"].reshape(-1, 4, 2).diff(dim=1)
            assert (strides[real.reshape(-1, 4)[:, 1:]] == torch.tensor([0, 1])).all()


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("kind", ["ours", *SAMPLERS])
def test_sampling_goes_on_exactly_from_a_checkpoint(tmp_path, kind, prefetch):
    def options(seed):
        if kind == "ours":
            return {"sampler": PrioritizedSampler(seed=seed), "prefetch": prefetch}
        generator = torch.Generator().manual_seed(seed)
        return {"sampler": SAMPLERS[kind](), "generator": generator, "prefetch": prefetch}

    def train(buffer, batches):
        seen = []
        for steps in batches:
            seen.append(buffer.sample(12) if len(buffer) else None)
            buffer.extend(steps)
            seen.append(batch := buffer.sample(12))
            buffer.update_tensordict_priority(batch.set("td_error", batch["next", "reward"]))
        return seen

    batches, buffer = list(turns(11)), EpisodicBuffer(tmp_path, CAPACITY, **options(0))
    train(buffer, batches[:8])
    state = through_a_checkpoint(buffer.state_dict())
    expected = train(buffer, batches[8:])
    buffer.close(commit=False)
    buffer = EpisodicBuffer.open(tmp_path, write=True, **options(1))
    buffer.load_state_dict(state)
    for first, second in zip(expected, train(buffer, batches[8:]), strict=True):
        assert same(first, second)


@pytest.mark.parametrize("room", [CAPACITY, 100 * CAPACITY])
def test_stock_priorities_stay_with_their_steps(tmp_path, room):
    def priority(steps):
        return 1 + steps["observation"].sum(-1) % 5

    sampler = stock.PrioritizedSampler(room, alpha=1, beta=1)
    buffer = EpisodicBuffer(tmp_path, CAPACITY, sampler=sampler)
    for turn, steps in enumerate(turns()):
        if turn % 2:
            buffer.update_priority(buffer.extend(steps), priority(steps))
        else:
            buffer.extend(steps.set("td_error", priority(steps)))
        batch = buffer.sample(64)
        torch.testing.assert_close(batch["priority_weight"], 1 / priority(batch))
    held = priority(buffer[:])
    shares = np.bincount(priority(buffer.sample(20_000)).long()) / 20_000
    np.testing.assert_allclose(
        shares, np.bincount(held.long(), held) / float(held.sum()), atol=0.015
    )

    newest = buffer.extend(steps_of_three_envs(490, 491))
    batch = buffer.sample(2000)
    weights = batch["priority_weight"][torch.isin(batch["index"], newest)]
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 5))  # the highest so far
    buffer.update_tensordict_priority(batch.select("index").set("td_error", torch.ones(2000)))
    assert (buffer.sample(99)["priority_weight"] == 1).all() and len(weights)


@pytest.mark.parametrize("make", [PrioritizedSampler, SAMPLERS["prioritized"]])
def test_a_late_priority_does_not_reach_the_step_that_took_its_place(tmp_path, make):
    buffer = EpisodicBuffer(tmp_path, CAPACITY, sampler=make())
    indices = torch.cat([buffer.extend(steps) for steps in turns()])
    buffer.update_priority(indices[:1000], 1e6)
    assert (buffer.sample(500)["priority_weight"] == 1).all()
    buffer.update_priority(torch.tensor([5]), 1e12)
    assert set(names(buffer.sample(20))) == set(names(buffer[5]))
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priority(indices[-1], torch.nan)


@pytest.mark.parametrize("prefetch", [None, 3])
def test_iterating_without_replacement_gives_each_step_once(tmp_path, prefetch):
    sampler = stock.SamplerWithoutReplacement()
    buffer = EpisodicBuffer(tmp_path, CAPACITY, sampler=sampler, batch_size=16, prefetch=prefetch)
    for steps in turns():
        buffer.extend(steps)
    for _ in range(2):
        assert sorted(name for batch in buffer for name in names(batch)) == sorted(names(buffer[:]))
    twice = names(buffer.sample((2, len(buffer) - 1)))
    assert len(set(twice[: len(buffer)])) == len(buffer)


def test_a_slice_sampler_cuts_at_a_key_of_its_own(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 99, sampler=stock.SliceSampler(slice_len=3, traj_key="lap"))
    buffer.extend(episode(0, 12).set("lap", torch.arange(12) // 3))
    assert set(buffer.sample(120)["observation"][::3, 1].tolist()) == {0, 3, 6, 9}


def test_a_users_sampler_sees_the_steps_by_their_places(tmp_path):
    class Best(stock.RandomSampler):
        def sample(self, storage, batch_size):
            return storage[:]["next", "reward"][:, 0].topk(batch_size).indices, {}

        def state_dict(self):
            return {"history": np.zeros(3)}

    buffer = EpisodicBuffer(tmp_path, CAPACITY, sampler=Best)
    buffer.extend(steps_of_three_envs(0, 13))
    assert names(buffer.sample(2)) == [(2, 12), (2, 11)]
    with pytest.raises(TdrlError, match="sampler cannot be saved"):
        buffer.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": stock.ConsumingSampler}, "Subclass tdrl.buffers.EpisodeSampler"),
        ({"sampler": lambda: stock.PrioritizedSampler(99, 1, 1)}, "max_capacity=120"),
        ({"sampler": UniformSampler(), "generator": torch.Generator()}, "seed of their own"),
        ({"keep": ["index"]}, "works out"),
        ({"pin_memory": True}, "pin_memory"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_the_folder_free(tmp_path, options, message):
    with pytest.raises((TdrlError, TypeError, ValueError), match=message) as refusal:
        EpisodicBuffer(tmp_path, CAPACITY, **options)
    assert refusal and not len(EpisodicBuffer(tmp_path, CAPACITY))


def test_changing_stored_steps_is_refused(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 10)
    buffer.extend(episode(0, 3))
    zeros = torch.zeros(3, 1)
    for change in (buffer.set_, buffer.__setitem__):
        with pytest.raises(TdrlError, match="cannot be changed"):
            change("action", zeros)


def test_transforms_run_forwards_on_reading_and_backwards_on_adding(tmp_path):
    rename = RenameTransform([], [], in_keys_inv=["action"], out_keys_inv=["command"])
    buffer = EpisodicBuffer(tmp_path, 10, transform=rename, batch_size=50)
    steps = episode(0, 3)
    commands = steps.clone().rename_key_("action", "command")
    buffer.declare(commands[0])
    buffer.append_transform(RewardScaling(0, 10, in_keys=[("next", "reward")]))
    buffer.append_transform(lambda td: td.set("command", td["command"] + 1), invert=True)
    buffer.insert_transform(0, ObservationNorm(1.0, 2.0, in_keys=["observation"]))
    index = buffer.extend(commands)
    assert buffer.episodes()[0]["action"].equal(steps["action"] + 1)
    assert buffer[index]["observation"].equal(steps["observation"] * 2 + 1)
    assert buffer.sample()["next", "reward"].unique().tolist() == [10, 20, 30]
    state = through_a_checkpoint(buffer.state_dict())
    buffer.transform[0].loc.fill_(7)
    buffer.load_state_dict(state)
    assert buffer.transform[0].loc == 1


def test_prefetching_changes_no_batch_and_follows_the_size(tmp_path):
    plain, ahead = (
        EpisodicBuffer(tmp_path / str(n), CAPACITY, sampler=UniformSampler(0), prefetch=n)
        for n in (0, 3)
    )
    for buffer in (plain, ahead):
        buffer.extend(steps_of_three_envs(0, 30))
    assert all(same(plain.sample(9), ahead.sample(9)) for _ in range(9))
    assert ahead.stats()["prefetch_queue_size"] == 3 and ahead.sample((2, 5)).shape == (2, 5)
    ahead.empty()
    ahead.extend(episode(99, 2))
    assert (ahead.sample((2, 5))["observation"][..., 0] == 99).all()


@pytest.mark.parametrize("kind", ["random", "prioritized", "slices without replacement"])
def test_an_emptied_buffer_starts_again(tmp_path, kind):
    buffer = EpisodicBuffer(tmp_path, CAPACITY, sampler=SAMPLERS[kind](), batch_size=4)
    buffer.extend(steps_of_three_envs(0, 30))
    assert len(buffer) == buffer.write_count == 90 and len(list(itertools.islice(buffer, 2))) == 2
    buffer.empty()
    assert len(buffer) == buffer.write_count == 0
    steps = episode(99, 4)
    assert same(steps, buffer[buffer.extend(steps)])
    assert (buffer.sample()["observation"][..., 0] == 99).all()


def test_sampling_can_wait_for_another_thread(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 10)
    with pytest.raises(TimeoutError):
        buffer.sample(2, wait=True, timeout=0)
    threading.Timer(0.05, buffer.extend, [episode(0, 3)]).start()
    assert len(buffer.sample(2, wait=True, timeout=60)) == 2


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_stock_collector_of_several_envs_fills_it(tmp_path, extend_buffer):
    env = make_env("Pendulum-v1", num_envs=2, max_episode_steps=8)
    buffer = EpisodicBuffer(tmp_path, 100, drop=["is_init"], sampler=SAMPLERS["slices"]())
    options = {"replay_buffer": buffer, "extend_buffer": extend_buffer}
    for _ in Collector(env, frames_per_batch=10, total_frames=20, **options):
        pass
    assert buffer.episodes().lengths.tolist() == [8, 8, 2, 2] and len(buffer.sample(8)) == 8


def with_policy_keys(steps):
    steps = steps.clone().set("action_log_prob", steps["action"][..., 0] / 2)
    steps["agents", "done"] = steps["next", "done"]
    return steps.set("is_init", steps["observation"][..., 1:] == 0).set("loc", steps["action"])


def test_what_is_left_out_unasked_is_told_once(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100, drop=["is_init"])
    with pytest.warns(UserWarning) as told:
        for number in range(2):
            buffer.extend(with_policy_keys(episode(number, 3)))
    assert len(told) == 1 and "keep=['action_log_prob', ('agents', 'done')]" in str(told[0].message)
    assert "loc" in buffer[0] and "action_log_prob" not in buffer[0]


def test_kept_entries_survive_declaring_reopening_and_merging(tmp_path):
    steps, keep = with_policy_keys(episode(0, 3)), ["action_log_prob", "is_init", "agents"]
    with warnings.catch_warnings(action="error"):
        for make in partial(EpisodicBuffer, keep=keep), partial(EpisodicBuffer.open, write=True):
            with make(tmp_path / "a") as buffer:
                buffer.declare(episode(0, 1)[0])
                assert same(steps, buffer[buffer.extend(steps)])
        assert same(steps, merge_buffers([tmp_path / "a"], tmp_path / "b").episodes()[1])


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_a_stock_recurrent_module_repeats_the_collectors_states_on_slices(tmp_path, kind, ours):
    memory = kind(input_size=3, hidden_size=5, in_key="observation", out_key="features")
    head = TensorDictModule(torch.nn.Linear(5, 1), ["features"], ["action"])
    base = SerialEnv(2, lambda: GymEnv("Pendulum-v1", max_episode_steps=9))
    env = TransformedEnv(base, InitTracker()).append_transform(memory.make_tensordict_primer())
    sampler = SliceSampler(4) if ours else stock.SliceSampler(slice_len=4)
    buffer = EpisodicBuffer(tmp_path, 50, sampler=sampler, keep=["is_init", "recurrent_state"])
    policy = TensorDictSequential(memory, head)
    for batch in Collector(env, policy, frames_per_batch=14, total_frames=70):
        buffer.extend(batch)
    assert buffer.episodes().lengths.tolist() == [9, 9, 9, 8, 8]
    batch = buffer.sample(40)
    with set_recurrent_mode(True):
        replayed = policy(batch.exclude("features", "action").clone())
    torch.testing.assert_close(replayed["features"], batch["features"], atol=1e-5, rtol=0)
    replayed["action"].sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in memory.parameters())


@pytest.mark.parametrize(("algorithm", "extra"), [("ppo", "record"), ("sac", "recurrent")])
def test_our_own_runs_store_no_policy_entries_and_say_nothing(tmp_path, algorithm, extra):
    options = {extra: {"record": True, "recurrent": "gru"}[extra], "learner": "eager"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The buffer")
        small_run(
            algorithm, tmp_path, env="tests.toys:Reach", steps=16, steps_per_batch=8, **options
        )
    keys = [field.key for field in EpisodicBuffer.open(tmp_path).fields]
    assert keys == [("action",), ("next", "reward"), ("observation",)]


def test_a_run_with_a_stock_sampler_resumes_exactly(tmp_path, monkeypatch):
    def sampling(config):
        return {"sampler": stock.PrioritizedSampler(config.capacity, 0.7, 0.5), "prefetch": 1}

    monkeypatch.setattr(SACConfig, "sampling", sampling)
    options = {"env": "tests.toys:Reach", "warmup": 16, "num_envs": 2, "steps_per_batch": 2}
    options |= {"learner": "eager", "hidden": (8,), "updates_per_step": 0.5}
    whole = small_run("sac", tmp_path / "whole", steps=48, **options)
    parts = resume("sac", small_run("sac", tmp_path / "parts", steps=32, **options), steps=48)
    masses = training_state(whole)["replay", "sampler", "masses"]
    assert not differences(whole, parts) and len(set(np.frombuffer(masses, np.float32))) > 9
