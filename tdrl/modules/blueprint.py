"""Building an algorithm's networks for an env, around those that the user brings."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tdrl.errors import TdrlError
from tdrl.modules.actors import Actor
from tdrl.modules.agents import Central, PerAgent
from tdrl.modules.critics import Critic
from tdrl.modules.encoder import Encoder
from tdrl.modules.layers import evaluating
from tdrl.modules.stochastic import NormalActor, StateValues
from tdrl.spaces import Feature, Spaces

SomeActor = TypeVar("SomeActor", bound=Actor)


@dataclass(frozen=True)
class Networks:
    """Modules of your own. They are used as they are: not copied, and not initialised again."""

    encoder: nn.Module | None = None
    actor: nn.Module | None = None
    critic: nn.Module | Sequence[nn.Module] | None = None

    @property
    def critics(self) -> list[nn.Module]:
        several = isinstance(self.critic, list | tuple | nn.ModuleList)
        return list(self.critic) if several else [self.critic] if self.critic is not None else []  # type: ignore[arg-type, list-item]


class Blueprint:
    """`spaces` are the env's, and `features` what actors and critics see of them.

    Args:
        separate: each agent has an actor and a critic of its own.
    """

    def __init__(
        self,
        spaces: Spaces,
        own: Networks | None = None,
        *,
        recurrent: str | None = None,
        memory_size: int = 64,
        separate: bool = False,
    ) -> None:
        self.spaces, self.own = spaces, own or Networks()
        self.separate = separate and bool(spaces.agents)
        if self.separate and (self.own.actor or self.own.critics):
            raise TdrlError("Your own networks are shared by all agents: use --share-parameters.")
        needed = spaces.images or spaces.agents or recurrent or self.own.encoder is not None
        self.encoder = self.own.encoder if isinstance(self.own.encoder, Encoder) else None
        if needed and self.encoder is None:
            self.encoder = Encoder(spaces, recurrent, memory_size, self.own.encoder)
        self.features = self.encoder.output_spaces if self.encoder else spaces

    @property
    def encoder_parameters(self) -> list[nn.Parameter]:
        """For the optimiser: the encoder runs in the learner's `transform`, outside the loss."""
        return list(self.encoder.parameters()) if self.encoder else []

    def actor(self, kind: type[SomeActor], *arguments: Any, **settings: Any) -> SomeActor:
        actor: Any = kind(*self.features.specs(), *arguments, **settings)
        if self.own.actor is not None:
            outputs = actor.net[-1].out_features
            _check(self.own.actor, "actor", [self.features.observation_size], outputs)
            actor.net, actor.is_custom = self.own.actor, True
        if self.separate:
            actor.net = PerAgent(actor.net, len(self.spaces.agents))
            if isinstance(actor, NormalActor):
                actor.log_std.data = actor.log_std.data.repeat(len(self.spaces.agents), 1)
        return actor

    def critic(self, hidden: Sequence[int], **settings: Any) -> Critic:
        """Of action values, from tdrl's own networks."""
        critic: Any = Critic(*self.features.specs(), hidden, **settings)
        if self.separate:
            critic.net = PerAgent(critic.net, len(self.spaces.agents))
        return critic

    def own_critic(self, networks: Sequence[nn.Module], outputs: int) -> Critic:
        sizes = [self.features.observation_size, self.features.action.size]
        critic: Any = Critic(*self.features.specs(), (), members=len(networks), outputs=outputs)
        critic.net, critic.is_batched = _Members(networks, sizes), False
        for index, network in enumerate(networks):
            _check(network, "critic", sizes if critic.net.apart[index] else [sum(sizes)], outputs)
        return critic

    def state_values(
        self, hidden: Sequence[int], activation: str, costs: int = 0, central: bool = False
    ) -> nn.Module:
        agents = len(self.spaces.agents)
        size = self.features.observation_size * (1 + agents * central)
        spec = replace(self.features, features=(Feature((), (size,)),)).observation_spec()
        values: Any = StateValues(spec, hidden, activation, costs)
        if len(self.own.critics) > 1 + costs:
            raise TdrlError(
                "An on-policy algorithm takes one critic, and then one per limited cost."
            )
        for index, network in enumerate(self.own.critics):
            _check(network, "critic", [size], 1)
            values.nets[index] = network
        values = PerAgent(values, agents) if self.separate else values
        return Central(values) if agents and central else values


class _Members(nn.Module):
    """A user's critics as an ensemble. Each takes observation and action, apart or joined."""

    def __init__(self, networks: Sequence[nn.Module], sizes: list[int]) -> None:
        super().__init__()
        self.networks, self.sizes = nn.ModuleList(networks), sizes
        self.apart = [len(inspect.signature(n.forward).parameters) > 1 for n in networks]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.networks, self.apart, strict=True)
        return torch.stack([n(*x.split(self.sizes, -1)) if apart else n(x) for n, apart in pairs])


def _check(network: nn.Module, role: str, inputs: list[int], outputs: int) -> None:
    shapes = " and ".join(f"[batch, {size}]" for size in inputs)
    needed = f"Here the {role} must turn {shapes} into [batch, {outputs}]"
    device = next(network.parameters(), torch.zeros(())).device
    try:
        with evaluating(network):
            found = network(*(torch.zeros(2, size, device=device) for size in inputs)).shape
    except (RuntimeError, TypeError, AttributeError) as error:
        raise TdrlError(f"{needed}, but it failed: {error}") from error
    if found != (2, outputs):
        raise TdrlError(f"{needed}, but for a batch of 2 it gave {list(found)}.")
