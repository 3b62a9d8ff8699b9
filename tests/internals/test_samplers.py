"""The insides of TorchRL's samplers that the buffer relies on. A failure names what changed."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import replay_buffers as stock

from tdrl.internals import samplers


def storage_of(size):
    storage = stock.LazyTensorStorage(size + 1)
    storage.set(range(size), TensorDict({"x": torch.arange(size)}, [size]))
    return storage


def test_an_unchecked_tensordict_nests():
    batch = samplers.unchecked_tensordict({"next": {"x": torch.ones(2, 3)}}, (2,))
    assert batch["next"].shape == (2,), "TensorDict._new_unsafe no longer wraps nested dicts"


def test_samplers_and_storages_take_a_generator():
    storage, draws = storage_of(99), []
    for sampler in [stock.RandomSampler(), stock.SamplerWithoutReplacement()]:
        for _ in range(2):
            samplers.clear(sampler)
            samplers.use_generator(torch.Generator().manual_seed(1), sampler, storage)
            draws.append(sampler.sample(storage, 9)[0])
        assert draws[-1].equal(draws[-2]), "the generator is not _rng, or _empty keeps a pass"


def test_a_slice_sampler_takes_boundaries_and_names_time():
    sampler = stock.SliceSampler(slice_len=3, output_layout="batch_time")
    samplers.set_boundaries(sampler, np.array([1, 4, 5]), "mine")
    (index,), _ = sampler.sample(storage_of(6), 6)
    assert index.tolist() == [[2, 3, 4]] * 2, "SliceSampler's cache of boundaries has changed"
    assert samplers.label_of_boundaries(sampler) == "mine" and not samplers.has_fixed_boundaries(
        sampler
    )
    named = samplers.name_dimensions(sampler, TensorDict(batch_size=[2, 3]))
    assert named.names == [None, "time"], "Sampler._set_sample_names has changed"
    fixed = stock.SliceSampler(slice_len=1, ends=torch.ones(3, dtype=torch.bool), cache_values=True)
    assert samplers.has_fixed_boundaries(fixed), "SliceSampler keeps given ends elsewhere"


@pytest.mark.parametrize("room", [4, 999])
def test_masses_are_set_saved_and_loaded(room):
    first, second = (stock.PrioritizedSampler(room, alpha=1, beta=1) for _ in range(2))
    samplers.set_masses(first, np.arange(3), np.array([2, 0, 8], np.float32))
    samplers.load_sampler_state(second, samplers.sampler_state(first, 3))
    index, info = second.sample(storage_of(3), 99)
    weights = dict(zip(index.tolist(), info["priority_weight"].tolist(), strict=True))
    assert weights == {0: 1, 2: 0.25}, "PrioritizedSampler's trees or state have changed"
