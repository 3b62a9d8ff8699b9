"""The command line. Nothing else parses arguments."""

from typing import TYPE_CHECKING, Any

from tdrl.cli.commands import main
from tdrl.global_state import load

if TYPE_CHECKING:
    from tdrl.cli.train import launch

__all__ = ["launch", "main"]


def __getattr__(name: str) -> Any:
    if name != "launch":  # it imports torch, which `tdrl --help` does not need
        raise AttributeError(f"module 'tdrl.cli' has no attribute {name!r}")
    return load("tdrl.cli.train").launch
