"""Forwards to `tdrl.buffers.device_copy`."""

from tdrl.buffers.device_copy import DeviceCopy as Mirror

__all__ = ["Mirror"]
