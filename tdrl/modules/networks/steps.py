"""The networks inside a `Policy`. Each computes one step: entries and state -> action and state."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tdrl.modules.networks.actors import Actor
from tdrl.modules.networks.encoder import Encoder
from tdrl.modules.networks.extras import joined
from tdrl.modules.networks.normalizer import ObservationNormalizer
from tdrl.modules.networks.structure import device_of
from tdrl.spaces import MASK, Spaces


class PolicyNetwork(nn.Module):
    """The deterministic policy as a function without side effects.

    Attributes:
        normalizer: The running standardisation of observations, or the identity.
        encoder: The features that actors and critics share, if there are any.
        state_size: The length of the state that each env carries from step to step, or 0.
        memory_size: How much of that belongs to the encoder's memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.normalizer: nn.Module = nn.Identity()
        self.encoder: Encoder | None = None
        self.normalizes = self.damps_spikes = False
        self.state_size = self.memory_size = 0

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
    """A normalizer, an optional encoder and an `Actor`, one after the other.

    Its state is that of the encoder's memory, followed by the actor's own for each agent. The
    arguments are those of `Policy`.
    """

    def __init__(
        self,
        spaces: Spaces,
        actor: Actor,
        normalize: bool,
        encoder: Encoder | None,
        damp_spikes: bool,
    ) -> None:
        super().__init__()
        size = spaces.observation_size
        self.normalizes = normalize and size + spaces.privileged_size > 0
        self.damps_spikes = self.normalizes and damp_spikes
        if normalize and size:
            stride = spaces.history.stride if spaces.history else 0
            self.normalizer = ObservationNormalizer(size, damp_spikes, stride)
        self.encoder, self.actor = encoder, actor
        if normalize and spaces.privileged:
            self.privileged_normalizer = ObservationNormalizer(spaces.privileged_size, damp_spikes)
        self.memory_size = encoder.memory.state_size if encoder and encoder.memory else 0
        self.state_size = self.memory_size + actor.state_size * max(len(spaces.agents), 1)

    def perceive(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the actor's input with any action mask, and the state with the memory advanced."""
        device, encoder = device_of(self.actor), self.encoder
        keys = encoder.spaces.seen_keys if encoder else ["observation"]
        inputs = {key: entries[key].to(device) for key in keys}
        if "observation" in inputs:
            inputs["observation"] = self.normalizer(inputs["observation"].float())
        features = encoder(inputs) if encoder else inputs["observation"]
        if state is not None:
            state = state.to(device)
            if encoder and encoder.memory:
                features, memory = encoder.memory(features, state[..., : self.memory_size])
                state = self._joined(memory, state[..., self.memory_size :])
        return joined(features, entries, [MASK]) if self.actor.mask_size else features, state

    def execute(
        self, features: Tensor, proposal: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the env's action for the one that was chosen, and the state after this step."""
        if state is None or not self.actor.state_size:
            return proposal, state
        own = state[..., self.memory_size :].reshape(*features.shape[:-1], -1)
        action, own = self.actor.step(features, proposal, own)
        own = own.to(state).reshape(*state.shape[:-1], -1)
        return action, self._joined(state[..., : self.memory_size], own)

    def step(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the action that follows from the actor's best one, and the next state."""
        features, state = self.perceive(entries, state)
        return self.execute(features, self.actor.best_action(features), state)

    def _joined(self, memory: Tensor, own: Tensor) -> Tensor:
        if self.memory_size and self.actor.state_size:
            return torch.cat([memory, own], dim=-1)
        return memory if self.memory_size else own


def entry_dtypes(spaces: Spaces, real: torch.dtype = torch.float32) -> dict[str, torch.dtype]:
    """Return the type of each entry that a policy needs. The flat observation's is `real`."""
    special = dict.fromkeys(spaces.images, torch.uint8) | {MASK: torch.bool}
    return {key: special.get(key, real) for key in spaces.keys}


def random_entries(spaces: Spaces, rows: int) -> dict[str, Tensor]:
    """Return `rows` random observations, as `make_env` would give them."""
    zeros = spaces.observation_spec().zero([rows])
    entries = {
        key: zeros[key].random_(256) if key in spaces.images else zeros[key].normal_()
        for key in spaces.seen_keys
    }
    if spaces.masks:
        mask = zeros[MASK].bernoulli_()
        entries[MASK] = mask | torch.from_numpy(spaces.action.dead_ends(mask.numpy()))
    return entries
