"""Images as envs give them."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation

from tdrl import make_env
from tdrl.envs.checking import try_out
from tdrl.errors import EnvError
from tdrl.modules import Blueprint, Policy, QNetwork
from tdrl.results.exporting import PurePolicy
from tdrl.spaces import Feature

FRAMES = np.random.default_rng(0).integers(256, size=(4, 3, 84, 60), dtype=np.uint8)


def showing(image):
    space = gymnasium.spaces.Box(0, 255, image.shape, np.uint8)
    return lambda: TransformObservation(gymnasium.make("CartPole-v1"), lambda _: image, space)


@pytest.mark.parametrize(
    ("image", "channels"),
    [
        (FRAMES.transpose(0, 2, 3, 1), FRAMES),
        (FRAMES, FRAMES),
        (FRAMES.transpose(2, 3, 0, 1), FRAMES),
        (FRAMES.reshape(12, 84, 60), FRAMES),
        (FRAMES.reshape(12, 84, 60).transpose(1, 2, 0), FRAMES),
        (FRAMES[:, 0, :, :, None], FRAMES[:, 0]),
        (FRAMES[:, 0], FRAMES[:, 0]),
        (FRAMES[:, 0].transpose(1, 2, 0), FRAMES[:, 0]),
    ],
    ids=lambda array: str(array.shape),
)
def test_stacked_frames_become_channels(image, channels):
    env = make_env(showing(image))
    assert np.array_equal(env.reset()["pixels"], channels.reshape(-1, 84, 60))
    plan = Blueprint(env.spaces)
    pure = PurePolicy(Policy(env.spaces, plan.actor(QNetwork, ()), encoder=plan.encoder))
    seen = []
    pure.network.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pure(torch.tensor(image[None]))
    assert np.array_equal(seen[0]["pixels"][0], channels.reshape(-1, 84, 60))


def test_four_square_colour_frames_are_twelve_channels():
    env = showing(np.zeros((4, 84, 84, 3), np.uint8))
    assert make_env(env).observation_spec["pixels"].shape == (12, 84, 84)
    as_released = [Feature((), (4, 84, 84, 3))]  # a stored run goes on with its vector
    assert make_env(env, features=as_released).spaces.observation_size == 84_672


def test_floats_up_to_one_in_a_space_of_bytes_are_told():
    env = showing(FRAMES[0] / 255)
    with pytest.raises(EnvError, match=r"floats from 0 to 1.*Multiply it by 255"):
        make_env(env).reset()
    assert "floats from 0 to 1" in try_out(env, steps=3).problems["failure"]
    assert np.array_equal(make_env(showing(FRAMES[0] * 1.0)).reset()["pixels"], FRAMES[0])
