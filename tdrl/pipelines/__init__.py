"""The wiring of whole jobs."""

from tdrl.datasets import export_log, import_log
from tdrl.pipelines.training import train

__all__ = ["export_log", "import_log", "train"]
