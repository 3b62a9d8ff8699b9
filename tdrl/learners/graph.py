"""Recording a function of tensors as a flat graph. The only user of `torch.fx.experimental`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

Step = Callable[[], list[Tensor]]


def trace(step: Step, tensors: Sequence[Tensor]) -> tuple[fx.GraphModule, list[Tensor]]:
    """Record `step`, which reads and updates `tensors` in place, and runs once here.

    Returns the graph and its arguments. These share memory with every tensor that `step` used,
    listed or not, so the graph holds no data and sees later in-place changes.
    """
    validating = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)  # it branches on data
    try:
        module = make_fx(lambda *_: step())(*tensors)
    finally:
        torch.distributions.Distribution.set_default_validate_args(validating)
    graph = module.graph
    arguments = dict(zip(graph.find_nodes(op="placeholder"), tensors, strict=True))
    _constants_to_arguments(module, arguments)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    _return_random_draws(graph)
    graph.eliminate_dead_code()
    for node in [node for node in arguments if not node.users]:
        graph.erase_node(node)
        del arguments[node]

    flat = fx.Graph()
    inputs = {node: flat.placeholder(f"input_{index}") for index, node in enumerate(arguments)}
    flat.output(flat.graph_copy(graph, inputs))
    return fx.GraphModule({}, flat), [tensor.detach() for tensor in arguments.values()]


@contextmanager
def undone(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards, `tensors` and the random generators are as they were before."""
    saved = [tensor.detach().clone() for tensor in tensors]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    with torch.random.fork_rng(devices=list(devices)):
        try:
            yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                if not torch.equal(tensor, value):
                    tensor.data.copy_(value)


def _constants_to_arguments(module: fx.GraphModule, arguments: dict[fx.Node, Tensor]) -> None:
    """Replace tensors that the trace captured, such as cached views of weights, by arguments."""
    graph = module.graph
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        # A compiler assumes that arguments do not overlap, so a view becomes a view in the graph.
        base = next((n for n, known in arguments.items() if _contains(known, tensor)), None)
        if base is None:
            with graph.inserting_before(first):
                source = graph.placeholder(f"captured_{len(arguments)}")
            arguments[source] = tensor
        elif arguments[base].is_set_to(tensor):
            source = base
        else:
            with graph.inserting_before(node):
                layout = (base, tensor.shape, tensor.stride(), tensor.storage_offset())
                source = graph.call_function(torch.ops.aten.as_strided.default, layout)
        node.replace_all_uses_with(source)
        graph.erase_node(node)


def _contains(base: Tensor, view: Tensor) -> bool:
    storage = base.untyped_storage()
    shared = storage.data_ptr() == view.untyped_storage().data_ptr() and base.dtype == view.dtype
    return shared and (base.is_set_to(view) or base.nbytes == storage.nbytes())


def _return_random_draws(graph: fx.Graph) -> None:
    """Keep unused draws alive as extra outputs, so that the random stream is the eager one."""
    draws = [
        node
        for node in graph.nodes
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        and isinstance(node.meta.get("val"), Tensor)
    ]
    output = graph.output_node()
    results: Sequence[fx.Node] = output.args[0]  # type: ignore[assignment]
    output.args = ([*results, *draws],)
