"""Forwards to `tdrl.buffers.device_copy`."""

from tdrl.buffers.device_copy import DeviceCopy

Mirror = DeviceCopy

__all__ = ["Mirror"]
