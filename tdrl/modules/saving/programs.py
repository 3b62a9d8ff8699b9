"""A network of the user's own as a program: graphs of its methods, which run without its code.

A program is the `graph` of `step`, the `constants` that this reads beside the weights, and the
`state_size`. For a worker it also has `methods`, with a graph and constants for each.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import Bounded

from tdrl.modules.networks.mixed import MixedBounds
from tdrl.modules.networks.specs import ActionBounds, with_stored_range
from tdrl.modules.networks.steps import PolicyNetwork, entry_dtypes, random_entries
from tdrl.modules.networks.structure import device_of, scratch_copy, structure
from tdrl.modules.saving.graphs import Graph, GraphError, export_graph
from tdrl.spaces import Spaces

_CHECKED_ROWS = 1, 16
_OF_ENTRIES = "step", "perceive"  # the methods that take the env's entries and the state


class ProgramWriter:
    """Gives a network's program, and keeps it true to the network as that trains.

    A method is exported the first time, and again once the network has been edited or its results
    differ from the graph's on random inputs. Neither it nor a random generator is changed.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._structure: list[Any] | None = None
        self._exported: dict[str, tuple[Graph, dict[str, Tensor]]] = {}
        self._failures: dict[str, str] = {}

    def program(self, network: PolicyNetwork, methods: Sequence[str] = ()) -> dict[str, Any]:
        """Return the program, with further `methods` such as "actor.sample".

        Raises:
            GraphError: No graph gives the network's results.
        """
        if (present := structure(network)) != self._structure:
            self._structure, self._exported, self._failures = present, {}, {}
        program = self._method(network, "step") | {"state_size": network.state_size}
        if methods:
            program["methods"] = {name: self._method(network, name) for name in methods}
            program["memory_size"] = network.memory_size
        return program

    def _method(self, network: PolicyNetwork, name: str) -> dict[str, Any]:
        if name in self._failures:
            raise GraphError(self._failures[name])
        if name in self._exported:
            with suppress(GraphError):
                return self._checked(network, name)
        try:
            with scratch_copy(network) as copied:
                call = _Call(copied, name, self._spaces)
                graph, tensors = export_graph(call, call.random_inputs(1))
            graph = Graph(graph.data | {"tensors": [_inner(key) for key in graph.tensors]})
            self._exported[name] = graph, {_inner(key): x for key, x in tensors.items()}
            return self._checked(network, name)
        except GraphError as error:
            self._failures[name] = str(error)
            raise

    def _checked(self, network: PolicyNetwork, name: str) -> dict[str, Any]:
        graph, exported = self._exported[name]
        tensors = {key: _tensor_at(network, key, old) for key, old in exported.items()}
        trial = {key: tensor.clone() for key, tensor in tensors.items()}
        with scratch_copy(network) as copied:
            call = _Call(copied, name, self._spaces)
            for rows in _CHECKED_ROWS:
                try:
                    inputs = call.random_inputs(rows)
                    torch.manual_seed(rows)
                    found = graph(trial, *(x.clone() for x in inputs))
                    torch.manual_seed(rows)
                    wanted = call(*inputs)
                    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, equal_nan=True)
                except Exception as error:  # of the user's code, or the comparison
                    raise GraphError("Its exported graph gives other results than it.") from error
        weights = network.state_dict()
        constants = {key: x for key, x in tensors.items() if not _holds(weights, key, x)}
        return {"graph": graph.data, "constants": constants}


