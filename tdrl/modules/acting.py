"""Acting through compiled code, for as long as the networks are what was compiled."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from tdrl.internals.layers import is_plain_call
from tdrl.tracing.function import CompiledFunction

Acting = Callable[[Tensor], Sequence[Tensor]]
_PLAIN_LAYERS = (nn.Linear, nn.ReLU, nn.Tanh, nn.Identity, nn.Sequential, nn.ModuleList)


class CompiledActing:
    """Keeps a function of the observation compiled while some modules stay as they are.

    New values in their tensors are followed anyway. Any other change is noticed at the next call:
    a replaced tensor or layer, another attribute, a hook.
    """

    def __init__(self) -> None:
        self._function: Acting | None = None
        self._watch: _Watch | None = None
        self._just_changed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy compiles for its own tensors

    def get(
        self, modules: list[nn.Module], make: Callable[[], Acting | None], example: Tensor
    ) -> Acting | None:
        """Return the compiled function, or None if the caller has to call the modules itself.

        Args:
            modules: All that the function depends on.
            make: Returns the function for the modules as they are now, or None if there is none.
            example: An observation.
        """
        if self._watch is not None and self._watch.is_current(modules):
            if self._just_changed:
                self._just_changed, self._function = False, _compile(modules, make, example)
            return self._function
        # Modules that change at every step would spend their time compiling, so wait for one.
        self._just_changed = self._watch is not None
        self._function = None if self._just_changed else _compile(modules, make, example)
        self._watch = _Watch(modules)
        return self._function


def _compile(
    modules: list[nn.Module], make: Callable[[], Acting | None], example: Tensor
) -> Acting | None:
    layers = [layer for module in modules for layer in module.modules()]
    tensors = [example, *(tensor for module in modules for tensor in module.parameters())]
    if all(map(_is_plain, layers)) and all(t.is_cpu for t in tensors) and (function := make()):
        return CompiledFunction(function, example)
    return None


def _is_plain(layer: nn.Module) -> bool:
    """Tell whether a layer only computes, so that a trace holds all that it does."""
    known = type(layer) in _PLAIN_LAYERS or type(layer).__module__.startswith("tdrl.")
    return known and is_plain_call(layer) and not any(map(callable, vars(layer).values()))


class _Watch:
    """The objects that some modules hold, and where their tensors' data lies."""

    def __init__(self, modules: list[nn.Module]) -> None:
        attributes = [vars(layer) for module in modules for layer in module.modules()]
        # Parameters, buffers, layers and hooks are each a dict among the attributes.
        inner = [value for own in attributes for value in own.values() if isinstance(value, dict)]
        self._filled = [*attributes, *filter(None, inner)]
        self._empty = [own for own in inner if not own]
        self._modules, self._objects = modules, self._held()
        self._tensors = [each for each in self._objects if isinstance(each, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._plain = is_plain_call(modules[0])  # it also tells of global hooks

    def is_current(self, modules: list[nn.Module]) -> bool:
        held = self._held()
        return (
            modules == self._modules
            and len(held) == len(self._objects)
            and all(map(is_, held, self._objects))
            and not any(self._empty)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and is_plain_call(modules[0]) == self._plain
        )

    def _held(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._filled)))
