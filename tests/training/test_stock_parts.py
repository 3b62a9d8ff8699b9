"""TorchRL's collectors, buffers, losses and loggers in our loops, and parts of a user's own."""

import itertools
import logging
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import (
    DMControlEnv,
    DoubleToFloat,
    ExplorationType,
    GymEnv,
    MultiStepTransform,
    SerialEnv,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, LSTMModule, ValueOperator
from torchrl.objectives.value import GAE
from torchrl.record.loggers import CSVLogger

import tdrl
from tdrl.learners import EpochLearner
from tdrl.modules import DeterministicActor, Explorer, Policy
from tdrl.modules.networks.layers import evaluating
from tdrl.objectives import SACLoss
from tdrl.results import evaluate_run, export_policy
from tdrl.training import Rollouts, Run, RunConfig, train_off_policy, train_on_policy
from tests import stock_losses
from tests.helpers import differences, metrics
from tests.training.test_resume import Crash, crash_at

QUIET = {"video": False, "eval_episodes": 1, "log_every": 40, "checkpoint_every": 80}
DRIFT = QUIET | {"env": "tests.toys:Drift", "steps": 200, "num_envs": 2}


def config_for(run_dir, **settings):
    if (run_dir / "config.json").exists():
        return RunConfig.from_run(run_dir)
    return RunConfig(run_dir=run_dir, **DRIFT | settings)


def stock_run(run_dir, name="sac", make_buffer=None, mode="eager", make_env=None, **settings):
    with Run(config_for(run_dir, **settings)) as run:
        env = make_env() if make_env else run.make_env()
        inputs = env.observation_spec["observation"].shape[-1]
        actor, loss, updater = stock_losses.build(name, inputs, env.action_spec_unbatched)
        optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
        learner = tdrl.TracedLearner(loss, optimizer, updater, mode=mode)
        collector = Collector(env, actor, frames_per_batch=20, init_random_frames=40)
        if name == "ppo":
            estimator = GAE(gamma=0.9, lmbda=0.9, value_network=loss.critic_network, shifted=True)
            train_on_policy(
                run, collector, Rollouts(), EpochLearner(learner, estimator, 2, 10), actor
            )
            return learner, actor, None
        buffer = (make_buffer or uniform)()
        options = {"warmup": 40, "batch_size": 16, "updates_per_step": 0.2, "overlap": True}
        train_off_policy(run, collector, buffer, learner, actor, **options)
    return learner, actor, buffer


def uniform(kind=data.LazyTensorStorage, ndim=1, **options):
    storage = kind(150) if kind is data.ListStorage else kind(150, ndim=ndim)
    return data.TensorDictReplayBuffer(storage=storage, **options)


def prioritised():
    storage = data.LazyTensorStorage(150)
    return data.TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=storage)


@pytest.mark.slow
@pytest.mark.parametrize("name", stock_losses.NAMES)
def test_each_stock_loss_trains_compiled_on_a_stock_env_and_buffer(name, tmp_path):
    env = "CartPole-v1" if name == "dqn" else "Pendulum-v1"
    make_env = partial(GymEnv, env)
    if name == "crossq":  # its actor normalises by the batch
        make_env = partial(SerialEnv, 2, make_env)
    learner, actor, _ = stock_run(
        tmp_path, name, mode="compiled", make_env=make_env, env=env, steps=100
    )
    assert learner.mode == "compiled", learner.reason
    assert learner.updates == (20 if name == "ppo" else 12)
    observation = torch.randn(5, 4 if name == "dqn" else 3)
    with evaluating(actor), set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = actor(TensorDict(observation=observation, batch_size=5))["action"]
    expected = expected.argmax(-1) if name == "dqn" else expected
    np.testing.assert_allclose(tdrl.load_policy(tmp_path).act(observation), expected, atol=1e-5)


