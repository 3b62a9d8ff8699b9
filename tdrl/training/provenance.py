"""Forwards to `tdrl.config.provenance`."""

from tdrl.config.provenance import git, keep_source

__all__ = ["git", "keep_source"]
