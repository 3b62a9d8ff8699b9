"""PPO and DQN from TorchRL's stock parts, eager, on a device. They call `turns` with the step."""

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data, envs, modules, objectives
from torchrl.collectors import Collector

from tests.benchmarks.batches import PendulumEnv
from tests.benchmarks.cases import Pictures
from tests.benchmarks.contenders import shared

AS_GIVEN = {"auto_register_policy_transforms": False}


def step_on(terms, optimizer):
    sum(value for name, value in terms.items() if name.startswith("loss")).backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 10)
    optimizer.step()
    optimizer.zero_grad()


def ppo(case, turns, device):
    """On a batch of pendulums that lives on the device."""
    s = shared(case)
    mean, value = (modules.MLP(3, 1, num_cells=s.hidden) for _ in range(2))
    net = nn.Sequential(mean, AddStateIndependentNormalScale(1))
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.IndependentNormal,
        return_log_prob=True,
    ).to(device)
    critic = modules.ValueOperator(value).to(device)
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=True).to(device)
    advantages = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=device)
    optimizer, steps = torch.optim.Adam(loss.parameters(), s.lr), s.num_envs * s.steps_per_batch
    env = PendulumEnv(s.num_envs, device=device)
    for number, rollout in enumerate(Collector(env, actor, frames_per_batch=steps, **AS_GIVEN), 1):
        with torch.no_grad():
            rows = advantages(rollout).exclude("next", "collector").reshape(-1)
        for _ in range(s.epochs):
            for chosen in torch.randperm(steps, device=device).split(s.batch_size):
                step_on(loss(rows[chosen]), optimizer)
        turns(number * steps)


def dqn(case, turns, device):
    """On pictures, with the network of Mnih et al. 2015 and a buffer on the device."""
    s, env = shared(case), envs.GymWrapper(Pictures(), categorical_action_encoding=True)
    layers = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
    net = nn.Sequential(
        modules.ConvNet(4, activation_class=nn.ReLU, **layers),
        modules.MLP(3136, 6, num_cells=[512], activation_class=nn.ReLU),
    )
    values = TensorDictSequential(
        TensorDictModule(lambda pictures: pictures / 255, ["observation"], ["scaled"]),
        modules.QValueActor(net, in_keys=["scaled"], spec=env.action_spec),
    ).to(device)
    greedy = modules.EGreedyModule(env.action_spec.to(device), 0.1, 0.1, device=device)
    loss = objectives.DQNLoss(values, action_space="categorical")
    updater = objectives.HardUpdate(loss, value_network_update_interval=10_000)
    optimizer = torch.optim.Adam(loss.parameters(), s.lr)
    storage = data.LazyTensorStorage(s.capacity, device=device)
    buffer = data.TensorDictReplayBuffer(storage=storage, batch_size=s.batch_size)
    options = {"frames_per_batch": s.steps_per_batch, "policy_device": device, "env_device": "cpu"}
    collector = Collector(env, TensorDictSequential(values, greedy), **options, **AS_GIVEN)
    for number, batch in enumerate(collector, 1):
        buffer.extend(batch.exclude("scaled"))
        if (step := number * s.steps_per_batch) > s.warmup:
            for _ in range(round(s.steps_per_batch * s.updates_per_step)):
                step_on(loss(buffer.sample()), optimizer)
                updater.step()
        turns(step)
