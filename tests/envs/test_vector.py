"""Gymnasium's vector envs, EnvPool and teams of agents, stepped as they are given."""

import gc
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, check_env_specs

from tdrl import EpisodicBuffer, TdrlError, load_policy, make_env
from tdrl.algorithms import PPOConfig, SACConfig
from tdrl.collectors import make_collector
from tdrl.envs import GymVectorEnv, evaluate
from tdrl.envs.simulators.mujoco_setup import import_suite
from tdrl.objectives import Advantages
from tdrl.observers.metrics import MetricsLog
from tdrl.observers.tracking import EpisodeTracker
from tests import toys
from tests.envs.test_native import SHORT, collect, singles
from tests.helpers import metrics, resume, same, small_run
from tests.own_envs import Guess

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Plain(VectorEnv):
    """The envs of `singles` as arrays that it overwrites. It cannot reset only some of them."""

    single_observation_space = toys.Counter.observation_space
    single_action_space = toys.Counter.action_space

    def __init__(self, num_envs=4, mode=NEXT):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode}
        self.counts = np.stack(np.broadcast_arrays(np.arange(num_envs), -1.0, 0), 1)
        self.over = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        return self.begin(np.ones(self.num_envs, bool)), {}

    def begin(self, chosen):
        self.counts[:, 1] += chosen
        self.counts[:, 2] *= ~chosen
        self.over &= ~chosen
        return self.counts

    def step(self, actions):
        mode, info = self.metadata["autoreset_mode"], {}
        assert actions.shape == (self.num_envs, 1) and (mode is NEXT or not self.over.any())
        self.counts[:, 2] += 1
        index, _, step = self.begin(self.over).T.copy()
        self.over = step == 2 + index % 3
        flags = self.over & (index % 2 == 0), self.over & (index % 2 == 1)
        if mode is SAME:
            info["final_obs"] = self.counts.copy()
            self.begin(self.over)
        return self.counts, step, *flags, info


class Masked(Plain):
    def reset(self, *, seed=None, options=None):
        return self.begin((options or {}).get("reset_mask", np.ones(self.num_envs, bool))), {}


def wrapped_loop(count, mode):
    return VectorWrapper(SyncVectorEnv([singles(count)] * count, autoreset_mode=mode))


def by_loop(count, steps=14, **options):
    return collect(make_env(singles(count), num_envs=count, costs=0, **options), steps)


@pytest.mark.parametrize("kind", [Masked, wrapped_loop])
@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=8)
@given(st.sampled_from([5, 1]), st.integers(1, 3), st.sampled_from([None, 3]), st.booleans())
def test_each_mode_gives_the_steps_of_single_envs(kind, mode, count, repeat, limit, penalty):
    options = {"action_repeat": repeat, "max_episode_steps": limit}
    options["reset_cost"] = 10 if penalty and limit else None
    expected, found = by_loop(count, **options), collect(make_env(kind(count, mode), **options))
    if repeat > 1 or options["reset_cost"]:  # an env may then begin an episode that is not played
        for steps in (expected, found):
            steps["observation"][..., 1] = steps["next", "observation"][..., 1] = 0
    assert same(expected, found)


def test_same_step_mode_needs_no_mask():
    assert same(by_loop(5), collect(make_env(Plain(5, SAME))))
    with pytest.raises(TdrlError, match="reset_mask"):
        make_env(Plain(5, SAME), action_repeat=2)


def test_steps_spent_on_resets_are_marked_and_teach_nothing(tmp_path):
    env, expected = make_env(Plain(5)), by_loop(5, 30)
    found = collect(env, 30)
    spent = found["is_autoreset"][..., 0]
    for own, loop, skipped in zip(found, expected, spent, strict=True):
        assert skipped.any() and same(loop[: int((~skipped).sum())], own[~skipped])
    buffer = EpisodicBuffer(tmp_path, drop=["is_init"])
    rows = buffer[buffer.extend(found)]
    assert len(buffer) == (~spent).sum() and rows["observation"].equal(found["observation"][~spent])
    advantage = Advantages(torch.nn.Linear(3, 1))(found.clone())["advantage"][..., 0]
    assert not advantage[spent].any() and advantage[~spent].std(correction=0) == pytest.approx(1)
    results = evaluate(make_env(Plain(3)), lambda td: td.set("action", torch.zeros(3, 1)), 9)
    assert (results["length"], results["return"]) == (3, pytest.approx((3 + 6 + 10) / 3))


