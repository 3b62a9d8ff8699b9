"""Trying a user's networks out, so that what is trained is also what acts and what is saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.modules import EGreedyModule

from tdrl.errors import TdrlError
from tdrl.modules.adapters.stock_policy import StockNetwork
from tdrl.modules.networks.actors import Actor, DeterministicActor, GaussianActor
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.networks.steps import ActorNetwork, PolicyNetwork, random_entries
from tdrl.modules.networks.stochastic import DistributionActor
from tdrl.modules.networks.structure import device_of, scratch_copy
from tdrl.spaces import MASK, Spaces

_ROWS = 17  # unlike any usual number of envs, so that actions kept for those show
_HIDDEN_STATE = (
    "The policy's action depends on its earlier calls, as with a queue of actions. That state "
    "would be lost in checkpoints, evaluations and exports. Subclass one of tdrl's actors, and "
    "keep it in `state_size` and `step`; see docs/networks.md. For a memory, set recurrent='gru'."
)


def check_policy(network: PolicyNetwork, spaces: Spaces) -> None:
    """Raise a `TdrlError` unless a policy acts as it is trained, by its inputs and state alone."""
    with scratch_copy(network) as fresh:
        entries, others = random_entries(spaces, _ROWS), random_entries(spaces, _ROWS)
        action = _act(fresh, entries)
    with scratch_copy(network) as used:
        _act(used, others)
        if len(action) != _ROWS or not _agree(_act(used, entries), action):
            raise TdrlError(_HIDDEN_STATE)
        if isinstance(used, StockNetwork) and used.rereads_its_outputs():
            raise TdrlError(_HIDDEN_STATE)
        mixed = {key: torch.cat([x[:1], others[key][1:]]) for key, x in entries.items()}
        if not _agree(_act(used, mixed)[0], action[0]):
            raise TdrlError(
                "The policy's action for one env depends on the other envs of the batch, as when "
                "a recurrent layer takes the batch for time. Compute each row by itself. For a "
                "memory, set recurrent='gru'."
            )
    if isinstance(network, ActorNetwork):
        features = network.encoder.output_spaces if network.encoder else spaces
        _check_forward(network.actor, features.observation_size)
    elif spaces.masks:
        is_allowed = spaces.action.allows(entries[MASK].numpy(), action.cpu().numpy())
        greedy = [layer for layer in network.modules() if isinstance(layer, EGreedyModule)]
        if not is_allowed or any(layer.action_mask_key is None for layer in greedy):
            raise TdrlError(
                "The env has action masks, and this policy would take forbidden actions. Let it "
                f"read {MASK!r}: QValueActor and EGreedyModule take action_mask_key={MASK!r}, and "
                "a ProbabilisticActor takes MaskedCategorical. Or give --no-action-masks."
            )


def fit_to_extras(actor: Actor, features: Spaces) -> None:
    """Tell an actor what follows its features, and refuse a subclass that ignores that."""
    if not features.extra_keys:
        return
    actor.read_extras(features.observation_spec())
    if type(actor).__module__.startswith("tdrl."):
        return
    generator, space = np.random.default_rng(0), features.action
    sizes = (features.observation_size, features.privileged_size)
    seen, hidden = (generator.normal(size=(_ROWS, size)) for size in sizes)
    mask = np.zeros((_ROWS, 0))
    if features.masks:  # it leaves one action in each row
        mask = np.hstack([np.eye(n)[generator.integers(n, size=_ROWS)] for n in space.counts])
    rows = [np.hstack(columns) for columns in ((seen, mask), (seen, hidden, mask))]
    try:
        with evaluating(actor):
            acting, learning = (
                actor.best_action(torch.from_numpy(x).float().to(device_of(actor))) for x in rows
            )
        is_right = _agree(acting, learning)
        is_right = is_right and (not features.masks or space.allows(mask, acting.cpu().numpy()))
    except RuntimeError:
        is_right = False
    if not is_right:
        raise TdrlError(
            f"Here the features are followed by {' and '.join(features.extra_keys)}, which "
            f"{type(actor).__name__} does not heed. Give its network self.seen(observation), and "
            "pass logits or values through self.masked(scores, observation)."
        )


def _act(network: PolicyNetwork, entries: Mapping[str, Tensor]) -> Tensor:
    torch.manual_seed(0)
    state = torch.zeros(_ROWS, network.state_size) if network.state_size else None
    try:
        return network.step({key: x.clone() for key, x in entries.items()}, state)[0].clone()
    except (RuntimeError, IndexError, ValueError) as error:
        raise TdrlError(
            f"The policy must act for any number of envs, but for {_ROWS} it failed: {error!s:.300}"
            "\nIf it keeps something for each env, do that in an Actor's `state_size` and `step`."
        ) from error


def _check_forward(actor: Any, features: int) -> None:
    """Losses call `forward`, while acting calls the method that `forward` is built on."""
    kind = type(actor)
    if isinstance(actor, DistributionActor):
        method = "distribution"
        is_ours = kind.distribution.__module__.startswith("tdrl.")
        agrees = not is_ours or kind.forward is nn.Module.forward
    elif isinstance(actor, DeterministicActor):
        method, agrees = "best_unit_action", _computes_as(DeterministicActor, actor, features)
    elif isinstance(actor, GaussianActor):
        method, agrees = "mean_and_log_std", _computes_as(GaussianActor, actor, features)
    else:
        return
    if not agrees:
        raise TdrlError(
            f"{kind.__name__} changes `forward`, which is not used for acting. Override "
            f"`{method}` instead, which both the loss and the policy use."
        )


def _computes_as(base: Any, actor: Actor, features: int) -> bool:
    with scratch_copy(actor) as trial:
        if trial is not actor:  # a new layer may start at zero, and hide the difference
            for weight in trial.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.02)
        x = torch.randn(_ROWS, features).to(device_of(trial))
        torch.manual_seed(0)
        found = trial(x)
        torch.manual_seed(0)
        wanted = base.forward(trial, x)
    return _agree(found[0], wanted[0]) if base is GaussianActor else _agree(found, wanted)


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-4, 1e-5, equal_nan=True)
