"""What all of our losses do in order to keep the contract of TorchRL's `LossModule`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, TensorDictParams, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS

from tdrl.errors import TdrlError
from tdrl.modules.networks.layers import evaluating, reset_all


class EstimatorError(TdrlError, NotImplementedError):
    """A loss cannot work with the value estimator that it was given."""


class LossContract:
    """A mixin for a `LossModule`: true `in_keys`, and networks that can be reset and moved."""

    tensor_keys: Any
    loss_mask_key: Any

    @property
    def in_keys(self) -> list[NestedKey]:
        """The entries that a batch must have. `set_keys` renames them."""
        return vars(self).setdefault("_reads", [])

    @in_keys.setter
    def in_keys(self, keys: Sequence[NestedKey]) -> None:
        vars(self)["_reads"] = [unravel_key(key) for key in keys]

    def set_keys(self, **keys: NestedKey | None) -> None:
        """Rename entries, as in `set_keys(action=("agent", "torque"))`. None restores a name."""
        before = self._places()
        super().set_keys(**keys)  # type: ignore[misc]
        moved = dict(zip(before, self._places(), strict=True))
        self.in_keys = [moved.get(key, key) for key in self.in_keys]

    def convert_to_functional(
        self, module: Any, module_name: str, *more: Any, **options: Any
    ) -> None:
        """Register a network as `LossModule` does, and remember which layers it has."""
        super().convert_to_functional(module, module_name, *more, **options)  # type: ignore[misc]
        networks = list(module) if isinstance(module, list | tuple) else [module]
        vars(self).setdefault("_given", {})[module_name] = networks, _weighted_layers(networks[0])
        self._share_tensors()

    def networks(self, *names: str) -> list[Any]:
        """Return the networks that were registered under `names`, or else all of them."""
        given = vars(self).get("_given", {})
        return [network for name in names or given for network in given[name][0]]

    def check_networks(self) -> None:
        """Raise a `TdrlError` if a network has other weights than those that this loss trains."""
        for name, ((network, *_), layers) in vars(self).get("_given", {}).items():
            present = dict(network.named_modules())
            gone = any(present.get(place) is not layer for place, layer in layers.items())
            if gone or _weighted_layers(network).keys() - layers.keys():
                raise TdrlError(
                    f"Layers with weights were added to the {name}, moved or replaced after its "
                    "loss was built. Build the loss and the optimiser after such an edit."
                )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new weights for all networks, in place, and copy them to the target networks."""
        children = dict(self.named_children())  # type: ignore[attr-defined]
        modules = [child for child in children.values() if not isinstance(child, TensorDictParams)]
        reset_all(*self.networks(), *modules)
        for name, targets in children.items():
            if name.startswith("target_") and name.endswith("_params"):
                sources = getattr(self, name.removeprefix("target_"))
                for key, target in targets.items(True, True):
                    target.copy_(sources[key])

    def reset_parameters_recursive(self) -> None:
        """Do as `reset_parameters`, under the name that TorchRL uses."""
        self.reset_parameters()

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Call the networks without gradients, and with no effect on them or on the generator."""
        with torch.random.fork_rng(devices=[]), ExitStack() as stack:
            for network in (self, *self.networks()):
                stack.enter_context(evaluating(network))  # type: ignore[arg-type]
            yield

    def counted_rows(self, batch: TensorDictBase) -> Tensor | None:
        """Return which rows are not padding, by TorchRL's `loss_mask_key`; or None if all count."""
        keys = AUTO_LOSS_MASK_KEYS if self.loss_mask_key == "auto" else [self.loss_mask_key]
        masks = [batch.get(key, None) for key in keys if key is not None]
        found = [mask.reshape(batch.shape) for mask in masks if mask is not None]
        return reduce(torch.logical_and, found) if found else None

    def _places(self) -> list[NestedKey]:
        names = vars(self.tensor_keys).values()
        return [unravel_key(place) for name in names for place in (name, ("next", name))]

    def _share_tensors(self) -> None:
        """TorchRL copies a list of networks into a stack, and buffers whenever they are moved."""
        for name, (networks, _) in vars(self).get("_given", {}).items():
            params = getattr(self, f"{name}_params")
            for index, network in enumerate(networks):
                for key, tensor in params.items(True, True):
                    own: Any = reduce(getattr, [key] if isinstance(key, str) else key, network)
                    if own is not tensor:
                        own.data = tensor.data[index] if params.ndim else tensor.data

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)  # type: ignore[misc]
        self._share_tensors()
        return self


class KeyedModule(TensorDictModuleBase):
    """A network as a TensorDictModule whose keys follow a loss's `set_keys`.

    `reads` and `writes` are the fields of `keys`, the loss's `tensor_keys`, that name the
    network's inputs and its output.
    """

    def __init__(self, module: nn.Module, keys: Any, reads: Sequence[str], writes: str) -> None:
        super().__init__()
        self.module, self.keys, self._reads, self._writes = module, keys, reads, writes

    @property
    def in_keys(self) -> list[NestedKey]:
        return [getattr(self.keys, name) for name in self._reads]

    @property
    def out_keys(self) -> list[NestedKey]:
        return [getattr(self.keys, self._writes)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.out_keys[0], self.module(*map(tensordict.get, self.in_keys)))


def check_multi_step(batch: TensorDictBase, loss: Any) -> None:
    """Refuse rows of TorchRL's `MultiStep` with another discount, or that bootstrap past an end.

    By default it moves the next observation, but not `terminated`. That shows in a batch where a
    longer row goes on from the very observation at which another terminates.
    """
    if not all(key in batch for key in ("nonterminal", "steps_to_next_obs", "gamma")):
        return
    keys, steps = loss.tensor_keys, batch["steps_to_next_obs"].reshape(-1)
    ends = batch["next", keys.terminated].reshape(-1)
    is_long = steps > 1
    following = batch["next", keys.observation].detach().reshape(len(ends), -1).float()
    weights = torch.arange(4.0 * following.shape[1], device=ends.device).square().sin()
    digests = following @ weights.reshape(-1, 4)  # so that large observations cost little more
    is_same = (digests[:, None] == digests).all(-1)
    if (is_same & is_long[:, None] & ends & ~(is_long & ends).any()).any():
        raise TdrlError(
            "These rows of TorchRL's MultiStep bootstrap from a termination, since it does not "
            "move `terminated` along with the next observation. Set multi_step.done_keys = "
            '("done",) before collecting, or use the n_step of an EpisodicBuffer.'
        )
    if ((batch["gamma"].reshape(-1) - loss.discount**steps).abs() > 1e-4).any():
        raise TdrlError(
            "These rows of TorchRL's MultiStep sum their rewards with another gamma than the "
            f"loss's discount, {float(loss.discount):.6g}. Give both the same."
        )


def _weighted_layers(network: nn.Module) -> dict[str, nn.Module]:
    layers = network.named_modules()
    return {name: layer for name, layer in layers if list(layer.parameters(recurse=False))}
