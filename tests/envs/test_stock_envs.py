"""Our envs among TorchRL's wrappers, and TorchRL's envs in our runs."""

from functools import partial

import pytest
import torch
from torchrl import envs
from torchrl.envs import Compose, ParallelEnv, SerialEnv, TransformedEnv, check_env_specs

from tdrl import EpisodicBuffer, TdrlError, load_policy, make_env
from tdrl.cli import main
from tdrl.envs.building.factory import make_simulator
from tdrl.spaces import Feature
from tests import stock_envs, toys
from tests.helpers import differences, metrics, python, resume, same, small_run
from tests.own_envs import Guess, Team

KINDS = {
    "vector": "Pendulum-v1",
    "discrete": "CartPole-v1",
    "images and costs": partial(Guess, "both", "multi-discrete"),
    "agents": Team,
}
SHORT = {"steps": 48, "warmup": 24, "num_envs": 2, "steps_per_batch": 4, "learner": "eager"}


def rollout(env, steps=12):
    torch.manual_seed(0)
    return env.rollout(steps, break_when_any_done=False)


def usual_transforms():
    scale = envs.ObservationNorm(loc=1.0, scale=2.0, in_keys=["observation"])
    stack = envs.CatFrames(2, dim=-1, in_keys=["observation"])
    return Compose(scale, stack, envs.RewardScaling(0, 0.5), envs.RewardSum(), envs.StepCounter())


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_ours_under_the_usual_transforms(kind, num_envs):
    plain, inner = (make_env(KINDS[kind], 1, num_envs=num_envs, frame_stack=2) for _ in range(2))
    env = TransformedEnv(inner, usual_transforms())
    expected, found = rollout(plain), rollout(env)
    newest = found["next", "observation"].chunk(2, -1)[1]
    torch.testing.assert_close(newest, 2 * expected["next", "observation"] + 1)
    torch.testing.assert_close(found["next", "reward"], expected["next", "reward"] / 2)
    assert (found["step_count"] == 0).equal(expected["is_init"])
    check_env_specs(plain)
    check_env_specs(env)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [SerialEnv, partial(ParallelEnv, mp_start_method="fork")])
def test_ours_as_members_of_a_stock_batch(batch, kind):
    env = batch(2, [partial(make_env, KINDS[kind], seed) for seed in (3, 4)])
    try:
        check_env_specs(env)
        env.set_seed(5)
        steps = rollout(env)
    finally:
        env.close()
    actions = iter(steps["action"][0])
    alone = make_env(KINDS[kind], 5).rollout(
        12, lambda td: td.set("action", next(actions)), break_when_any_done=False
    )
    assert same(alone, steps[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A lambda")
@pytest.mark.parametrize("batch", [SerialEnv, partial(ParallelEnv, mp_start_method="fork")])
def test_unseeded_members_differ_and_a_seed_fixes_them(batch):
    def starts(seed=None, **options):
        env = batch(2, lambda: make_env("Pendulum-v1", **options))
        if seed is not None:
            env.set_seed(seed)
        first, second = env.reset()["observation"].tolist()
        env.close()
        return first, second

    assert len(set(map(tuple, starts()))) == 2
    assert starts(7) == starts(7) and len(set(map(tuple, starts(7)))) == 2
    env = batch(2, lambda: make_env("Pendulum-v1", 7))
    assert (env.reset()["observation"] == make_env("Pendulum-v1", 7).reset()["observation"]).all()
    env.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        ("sac", "gym_pendulum"),
        ("dqn", "gym_cartpole"),
        ("td3", "dm_cartpole"),
        ("ppo", "stacked_and_scaled"),
        ("sac", "batch_of_ours"),
    ],
)
def test_stock_envs_train_resume_exactly_and_evaluate(algorithm, name, tmp_path, capsys, caplog):
    options = SHORT | {"env": f"tests.stock_envs:{name}", "action_repeat": 1, "eval_every": 24}
    options |= {"lr_schedule": "constant"} if algorithm in ("dqn", "ppo") else {}
    options |= {"num_envs": 3} if name == "batch_of_ours" else {}
    if algorithm == "ppo":
        options |= {"warmup": 0, "batch_size": 8}
    whole = small_run(algorithm, tmp_path / "whole", **options)
    small_run(algorithm, tmp_path / "parts", **options | {"steps": 24})
    resume(algorithm, tmp_path / "parts", steps=48)
    # The shorter run's last evaluation may stay its best.
    assert {key[0] for key in differences(whole, tmp_path / "parts")} <= {"run", "evaluation"}
    assert metrics(whole)[-1]["eval/return"] == metrics(tmp_path / "parts")[-1]["eval/return"]
    assert "cannot be replayed" not in caplog.text
    main(["eval", str(whole), "--episodes", "2"])
    assert "return" in capsys.readouterr().out.lower()


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (stock_envs.gym_pendulum, {}),
        (stock_envs.dm_cartpole, {}),
        (stock_envs.stacked_and_scaled, {}),
        (envs.PendulumEnv, {"max_episode_steps": 10}),
    ],
)
def test_stock_envs_train_as_instances(env, options, tmp_path):
    small_run("sac", tmp_path, env=env(), **SHORT, **options)
    assert metrics(tmp_path)[-1]["eval/length"] in (7, 10)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (envs.GymEnv, {"env_name": "Pendulum-v1"}),
        ("torchrl.envs:DMControlEnv", {"env_name": "cartpole", "task_name": "balance"}),
    ],
)
def test_stock_envs_train_as_classes(env, kwargs, tmp_path):
    small_run("sac", tmp_path, env=env, env_kwargs=kwargs, max_episode_steps=5, **SHORT)
    assert metrics(tmp_path)[-1]["eval/length"] == 5


