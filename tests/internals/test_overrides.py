"""The private methods that our subclasses override, and the last few private attributes."""

import torch
from torch import nn
from torchrl import objectives
from torchrl.data import ReplayBuffer

from tdrl.internals.compiler import KEYS_CLASS
from tdrl.internals.layers import layer_versions
from tdrl.internals.samplers import generator_of
from tests import stock_losses


def test_moving_a_module_goes_through_apply(monkeypatch):
    calls = []
    monkeypatch.setattr(nn.Linear, "_apply", lambda *arguments: calls.append(arguments))
    nn.Sequential(nn.Linear(1, 1)).double()
    assert calls, "torch no longer calls _apply, so moved losses and normalisers would go stale"


def test_ppo_asks_get_entropy(monkeypatch):
    monkeypatch.setattr(objectives.ClipPPOLoss, "_get_entropy", lambda *_, **__: torch.ones(4, 1))
    entropy = stock_losses.build("ppo").loss(stock_losses.batches("ppo", (4,)))["entropy"]
    assert entropy == 1, "TorchRL no longer calls _get_entropy, so PPOLoss's own is unused"


def test_a_loss_keeps_its_keys_in_the_known_class():
    keys = stock_losses.build("td3").loss.tensor_keys
    assert type(keys).__name__ == KEYS_CLASS, "TorchRL renamed it, so a trace could miss set_keys"


def test_a_buffers_generator_and_a_states_versions_are_found():
    generator = torch.Generator()
    assert generator_of(ReplayBuffer(generator=generator)) is generator, "TorchRL moved it"
    assert layer_versions(nn.BatchNorm1d(1).state_dict())[""]["version"] >= 2, "torch moved them"
