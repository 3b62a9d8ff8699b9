"""Batches that declare no autoreset mode, and those like Isaac Lab's and Stable-Baselines3's."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from tdrl import EpisodicBuffer, TdrlError, make_env
from tdrl.cli import main
from tdrl.envs import evaluate
from tdrl.objectives import Advantages
from tests import toys
from tests.envs.test_native import SHORT, collect, singles
from tests.envs.test_vector import NEXT, SAME, Masked, Plain, by_loop
from tests.helpers import metrics, resume, same, small_run
from tests.observers.test_info import EXPECTED, Counting
from tests.own_envs import Guess


def undeclared(kind, mode, final="final_observation"):
    """`Plain` or `Masked` with no `autoreset_mode`, and with the keys of Gymnasium 0.29."""

    class Undeclared(kind):
        def step(self, actions):
            self.metadata = {"autoreset_mode": mode}
            *outcome, info = super().step(actions)
            self.metadata, ended = {}, outcome[2] | outcome[3]
            if not (final and info and ended.any()):
                return *outcome, {}
            rows, infos = np.full((2, self.num_envs), None)
            for index in np.flatnonzero(ended):
                rows[index], infos[index] = info["final_obs"][index], {"is_success": index == 1}
            return *outcome, {final: rows, "final_info": infos}

    env = Undeclared(5)
    env.metadata = {}
    return env


@pytest.mark.parametrize("kind", [Plain, Masked])
@pytest.mark.parametrize("final", ["final_observation", "final_obs"])
def test_a_final_observation_shows_an_undeclared_reset_in_the_same_step(kind, final):
    env = make_env(undeclared(kind, SAME, final))
    found = collect(env)
    assert same(by_loop(5), found) and not found["is_autoreset"].any()
    assert found["next", "observation"][1, :6, 2].tolist() == [1, 2, 3, 1, 2, 3]
    assert evaluate(env, env.rand_action, 5)["success"] == 0.2


def test_an_undeclared_mode_is_next_step_until_a_reward_shows_otherwise():
    assert same(collect(make_env(Plain(5))), collect(make_env(undeclared(Plain, NEXT))))
    with pytest.raises(TdrlError, match=r"AutoresetMode\.SAME_STEP"):
        collect(make_env(undeclared(Plain, SAME, final=None)))


def test_an_undeclared_reset_in_the_same_step_is_refused_though_all_end_at_once():
    def alone(mode):
        env = undeclared(Plain, mode, final=None)
        Plain.__init__(env, 1)
        env.metadata = {}
        return make_env(env)

    assert collect(alone(NEXT))["next", "observation"][0, :4, 2].tolist() == [1, 2, 1, 2]
    with pytest.raises(TdrlError, match=r"AutoresetMode\.SAME_STEP"):
        collect(alone(SAME))


def test_make_env_takes_numpys_numbers():
    numbers = {"seed": 1, "num_envs": 2, "action_repeat": 2, "max_episode_steps": 6}
    plain, numpys = (
        make_env("Pendulum-v1", **{name: kind(value) for name, value in numbers.items()})
        for kind in (int, np.int64)
    )
    for _ in range(2):
        assert same(plain.reset(), numpys.reset())
        plain.set_seed(3), numpys.set_seed(np.int64(3))


class Charging(Plain):
    def step(self, actions):
        return *super().step(actions)[:4], {"cost": np.full(self.num_envs, 0.5)}


def test_a_vector_envs_costs_are_declared_or_refused():
    with pytest.raises(TdrlError, match="num_costs"):
        collect(make_env(Charging(mode=NEXT)))
    kept, ignored = Charging(), Charging()
    kept.num_costs, ignored.num_costs = 1, 0
    assert (collect(make_env(kept), 2)["next", "cost"] == 0.5).all()
    assert "cost" not in collect(make_env(ignored))["next"]


class Lab(gymnasium.Env):
    """`Plain` as Isaac Lab would have it: tensors in a dict, and no final observation."""

    def __init__(self, num_envs=4, resets=True):
        self.num_envs, self.resets = num_envs, resets
        groups = {"policy": toys.Counter.observation_space, "critic": spaces.Box(0, 9, (1,))}
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = toys.Counter.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.counts = torch.zeros(num_envs, 3)
        self.counts[:, 0], self.counts[:, 1] = torch.arange(num_envs), -1

    def reset(self, *, seed=None, options=None):
        return self.begin(torch.ones(self.num_envs, dtype=torch.bool)), {}

    def begin(self, chosen):
        self.counts[:, 1] += chosen
        self.counts[:, 2] *= ~chosen
        return {"policy": self.counts, "critic": self.counts[:, 2:]}

    def step(self, actions):
        assert torch.is_tensor(actions) and actions.shape == (self.num_envs, 1)
        self.counts[:, 2] += 1
        index, _, step = self.counts.T.clone()
        over, even = step >= 2 + index % 3, index % 2 == 0
        return self.begin(over & self.resets), step, over & even, over & ~even, {"log": {"a": 1}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("count", "length"), [(1, 4), (4, 1), (4, 5), (100, 1), (100, 4)])
def test_only_true_steps_of_a_batch_with_no_final_observation_are_stored(count, length, tmp_path):
    env = make_env(gymnasium.wrappers.OrderEnforcing(Lab(count)), privileged=["critic"])
    steps, buffer = collect(env, 24), EpisodicBuffer(tmp_path, drop=["is_init"])
    for batch in steps.split(length, 1):
        buffer.extend(batch)
    expected = 0
    for index in range(count):
        expected += 24 - index % 2 * 24 // (2 + index % 3)
    assert len(buffer) == expected
    for episode in buffer.episodes():
        index, after = int(episode["observation"][0, 0]), episode["next"]
        last = 1 + index % 3
        clocks = [*range(1, last + 1), *[last] * (index % 2 == 0)]  # a termination repeats it
        assert after["observation"][:, 2].tolist() == clocks
        assert after["reward"][:, 0].tolist() == list(range(1, len(clocks) + 1))
        assert after["truncated" if index % 2 else "terminated"][-1]


def test_advantages_bootstrap_from_the_last_observation_that_is_known():
    steps = collect(make_env(Lab(2), privileged=["critic"]), 3)[1]
    critic = torch.nn.Linear(3, 1, bias=False)
    critic.weight.data = torch.tensor([[0.0, 0, 10]])
    found = Advantages(critic, 1, 1, normalize=False)(steps)
    assert found["value_target"][:, 0].tolist() == [1 + 2 + 20, 2 + 20, 20]
    assert found["advantage"][2] == 0


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_batch_like_isaac_labs_trains_with_whole_returns(algorithm, tmp_path, capsys):
    options = SHORT if algorithm == "sac" else SHORT | {"batch_size": 8}
    small_run(algorithm, tmp_path, env=f"{__name__}:Lab", eval_episodes=4, **options)
    row = metrics(tmp_path)[-1]
    assert row["eval/return"] == (3 + 6 + 10 + 3) / 4
    assert row["train/return"] == pytest.approx((6 * 3 + 4 * 6 + 3 * 10 + 6 * 3) / 19)
    resume(algorithm, tmp_path, steps=80)
    main(["eval", str(tmp_path)])
    assert "return" in capsys.readouterr().out.lower()


def test_what_cannot_do_without_final_observations_is_refused(tmp_path):
    with pytest.raises(TdrlError, match="does not seem to reset itself"):
        collect(make_env(Lab(resets=False)))
    with pytest.raises(TdrlError, match="final_obs"):
        small_run("mbpo", tmp_path, env=Lab, **SHORT)


VEC_ENVS = {
    "loop": DummyVecEnv,
    "wrapped": lambda members: VecMonitor(DummyVecEnv(members)),
    "processes": partial(SubprocVecEnv, start_method="fork"),
}


def members(count):
    make = singles(count)
    return [partial(lambda env: env, make()) for _ in range(count)]


@pytest.mark.parametrize("kind", VEC_ENVS)
def test_a_vec_env_gives_the_steps_of_single_envs(kind):
    env = make_env(VEC_ENVS[kind](members(5)), costs=0)
    assert same(by_loop(5), collect(env))
    env.close()


@pytest.mark.parametrize("kind", ["wrapped", "processes"])
def test_a_vec_env_has_its_costs_masks_and_info(kind):
    made = [
        make_env(VEC_ENVS[kind]([member] * 2), 0, info=info)
        for member, info in [
            (partial(Guess, "both"), ()),
            (partial(gymnasium.make, "Taxi-v4", max_episode_steps=3), ()),
            (Counting, ("t", "parts.late")),
        ]
    ]
    assert (collect(made[0])["next", "cost"] == 0.5).all()
    steps, taxi = collect(made[1]), gymnasium.make("Taxi-v4").unwrapped
    for entries in (*steps.reshape(-1), *steps["next"].reshape(-1)):
        expected = taxi.action_mask(int(entries["observation"].argmax()))
        assert entries["action_mask"].tolist() == (expected == 1).tolist()
    results = evaluate(made[2], made[2].rand_action, 4)
    assert {name: results[name] for name in EXPECTED} == EXPECTED
    for env in made:
        env.close()


@pytest.mark.parametrize("kind", VEC_ENVS)
@pytest.mark.parametrize("as_instance", [False, True])
def test_a_vec_env_trains(kind, as_instance, tmp_path):
    def factory():
        return VEC_ENVS[kind](members(3))

    small_run("sac", tmp_path, env=factory() if as_instance else factory, eval_episodes=3, **SHORT)
    assert metrics(tmp_path)[-1]["eval/return"] == pytest.approx((3 + 6 + 10) / 3)
    steps = EpisodicBuffer.open(tmp_path)[:]
    assert len(steps) == 48 and steps["observation"][:, 0].unique().tolist() == [0, 1, 2]
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 0, 1])).all()
