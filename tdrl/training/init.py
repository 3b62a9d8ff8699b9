"""A new run's policy starts from an earlier run's or a controller, and its critics catch up."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdrl.algorithms.inheritance import find_init
from tdrl.config.run_config import RunConfig
from tdrl.errors import log
from tdrl.learners.eager import named_tensors
from tdrl.modules import Policy
from tdrl.modules.carry_over import carry_over, start_at_zero
from tdrl.modules.networks.layers import layers_with_modes
from tdrl.training.checkpoint import read_checkpoint
from tdrl.training.data import RunData
from tdrl.training.kept import kept_states

_TEMPERATURES = "log_alpha", "log_choice_alpha"


def start_policy(
    config: RunConfig, policy: Policy, loss: Any, parts: Mapping[str, Any], data: RunData
) -> None:
    """Give a new run's policy and its `parts` what they start from."""
    if config.init is not None:  # new statistics would change how its policy acts
        _start_from_init(Path(config.init), policy, loss, parts)
        return
    data.observe_earlier_data(policy)
    if config.controller is not None:
        start_at_zero(policy)
        if isinstance(loss := _critics_loss(parts.get("learner"), loss), nn.Module):
            _copy_to_targets(loss)


def _start_from_init(source: Path, policy: Policy, loss: Any, parts: Mapping[str, Any]) -> None:
    """Give a new run the networks and the statistics of the run or policy file `source`.

    A kept checkpoint brings its own critics, and any other policy those of its run's latest one.

    Args:
        policy: It must fit the earlier one.
        loss: Its other networks are taken if they fit, and otherwise stay new.
        parts: Each that has `start_from(state)` gets the state of its namesake in that run.
    """
    source, run_dir = find_init(source)
    carry_over(source, policy)
    states = kept_states(source) or {}
    if not states and run_dir and (path := run_dir / "checkpoints/latest.safetensors").is_file():
        states = read_checkpoint(path)
    for name, part in parts.items():
        if hasattr(part, "start_from") and states.get(name) is not None:
            part.start_from(states[name])

    taken, new = ["the policy"], list[str]()
    loss = _critics_loss(parts.get("learner"), loss)
    if isinstance(loss, nn.Module):
        learner = states.get("learner", {})
        stored = learner.get("critic", learner).get("loss", {})  # TRPO nests its critic's learner
        # Values in another unit of reward would be further off than new ones.
        same_unit = ("reward scale" in parts) == ("reward scale" in states)
        for name, tensors in _other_networks(loss, policy).items():
            (taken if same_unit and _fill(tensors, stored, name) else new).append(_spell(name))
        _copy_to_targets(loss)
    rest = f" New, since it has none that fit: {', '.join(new)}." if new else ""
    log.info(f"Starting from {source}, with {', '.join(taken)}.{rest}")


def catch_up(
    config: RunConfig, policy: Policy, learner: Any, start: int, cleanup: ExitStack
) -> Callable[[int], None]:
    """Return a function of the step, which holds the policy and the temperature still at first.

    That lasts until `catch_up` frames after the step `start`. Their parameters get no gradients
    meanwhile, so this works with any loss, and the observation statistics and those of batch norm
    stay as they are. A learner without critics is held only until `start`.
    """
    if not config.has_head_start:
        return lambda _: None
    held = _held_tensors(policy, _critics_loss(learner)) if config.catch_up else []
    until = start + (config.catch_up or 0) if held else start
    if until >= config.steps and held:
        log.warning(
            f"The warm-up and --catch-up last {until:,} frames, so in {config.steps:,} steps the "
            "policy stays as it starts. Raise --steps, or lower --catch-up."
        )
    training = [layer for layer in layers_with_modes(policy) if layer.training]

    def release(free: bool = True) -> None:
        # Statistics that move under fixed weights change the actions as much as updates would.
        policy.keeps_statistics = not free and config.init is not None
        for tensor in held:
            tensor.requires_grad_(free)
        for layer in training:
            layer.training = free

    cleanup.callback(release)
    return lambda step: release(step >= until)


def _held_tensors(policy: Policy, loss: Any) -> list[Tensor]:
    if not isinstance(loss, nn.Module):
        return []
    others = _other_networks(loss, policy)
    if not others.keys() - {*_TEMPERATURES}:
        return []
    own = {tensor.data_ptr() for tensor in policy.parameters()}
    # The actor of a TorchRL loss may be other Parameters over the same memory.
    shared = [tensor for tensor in named_tensors(loss).values() if tensor.data_ptr() in own]
    temperatures = [x for name in _TEMPERATURES for x in others.get(name, {}).values()]
    tensors = [*policy.parameters(), *shared, *temperatures]
    return [tensor for tensor in tensors if tensor.requires_grad]


def _critics_loss(learner: Any, default: Any = None) -> Any:
    return getattr(getattr(learner, "critic_learner", learner), "loss", default)


def _other_networks(loss: nn.Module, policy: nn.Module) -> dict[str, dict[str, Tensor]]:
    """The tensors of each child of the loss that is trained and is no part of the policy."""
    own = {tensor.data_ptr() for tensor in policy.state_dict().values() if torch.is_tensor(tensor)}
    networks: dict[str, dict[str, Tensor]] = {}
    for name, tensor in named_tensors(loss).items():
        if tensor.data_ptr() not in own and not name.startswith("target_"):
            networks.setdefault(name.partition(".")[0], {})[name] = tensor
    return {
        name: tensors
        for name, tensors in networks.items()
        if any(tensor.requires_grad for tensor in tensors.values())
    }


@torch.no_grad()
def _fill(tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor], network: str) -> bool:
    """Copy a whole network from `stored` if it is there in the same shape, and tell if it was."""
    offered = {name for name in stored if name.partition(".")[0] == network}
    is_whole = offered == tensors.keys() or (network.startswith("actor") and offered >= {*tensors})
    if not is_whole or any(stored[name].shape != own.shape for name, own in tensors.items()):
        return False
    if not all(stored[name].isfinite().all() for name in tensors):  # a temperature of 0
        return False
    for name, tensor in tensors.items():
        tensor.copy_(stored[name])
    return True


@torch.no_grad()
def _copy_to_targets(loss: nn.Module) -> None:
    tensors = named_tensors(loss)
    for name, target in tensors.items():
        if name.startswith("target_") and "." in name and name.removeprefix("target_") in tensors:
            target.copy_(tensors[name.removeprefix("target_")])


def _spell(network: str) -> str:
    name = network.removesuffix("_params").removesuffix("_network").replace("_", " ")
    words = {"log alpha": "temperature", "actor": "actor's deviation", "qvalue": "critic"}
    return f"the {words.get(name, name)}"
