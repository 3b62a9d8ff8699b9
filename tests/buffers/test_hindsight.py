"""Relabelled rows against a plain loop over episodes."""

from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from tdrl import EpisodicBuffer, TdrlError, make_env
from tdrl.buffers import Goals, Hindsight, SequenceSampler, UniformSampler
from tdrl.envs.probes.goals import goal_functions
from tdrl.envs.specs.reading import gymnasium_spaces
from tests.goal_envs import Ledge, Track

ACHIEVED, DESIRED, NAME = range(3)  # a Dict space sorts its keys
LEDGE = Ledge()
SPACES = gymnasium_spaces(LEDGE.observation_space, LEDGE.action_space)


def filled(path, goals=None, share=1.0, **options):
    """Five interleaved envs, in a buffer that has wrapped and has unfinished episodes."""
    torch.manual_seed(0)
    goals = goals or Goals(SPACES, LEDGE.compute_reward, LEDGE.compute_terminated)
    options = {"sampler": UniformSampler(0), "hindsight": Hindsight(goals, share, 0)} | options
    buffer = EpisodicBuffer(path, 300, drop=["is_init"], **options)
    steps = make_env(Ledge, 0, num_envs=5).rollout(150, break_when_any_done=False)
    for batch in steps.split(3, dim=1):
        buffer.extend(batch)
    return buffer


def steps_by_name(buffer):
    return {
        step["observation"][NAME].item(): episode[t:]
        for episode in buffer.episodes()
        for t, step in enumerate(episode)
    }


def plain_row(rest, goal, n_step, discount):
    """Play the rest of an episode again, as the env would have with this goal."""
    total = 0.0
    for t, after in enumerate(rest["next"]):
        x = after["observation"][[ACHIEVED]].numpy()
        total += discount**t * LEDGE.compute_reward(x, goal, {})
        terminated = LEDGE.compute_terminated(x, goal, {}) or bool(x[0] < -1)
        if terminated or t + 1 == n_step:
            break
    truncated = bool(after["truncated"]) or (bool(after["done"]) and not terminated)
    return total, t + 1, terminated, truncated, after["observation"]


@pytest.mark.parametrize("n_step", [1, 3])
def test_rows_are_what_the_env_would_have_given_for_their_goal(n_step, tmp_path):
    buffer = filled(tmp_path, share=0.8, n_step=n_step, discount=0.9)
    before, steps, seen = buffer[:].clone(), steps_by_name(buffer), Counter()
    for row in buffer.sample((2, 300)).reshape(-1):
        rest, goal = steps[row["observation"][NAME].item()], row["observation"][[DESIRED]]
        relabelled = bool(goal != rest["observation"][0, DESIRED])
        assert not relabelled or goal in rest["next", "observation"][:, ACHIEVED]
        reward, count, terminated, truncated, after = plain_row(rest, goal.numpy(), n_step, 0.9)
        assert row["next", "reward"].item() == pytest.approx(reward, abs=1e-5)
        assert row.get("steps_to_next_obs", 1) == count
        flags = [bool(row["next", key]) for key in ("terminated", "truncated", "done")]
        assert flags == [terminated, truncated, terminated or truncated]
        assert row["next", "observation"].tolist() == [after[ACHIEVED], goal.item(), after[NAME]]
        assert torch.equal(row["action"], rest["action"][0])
        seen["relabelled"] += relabelled
        seen[relabelled, terminated, bool(rest["next", "terminated"][count - 1])] += 1
    assert seen["relabelled"] / 600 == pytest.approx(0.8, abs=0.05)
    assert all(seen[True, *flags] for flags in [(True, False), (True, True), (False, False)])
    assert (buffer[:] == before).all()


def test_only_a_failure_ends_an_episode_whatever_its_goal(tmp_path):
    """The last step of an episode is given a goal that it is far from."""
    buffer = filled(tmp_path)
    goals, ring = Goals(SPACES, LEDGE.compute_reward, LEDGE.compute_terminated), buffer.storage.ring
    rows = buffer.storage.step_rows()
    stored = buffer.storage.read(rows)["next"]
    far = np.full((len(rows), 1), 9, np.float32)
    _, _, terminated, truncated = Hindsight(goals)._follow(ring, rows, far, 1, 1.0)
    fell, done = stored["observation"][:, ACHIEVED] < -1, stored["done"][:, 0]
    assert fell.any() and (stored["terminated"][:, 0] & ~fell).any()
    assert terminated.tolist() == fell.tolist()
    assert (terminated | truncated).tolist() == done.tolist()


def test_every_later_step_is_as_likely_a_goal(tmp_path):
    buffer = filled(tmp_path)
    name, rest = max(steps_by_name(buffer).items(), key=lambda item: len(item[1]))
    observations = buffer.sample(600_000)["observation"]
    goals = Counter(observations[observations[:, NAME] == name, DESIRED].tolist())
    assert (
        goals.keys() == set(rest["next", "observation"][:, ACHIEVED].tolist()) and len(goals) == 9
    )
    assert max(goals.values()) < 1.4 * min(goals.values())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_state_repeats_the_goals(prefetch, tmp_path):
    buffer = filled(tmp_path, Goals(SPACES, LEDGE.compute_reward), prefetch=prefetch)
    buffer.sample(50)
    state, first = buffer.state_dict(), [buffer.sample(50) for _ in range(4)]
    buffer.load_state_dict(state)
    assert all((buffer.sample(50) == batch).all() for batch in first)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, d, _: -abs(a - d).sum(-1),
        lambda a, d, _: -abs(a - d).sum(),
        lambda a, d, _: -abs(a - d).sum(0),
        lambda a, d, _: -float(abs(a[0] - d[0]) + abs(a[1] - d[1])),
    ],
)
def test_a_function_need_not_take_batches_and_gets_categories_as_numbers(function):
    goal = MultiDiscrete([3, 2], start=[5, 0])
    spaces = gymnasium_spaces(Dict(achieved_goal=goal, desired_goal=goal), Discrete(2))
    hot = np.array([[1, 0, 0, 1, 0], [0, 0, 1, 0, 1]], np.float32)  # (5, 0) and (7, 1)
    assert Goals(spaces, function).reward(hot, hot[[1, 1]]).tolist() == [-3, 0]


