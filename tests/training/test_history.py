"""`--history` and `--smoothness`, from the env through the buffer to a loaded policy."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tdrl import Run, load_policy, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.buffers import EpisodicBuffer, Smoothness
from tdrl.collectors import make_collector
from tdrl.envs.evaluation import evaluate
from tdrl.errors import TdrlError
from tdrl.modules import ObservationNormalizer
from tests import goal_envs, toys
from tests.helpers import differences, metrics, resume, small_config, small_run
from tests.masked_envs import Doors, Secret
from tests.own_envs import Guess, Team


class Clock(gymnasium.Env):
    """Observes the time, and pays 2 for each of its three steps."""

    observation_space, action_space, num_costs = Box(0, 9, (1,)), Box(10, 20, (1,)), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 1
        return np.float32([self.time]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 2.0, False, self.time == 4, {}


class Switch(Clock):
    action_space = gymnasium.spaces.Discrete(3, start=5)


def playing(*actions):
    left = iter(actions)
    return TensorDictModule(lambda: torch.tensor(next(left)), [], ["action"])


def policy_for(source, algorithm="ppo", **settings):
    config = ALGORITHMS[algorithm](hidden=(8,), **settings)
    env = make_env(source, history=config.history, last_action=bool(config.smoothness))
    policy = config.build(env.spaces).explorer.policy
    policy.observe(env.rollout(20, break_when_any_done=False))
    for parameter in policy.module.actor.parameters():
        parameter.data.normal_(std=0.3)
    return policy.requires_grad_(False), env


def test_the_vector_holds_observations_and_actions_newest_first():
    steps = make_env(Clock, history=3).rollout(3, playing([11.0], [12.0], [13.0]))
    assert steps["observation"][0].tolist() == [1, 10, 0, 1, 10, 0, 1]
    assert steps["next", "observation"].tolist() == [
        [2, 11, 1, 1, 10, 0, 1],
        [3, 12, 1, 2, 11, 1, 1],
        [4, 13, 1, 3, 12, 1, 2],
    ]
    steps = make_env(Switch, last_action=True).rollout(2, playing(2, 0))
    assert steps["observation"].tolist() == [[1, 0, 0, 0, 0], [2, 0, 0, 1, 1]]


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize(
    "source",
    [
        toys.Reach,
        Doors,
        Team,
        partial(Guess, "nested", "multi-discrete"),
        partial(gymnasium.vector.SyncVectorEnv, [Clock, Clock]),
    ],
)
def test_the_buffer_stores_single_steps_and_gives_back_what_was_seen(tmp_path, source, n_step):
    env = make_env(source, num_envs=2, history=3, max_episode_steps=5)
    reading = {"history": env.spaces.history, "n_step": n_step, "drop": ["is_init"]}
    buffer = EpisodicBuffer(tmp_path, 100, **reading)
    seen = next(iter(make_collector(env, env.rand_action, 12))).clone()
    index = buffer.extend(seen).tolist()
    assert buffer[:]["observation"].shape[-1] == env.spaces.unstacked.observation_size
    sample, seen = buffer.sample(64), seen.reshape(-1)
    places = torch.tensor([index.index(each) for each in sample["index"].tolist()])
    last = places + sample.get("steps_to_next_obs", torch.ones(64, 1, dtype=int))[:, 0] - 1
    assert torch.equal(sample["observation"], seen["observation"][places])
    assert torch.equal(sample["next", "observation"], seen["next", "observation"][last])
    assert torch.equal(buffer[torch.tensor(index)]["observation"], seen["observation"])


@pytest.mark.parametrize("settings", [{"history": 3, "recurrent": "gru"}, {"smoothness": 1.0}])
def test_act_follows_the_env_and_restarts_some_of_a_batch(settings):
    policy, env = policy_for(toys.Reach, **settings)
    steps = env.rollout(4, policy)
    raw, expected = (
        steps["observation"][:, : env.spaces.unstacked.observation_size],
        steps["action"],
    )
    policy.reset()
    policy.act(raw[[0, 0]])
    policy.act(raw[[1, 1]])
    policy.reset([False, True])
    np.testing.assert_allclose(policy.act(raw[[2, 0]]), expected[[2, 0]], atol=1e-6)
    np.testing.assert_allclose(policy.act(raw[[3, 1]]), expected[[3, 1]], atol=1e-6)
    with pytest.raises(TdrlError, match="one boolean for each env"):
        policy.reset([0, 1])
    with pytest.raises(TdrlError, match="earlier steps"):
        policy(TensorDict(observation=raw))


def test_act_is_told_of_another_action():
    policy, _ = policy_for(Clock, history=2)
    policy.act([1.0])
    expected = policy(TensorDict(observation=torch.tensor([2.0, 19, 1, 1])))["action"]
    np.testing.assert_allclose(policy.act([2.0], last_action=19), expected)
    with pytest.raises(TdrlError, match="like what act returns"):
        policy.act([3.0], last_action=[1, 2])


def test_the_penalty_and_the_movement():
    env = make_env(Clock, last_action=True)
    steps = env.rollout(3, playing([15.0], [20.0], [19.0]))
    rewards = Smoothness(env.spaces, 4)(steps)["next", "reward"].flatten()
    assert rewards.tolist() == pytest.approx([2, 2 - 4 * 2 * 0.5**2, 2 - 4 * 2 * 0.1**2])
    moved = evaluate(make_env(Clock), playing([[15.0]], [[20.0]], [[19.0]]), 1)["movement"]
    assert moved == pytest.approx(0.6)

    env = make_env(Switch, last_action=True)
    steps = env.rollout(3, playing(1, 1, 2))
    assert Smoothness(env.spaces, 0.25).rewards(steps).flatten().tolist() == [2, 2, 1.5]
    assert evaluate(make_env(Switch), playing([0], [2], [1]), 1)["movement"] == 2


def test_a_corrections_change_is_a_share_of_the_envs_range():
    env = make_env(Clock, last_action=True, controller=lambda _: np.float32([15]))
    steps = env.rollout(2, playing([-1.0], [1.0]))
    assert Smoothness(env.spaces, 5).rewards(steps)[1].item() == pytest.approx(2 - 5 * 2 * 0.2**2)


def test_a_wild_reward_leaves_the_other_penalties_alone():
    env = make_env(Clock, last_action=True)
    steps = env.rollout(9, playing(*[[10.0], [20.0], [10.0]] * 3), break_when_any_done=False)
    steps["next", "reward"][0] = 1e9
    assert Smoothness(env.spaces, 0.5).rewards(steps)[1].item() == 1


def test_n_step_rows_sum_the_penalties(tmp_path):
    env = make_env(Clock, last_action=True)
    reward = Smoothness(env.spaces, 4).rewards
    reading = {"history": env.spaces.history, "n_step": 3, "discount": 0.5, "drop": ["is_init"]}
    buffer = EpisodicBuffer(tmp_path, 10, reward=reward, **reading)
    buffer.extend(env.rollout(3, playing([15.0], [20.0], [10.0])))
    sample = buffer.sample(32)
    first = sample["next", "reward"][sample["observation"][:, 0] == 1]
    assert first.unique().tolist() == [2 + 0.5 * 0 + 0.25 * -6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("sac", toys.Reach, {"history": 3, "smoothness": 1.0}),
        ("ppo", Secret, {"smoothness": 1.0, "privileged": ("secret",), "steps_per_batch": 25}),
        ("dqn", Doors, {"history": 2, "smoothness": 0.1}),
    ],
)
def test_a_run_resumes_exactly(tmp_path, algorithm, env, settings):
    settings = settings | {"env": env, "warmup": 40, "num_envs": 2, "lr_schedule": "constant"}
    settings |= {"learner": "eager", "eval_every": 50}
    whole = small_run(algorithm, tmp_path / "whole", steps=100, **settings)
    part = small_run(algorithm, tmp_path / "part", steps=50, **settings)
    assert not differences(whole, resume(algorithm, part, env=env, steps=100))
    assert metrics(whole)[-1]["eval/movement"] >= 0


@pytest.mark.slow
def test_data_and_policies_are_reused(tmp_path):
    run = partial(small_run, env=Clock, steps=40, warmup=20, learner="eager")
    first = run("sac", tmp_path / "first", history=2, smoothness=3.0)
    stored = EpisodicBuffer.open(first)[:]
    assert stored["observation"].shape[1:] == (1,) and (stored["next", "reward"] == 2).all()
    assert metrics(first)[-1]["eval/return"] == 6
    shared = run("sac", tmp_path / "shared", buffer=str(first), buffer_share=0.5, history=3)
    offline = run("iql", tmp_path / "offline", buffer=str(first), smoothness=1.0, warmup=0)
    tuned = run("td3", tmp_path / "tuned", init=str(first), buffer=str(shared))
    pasts = [load_policy(each).spaces.past for each in (shared, offline, tuned)]
    assert pasts == [(3, 2), (1, 1), (2, 1)]
    with pytest.raises(TdrlError, match="has --history 2, and this one has --history 4"):
        run("sac", tmp_path / "longer", init=str(first), history=4)


@pytest.mark.slow
def test_hindsight_relabels_the_goal_in_every_observation(tmp_path):
    config = small_config("dqn", env=goal_envs.BitFlip, her=True, history=3, run_dir=tmp_path)
    with Run(config) as run:
        buffer, env = run.open_buffer(**run.config.sampling()), run.make_env()
        buffer.extend(next(iter(make_collector(env, env.rand_action, 20))))
        goals = buffer._reader.reading.hindsight.goals
        vectors = buffer.sample(64)["observation"]
    newest, *older = (vectors[:, place] for place in goals.desired_in(vectors.shape[1]))
    assert len(older) == 2 and all(torch.equal(newest, each) for each in older)


def test_a_history_makes_no_task_large_and_its_changes_are_standardised():
    spaces = make_env(Clock, history=20).spaces
    assert ALGORITHMS["sac"](history=20).resolved(spaces).hidden == (128, 128)
    normalizer = ObservationNormalizer(2, stride=1)
    normalizer.update(torch.tensor([[0.0, -1], [100, 101]]))
    assert normalizer(torch.tensor([100.0, 98])).tolist() == pytest.approx([1, 2])


def test_what_cannot_work_is_refused():
    with pytest.raises(TdrlError, match="only images"):
        make_env(partial(Guess, "image"), history=2)
    spaces = make_env(Clock, last_action=True).spaces
    explorer = ALGORITHMS["sac"](smoothness=1.0).build(spaces).explorer
    with pytest.raises(TdrlError, match="last_action=True"):
        make_env(Clock).rollout(2, explorer)
    for algorithm, cause in {"mbpo": "single observations", "bc": "no values"}.items():
        with pytest.raises(TdrlError, match=cause):
            ALGORITHMS[algorithm](smoothness=1.0).resolved(spaces)
