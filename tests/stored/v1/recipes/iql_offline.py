"""IQL on an earlier run's data, given as --buffer RUN. Try --help."""

from tdrl.algorithms import IQLConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(IQLConfig, train, steps=100_000)
