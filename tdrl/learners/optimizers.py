"""Several optimisers as one."""

from collections.abc import Sequence
from typing import Any

import torch

from tdrl.errors import TdrlError


class Optimizers:
    """Steps each of several optimisers, such as Muon for matrices and Adam for the rest."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self.members = list(members)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise TdrlError("A parameter is in two of the optimisers, so it would step twice.")

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all members, in their order."""
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def step(self) -> None:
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
        groups, start = iter(state["param_groups"]), 0
        for member in self.members:
            own = [next(groups) for _ in member.param_groups]
            count = sum(len(group["params"]) for group in own)
            entries = {i - start: e for i, e in state["state"].items() if 0 <= i - start < count}
            member.load_state_dict({"state": entries, "param_groups": own})
            start += count


def as_one(optimizer: Any) -> Any:
    """Return an optimiser as it is, and a list of them as one."""
    members = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if not members or not all(hasattr(member, "param_groups") for member in members):
        raise TdrlError(f"A learner needs an optimiser, or a list of them, not {optimizer!r:.80}.")
    return members[0] if len(members) == 1 else Optimizers(members)


def has_scheduler(optimizer: Any) -> bool:
    """Tell whether one of torch's schedulers sets the learning rate. They all leave this mark."""
    return any("initial_lr" in group for group in optimizer.param_groups)
