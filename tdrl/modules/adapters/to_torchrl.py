"""Our actors and critics as the TensorDictModules that TorchRL's losses expect."""

import copy
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, distributions, nn
from torchrl import modules as stock
from torchrl.data import Composite, OneHot, TensorSpec

from tdrl.errors import TdrlError
from tdrl.modules.networks.actors import DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.networks.critics import Critic, StateValues
from tdrl.modules.networks.mixed import MixedBounds
from tdrl.modules.networks.specs import ActionBounds
from tdrl.modules.networks.stochastic import CategoricalActor, MultiCategoricalActor, NormalActor
from tdrl.spaces import MASK


def as_torchrl(network: nn.Module, action_spec: TensorSpec) -> Any:
    """Return one of our networks as TorchRL's losses and collectors take it.

    The result reads "observation" and any "action_mask", and its actions are in the env's own
    range. It shares the network's weights, except that the members of a larger ensemble are copies.

    | Network | Result |
    |---|---|
    | `GaussianActor` | a `ProbabilisticActor` with a `TanhNormal` |
    | `NormalActor` | one with an `IndependentNormal`, whose samples are not clipped |
    | `CategoricalActor`, `MultiCategoricalActor` | one with a categorical distribution |
    | `DeterministicActor` | an `Actor` |
    | `QNetwork` | a `QValueActor` |
    | `Critic` | a `ValueOperator`, or with several members a list of them |
    | `StateValues` | a `ValueOperator` |

    Args:
        action_spec: The spec of one env's action. If it is `OneHot`, so are the actions.
    """
    if isinstance(getattr(network, "bounds", None), MixedBounds):
        raise TdrlError("TorchRL's losses cannot train an actor of numbers and choices together.")
    if isinstance(network, Critic):
        reads, bounds = ["observation", "action"], ActionBounds(action_spec)
        members = [stock.ValueOperator(OnlyMember(one, bounds), reads) for one in _members(network)]
        return members if len(members) > 1 else members[0]
    if isinstance(network, StateValues):
        return stock.ValueOperator(network)
    mask = MASK if getattr(network, "mask_size", 0) else None
    if isinstance(network, QNetwork):
        return stock.QValueActor(network, spec=action_spec, action_mask_key=mask)
    if isinstance(network, DeterministicActor):
        return stock.Actor(ActorOutputs(network), spec=action_spec)
    names, kind, options = _distribution(network, action_spec)
    reads = ["observation", mask] if mask else ["observation"]
    return stock.ProbabilisticActor(
        TensorDictModule(ActorOutputs(network), reads, names),
        names,
        spec=Composite(action=action_spec),
        distribution_class=kind,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def _distribution(actor: nn.Module, spec: TensorSpec) -> tuple[list[str], Any, dict[str, Any]]:
    if isinstance(actor, GaussianActor):
        bounds = {"low": actor.bounds.low, "high": actor.bounds.high}
        if all(len(bound.unique()) == 1 for bound in bounds.values()):  # numbers are faster
            return ["loc", "scale"], stock.TanhNormal, {k: v[0].item() for k, v in bounds.items()}
        return ["loc", "scale"], stock.TanhNormal, bounds
    if isinstance(actor, NormalActor):
        return ["loc", "scale"], stock.IndependentNormal, {}
    if isinstance(actor, CategoricalActor):
        one_hot = isinstance(spec, OneHot)
        return ["logits"], stock.OneHotCategorical if one_hot else distributions.Categorical, {}
    if isinstance(actor, MultiCategoricalActor):
        return ["logits"], _SeveralChoices, {}
    raise TdrlError(f"as_torchrl takes tdrl's actors and critics, not a {type(actor).__name__}.")


class _SeveralChoices(distributions.Independent):
    def __init__(self, logits: Tensor) -> None:
        super().__init__(distributions.Categorical(logits=logits), 1)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode


class ActorOutputs(nn.Module):
    """An actor as a function to its action, its `loc` and `scale`, or its `logits`."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, observation: Tensor, mask: Tensor | None = None) -> Any:
        actor = self.actor
        if mask is not None:
            observation = torch.cat([observation, mask.to(observation)], dim=-1)
        if isinstance(actor, DeterministicActor):
            return actor.best_action(observation)
        if isinstance(actor, GaussianActor):
            mean, log_std = actor.mean_and_log_std(observation)
            return mean, log_std.exp()
        inner = actor.distribution(observation)
        inner = getattr(inner, "base_dist", inner)
        if isinstance(actor, NormalActor):
            bounds = actor.bounds
            return bounds.center + bounds.radius * inner.loc, bounds.radius * inner.scale
        return inner.logits


class OnlyMember(nn.Module):
    """A one-member critic, for any batch shape. With `bounds`, actions are in the env's range."""

    def __init__(self, critic: Critic, bounds: ActionBounds | None = None) -> None:
        super().__init__()
        self.critic, self.bounds = critic, bounds

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        if observation.ndim != 2:
            rows = (x.reshape(-1, x.shape[-1]) for x in (observation, action))
            return self(*rows).reshape(*action.shape[:-1], -1)
        return self.critic(observation, self.bounds.to_unit(action) if self.bounds else action)[0]


def _members(critic: Critic) -> list[Critic]:
    if critic.members == 1:
        return [critic]
    if not critic.is_batched or any(len(x) != critic.members for x in critic.parameters()):
        raise TdrlError("This ensemble has layers of your own. Convert one-member critics instead.")
    members = [copy.deepcopy(critic) for _ in range(critic.members)]
    for index, member in enumerate(members):
        member.members = 1
        for weight in member.parameters():
            weight.data = torch.clone(weight.data[index : index + 1])
    return members
