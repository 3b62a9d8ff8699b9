"""TD3+BC on an earlier run's data, given as --buffer RUN. Try --help."""

from tdrl.algorithms import TD3BCConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(TD3BCConfig, train, steps=100_000)
