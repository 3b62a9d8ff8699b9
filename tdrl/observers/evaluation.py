"""A run's evaluations, and the best policy that they have seen."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdrl.config.record import add_to_config
from tdrl.envs import SimulatorEnv
from tdrl.envs.evaluation import evaluate
from tdrl.envs.probes.costs import costs_in
from tdrl.errors import log
from tdrl.importing import neighbours_of
from tdrl.modules import Policy
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.saving.form import BEST_POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.observers.metrics import RowWriter
from tdrl.protocols import Observer, RunView
from tdrl.randomness import GlobalRandomState


class Evaluator(Observer):
    """Plays the same episodes every time, and leaves no trace in the random streams of training.

    It saves the best policy, which has the highest return of those that held the cost limits.

    Args:
        env: The envs to play on, which `seed` starts from the same states each time.
        loss: If it has `estimate_value` and `discount`, results include the value diagnostic.
        when_free: Calls its argument as soon as training does not need the simulator.

    Attributes:
        step: That of the latest evaluation, or -1.
        best: The results of the best policy, and its step.
    """

    def __init__(
        self,
        env: SimulatorEnv,
        seed: int,
        loss: Any,
        constraint: Constraint | None,
        when_free: Callable[[Callable[[], None]], None],
    ) -> None:
        self._env, self._seed, self._loss, self._constraint = env, seed, loss, constraint
        self.when_free = when_free
        self.best: dict[str, float] | None = None
        self.step = -1

    def on_step(self, run: RunView) -> None:
        if run.done:
            self.record(run)
        elif run.due(run.config.eval_every):
            self.when_free(lambda: self.record(run))

    def on_finish(self, run: RunView) -> None:
        if self.step != run.step:  # it was stopped early, or resumed at its end
            self.record(run)

    def record(self, run: RunView) -> None:
        """Evaluate the policy now, for the run's next row of metrics."""
        if not run.config.eval_episodes:
            return
        policy, episodes = run.policy, run.config.eval_episodes
        with neighbours_of(run.config.eval_env), GlobalRandomState().forked(self._seed):
            self._env.set_seed(self._seed)
            with evaluating(policy):
                results = evaluate(self._env, policy, episodes, **self._diagnostic(policy))
        self._keep(run, policy, run.step, results)

    def state_dict(self) -> dict[str, Any]:
        """Return when the latest evaluation was, and the best one's results."""
        return {"step": self.step, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self.step, self.best = state["step"], state["best"]

    def _keep(self, run: RunView, policy: Policy, step: int, results: dict[str, float]) -> None:
        costs = costs_in(results, "cost", self._env.spaces.costs)
        allowed = self._constraint is None or self._constraint.holds(costs)
        if allowed and (self.best is None or results["return"] >= self.best["return"]):
            policy.save(run.path / BEST_POLICY_FILE)
            self.best = {"step": step, **results}
        run.metrics.record({f"eval/{name}": value for name, value in results.items()})
        self.step = step

    def _diagnostic(self, policy: Policy) -> dict[str, Any]:
        def estimate_value(observation: Tensor, action: Tensor) -> Any:
            device = next(policy.parameters()).device
            normalized = policy.module.normalizer(observation.to(device))
            return self._loss.estimate_value(normalized, action.to(device))

        is_plain = policy.module.encoder is None and not self._env.spaces.extra_keys
        if hasattr(self._loss, "estimate_value") and is_plain:
            return {"value": estimate_value, "discount": float(self._loss.discount)}
        return {}


class StartEvaluation(Observer):
    """Evaluates what `init` or a controller gave a run, which may stay the best, before it learns.

    It comes after those that hear of rows, so that they have started.
    """

    def __init__(self, evaluator: Evaluator, rows: RowWriter) -> None:
        self._evaluator, self._rows = evaluator, rows

    def on_start(self, run: RunView) -> None:
        # With a controller, the frames that measured the plant may already be on the clock.
        is_start = run.config.controller is not None or (run.config.init and run.step == 0)
        if is_start and self._evaluator.step < 0:
            self._evaluator.when_free(lambda: self._evaluator.record(run))
            if self._evaluator.step == run.step:
                self._rows.write(run)


class FinishLine(Observer):
    """Ends a run that has reached `stop_at_return`, and marks a finished run in its config.json.

    It comes after those that write the run's results, so that a kill before then leaves no mark.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def on_start(self, run: RunView) -> None:
        self.on_step(run)

    def on_step(self, run: RunView) -> None:
        if self._has_reached(run) and not run.done:
            log.info(f"An evaluation has reached --stop-at-return {run.config.stop_at_return:g}.")
            run.stop()

    def on_finish(self, run: RunView) -> None:
        if run.step >= run.config.steps or self._has_reached(run):
            add_to_config(run.path, has_finished=True)

    def _has_reached(self, run: RunView) -> bool:
        goal, best = run.config.stop_at_return, self._evaluator.best
        return goal is not None and best is not None and best["return"] >= goal
