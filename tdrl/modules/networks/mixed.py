"""Actors for actions that have both numbers and choices, or several choices.

They make each choice by a softmax of its own, and then the numbers by a Gaussian whose mean depends
on what was chosen. So each gear has a throttle of its own, and is judged with that.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import TensorSpec

from tdrl.errors import TdrlError
from tdrl.modules.networks.actors import FORBIDDEN, Actor
from tdrl.modules.networks.layers import mlp
from tdrl.modules.networks.specs import ActionBounds, choice_counts, observation_size
from tdrl.modules.networks.stochastic import DistributionActor, NormalActor

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_NO_NOISE = -20.0  # a log deviation


class MixedBounds(ActionBounds):
    """Maps between flat actions and their unit form: numbers in [-1, 1], then one-hot choices.

    Attributes:
        numbers: How many numbers an action has, which may be 0.
        counts: How many values each choice has.
        size: The length of the unit form.
    """

    takes_choices = True
    part: Tensor
    value: Tensor
    places: Tensor
    padding: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self.numbers, self.counts = self.size, choice_counts(spec)
        self.size += sum(self.counts)
        counts, values = torch.tensor(self.counts)[:, None], torch.arange(max(self.counts))
        padding = values >= counts
        part, value = (~padding).nonzero().T.contiguous()
        places = (counts.cumsum(0) - counts + values).masked_fill(padding, 0)
        self.register_buffer("part", part.clone())  # for each value, whose it is
        self.register_buffer("value", value.clone())  # and its index there
        self.register_buffer("places", places)  # of each choice's values, padded to the most
        self.register_buffer("padding", padding)

    def to_unit(self, action: Tensor) -> Tensor:
        """Map flat actions, [..., numbers + choices], to [..., size]."""
        chosen = self.one_hot(action[..., self.numbers :].to(self.center.dtype).round())
        if not self.numbers:
            return chosen
        return torch.cat([super().to_unit(action[..., : self.numbers]), chosen], -1)

    def from_unit(self, action: Tensor) -> Tensor:
        """Map [..., size] to flat actions. Of each choice, the value that scores highest wins."""
        chosen = self.highest(action[..., self.numbers :])
        if not self.numbers:
            return chosen
        return torch.cat([super().from_unit(action[..., : self.numbers]), chosen.to(action)], -1)

    def one_hot(self, chosen: Tensor) -> Tensor:
        """Map indices, [..., choices], to [..., values]."""
        return (chosen[..., self.part] == self.value).to(self.center.dtype)

    def highest(self, scores: Tensor) -> Tensor:
        """Return the index of each choice's highest score, from [..., values]."""
        return self._by_choice(scores).argmax(-1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalise logits, [..., values], within each choice."""
        return logits - self._by_choice(logits).logsumexp(-1)[..., self.part]

    def _by_choice(self, scores: Tensor) -> Tensor:
        return scores[..., self.places].masked_fill(self.padding, 2 * FORBIDDEN)


class MixedDistribution(Distribution):
    """A distribution over the unit form of `bounds`: p(choices) times p(numbers | choices).

    Args:
        logits: Of each value of each choice, [..., values].
        means: The Gaussian's mean, and then what each value adds to it: [..., 1 + values, numbers].
        log_std: The Gaussian's log deviation, [..., numbers].
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, bounds: MixedBounds, logits: Tensor, means: Tensor, log_std: Tensor) -> None:
        super().__init__(logits.shape[:-1], torch.Size([bounds.size]), validate_args=False)
        self.bounds, self.logits, self.means, self.log_std = bounds, logits, means, log_std

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of each value of each choice, [..., values]."""
        return self.bounds.log_softmax(self.logits)

    @property
    def mode(self) -> Tensor:
        """The likeliest choices, and the mean of the numbers that go with them."""
        chosen = self.bounds.one_hot(self.bounds.highest(self.logits))
        return torch.cat([self.mean_given(chosen), chosen], -1) if self.bounds.numbers else chosen

    def choose(self) -> Tensor:
        """Draw the index of each choice, [..., choices]."""
        logits = self.logits.detach()
        return self.bounds.highest(logits - torch.empty_like(logits).exponential_().log())

    def mean_given(self, chosen: Tensor) -> Tensor:
        """Return the numbers' mean, [..., numbers], for one-hot choices, [..., values]."""
        shifts = (chosen[..., None] * self.means[..., 1:, :]).sum(-2)
        # The sum of many choices' shifts then varies as much as that of one.
        return self.means[..., 0, :] + shifts * len(self.bounds.counts) ** -0.5

    def choice_entropy(self) -> Tensor:
        """Return the entropy of the choices alone, [...]."""
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draw one sample for each row, [..., size]."""
        if sample_shape:
            raise NotImplementedError("It draws one sample for each row.")
        chosen = self.bounds.one_hot(self.choose())
        mean = self.mean_given(chosen)
        return torch.cat([mean + self.log_std.exp() * torch.randn_like(mean), chosen], -1).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density of samples, [...]."""
        numbers, chosen = value[..., : self.bounds.numbers], value[..., self.bounds.numbers :]
        noise = (numbers - self.mean_given(chosen)) * (-self.log_std).exp()
        gaussian = -0.5 * noise.square() - self.log_std - _LOG_ROOT_TAU
        return gaussian.sum(-1) + (chosen * self.log_probs).sum(-1)

    def entropy(self) -> Tensor:
        """Return the entropy, [...]. That of the numbers is the same whatever is chosen."""
        return self.choice_entropy() + (self.log_std + 0.5 + _LOG_ROOT_TAU).sum(-1)


