"""An env in a closed loop with a controller."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import check_env_specs

from tdrl import make_env
from tdrl.errors import TdrlError
from tests import controlled
from tests.controlled import PI, Tank, own_loop

FORMS = [
    *(PI, PI(), controlled.WithoutReset, controlled.WithoutReset().act, controlled.with_default),
    *(Tank.controller, Tank.controller(), "tests.controlled:Tank.controller"),
    f"{controlled.__file__}:PI",
]


def adding(value):
    return TensorDictModule(lambda seen: seen[..., :1] * 0 + value, ["observation"], ["action"])


@pytest.mark.parametrize("controller", FORMS, ids=range(len(FORMS)))
def test_each_env_and_episode_has_a_controller_of_its_own(controller):
    env = make_env(Tank, 7, num_envs=3, controller=controller)
    steps = env.rollout(24, adding(0.0), break_when_any_done=False)
    assert env.episodes.batch.envs[0].env.actions[:12] == own_loop(Tank.controller(), 7)[0]
    levels, _, proposed = steps["observation"].reshape(3, 2, 12, 3).unbind(-1)
    assert torch.allclose(proposed, -levels - 0.25 * levels.cumsum(-1), atol=1e-5)


def test_the_controller_acts_at_every_frame_and_only_the_correction_is_held():
    env = make_env(Tank, 3, action_repeat=4, controller=PI)
    assert env.action_spec.high.item() == 2  # a fifth of the range
    assert len(env.rollout(9, adding(1.5))) == 3
    pi = Tank.controller()
    wanted, _ = own_loop(lambda observation: pi(observation)[0] + 1.5, 3)
    assert env.episodes.batch.envs[0].env.actions == wanted
    check_env_specs(env)


def test_the_controllers_action_the_correction_and_their_sum_are_bounded():
    env = make_env(Tank, controller=lambda _: 80, max_correction=[1])
    assert env.rollout(1, adding(-30.0))["observation"][0, -1] == 5
    env.rollout(1, adding(1.0))
    assert env.episodes.batch.envs[0].env.actions == [4, 5]


def test_controllers_run_in_the_envs_processes():
    steps = []
    for apart in (False, True):
        env = make_env(Tank, 1, num_envs=2, controller=PI, subprocess=apart, action_repeat=2)
        steps.append(env.rollout(8, adding(0.5), break_when_any_done=False)["observation"])
        env.close()
    assert torch.equal(*steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controller": controlled.with_global}, "global variable"),
        ({"controller": lambda _: [1, 2]}, r"action is \[1, 2\], and the env takes"),
        ({"controller": lambda _: np.nan}, "finite"),
        ({"controller": lambda _: None}, "action is None"),
        ({"controller": lambda o: o["depth"]}, "(?s)The controller raised.*depth"),
        ({"controller": lambda o, t: 0}, "A controller is a function"),
        ({"controller": 3}, "A controller is a function"),
        ({"controller": "pid"}, "module:name"),
        ({"controller": "tests.controlled:Tank.controler"}, "Did you mean controller"),
        ({"controller": "no_such_file.py:pid"}, "no file"),
        ({"controller": PI, "max_correction": (1, 2)}, "one for each"),
        ({"controller": PI, "name_or_factory": "CartPole-v1"}, "continuous"),
        (
            {"controller": PI, "name_or_factory": lambda: gymnasium.make_vec("CartPole-v1")},
            "single",
        ),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(TdrlError, match=message):
        make_env(**{"name_or_factory": Tank, "num_envs": 2} | options).reset()
