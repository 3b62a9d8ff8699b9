"""SAC that pays for large actions, written as a user would: with tdrl's public names only."""

from damped_sac.algorithm import DampedSACConfig

__all__ = ["DampedSACConfig"]
