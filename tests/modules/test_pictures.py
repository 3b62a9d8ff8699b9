"""The encoder on pictures and on small grids."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tdrl.modules import Encoder
from tdrl.objectives import Advantages
from tdrl.spaces import ActionSpace, Feature, Spaces

CHOICE = ActionSpace((), "int64", choices=2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rollouts_pictures_are_encoded_once_and_a_few_at_a_time(compiled, monkeypatch):
    monkeypatch.setattr("tdrl.objectives.advantages._BYTES", 500)
    features = Feature(("speed",), (2,)), Feature(("view",), (2, 6, 6), image=True)
    encoder, critic = Encoder(Spaces(features, CHOICE)), nn.Linear(66, 1)
    seen = TensorDict(
        observation=torch.randn(3, 6, 2),
        pixels=torch.randint(256, (3, 6, 2, 6, 6), dtype=torch.uint8),
        batch_size=[3, 6],
    )
    steps, after = seen[:, :-1].clone(), seen[:, 1:].clone()
    after["pixels"][0, 2, 1, 5, 5] += 128  # episodes end, and only one entry tells
    after["observation"][1, 1] += 1
    never = torch.zeros(3, 5, 1, dtype=torch.bool)
    steps["next"] = after.update({"reward": never.float(), "done": never, "terminated": never})
    advantages = Advantages(critic, 0.5, 0, normalize=False, encoder=encoder)
    expected = 0.5 * critic(encoder(after)) - critic(encoder(steps))
    sizes = []
    if compiled:
        advantages.use_compiler()
    else:
        encoder.images["pixels"].register_forward_hook(lambda _, x, y: sizes.append(len(y)))
    assert_close(advantages(steps)["advantage"], expected.detach())
    assert sizes == ([] if compiled else [7, 7, 6])  # 15 steps, 3 last ones and 2 ends
