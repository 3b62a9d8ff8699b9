"""DQN on CartPole. Try --help."""

from tdrl.algorithms import DQNConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(DQNConfig, train, env="CartPole-v1", steps=100_000)
