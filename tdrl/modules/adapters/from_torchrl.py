"""TorchRL's actors and critics in the roles that tdrl's algorithms have for them."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase
from torch import Tensor, distributions, nn
from torchrl import modules as stock

from tdrl.errors import TdrlError, log
from tdrl.modules.networks.actors import DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.networks.stochastic import CategoricalActor, DistributionActor, NormalActor
from tdrl.modules.networks.structure import device_of
from tdrl.spaces import MASK

_EXPLORERS = stock.EGreedyModule, stock.AdditiveGaussianModule, stock.OrnsteinUhlenbeckProcessModule
_CHOICES = (
    *(distributions.Categorical, distributions.OneHotCategorical, stock.OneHotCategorical),
    *(stock.MaskedCategorical, stock.MaskedOneHotCategorical),
)
_GAUSSIANS = stock.TanhNormal, stock.IndependentNormal, distributions.Normal
_ELSE = "Give the plain network inside it, or train it with a TorchRL loss in tdrl's loop."


class Unwrapped(nn.Module):
    """A TensorDictModule as a function from its one input to the output under `key`."""

    def __init__(self, module: Any, key: Any) -> None:
        super().__init__()
        self.module, self.key = module, key

    def forward(self, x: Tensor) -> Tensor:
        return self.module(entries_for(self.module, x))[self.key]


class DistributionParameters(nn.Module):
    """A `ProbabilisticActor` as a function to its logits, or to its means and log deviations."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.keys = dict(zip(module[-1].dist_keys, module[-1].in_keys, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., features] to [..., choices], or to [..., 2 * actions]."""
        after = self.module.get_dist_params(entries_for(self.module, x))
        found: dict[str, Tensor] = {name: after[key] for name, key in self.keys.items()}
        if "loc" in found:
            return torch.cat([found["loc"], found["scale"].log().expand_as(found["loc"])], -1)
        return found["logits"] if "logits" in found else found["probs"].clamp(min=1e-30).log()


class AdoptedNormalActor(NormalActor):
    """The on-policy actor of a TorchRL Gaussian, whose deviation may depend on the state.

    Samples are the Gaussian's. With `squashed`, tanh brings them into the env's range; otherwise
    they are in the env's units, and are clipped on their way to it.
    """

    stands_for = NormalActor

    def __init__(self, actor: NormalActor, net: Any, squashed: bool) -> None:
        nn.Module.__init__(self)
        self.settings, self.bounds, self.net = actor.settings, actor.bounds, net
        self.squashed, self.is_custom = squashed, True

    def reset_parameters(self) -> None:
        """Do nothing, since the deviation belongs to the network."""

    def distribution(self, observation: Tensor) -> distributions.Distribution:
        mean, log_std = self._outputs(observation).chunk(2, dim=-1)
        normal = distributions.Normal(mean, log_std.exp(), validate_args=False)
        return distributions.Independent(normal, 1, validate_args=False)

    def to_action(self, sample: Tensor) -> Tensor:
        return self.bounds.from_unit(
            sample.tanh() if self.squashed else self.bounds.to_unit(sample)
        )

    def best_action(self, observation: Tensor) -> Tensor:
        return self.to_action(self._outputs(observation).chunk(2, dim=-1)[0])


class StockDistribution(DistributionActor):
    """A `ProbabilisticActor` with its own distribution, for data that it has collected itself."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def distribution(self, observation: Tensor) -> distributions.Distribution:
        return self.module.get_dist(entries_for(self.module, observation))


class Members(nn.Module):
    """A user's critics as an ensemble. Each takes observation and action, apart or joined."""

    def __init__(self, networks: Sequence[nn.Module], sizes: list[int]) -> None:
        super().__init__()
        self.networks, self.sizes = nn.ModuleList(networks), sizes
        self.apart = [len(sizes) > 1 and _takes_two(network) for network in networks]

    def forward(self, x: Tensor) -> Tensor:
        """Map the joined inputs, [batch, inputs], to [members, batch, outputs]."""
        pairs = zip(self.networks, self.apart, strict=True)
        inputs = x.split(self.sizes, -1)
        return torch.stack([action_value(n, *inputs) if apart else n(x) for n, apart in pairs])


def adopt_actor(actor: Any, module: Any, features: int) -> tuple[Any, int]:
    """Put a TorchRL actor in the place of `actor.net`, so that it means what it means there.

    Returns:
        The actor to use, and the number of outputs that its `net` must have.

    Raises:
        TdrlError: The algorithm cannot train this kind of actor.
    """
    check_actor(module)
    outputs, x = actor.net[-1].out_features, torch.randn(2, features, generator=torch.Generator())
    x, writes = x.to(device_of(module)), module.out_keys
    if isinstance(module, ProbabilisticTensorDictSequential):
        return _adopt_distribution(actor, module, x)
    if isinstance(actor, QNetwork) and "action_value" in writes:
        actor.add_module("net", Unwrapped(module, "action_value"))
        actor.dueling = actor.settings["dueling"] = False  # its values are the final ones
        return actor, actor.choices
    if "action_value" in writes or (len(writes) > 1 and "action" not in writes):
        raise TdrlError(f"This algorithm has no use for an actor that writes {writes}. {_ELSE}")
    actor.net = module if len(writes) == 1 else Unwrapped(module, "action")
    if "action" in writes:
        if isinstance(actor, DeterministicActor) and _is_bounded(actor, x):
            actor.net_gives_actions = True
        else:
            log.warning(
                "The actor's 'action' is taken as a plain network's output, before any tanh and "
                "scaling. To act as it was trained, use the run's policy and not your module."
            )
    return actor, outputs


