"""TQC on dm_control. Try --help."""

from tdrl.algorithms import TQCConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(TQCConfig, train, env="walker-walk", steps=200_000)