class MixedNormalActor(NormalActor):
    """The on-policy actor for numbers and choices. Samples are in the unit form of `bounds`.

    Its `net` gives the logits, and then the `means` of a `MixedDistribution`.
    """

    bounds: MixedBounds

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        initial_std: float = 1.0,
    ) -> None:
        DistributionActor.__init__(self)
        self.bounds = MixedBounds(action_spec)
        self._build(observation_spec, hidden, _outputs(self.bounds), activation)
        self.settings["initial_std"] = initial_std
        self.log_std = nn.Parameter(torch.full((self.bounds.numbers,), math.log(initial_std)))

    def distribution(self, observation: Tensor) -> MixedDistribution:
        """Return the distribution over samples."""
        outputs = self.net(self.seen(observation))
        return _distribution(self, observation, outputs, self._log_std(observation))


class MixedGaussianActor(Actor):
    """The actor of SAC for several choices, or numbers and choices. Numbers are squashed by tanh.

    Its `net` gives the logits, the `means` of a `MixedDistribution`, and the log deviations. To
    change what it computes, override `distribution`.
    """

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__()
        self.settings = {"hidden": list(hidden)}
        self.bounds = MixedBounds(action_spec)
        outputs = _outputs(self.bounds) + self.bounds.numbers
        self.net = mlp(observation_size(observation_spec), hidden, outputs)
        self.read_extras(observation_spec)

    def forward(self, observation: Tensor) -> Any:
        """Refuse the losses that would differentiate a sample."""
        raise TdrlError("These actions have choices, so the loss must be a MixedSACLoss.")

    def distribution(self, observation: Tensor) -> MixedDistribution:
        """Return the distribution before tanh, whose log deviation is kept from -20 to 2."""
        outputs, end = self.net(self.seen(observation)), _outputs(self.bounds)
        return _distribution(
            self, observation, outputs[..., :end], outputs[..., end:].clamp(_NO_NOISE, 2)
        )

    def mean_and_log_std(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Draw the choices, and return the Gaussian over the unit form that is left.

        That has no noise in the choices, so the strategies of a `GaussianActor` can sample it.
        """
        policy = self.distribution(observation)
        chosen = self.bounds.one_hot(policy.choose())
        fixed = torch.full_like(chosen, _NO_NOISE)
        if not self.bounds.numbers:
            return chosen, fixed
        mean = policy.mean_given(chosen)
        return torch.cat([mean, chosen], -1), torch.cat([policy.log_std, fixed], -1)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the likeliest choices, with the squashed mean of the numbers for them."""
        return self.bounds.from_unit(self.distribution(observation).mode.tanh())

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniform action among those that are allowed."""
        unit = observation.new_empty(*observation.shape[:-1], self.bounds.size).uniform_(-1, 1)
        numbers, scores = unit[..., : self.bounds.numbers], unit[..., self.bounds.numbers :]
        return self.bounds.from_unit(torch.cat([numbers, self.masked(scores, observation)], -1))


def _outputs(bounds: MixedBounds) -> int:
    values = sum(bounds.counts)
    return values + (1 + values) * bounds.numbers


def _distribution(
    actor: Any, observation: Tensor, outputs: Tensor, log_std: Tensor
) -> MixedDistribution:
    values = sum(actor.bounds.counts)
    means = outputs[..., values:].reshape(*outputs.shape[:-1], 1 + values, actor.bounds.numbers)
    logits = actor.masked(outputs[..., :values], observation)
    return MixedDistribution(actor.bounds, logits, means, log_std)
