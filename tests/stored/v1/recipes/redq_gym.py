"""REDQ on a Gymnasium robot. Try --help."""

from tdrl.algorithms import REDQConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(REDQConfig, train, env="HalfCheetah-v5", steps=30_000)
