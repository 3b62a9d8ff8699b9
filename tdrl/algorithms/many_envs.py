"""The rules by which the `fast` preset suits its settings to a large batch of envs."""

import math
from typing import Any

from tdrl.algorithms.capacity import replay_capacity
from tdrl.config.rules import Rules
from tdrl.config.settings import AUTO

MANY_ENVS = 64
"""Up to this many envs, no setting depends on their number."""


class _ManyEnvs(Rules):
    def applies(self) -> bool:
        return bool(self.config.num_envs > MANY_ENVS and self.config.preset == "fast")

    def at_least(self, name: str, steps_per_env: int) -> int:
        """Return a setting in frames, raised to so many decisions of every env."""
        frames = steps_per_env * self.config.num_envs * self.config.frames_per_decision
        return int(max(self.config.without_rules(name), frames))


class PPOManyEnvs(_ManyEnvs):
    """Rollouts get shorter, down to 16 steps, and each is cut into 32 minibatches.

    So the updates that a rollout takes stay the same, and a run has at least 100 rollouts.
    """

    epochs = 4
    lr = 1e-3

    def applies(self) -> bool:
        return super().applies() and not self.config.episodes_per_batch

    def steps_per_batch(self) -> int:
        config, envs = self.config, self.config.num_envs
        for_a_minibatch = math.ceil((config.without_rules("batch_size") or 0) / envs)
        length: int = max(_power_of_two(128 * MANY_ENVS / envs), 16, for_a_minibatch)
        return length + (-length % config.sequence_length if config.recurrent else 0)

    def batch_size(self) -> int:
        rows: int = self.config.num_envs * self.config.steps_per_batch
        return max(rows // 32, min(rows, 128))

    def steps(self) -> int:
        return self.at_least("steps", 100 * self.config.steps_per_batch)

    def eval_every(self) -> int:
        return self.at_least("eval_every", 20 * self.config.steps_per_batch)

    def checkpoint_every(self) -> int:
        return self.at_least("checkpoint_every", 20 * self.config.steps_per_batch)


class SACManyEnvs(_ManyEnvs):
    """With g the square root of envs / 64, minibatches grow g times.

    Each step of all envs earns 64 / g updates, or at least 16. The run and the buffer have room
    for each env's whole episode.
    """

    steps_per_batch = 1

    @property
    def growth(self) -> float:
        """The factor g."""
        return math.sqrt(self.config.num_envs / MANY_ENVS)

    def batch_size(self) -> int:
        return min(_power_of_two(self.config.without_rules("batch_size") * self.growth), 1024)

    def updates_per_step(self) -> float:
        usual: float = self.config.without_rules("updates_per_step")
        return float(usual * max(MANY_ENVS / self.growth, 16) / self.config.num_envs)

    def capacity(self) -> Any:
        usual = max(1_000_000, 1_250 * self.config.num_envs)
        return AUTO if self.spaces.images else replay_capacity(self, usual)

    def warmup(self) -> int:
        return self.at_least("warmup", 10)

    def steps(self) -> int:
        return self.at_least("steps", 1_000)

    def eval_every(self) -> int:
        return self.at_least("eval_every", 200)

    def checkpoint_every(self) -> int:
        return self.at_least("checkpoint_every", 200)


def _power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(value)))
