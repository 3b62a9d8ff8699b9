"""Observation statistics with wild values, constant features and grids of codes."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from tdrl import load_policy
from tdrl.cli import main
from tdrl.modules.networks.images import Brightness
from tdrl.modules.networks.normalizer import ObservationNormalizer
from tests.helpers import small_run


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def fitted(steps, length, damp_spikes=False):
    normalizer = ObservationNormalizer(steps.shape[-1], damp_spikes)
    for batch in steps.split(length, 1):
        normalizer.update(batch, time_dim=1)
    return normalizer


@pytest.mark.parametrize("wild", [65_535, 0, -1e30, 3e38])
@pytest.mark.parametrize("at", [[0], [2], [300], range(200, 204), range(0, 1500, 70)])
@pytest.mark.parametrize(("envs", "length"), [(1, 1), (16, 5), (1, 1500)])
def test_wild_values_are_left_out(wild, at, envs, length):
    steps = noise(envs, 1500, 2) + 1000
    deviation, mean = torch.std_mean(steps, (0, 1), correction=0)
    steps[:, list(at), 0] = wild
    normalizer = fitted(steps, length, damp_spikes=length == 5)
    assert torch.allclose(normalizer.mean, mean, atol=0.02)
    assert torch.allclose(normalizer.scale, 1 / deviation, rtol=0.03)


def test_a_glitch_of_a_resting_sensor_is_forgotten_when_it_moves():
    steps = noise(1, 900, 1)
    steps[:, :300], steps[:, 100] = 0, 65_535
    assert fitted(steps, 10).scale.item() == pytest.approx(1, rel=0.1)


def test_rare_flags_heavy_tails_and_a_lasting_change_count():
    steps = noise(1, 2000, 3)
    steps[..., 0], steps[..., 1] = torch.arange(2000) == 700, steps[..., 1].exp()
    steps[:, :1000, 2] *= 1e-5
    assert torch.allclose(fitted(steps, 10).scale, 1 / steps[0].std(0), rtol=0.02)


def test_a_feature_that_never_varied_has_no_effect_when_deployed(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, 2000)
    seen, ends = np.stack([x, np.full_like(x, 0.5)], 1), np.ones(2000, bool)
    columns = {"observations": seen, "next_observations": seen, "actions": x[:, None] / 2}
    np.savez(tmp_path / "log.npz", **columns, rewards=0 * x, terminals=ends)
    main(["buffer", "import", str(tmp_path / "log.npz"), str(tmp_path / "data")])
    run = small_run("bc", tmp_path / "run", buffer=tmp_path / "data", steps=600, lr=0.01)
    main(["export", str(run), "-o", str(tmp_path / "policy.onnx")])
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for other in (0.501, -40):
        rows = np.float32([[-0.8, other], [0, other], [0.8, other]])
        for actions in (load_policy(run).act(rows), exported.run(None, {"observation": rows})[0]):
            assert actions.ravel() == pytest.approx([-0.4, 0, 0.4], abs=0.02)


class Grid(gymnasium.Env):
    """One cell's code, among walls, says which action pays."""

    observation_space = Box(0, 255, (7, 7, 3), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = int(self.np_random.integers(2))
        self.grid = np.full((7, 7, 3), (2, 5, 0), np.uint8)
        self.grid[3, 5, 0] = 4 + self.right
        return self.grid, {}

    def step(self, action):
        return self.grid, float(action == self.right), True, False, {}


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_small_codes_in_a_grid_are_told_apart(algorithm, tmp_path):
    settings = {"env": Grid, "steps": 640, "num_envs": 8, "steps_per_batch": 8, "learner": "eager"}
    settings |= {"warmup": 100, "updates_per_step": 0.2} if algorithm == "dqn" else {"epochs": 2}
    policy, env = load_policy(small_run(algorithm, tmp_path, **settings)), Grid()
    assert all(policy.act(env.reset(seed=seed)[0]) == env.right for seed in range(8))


def pictures(largest):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(largest + 1, (50, 3, 8, 8), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("largest", [255, 70])
def test_photographs_lie_from_minus_to_plus_a_half(largest):
    brightness, images = Brightness((3, 8, 8)), pictures(largest)
    for batch in (0 * images, images, images):
        brightness.update(batch)
    assert torch.allclose(brightness(images), images / 255 - 0.5, atol=1e-6)


@pytest.mark.parametrize("largest", [1, 10, 15])
def test_codes_and_very_dark_photographs_are_about_standardised(largest):
    brightness, images = Brightness((3, 8, 8)), pictures(largest)
    images[7, 0, 0, 0] = 255 * (largest > 1)  # a glitch
    brightness.update(images)
    assert brightness(images).mean(0).abs().max() < 1e-4 and 0.5 < brightness(images).std() < 2.1


def test_a_network_that_was_stored_without_a_brightness_sees_photographs():
    (brightness := Brightness((3, 8, 8))).load_state_dict({})
    brightness.update(images := pictures(5))
    assert torch.allclose(brightness(images), images / 255 - 0.5, atol=1e-6)
