"""What a run reports about costs: their names, and whether the limits were held."""

from collections.abc import Iterable, Mapping

from tdrl.envs.costs import costs_in
from tdrl.objectives import Constraint


def verdict(
    constraint: Constraint, final: Mapping[str, float], best: Mapping[str, float] | None
) -> str:
    """Whether the last evaluation held the limits, and which was the best that did."""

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
