"""PPO on Gymnasium. Try --help."""

from tdrl.algorithms import PPOConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(PPOConfig, train)
