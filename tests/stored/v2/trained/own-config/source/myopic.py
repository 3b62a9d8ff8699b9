# myopic.py
from dataclasses import dataclass
from typing import Any, ClassVar

from tdrl.algorithms import SACConfig


@dataclass(frozen=True, kw_only=True)
class MyopicConfig(SACConfig):
    algorithm: ClassVar[str] = "myopic"  # its name in reports; by default, the class's name
    hasty: ClassVar[dict[str, Any]] = {"horizon": 5.0, "lr": 3e-3}  # a preset

    horizon: float = 20.0
    """The decisions that it looks ahead."""

    def entropy_options(self):
        return super().entropy_options() | {"discount": 1 - 1 / self.horizon}
