"""A run's evaluations, and the best policy that they have seen."""

from pathlib import Path
from typing import Any

from torch import Tensor

from tdrl.envs import SimulatorEnv
from tdrl.envs.costs import costs_in
from tdrl.envs.evaluation import evaluate
from tdrl.modules import Policy
from tdrl.modules.layers import evaluating
from tdrl.modules.policy import BEST_POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.randomness import GlobalRandomState


class Evaluator:
    """Plays the same episodes every time, and leaves no trace in the random streams of training.

    The best policy is the one with the highest return among those that held the `constraint`.
    """

    def __init__(
        self,
        env: SimulatorEnv,
        seed: int,
        policy: Policy,
        loss: Any,
        run_dir: Path,
        constraint: Constraint | None,
    ) -> None:
        self._env, self._seed, self._policy, self._loss = env, seed, policy, loss
        self._constraint = constraint
        self.best_file = run_dir / BEST_POLICY_FILE
        self.best: dict[str, float] | None = None

    def __call__(self, episodes: int, step: int) -> dict[str, float]:
        diagnostic: dict[str, Any] = {}
        if hasattr(self._loss, "estimate_value") and self._policy.module.encoder is None:
            diagnostic = {"value": self._estimate_value, "discount": float(self._loss.discount)}
        with GlobalRandomState().forked(self._seed):
            self._env.set_seed(self._seed)
            with evaluating(self._policy):
                results = evaluate(self._env, self._policy, episodes, **diagnostic)
        costs = costs_in(results, "cost", self._env.spaces.costs)
        allowed = self._constraint is None or self._constraint.holds(costs)
        if allowed and (self.best is None or results["return"] >= self.best["return"]):
            self._policy.save(self.best_file)
            self.best = {"step": step, **results}
        return results

    def _estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        device = next(self._policy.parameters()).device
        normalized = self._policy.module.normalizer(observation.to(device))
        value: Tensor = self._loss.estimate_value(normalized, action.to(device))
        return value
