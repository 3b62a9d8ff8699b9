"""TRPO under a cost limit on Safety-Gymnasium. Try --help."""

from tdrl.algorithms import TRPOLagConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(TRPOLagConfig, train)
