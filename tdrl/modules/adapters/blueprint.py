"""Building an algorithm's networks for an env, around those that the user brings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from tdrl.errors import TdrlError
from tdrl.modules.adapters.checks import fit_to_extras
from tdrl.modules.adapters.from_torchrl import (
    Members,
    action_value,
    adopt_actor,
    adopt_state_value,
    check_stateless,
)
from tdrl.modules.networks.actors import Actor
from tdrl.modules.networks.agents import Central, PerAgent
from tdrl.modules.networks.critics import Critic, StateValues
from tdrl.modules.networks.encoder import Encoder
from tdrl.modules.networks.extras import Leading
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.networks.mixed import MixedBounds
from tdrl.modules.networks.predicting import FLAGS, DynamicsCritic
from tdrl.modules.networks.stochastic import DistributionActor, NormalActor
from tdrl.modules.networks.structure import device_of
from tdrl.spaces import Feature, Spaces

SomeActor = TypeVar("SomeActor", bound=Actor)


@dataclass(frozen=True)
class Networks:
    """Modules of your own. They are used as they are: not copied, and not initialised again.

    Attributes:
        encoder: It maps the env's entries to the features that actors and critics share.
        actor: A plain network, a subclass of `Actor`, or a TorchRL actor.
        critic: A plain network, a `Critic` or a `ValueOperator`; or a list for an ensemble.
    """

    encoder: nn.Module | None = None
    actor: nn.Module | None = None
    critic: nn.Module | Sequence[nn.Module] | None = None

    @property
    def critics(self) -> list[nn.Module]:
        """The critics as a list, which may be empty."""
        if isinstance(self.critic, Sequence | nn.ModuleList):
            return list(self.critic)
        return [] if self.critic is None else [self.critic]


class Blueprint:
    """Builds the networks of an algorithm for an env, around those that the user brings.

    Args:
        recurrent: "gru" or "lstm" adds a memory of `memory_size` units to the encoder.
        separate: Whether each agent has an actor and a critic of its own.
        convolve_grids: Whether small grids in the flat vector pass a convolution in the encoder.

    Attributes:
        encoder: The shared encoder, or None if the observation is a plain vector.
        features: The spaces as actors and critics see them, after the encoder.
    """

    def __init__(
        self,
        spaces: Spaces,
        own: Networks | None = None,
        *,
        recurrent: str | None = None,
        memory_size: int = 64,
        separate: bool = False,
        convolve_grids: bool = False,
    ) -> None:
        self.spaces, self.own = spaces, own or Networks()
        self.separate = separate and bool(spaces.agents)
        if self.separate and (self.own.actor or self.own.critics):
            raise TdrlError("Your own networks are shared by all agents: use --share-parameters.")
        if self.own.encoder is not None:
            check_stateless(self.own.encoder, "encoder")
        grids = convolve_grids and bool(spaces.grids)
        needed = (
            spaces.images or spaces.agents or recurrent or grids or self.own.encoder is not None
        )
        self.encoder = self.own.encoder if isinstance(self.own.encoder, Encoder) else None
        if needed and self.encoder is None:
            self.encoder = Encoder(spaces, recurrent, memory_size, self.own.encoder, grids)
        self.features = self.encoder.output_spaces if self.encoder else spaces

    @property
    def encoder_parameters(self) -> list[nn.Parameter]:
        """The encoder's parameters, for the optimiser. It runs outside the loss."""
        return list(self.encoder.parameters()) if self.encoder else []

    @property
    def critic_inputs(self) -> int:
        """The number of features that a critic sees, with the privileged ones."""
        return self.features.observation_size + self.features.privileged_size

    def actor(self, kind: type[SomeActor], *arguments: Any, **settings: Any) -> SomeActor:
        """Build `kind(observation_spec, action_spec, *arguments, **settings)`.

        The user's actor takes the place of its `net`, or of all of it if that is an `Actor`.

        Raises:
            TdrlError: The user's actor does not fit this role.
        """
        actor: Any = kind(*self.features.specs(), *arguments, **settings)
        if self.own.actor is not None:
            actor = self._around_own(actor, self.own.actor)
            fit_to_extras(actor, self.features)
        if self.separate:
            actor.net = PerAgent(actor.net, len(self.spaces.agents))
            if isinstance(actor, NormalActor):
                actor.log_std.data = actor.log_std.data.repeat(len(self.spaces.agents), 1)
        return actor

    def critic(
        self,
        hidden: Sequence[int],
        dynamics_weight: float = 0,
        self_prediction: float = 0,
        **settings: Any,
    ) -> Critic:
        """Build a `Critic` of tdrl's own layers, whose keyword arguments are `settings`.

        With one of the two weights, it is a `DynamicsCritic`.
        """
        specs = self.features.specs()
        if dynamics_weight or self_prediction:
            if self.spaces.agents:
                raise TdrlError(f"{FLAGS} are for one agent: set them to 0.")
            settings |= {"dynamics_weight": dynamics_weight, "self_prediction": self_prediction}
            return DynamicsCritic(*specs, hidden, **settings)
        critic: Any = Critic(*specs, hidden, **settings)
        if self.separate:
            critic.net = PerAgent(critic.net, len(self.spaces.agents))
        return critic

    def own_critic(self, networks: Sequence[nn.Module], outputs: int | None = None) -> Critic:
        """Build a `Critic` whose members are `networks`, each giving [batch, outputs].

        If `outputs` is None, it is the number that the first of them gives.
        """
        if len(networks) == 1 and isinstance(networks[0], Critic):
            if outputs not in (None, networks[0].outputs):
                raise TdrlError(f"Here the critic must be a Critic(..., outputs={outputs}).")
            return networks[0]
        critic: Any = Critic(
            *self.features.specs(), (), members=len(networks), outputs=outputs or 1
        )
        sizes = [critic.features, critic.actions]
        if self.features.action.discrete:  # it has an output for each action instead
            sizes, networks = sizes[:1], [adopt_state_value(network) for network in networks]
        critic.net, critic.is_batched = Members(networks, sizes), False
        for network, apart in zip(networks, critic.net.apart, strict=True):
            check_stateless(network, "critic")
            inputs = sizes if apart else [sum(sizes)]
            critic.outputs = outputs = self._check(network, "critic", inputs, outputs)
        return critic

    def state_values(
        self, hidden: Sequence[int], activation: str, costs: int = 0, central: bool = False
    ) -> nn.Module:
        """Build an on-policy critic, from features to [..., 1 + costs], around the user's if any.

        With `central`, each agent's critic also sees the features of all agents.
        """
        agents = len(self.spaces.agents)
        size = self.critic_inputs * (1 + agents if central else 1)
        spec = Spaces((Feature((), (size,)),), self.features.action).observation_spec()
        values: Any = StateValues(spec, hidden, activation, costs)
        if len(self.own.critics) > 1 + costs:
            raise TdrlError(
                "An on-policy algorithm takes one critic, and then one per limited cost."
            )
        for index, network in enumerate(self.own.critics):
            values.nets[index], values.takes_rows = adopt_state_value(network), not agents
            self._check(values.nets[index], "critic", [size], 1)
        values = PerAgent(values, agents) if self.separate else values
        values = Central(values) if agents and central else values
        return Leading(values, self.critic_inputs) if self.spaces.masks else values

    def _around_own(self, actor: Any, own: nn.Module) -> Actor:
        size = self.features.observation_size
        if isinstance(own, Actor):
            role = DistributionActor if isinstance(actor, DistributionActor) else type(actor)
            if not isinstance(own, role):
                raise TdrlError(
                    f"This algorithm trains a {role.__name__}, and yours is a "
                    f"{type(own).__name__}. Subclass the former, or give a plain network."
                )
            return own
        if isinstance(own, TensorDictModuleBase):
            if isinstance(getattr(actor, "bounds", None), MixedBounds):
                raise TdrlError(
                    f"For these actions, give a plain network with {actor.net[-1].out_features} "
                    f"outputs, or a subclass of {type(actor).__name__}, and not a TorchRL actor."
                )
            actor, outputs = adopt_actor(actor, own, size)
        else:
            outputs, actor.net = actor.net[-1].out_features, own
        self._check(actor.net, "actor", [size], outputs)
        actor.is_custom = True
        return actor

    def _check(self, network: nn.Module, role: str, inputs: list[int], outputs: int | None) -> int:
        """Try a user's network out, and return its number of outputs."""
        shapes = " and ".join(f"[batch, {size}]" for size in inputs)
        needed = f"Here the {role} must turn {shapes} into [batch, {outputs or 'outputs'}]"
        call = partial(action_value, network) if len(inputs) == 2 else network
        generator = torch.Generator()
        rows = [torch.randn(2, size, generator=generator).to(device_of(network)) for size in inputs]
        try:
            with evaluating(network):
                shape = call(*rows).shape  # a lazy layer draws its weights now
                with torch.random.fork_rng(devices=[]):
                    first = call(*rows)
                with torch.random.fork_rng(devices=[]):
                    second = call(*(torch.stack([-x[0], x[1]]) for x in rows))
        except (RuntimeError, TypeError, AttributeError, KeyError, ValueError) as error:
            raise TdrlError(f"{needed}, but it failed: {error}") from error
        if len(shape) != 2 or shape != (2, outputs or shape[1]):
            raise TdrlError(f"{needed}, but for a batch of 2 it gave {list(shape)}.")
        # An actor's rows are checked with its policy, and batch norm may mix those of a critic.
        has_norm = any("BatchNorm" in type(layer).__name__ for layer in network.modules())
        is_apart = first[1].allclose(second[1], atol=1e-5, equal_nan=True)
        if role == "critic" and not (is_apart or has_norm or self.spaces.agents):
            raise TdrlError(
                "The critic's output for one row depends on the other rows or on earlier calls, as "
                "when a recurrent layer takes the batch for time. Compute each row by itself. For "
                "a memory, set recurrent='gru'."
            )
        return int(shape[1])
