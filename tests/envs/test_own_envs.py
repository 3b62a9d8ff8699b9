"""Spaces, sources, images, memory, agents and networks that users bring."""

import copy
import os
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv, check_env_specs

from tdrl import EpisodicBuffer, TdrlError, load_policy, make_env
from tdrl.buffers import SequenceSampler
from tdrl.cli import main
from tdrl.modules import Blueprint, Encoder, Explorer, GaussianActor, Policy, PolicySampling
from tdrl.modules.networks.agents import by_agent
from tdrl.modules.networks.images import random_shift
from tdrl.modules.networks.memory import Memory
from tdrl.pipelines import train
from tests import toys
from tests.helpers import episode, metrics, python, same, small_config, small_flags, small_run
from tests.own_envs import Guess, Team, spread

GUESS, TEAM = "tests.own_envs:Guess", "tests.own_envs:Team"


def first_batch(env, steps=20, policy=None):
    return next(iter(Collector(env, policy, frames_per_batch=steps * env.batch_size.numel())))


@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_envs_give_the_same_data_in_every_autoreset_mode(kind, mode):
    members = [partial(toys.Counter, *pair) for pair in enumerate((3, 5, 7))]
    steps = first_batch(make_env(kind(members, autoreset_mode=mode)))
    plain = first_batch(make_env(toys.counters(3, 5, 7), num_envs=3))
    assert same(plain.exclude("action", "collector"), steps)
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 0, 1])).all()


def test_a_serial_env_is_taken_apart():
    assert make_env(SerialEnv(2, lambda: GymEnv("Pendulum-v1"))).rollout(2).shape == (2, 2)


def test_a_run_takes_instances_arguments_and_another_evaluation_env(tmp_path):
    env, short = toys.Counter(length=7), partial(toys.Counter, length=2)
    small_run("sac", tmp_path / "a", env=env, eval_env=short, steps=20, num_envs=2)
    assert (env.episode, env.t) == (1, 3) and metrics(tmp_path / "a")[-1]["eval/length"] == 2
    train(type(small_config("sac")).from_run(tmp_path / "a", env=env, eval_env=short, steps=30))
    flags = small_flags(env="tests.toys:Counter", steps=20, run_dir=tmp_path / "b")
    main(["train", "sac", *flags, "--env-kwargs", "length=3", "terminated=True"])
    assert metrics(tmp_path / "b")[-1]["eval/length"] == 3
    small_run("sac", tmp_path / "c", env="tests.own_envs:three_reaches", steps=15)
    assert len(EpisodicBuffer.open(tmp_path / "c").episodes()) == 3
    with pytest.raises(TdrlError, match="lenght"):
        small_run("sac", tmp_path / "d", env="Pendulum-v1", env_kwargs={"lenght": 3})
    with pytest.raises(TdrlError, match="--eval-env must have"):
        small_run("sac", tmp_path / "e", env="Pendulum-v1", eval_env="tests.toys:Reach")


@pytest.mark.parametrize("factory", [partial(Guess, "both"), Team])
def test_subprocesses_give_the_same_steps(factory):
    batches = []
    for subprocess in (False, True):
        env = make_env(factory, num_envs=2, subprocess=subprocess, frame_stack=2)
        check_env_specs(env, seed=0)
        torch.manual_seed(0)
        batches.append(first_batch(env))
        env.close()
    assert same(*batches)


def test_a_subprocess_that_dies_is_reported_and_the_run_resumes(tmp_path):
    class Fatal(toys.Counter):
        num_costs = 0

        def step(self, action):
            return os._exit(1) if self.episode == 2 else super().step(action)

    options = {"subprocess_envs": True, "num_envs": 2, "eval_episodes": 1}
    with pytest.raises(TdrlError, match=r"(?s)process has died.*checkpoint of step 20"):
        small_run("sac", tmp_path, env=Fatal, **options)
    assert train("sac", resume=tmp_path, env=Fatal, steps=30).finished


def test_subprocesses_do_not_share_the_global_generator():
    class Noisy(toys.Counter):
        def observe(self):
            return np.random.rand(3)

    env = make_env(Noisy, num_envs=2, subprocess=True)
    assert len(env.reset()["observation"].unique()) == 6
    env.close()


