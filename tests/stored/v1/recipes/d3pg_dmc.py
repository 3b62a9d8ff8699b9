"""D3PG: DDPG on dm_control, fed by workers through RabbitMQ. Try --help."""

from tdrl.algorithms import DDPGConfig
from tdrl.cli import launch
from tdrl.pipelines import train

if __name__ == "__main__":
    launch(
        DDPGConfig,
        train,
        env="walker-walk",
        steps=300_000,
        workers=4,
        num_envs=1,
        steps_per_batch=25,
    )
