"""A recurrent cell, and the state that an acting policy carries for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

Parts = Sequence[Tensor]  # of a state: the output, and an LSTM's cell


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
        parts = self._advance(self._project(x), state.split(self.width, -1))
        return torch.cat([x, parts[0]], dim=-1), _joined(parts)

    def unroll(
        self, x: Tensor, is_init: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the features and the state after each step.

        Args:
            x: Shape [batch, time, inputs].
            is_init: Shape [batch, time, 1]. The state is cleared before these steps.
            state: Shape [batch, state_size]. The state before the first step; zero if None.
        """
        state = x.new_zeros(len(x), self.state_size) if state is None else state
        parts: Parts = state.split(self.width, -1)
        # With time first, each step's gates are one block of memory.
        projected, kept = self._project(x.transpose(0, 1).contiguous()), (~is_init).to(x.dtype)
        steps = []
        for gates, keep in zip(projected.unbind(), kept.unbind(1), strict=True):
            parts = self._advance(gates, [part * keep for part in parts])
            steps.append(parts)
        parts = [torch.stack(part, dim=1) for part in zip(*steps, strict=True)]
        return torch.cat([x, parts[0]], dim=-1), _joined(parts)

    def _project(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.cell.weight_ih, self.cell.bias_ih)

    def _advance(self, gates: Tensor, parts: Parts) -> Parts:
        """torch's own cells, written out so that all steps' inputs take one product."""
        hidden = parts[0]
        own = nn.functional.linear(hidden, self.cell.weight_hh, self.cell.bias_hh)
        if isinstance(self.cell, nn.GRUCell):
            reset, update, candidate = gates.chunk(3, dim=-1)
            own_reset, own_update, own_candidate = own.chunk(3, dim=-1)
            candidate = (candidate + (reset + own_reset).sigmoid() * own_candidate).tanh()
            return [candidate + (update + own_update).sigmoid() * (hidden - candidate)]
        admit, forget, candidate, emit = (gates + own).chunk(4, dim=-1)
        cell = forget.sigmoid() * parts[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * cell.tanh(), cell]


def _joined(parts: Parts) -> Tensor:
    return torch.cat(list(parts), dim=-1) if len(parts) > 1 else parts[0]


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