def test_nested_observations_keep_their_order():
    rows = make_env(partial(Guess, "nested")).rollout(4)["observation"]
    assert (rows[:, :4] == torch.tensor([1, 0, 0, 0])).all() and (rows[:, 6] == 0.5).all()
    assert (rows[:, 4:6].sum(1) == 1).all()


@pytest.mark.parametrize(("algorithm", "env"), [("dqn", "Blackjack-v1"), ("ppo", "FrozenLake-v1")])
def test_discrete_observations_train(algorithm, env, tmp_path):
    small_run(
        algorithm,
        tmp_path,
        env=env,
        steps=128,
        warmup=0,
        num_envs=4,
        steps_per_batch=16,
        learner="eager",
    )
    simulator = gymnasium.make(env)
    assert simulator.action_space.contains(load_policy(tmp_path).act(simulator.reset()[0]))


def test_images_are_stored_once_and_stacked_as_the_policy_saw_them(tmp_path):
    env = make_env(partial(Guess, "both"), frame_stack=3)
    steps = env.rollout(12, break_when_any_done=False)
    buffer = EpisodicBuffer(tmp_path, frame_stack=3, stacked_input=True)
    rows = buffer.extend(steps).tolist()
    assert buffer[:]["pixels"].shape == (12, 3, 10, 12) and buffer[:]["pixels"].dtype == torch.uint8
    sample = buffer.sample(50)
    seen = steps[[rows.index(row) for row in sample["row"].tolist()]]
    assert same(seen.select("pixels", "observation", ("next", "pixels")), sample)


def test_a_random_shift_is_a_crop_of_the_padded_image():
    image = torch.arange(72.0).view(1, 2, 6, 6)
    padded = nn.functional.pad(image, (1, 1, 1, 1), "replicate")[0]
    crops = {str(padded[:, y : y + 6, x : x + 6]) for y in range(3) for x in range(3)}
    assert set(map(str, random_shift(image.expand(99, -1, -1, -1), 1))) == crops


@pytest.mark.slow
def test_pixels_run_on_cartpole(tmp_path):
    flags = small_flags(steps=60, warmup=20, num_envs=1, max_episode_steps=20, batch_size=4)
    python("-m", "tdrl", "train", "sac", "--pixels", *flags, "--run-dir", tmp_path)
    frames = EpisodicBuffer.open(tmp_path)[:]["pixels"]
    assert (
        frames.shape == (30, 3, 84, 84)
        and frames.float().std() > 10
        and (frames[0] != frames[9]).any()
    )
    assert "train/loss_qvalue" in metrics(tmp_path)[-1]


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_memory_is_torchs_cell(kind):
    memory, x, state = Memory(kind, 3, 4), torch.randn(5, 3), torch.randn(5, 8)
    expected = memory.cell(x, state[:, :4] if kind == "gru" else state.chunk(2, 1))
    found = memory(x, state[:, : memory.state_size])[1]
    torch.testing.assert_close(found, expected if kind == "gru" else torch.cat(expected, 1))


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_stepwise_and_replayed_memory_agree(kind, n_step, tmp_path):
    env = make_env(partial(Guess, "cue"), num_envs=3)
    plan = Blueprint(env.spaces, recurrent=kind, memory_size=4)
    policy = Policy(env.spaces, plan.actor(GaussianActor, (4,)), encoder=plan.encoder)
    steps = first_batch(env, 40, Explorer(policy, PolicySampling()))
    assert (steps["recurrent_state"].abs().sum(-1, True) == 0).equal(steps["is_init"])
    assert steps["is_init"].sum(0).unique().tolist() != [0, 3]  # envs reset at different times
    stepwise = plan.encoder.rollout(steps).reshape(-1)
    whole = plan.encoder.memory.unroll(steps["observation"], steps["is_init"])[0]
    torch.testing.assert_close(whole.flatten(0, 1), stepwise["observation"])

    buffer = EpisodicBuffer(tmp_path, sampler=SequenceSampler(4, burn_in=8), n_step=n_step)
    rows = buffer.extend(steps).tolist()
    replayed = policy.prepare(buffer.sample(40), burn_in=8)
    index = torch.tensor([rows.index(row) for row in replayed["row"].tolist()])
    last = index + replayed.get("steps_to_next_obs", torch.ones(1, 1).long())[:, 0] - 1
    torch.testing.assert_close(replayed["observation"], stepwise["observation"][index])
    torch.testing.assert_close(
        replayed["next", "observation"], stepwise["next", "observation"][last]
    )


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 5), st.integers(0, 3))
def test_sequences_are_consecutive_and_reach_every_step(tmp_path_factory, lengths, length, burn_in):
    folder = tmp_path_factory.mktemp("sequences")
    with EpisodicBuffer(folder, 99, sampler=SequenceSampler(length, burn_in)) as buffer:
        for number, steps in enumerate(lengths):
            buffer.add_episode(episode(number, steps))
        sample = buffer.sample(600)
    (numbers, times), mask = sample["observation"].unbind(-1), sample["mask"]
    assert (numbers == numbers[:, :1]).all() and mask.any(1).all() and not mask[:, :burn_in].any()
    assert (times.diff()[mask[:, 1:] & mask[:, :-1]] == 1).all()
    assert sample["is_init"][..., 0][mask].equal(times[mask] == 0)
    assert len(sample["row"][mask].unique()) == sum(lengths)


