"""The policy that collects data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType
from torchrl.envs.utils import exploration_type

from tdrl.errors import TdrlError
from tdrl.internals.envs import set_unchecked
from tdrl.internals.layers import is_plain_call
from tdrl.modules.networks.extras import joined
from tdrl.modules.networks.layers import layers_with_modes, resting
from tdrl.modules.networks.memory import Carry
from tdrl.modules.networks.structure import device_of
from tdrl.modules.policy import Policy
from tdrl.modules.strategies import (
    ChoiceSampling,
    CorrelatedNoise,
    DistributionSampling,
    EpsilonGreedy,
    GaussianNoise,
    PolicySampling,
    noisy_action,
)
from tdrl.spaces import MASK
from tdrl.tracing.function import CompiledFunction, Function

_EXPLORING = (None, ExplorationType.RANDOM)
# The strategies that can be compiled, and are known to obey action masks.
_OUR_STRATEGIES = (
    PolicySampling,
    ChoiceSampling,
    DistributionSampling,
    EpsilonGreedy,
    GaussianNoise,
    CorrelatedNoise,
)


class Explorer(TensorDictModuleBase):
    """The policy that collects data: uniform actions while `warming_up`, and then a strategy's.

    It explores in a collector, and wherever no exploration type is set. Under any other
    `set_exploration_type` than `RANDOM`, it takes the policy's best action. The training loop
    keeps `step` and `warming_up` current. The policy, its actor and the strategy may be replaced.

    Args:
        policy: Its networks are shared, not copied.
        strategy: A module that returns the action, in the env's own range. It is called with the
            actor; the normalised observation, [envs, features], which ends with any action mask;
            `is_init`, [envs, 1], which is true where an episode has just begun; and `step`. If it
            has `extra_keys`, it returns a tuple of the action and their values. Its `state_dict`
            is saved with the run.
    """

    def __init__(self, policy: Policy, strategy: nn.Module) -> None:
        super().__init__()
        self.in_keys: list[str] = []  # these three follow the policy and the strategy
        self.out_keys: list[str] = []
        self.carry: Carry | None = None
        self.policy = policy
        self.strategy = strategy
        self.step = 0
        self.warming_up = False
        self._compiled: _CompiledActing | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "policy":
            self.in_keys = [*value.spaces.keys, "is_init"]
            self.carry = Carry(value.module.state_size) if value.module.state_size else None
        if name in ("policy", "strategy") and hasattr(self, "strategy"):
            self._action_keys = ["action", *getattr(self.strategy, "extra_keys", ())]
            self.out_keys = list(self._action_keys)
            if self.policy.module.memory_size:
                self.out_keys.append("recurrent_state")

    def use_compiler(self) -> None:
        """Act through compiled code where that is possible, and follow any change all the same.

        It takes an actor of ours on the CPU with no encoder, and one of our strategies other than
        `OrnsteinUhlenbeckNoise`.
        """
        self._compiled = _CompiledActing()

    def begin_rollout(self, steps: int) -> None:
        """Promise that the networks stay as they are for the next `steps` calls.

        Compiled acting then looks for changes once, and not at each of those calls.
        """
        if self._compiled is not None:
            self._compiled.refresh(self.policy.module, self.strategy, steps)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write `action`, the strategy's `extra_keys`, and with memory its `recurrent_state`."""
        if torch.is_grad_enabled():  # a collector has turned it off already
            with torch.no_grad():
                return self.forward(tensordict)
        raw, explores = tensordict.get(self.in_keys[0]), exploration_type() in _EXPLORING
        compiled = self._compiled
        if compiled is not None:
            if not compiled.calls_left:
                self.begin_rollout(1)
            compiled.calls_left -= 1
            if compiled.applies and explores and not self.warming_up and raw.is_cpu:
                raw = joined(raw, tensordict, [MASK]) if compiled.masked else raw
                outputs = compiled.act(raw, tensordict, self.step)
                for key, value in zip(self._action_keys, outputs, strict=True):
                    set_unchecked(tensordict, key, value)
                return tensordict

        network = self.policy.module
        if layers := layers_with_modes(network):  # a user's dropout or batch norm
            with resting(layers):
                return self._act(tensordict, network, raw, explores)
        return self._act(tensordict, network, raw, explores)

    def _act(
        self, tensordict: TensorDictBase, network: Any, raw: Tensor, explores: bool
    ) -> TensorDictBase:
        actor, strategy, carry = network.actor, self.strategy, self.carry
        is_init = tensordict.get("is_init", None)
        before = None if carry is None else carry.before(tensordict.shape, is_init)
        observation, state = network.perceive(tensordict, before)
        if not explores:
            outputs: Sequence[Tensor] = _without_exploration(actor, observation, strategy)
        elif self.warming_up:
            outputs = [actor.random_action(observation)]
        else:
            outputs = _as_tuple(strategy(actor, observation, is_init, self.step))
        if carry is not None and before is not None:
            action, carry.state = network.execute(observation, outputs[0], state)
            outputs = [action, *outputs[1:]]
            if network.memory_size:
                tensordict.set("recurrent_state", before[..., : network.memory_size].to(raw.device))
        if actor.mask_size and (actor.state_size or type(strategy) not in _OUR_STRATEGIES):
            self._check_mask(tensordict.get(MASK), outputs[0])
        strict = explores and not self.warming_up  # only the strategy knows its extra values
        for key, value in zip(self._action_keys, outputs, strict=strict):
            tensordict.set(key, value.to(raw.device))
        return tensordict

    def _check_mask(self, mask: Tensor, action: Tensor) -> None:
        space, allowed = self.policy.spaces.action, mask.numpy(force=True)
        if not space.allows(allowed | space.dead_ends(allowed), action.long().numpy(force=True)):
            raise TdrlError(
                "Your exploration, or your actor's `step`, chose an action that the env's mask "
                "forbids. Choose with actor.random_action, actor.best_action or actor.sample, or "
                "pass scores through actor.masked(scores, observation)."
            )


