"""Forwards to `tdrl.run.folder`."""

from tdrl.run.folder import RunFolder

__all__ = ["RunFolder"]
