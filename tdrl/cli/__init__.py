"""The command line. Nothing else parses arguments."""

from tdrl.cli.commands import main
from tdrl.cli.train import launch

__all__ = ["launch", "main"]
