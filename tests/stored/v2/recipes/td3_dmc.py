"""TD3 on dm_control. Try --help."""

from tdrl.algorithms import TD3Config
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(TD3Config, train, env="walker-walk", steps=200_000)
