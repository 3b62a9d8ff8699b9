"""D4PG on dm_control, fed by workers through RabbitMQ. Try --help."""

from tdrl.algorithms import D4PGConfig
from tdrl.algorithms.ddpg import DISTRIBUTED
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(D4PGConfig, train, env="walker-walk", **DISTRIBUTED)
