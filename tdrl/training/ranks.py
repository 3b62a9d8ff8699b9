"""Forwards to `tdrl.parallel.ranks`."""

from tdrl.parallel.ranks import align, batches_of_all, exchange, follow

__all__ = ["align", "batches_of_all", "exchange", "follow"]
