"""The one saved form of a policy, from which files, workers and exports all build it again.

It is a dict of JSON values and tensors: the description of the networks, their `weights`, and a
`program` if the description alone would not bring them back.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tdrl.errors import StorageError, quiet
from tdrl.files import load_tree, save_tree
from tdrl.modules.adapters.blueprint import Blueprint, Networks
from tdrl.modules.adapters.checks import fit_to_extras
from tdrl.modules.adapters.stock_policy import StockNetwork
from tdrl.modules.networks.actors import Actor, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.networks.agents import PerAgent
from tdrl.modules.networks.mixed import MixedGaussianActor, MixedNormalActor
from tdrl.modules.networks.specs import with_stored_range
from tdrl.modules.networks.steps import ActorNetwork, PolicyNetwork
from tdrl.modules.networks.stochastic import (
    CategoricalActor,
    MultiCategoricalActor,
    NormalActor,
    SquashedMeanActor,
)
from tdrl.modules.networks.structure import structure
from tdrl.modules.saving.graphs import GraphError
from tdrl.modules.saving.programs import ProgramNetwork
from tdrl.spaces import Spaces

POLICY_FILE, BEST_POLICY_FILE = "policy.safetensors", "best.safetensors"
# Version 2 added programs, TorchRL policies, masks, privileged entries, stacks of frames and the
# moments that damp spikes; version 3, the normaliser's extremes and the brightness of images.
_FORMAT, _VERSION = "tdrl policy", 3
# The only classes that a saved policy can name. The names are part of the format.
_ACTORS: dict[str, type[Actor]] = {
    "gaussian": GaussianActor,
    "deterministic": DeterministicActor,
    "q-network": QNetwork,
    "normal": NormalActor,
    "squashed-mean": SquashedMeanActor,
    "categorical": CategoricalActor,
    "multi-categorical": MultiCategoricalActor,
    "mixed-normal": MixedNormalActor,
    "mixed-gaussian": MixedGaussianActor,
}


def describe(network: PolicyNetwork, spaces: Spaces) -> dict[str, Any]:
    """Return the description of a network, as JSON values.

    Its entry `custom` names the parts that it cannot bring back: the user's own networks, and ours
    if their layers, attributes or hooks have been edited.
    """
    if not isinstance(network, ActorNetwork):
        return {"actor": "torchrl", "custom": ["actor"]}
    actor, encoder = network.actor, network.encoder
    role = getattr(actor, "stands_for", type(actor))
    kind = next((name for name, cls in _ACTORS.items() if role is cls), None)
    separate = isinstance(getattr(actor, "net", None), PerAgent)
    description = {
        "normalize": network.normalizes,
        "damp_spikes": network.damps_spikes,
        "actor": kind,
        "settings": actor.settings if kind else {},
        "net_gives_actions": getattr(actor, "net_gives_actions", False),
        "blueprint": {"separate": separate, **(encoder.settings if encoder else {})},
    }
    return description | {"custom": _custom_parts(network, spaces, description)}


def restore(saved: dict[str, Any], spaces: Spaces, own: Networks) -> PolicyNetwork:
    """Build the network of a saved policy on the CPU, or fill the user's `own` with its weights.

    Raises:
        StorageError: It needs a module that is not given, or does not fit one that is.
    """
    if "program" in saved and own.actor is None and own.encoder is None:
        try:
            return ProgramNetwork(spaces, saved)
        except (GraphError, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise StorageError(
                f"Its program cannot be run: {error!s:.300} Its weights may still fill your own "
                "module, as load_policy(actor=...)."
            ) from error
    for part in saved.get("custom", [] if saved["actor"] in _ACTORS else ["actor"]):
        if getattr(own, part) is None:
            raise StorageError(f"It has a custom {part}: pass one as load_policy({part}=...).")
    if saved["actor"] is None and not isinstance(own.actor, Actor):
        raise StorageError("It has a subclass of Actor: pass one as load_policy(actor=...).")
    network = _build(saved, spaces, own)
    try:
        network.load_state_dict(saved["weights"])
    except RuntimeError as error:
        raise StorageError(f"Its weights do not fit: {error!s:.400}") from error
    return network


def policy_file(path: str | os.PathLike[str]) -> Path:
    """Return `path`, or the policy's file in it if it is a folder."""
    return Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)


def write_policy_file(path: str | os.PathLike[str], saved: dict[str, Any], spaces: Spaces) -> None:
    """Write a saved policy and its spaces to a file, or into a run's folder."""
    save_tree(policy_file(path), saved | {"spaces": spaces.to_json()}, _FORMAT, _VERSION)


def read_policy_file(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the saved policy in a file or a run's folder, with its `spaces`."""
    if not (path := policy_file(run_dir)).is_file():
        raise StorageError(f"There is no policy at {path}. Give the folder of a run.")
    return load_tree(path, _FORMAT, _VERSION)


def stored_spaces(run_dir: str) -> Spaces | None:
    """Return the spaces of a run's env, if the run has saved a policy."""
    with suppress(StorageError):
        return Spaces.from_json(read_policy_file(Path(run_dir).expanduser())["spaces"])
    return None


def _build(description: dict[str, Any], spaces: Spaces, own: Networks) -> PolicyNetwork:
    """A network like the one described, with new weights and around the `own` networks."""
    if description["actor"] == "torchrl" and own.actor is not None:
        return StockNetwork(own.actor, spaces)
    with torch.random.fork_rng(devices=[]):  # the caller's random stream must not move
        plan = Blueprint(with_stored_range(spaces), own, **description.get("blueprint", {}))
        if isinstance(own.actor, Actor):
            fit_to_extras(actor := own.actor, plan.features)
        else:
            actor = plan.actor(_ACTORS[description["actor"]], **description["settings"])
            if getattr(actor, "net_gives_actions", False):
                # An older file may hold such a network that was trained before a tanh.
                actor.net_gives_actions = description.get("net_gives_actions", False)
    damps_spikes = description.get("damp_spikes", False)
    return ActorNetwork(spaces, actor, description["normalize"], plan.encoder, damps_spikes)


def _custom_parts(network: ActorNetwork, spaces: Spaces, description: dict[str, Any]) -> list[str]:
    encoder, parts = network.encoder, []
    with torch.random.fork_rng(devices=[]), quiet():
        is_own = description["actor"] is None or network.actor.is_custom
        plain: Any = None if is_own else _build(description, spaces, Networks(encoder))
        if structure(plain) != structure(network):
            parts.append("actor")
        if encoder is not None:
            plain = Blueprint(spaces, **encoder.settings).encoder if encoder.own is None else None
            if structure(plain) != structure(encoder):
                parts.append("encoder")
    return parts