def test_agents_have_their_own_rewards_and_endings():
    env = make_env(partial(Team, "discrete"))
    steps = env.rollout(9, lambda td: td.set("action", torch.tensor([0, 0])))
    rows = by_agent(steps, 2)
    assert steps["observation"][1].tolist() == [[1, 0], [1, 1]]
    assert rows["next", "reward"][..., 0].T.tolist() == [[1, 1, 0, 0], [0, 0, 0, 0]]
    assert rows["mask"].T.tolist() == [[True, True, False, False], [True] * 4]
    assert rows["next", "terminated"][:2, 0, 0].tolist() == [False, True]
    assert not rows["next", "terminated"][:, 1].any() and rows["next", "done"][3, 1]
    learned_from = Encoder(env.spaces).transitions(steps)["observation"]
    assert len(learned_from) == 8 and len(learned_from.unique(dim=0)) == 6


def test_separate_agents_share_no_gradient():
    plan = Blueprint(make_env(spread, kwargs={"continuous_actions": True}).spaces, separate=True)
    actor, x = plan.actor(GaussianActor, (4,)), plan.encoder({"observation": torch.randn(3, 18)})
    actor(x)[0][1].sum().backward()
    assert [bool(own[0].weight.grad.any()) for own in actor.net.copies] == [False, True, False]


OFF = {"warmup": 200, "lr": 3e-3, "discount": 0.8, "polyak": 0.05, "updates_per_step": 0.25}
DQN = OFF | {"epsilon_steps": 800, "steps_per_batch": 5}
PPO = {"num_envs": 16, "steps_per_batch": 16, "batch_size": 64, "epochs": 4, "lr": 3e-3}
MEMORY = {"recurrent": "gru", "memory_size": 16, "eval_episodes": 20}
CUE = {"burn_in": 0, "batch_size": 128, "steps": 2000}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "view", "action", "options"),
    [
        ("dqn", "image", "discrete", DQN | {"steps": 1000, "n_step": 1}),
        ("sac", "both", "continuous", OFF | {"steps": 1000}),
        ("ppo", "image", "multi-discrete", PPO | {"steps": 1500}),
        ("trpo", "nested", "multi-binary", PPO | {"steps": 1000}),
        ("dqn", "cue", "discrete", DQN | MEMORY | CUE),
        ("sac", "cue", "continuous", OFF | MEMORY | CUE),
        ("ppo", "cue", "discrete", PPO | MEMORY | {"steps": 6000, "recurrent": "lstm", "lr": 0.01}),
    ],
)
def test_learns_what_only_the_view_shows(algorithm, view, action, options, tmp_path):
    kwargs = {"view": view, "action": action}
    small_run(algorithm, tmp_path, env=GUESS, env_kwargs=kwargs, **options)
    policy, env, total = load_policy(tmp_path), Guess(**kwargs), 0
    for seed in range(20):
        policy.reset()
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observation, reward, done, *_ = env.step(policy.act(observation))
            total += reward
    assert total >= 0.95 * 20 * (1 if view == "cue" else 4)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("algorithm", "options"), [("dqn", DQN), ("sac", OFF), ("ppo", PPO)])
