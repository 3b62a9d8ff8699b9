"""The wiring of whole jobs."""

from tdrl.pipelines.off_policy import train

__all__ = ["train"]
