import torch
from tensordict import TensorDict
from torch import nn

import tdrl

BRIEF = {"env": "Pendulum-v1", "steps": 400, "eval_episodes": 1, "video": False}

actor = nn.Sequential(nn.Linear(3, 64), nn.GELU(), nn.Linear(64, 2))  # a mean and a log deviation
result = tdrl.train("sac", actor=actor, warmup=200, **BRIEF)
print(tdrl.load_policy(result).act([1.0, 0.0, 0.0]))

from dataclasses import dataclass
from typing import ClassVar

from tdrl.algorithms import TD3Config
from tdrl.objectives import TD3Loss


class GentleLoss(TD3Loss):
    """TD3 with a penalty on large actions."""

    def __init__(self, actor, critic, effort, **options):
        super().__init__(actor, critic, **options)
        self.effort = effort

    def forward(self, batch):
        terms = super().forward(batch)
        with self.actor_params.to_module(self.actor):
            size = self.actor(batch["observation"]).square().mean()
        terms["loss_actor"] = terms["loss_actor"] + self.effort * size
        return terms.set("action_size", size)


class BangBang(nn.Module):
    """One time in five, each env takes an extreme action."""

    def forward(self, actor, observation, is_init, step):
        action = actor.best_unit_action(observation)
        jumps = torch.rand_like(action[:, :1]) < 0.2
        return actor.bounds.from_unit(torch.randn_like(action).sign().where(jumps, action))


@dataclass(frozen=True, kw_only=True)
class GentleConfig(TD3Config):
    algorithm: ClassVar[str] = "gentle-td3"

    effort: float = 0.1
    """The weight of the penalty on actions."""

    def make_agent(self, plan):
        actor = self.actor(plan)
        loss = GentleLoss(actor, self.critic(plan), self.effort, **self.smoothing())
        return self.assemble(plan, actor, loss, BangBang(), **self.delays())


result = tdrl.train(GentleConfig(effort=0.5, warmup=200, **BRIEF))
print(result.last("train/action_size"))

from torchrl.record.loggers import CSVLogger


class Saturation(tdrl.Observer):
    """Logs how often the torque is near its limit, and stops once that has happened 20 times."""

    count = 0

    def on_batch(self, run, batch):
        near = batch["action"].abs() > 1.8
        run.metrics.record({"train/saturation": near.float().mean()})
        self.count += int(near.sum())
        if self.count >= 20:
            run.stop()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


result = tdrl.train("sac", observers=[Saturation(), CSVLogger("trial", "logs")], **BRIEF)
print(result.step, result.last("train/saturation"))

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from tensordict.nn import TensorDictSequential

from tdrl.training import Run, RunConfig, train_off_policy


class Anneal(tdrl.Observer):
    def on_batch(self, run, batch):
        greedy.step(batch.numel())  # as in TorchRL, stepping an exploration module is up to you


with Run(RunConfig(**BRIEF | {"env": "CartPole-v1"}), observers=[Anneal()]) as run:
    env = GymEnv("CartPole-v1")
    network = QValueActor(MLP(4, 2, num_cells=[64]), spec=env.action_spec)
    greedy = EGreedyModule(env.action_spec, annealing_num_steps=400)
    policy = TensorDictSequential(network, greedy)

    loss = DQNLoss(network, delay_value=True)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    learner = tdrl.TracedLearner(loss, optimizer, SoftUpdate(loss, tau=0.01))
    storage = LazyTensorStorage(1000)
    buffer = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage)
    collector = Collector(env, policy, frames_per_batch=20, init_random_frames=100)
    train_off_policy(run, collector, buffer, learner, policy, warmup=100, batch_size=32)

from tdrl.modules import DistributionSampling, Explorer, NormalActor, Policy

with Run(RunConfig(**BRIEF)) as run:
    actor = NormalActor(*run.spaces.specs())
    explorer = Explorer(Policy(run.spaces, actor), DistributionSampling())
    optimizer = torch.optim.SGD(actor.parameters(), 1e-3, momentum=0.9)
    collector = run.make_collector(explorer, steps_per_batch=25)
    run.register("explorer", explorer)
    run.register("optimizer", optimizer)

    run.begin(explorer, source=collector)
    batches = iter(collector)
    while not run.done:
        run.share_policy()  # with workers, if there are any
        batch = run.collect(batches)
        log_prob = actor.distribution(batch["observation"]).log_prob(batch["sample"])
        reward = batch["next", "reward"].squeeze(-1)
        optimizer.zero_grad()
        (-log_prob * (reward - reward.mean())).mean().backward()
        optimizer.step()
        run.advance(batch)
    run.finish()

from torchrl.envs import RewardSum, TransformedEnv

from tdrl.modules import Critic, GaussianActor, PolicySampling
from tdrl.objectives import SACLoss

base = tdrl.make_env("Pendulum-v1", seed=0)
env = TransformedEnv(base, RewardSum())
actor = GaussianActor(*base.spaces.specs(), hidden=(64, 64))
loss = SACLoss(actor, Critic(*base.spaces.specs(), hidden=(64, 64)))
loss.make_value_estimator(gamma=0.98)
optimizer, updater = torch.optim.Adam(loss.parameters()), SoftUpdate(loss, tau=0.01)

explorer = Explorer(Policy(base.spaces, actor), PolicySampling())
with tdrl.EpisodicBuffer("data", capacity=10_000, batch_size=64, drop=["is_init"]) as buffer:
    for batch in Collector(env, explorer, frames_per_batch=100, total_frames=400):
        buffer.extend(batch)
        terms = loss(buffer.sample())
        optimizer.zero_grad()
        sum(value for name, value in terms.items() if name.startswith("loss")).backward()
        optimizer.step()
        updater.step()
    print(buffer.episodes().returns)