@settings(max_examples=10)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=4))
def test_episodes_are_added_up_across_batches(tmp_path_factory, lengths):
    steps, log = (
        collect(make_env(Plain(5)), sum(lengths)),
        MetricsLog(tmp_path_factory.mktemp("m") / "m"),
    )
    tracker = EpisodeTracker(log, 0, list)
    for batch in steps.split(lengths, 1):
        tracker.count(batch)
    ended = steps["next", "done"] & ~steps["is_autoreset"]
    played = steps["next", "observation"][..., 2:][ended].double()
    row = log.write_row(0) or {}
    assert row.get("train/length") == (played.mean().item() if len(played) else None)
    assert row.get("train/return", 0) * len(played) == pytest.approx(
        (played * (played + 1) / 2).sum()
    )


@pytest.mark.parametrize("view", ["nested", "both"])
def test_final_observations_of_any_space_are_kept(view):
    def steps(mode):
        members = [partial(Guess, view)] * 3
        return collect(make_env(VectorWrapper(SyncVectorEnv(members, autoreset_mode=mode)), 0))

    same_step = steps(SAME)
    assert same(steps(DISABLED), same_step) and (same_step["next", "cost"] == 0.5).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_masks_in_info_follow_each_envs_state(mode):
    members = [partial(gymnasium.make, "Taxi-v4", max_episode_steps=n) for n in (3, 4)]
    steps = collect(make_env(VectorWrapper(SyncVectorEnv(members, autoreset_mode=mode))))
    taxi = members[0]().unwrapped
    for entries in (*steps.reshape(-1), *steps["next"].reshape(-1)):
        expected = taxi.action_mask(int(entries["observation"].argmax()))
        assert entries["action_mask"].tolist() == (expected == 1).tolist()


@pytest.mark.parametrize("normalize", [False, True])
def test_gymnasiums_own_batch_and_wrappers_are_stepped_as_given(normalize):
    batch = gymnasium.make_vec("CartPole-v1", 6)
    batch.tau = 0.01
    env = wrappers.TransformReward(wrappers.RecordEpisodeStatistics(batch), lambda r: 3 * r)
    steps = collect(make_env(wrappers.NormalizeObservation(env) if normalize else env), 60)
    assert ("is_autoreset" in steps) == normalize and steps["next", "terminated"].sum() > 6
    if normalize:
        steps = steps[~steps["is_autoreset"][..., 0]]
    else:
        before, after = steps["observation"], steps["next", "observation"]
        torch.testing.assert_close(after[..., 0], before[..., 0] + 0.01 * before[..., 1])
        assert (after[steps["next", "terminated"][..., 0]][:, 2].abs() > 0.2).all()
        assert before[steps["is_init"][..., 0]].abs().max() <= 0.05
    assert (steps["next", "reward"] == 3).all()


@pytest.mark.parametrize("kind", [Plain, Masked])
def test_python_work_does_not_grow_with_the_batch(kind, tmp_path):
    def calls(count):
        env, seen = make_env(kind(count)), []
        tracker = EpisodeTracker(MetricsLog(tmp_path / "m"), 0, list)
        tracker.count(collect(env))
        gc.collect()  # or the finalisers of earlier tests' objects would be counted
        sys.setprofile(lambda *_: seen.append(1))
        try:
            tracker.count(collect(env))
        finally:
            sys.setprofile(None)
        return len(seen)

    assert calls(3000) < 1.02 * calls(6)


