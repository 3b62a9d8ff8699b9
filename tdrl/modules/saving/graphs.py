"""A module's computation as plain data, and the interpreter that runs it without its code.

A graph is JSON: the names of its `tensors`, the number of its `inputs`, its `steps` and its
`outputs`. Tensors, inputs and the results of steps are numbered in that order. A step is
`[operator, arguments, keyword arguments]`, where `{"value": 3}` stands for number 3, and
`{"rows": 2}` for twice the batch size.
"""

import copy
import io
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, fx, nn

from tdrl.errors import TdrlError, quiet
from tdrl.global_state import shared_context

MAX_STEPS, MAX_NESTING = 100_000, 8
_PRIME = 211
CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}

# The operators that a graph may name touch nothing but tensors. These work on sizes, or pick one of
# several results.
_PYTHON = {
    function.__name__: function
    for function in (
        *(operator.getitem, operator.add, operator.sub, operator.mul, operator.neg),
        *(operator.floordiv, operator.truediv, operator.mod),
        *(torch.sym_max, torch.sym_min, torch.sym_float),
    )
}
# Beside these, torch's core and pointwise operators are allowed. Any other is first broken down
# into those, which takes seconds; so this lists what networks commonly use.
_COMMON = """
    linear bilinear matmul einsum conv1d conv2d conv3d scaled_dot_product_attention
    lstm gru lstm_cell gru_cell rnn_tanh rnn_relu
    layer_norm batch_norm group_norm instance_norm rms_norm dropout feature_dropout
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    softmax log_softmax logsumexp softplus prelu glu log_sigmoid hardswish one_hot
    relu_ elu_ silu_ leaky_relu_ hardtanh_ clamp_ add_ sub_ mul_ div_ copy_ exponential_ uniform_
    max min sum mean std var all norm linalg_vector_norm where masked_fill
    reshape flatten unflatten view_as expand_as squeeze transpose t movedim narrow pad
    chunk split unbind stack concat contiguous detach detach_ to type_as lift_fresh_copy
    zeros ones eye arange zeros_like ones_like full_like empty_like new_zeros new_ones new_empty
    rand rand_like randn_like randint normal multinomial broadcast_tensors
"""
_ATEN = frozenset(_COMMON.split())
# These trust their arguments about memory.
_UNCHECKED = ("backward", "resize", "strided", "embedding_bag")


class GraphError(TdrlError):
    """A module cannot be turned into a graph, or a stored graph cannot be run."""


