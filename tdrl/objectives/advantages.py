"""From a rollout to the advantages and value targets of a policy gradient."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdrl.functional.returns import discounted_sums, now_and_next
from tdrl.modules import Encoder
from tdrl.modules.networks.layers import at_rest
from tdrl.objectives.constraint import Constraint
from tdrl.objectives.return_scale import signals
from tdrl.protocols import AUTORESET
from tdrl.tracing.function import CompiledFunction

_ROWS, _BYTES = 512, 1 << 20  # at a time, so that a layer's outputs stay in the processor's cache


class Advantages:
    """Generalised advantage estimation (Schulman et al. 2016, equation 16).

    It bootstraps through a time limit from the episode's true final observation.

    Args:
        critic: Maps observations to [..., 1], or with a `constraint` to [..., 1 + costs].
        gae_lambda: From 0 for one-step errors to 1 for whole returns.
        normalize: Whether advantages are standardised over the whole batch.
        constraint: It blends the advantages of the reward and of the costs into one.
        encoder: It turns observations into the critic's features.
    """

    def __init__(
        self,
        critic: nn.Module,
        discount: float = 0.99,
        gae_lambda: float = 0.95,
        *,
        normalize: bool = True,
        constraint: Constraint | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self.critic, self.constraint, self.encoder = critic, constraint, encoder
        self.discount, self.gae_lambda, self.normalize = discount, gae_lambda, normalize
        self._compiles = False
        self._compiled: dict[object, CompiledFunction] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}  # a copy compiles for its own tensors

    def use_compiler(self) -> None:
        """Compute values through compiled code on the CPU, and follow any change all the same."""
        self._compiles = True

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Set `advantage` and `value_target` in consecutive steps, [time] or [envs, time]."""
        with at_rest(self.critic, self.encoder):
            steps = self.encoder.rollout(batch, self._in_parts) if self.encoder else batch
            after = steps["next"]
            value, next_value = now_and_next(
                lambda rows: self._in_parts(self.critic, rows)[0],
                [steps["observation"]],
                [after["observation"]],
                batch.ndim,
            )
        done = after["done"]
        if AUTORESET in batch:  # the step before a marked one is the last to be learned from
            done = done.clone()
            done[..., :-1, :] |= batch[AUTORESET][..., 1:, :]
        goes_on = ~after["terminated"].expand_as(value)
        rewards = signals(steps, costs=value.shape[-1] - 1)
        errors = rewards + self.discount * goes_on * next_value - value
        decays = self.discount * self.gae_lambda * ~done.expand_as(value)
        time = batch.ndim - 1
        sums = discounted_sums(errors.movedim(time, 0), decays.movedim(time, 0))
        advantage = sums.movedim(0, time)
        target = advantage + value
        if self.constraint is not None:
            advantage = self.constraint.blend(advantage).unsqueeze(-1)
        acted = steps["mask"].unsqueeze(-1) if "mask" in steps else None
        if AUTORESET in batch:
            acted = ~batch[AUTORESET]
        if self.normalize:
            counted = advantage if acted is None else advantage[acted]
            advantage = (advantage - counted.mean()) / (counted.std(correction=0) + 1e-8)
        if acted is not None:  # nothing is learned from an agent that has left, or a reset
            advantage, target = advantage * acted, target.where(acted, value)
        return batch.update({"advantage": advantage, "value_target": target})

    def _in_parts(self, network: Callable[..., Any], *rows: Tensor) -> Sequence[Tensor]:
        """Return the outputs of a network that computes each row by itself."""
        size = min(_ROWS, math.ceil(_BYTES / sum(x[0].nbytes for x in rows)))
        parts = list(zip(*(x.split(size) for x in rows), strict=True))
        compute: Callable[..., Sequence[Tensor]] = partial(_outputs, network)
        if self._compiles and rows[0].is_cpu:
            filled = torch.arange(size).clamp(max=len(parts[-1][0]) - 1)
            parts[-1] = tuple(x.index_select(0, filled) for x in parts[-1])
            if network not in self._compiled:
                self._compiled[network] = CompiledFunction(compute, *parts[0])
            self._compiled[network].refresh()
            compute = self._compiled[network].unchecked
        elif size == _ROWS:  # for small rows, torch's calls cost more than the cache saves
            return compute(*rows)
        outputs = zip(*(compute(*part) for part in parts), strict=True)
        return [torch.cat(output)[: len(rows[0])] for output in outputs]


def _outputs(network: Callable[..., Any], *inputs: Tensor) -> Sequence[Tensor]:
    outputs = network(*inputs)
    return outputs if isinstance(outputs, tuple) else [outputs]
