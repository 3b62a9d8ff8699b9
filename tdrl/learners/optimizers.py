"""Several optimisers as one."""

from collections.abc import Sequence
from typing import Any

import torch


class Optimizers:
    """Steps each of several optimisers, such as Muon for matrices and Adam for the rest."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all members, in their order."""
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        """Drop the gradients of all parameters."""
        for member in self.members:
            member.zero_grad()

    def step(self) -> None:
        """Step each member."""
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of one optimiser that has all the groups."""
        state, groups, start = dict[int, Any](), [], 0
        for member in self.members:
            own = member.state_dict()
            state |= {start + index: entry for index, entry in own["state"].items()}
            groups += own["param_groups"]
            start += sum(len(group["params"]) for group in own["param_groups"])
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""
        groups, start = iter(state["param_groups"]), 0
        for member in self.members:
            own = [next(groups) for _ in member.param_groups]
            count = sum(len(group["params"]) for group in own)
            entries = {i - start: e for i, e in state["state"].items() if 0 <= i - start < count}
            member.load_state_dict({"state": entries, "param_groups": own})
            start += count


def as_one(optimizer: Any) -> Any:
    """Return an optimiser as it is, and a list of them as one."""
    if not isinstance(optimizer, list | tuple):
        return optimizer
    return optimizer[0] if len(optimizer) == 1 else Optimizers(optimizer)
