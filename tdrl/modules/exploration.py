"""The policy that collects data, and the ways in which it can explore."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from tdrl.modules.actors import ContinuousActor, GaussianActor, QNetwork
from tdrl.modules.memory import Carry
from tdrl.modules.policy import Policy
from tdrl.modules.stochastic import DistributionSampling
from tdrl.tracing.function import CompiledFunction


class Explorer(TensorDictModuleBase):
    """A collector's policy: uniform actions while `warming_up`, and then those of `strategy`.

    A strategy is a module called with the actor, the normalised observation, whether each env
    has just begun an episode, and `step`. The training loop keeps `step` and `warming_up` current.
    If it has `extra_keys`, it returns their values after the action.
    """

    def __init__(self, policy: Policy, strategy: nn.Module) -> None:
        super().__init__()
        self.in_keys = [*policy.spaces.keys, "is_init"]
        self.out_keys = ["action", *getattr(strategy, "extra_keys", ())]
        self.out_keys += ["recurrent_state"] if policy.memory else []
        self.carry = Carry(policy.memory.state_size) if policy.memory else None
        self.policy = policy
        self.strategy = strategy
        self.step = 0
        self.warming_up = False
        self._compiles = False
        self._compiled: CompiledFunction | None = None
        # At every step, module look-ups and hooks would add up. The weight tells the device.
        normalizer, actor = policy.module.normalizer, policy.module.actor
        plain = None if policy.module.encoder else normalizer.forward
        self._parts = plain, actor, strategy.forward, next(actor.parameters())

    def use_compiler(self) -> None:
        """Act through compiled code, if actor and strategy are plain ones of ours, on a CPU."""
        normalizer, actor, _, weight = self._parts
        ours = type(actor).__module__.startswith("tdrl.") and not actor.is_custom
        plain = ours and normalizer is not None and weight.is_cpu
        self._compiles = plain and type(self.strategy) in (PolicySampling, DistributionSampling)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if torch.is_grad_enabled():  # a collector has turned it off already
            with torch.no_grad():
                return self.forward(tensordict)
        normalizer, actor, strategy, weight = self._parts
        raw, state = tensordict.get(self.in_keys[0]), None
        if self._compiles and not self.warming_up:
            self._compiled = self._compiled or CompiledFunction(self._sample, raw)
            for key, value in zip(self.out_keys, self._compiled(raw), strict=True):
                tensordict._set_str(key, value, validated=True, inplace=False)
            return tensordict
        if normalizer is None:
            observation, state = self.policy.features(tensordict, self.carry)
        else:
            observation = normalizer(raw if weight.is_cpu else raw.to(weight.device))
        if self.warming_up:
            action = actor.random_action(observation)
        else:
            action = strategy(actor, observation, tensordict.get("is_init", None), self.step)
        outputs = action if isinstance(action, tuple) else (action,)
        outputs += () if state is None else (state,)
        for key, value in zip(self.out_keys, outputs, strict=True):
            tensordict.set(key, value if weight.is_cpu else value.to(raw.device))
        return tensordict

    def _sample(self, raw: Tensor) -> tuple[Tensor, ...]:
        outputs = self.strategy(self.policy.module.actor, self.policy.module.normalizer(raw))
        return outputs if isinstance(outputs, tuple) else (outputs,)


class PolicySampling(nn.Module):
    """A stochastic actor's own samples."""

    def forward(self, actor: GaussianActor, observation: Tensor, *_: Any) -> Tensor:
        mean, log_std = actor.mean_and_log_std(observation)
        return actor.bounds.from_unit(mean.addcmul(log_std.exp(), torch.randn_like(mean)).tanh())


class GaussianNoise(nn.Module):
    """Independent noise; `std` is in units of half the action range."""

    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, actor: ContinuousActor, observation: Tensor, *_: Any) -> Tensor:
        action = actor.best_unit_action(observation)
        return actor.bounds.from_unit(action.add(torch.randn_like(action), alpha=self.std))


class OrnsteinUhlenbeckNoise(nn.Module):
    """Correlated noise, x <- (1 - theta) x + std * N(0, 1), from 0 at each env's episode start.

    `shape` is that of the batched env's actions.
    """

    noise: Tensor

    def __init__(self, shape: tuple[int, ...], std: float = 0.2, theta: float = 0.15) -> None:
        super().__init__()
        self.shape, self.std, self.theta = list(shape), std, theta
        self.register_buffer("noise", torch.zeros(shape))

    def forward(
        self, actor: ContinuousActor, observation: Tensor, is_init: Tensor, step: int
    ) -> Tensor:
        self.noise.masked_fill_(is_init.to(self.noise.device), 0).mul_(1 - self.theta)
        self.noise.add_(torch.randn_like(self.noise), alpha=self.std)
        return actor.bounds.from_unit(actor.best_unit_action(observation) + self.noise)


class EpsilonGreedy(nn.Module):
    """Each env acts at random with a chance that falls linearly over `steps` frames."""

    def __init__(self, start: float, end: float, steps: int) -> None:
        super().__init__()
        self.start, self.end, self.steps = start, end, steps

    def epsilon(self, step: int) -> float:
        return self.start + (self.end - self.start) * min(step / self.steps, 1)

    def forward(self, actor: QNetwork, observation: Tensor, is_init: Tensor, step: int) -> Tensor:
        action = actor.best_action(observation)
        explore = torch.rand(action.shape).numpy() < self.epsilon(step)
        if not explore.any():
            return action
        return actor.random_action(observation).where(action.new_tensor(explore) > 0, action)