def test_agents_learn_their_own_parts(algorithm, options, shared, tmp_path):
    kwargs = {"action": "discrete" if algorithm == "dqn" else "continuous"}
    small_run(
        algorithm,
        tmp_path,
        env=TEAM,
        env_kwargs=kwargs,
        steps=760,
        share_parameters=shared,
        **options,
    )
    assert metrics(tmp_path)[-1]["eval/return"] == 6
    assert list(load_policy(tmp_path).act({"right": np.ones(2)})) == ["right"]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(5, 1, 1)

    def forward(self, observation, action):
        return self.layer(observation, action)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "outputs", "make_critic"),
    [
        ("sac", 2, TwoInputs),
        ("td3", 1, lambda: [nn.Linear(6, 1), TwoInputs()]),
        ("redq", 2, lambda: [nn.Linear(6, 1) for _ in range(3)]),
        ("ppo", 1, lambda: nn.Linear(5, 1)),
    ],
)
def test_your_own_networks_are_kept_and_trained(algorithm, outputs, make_critic, tmp_path):
    own = {"encoder": nn.Linear(2, 5), "actor": nn.Linear(5, outputs), "critic": make_critic()}
    critics = own["critic"] if isinstance(own["critic"], list) else [own["critic"]]
    weights = list(nn.ModuleList([own["encoder"], own["actor"], *critics]).parameters())
    before = copy.deepcopy(weights)
    options = {"steps": 64, "warmup": 0, "num_envs": 4, "steps_per_batch": 8, "lr": 1e-5}
    options["learner"] = "traced" if algorithm == "td3" else "eager"
    train(small_config(algorithm, env=GUESS, run_dir=tmp_path, **options), **own)
    assert all(0 < (new - old).abs().max() < 0.01 for new, old in zip(weights, before, strict=True))
    with pytest.raises(TdrlError, match="custom encoder"):
        load_policy(tmp_path, nn.Linear(5, outputs))
    policy = load_policy(tmp_path, nn.Linear(5, outputs), encoder=nn.Linear(2, 5))
    assert policy.module.actor.net.weight.equal(own["actor"].weight) and policy.act(
        [1, 0]
    ).shape == (1,)
    assert load_policy(tmp_path).act([1, 0]) == pytest.approx(policy.act([1, 0]))


def test_a_network_of_the_wrong_shape_is_told_the_right_one(tmp_path):
    with pytest.raises(TdrlError, match=r"\[batch, 2\] into \[batch, 2\], but .* \[2, 7\]"):
        train(small_config("sac", env=GUESS, run_dir=tmp_path), actor=nn.Linear(2, 7))


class Sloppy(toys.Unseeded):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def step(self, action):
        return *super().step(action)[:3], False, {}


class NotANumber(toys.Counter):
    def observe(self):
        return super().observe() * (np.nan if self.t == 3 else 1)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("CartPole-v1", ["discrete: 2", "steps/s", "a2c, dqn, ppo, sac, trpo\n", "No problems"]),
        ("tests.own_envs:spread", ["agent_0, agent_1, agent_2", "dqn, ppo, sac\n", "No problems"]),
        (f"{__name__}:Sloppy", ["bounds are -1 to 1", "No episode ended", "same seed"]),
        (f"{__name__}:NotANumber", ["step 3 of episode 0: its observation holds nan"]),
    ],
)
def test_check(env, expected, capsys):
    try:
        main(["check", env, "--steps", "100"])
    except SystemExit as stop:
        assert stop.code == 1 and "No problems" not in expected
    out = capsys.readouterr().out
    assert [text for text in expected if text not in out] == []
