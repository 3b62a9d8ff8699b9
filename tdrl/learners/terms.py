"""Finding the outputs of a loss that are meant to be minimised, but would not be."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from tdrl.errors import TdrlError

NAMING = "Only top-level outputs whose names begin with `loss` are minimised"
_NAMED_LIKE_A_TERM = re.compile("loss|penalty|regulari[sz]", re.IGNORECASE)


class TermCheck:
    """Checks a loss's outputs whenever their names change, or which of them have gradients."""

    def __init__(self) -> None:
        self.outputs: Any = None
        """The latest outputs that are yet to be checked. A trace only gives them when recorded."""
        self._checked: object = None
        self._detached: list[str] = []

    def __call__(self, loss: nn.Module, optimizer: Optimizer, values: dict[str, float]) -> None:
        """Raise a `TdrlError` if a term has no effect. `values` are the means of the outputs."""
        outputs, self.outputs = self.outputs, None
        if outputs is not None:
            is_nested = isinstance(outputs, TensorDictBase)
            items = outputs.items(True, True) if is_nested else outputs.items()
            tensors = {key: x for key, x in items if isinstance(x, Tensor)}
            layout = [(key, x.requires_grad) for key, x in tensors.items()]
            if layout != self._checked:
                parameters = [p for group in optimizer.param_groups for p in group["params"]]
                self._detached = _check(tensors, loss, parameters)
                self._checked = layout
        for name in self._detached:
            if values.get(name):  # a term that is turned off is often a constant 0
                raise TdrlError(
                    f"`{name}` has no gradient, so minimising it does nothing. Compute it without "
                    "detach() and no_grad(). If it is only to be logged, give it a name that does "
                    "not begin with `loss`."
                )


def graph_of(tensors: Iterable[Tensor]) -> list[Any]:
    """Return the nodes of the autograd graph behind `tensors`."""
    nodes: list[Any] = [x.grad_fn for x in tensors if x.grad_fn is not None]
    seen = {*nodes, None}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def leaves_of(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors to which `backward` of these would give gradients."""
    leaves = [x for x in tensors if x.is_leaf and x.requires_grad]
    return leaves + [node.variable for node in graph_of(tensors) if hasattr(node, "variable")]


def _check(outputs: dict[Any, Tensor], loss: nn.Module, parameters: Sequence[Tensor]) -> list[str]:
    """Refuse a misnamed term and an untrained actor. Return the terms that are detached."""
    terms = {k: x for k, x in outputs.items() if isinstance(k, str) and k.startswith("loss")}
    minimised = set(graph_of(terms.values()))
    untrained = {p for p in parameters if p.requires_grad} - set(leaves_of(*terms.values()))
    for key, value in outputs.items():
        if value.grad_fn is None or value.grad_fn in minimised:
            continue
        if _NAMED_LIKE_A_TERM.search(str(key)) or not untrained.isdisjoint(leaves_of(value)):
            name = (key if isinstance(key, str) else "_".join(key)).lower().replace("loss", "")
            raise TdrlError(
                f"The loss's output {key!r} has a gradient, but is not minimised. {NAMING}: call "
                f"it `loss_{name.strip('_')}`. If it is only to be logged, detach() it."
            )
    named = list(loss.named_parameters())
    actor = {p for name, p in named if name.startswith("actor") and p.requires_grad}
    if "loss_actor" in terms and actor and actor <= untrained:
        raise TdrlError(
            "No gradient of `loss_actor` reaches the actor, so it would never learn. Compute the "
            "actor's action and its value without detach() and no_grad()."
        )
    if not untrained and not all(p.requires_grad for _, p in named):
        return []  # a frozen network, as during --catch-up, leaves its term without a gradient
    return [name for name, term in terms.items() if not term.requires_grad]
