"""The networks inside a `Policy`. Each computes one step: entries and state -> action and state."""

from collections.abc import Mapping

from torch import Tensor, nn

from tdrl.modules.actors import Actor
from tdrl.modules.encoder import Encoder
from tdrl.modules.extras import joined
from tdrl.modules.structure import device_of
from tdrl.spaces import MASK


class PolicyNetwork(nn.Module):
    """The deterministic policy as a function without side effects.

    Attributes:
        normalizer: The running standardisation of observations, or the identity.
        encoder: The features that actors and critics share, if there are any.
        state_size: The length of the state that each env carries from step to step, or 0.
    """

    normalizer: nn.Module
    encoder: Encoder | None
    state_size: int

    def __init__(self, normalizer: nn.Module | None = None, encoder: Encoder | None = None) -> None:
        super().__init__()
        self.normalizer = nn.Identity() if normalizer is None else normalizer
        self.encoder = encoder
        self.state_size = encoder.memory.state_size if encoder and encoder.memory else 0

    def step(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the action, as the env's action spec has it, and the state after this step.

        Args:
            entries: The observation as `make_env` gives it, with one batch dimension.
            state: Shape [batch, state_size], zero where an episode begins. None without a state.
        """
        raise NotImplementedError

    def forward(self, observation: Tensor) -> Tensor:
        """Return the action of a policy that observes one vector and has no memory."""
        return self.step({"observation": observation}, None)[0].to(observation.device)


class ActorNetwork(PolicyNetwork):
    """A normalizer, an optional encoder and an `Actor`, one after the other."""

    def __init__(self, normalizer: nn.Module, encoder: Encoder | None, actor: Actor) -> None:
        super().__init__(normalizer, encoder)
        self.actor = actor

    def perceive(self, entries: Mapping[str, Tensor]) -> Tensor:
        """Return the features before memory, [..., features], on the networks' device."""
        device = device_of(self.actor)
        keys = self.encoder.spaces.seen_keys if self.encoder else ["observation"]
        inputs = {key: entries[key].to(device) for key in keys}
        if "observation" in inputs:
            inputs["observation"] = self.normalizer(inputs["observation"].float())
        return self.encoder(inputs) if self.encoder else inputs["observation"]

    def with_mask(self, features: Tensor, entries: Mapping[str, Tensor]) -> Tensor:
        """Return the actor's input: the features, and then any action mask."""
        return joined(features, entries, [MASK]) if self.actor.mask_size else features

    def step(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the actor's best action, and the memory's state after this step."""
        features = self.perceive(entries)
        if self.encoder and self.encoder.memory and state is not None:
            features, state = self.encoder.memory(features, state.to(features.device))
        return self.actor.best_action(self.with_mask(features, entries)), state
