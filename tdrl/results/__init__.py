"""Working with runs after training: reading, evaluating, comparing and exporting them."""

from tdrl.results.runs import Result

__all__ = ["Result"]
