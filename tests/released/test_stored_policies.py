"""Policies of version 2, with networks of a user's own, act as they did when they were stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import Actor, LSTMModule

from tdrl import load_policy
from tdrl.results import export_policy

FOLDER = Path(__file__).parents[1] / "stored" / "v2" / "policies"


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))


def recurrent():
    memory = LSTMModule(input_size=3, hidden_size=5, in_key="observation", out_key="x")
    return TensorDictSequential(memory, TensorDictModule(nn.Linear(5, 2), ["x"], ["action"]))


OWN = {
    "actor": lambda: {"actor": network()},
    "encoder": lambda: {"encoder": network()},  # followed by a GRU
    "open": dict,  # of an env with unbounded actions
    "stock": lambda: {"actor": recurrent()},
    "adopted": lambda: {"actor": Actor(nn.Linear(3, 2))},
}


@pytest.mark.parametrize("name", OWN)
def test_a_stored_policy_acts_the_same_with_and_without_its_code_and_is_exported(name, tmp_path):
    path = FOLDER / f"{name}.safetensors"
    wanted = json.loads((FOLDER / "actions.json").read_text())[name]
    observations = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    load_policy(path).save(tmp_path)
    for policy in (load_policy(path), load_policy(path, **OWN[name]()), load_policy(tmp_path)):
        np.testing.assert_allclose([policy.act(x) for x in observations], wanted, atol=1e-5)
    assert export_policy(load_policy(path), tmp_path / "policy.pt2")["outputs"][0] == "action"