BUFFERS = {
    "uniform": uniform,
    "prioritised": prioritised,
    "on disk": partial(uniform, data.LazyMemmapStorage),
    "list": partial(uniform, data.ListStorage),
    "two dimensions": partial(uniform, ndim=2),
    "n-step": lambda: n_step_buffer(),
    "own generator": lambda: uniform(generator=torch.Generator().manual_seed(1)),
    "without replacement": lambda: uniform(
        sampler=data.SamplerWithoutReplacement(drop_last=True), batch_size=16
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*BUFFERS, "ppo"])
def test_stock_parts_resume_exactly_after_the_buffer_wraps(kind, tmp_path, monkeypatch):
    train = partial(stock_run, name="ppo" if kind == "ppo" else "sac", steps=240)
    train = partial(train, make_buffer=BUFFERS.get(kind))
    train(tmp_path / "whole")
    crash_at(monkeypatch, 190)
    with pytest.raises(Crash):
        train(tmp_path / "resumed")
    train(tmp_path / "resumed")
    assert differences(tmp_path / "resumed", tmp_path / "whole") == []
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "whole")


def test_a_stock_buffer_gets_each_step_once_and_the_losss_priorities(tmp_path):
    _, _, buffer = stock_run(tmp_path, make_buffer=prioritised, steps=120)
    assert len(buffer) == len(buffer[:]["observation"].unique()) == 120
    assert buffer.sample(500)["priority_weight"].unique().numel() > 20


def test_n_step_returns_that_would_mix_envs_are_refused(tmp_path):
    with pytest.raises(tdrl.TdrlError, match="ndim=2"):
        stock_run(tmp_path, make_buffer=lambda: uniform(transform=MultiStepTransform(3, 0.9)))


def n_step_buffer():
    return uniform(ndim=2, transform=MultiStepTransform(3, 0.9))


@pytest.mark.parametrize("where", ["buffer", "collector"])
def test_no_n_step_row_bootstraps_from_a_termination(where, tmp_path):
    with Run(config_for(tmp_path, steps=140)) as run:
        policy, in_buffer = plain_policy(run), where == "buffer"
        postproc = None if in_buffer else data.MultiStep(0.9, 3)
        source = Collector(run.make_env(), policy, frames_per_batch=20, postproc=postproc)
        buffer = n_step_buffer() if in_buffer else uniform()
        train_off_policy(run, source, buffer, Watching(), policy, warmup=0, batch_size=2)
    rows = buffer[:].reshape(-1)
    has_ended = rows["next", "observation"].abs() > 1
    assert rows["next", "terminated"].equal(has_ended)
    assert (rows["steps_to_next_obs"][has_ended[:, 0]] > 1).any()


class Watching:
    """The least that a learner can be."""

    def __init__(self):
        self.shapes = []

    def update(self, batch):
        self.shapes.append(tuple(batch.shape))
        batch["td_error"] = batch["next", "reward"].abs().squeeze(-1)
        return {"loss": torch.tensor(2.0)}


class Resumable(Watching):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Latest:
    """The least that a replay can be, with priorities."""

    errors = ()

    def extend(self, batch):
        self.rows = batch.reshape(-1).clone()

    def sample(self, batch_size):
        return self.rows[torch.randint(len(self.rows), (batch_size,))]

    def update_tensordict_priority(self, batch):
        self.errors += (torch.equal(batch["td_error"], batch["next", "reward"].abs()[:, 0]),)


def rollouts_of(env, policy):
    return (env.rollout(10, policy, break_when_any_done=False) for _ in itertools.count())


def plain_policy(run):
    return Policy(run.spaces, DeterministicActor(*run.spaces.specs(), (4,)))


