"""How often a RecentSampler draws each step."""

import numpy as np
import pytest

from tdrl import EpisodicBuffer, TdrlError
from tdrl.buffers import RecentSampler
from tests.helpers import episode


@pytest.mark.parametrize("episodes", [40, 130])  # before and after the ring wraps
@pytest.mark.parametrize(
    ("recency", "sixteenths"), [(0, [4, 4, 4, 4]), (1, [1, 3, 5, 7]), (2, [0.25, 1.75, 4.75, 9.25])]
)
def test_the_share_of_each_quarter(tmp_path, episodes, recency, sixteenths):
    buffer = EpisodicBuffer(tmp_path, 400, sampler=RecentSampler(recency))
    for number in range(episodes):
        buffer.extend(episode(number, 10))
    number, step = buffer.sample((200, 100))["observation"].flatten(0, 1).T.numpy()
    assert number.min() >= episodes - 40 and step.max() == 9
    counts = np.bincount((number.astype(int) - (episodes - 40)) // 10)
    assert counts / 20_000 * 16 == pytest.approx(sixteenths, abs=0.2)


def test_it_goes_on_from_a_state(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100, sampler=RecentSampler())
    buffer.extend(episode(0, 50))
    state, expected = buffer.state_dict(), buffer.sample(20)["observation"]
    buffer.load_state_dict(state)
    assert buffer.sample(20)["observation"].equal(expected)


@pytest.mark.parametrize("recency", [-1, float("nan"), float("inf")])
def test_a_bad_recency_is_refused(recency):
    with pytest.raises(TdrlError, match="recency"):
        RecentSampler(recency)
