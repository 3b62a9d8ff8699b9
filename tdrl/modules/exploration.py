"""The policy that collects data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType
from torchrl.envs.utils import exploration_type

from tdrl.errors import TdrlError
from tdrl.internals.envs import set_unchecked
from tdrl.internals.layers import is_plain_call
from tdrl.modules.networks.layers import layers_with_modes, resting
from tdrl.modules.networks.memory import Carry
from tdrl.modules.policy import Policy
from tdrl.modules.strategies import (
    ChoiceSampling,
    CorrelatedNoise,
    DistributionSampling,
    EpsilonGreedy,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.spaces import MASK
from tdrl.tracing.function import CompiledFunction

Arrays = Mapping[str, np.ndarray]
_EXPLORING = (None, ExplorationType.RANDOM)
# The strategies that can be compiled, and are known to obey action masks, with what they read.
_OUR_STRATEGIES: dict[type, tuple[str, ...]] = {
    PolicySampling: (),
    ChoiceSampling: (),
    DistributionSampling: (),
    GaussianNoise: (),
    EpsilonGreedy: ("step",),
    CorrelatedNoise: ("is_init",),
    OrnsteinUhlenbeckNoise: ("is_init",),
}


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
        if name in ("step", "warming_up"):  # they are set in every turn, and a module's way is slow
            object.__setattr__(self, name, value)
            return
        super().__setattr__(name, value)
        if name == "policy":
            self.in_keys = [*value.spaces.keys, "is_init"]
            self.carry = Carry(value.module.state_size) if value.module.state_size else None
        if name in ("policy", "strategy") and hasattr(self, "strategy"):
            self.out_keys = ["action", *getattr(self.strategy, "extra_keys", ())]
            if self.policy.module.memory_size:
                self.out_keys.append("recurrent_state")

    def use_compiler(self) -> None:
        """Explore through compiled code where that is possible, and follow any change all the same.

        It takes networks on the CPU, and one of our strategies.
        """
        self._compiled = _CompiledActing()

    def begin_rollout(self, steps: int) -> None:
        """Promise that the networks stay as they are for the next `steps` calls.

        Compiled acting then looks for changes once, and not at each of those calls.
        """
        if self._compiled is not None:
            self._compiled.checked, self._compiled.calls_left = False, steps

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write `action`, the strategy's `extra_keys`, and with memory its `recurrent_state`."""
        if torch.is_grad_enabled():  # a collector has turned it off already
            with torch.no_grad():
                return self.forward(tensordict)
        entries = {key: tensordict.get(key) for key in self.in_keys[:-1]}
        for key, entry in entries.items():
            if entry is None:
                raise KeyError(f"The explorer needs the entry {key!r}.")
        self.policy.require_history(tensordict)
        first, is_init = entries[self.in_keys[0]], tensordict.get("is_init", None)
        compiled = self._compiled
        if compiled is not None and first.is_cpu:
            compiled.checked &= compiled.calls_left > 0
            compiled.calls_left -= 1
            arrays = {key: x.numpy(force=True) for key, x in entries.items()}
            never = np.zeros((*tensordict.shape, 1), bool)
            arrays["is_init"] = never if is_init is None else is_init.numpy(force=True)
            if self._explores() and compiled.takes(self, arrays):
                for key, array in compiled.act(self, arrays).items():
                    set_unchecked(tensordict, key, torch.from_numpy(array.copy()))
                return tensordict
        for key, value in self._act(entries, is_init, tensordict.shape).items():
            tensordict.set(key, value.to(first.device))
        return tensordict

    def on_arrays(self, example: Arrays) -> Callable[[Arrays], Arrays]:
        """Return `forward` as a function of arrays like `example`, for calls without gradients.

        It holds while nothing changes but their values. Each call overwrites the last's results.
        """
        if (compiled := self._compiled) is not None and self._explores():
            compiled.checked, compiled.calls_left = False, 0
            if compiled.takes(self, example):
                return partial(compiled.act, self)

        def act(arrays: Arrays) -> Arrays:
            entries = {key: torch.from_numpy(arrays[key].copy()) for key in self.in_keys}
            is_init = entries.pop("is_init")
            outputs = self._act(entries, is_init, is_init.shape[:-1])
            return {key: value.numpy(force=True) for key, value in outputs.items()}

        return act

    def _explores(self) -> bool:
        return not self.warming_up and exploration_type() in _EXPLORING

    def _act(
        self, entries: Mapping[str, Tensor], is_init: Tensor | None, batch: torch.Size
    ) -> dict[str, Tensor]:
        network, strategy, carry = self.policy.module, self.strategy, self.carry
        choose: Callable[..., Any] = strategy
        if exploration_type() not in _EXPLORING:
            choose = partial(_without_exploration, strategy)
        elif self.warming_up:
            choose = _at_random
        state = None if carry is None else carry.before(batch, None)
        with resting(layers_with_modes(network)):  # a user's dropout or batch norm
            outputs = _step(network, choose, entries, is_init, self.step, state)
        results = {}
        if carry is not None:
            *outputs, memory, carry.state = outputs
            results = {"recurrent_state": memory} if network.memory_size else {}
        if _may_break_mask(network.actor, strategy):
            self._check_mask(entries[MASK].numpy(force=True), outputs[0].numpy(force=True))
        keys = self.out_keys[: len(self.out_keys) - len(results)]
        # Only the strategy knows its extra values.
        return dict(zip(keys, outputs, strict=choose is strategy)) | results

    def _check_mask(self, allowed: np.ndarray, action: np.ndarray) -> None:
        space = self.policy.spaces.action
        if not space.allows(allowed | space.dead_ends(allowed), action):
            raise TdrlError(
                "Your exploration, or your actor's `step`, chose an action that the env's mask "
                "forbids. Choose with actor.random_action, actor.best_action or actor.sample, or "
                "pass scores through actor.masked(scores, observation)."
            )


