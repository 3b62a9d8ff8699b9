"""From a rollout to the advantages and value targets of a policy gradient."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdrl.functional.returns import discounted_sums
from tdrl.modules import Encoder
from tdrl.modules.networks.layers import at_rest
from tdrl.objectives.constraint import Constraint
from tdrl.objectives.return_scale import signals
from tdrl.protocols import AUTORESET
from tdrl.tracing.function import CompiledFunction

_ROWS = 512  # at a time, so that a layer's outputs stay in the processor's cache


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
        self._compiled: tuple[nn.Module, CompiledFunction] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}  # a copy compiles for its own tensors

    def use_compiler(self) -> None:
        """Compute values through compiled code on the CPU, and follow any change all the same."""
        self._compiles = True

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Set `advantage` and `value_target` in consecutive steps, [time] or [envs, time]."""
        with at_rest(self.critic, self.encoder):
            steps = self.encoder.rollout(batch) if self.encoder else batch
            after = steps["next"]
            value, next_value = self._values(steps["observation"], after["observation"], batch.ndim)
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

    def _values(self, before: Tensor, after: Tensor, ndim: int) -> tuple[Tensor, Tensor]:
        """Value each step's observation and its next one, which is mostly the following step's."""
        batch = before.shape[:ndim]
        before, after = before.flatten(0, ndim - 1), after.flatten(0, ndim - 1)
        differs = (after != before.roll(-1, 0)).flatten(1).any(1).nonzero()[:, 0]
        values = self._critic_of(torch.cat([before, after[differs]]))
        value = values[: len(before)]
        next_value = value.roll(-1, 0).index_copy_(0, differs, values[len(before) :])
        return value.unflatten(0, batch), next_value.unflatten(0, batch)

    def _critic_of(self, rows: Tensor) -> Tensor:
        critic = self.critic
        if not (self._compiles and rows.is_cpu):
            values: Tensor = critic(rows)
            return values
        filler = rows[:1].expand(-len(rows) % _ROWS, *rows.shape[1:])
        parts = torch.cat([rows, filler]).split(_ROWS)
        if self._compiled is None or self._compiled[0] is not critic:
            self._compiled = critic, CompiledFunction(lambda part: [critic(part)], parts[0])
        function = self._compiled[1]
        function.refresh()
        return torch.cat([function.unchecked(part)[0] for part in parts])[: len(rows)]