def test_a_large_batch_is_stored_as_its_episodes(tmp_path):
    env, buffer = make_env(Masked(100)), EpisodicBuffer(tmp_path, drop=["is_init"])
    batches = iter(make_collector(env, None, 1))
    for _ in range(9):
        batch = next(batches).select("observation", "action", "next")
        assert same(batch.reshape(-1).select("observation", "action"), buffer[buffer.extend(batch)])
    for episode in buffer.episodes():
        assert episode["next", "observation"][:, 2].tolist() == list(range(1, len(episode) + 1))


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_it_trains_and_resumes_with_new_episodes(algorithm, tmp_path, caplog):
    options = SHORT if algorithm == "sac" else SHORT | {"record": True, "batch_size": 8}
    small_run(algorithm, tmp_path, env=f"{__name__}:Plain", eval_episodes=3, **options)
    assert metrics(tmp_path)[-1]["eval/length"] == 3
    resume(algorithm, tmp_path, steps=80)
    assert "4 of 4 envs" in caplog.text and "episodes restart" in caplog.text
    steps = EpisodicBuffer.open(tmp_path)[:]
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 0, 1])).all()


def test_a_wrapped_batch_in_other_processes_trains(tmp_path):
    env = wrappers.TransformReward(AsyncVectorEnv([toys.Counter] * 2, context="fork"), np.negative)
    small_run("sac", tmp_path, env=env, **SHORT)
    assert metrics(tmp_path)[-1]["eval/return"] == metrics(tmp_path)[-1]["train/return"] == -15


def test_ataris_batch_trains_as_given(tmp_path):
    env = gymnasium.make_vec("ale_py:ALE/Pong-v5", 2, max_num_frames_per_episode=80)
    small_run("dqn", tmp_path, env=env, **SHORT | {"batch_size": 4, "capacity": 1000, "warmup": 40})
    steps = EpisodicBuffer.open(tmp_path)[:]
    assert steps["pixels"].shape[1:] == (4, 84, 84) and steps["next", "truncated"].any()
    assert steps["next", "pixels"][:, :3].equal(steps["pixels"][:, 1:])


@pytest.mark.parametrize("name", ["finger-turn_easy", "humanoid-run_pure_state", "Hopper-v5"])
def test_envpool_has_the_usual_layout(name):
    pytest.importorskip("envpool")
    env = make_env(name, 0, num_envs=2, simulator="envpool", max_episode_steps=3)
    assert isinstance(env, GymVectorEnv) and env.spaces == make_env(name).spaces
    check_env_specs(env)


def test_envpool_keeps_final_observations_as_the_usual_simulator_does():
    pytest.importorskip("envpool")
    steps = collect(make_env("Hopper-v5", 0, num_envs=3, simulator="envpool"), 300)
    ended, begun = steps["next", "terminated"][..., 0], steps["is_init"][..., 0]
    height, angle = steps["next", "observation"][..., :2].unbind(-1)
    assert ended.any(1).all() and ended.equal((height <= 0.7) | (angle.abs() >= 0.2))
    assert (steps["observation"][begun][:, 0] - 1.25).abs().max() <= 0.005


def test_envpools_steps_are_dm_controls():
    pytest.importorskip("envpool")
    env = make_env("cartpole-swingup", 0, num_envs=2, action_repeat=2, simulator="envpool")
    steps = env.rollout(502, break_when_any_done=False)[1]
    assert steps["next", "truncated"].nonzero()[:, 0].tolist() == [499]
    assert not steps["next", "terminated"].any()
    usual = import_suite().load("cartpole", "swingup")
    for step in steps[[0, 250, 499, 500]]:
        place, cos, sin, *speeds = step["observation"].tolist()
        usual.reset()
        with usual.physics.reset_context():
            usual.physics.set_state(np.array([place, np.arctan2(sin, cos), *speeds]))
        frames = [usual.step(step["action"].numpy()) for _ in range(2)]
        seen = np.concatenate([*frames[-1].observation.values()])
        assert step["next", "observation"].numpy() == pytest.approx(seen, abs=1e-5)
        assert step["next", "reward"].item() == pytest.approx(sum(f.reward for f in frames), 1e-3)


def test_a_policy_moves_between_the_simulators(tmp_path):
    pytest.importorskip("envpool")
    options = {"simulator": "envpool", "max_episode_steps": 20, "num_envs": 3}
    small_run("sac", tmp_path, env="cartpole-balance", **options, **SHORT)
    policy = load_policy(resume("sac", tmp_path, steps=96))
    usual = evaluate(
        make_env("cartpole-balance", 0, action_repeat=2, max_episode_steps=20), policy, 2
    )
    assert usual["return"] == pytest.approx(metrics(tmp_path)[-1]["eval/return"], rel=0.05)
    with pytest.raises(TdrlError, match="EnvPool has no"):
        make_env("SafetyPointGoal1-v0", simulator="envpool")
    with pytest.raises(TdrlError, match="no --env-kwargs"):
        make_env("Hopper-v5", simulator="envpool", kwargs={"frame_skip": 2})