def test_a_run_stores_what_the_transforms_give(tmp_path):
    def factory():
        return TransformedEnv(make_env(partial(toys.Counter, length=4)), usual_transforms())

    small_run("sac", tmp_path, env=factory, **SHORT)
    episode = EpisodicBuffer.open(tmp_path).episodes()[0]
    assert episode["observation"][:, [2, 5]].tolist() == [[1, 1], [1, 3], [3, 5], [5, 7]]
    assert episode["next", "reward"][:, 0].tolist() == [0.5, 1, 1.5, 2]
    assert metrics(tmp_path)[-1]["eval/return"] == 5


@pytest.mark.parametrize("kind", ["images and costs", "agents"])
def test_ours_keeps_its_spaces_through_a_transform(kind):
    halved = make_env(lambda: TransformedEnv(make_env(KINDS[kind]), envs.RewardScaling(0, 0.5)), 1)
    expected, found = rollout(make_env(KINDS[kind], 1)), rollout(halved)
    expected["next", "reward"] /= 2
    assert same(expected, found)


def test_a_transforms_state_resumes_exactly(tmp_path):
    class Counting(envs.Transform):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def _step(self, tensordict, after):
            self.steps += 1
            return after.set("reward", after["reward"] + self.steps)

    def factory():
        return TransformedEnv(stock_envs.gym_pendulum(), Counting())

    whole = small_run("sac", tmp_path / "whole", env=factory, **SHORT)
    small_run("sac", tmp_path / "parts", env=factory, **SHORT | {"steps": 32})
    resume("sac", tmp_path / "parts", env=factory, steps=48)
    # The first part ended with an evaluation, which may stay the best.
    assert {key[0] for key in differences(whole, tmp_path / "parts")} <= {"run", "evaluation"}


def test_features_are_the_envs_own_keys_without_bookkeeping():
    env = make_env(stock_envs.dm_cartpole)
    assert [feature.path for feature in env.spaces.features] == [("position",), ("velocity",)]
    stored = (Feature(("episode_reward",), (1,)), *env.spaces.features)
    assert make_env(stock_envs.dm_cartpole, features=stored).reset()["observation"].shape == (6,)


@pytest.mark.slow
def test_stock_envs_are_filmed(tmp_path):
    run = small_run("sac", tmp_path / "run", env="tests.stock_envs:dm_cartpole", **SHORT)
    assert load_policy(run).spaces.observation_size == 5
    script = f"""
from pathlib import Path
from tdrl.envs.simulators.mujoco_setup import enable_rendering
enable_rendering()
from tdrl.envs.building.factory import make_simulator
for name in ("gym_pendulum", "dm_cartpole", "stacked_and_scaled"):
    simulator = make_simulator("tests.stock_envs:" + name, 0, render=True)
    simulator.reset(0)
    print(simulator.render().shape, simulator.render().std() > 5, simulator.frames_per_second)
from tdrl.observers.renderer import Renderer
Renderer(Path({str(run)!r}), 0).film(Path({str(tmp_path / "a.gif")!r}), 1, 0.1)
"""
    lines = python("-c", script, SDL_VIDEODRIVER="dummy")[0].splitlines()[-3:]
    assert lines == [
        "(500, 500, 3) True 30.0",
        "(240, 320, 3) True 100.0",
        "(500, 500, 3) True 30.0",
    ]
    assert (tmp_path / "a.gif").stat().st_size > 1000


def test_what_cannot_be_filmed_says_why():
    simulator = make_simulator(envs.PendulumEnv, 0, render=True)
    simulator.reset(0)
    assert simulator.render() is None
    with pytest.raises(TdrlError, match="batch with no members"):
        make_simulator(stock_envs.Counters, 0, render=True)
