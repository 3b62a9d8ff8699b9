"""An env's observation and action spaces as plain data, so that a policy can carry them."""

from tdrl.spaces.actions import UNBOUNDED, ActionSpace
from tdrl.spaces.features import LARGEST_GRID, Feature
from tdrl.spaces.history import History
from tdrl.spaces.leaves import Leaf
from tdrl.spaces.spaces import CONTROLLER_ACTION, MASK, PRIVILEGED, Spaces

__all__ = [
    "CONTROLLER_ACTION",
    "LARGEST_GRID",
    "MASK",
    "PRIVILEGED",
    "UNBOUNDED",
    "ActionSpace",
    "Feature",
    "History",
    "Leaf",
    "Spaces",
]
