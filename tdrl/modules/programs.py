"""A network of the user's own as a graph and its tensors, which run without the user's code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from tdrl.errors import log
from tdrl.modules.graphs import Graph, GraphError, export_graph
from tdrl.modules.steps import PolicyNetwork, entry_dtypes, random_entries
from tdrl.modules.structure import device_of, scratch_copy, structure
from tdrl.spaces import Spaces

_CHECKED_ROWS = 1, 16


class Program:
    """The graph of `function(module, *inputs)`, which is kept true to the module as it trains.

    Args:
        function: What to compute with the module. It returns a tuple of tensors.
        draw: Gives random inputs with the given number of rows.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], draw: Callable[[int], Sequence[Tensor]]
    ) -> None:
        self._function, self._draw = function, draw
        self._structure: list[Any] | None = None
        self._exported: tuple[Graph, dict[str, Tensor]] | None = None

    def of(self, module: nn.Module) -> tuple[Graph, dict[str, Tensor]]:
        """Return the graph, and the present values of the tensors that it reads.

        The module is exported the first time, and again once it has been edited or its results
        differ from the graph's on random inputs. Neither it nor a random generator is changed.

        Raises:
            GraphError: No graph gives the module's results.
        """
        present = structure(module)
        if self._exported is not None and present == self._structure:
            with suppress(GraphError):
                return self._checked(module, *self._exported)
        with scratch_copy(module) as copied:
            inputs = [x.to(device_of(copied)) for x in self._draw(1)]
            graph, tensors = export_graph(_Call(copied, self._function), inputs)
        graph = Graph(graph.data | {"tensors": [_inner(name) for name in graph.tensors]})
        self._exported = graph, {_inner(name): tensor for name, tensor in tensors.items()}
        self._structure = present
        return self._checked(module, *self._exported)

    def _checked(
        self, module: nn.Module, graph: Graph, exported: dict[str, Tensor]
    ) -> tuple[Graph, dict[str, Tensor]]:
        tensors = {name: _tensor_at(module, name, old) for name, old in exported.items()}
        trial = {name: tensor.clone() for name, tensor in tensors.items()}
        with scratch_copy(module) as copied:
            for rows in _CHECKED_ROWS:
                inputs = [x.to(device_of(copied)) for x in self._draw(rows)]
                try:
                    torch.manual_seed(rows)
                    found = graph(trial, *(x.clone() for x in inputs))
                    torch.manual_seed(rows)
                    wanted = tuple(self._function(copied, *inputs))
                    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, equal_nan=True)
                except Exception as error:  # of the user's code, or the comparison
                    raise GraphError("Its exported graph gives other results than it.") from error
        return graph, tensors


class PolicyProgram:
    """Turns a policy's network into the `program` entry of its file, at every save."""

    def __init__(self, spaces: Spaces, state_size: int) -> None:
        self._spaces, self._state_size = spaces, state_size
        self._program = Program(self._step, self._draw)
        self._failed: list[Any] | None = None

    def of(self, network: PolicyNetwork, weights: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the graph, with the tensors that are not among `weights`.

        If the network cannot be exported, this warns once and returns None.
        """
        if self._failed is not None and self._failed == structure(network):
            return None
        try:
            graph, tensors = self._program.of(network)
        except GraphError as error:
            if self._failed is None:
                log.warning(
                    "Your network cannot be saved as a program, so there will be no video, "
                    "`tdrl eval` or `tdrl export`. Its weights are saved, and "
                    "load_policy(run, actor=..., encoder=...) fills your modules with them. %s",
                    error,
                )
            self._failed = structure(network)
            return None
        constants = {name: x for name, x in tensors.items() if not _holds(weights, name, x)}
        return {"graph": graph.data, "constants": constants, "state_size": self._state_size}

    def network(self, network: PolicyNetwork) -> "ProgramNetwork":
        """Return a network that runs the program of `network`, or raise a `GraphError`."""
        if isinstance(network, ProgramNetwork):
            return network
        graph, tensors = self._program.of(network)
        program = {"graph": graph.data, "constants": tensors, "state_size": self._state_size}
        return ProgramNetwork(self._spaces, program, {})

    def _step(self, network: PolicyNetwork, *inputs: Tensor) -> tuple[Tensor, ...]:
        entries = dict(zip(self._spaces.keys, inputs, strict=False))
        action, state = network.step(entries, inputs[-1] if self._state_size else None)
        return (action,) if state is None else (action, state)

    def _draw(self, rows: int) -> list[Tensor]:
        state = [torch.randn(rows, self._state_size)] if self._state_size else []
        return [*random_entries(self._spaces, rows).values(), *state]


class ProgramNetwork(PolicyNetwork):
    """A policy's network that runs a stored `program`, with the `weights` of the same file."""

    def __init__(self, spaces: Spaces, program: dict[str, Any], weights: dict[str, Any]) -> None:
        super().__init__()
        self.spaces, self.state_size = spaces, int(program["state_size"])
        self.graph = Graph(program["graph"])
        tensors = weights | program["constants"]
        self.tensors = nn.ParameterList(
            nn.Parameter(tensors[name], requires_grad=False) for name in self.graph.tensors
        )

    def step(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the action and the next state, as the network that was saved would."""
        device, dtypes = device_of(self), entry_dtypes(self.spaces)
        inputs = [entries[key].to(device, dtype) for key, dtype in dtypes.items()]
        inputs += [] if state is None else [state.to(device)]
        outputs = self.graph(dict(zip(self.graph.tensors, self.tensors, strict=True)), *inputs)
        return outputs[0], None if state is None else outputs[1]


class _Call(nn.Module):
    def __init__(self, inner: nn.Module, function: Callable[..., Iterable[Tensor]]) -> None:
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(self.inner, *inputs))


def _inner(name: str) -> str:
    return name.removeprefix("inner.")


def _tensor_at(module: nn.Module, name: str, default: Tensor) -> Tensor:
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)  # type: ignore[arg-type, return-value]
    return found.detach() if isinstance(found, Tensor) else default


def _holds(weights: Mapping[str, Any], name: str, tensor: Tensor) -> bool:
    return isinstance(weights.get(name), Tensor) and weights[name].data_ptr() == tensor.data_ptr()
