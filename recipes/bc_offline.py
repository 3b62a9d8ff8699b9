"""Behaviour cloning of the data given as --buffer DIR. Try --help."""

from tdrl.algorithms import BCConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(BCConfig, train)
