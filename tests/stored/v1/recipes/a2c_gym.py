"""A2C on Gymnasium. Try --help."""

from tdrl.algorithms import A2CConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(A2CConfig, train, steps=200_000)
