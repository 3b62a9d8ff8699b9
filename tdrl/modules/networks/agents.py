"""Networks for several agents. Each agent's features start with its one-hot number."""

import copy
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn


class PerAgent(nn.Module):
    """A copy of `network` for each agent, so that they share no parameters.

    All copies see all rows, whatever their shape, so the cost grows with the square of the count.
    """

    def __init__(self, network: nn.Module, agents: int) -> None:
        super().__init__()
        self.copies = nn.ModuleList([network, *(copy.deepcopy(network) for _ in range(agents - 1))])

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., features] to the output of the copy whose one-hot number starts each row."""
        outputs = [network(x) * x[..., i : i + 1] for i, network in enumerate(self.copies)]
        return torch.stack(outputs).sum(0)


class Central(nn.Module):
    """Gives `network` each agent's own features, followed by those of all agents."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Any:
        """Map [..., agents, features] to [..., agents, outputs]."""
        everyone = x.flatten(-2).unsqueeze(-2).expand(*x.shape[:-1], -1)
        return self.network(torch.cat([x, everyone], dim=-1))


def by_agent(batch: TensorDictBase, agents: int) -> TensorDictBase:
    """Turn envs' transitions, [...], into agents', [..., N], with a `mask` of who acted."""

    def each(value: Tensor) -> Tensor:
        return value.unsqueeze(-2).expand(*batch.shape, agents, 1)

    after = batch["next"]
    own = ("observation", "action", "sample", "action_log_prob", "advantage", "value_target")
    rows = batch.select(*own, ("next", "observation"), ("next", "reward"), strict=False)
    rows["next"].batch_size = rows.batch_size = (*batch.shape, agents)
    rows["next", "terminated"] = after["agent_terminated"]
    rows["next", "done"] = each(after["done"]) | ~after["alive"]
    if "steps_to_next_obs" in batch:
        rows["steps_to_next_obs"] = each(batch["steps_to_next_obs"])
    return rows.set("mask", batch["alive"].squeeze(-1))
