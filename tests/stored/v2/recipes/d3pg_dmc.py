"""D3PG: DDPG on dm_control, fed by workers through RabbitMQ. Try --help."""

from tdrl.algorithms import DDPGConfig
from tdrl.algorithms.ddpg import DISTRIBUTED
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(DDPGConfig, train, env="walker-walk", **DISTRIBUTED)
