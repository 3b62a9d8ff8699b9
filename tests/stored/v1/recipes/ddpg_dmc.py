"""DDPG on dm_control. Try --help."""

from tdrl.algorithms import DDPGConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(DDPGConfig, train, env="walker-walk", steps=200_000)
