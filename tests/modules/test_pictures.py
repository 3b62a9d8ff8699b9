"""The encoder on pictures and on small grids."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import tdrl
from tdrl.algorithms import DQNConfig, TRPOConfig
from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.errors import TdrlError
from tdrl.modules import Encoder, Networks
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
    assert sizes == ([] if compiled else [7, 7, 1, 5])  # 15 steps, then 3 last ones and 2 ends


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *((shape, (2, 0, 1)) for shape in [(10, 10, 4), (10, 10, 10), (5, 5, 20), (6, 7, 2)]),
        *((shape, (0, 1, 2)) for shape in [(4, 10, 10), (20, 8, 8), (2, 6, 7)]),
        *((shape, ()) for shape in [(10, 10), (4, 4, 3), (17, 17, 3), (2, 5, 5, 3)]),
    ],
)
def test_the_channels_of_a_grid_are_found(shape, axes):
    assert Feature.of_array((), shape, np.bool_).grid_axes == axes


class Board(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, dtype="bool"):
        self.observation_space = Dict(board=Box(0, 1, (5, 6, 2), np.dtype(dtype)), mission=Text(9))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), True, False, {}


def test_a_grid_is_convolved_cell_by_cell_beside_the_other_entries():
    features = Feature(("a",), (3,)), Feature(("b",), (5, 6, 2)), Feature(("c",), (1,))
    spaces = Spaces(features, CHOICE)
    encoder = Encoder(spaces, convolve_grids=True)
    raw = {feature.path[0]: np.random.rand(4, *feature.shape) for feature in features}
    a, b, c = (torch.tensor(value, dtype=torch.float32) for value in raw.values())
    expected = torch.cat([a, encoder.grids["1"](b.permute(0, 3, 1, 2)), c], 1)
    assert_close(encoder({"observation": torch.from_numpy(spaces.flatten(raw))}), expected)


def test_only_codes_get_a_convolution_unasked_and_only_in_our_networks():
    coded, floats = (tdrl.make_env(partial(Board, kind)).spaces for kind in ("int32", "float32"))
    config = DQNConfig().resolved(coded)
    assert config.convolve_grids and not config.normalize and config.blueprint(coded).encoder.grids
    assert config.blueprint(coded, Networks(actor=nn.Linear(60, 2))).encoder is None
    for other in DQNConfig().resolved(floats), TRPOConfig().resolved(coded):
        assert other.normalize and not other.convolve_grids
    assert DQNConfig(convolve_grids=True).build(floats).explorer.policy.encoder.grids
    with pytest.raises(TdrlError, match="trpo takes no convolutions"):
        TRPOConfig(convolve_grids=True).resolved(coded)


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({}, 0.5),
        ({"steps": 300_000}, 0.2),
        ({"steps": 600_000, "action_repeat": 2}, 0.2),
        ({"steps": 5_000_000}, 0.05),
        ({"steps": 5_000_000, "convolve_grids": False}, 0.5),
        ({"steps": 5_000_000, "preset": "paper"}, 0.25),
    ],
)
def test_dqn_spreads_its_updates_over_a_long_run_on_a_grid(settings, updates):
    spaces = tdrl.make_env(partial(Board, "int32")).spaces
    assert DQNConfig(**settings).resolved(spaces).updates_per_step == updates


def test_text_is_left_out_with_one_line(caplog):
    observation = Dict(order=Text(5), speed=Box(0, 1))
    with caplog.at_level("INFO", "tdrl"):
        for _ in range(2):
            assert gymnasium_spaces(observation, Discrete(2)).observation_size == 1
    assert caplog.text.count("observation['order'] is text, so it is left out") == 1
    with pytest.raises(TdrlError, match="observes no numbers"):
        gymnasium_spaces(Text(5), Discrete(2))


@pytest.mark.slow
@pytest.mark.parametrize("convolves", [True, False])
def test_a_run_on_a_grid_keeps_its_network(convolves, tmp_path):
    run, env = tmp_path / "run", "tests.modules.test_pictures:Board"
    quick = {"env": env, "learner": "eager", "eval_episodes": 1, "video": False, "warmup": 20}
    flat = {} if convolves else {"convolve_grids": False}
    tdrl.train("dqn", steps=40, batch_size=4, run_dir=run, **quick, **flat)
    if not convolves:  # as it was stored before there was such a setting
        document = json.loads((run / "config.json").read_text())
        del document["convolve_grids"]
        (run / "config.json").write_text(json.dumps(document))
    tdrl.train("dqn", resume=run, env=env, steps=80)
    tdrl.train("dqn", init=run, steps=40, batch_size=4, run_dir=tmp_path / "next", **quick)
    for folder in run, tmp_path / "next":
        policy = tdrl.load_policy(folder)
        assert (policy.encoder is not None) == convolves and not policy.describe()["custom"]
        assert policy.act(Board().reset()[0]) in (0, 1)