def relabelled(path, factory, steps=600):
    """Rows with new goals, of an env that is taken as a run takes it."""
    torch.manual_seed(0)
    env = make_env(factory, 0, num_envs=2)
    hindsight = Hindsight(Goals(env.spaces, *goal_functions(factory())), 1, 0)
    buffer = EpisodicBuffer(path, 5000, drop=["is_init"], hindsight=hindsight)
    buffer.extend(env.rollout(steps // 2, break_when_any_done=False))
    rows = buffer.sample(2000)
    after = rows["next"]
    distance = (after["observation"][:, ACHIEVED] - after["observation"][:, DESIRED]).abs()
    return distance, rows["action"], after["reward"][:, 0], after["terminated"][:, 0]


def track(compute_reward, **options):
    return lambda: type("Own", (Track,), {"compute_reward": staticmethod(compute_reward)})(
        **options
    )


class Tiring(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 0.25 * action, *rest


class Doubled(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward, *rest


@pytest.mark.parametrize(
    ("factory", "scale", "effort", "ends"),
    [
        (Track, 1, 0, True),
        (lambda: Track(ends=False), 1, 0, False),
        (lambda: Track(ends=False, moves=True), 1, 0, False),
        (lambda: Track(effort=0.25), 1, 0.25, True),
        (track(lambda a, d, info: (a == d).all(-1) - info["effort"], effort=0.25), 1, 0.25, True),
        (lambda: Tiring(Track()), 1, 0.25, True),
        (lambda: gymnasium.wrappers.TransformReward(Track(0.25), lambda r: 4 * r), 4, 1, True),
    ],
)
def test_compute_reward_is_all_that_an_env_needs(factory, scale, effort, ends, tmp_path):
    distance, action, reward, terminated = relabelled(tmp_path, factory)
    assert 200 < (distance == 0).sum() < 1800
    assert torch.equal(terminated, (distance == 0) & ends)
    assert torch.equal(reward, scale * (distance == 0) - effort * action.float())


def test_the_stored_steps_show_how_near_a_dense_goal_ends_an_episode(tmp_path):
    class Plain(Ledge):
        compute_terminated = property()  # as if it had none

        def step(self, action):
            self.x, self.t = self.x + 0.5 * action, self.t + 1
            reward = self.compute_reward(self.x, self.goal, {})
            return self.observe(), reward, bool(reward > -self.radius), self.t == 9, {}

    Plain.radius = 0.15
    distance, _, _, terminated = relabelled(tmp_path / "ends", Plain, 2000)
    assert terminated[distance < 0.15].all() and not terminated[distance > 0.17].any()
    Plain.radius = 0
    assert not relabelled(tmp_path / "goes on", Plain)[3].any()


def test_a_sparse_goal_that_was_never_reached_ends_episodes(tmp_path):
    class Far(Track):
        def observe(self):
            self.goal = np.full(1, 99, "f")
            return super().observe()

    distance, _, _, terminated = relabelled(tmp_path, Far)
    assert terminated.any() and torch.equal(terminated, distance == 0)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Doubled(Track()), "depends on the goal"),
        (track(lambda a, d, i: (a == d).all(-1) * i["effort"], effort=2), r"info\['effort'\]"),
        (track(lambda a, d, i: (a == d).all(-1) * i.get("effort", 3), effort=2), "reads info"),
    ],
)
def test_a_rest_that_depends_on_the_goal_is_refused(factory, message, tmp_path):
    with pytest.raises(TdrlError, match=message):
        relabelled(tmp_path, factory)


def test_what_cannot_be_relabelled_is_refused(tmp_path):
    with pytest.raises(TdrlError, match=r"reads info\['speed'\]"):
        filled(tmp_path / "info", Goals(SPACES, lambda a, d, info: info["speed"])).sample(4)
    with pytest.raises(TdrlError, match="not sequences"):
        filled(tmp_path / "sequences", sampler=SequenceSampler(2)).sample(4)
    with pytest.raises(TdrlError, match="'achieved_goal'"):
        Goals(make_env("Pendulum-v1").spaces, LEDGE.compute_reward)


class Bonus(gymnasium.Wrapper):
    """Adds 10 where `earns(env)`, and takes off a cost of effort."""

    def __init__(self, earns):
        super().__init__(Ledge())
        self.earns = earns

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 10 * self.earns(self.env) - 0.1 * abs(action[0]), *rest


def test_a_success_bonus_on_a_dense_reward_is_refused_and_other_bonuses_stay(tmp_path):
    with pytest.raises(TdrlError, match="depends on the goal"):
        succeeds = lambda env: env.compute_terminated(env.x, env.goal, {})  # noqa: E731
        relabelled(tmp_path / "success", lambda: Bonus(succeeds), 2000)
    for name, earns in {"late": lambda env: env.t == 4, "alive": lambda e: e.x[0] >= -1}.items():
        distance, action, reward, _ = relabelled(tmp_path / name, partial(Bonus, earns), 2000)
        bonus = reward + distance + 0.1 * action[:, 0].abs()
        assert set(bonus.round(decimals=3).tolist()) == {0, 10}
