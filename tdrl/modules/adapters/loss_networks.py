"""TorchRL's networks given straight to a loss, which has no env to take their sizes from.

The sizes are read off the actor. From there they take the same way as in a run: `Blueprint`.
"""

from typing import Any

import torch
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded
from torchrl.modules import TanhModule

from tdrl.errors import TdrlError
from tdrl.modules.adapters.blueprint import Blueprint, Networks
from tdrl.modules.adapters.from_torchrl import StockDistribution, check_actor, entries_for
from tdrl.modules.networks.actors import ContinuousActor, DeterministicActor, GaussianActor
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.networks.structure import device_of
from tdrl.spaces import MASK, ActionSpace, Feature, Spaces


def as_actor(actor: Any, kind: type) -> Any:
    """Return a TorchRL actor as one of the class `kind` that shares its weights; others as given.

    Raises:
        TdrlError: It does not fit that role, or its sizes cannot be told.
    """
    if not isinstance(actor, TensorDictModuleBase):
        return actor
    check_actor(actor)
    with torch.random.fork_rng(devices=[]):
        spaces = _spaces(actor, _actions_of(actor))
        if spaces.action.discrete == issubclass(kind, ContinuousActor):
            raise TdrlError(f"This loss is not for an actor of {spaces.action.kind} actions.")
        if kind is GaussianActor and not is_probabilistic(actor):
            raise TdrlError("This loss needs a ProbabilisticActor with a TanhNormal.")
        adopted: Any = Blueprint(spaces, Networks(actor=actor)).actor(kind, ())
    if isinstance(adopted, DeterministicActor) and not adopted.net_gives_actions:
        raise TdrlError(
            f"The actor's `action` must stay between {list(spaces.action.low)} and "
            f"{list(spaces.action.high)}. End it with TanhModule(['action'], spec=env.action_spec)."
        )
    return adopted.to(device_of(actor))


def as_distribution_actor(actor: Any) -> Any:
    """Return a `ProbabilisticActor` as an actor whose samples are its actions; others as given."""
    if not isinstance(actor, TensorDictModuleBase):
        return actor
    check_actor(actor)
    if not is_probabilistic(actor):
        raise TdrlError("This loss needs a distribution over actions: give a ProbabilisticActor.")
    if MASK in actor.in_keys:
        raise TdrlError(
            "This loss cannot give a TorchRL actor its action mask. Give the actor to tdrl.train, "
            "or train it with TorchRL's loss."
        )
    return StockDistribution(actor)


def as_critic(critic: Any, actor: Any) -> Any:
    """Return a `ValueOperator`, or a list of networks, as a `Critic`; others as given."""
    if not isinstance(critic, TensorDictModuleBase | list | tuple | nn.ModuleList):
        return critic
    if hasattr(actor, "bounds"):
        action = _box(actor.bounds.low, actor.bounds.high, actor.bounds.size)
    else:
        action = ActionSpace((), "int64", choices=actor.choices)
    with torch.random.fork_rng(devices=[]):
        plan = Blueprint(_spaces(actor, action), Networks(critic=critic))
        return plan.own_critic(plan.own.critics)


def is_probabilistic(actor: Any) -> bool:
    """Tell whether an actor is TorchRL's, and has a distribution."""
    return isinstance(actor, ProbabilisticTensorDictSequential)


def _spaces(actor: nn.Module, action: ActionSpace) -> Spaces:
    has_masks = MASK in getattr(actor, "in_keys", ()) or getattr(actor, "mask_size", 0) > 0
    masks = (Feature((MASK,), (action.size,)),) if has_masks else ()
    return Spaces((Feature((), (_inputs_of(actor),)),), action, masks=masks)


def _inputs_of(actor: Any) -> int:
    sizes = [layer.in_features for layer in actor.modules() if hasattr(layer, "in_features")]
    if not sizes or not sizes[0]:
        raise TdrlError(
            "The actor's number of inputs cannot be told from its first linear layer. If that is "
            "lazy, call the actor once. Otherwise give the loss the `actor` and `own_critic` of "
            "Blueprint(env.spaces, Networks(actor=...))."
        )
    return int(sizes[0])


def _actions_of(actor: Any) -> ActionSpace:
    x = torch.zeros(2, _inputs_of(actor), device=device_of(actor))
    try:
        with evaluating(actor):
            outputs = actor(entries_for(actor, x))
            distribution = actor.get_dist(outputs) if is_probabilistic(actor) else None
            action = outputs["action"]
    except (RuntimeError, KeyError) as error:
        raise TdrlError(
            f"The actor must turn [batch, {x.shape[1]}] into `action`, but it failed: {error}"
        ) from error
    scores = getattr(distribution, "logits", outputs.get("action_value", None))
    if scores is not None:
        return ActionSpace((), "int64", choices=scores.shape[-1])
    size = action.shape[-1]
    if distribution is not None:
        return _box(getattr(distribution, "low", -1), getattr(distribution, "high", 1), size)
    for layer in actor.modules():
        if isinstance(layer, TanhModule) and "action" in layer.out_keys:
            return _box(layer.action_low, layer.action_high, size)
    spec: Any = (getattr(actor, "spec", None) or {}).get("action", None)
    is_bounded = isinstance(spec, Bounded)
    return _box(spec.space.low, spec.space.high, size) if is_bounded else _box(-1, 1, size)


def _box(low: Tensor | float, high: Tensor | float, size: int) -> ActionSpace:
    def row(bound: Tensor | float) -> tuple[float, ...]:
        return tuple((torch.as_tensor(bound).cpu() * torch.ones(size)).view(-1, size)[0].tolist())

    return ActionSpace((size,), "float32", row(low), row(high))
