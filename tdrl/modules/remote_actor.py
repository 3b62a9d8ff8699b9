"""An actor of the user's own as plain data, from which a worker builds one that acts alike."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import Bounded

from tdrl.modules.actors import Actor
from tdrl.modules.extras import joined
from tdrl.modules.graphs import CONSTANTS, Graph, GraphError
from tdrl.modules.layers import EXPLORING_LAYERS, evaluating
from tdrl.modules.programs import Program
from tdrl.modules.specs import ActionBounds
from tdrl.modules.steps import random_entries
from tdrl.modules.structure import device_of
from tdrl.spaces import MASK, Spaces

MAX_NUMBERS, MAX_CONSTANTS = 2**28, 100_000
_METHODS = "random_action", "best_action", "best_unit_action", "mean_and_log_std", "sample"


def describe_actor(actor: Any, features: Spaces, methods: Sequence[str]) -> dict[str, Any]:
    """Return the graphs of an actor's `methods`, and the layout of its weights, as JSON values.

    Args:
        features: What the actor takes. With agents, it has their dimension.

    Raises:
        GraphError: The actor cannot be described.
    """
    weights = actor.state_dict()
    if any(isinstance(layer, EXPLORING_LAYERS) for layer in actor.modules()):
        raise GraphError("It has layers that draw exploration noise.")
    if not all(isinstance(weight, Tensor) for weight in weights.values()):
        raise GraphError("Its state holds more than tensors.")

    def draw(method: str, rows: int) -> list[Tensor]:
        x = torch.randn(rows, *features.agent_shape, features.observation_size)
        if features.masks:
            x = joined(x, random_entries(features, rows), [MASK])
        x = x.to(device_of(actor))
        with evaluating(actor):
            if method == "step":
                return [x, actor.best_action(x), x.new_zeros(*x.shape[:-1], actor.state_size)]
            return [actor.sample(x)[0] if method == "to_action" else x]

    graphs, constants = {}, {}
    for method in [*methods, "step"] if actor.state_size else methods:
        graph, tensors = Program(partial(_call, method), partial(draw, method)).of(actor)
        own = {name: tensor for name, tensor in tensors.items() if name not in weights}
        if sum(tensor.numel() for tensor in own.values()) > MAX_CONSTANTS:
            raise GraphError(f"It has more than {MAX_CONSTANTS:,} numbers outside its state.")
        graphs[method] = graph.data
        constants[method] = {name: [str(x.dtype), x.tolist()] for name, x in own.items()}
    layout = {name: [str(weight.dtype), list(weight.shape)] for name, weight in weights.items()}
    return {"graphs": graphs, "constants": constants, "weights": layout, "state": actor.state_size}


class RemoteActor(Actor):
    """Runs the graphs of `describe_actor`. Its `state_dict` has the original's names and shapes.

    Its weights are zero until they are loaded. There may be 2**28 numbers in them at most.
    """

    is_custom = True

    def __init__(self, description: dict[str, Any], features: Spaces) -> None:
        super().__init__()
        layout = description["weights"]
        if sum(math.prod(map(abs, shape)) for _, shape in layout.values()) > MAX_NUMBERS:
            raise ValueError(f"past {MAX_NUMBERS:,} weights")
        self.state_size = int(description["state"])
        if "bounds.low" in layout:
            self.bounds = ActionBounds(Bounded(-1, 1, layout["bounds.low"][1]))
        for name, (dtype, shape) in layout.items():
            self._add(name, torch.zeros(shape, dtype=CONSTANTS[dtype]))  # type: ignore[arg-type]
        weights = self.state_dict(keep_vars=True)
        for method in {*_METHODS, "to_action", "step"} & description["graphs"].keys():
            constants = {
                name: torch.tensor(values, dtype=CONSTANTS[dtype])  # type: ignore[arg-type]
                for name, (dtype, values) in description["constants"][method].items()
            }
            graph = Graph(description["graphs"][method])
            tensors = {name: (weights | constants)[name] for name in graph.tensors}
            setattr(self, method, partial(_run, graph, tensors))

    def _add(self, name: str, tensor: Tensor) -> None:
        *path, last = name.split(".")
        owner: nn.Module = self
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        if not hasattr(owner, last):
            owner.register_parameter(last, nn.Parameter(tensor, requires_grad=False))


def _call(method: str, actor: Actor, *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs = getattr(actor, method)(*inputs)
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _run(graph: Graph, tensors: dict[str, Tensor], *inputs: Tensor) -> Any:
    outputs = graph(tensors, *inputs)
    return outputs if len(outputs) > 1 else outputs[0]
