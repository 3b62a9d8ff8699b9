"""Our networks dressed as TorchRL's losses expect them, and batches to feed both."""

import copy

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Unbounded
from torchrl.modules import ProbabilisticActor, TanhNormal

SPECS = Unbounded(3), Bounded(-1, 1, (2,))


def transitions(rows=32):
    terminated, truncated = torch.rand(2, rows, 1) < 0.3  # some rows have both
    after = {"observation": torch.randn(rows, 3), "reward": torch.randn(rows, 1)}
    after |= {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    step = {
        "observation": torch.randn(rows, 3),
        "action": torch.rand(rows, 2) * 2 - 1,
        "next": after,
    }
    return TensorDict(step, [rows])


class _LocAndScale(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.net = copy.deepcopy(actor.net)

    def forward(self, observation):
        mean, log_std = self.net(observation).chunk(2, -1)
        return mean, log_std.exp()


def gaussian_actor(actor):
    module = TensorDictModule(_LocAndScale(actor), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], spec=SPECS[1], distribution_class=TanhNormal, return_log_prob=True
    )


def deterministic_actor(actor):
    net = nn.Sequential(copy.deepcopy(actor.net), nn.Tanh())
    return TensorDictModule(net, ["observation"], ["action"])


class Member(nn.Sequential):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


def critics(critic):
    """Each member as a network of plain layers."""

    def plain(layer, member):
        if not hasattr(layer, "weight"):
            return nn.ReLU()
        weight = layer.weight.data[member]
        is_norm = "Norm" in type(layer).__name__
        copied = nn.LayerNorm(weight.shape[1]) if is_norm else nn.Linear(*weight.shape)
        copied.weight.data = (weight[0] if is_norm else weight.T).contiguous().clone()
        copied.bias.data = layer.bias.data[member, 0].clone()
        return copied

    nets = [Member(*(plain(layer, i) for layer in critic.net)) for i in range(critic.members)]
    return [
        TensorDictModule(net, ["observation", "action"], ["state_action_value"]) for net in nets
    ]
