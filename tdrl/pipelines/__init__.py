"""The wiring of whole jobs."""

from tdrl.pipelines.training import train

__all__ = ["train"]
