"""TorchRL's ten usual losses, built from stock parts as its own examples build them."""

from typing import NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    InteractionType,
    NormalParamExtractor,
    TensorDictModule,
)
from tensordict.nn import TensorDictSequential as Chain
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, OneHot
from torchrl.modules import (
    MLP,
    BatchRenorm1d,
    ProbabilisticActor,
    QValueActor,
    TanhModule,
    TanhNormal,
    ValueOperator,
)

NAMES = ("sac", "td3", "ddpg", "tqc", "redq", "crossq", "cql", "iql", "dqn", "ppo")


class Stock(NamedTuple):
    actor: nn.Module
    loss: objectives.LossModule
    updater: objectives.TargetNetUpdater | None


def build(name, observations=3, spec=None, hidden=(16, 16)):
    """The named loss. `spec` is the action's: `Bounded`, or `OneHot` for DQN."""
    if spec is None:
        spec = OneHot(2) if name == "dqn" else Bounded(-2, 2, (2,))
    actions = spec.shape[-1]

    def mlp(inputs, outputs, activation=nn.ReLU):
        options = {"num_cells": list(hidden), "activation_class": activation}
        if name == "crossq":
            norms = [{"num_features": width, "warmup_steps": 5} for width in hidden]
            options |= {"norm_class": BatchRenorm1d, "norm_kwargs": norms}
        return MLP(inputs, outputs, **options)

    def stochastic(net):
        return ProbabilisticActor(
            TensorDictModule(net, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            spec=spec,
            distribution_class=TanhNormal,
            distribution_kwargs={"low": spec.space.low, "high": spec.space.high, "tanh_loc": False},
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=name in ("ppo", "redq"),
        )

    def critic(outputs=1):
        return ValueOperator(mlp(observations + actions, outputs), ["action", "observation"])

    if name == "dqn":
        actor = QValueActor(mlp(observations, actions), in_keys=["observation"], spec=spec)
        loss = objectives.DQNLoss(actor, loss_function="l2", delay_value=True)
        loss.make_value_estimator(gamma=0.99)
        return Stock(actor, loss, objectives.HardUpdate(loss, value_network_update_interval=5))
    if name == "ppo":
        scale = AddStateIndependentNormalScale(actions, scale_lb=1e-8)
        actor = stochastic(nn.Sequential(mlp(observations, actions, nn.Tanh), scale))
        value = ValueOperator(mlp(observations, 1, nn.Tanh), ["observation"])
        options = {"entropy_coeff": 0.01, "critic_coeff": 0.25, "normalize_advantage": True}
        loss = objectives.ClipPPOLoss(actor, value, loss_critic_type="l2", **options)
        return Stock(actor, loss, None)

    if name in ("td3", "ddpg"):
        net = TensorDictModule(mlp(observations, actions), ["observation"], ["param"])
        actor = Chain(net, TanhModule(["param"], ["action"], spec=spec))
    else:
        extractor = NormalParamExtractor(scale_mapping="biased_softplus_1.0", scale_lb=0.1)
        actor = stochastic(nn.Sequential(mlp(observations, 2 * actions), extractor))
    l2 = {"loss_function": "l2"}
    loss = {
        "sac": lambda: objectives.SACLoss(actor, critic(), num_qvalue_nets=2, **l2),
        "td3": lambda: objectives.TD3Loss(actor, critic(), action_spec=spec, **l2),
        "ddpg": lambda: objectives.DDPGLoss(actor, critic(), delay_actor=True, **l2),
        "tqc": lambda: objectives.TQCLoss(actor, critic(25), num_qvalue_nets=5),
        "redq": lambda: objectives.REDQLoss(actor, critic(), num_qvalue_nets=10, **l2),
        "crossq": lambda: objectives.CrossQLoss(actor, critic(), **l2),
        "cql": lambda: objectives.CQLLoss(actor, critic(), with_lagrange=True, **l2),
        "iql": lambda: objectives.IQLLoss(
            actor, critic(), ValueOperator(mlp(observations, 1), ["observation"]), **l2
        ),
    }[name]()
    loss.make_value_estimator(gamma=0.99)
    return Stock(actor, loss, None if name == "crossq" else objectives.SoftUpdate(loss, eps=0.995))


def batches(name, shape, observations=3, actions=2):
    """Random transitions for `build`'s default specs, with the entries that a stock buffer adds."""
    terminated, truncated = torch.rand(2, *shape, 1) < 0.2
    after = {"observation": torch.randn(*shape, observations), "reward": torch.randn(*shape, 1)}
    after |= {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    step = {
        "observation": torch.randn(*shape, observations),
        "action": torch.rand(*shape, actions) * 3.8 - 1.9,
        "next": after,
        "index": torch.randint(1000, shape),
        "priority_weight": torch.rand(shape) + 0.5,
        "collector": {"traj_ids": torch.randint(10, shape)},
    }
    if name == "dqn":
        step["action"] = nn.functional.one_hot(torch.randint(actions, shape), actions)
    if name == "ppo":
        step |= {key: torch.randn(*shape, 1) for key in ("advantage", "value_target")}
        step["action_log_prob"] = torch.randn(shape) / 10 - 1.4 * actions
    return TensorDict(step, shape)