def test_the_least_parts_train_and_what_they_lack_is_told_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tdrl")
    learner, replay = Watching(), Latest()
    with Run(config_for(tmp_path, steps=60)) as run:
        source = rollouts_of(run.make_env(), policy := plain_policy(run))
        assert isinstance(source, tdrl.Source) and isinstance(replay, tdrl.Replay)
        assert isinstance(learner, tdrl.Learner) and isinstance(uniform(), tdrl.Replay)
        options = {"warmup": 20, "batch_size": 3, "updates_per_step": 0.1}
        train_off_policy(run, source, replay, learner, policy, **options)
    assert learner.shapes == [(3,)] * 4 and replay.errors == (True,) * 4
    assert metrics(tmp_path)[-1]["train/loss"] == 2
    told = [
        "learner, a Watching, has no state",
        "replay, a Latest, has no state",
        "one update at a",
    ]
    told += ["generator cannot be saved", "not at random"]
    assert [caplog.text.count(words) for words in told] == [1] * 5


@pytest.mark.parametrize("lost", ["learner", "replay"])
def test_a_run_whose_checkpoint_lacks_a_part_is_not_resumed_but_can_be_started_from(lost, tmp_path):
    def train(config):
        with Run(config) as run:
            parts = (uniform(), Watching()) if lost == "learner" else (Latest(), Resumable())
            source = run.make_collector(policy := plain_policy(run), 10)
            train_off_policy(run, source, *parts, policy, warmup=0, batch_size=2)

    train(config_for(first := tmp_path / "first", steps=20))
    with pytest.raises(tdrl.TdrlError, match=f"The {lost}.*--init"):
        train(RunConfig.from_run(first, steps=40))
    train(config_for(tmp_path / "second", steps=20, init=first))


def test_a_source_that_runs_out_leaves_a_run_that_is_saved(tmp_path):
    with (
        pytest.raises(tdrl.TdrlError, match="ran out at step 40"),
        Run(config_for(tmp_path)) as run,
    ):
        policy = plain_policy(run)
        source = Collector(run.make_env(), policy, frames_per_batch=20, total_frames=40)
        train_off_policy(
            run, source, run.open_buffer(999), Watching(), policy, warmup=0, batch_size=2
        )
    assert len(tdrl.EpisodicBuffer.open(tmp_path)) == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [({"split_trajs": True}, "drop split_trajs"), ({"replay_buffer": uniform()}, "replay_buffer")],
)
def test_a_collector_that_reshapes_or_keeps_its_batches_is_refused(tmp_path, options, message):
    with pytest.raises(tdrl.TdrlError, match=message), Run(config_for(tmp_path / "run")) as run:
        policy = plain_policy(run)
        source = Collector(run.make_env(), policy, frames_per_batch=20, **options)
        train_off_policy(run, source, Latest(), Watching(), policy, warmup=0, batch_size=2)
    assert not (tmp_path / "run").exists()


class Clock(nn.Module):
    """Acts by the step that it is told, and by the actor's first bias."""

    def forward(self, actor, observation, is_init, step):
        return torch.full((len(observation), 1), step / 1000) + actor.net[0].bias[0]


class Nudging(Resumable):
    def __init__(self, actor):
        super().__init__()
        self.bias = nn.init.zeros_(actor.net[0].bias).detach()

    def update(self, batch):
        self.bias += 0.1


@pytest.mark.slow
def test_a_multi_sync_collector_follows_the_weights_the_step_and_a_resume(tmp_path, caplog):
    def train(config):
        with Run(config) as run:
            explorer = Explorer(plain_policy(run), Clock())
            learner = Nudging(explorer.policy.module.actor)
            envs = [partial(tdrl.make_env, DRIFT["env"], seed, num_envs=1) for seed in (1, 2)]
            source = MultiSyncCollector(envs, explorer, frames_per_batch=20, cat_results="stack")
            options = {"warmup": 20, "batch_size": 2, "updates_per_step": 0.05}
            train_off_policy(run, source, run.open_buffer(999), learner, explorer, **options)
        assert source.closed

    train(config_for(tmp_path, steps=60))
    train(RunConfig.from_run(tmp_path, steps=80))
    assert caplog.text.count("MultiSyncCollector cannot be saved") == 2
    actions, counts = tdrl.EpisodicBuffer.open(tmp_path)[:]["action"].unique(return_counts=True)
    assert actions[counts == 20].tolist() == pytest.approx([0.02, 0.14, 0.26])
    assert (counts == 1).sum() == 20  # those of the warm-up


