"""Keeping a constraint's multipliers current, and saying whether its limits were held."""

from collections.abc import Iterable, Mapping

from tensordict import TensorDictBase

from tdrl.envs.probes.costs import costs_in, per_cost
from tdrl.objectives import Constraint
from tdrl.observers.tracking import EpisodeTracker
from tdrl.protocols import Observer, RunView


class ConstraintObserver(Observer):
    """Steers the multipliers by the costs of the episodes that `episodes` has seen end."""

    def __init__(self, constraint: Constraint, episodes: EpisodeTracker) -> None:
        self._constraint, self._episodes = constraint, episodes

    def on_batch(self, run: RunView, batch: TensorDictBase) -> None:
        rewards = run.agent and run.agent.rewards  # multipliers weigh costs against the user's own
        pairs = zip(run.latest_batches, self._episodes.latest_costs, strict=True)
        for rank, (each, costs) in enumerate(pairs):
            frames = each.numel() * run.config.frames_per_decision
            options = {"rank": rank} if rank else {}  # a subclass for one learner need not take it
            steps = each if rewards is None else rewards.relabel(each)
            self._constraint.update(steps, costs, frames, **options)
            run.metrics.record(per_cost("train/multiplier", self._constraint.multipliers))


def verdict(
    constraint: Constraint, final: Mapping[str, float], best: Mapping[str, float] | None
) -> str:
    """Say whether the `final` evaluation held the limits, and which was the `best` that did."""

    def listed(values: Iterable[float]) -> str:
        return ", ".join(f"{value:.4g}" for value in values)

    count = len(constraint.limits)
    costs = costs_in(final, "cost", count)
    held = "was held" if constraint.holds(costs) else "was NOT held"
    text = f"The cost limit of {listed(constraint.limits)} {held}: the cost is {listed(costs)}."
    if best is None:
        return f"{text} No evaluation held it, so there is no best policy."
    return (
        f"{text} The best policy that held it is from step {best['step']:,.0f}, with return "
        f"{best['return']:.1f} at cost {listed(costs_in(best, 'cost', count))}."
    )
