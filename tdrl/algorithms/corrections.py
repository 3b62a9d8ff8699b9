"""The rules for an off-policy run that corrects a controller."""

from typing import Any

from tdrl.algorithms.rules import TunedRules
from tdrl.config.settings import AUTO


class CorrectionRules(TunedRules):
    """The task is solved already, and what is left to gain is small beside the noise.

    So nothing is explored for, all data counts alike, and the critics are kept from fitting noise.
    """

    novelty_bonus = recency = self_prediction = dynamics_weight = 0.0
    # A correction may show only after a dead time. With independent noise, the sum of several
    # rewards is still the effect of the first action.
    n_step, correlated_noise, noise, noise_std = 5, False, "gaussian", 0.3
    target_entropy, final_entropy = 0.0, None
    combine = "mean"  # the minimum's bias is larger than the gain

    def applies(self) -> bool:
        return self.config.controller is not None and super().applies()

    def discount(self) -> float:
        return self.per_decision(0.994)

    def critics(self) -> Any:
        takes_witness = self.config.algorithm in ("sac", "sac-lag", "td3")  # see `Caution`
        return 3 if self.config.caution and takes_witness else AUTO

    def critic_hidden(self) -> Any:
        return (32, 32) if self.is_small else AUTO

    def catch_up(self) -> Any:
        return 0 if self.config.caution and self.config.init is None else AUTO
