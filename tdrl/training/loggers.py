"""Forwards to `tdrl.observers.loggers`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdrl.observers.loggers import KINDS, RowFeed, TensorBoard, WeightsAndBiases, require_loggers

__all__ = ["KINDS", "Mirror", "TensorBoard", "WeightsAndBiases", "require_loggers"]


class Mirror(RowFeed):
    """A `RowFeed` that opens its logger, one of `KINDS`."""

    def __init__(self, kind: str, run_dir: Path, group: str, config: Mapping[str, Any]) -> None:
        (folder := run_dir / kind).mkdir(exist_ok=True)
        super().__init__(KINDS[kind](folder, run_dir.absolute().name, group, config), folder)
