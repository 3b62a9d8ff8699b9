"""The standardising that scales down features with heavy tails."""

import numpy as np
import pytest
import torch

from tdrl import EpisodicBuffer, TdrlError, load_policy
from tdrl.modules import Explorer, PolicySampling
from tdrl.modules.networks.normalizer import ObservationNormalizer
from tdrl.modules.remote_explorer import describe_explorer, rebuild_explorer
from tests.helpers import differences, resume, small_run


def expected_scale(rows):
    deviations = rows.double() - rows.double().mean(0)
    variance = deviations.square().mean(0)
    kurtosis = deviations.pow(4).mean(0) / variance**2
    return ((3 / kurtosis).clamp(0.05, 1) / variance.sqrt()).numpy()


def test_spikes_by_hand():
    rows = torch.zeros(100, 4)
    rows[:50, 0], rows[:10, 1], rows[:1, 2] = 1, 1, 1  # kurtoses of 1, 73 / 9 and 98
    normalizer = ObservationNormalizer(4, damp_spikes=True)
    normalizer.update(rows)
    expected = [1 / 0.5, 27 / 73 / 0.3, 0.05 / 0.0099**0.5]
    assert normalizer.scale[:3].tolist() == pytest.approx(expected, rel=1e-4)
    assert normalizer(rows)[:, 3].abs().max() == 0


@pytest.mark.parametrize("seed", range(10))
def test_the_batches_do_not_matter(seed):
    generator = np.random.default_rng(seed)
    drift = np.linspace(0, generator.normal(size=6) * 3, 300)
    rows = torch.tensor(1e4 + drift + generator.lognormal(0, np.linspace(0.1, 2, 6), (300, 6)))
    normalizer = ObservationNormalizer(6, damp_spikes=True)
    for batch in rows.tensor_split(np.unique(generator.integers(1, 300, 20)).tolist()):
        normalizer.update(batch)
    assert normalizer.scale.numpy() == pytest.approx(expected_scale(rows), rel=1e-5)


@pytest.mark.slow
def test_it_is_resumed_saved_sent_and_handed_on(tmp_path):
    settings = {"env": "Ant-v5", "max_episode_steps": 20, "warmup": 200, "learner": "eager"}
    whole = small_run("sac", tmp_path / "whole", steps=400, damp_spikes=True, **settings)
    half = small_run("sac", tmp_path / "half", steps=320, damp_spikes=True, **settings)
    assert all(key[0] == "evaluation" for key in differences(whole, resume("sac", half, steps=400)))

    policy, seen = load_policy(whole), EpisodicBuffer.open(whole)[:]["observation"]
    varies = seen.std(0) > 0.02
    scale = policy.module.normalizer.scale[varies].numpy()
    assert scale == pytest.approx(expected_scale(seen[:, varies]), rel=1e-3)
    assert (scale * seen.std(0)[varies].numpy()).min() < 0.5 and not policy.describe()["custom"]

    remote = rebuild_explorer(describe_explorer(Explorer(policy, PolicySampling())), policy.spaces)
    remote.policy.load_state_dict(policy.state_dict())
    assert np.array_equal(remote.policy.act(seen[0].numpy()), policy.act(seen[0].numpy()))

    later = {"init": whole, "steps": 40, **settings}
    assert load_policy(small_run("td3", tmp_path / "td3", **later)).damps_spikes
    with pytest.raises(TdrlError, match="its --damp-spikes is True"):
        small_run("sac", tmp_path / "other", damp_spikes=False, **later)