class _CompiledActing:
    """Compiles the part of acting that depends on nothing but the observation and the networks."""

    def __init__(self) -> None:
        self.applies, self.masked, self.calls_left = False, False, 0
        self._parts: tuple[Any, ...] = ()
        self._function: CompiledFunction | None = None
        self._checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy compiles for its own tensors

    def refresh(self, network: Any, strategy: nn.Module, calls: int) -> None:
        parts = network, strategy, strategy.std if type(strategy) is CorrelatedNoise else None
        if parts != self._parts:
            self._parts, self._function = parts, None
        self._actor = actor = network.actor
        self.masked = bool(actor.mask_size)
        ours = type(actor).__module__.startswith("tdrl.") and not actor.is_custom
        known = type(strategy) in _OUR_STRATEGIES
        plain = network.encoder is None and not network.state_size and is_plain_call(strategy)
        self.applies = ours and known and plain and device_of(actor).type == "cpu"
        self.calls_left, self._checked = calls, False

    def act(self, raw: Tensor, tensordict: TensorDictBase, step: int) -> Sequence[Tensor]:
        network, strategy, std = self._parts
        if type(strategy) is EpsilonGreedy:
            return [strategy.explore(self._actor, raw, self._call(_greedy, raw, network)[0], step)]
        if type(strategy) is CorrelatedNoise:
            like = raw.new_empty(*raw.shape[:-1], self._actor.bounds.size)
            noise = strategy.draw(like, tensordict.get("is_init", None))
            return self._call(_with_noise, torch.cat([raw, noise], dim=-1), network, std)
        return self._call(_sampling, raw, network, strategy)

    def _call(
        self, make: Callable[..., Function], argument: Tensor, *parts: Any
    ) -> Sequence[Tensor]:
        if self._function is None:
            self._function = CompiledFunction(make(*parts), argument)
        elif not self._checked:
            self._function.refresh()
        self._checked = True
        return self._function.unchecked(argument)


def _greedy(network: Any) -> Function:
    return lambda raw: [network.actor.best_action(_normalized(network, raw))]


def _sampling(network: Any, strategy: nn.Module) -> Function:
    return lambda raw: _as_tuple(strategy(network.actor, _normalized(network, raw)))


def _with_noise(network: Any, std: float | None) -> Function:
    def act(both: Tensor) -> Sequence[Tensor]:
        size = network.actor.bounds.size
        observation = _normalized(network, both[..., :-size])
        return [noisy_action(network.actor, observation, both[..., -size:], std)]

    return act


def _normalized(network: Any, raw: Tensor) -> Any:
    if not network.actor.mask_size:
        return network.normalizer(raw)
    size = network.actor.inputs
    return torch.cat([network.normalizer(raw[..., :size]), raw[..., size:]], dim=-1)


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _without_exploration(actor: Any, observation: Tensor, strategy: nn.Module) -> Sequence[Tensor]:
    if not isinstance(strategy, DistributionSampling):
        return [actor.best_action(observation)]
    distribution = actor.distribution(observation)
    mode = distribution.mode
    return actor.to_action(mode), mode, distribution.log_prob(mode)
