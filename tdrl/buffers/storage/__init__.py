"""A buffer's files: their format, their one writer, and reading steps from them."""

from tdrl.buffers.storage.transitions import EpisodeStorage

__all__ = ["EpisodeStorage"]
