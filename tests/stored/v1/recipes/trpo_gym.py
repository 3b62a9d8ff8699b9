"""TRPO on Gymnasium. Try --help."""

from tdrl.algorithms import TRPOConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(TRPOConfig, train)