class Graph:
    """A checked graph, ready to run.

    It has at most 100,000 steps of allowed operators, whose arguments are nested at most 8 deep.
    """

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        try:
            self.tensors = [str(name) for name in data["tensors"]]
            if len(data["steps"]) > MAX_STEPS:
                raise ValueError(f"it has more than {MAX_STEPS:,} steps")
            known = len(self.tensors) + int(data["inputs"])
            for index, (name, arguments, options) in enumerate(data["steps"], known):
                if _find_operator(name) is None:
                    raise ValueError(f"{name:.80} is not among the operators that tdrl runs")
                _check([*arguments, *options.values()], index)
            _check([*data["outputs"]], known + len(data["steps"]))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise GraphError(f"The graph cannot be used: {error}.") from error
        self._steps: list[Any] = [(_find_operator(name), *rest) for name, *rest in data["steps"]]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.data,)  # torch's operators cannot be sent to another process

    def __call__(self, tensors: Mapping[str, Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute the outputs from the named `tensors` and from `inputs` of shape [batch, ...]."""
        values: list[Any] = [*(tensors[name] for name in self.tensors), *inputs]

        def resolve(item: Any) -> Any:
            if isinstance(item, list):
                return [resolve(part) for part in item]
            if not isinstance(item, dict):
                return item
            if "value" in item:
                return values[item["value"]]
            if "rows" in item:
                return item["rows"] * inputs[0].shape[0]
            return inputs[0].device if item["torch"] == "device" else CONSTANTS[item["torch"]]

        for function, arguments, options in self._steps:
            named = {name: resolve(option) for name, option in options.items()}
            values.append(function(*resolve(arguments), **named))
        return tuple(resolve(self.data["outputs"]))


def export_graph(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[Graph, dict[str, Tensor]]:
    """Record `module(*inputs)` with `torch.export`, for any size of the inputs' first dimension.

    Code that takes the batch size as a plain number, as `len(x)` and TorchRL's recurrent modules
    do, fixes it in the graph. So the graph is recorded for a prime number of rows, and multiples
    of that number then stand for the batch size. Compare the graph with the module before use.

    Returns:
        The graph, and the tensors that it reads, by their names in `module`.

    Raises:
        GraphError: The module cannot be exported, or needs an operator that is not allowed.
    """
    examples = tuple(x[:1].repeat_interleave(_PRIME, dim=0) for x in inputs)
    shapes = torch.export.ShapesCollection()
    for example in examples:
        shapes[example] = {0: torch.export.Dim.AUTO}
    try:
        with quiet(), _without_stderr(), torch.no_grad():
            program = torch.export.export(module, examples, dynamic_shapes=shapes)
            try:
                graph = Graph(_describe(program))
            except GraphError:
                program = program.run_decompositions()
                graph = Graph(_describe(program))
    except GraphError:
        raise
    except Exception as error:  # the exporter runs the user's code, which may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise GraphError(f"torch.export says: {reason:.200}") from error
    tensors: dict[str, Any] = {**program.state_dict, **program.constants}
    return graph, {name: tensors[name].detach() for name in graph.tensors}


@shared_context
def _without_stderr() -> Iterator[None]:
    with redirect_stderr(io.StringIO()):
        yield


def _describe(program: torch.export.ExportedProgram) -> dict[str, Any]:
    signature, graph = program.graph_signature, copy.deepcopy(program.graph)
    if len(signature.user_outputs) != len(signature.output_specs):
        raise GraphError("It changes its own tensors while it acts.")
    for node in list(graph.nodes):  # they restate the example's types and sizes
        if node.op == "call_function" and "aten._assert" in str(node.target):
            graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    given = graph.find_nodes(op="placeholder")
    names = {node: spec.target for node, spec in zip(given, signature.input_specs, strict=True)}
    tensors = [node for node in given if names[node] and node.users]
    inputs = [node for node in given if not names[node]]
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    is_fixed = any(str(node.meta["val"].shape[0]).isdigit() for node in inputs)
    numbers = {node: number for number, node in enumerate([*tensors, *inputs, *steps])}

    def plain(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return {"value": numbers[item]}
        if isinstance(item, list | tuple):
            return [plain(part) for part in item]
        if is_fixed and type(item) is int and item > 0 and item % _PRIME == 0:
            return {"rows": item // _PRIME}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        return {"torch": "device" if isinstance(item, torch.device) else str(item)}

    return {
        "tensors": [names[node] for node in tensors],
        "inputs": len(inputs),
        "steps": [
            [_name_of(n.target), plain(n.args), {key: plain(x) for key, x in n.kwargs.items()}]
            for n in steps
        ],
        "outputs": plain(graph.output_node().args[0]),
    }


def _name_of(function: Any) -> str:
    return function.__name__ if function in _PYTHON.values() else str(function)


def _check(item: Any, known: int, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"an argument is nested more than {MAX_NESTING} deep")
    if isinstance(item, list):
        for part in item:
            _check(part, known, depth + 1)
    elif isinstance(item, dict) and "value" in item:
        if type(item["value"]) is not int or not 0 <= item["value"] < known:
            raise ValueError("a step reads a value that does not exist yet")
    elif isinstance(item, dict) and "rows" in item:
        if type(item["rows"]) is not int:
            raise ValueError("a multiple of the batch size is not a whole number")
    elif isinstance(item, dict) and item["torch"] != "device" and item["torch"] not in CONSTANTS:
        raise ValueError(f"{item['torch']!s:.80} is not a constant that tdrl knows")


def _find_operator(name: str) -> Callable[..., Any] | None:
    """The operator of a name such as "aten.linear.default", or None unless it is allowed."""
    if name in _PYTHON:
        return _PYTHON[name]
    if name.count(".") != 2 or any(word in name for word in _UNCHECKED):
        return None
    library, family, overload = name.split(".")
    overloads = getattr(torch.ops.aten, family, None) if library == "aten" else None
    if overload not in getattr(overloads, "overloads", list)():
        return None
    found: Any = getattr(overloads, overload)
    tagged = {torch.Tag.core, torch.Tag.pointwise} & set(found.tags)
    return found if family in _ATEN or tagged else None