class ProgramNetwork(PolicyNetwork):
    """Runs the program of a saved policy. Its `state_dict` has the names of the original's."""

    def __init__(self, spaces: Spaces, saved: dict[str, Any]) -> None:
        super().__init__()
        program, weights = saved["program"], saved["weights"]
        methods = {"step": program, **program.get("methods", {})}
        self.spaces, self.saved = spaces, saved
        self.state_size = int(program["state_size"])
        self.memory_size = int(program.get("memory_size", 0))
        self._graphs = {name: Graph(method["graph"]) for name, method in methods.items()}
        self._constants = {name: method["constants"] for name, method in methods.items()}
        if "methods" in program:
            self.actor = self._actor(weights)
        for name, weight in weights.items():
            if isinstance(weight, Tensor):
                self._add_weight(name, weight)
        for name in methods:
            self._tensors(name)  # so that a missing one shows now

    def step(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self._run_on_entries("step", entries, state)

    def perceive(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Do as `ActorNetwork.perceive`, for a worker."""
        return self._run_on_entries("perceive", entries, state)

    def execute(self, features: Tensor, proposal: Tensor, state: Tensor) -> Any:
        """Do as `ActorNetwork.execute`, for a worker."""
        if not self.actor.state_size:
            return proposal, state
        return self._run("execute", features, proposal, state)

    def _actor(self, weights: Mapping[str, Tensor]) -> Any:
        """What an exploration strategy uses of an `Actor`."""
        actor: Any = nn.Module()
        actor.state_size = self.state_size - self.memory_size
        actor.mask_size = self.spaces.action.mask_size if self.spaces.masks else 0
        if "actor.bounds.part" in weights:
            actor.bounds = MixedBounds(with_stored_range(self.spaces).specs()[1])
        elif "actor.bounds.low" in weights:
            actor.bounds = ActionBounds(Bounded(-1, 1, weights["actor.bounds.low"].shape))
        for name in self._graphs:
            if name.startswith("actor."):
                setattr(actor, name.removeprefix("actor."), partial(self._run, name))
        return actor

    def _add_weight(self, name: str, weight: Tensor) -> None:
        *path, last = name.split(".")
        owner: nn.Module = self
        for part in path:
            if getattr(owner, part, None) is None:
                setattr(owner, part, nn.Module())
            owner = owner.get_submodule(part)
        setattr(owner, last, nn.Parameter(weight.detach(), requires_grad=False))

    def _tensors(self, method: str) -> dict[str, Tensor]:
        constants, device = self._constants[method], device_of(self)
        return {
            name: constants[name].to(device) if name in constants else self.get_parameter(name)
            for name in self._graphs[method].tensors
        }

    def _run(self, method: str, *inputs: Tensor) -> Any:
        outputs = self._graphs[method](self._tensors(method), *inputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def _run_on_entries(
        self, method: str, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        device, dtypes = device_of(self), entry_dtypes(self.spaces)
        inputs = [entries[key].to(device, dtype) for key, dtype in dtypes.items()]
        if state is None:
            return self._run(method, *inputs), None
        return self._run(method, *inputs, state.to(device))


class _Call(nn.Module):
    """A method of a network, as a function from tensors to a tuple of tensors."""

    def __init__(self, inner: Any, method: str, spaces: Spaces) -> None:
        super().__init__()
        self.inner, self.method, self.spaces = inner, method, spaces

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        function, keys = attrgetter(self.method)(self.inner), self.spaces.keys
        if self.method in _OF_ENTRIES:
            state = inputs[-1] if len(inputs) > len(keys) else None
            outputs = function(dict(zip(keys, inputs, strict=False)), state)
        else:
            outputs = function(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else _present(outputs)

    def random_inputs(self, rows: int) -> Sequence[Tensor]:
        network, device = self.inner, device_of(self.inner)
        entries = {key: x.to(device) for key, x in random_entries(self.spaces, rows).items()}
        state = None
        if network.state_size:  # not random, since a part of it may be a count or an index
            state = network.step(entries, torch.zeros(rows, network.state_size))[1].to(device)
        if self.method in _OF_ENTRIES:
            return _present([*entries.values(), state])
        features, state = network.perceive(entries, state)
        if self.method == "execute":
            return features, network.actor.best_action(features), state
        if self.method == "actor.to_action":
            return [network.actor.sample(features)[0]]
        return [features]


def _present(values: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(value for value in values if value is not None)


def _inner(name: str) -> str:
    return name.removeprefix("inner.")


def _tensor_at(module: nn.Module, name: str, default: Tensor) -> Tensor:
    with suppress(AttributeError):
        if isinstance(found := attrgetter(name)(module), Tensor):
            return found.detach()
    return default


def _holds(weights: Mapping[str, Any], name: str, tensor: Tensor) -> bool:
    return isinstance(weights.get(name), Tensor) and weights[name].data_ptr() == tensor.data_ptr()