@pytest.mark.slow
def test_a_recurrent_stock_policy_on_an_envs_own_keys_is_evaluated_and_exported(tmp_path):
    settings = {"env": "cartpole-swingup", "max_episode_steps": 8, "steps": 20}
    with Run(config_for(tmp_path, **settings)) as run:
        memory = LSTMModule(input_size=3, hidden_size=4, in_key="position", out_key="features")
        head = TensorDictModule(MLP(6, 1, num_cells=[]), ["features", "velocity"], ["action"])
        policy = TensorDictSequential(memory, head)
        env = TransformedEnv(DMControlEnv("cartpole", "swingup"), DoubleToFloat())
        source = Collector(env, policy, frames_per_batch=10, auto_register_policy_transforms=True)
        train_off_policy(run, source, uniform(), Watching(), policy, warmup=0, batch_size=2)
    result = tdrl.Result(tmp_path)
    assert evaluate_run(result, 2)["length"].value == 8
    export_policy(result.policy(), tmp_path / "policy.onnx")
    inputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_inputs()
    assert {"observation_position", "observation_velocity", "state"} <= {i.name for i in inputs}


@pytest.mark.slow
def test_a_torchrl_logger_gets_each_row_once_and_the_video(tmp_path, monkeypatch):
    def train(config):
        with Run(config, observers=[CSVLogger("trial", tmp_path / "logs")]) as run:
            policy = plain_policy(run)
            source = run.make_collector(policy, 10)
            train_off_policy(run, source, uniform(), Resumable(), policy, warmup=0, batch_size=2)

    settings = {"env": "Pendulum-v1", "max_episode_steps": 5, "video": True}
    crash_at(monkeypatch, 140)
    with pytest.raises(Crash):
        train(config_for(tmp_path / "run", **settings))
    train(config_for(tmp_path / "run"))
    logs = tmp_path / "logs" / "trial"
    logged = np.loadtxt(logs / "scalars" / "train" / "return.csv", delimiter=",").tolist()
    assert logged == [[row["step"], row["train/return"]] for row in metrics(tmp_path / "run")]
    assert len(logged) == 5 and "seed: 0" in next(logs.glob("texts/*")).read_text()
    assert torch.load(logs / "videos" / "eval" / "video_200.pt").shape[:3] == (1, 3, 3)


def test_a_buffer_that_prefetches_is_told_to_be_inexact(tmp_path, caplog):
    stock_run(tmp_path, make_buffer=lambda: uniform(prefetch=2, batch_size=16), steps=60)
    assert caplog.text.count("prefetches") == 1


def test_stock_networks_train_compiled_in_our_loss_and_are_saved_as_they_act(tmp_path):
    with Run(config_for(tmp_path, env="Pendulum-v1", steps=80)) as run:
        actor = stock_losses.build("sac", 3, run.spaces.action_spec()).actor
        critics = [ValueOperator(MLP(4, 1), ["observation", "action"]) for _ in range(2)]
        loss = SACLoss(actor, critics)
        learner = tdrl.TracedLearner(loss, torch.optim.Adam(loss.parameters(), 0.01))
        source = Collector(run.make_env(), actor, frames_per_batch=20)
        train_off_policy(run, source, uniform(), learner, actor, warmup=0, batch_size=8)
    assert learner.mode == "compiled", learner.reason
    observation = torch.randn(5, 3)
    trained = loss.actor.best_action(observation).detach()
    np.testing.assert_allclose(tdrl.load_policy(tmp_path).act(observation), trained, atol=1e-5)
