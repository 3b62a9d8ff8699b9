"""The rules of SAC's `efficient` preset."""

from typing import Any

from tdrl.algorithms.rules import ContinuousRules
from tdrl.config.rules import Rules
from tdrl.config.settings import AUTO


class _ManyJoints(ContinuousRules):
    def applies(self) -> bool:
        config = self.config
        is_meant = config.preset == "efficient" and config.controller is None
        return is_meant and super().applies() and self.spaces.action.size > 16


class EveryFrameRules(_ManyJoints):
    """A body of many joints keeps its balance poorly while it holds an action."""

    action_repeat = 1


class GettingUpRules(_ManyJoints):
    """For such a body while it earns nothing. Under the other rules it jumps up and falls again."""

    updates_per_step, n_step, lr = 1.0, 3, 5e-4
    self_prediction, correlated_noise, final_entropy = 0.0, False, None

    def applies(self) -> bool:
        return super().applies() and self.is_sparse

    def dynamics_weight(self) -> Any:
        return 10.0 if self.config.scale_rewards else AUTO

    def target_entropy(self) -> float:
        return -0.5 * self.spaces.action.size


class MoreUpdatesRules(Rules):
    """On any other task, the preset reuses each step more often."""

    updates_per_step = 3.0

    def applies(self) -> bool:
        return bool(self.config.preset == "efficient")
