"""Actions that are dicts, tuples or integers, or have both numbers and choices."""

import json

import dm_env
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv

from tdrl import make_env
from tdrl.cli.check import check_command
from tdrl.envs.specs.actions import read_actions
from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.errors import EnvError, TdrlError
from tdrl.modules.networks.specs import ActionBounds, with_action_range
from tdrl.spaces import Spaces
from tests.mixed_envs import ACTIONS, Gearbox, Lamps, Panel
from tests.own_envs import Team

SEEN = spaces.Box(-1, 1, (1,))
SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
ARRAYS = st.one_of(
    st.builds(spaces.Box, st.just(0.1), st.just(0.7), SHAPES, st.sampled_from(["f4", "f8"])),
    st.builds(spaces.Box, st.just(1), st.integers(1, 100), SHAPES, st.sampled_from(["u1", "i8"])),
    st.builds(spaces.Discrete, st.integers(1, 12), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(spaces.MultiDiscrete, st.just([2, 5]), start=st.just([-1, 4])),
)
TREES = st.recursive(
    ARRAYS,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("zam"), inner, min_size=1).map(spaces.Dict),
        st.dictionaries(st.integers(0, 2), inner, min_size=1).map(spaces.Dict),
    ),
    max_leaves=5,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(TREES)
def test_any_action_survives_its_flat_form(space):
    stored = json.loads(json.dumps(gymnasium_spaces(SEEN, space).to_json()))
    action = Spaces.from_json(stored).action
    assert action == read_actions(space)
    space.seed(0)
    flat = action.from_env(own := space.sample())
    assert space.contains(back := action.to_env(flat))
    assert np.allclose(spaces.flatten(space, back), spaces.flatten(space, own))
    assert space.contains(action.to_env(action.random(np.random.default_rng(0))))
    batch = gymnasium.vector.utils.batch_space(space, 2)
    for scale in (-1e6, 1e6) if action.low else (1,):
        assert batch.contains(action.to_env(np.stack([flat, flat * scale]).astype(flat.dtype)))


def test_numbers_come_first_and_choices_count_from_zero():
    action = read_actions(ACTIONS["mixed"])
    own = {"valve": [0.25, 0.5], "gear": -1, "line": ([1, 0], [700, 4])}
    assert action.from_env(own).tolist() == [700, 0.25, 0.5, 0, 1, 0, 2]
    assert action.to_row(action.from_env(own)).tolist() == [-1, 1, 0, 700, 4, 0.25, 0.5]
    assert (action.kind, action.parts) == ("mixed", (3, 2, 2, 3))
    kinds = [read_actions(space).kind for space in ACTIONS.values()]
    assert kinds == ["mixed", "continuous", "continuous", "multi-discrete", "discrete"]


def test_each_integer_has_an_equal_share_of_the_range():
    found = gymnasium_spaces(SEEN, spaces.Box(3, 12, (1,), int))
    bounds = ActionBounds(found.specs()[1])
    actions = bounds.from_unit(torch.linspace(-0.999, 0.999, 1000)[:, None])
    assert actions.long().ravel().bincount().tolist() == [0] * 3 + [100] * 10
    assert bounds.from_unit(torch.tensor([[-1.0], [1.0], [9.0]])).tolist() == [[3], [12], [12]]
    assert bounds.from_unit(bounds.to_unit(actions)).equal(actions)
    narrower = ActionBounds(with_action_range(found, [4.5], [7.5]).specs()[1])
    assert narrower.from_unit(torch.tensor([[-1.0], [1.0]])).tolist() == [[5], [7]]


def test_an_open_range_of_integers_is_asked_for():
    found = gymnasium_spaces(SEEN, spaces.Box(0, np.inf, (2,), np.int64))
    assert found.action.random(np.random.default_rng(0)).max() <= 2
    with pytest.raises(TdrlError, match=r"such as --action-high 100\."):
        ActionBounds(found.specs()[1])
    bounds = ActionBounds(with_action_range(found, [], [100]).specs()[1])
    assert found.to_env(bounds.from_unit(torch.tensor([-1.0, 1.0])).numpy()).tolist() == [0, 100]


def test_a_dm_env_may_have_a_dict_of_specs():
    specs = dm_env.specs
    action = read_actions({"on": specs.DiscreteArray(2), "n": specs.BoundedArray((), int, 0, 50)})
    assert action.to_env(np.array([49.7, 1], np.float32)) == {"n": 50, "on": 1}


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (spaces.Dict(a=spaces.Tuple([spaces.Text(3)])), r"action\['a'\]\[0\] is a Text"),
        (spaces.Dict(a=spaces.Dict(), b=SEEN), r"action\['a'\] is empty"),
        (spaces.Dict({(0, 1): SEEN}), "all strings or all integers"),
    ],
)
def test_other_spaces_are_refused_by_name(space, cause):
    with pytest.raises(EnvError, match=cause):
        read_actions(space)


@pytest.mark.parametrize(
    "build",
    [
        Gearbox,
        lambda: gymnasium.vector.SyncVectorEnv([Gearbox] * 2),
        lambda: TransformedEnv(make_env(Gearbox), StepCounter()),
    ],
    ids=["single", "vector", "transformed"],
)
def test_the_env_gets_the_flat_action_in_its_own_form(build, monkeypatch):
    taken, step = [], Gearbox.step
    env = make_env(build(), costs=0)
    monkeypatch.setattr(Gearbox, "step", lambda self, a: taken.append(a) or step(self, a))
    action = torch.tensor([0.25, 1, 2]).expand(*env.batch_size, 3)
    env.step(env.reset().set("action", action))
    assert env.spaces.action.kind == "mixed"
    assert Gearbox.action_space.contains(taken[0])
    assert taken[0] == {"throttle": [0.25], "fan": [1], "gear": 3}


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_a_torchrl_env_may_have_several_action_keys(categorical, batched):
    def build():
        return GymWrapper(Lamps(), categorical_action_encoding=categorical)

    env = make_env(SerialEnv(2, build) if batched else build())
    action = torch.tensor([42.0, 1, 3, 2]).expand(*env.batch_size, 4)
    assert (env.step(env.reset().set("action", action))["next", "reward"] == 2342).all()


def test_agents_under_transforms_keep_their_mixed_actions():
    env = make_env(lambda: TransformedEnv(make_env(lambda: Team("mixed")), StepCounter()))
    step = env.step(env.reset().set("action", torch.tensor([[-0.5, 2], [0.5, 0]])))
    assert env.spaces.action.kind == "mixed"
    assert step["next", "reward"].tolist() == [[1], [1]]


def test_random_actions_are_whole_and_obey_the_mask():
    env = make_env(lambda: Panel(flags=10), num_envs=2)
    actions = env.rollout(30, break_when_any_done=False)["action"].flatten(0, 1)
    whole = actions[:, env.spaces.action.is_whole]
    assert whole.equal(whole.round())
    assert actions[:, -1].unique().tolist() == [0, 1, 2]


def test_check_tells_how_each_array_is_learned(capsys):
    check_command(["tests.mixed_envs:Panel", "--steps", "30"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "mixed: 3 from 0 to 1000 and choices of [3, 2, 2, 3]" in printed
    assert "action['line'][1]: 1 from 0 to 1000, rounded and choices of [3]" in printed
    assert "algorithms a2c, ppo, ppo-lag, sac No problems" in printed
