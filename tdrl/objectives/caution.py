"""Keeping a correction near zero until its critic knows better."""

import torch
from torch import Tensor, nn

_USUAL_ROWS = 10_000


class Caution(nn.Module):
    """What an `ActorCriticLoss` takes as its `caution`, if its actions correct a controller.

    A tuned controller leaves gains that are small beside a critic's errors, and an actor follows
    both. So the actor pays for its squared action, in proportion to the critic's standard error:
    the mean absolute TD error over the root of the steps so far. And a TD error beyond a multiple
    of that mean counts only linearly (Huber 1964), unless it is of a termination. Otherwise the few
    steps with a new setpoint or load would decide what the critic learns.

    Args:
        weight: The cost of the largest correction after 10,000 steps, in mean TD errors.
        threshold: Where errors begin to count linearly, in the same unit.
    """

    factor: Tensor

    def __init__(self, weight: float, threshold: float = 1.0) -> None:
        super().__init__()
        self.weight, self.threshold = weight, threshold
        self.register_buffer("factor", torch.tensor(float(weight)))

    def set_steps(self, steps: float) -> None:
        """Say how many steps the critic has to learn from."""
        self.factor.fill_(self.weight * (_USUAL_ROWS / max(steps, 1)) ** 0.5)

    def row_weights(self, errors: Tensor, terminated: Tensor) -> Tensor:
        """Return the weight of each row's loss, [batch], given the absolute TD errors."""
        shares = self.threshold * errors.mean() / errors.clamp(min=1e-30)
        return shares.clamp(max=1).masked_fill(terminated.reshape(-1), 1)

    def penalty(self, action: Tensor, errors: Tensor) -> Tensor:
        """Return what is added to the actor's loss, for its best actions in [-1, 1]."""
        return self.factor * errors.mean() * action.square().sum(-1).mean()
