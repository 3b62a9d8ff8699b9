"""The episodes that a tracker finds in batches, against a plain loop."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tdrl.observers.tracking import EpisodeTracker


class Recorded(dict):
    def record_each(self, name, values):
        self.setdefault(name, []).extend(values.tolist())


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 7), st.integers(0, 2))
def test_episodes_are_summed_across_batches(seed, envs, length, costs):
    generator, recorded = np.random.default_rng(seed), Recorded()
    tracker = EpisodeTracker(recorded, costs, list)
    running, expected, found_costs = np.zeros((envs, 2 + costs)), [], []
    for _ in range(6):
        steps = generator.normal(size=(envs, length, 2 + costs)).astype(np.float32)
        steps[..., 1], done = 1, generator.random((envs, length, 1)) < 0.2
        after = {"reward": steps[..., :1], "cost": steps[..., 2:], "done": done}
        after = {name: torch.from_numpy(array) for name, array in after.items()}
        found_costs += tracker.count(TensorDict({"next": after}, [envs, length]))
        for env, time in np.ndindex(envs, length):
            running[env] += steps[env, time]
            if done[env, time]:
                expected.append(running[env].copy())
                running[env] = 0
    expected = np.reshape(expected, (-1, 2 + costs))
    assert recorded.get("train/return", []) == pytest.approx(expected[:, 0].tolist())
    assert recorded.get("train/length", []) == expected[:, 1].tolist()
    assert np.ravel(found_costs) == pytest.approx(expected[:, 2:].ravel())
    assert recorded.get("train/cost", []) == pytest.approx(expected[:, 2:].sum(1) if costs else [])
