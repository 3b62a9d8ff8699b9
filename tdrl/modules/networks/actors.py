"""Networks that choose actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from tdrl.errors import TdrlError
from tdrl.functional import tanh_gaussian_sample
from tdrl.internals.layers import is_plain_call
from tdrl.modules.networks.layers import mlp
from tdrl.modules.networks.specs import ActionBounds, observation_size
from tdrl.spaces import MASK, PRIVILEGED

# Finite, so that a probability of 0 times its logarithm is 0.
FORBIDDEN = -1e9


class Actor(nn.Module):
    """What a `Policy` needs of a network. Subclass it, or one of its subclasses, for your own.

    Observations are features of shape [..., features], and actions are those of the env's spec.
    Where the env has privileged entries or masks, those follow the features: a subclass gives its
    network `seen(observation)`, and passes its scores of the actions through `masked`.

    Our actors are built from the spec of the features, whose last dimension is their number, the
    spec of the env's actions, and the width of each `hidden` layer.
    """

    settings: dict[str, Any]
    """The constructor's arguments after the two specs, with which a saved policy is rebuilt."""
    is_custom = False
    """Whether its `net` is the user's own."""
    inputs: int | None = None
    """The number of features that it sees, if anything follows them."""
    mask_size = 0
    """The length of the action mask at the end of each observation, or 0."""
    state_size = 0
    """The length of the state that `step` carries for each env, or 0 if it has none."""

    def read_extras(self, spec: TensorSpec) -> None:
        """Note whether privileged entries or a mask follow the features of an observation spec."""
        if isinstance(spec, Composite) and (MASK in spec or PRIVILEGED in spec):
            self.inputs = observation_size(spec)
            self.mask_size = int(spec[MASK].shape[-1]) if MASK in spec else 0

    def seen(self, observation: Tensor) -> Tensor:
        """Return the features that the actor's network takes, [..., inputs]."""
        return observation if self.inputs is None else observation[..., : self.inputs]

    def masked(self, scores: Tensor, observation: Tensor) -> Tensor:
        """Return logits or values, [..., choices], with those of forbidden actions far down."""
        if not self.mask_size:
            return scores
        if observation.shape[-1] == self.inputs:
            raise TdrlError(
                "The actor's observation lacks the action mask. Pass batches through "
                "policy.prepare, as a learner's transform, or make the env with action_masks=False."
            )
        return scores.masked_fill(observation[..., -self.mask_size :] == 0, FORBIDDEN)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the action to take when not exploring: [..., actions], or [...] if discrete."""
        raise NotImplementedError

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniformly random action for each observation."""
        raise NotImplementedError

    def step(self, observation: Tensor, proposal: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the env's action and the next state. It is called if `state_size` is not 0.

        Args:
            observation: The features, as `best_action` gets them.
            proposal: What `best_action`, `random_action` or the exploration chose at this step.
            state: Floats of shape [..., state_size], which are zero where an episode begins.
        """
        raise NotImplementedError


class ContinuousActor(Actor):
    """The base of actors whose `net` gives actions before tanh."""

    outputs_per_action = 1
    net_gives_actions = False
    """Whether `net` ends in the env's own range, as a TorchRL actor does, and not before tanh."""

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__()
        self.settings = {"hidden": list(hidden)}
        self.bounds = ActionBounds(action_spec)
        outputs = self.outputs_per_action * self.bounds.size
        self.net = mlp(observation_size(observation_spec), hidden, outputs)
        self.read_extras(observation_spec)

    def best_unit_action(self, observation: Tensor) -> Tensor:
        """Return the best action in [-1, 1], [..., actions]."""
        mean: Tensor = self.net(self.seen(observation))[..., : self.bounds.size]
        return self.bounds.to_unit(mean).clamp(-1, 1) if self.net_gives_actions else mean.tanh()

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the best action in the env's range, [..., actions]."""
        return self.bounds.from_unit(self.best_unit_action(observation))

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniform action in the env's range, [..., actions]."""
        unit = observation.new_empty(*observation.shape[:-1], self.bounds.size).uniform_(-1, 1)
        return self.bounds.from_unit(unit)


class DeterministicActor(ContinuousActor):
    """The actor of DDPG and TD3. To change what it computes, override `best_unit_action`."""

    def forward(self, observation: Tensor) -> Tensor:
        """Map [..., features] to an action in [-1, 1], [..., actions]."""
        return self.best_unit_action(observation)


class GaussianActor(ContinuousActor):
    """The actor of SAC: a Gaussian squashed by tanh (Haarnoja et al. 2018, appendix C).

    To change what it computes, override `mean_and_log_std`.
    """

    outputs_per_action = 2

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a differentiable sample in [-1, 1], [..., actions], and its log-density."""
        mean, log_std = self.mean_and_log_std(observation)
        return tanh_gaussian_sample(mean, log_std, torch.randn_like(mean))

    def mean_and_log_std(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gaussian's mean and its log deviation, which is kept from -20 to 2."""
        mean, log_std = self.net(self.seen(observation)).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)

    def best_unit_action(self, observation: Tensor) -> Tensor:
        """Return the squashed mean, [..., actions]."""
        return self.mean_and_log_std(observation)[0].tanh()


class QNetwork(Actor):
    """The network of DQN, which values each discrete action.

    Args:
        dueling: Whether `net` gives a state value and then advantages (Wang et al. 2016).
    """

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
        dueling: bool = False,
    ) -> None:
        super().__init__()
        self.settings = {"hidden": list(hidden), "dueling": dueling}
        self.choices = int(action_spec.n)
        self.dueling = dueling
        outputs = self.choices + 1 if dueling else self.choices
        self.net = mlp(observation_size(observation_spec), hidden, outputs)
        self.read_extras(observation_spec)

    def forward(self, observation: Tensor) -> Tensor:
        """Map [..., features] to the value of each action, allowed or not, [..., choices]."""
        output: Tensor = self.net(observation)
        if not self.dueling:
            return output
        value, advantages = output[..., :1], output[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the index of the allowed action with the highest value, [...]."""
        values = (self.forward if is_plain_call(self) else self)(self.seen(observation))
        return self.masked(values, observation).argmax(-1)

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniformly random index among those that are allowed, [...]."""
        if self.mask_size:
            draws = torch.rand(*observation.shape[:-1], self.choices, device=observation.device)
            return self.masked(draws, observation).argmax(-1)
        return torch.randint(self.choices, observation.shape[:-1], device=observation.device)
