"""MBPO on a Gymnasium robot. Try --help."""

from tdrl.algorithms import MBPOConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(MBPOConfig, train, env="InvertedPendulum-v5", steps=10_000)