class Pairs(EnvBase):
    """A batch in VMAS's layout. Each of two agents is paid for naming its own observation."""

    def __init__(self):
        super().__init__(batch_size=(16,))
        for kind, key in (("observation",) * 2, ("action",) * 2, ("reward",) * 2):
            spec = Bounded(-1, 1, (16, 2, 1)) if kind == "action" else Unbounded((16, 2, 1))
            team = Composite({key: spec}, shape=(16, 2))
            setattr(self, f"full_{kind}_spec", Composite(agents=team, shape=(16,)))

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **_):
        team = TensorDict({"observation": torch.rand(16, 2, 1) * 2 - 1}, (16, 2))
        return TensorDict({"agents": team}, (16,))

    def _step(self, tensordict):
        team = tensordict["agents"].select("observation")
        team["reward"] = -(tensordict["agents", "action"] - team["observation"]).abs()
        return TensorDict({"agents": team, "done": torch.ones(16, 1, dtype=torch.bool)}, (16,))


def test_a_batch_of_teams_is_learned(tmp_path):
    check_env_specs(make_env(Pairs))
    steps = collect(make_env(Pairs, reset_cost=10, max_episode_steps=3), 3)["next"]
    assert (steps["reward"] <= -10).all() and steps["done"][0, :, 0].tolist() == [0, 0, 1]
    options = {"steps_per_batch": 8, "lr": 0.01, "learner": "eager", "eval_episodes": 16}
    small_run("ppo", tmp_path, env=Pairs, steps=768, epochs=4, **options)
    assert metrics(tmp_path)[-1]["eval/return"] > -0.5  # standing still returns -1


def test_fast_scales_with_the_number_of_envs():
    spaces = make_env("Pendulum-v1").spaces

    def resolved(kind, *names, **given):
        config = kind(env="Pendulum-v1", **given).resolved(spaces)
        return [getattr(config, name) for name in names]

    ppo = partial(resolved, PPOConfig, "steps_per_batch", "batch_size", "epochs", "steps")
    assert ppo() == ppo(num_envs=64) == [128, 128, 10, 1_000_000]
    assert ppo(num_envs=4096) == [16, 2048, 4, 6_553_600]
    assert ppo(num_envs=4096, steps_per_batch=128, epochs=10, steps=5) == [128, 16384, 10, 5]
    assert ppo(num_envs=4096, preset="paper") == [2048, 64, 10, 1_000_000]
    sac = partial(resolved, SACConfig, "batch_size", "updates_per_step", "warmup", "capacity")
    assert sac() == sac(num_envs=64) == [128, 1, 2000, 1_000_000]
    assert sac(num_envs=4096) == [1024, 1 / 256, 40_960, 5_120_000]


class Limited(Pairs):
    """Ends after 3 steps as `VmasEnv(max_steps=3)` does. Then env 0 has also solved its task."""

    def __init__(self):
        super().__init__()
        steps = torch.zeros(16)
        scenario = SimpleNamespace(done=lambda: (steps == 3) & (torch.arange(16) == 0))
        self._env = SimpleNamespace(max_steps=3, steps=steps, scenario=scenario)

    def _reset(self, tensordict, **_):
        self._env.steps.zero_()
        return super()._reset(tensordict)

    def _step(self, tensordict):
        done = (self._env.steps.add_(1) >= 3)[:, None]
        return super()._step(tensordict).update({"done": done, "terminated": done.clone()})


def test_the_time_limit_of_vmas_is_no_termination():
    steps = collect(make_env(Limited), 6)["next"]
    assert steps["done"][..., 0].tolist() == [[0, 0, 1] * 2] * 16
    assert steps["terminated"][..., 0].tolist() == [[0, 0, 1] * 2] + [[0] * 6] * 15
    assert steps["truncated"][1:, 2].all() and not steps["agent_terminated"][1:].any()
