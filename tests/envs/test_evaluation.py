"""`evaluate` against plain rollouts."""

from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, RewardScaling, TransformedEnv, set_exploration_type
from torchrl.modules import LSTMModule, ProbabilisticActor, TanhNormal

from tdrl import TdrlError, make_env
from tdrl.envs import evaluate
from tdrl.modules import GaussianActor, Policy, QNetwork
from tests import stock_envs, toys


def stochastic_actor(key="observation"):
    network = nn.Sequential(nn.LazyLinear(2), NormalParamExtractor())
    module = TensorDictModule(network, [key], ["loc", "scale"])
    random = ExplorationType.RANDOM
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=TanhNormal, default_interaction_type=random
    )


def by_rollouts(env, policy, episodes):
    env.set_seed(3)
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        steps = [env.rollout(1000, policy) for _ in range(episodes)]
    returns = [each["next", "reward"].sum().item() for each in steps]
    lengths = [len(each) for each in steps]
    return {"return": np.mean(returns), "return_std": np.std(returns), "length": np.mean(lengths)}


def evaluated(env, policy, episodes):
    env.set_seed(3)
    results = evaluate(env, policy, episodes)
    results.pop("movement", None)  # only tdrl's own envs tell it
    return pytest.approx(results, rel=1e-4)


@pytest.mark.parametrize(
    "factory",
    [
        partial(make_env, "Pendulum-v1", max_episode_steps=10),
        stock_envs.gym_pendulum,
        stock_envs.stacked_and_scaled,
    ],
)
def test_a_stochastic_stock_actor_scores_as_in_deterministic_rollouts(factory):
    env, actor = factory(), stochastic_actor()
    with set_exploration_type(ExplorationType.RANDOM):
        assert by_rollouts(env, actor, 3) == evaluated(env, actor, 3)


def test_a_stock_recurrent_policy_keeps_its_state():
    env = make_env("Pendulum-v1", max_episode_steps=10)
    memory = LSTMModule(3, 4, in_key="observation", out_key="features")
    env = TransformedEnv(env, memory.make_tensordict_primer())
    policy = TensorDictSequential(memory, stochastic_actor("features"))
    assert by_rollouts(env, policy, 2) == evaluated(env, policy, 2)


def test_scaled_rewards_count_and_each_env_plays_its_share():
    inner = make_env(toys.counters(2, 4, 3), num_envs=3)
    policy = Policy(inner.spaces, GaussianActor(*inner.spaces.specs(), (4,)))
    results = evaluate(TransformedEnv(inner, RewardScaling(0, 0.5)), policy, 4)
    assert (results["return"], results["length"]) == ((3 + 3 + 10 + 6) / 8, (2 + 2 + 4 + 3) / 4)


@pytest.mark.parametrize(
    ("factory", "network"),
    [(stock_envs.gym_cartpole, QNetwork), (stock_envs.dm_cartpole, GaussianActor)],
)
def test_our_policy_plays_on_a_stock_env_as_on_ours(factory, network):
    ours = make_env(factory, 3)
    policy = Policy(ours.spaces, network(*ours.spaces.specs(), (8,)))
    assert by_rollouts(ours, policy, 1) == evaluated(factory(), policy, 1)
    with pytest.raises(TdrlError, match="other observations or actions"):
        evaluate(stock_envs.gym_pendulum(), policy, 1)


def test_the_value_diagnostic_of_a_native_batch_by_hand():
    """Env 0 pays 1 and 2, and terminates. Env 1 pays 1 to 3, and the critic's 16 comes after."""
    env = make_env(stock_envs.Counters)
    policy = Policy(env.spaces, GaussianActor(*env.spaces.specs(), (4,)))
    results = evaluate(env, policy, 2, lambda o, a: torch.full([len(o)], 16.0), 0.5)
    assert results["value_monte_carlo"] == np.mean([2, 2, 4.75, 7.5])
