"""Keeping a correction near zero until the data shows something better."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_USUAL_STEPS = 10_000
_STANDARD_ERRORS = 2  # with fewer, the actor follows the witness's noise


class Caution(nn.Module):
    """What a loss takes as its attribute `caution`, if its actions correct a controller.

    A tuned controller leaves gains that are small beside a critic's errors, and an actor follows
    both. So the actor pays for its squared action, in proportion to a standard error: the mean
    absolute TD error, or advantage, over the root of the steps so far.

    Off-policy, a TD error above the mean also counts only linearly (Huber 1964), unless it is of a
    termination. Otherwise the few steps with a new setpoint or load decide what the critics learn.
    That would also hide rare losses which the correction causes. So the last critic is a witness:
    it counts all errors in full, and the actor pays for gains that it clearly does not confirm.
    Where no critic can be one, all count their errors in full.

    Args:
        weight: The cost of the largest correction after 10,000 steps, in mean errors.
        earlier: The steps that the policy has learned from before this run.
    """

    earlier: Tensor
    steps: Tensor

    def __init__(self, weight: float, earlier: float = 0) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("earlier", torch.tensor(float(earlier)))
        self.register_buffer("steps", torch.tensor(float(_USUAL_STEPS)))

    def set_steps(self, steps: float) -> None:
        """Say how many steps there are to learn from, beside the earlier ones."""
        torch.add(self.earlier, max(steps, 1), out=self.steps)

    def start_from(self, state: Mapping[str, Tensor]) -> None:
        """Count the steps of the run that this one starts from, given its `state_dict`."""
        self.earlier.copy_(state["steps"])

    def row_weights(self, errors: Tensor, terminated: Tensor) -> Tensor:
        """Return the weight of each row's loss, [batch], given the absolute TD errors."""
        shares = errors.mean() / errors.clamp(min=1e-30)
        return shares.clamp(max=1).masked_fill(terminated.reshape(-1), 1)

    def penalty(self, action: Tensor, errors: Tensor) -> Tensor:
        """Return what is added to the actor's loss, for its best actions in [-1, 1]."""
        error = errors.detach().abs().mean() * (self.steps / _USUAL_STEPS).rsqrt()
        return self.weight * error * action.square().sum(-1).mean()

    def hidden_loss(self, action: Tensor, gains: Tensor, squares: Tensor) -> Tensor:
        """Return how far the other critics' mean gain exceeds the witness's, beyond its noise.

        Args:
            action: The actor's best actions in [-1, 1].
            gains: Their values less those of no correction, [critics, batch], the witness's last.
            squares: The witness's squared TD errors.
        """
        noise = (squares.mean() / self.steps).sqrt() * action.abs().sum(-1).mean()
        return (gains[:-1].mean() - gains[-1].mean() - _STANDARD_ERRORS * noise.detach()).relu()
