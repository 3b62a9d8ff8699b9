"""D4PG on dm_control. Try --help."""

from tdrl.algorithms import D4PGConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(D4PGConfig, train, env="walker-walk", steps=200_000)