class _CompiledActing:
    """An explorer's step as a compiled function of arrays.

    Attributes:
        checked: Whether the function is known to be that of the networks as they are.
        calls_left: For how many more calls of the explorer's `forward` that stays known.
    """

    def __init__(self) -> None:
        self.checked, self.calls_left = False, 0
        self._made_for: tuple[Any, ...] = ()
        self._layout: list[Any] = []
        self._resting: list[nn.Module] = []
        self._function: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy compiles for its own tensors

    def takes(self, explorer: Explorer, arrays: Arrays) -> bool:
        """Tell whether `act` can stand for the explorer on such arrays, and get ready if so."""
        layout = [(arrays[key].shape, arrays[key].dtype) for key in explorer.in_keys]
        if self.checked:
            return layout == self._layout
        network, strategy = explorer.policy.module, explorer.strategy
        if not is_plain_call(strategy):  # a hook gets arguments that a compiled step leaves out
            return False
        actor = network.actor
        parts = network, actor, strategy, explorer.carry
        if parts != self._made_for:
            if _may_break_mask(actor, strategy) or type(strategy) not in _OUR_STRATEGIES:
                return False
            self._made_for, self._function, self._layout = parts, None, layout
            self._weight = next(actor.parameters(), torch.empty(0))
        if layout != self._layout or not self._weight.is_cpu:
            return False
        if type(strategy) is CorrelatedNoise:
            rows = *arrays["is_init"].shape[:-1], *explorer.policy.spaces.agent_shape
            strategy.fit((*rows, actor.bounds.size), self._weight.device)
        if self._function is None:
            self._compile(explorer, arrays)
        elif self._function.refresh() and (layers := layers_with_modes(network)) != self._resting:
            self._resting[:] = layers
            self._function.refresh()
        self.checked = True
        return True

    def act(self, explorer: Explorer, arrays: Arrays) -> Arrays:
        outputs = self._function.on_arrays(self._arguments(explorer, arrays))
        if (carry := self._made_for[-1]) is not None:
            carry.state = torch.from_numpy(outputs[-1].copy())
        return dict(zip(explorer.out_keys, outputs, strict=False))

    def _arguments(self, explorer: Explorer, arrays: Arrays) -> list[np.ndarray]:
        arguments = [arrays[key] for key in self._keys]
        if self._takes_step:
            arguments.append(np.array(explorer.step, np.float32))
        if (carry := self._made_for[-1]) is not None:
            arguments.append(carry.before(arrays["is_init"].shape[:-1], None).numpy())
        return arguments

    def _compile(self, explorer: Explorer, arrays: Arrays) -> None:
        network, _, strategy, carry = self._made_for
        reads = _OUR_STRATEGIES[type(strategy)]
        self._keys = explorer.in_keys[: None if "is_init" in reads or carry else -1]
        self._takes_step = "step" in reads
        names = [*self._keys, "step"] if self._takes_step else list(self._keys)
        names += ["state"] if carry else []
        self._resting = layers = layers_with_modes(network)

        def step(*arguments: Tensor) -> Sequence[Tensor]:
            given = dict(zip(names, arguments, strict=True))
            others = map(given.get, ("is_init", "step", "state"))
            if not layers:  # which leaves less for each check to look at
                return _step(network, strategy, given, *others)
            with resting(layers):
                return _step(network, strategy, given, *others)

        examples = map(torch.tensor, self._arguments(explorer, arrays))
        self._function = CompiledFunction(step, *examples)


def _step(
    network: Any,
    choose: Callable[..., Any],
    entries: Mapping[str, Tensor],
    is_init: Tensor | None,
    step: Any,
    state: Tensor | None,
) -> Sequence[Tensor]:
    """Return what is chosen and, given a state, the memory before the step and the state after."""
    if state is not None and is_init is not None:
        state = state.masked_fill(is_init.to(state.device), 0)
    observation, after = network.perceive(entries, state)
    chosen = choose(network.actor, observation, is_init, step)
    action, *extras = chosen if isinstance(chosen, tuple) else (chosen,)
    if state is None:
        return action, *extras
    action, after = network.execute(observation, action, after)
    return action, *extras, state[..., : network.memory_size], after


def _may_break_mask(actor: Any, strategy: nn.Module) -> bool:
    return bool(actor.mask_size and (actor.state_size or type(strategy) not in _OUR_STRATEGIES))


def _at_random(actor: Any, observation: Tensor, *_: Any) -> Any:
    return actor.random_action(observation)


def _without_exploration(strategy: nn.Module, actor: Any, observation: Tensor, *_: Any) -> Any:
    if not isinstance(strategy, DistributionSampling):
        return actor.best_action(observation)
    distribution = actor.distribution(observation)
    mode = distribution.mode
    return actor.to_action(mode), mode, distribution.log_prob(mode)
