"""SAC on dm_control, with every part in plain view: copy this file to change one of them.

python recipes/sac_dmc.py
python recipes/sac_dmc.py --env walker-walk --steps 150000
"""

from torch.optim import Adam

from tdrl.algorithms import SACConfig
from tdrl.cli import launch
from tdrl.objectives import SACLoss
from tdrl.training import Run


def main(config: SACConfig) -> None:
    with Run(config) as run:  # seeds, logs, evaluation, checkpoints, plot and video
        c, env = run.config, run.make_env()  # the resolved settings, and a TorchRL EnvBase

        plan = c.blueprint(env.spaces)  # adds an encoder where images, memory or agents need one
        actor, critic = c.actor(plan), c.critic(plan)
        if env.spaces.action.kind == "continuous":
            loss = SACLoss(actor, critic, combine=c.combine, **c.entropy_options()).to(c.device)
        else:
            loss = c.loss(plan, actor, critic).to(c.device)  # a DiscreteSACLoss or a MixedSACLoss
        optimizer = Adam([*loss.parameters(), *plan.encoder_parameters], lr=c.lr)
        updater = c.target_updater(loss)  # TorchRL's SoftUpdate
        agent = c.assemble(plan, actor, loss, c.exploration(plan), optimizer, updater)

        buffer = run.open_buffer(**c.sampling())  # a TensorDictReplayBuffer on disk
        collector = run.make_collector(agent.explorer, env=env)  # TorchRL's, or RabbitMQ's
        run.train(agent, collector, buffer)


if __name__ == "__main__":
    launch(SACConfig, main)
