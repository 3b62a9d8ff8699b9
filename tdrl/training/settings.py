"""Forwards to `tdrl.config.settings` and `tdrl.config.presets`."""

from tdrl.config.presets import Presets
from tdrl.config.settings import (
    Count,
    CountOrZero,
    Fraction,
    NotNegative,
    OptionalCount,
    OptionalCountOrZero,
    OptionalNumber,
    Positive,
    Range,
    Widths,
    check_ranges,
    counts,
    flag,
)

__all__ = [
    "Count",
    "CountOrZero",
    "Fraction",
    "NotNegative",
    "OptionalCount",
    "OptionalCountOrZero",
    "OptionalNumber",
    "Positive",
    "Presets",
    "Range",
    "Widths",
    "check_ranges",
    "counts",
    "flag",
]
