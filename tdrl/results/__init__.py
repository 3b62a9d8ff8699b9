"""Working with runs after training: reading, evaluating, comparing and exporting them."""

from tdrl.results.evaluating import Comparison, compare, evaluate_run
from tdrl.results.exporting import export_policy
from tdrl.results.runs import Result
from tdrl.results.statistics import (
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)

__all__ = [
    "Comparison",
    "Result",
    "compare",
    "evaluate_run",
    "export_policy",
    "interquartile_mean",
    "performance_profile",
    "probability_of_improvement",
]
