"""A new policy's first weights: a stored policy's, also of another algorithm, or a zero output."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from tdrl.errors import TdrlError
from tdrl.modules.networks.steps import random_entries
from tdrl.modules.policy import Policy
from tdrl.modules.saving.form import read_policy_file
from tdrl.spaces import Spaces

_FIRST_STD = 0.1  # of an actor that had none, before its tanh
_DEVIATION = "actor.log_std"  # of an on-policy actor
_SINCE_VERSION_3 = re.compile(r"normalizer\.(extremes|steps)$|^encoder\.brightness\.")
_WHO_HAS = {
    "gaussian": "a squashed Gaussian (sac, tqc, redq, mbpo)",
    "deterministic": "deterministic (td3, ddpg, d4pg, td3bc, iql, bc)",
    "normal": "a clipped Gaussian (ppo, a2c, trpo)",
    "squashed-mean": "a Gaussian with --squash-mean (ppo, a2c, trpo)",
    "categorical": "a softmax (ppo, a2c, trpo, bc, sac)",
    "multi-categorical": "several softmaxes (ppo, a2c, trpo, bc)",
    "mixed-normal": "softmaxes with a clipped Gaussian (ppo, a2c, bc)",
    "mixed-gaussian": "that of sac for several choices",
    "q-network": "a network of action values (dqn)",
}
_SQUASHED = {"gaussian", "deterministic", "squashed-mean"}


@torch.no_grad()
def carry_over(source: Path, policy: Policy) -> None:
    """Make `policy` act as the one in `source`, a run's folder or a policy file, in place.

    Actors whose best action is the tanh of a network's output fit each other, whatever their noise.

    Raises:
        TdrlError: If the spaces or the networks do not fit. It names the difference.
    """
    stored, own = read_policy_file(source), policy.describe()
    tensors, weights = policy.module.state_dict(), dict(stored["weights"])
    spaces = Spaces.from_json(stored["spaces"])
    try:
        _check_spaces(spaces, policy.spaces)
        _check_actor(stored, own)
        if stored["actor"] != own["actor"] and own["actor"] in _SQUASHED:
            _convert_last_layer(weights, tensors, policy.spaces.action.size)
            weights.pop(_DEVIATION, None)
            weights |= {name: tensors[name] for name in tensors.keys() & {_DEVIATION}}
        _check_tensors(weights, tensors)
    except TdrlError as error:
        raise TdrlError(f"--init {source} does not fit this run: {error}.") from None
    policy.module.load_state_dict(weights)


@torch.no_grad()
def start_at_zero(policy: Policy, std: float = 0.3) -> None:
    """Make a policy's best action 0 everywhere, by clearing its actor's last linear layer.

    A Gaussian actor like SAC's gets the deviation `std`, in units of half its range.
    """
    actor: Any = getattr(policy.module, "actor", policy.module)
    size = policy.spaces.action.size
    layers = [layer for layer in actor.modules() if isinstance(layer, nn.Linear)]
    heads = [layer for layer in layers[-2:-1] if layer.out_features == size] + layers[-1:]
    for layer in heads:  # a network of the user's may have one for the mean and one for the noise
        layer.weight.zero_()
        if layer.bias is not None:
            layer.bias[:size], layer.bias[size:] = 0, math.log(std)
    with torch.random.fork_rng(devices=[]):
        entries = TensorDict(random_entries(policy.spaces, 8), [8])
    is_zero = not policy(entries)["action"].any()
    policy.reset()
    if not is_zero:
        raise TdrlError(
            "With a controller the policy has to start from 0, and your actor does not. Have it "
            "end in an nn.Linear, or make its first outputs 0 yourself."
        )


def _check_spaces(theirs: Spaces, ours: Spaces) -> None:
    def describe(spaces: Spaces) -> dict[str, Any]:
        return {
            "observation size": spaces.observation_size,
            "image shapes": [image.image_shape for image in spaces.images.values()],
            "--frame-stack": spaces.frame_stack,
            "size of --privileged": spaces.privileged_size,
            "number of agents": len(spaces.agents) or 1,
            "kind of action": spaces.action.kind,
            "action size": spaces.action.size,
            "number of values of each choice": spaces.action.parts,
        }

    if theirs.past != ours.past:
        raise TdrlError(
            f"its policy has {_past(theirs)}, and this one has {_past(ours)}. Both add inputs to "
            "the networks. To learn from its data instead, use --buffer"
        )
    _require_same(describe(theirs), describe(ours))
    # A policy that was learned from a log has one flat vector, whose entries have no names.
    old, new = (", ".join(f.name for f in each.features if f.path) for each in (theirs, ours))
    if old and new and old != new:
        raise TdrlError(f"it observes {old}, and this env gives {new}")
    bounds = [[list(each.action.low), list(each.action.high)] for each in (theirs, ours)]
    if not np.allclose(bounds[0], bounds[1]):
        if theirs.corrected:
            raise TdrlError(f"its --max-correction is {bounds[0][1]}, and here {bounds[1][1]}")
        raise TdrlError(f"its actions have the bounds {bounds[0]}, and this env's have {bounds[1]}")


def _past(spaces: Spaces) -> str:
    if spaces.history is None:
        return "neither --history nor --smoothness"
    return f"--history {spaces.history.length}" if spaces.history.length > 1 else "--smoothness"


def _check_actor(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    kinds = theirs["actor"], ours["actor"]
    if kinds[0] != kinds[1] and not {*kinds} <= _SQUASHED:
        first, second = (_WHO_HAS.get(kind, "a module of your own") for kind in kinds)
        raise TdrlError(
            f"its actor is {first}, and this one is {second}. To learn from its data instead, "
            "use --buffer"
        )
    is_custom = bool(theirs.get("custom"))
    if is_custom != bool(ours["custom"]):
        raise TdrlError(f"only {'it' if is_custom else 'this run'} has a network of your own")

    def describe(policy: Mapping[str, Any]) -> dict[str, Any]:
        settings = {} if is_custom else policy.get("settings", {})
        return {
            "--hidden": settings.get("hidden"),
            "--activation": settings.get("activation", "relu"),
            "--dueling": settings.get("dueling"),
            "--normalize": policy.get("normalize"),
            "--damp-spikes": policy.get("damp_spikes", False),
            "--recurrent": policy.get("blueprint", {}).get("recurrent"),
            "--share-parameters": not policy.get("blueprint", {}).get("separate"),
        }

    _require_same(describe(theirs), describe(ours))


def _check_tensors(theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> None:
    filled_in = {name for name in ours if _SINCE_VERSION_3.search(name)}
    names = sorted(theirs.keys() | ours.keys() - filled_in)

    def describe(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        found = {key: list(tensors[key].shape) if key in tensors else "missing" for key in names}
        for side in ("low", "high"):
            if (bound := tensors.get(f"actor.bounds.{side}")) is not None:
                found[f"--action-{side}"] = bound.tolist()
        return found

    _require_same(describe(theirs), describe(ours))


def _require_same(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    for name, value in theirs.items():
        if value != ours[name]:
            raise TdrlError(f"its {name} is {value}, and here it is {ours[name]}")


def _convert_last_layer(weights: dict[str, Tensor], own: Mapping[str, Tensor], size: int) -> None:
    """Drop the outputs for the log deviation, or add outputs that give a constant one."""
    for name in [name for name in own if name.startswith("actor.net.")][-2:]:
        if name not in weights or {len(weights[name]), len(own[name])} != {size, 2 * size}:
            continue
        mean = weights[name][:size]
        log_std = torch.full_like(mean, math.log(_FIRST_STD) if mean.ndim == 1 else 0.0)
        weights[name] = torch.cat([mean, log_std])[: len(own[name])]
