"""What a run says when it ends."""

from collections.abc import Mapping
from pathlib import Path

from tdrl.objectives import Constraint
from tdrl.training.costs import verdict
from tdrl.training.metrics import MetricsLog


def summary(
    progress: str,
    metrics: MetricsLog,
    evaluated: bool,
    constraint: Constraint | None,
    best: Mapping[str, float] | None,
    outputs: Mapping[str, str | Path],
) -> str:
    minutes, seconds = divmod(round(metrics.seconds), 60)
    text = f"Trained for {progress} in {minutes} min {seconds} s."
    if evaluated:
        final = {key[5:]: value for key, value in metrics.latest.items() if key.startswith("eval/")}
        text += f" Return {final['return']:.1f}, with standard deviation {final['return_std']:.1f}."
        if constraint is not None:
            text += "\n" + verdict(constraint, final, best)
        elif "cost" in final:
            text += f" Cost {final['cost']:.1f}."
    return "\n".join([text, *(f"  {name:8}{where}" for name, where in outputs.items())])