def check_actor(module: Any) -> None:
    """Raise a `TdrlError` unless a TorchRL actor is a function of one vector, and of any mask."""
    check_stateless(module, "actor")
    if len({*module.in_keys} - {MASK}) != 1:
        raise TdrlError(f"An actor gets one vector, but yours reads {module.in_keys}. {_ELSE}")
    if any(isinstance(layer, _EXPLORERS) for layer in module.modules()):
        raise TdrlError(
            "The algorithm explores by its own flags: leave out the exploration module."
        )


def check_stateless(module: nn.Module, role: str) -> None:
    """Raise a `TdrlError` if a module has a TorchRL recurrent layer, whose state would be lost."""
    for layer in module.modules():
        if isinstance(layer, stock.LSTMModule | stock.GRUModule):
            kind = "lstm" if isinstance(layer, stock.LSTMModule) else "gru"
            raise TdrlError(
                f"The {role} has a {type(layer).__name__}, whose state this algorithm would not "
                f"carry. Leave it out and set recurrent={kind!r}, or train it with a TorchRL loss "
                "in tdrl's loop."
            )


def adopt_state_value(module: nn.Module) -> nn.Module:
    """Return a function from observations to values for a module, such as a `ValueOperator`."""
    check_stateless(module, "critic")
    if not isinstance(module, TensorDictModuleBase) or len(module.out_keys) == 1:
        return module
    return Unwrapped(module, module.out_keys[-1])


def action_value(critic: Any, observation: Tensor, action: Tensor) -> Tensor:
    """Return a critic's output. One of TorchRL's may read its two inputs in any order."""
    if not isinstance(critic, TensorDictModuleBase):
        return critic(observation, action)
    first, second = critic.in_keys
    if (first if isinstance(first, str) else first[-1]) == "action":
        first, second = second, first
    entries: Mapping[Any, Tensor] = {first: observation, second: action}
    return critic(TensorDict(entries, action.shape[:-1]))[critic.out_keys[-1]]


def _takes_two(critic: nn.Module) -> bool:
    if not isinstance(critic, TensorDictModuleBase):
        return len(inspect.signature(critic.forward).parameters) > 1
    if len(critic.in_keys) != 2:
        raise TdrlError(
            f"Here the critic values actions, but yours reads {critic.in_keys}. Give it "
            'in_keys=["observation", "action"].'
        )
    return True


def _adopt_distribution(actor: Any, module: Any, x: Tensor) -> tuple[Any, int]:
    net = DistributionParameters(module)
    try:
        with evaluating(module):
            found, numbers = module.get_dist(entries_for(module, x)), net(x)
    except (RuntimeError, KeyError) as error:
        raise TdrlError(
            f"The actor must turn [batch, {x.shape[1]}] into `loc` and `scale`, or `logits`, but "
            f"it failed: {error}"
        ) from error
    kind = type(found)
    if isinstance(actor, CategoricalActor) and kind in _CHOICES:
        actor.add_module("net", net)
        return actor, actor.choices
    squashed, on_policy = kind is stock.TanhNormal, isinstance(actor, NormalActor)
    fits = kind in _GAUSSIANS if on_policy else squashed and isinstance(actor, GaussianActor)
    if not fits:
        raise TdrlError(
            f"This algorithm cannot train a {kind.__name__}. SAC and its kin take TanhNormal, and "
            f"on-policy algorithms also IndependentNormal and Categorical. {_ELSE}"
        )
    mean = getattr(found, "loc", None) if squashed else found.mean
    if mean is None or not mean.allclose(numbers.chunk(2, dim=-1)[0]):
        raise TdrlError("The actor's distribution changes its `loc`: set tanh_loc=False.")
    if squashed and mean.shape[-1] == actor.bounds.size:
        low, high = actor.bounds.low, actor.bounds.high
        pairs = (found.low, low), (found.high, high)
        if not all(torch.as_tensor(a).to(b).allclose(b) for a, b in pairs):
            raise TdrlError(
                "The actor's TanhNormal must span the env's actions: give it "
                f"low={low.tolist()} and high={high.tolist()}."
            )
    if on_policy:
        return AdoptedNormalActor(actor, net, squashed), 2 * actor.bounds.size
    actor.net = net
    return actor, 2 * actor.bounds.size


def _is_bounded(actor: DeterministicActor, x: Tensor) -> bool:
    """Whether the outputs stay near the env's range even if the weights grow large."""
    grown = {name: 30 * weight + 30 for name, weight in actor.net.named_parameters()}
    try:
        with evaluating(actor.net):
            action = torch.func.functional_call(actor.net, grown, x)
    except (RuntimeError, TypeError):
        return False  # the check of its shape will say why
    reach = max(actor.bounds.low.abs().max().item(), actor.bounds.high.abs().max().item(), 1)
    largest = action.abs().max().item()
    return math.isfinite(largest) and bool(largest <= 1.001 * reach)


def entries_for(module: Any, x: Tensor) -> TensorDictBase:
    """Return `x`, [..., features], under the key that a TensorDictModule reads.

    If that also reads a mask, it gets one that allows everything: our actors apply the true one.
    """
    batch = x.shape[:-1]
    allowed = x.new_ones(*batch, 1, dtype=torch.bool)
    return TensorDict({key: allowed if key == MASK else x for key in module.in_keys}, batch)
