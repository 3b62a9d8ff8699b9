from collections import OrderedDict

import dm_env
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, PendulumEnv, RewardSum, TransformedEnv

from tdrl import TdrlError, make_env
from tdrl.envs.building.registry import canonical_name, suite_tasks
from tdrl.envs.simulators.mujoco_setup import import_suite
from tests import toys


@pytest.mark.slow
@pytest.mark.parametrize("domain", sorted({domain for domain, _ in suite_tasks().values()}))
def test_every_suite_task_resets_and_steps_quietly(domain, caplog):
    for name in (name for name, task in suite_tasks().items() if task[0] == domain):
        env = make_env(name)
        observation = env.step(env.reset().set("action", env.action_spec.zero()))[
            "next", "observation"
        ]
        assert observation.dtype == torch.float32
        assert observation.shape == env.observation_spec["observation"].shape
    assert not caplog.messages


@pytest.mark.parametrize("name", ["cheetah-run", "Hopper-v5", "CartPole-v1", "tests.toys:Reach"])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_specs_hold(name, num_envs):
    env = make_env(name, num_envs=num_envs)
    assert isinstance(env, EnvBase)
    assert env.batch_size == (() if num_envs is None else (2,))
    env.check_env_specs()


@pytest.mark.parametrize("name", ["walker-walk", "reacher-hard", "lqr-lqr_2_1"])
def test_first_episode_is_dm_controls_own(name):
    own = import_suite().load(*suite_tasks()[name], task_kwargs={"random": 7})
    steps = [own.reset()] + [own.step(np.full(own.action_spec().shape, 0.5)) for _ in range(6)]
    flat = [np.concatenate([np.ravel(v) for v in step.observation.values()]) for step in steps]
    env = make_env(name, seed=7, action_repeat=2)
    ours = env.rollout(3, lambda td: td.set("action", torch.full(env.action_spec.shape, 0.5)))
    np.testing.assert_array_equal(ours["observation"], np.float32(flat[0:6:2]))
    rewards = np.reshape([step.reward for step in steps[1:]], (3, 2)).sum(1)
    np.testing.assert_allclose(ours["next", "reward"][:, 0], rewards, rtol=1e-6)


def test_first_episode_is_gymnasiums_own():
    own = gymnasium.make("Hopper-v5").reset(seed=7)[0]
    np.testing.assert_array_equal(
        make_env("Hopper-v5", seed=7).reset()["observation"], np.float32(own)
    )


def test_no_two_episodes_share_a_stream():
    starts = []
    for seed in (0, 1):
        env = make_env("Pendulum-v1", seed, num_envs=4)
        starts += [row for _ in range(3) for row in env.reset()["observation"].tolist()]
    assert len(set(map(tuple, starts))) == 24


def test_dm_controls_time_limit_is_truncation():
    steps = make_env("cartpole-balance", action_repeat=4).rollout(1000)
    assert len(steps) == 250
    assert steps["next", "truncated"][-1] and not steps["next", "terminated"].any()


class EndsWithDiscount(dm_env.Environment):
    def __init__(self, discount):
        self.discount = discount

    def observation_spec(self):
        return dm_env.specs.Array((), float)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)

    def reset(self):
        return dm_env.restart(0.0)

    def step(self, action):
        return dm_env.truncation(1.0, 1.0, self.discount)


@pytest.mark.parametrize(("discount", "terminated"), [(0.0, True), (1.0, False)])
def test_a_dm_env_terminates_with_discount_zero(discount, terminated):
    after = make_env(lambda: EndsWithDiscount(discount)).rollout(3)["next"]
    assert after["terminated"].tolist() == [[terminated]]
    assert after["truncated"].tolist() == [[not terminated]]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TransformedEnv(env, RewardSum())])
def test_batched_envs_end_at_their_own_times_with_their_true_last_observation(wrap):
    env = wrap(make_env(toys.counters(3, 5, 7), num_envs=3))
    batch = next(iter(Collector(env, frames_per_batch=3 * 20)))
    for index, length in enumerate((3, 5, 7)):
        steps = batch[index]
        expected = torch.tensor([[index, t // length, t % length] for t in range(20)]).float()
        assert torch.equal(steps["observation"], expected)
        assert torch.equal(steps["next", "observation"], expected + torch.tensor([0, 0, 1]))
        assert torch.equal(steps["next", "truncated"][:, 0], expected[:, 2] == length - 1)
        assert torch.equal(steps["is_init"][:, 0], expected[:, 2] == 0)


def test_action_repeat_stops_at_the_end_of_an_episode():
    steps = make_env(toys.counters(5, terminated=True), action_repeat=2).rollout(9)
    assert steps["next", "reward"][:, 0].tolist() == [1 + 2, 3 + 4, 5]


def test_max_episode_steps_truncates():
    steps = make_env(toys.counters(100), max_episode_steps=4).rollout(9)
    assert steps["next", "truncated"][:, 0].tolist() == [False, False, False, True]


def test_a_torchrl_env_can_be_wrapped():
    steps = make_env(PendulumEnv, seed=3, max_episode_steps=4).rollout(9)
    assert len(steps) == 4
    assert torch.equal(
        steps["observation"][0], make_env(PendulumEnv, seed=3).reset()["observation"]
    )


def test_discrete_observations_are_one_hot():
    assert make_env("FrozenLake-v1").reset()["observation"].tolist() == [1] + [0] * 15
    assert make_env("Blackjack-v1").reset()["observation"].sum() == 3


def test_the_order_of_dict_keys_does_not_matter():
    def factory(order):
        env = toys.Counter()
        inner = spaces.Dict(OrderedDict((k, spaces.Box(0, 9, ())) for k in order))
        space = spaces.Dict(OrderedDict(z=inner, a=spaces.Discrete(2, start=5)))
        values = {"z": {k: np.float32({"p": 1, "q": 2}[k]) for k in order}, "a": 6}
        return gymnasium.wrappers.TransformObservation(env, lambda _: values, space)

    for order in ("pq", "qp"):
        env = make_env(lambda order=order: factory(order))
        assert env.reset()["observation"].tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize("name", ["reacher-easy", "Hopper-v5"])
def test_restore_returns_to_the_episode_in_progress(name):
    first, second = (make_env(name, 3, num_envs=2, max_episode_steps=10) for _ in range(2))
    state = first.reset()
    for _ in range(25):
        state = first.step_and_maybe_reset(first.rand_action(state))[1]
    assert second.restore(first.snapshot()) == []
    action = first.action_spec.rand()
    ours = second.step(second.reset().set("action", action))["next"]
    assert (ours == first.step(state.set("action", action))["next"]).all()


def test_names_may_differ_in_case_and_separator():
    assert canonical_name("Ball-In-Cup_catch") == "ball_in_cup-catch"
    assert canonical_name("hopper_v5") == "Hopper-v5"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cheeta-run", "Did you mean cheetah-run"),
        ("Hopper-v9", "Hopper-v5"),
        ("no_such_module:make", "Cannot import"),
        ("tests.toys:Reech", "Did you mean Reach"),
        ("builtins:object", "must return a Gymnasium env"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(TdrlError, match=message):
        make_env(name)
