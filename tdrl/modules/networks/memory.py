"""A recurrent cell, and the state that an acting policy carries for it."""

from typing import Any

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """A recurrent cell whose state is one vector. Its features are its input and its output.

    `kind` is "gru" or "lstm". An LSTM's state is twice as long as the `width`.
    """

    def __init__(self, kind: str, inputs: int, width: int) -> None:
        super().__init__()
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](inputs, width)
        self.width, self.state_size = width, width * (2 if kind == "lstm" else 1)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step. Return the features, [..., inputs + width], and the state after it."""
        state = self._advance(self._project(x), state)
        return torch.cat([x, state[..., : self.width]], dim=-1), state

    def unroll(
        self, x: Tensor, is_init: Tensor, state: Tensor | None = None, burn_in: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return the features and the state after each step, from step `burn_in` on.

        Args:
            x: Shape [batch, time, inputs].
            is_init: Shape [batch, time, 1]. The state is cleared before these steps.
            state: Shape [batch, state_size]. The state before the first step; zero if None.
            burn_in: These first steps only warm the state up, and no gradient flows through them.
        """
        state = x.new_zeros(len(x), self.state_size) if state is None else state
        states = []
        steps = zip(self._project(x).unbind(1), (~is_init).unbind(1), strict=True)
        for t, (gates, keep) in enumerate(steps):
            state = self._advance(gates, state * keep)
            if t < burn_in:
                state = state.detach()
            else:
                states.append(state)
        after = torch.stack(states, dim=1)
        return torch.cat([x[:, burn_in:], after[..., : self.width]], dim=-1), after

    def _project(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.cell.weight_ih, self.cell.bias_ih)

    def _advance(self, gates: Tensor, state: Tensor) -> Tensor:
        """torch's own cells, written out so that all steps' inputs take one product."""
        hidden = state[..., : self.width]
        own = nn.functional.linear(hidden, self.cell.weight_hh, self.cell.bias_hh)
        if isinstance(self.cell, nn.GRUCell):
            split = 2 * self.width
            reset, update = (gates[..., :split] + own[..., :split]).sigmoid().chunk(2, dim=-1)
            candidate = (gates[..., split:] + reset * own[..., split:]).tanh()
            return candidate + update * (hidden - candidate)
        admit, forget, candidate, emit = (gates + own).chunk(4, dim=-1)
        cell = forget.sigmoid() * state[..., self.width :] + admit.sigmoid() * candidate.tanh()
        return torch.cat([emit.sigmoid() * cell.tanh(), cell], dim=-1)


class Carry(nn.Module):
    """Holds each env's state between steps. It takes its batch shape from what it is used on."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.state = torch.zeros(size)

    def before(self, batch: tuple[int, ...], is_init: Tensor | None) -> Tensor:
        """Return the state for this step, [*batch, size]. It is zero where an episode begins."""
        state = self.state
        if state.shape[:-1] != batch:
            return state.new_zeros(*batch, state.shape[-1])
        return state if is_init is None else state.masked_fill(is_init.to(state.device), 0)

    def get_extra_state(self) -> Any:
        """Return the state for a checkpoint, since its shape is not known beforehand."""
        return self.state

    def set_extra_state(self, state: Any) -> None:
        self.state = state
