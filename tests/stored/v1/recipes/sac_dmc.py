"""SAC on dm_control, with every part in plain view: copy this file to change one of them.

python recipes/sac_dmc.py
python recipes/sac_dmc.py --env walker-walk --steps 150000
"""

import torch

from tdrl import TracedLearner
from tdrl.algorithms import SACConfig
from tdrl.cli import launch
from tdrl.modules import Explorer, GaussianActor, Policy, PolicySampling
from tdrl.objectives import SACLoss
from tdrl.training import Run, train_off_policy


def main(config: SACConfig) -> None:
    with Run(config) as run:  # seeds, logs, evaluation, checkpoints, plot and video
        config = run.config
        plan = config.blueprint(run.spaces)  # adds an encoder for images, memory or agents

        actor = plan.actor(GaussianActor, config.widths)
        critic = plan.critic(
            config.critic_widths, members=config.critics, layer_norm=config.layer_norm
        )
        policy = Policy(run.spaces, actor, config.normalize, plan.encoder)
        explorer = Explorer(policy, PolicySampling()).to(config.device)

        loss = SACLoss(actor, critic, combine=config.combine, **config.entropy_options())
        parameters = [*loss.to(config.device).parameters(), *plan.encoder_parameters]
        optimizer = torch.optim.Adam(parameters, lr=config.lr)
        learner = TracedLearner(
            loss,
            optimizer,
            config.target_updater(loss),  # TorchRL's SoftUpdate
            mode=config.learner,
            transform=config.transform(policy),  # normalises, and encodes
            every={"loss_actor": config.actor_every, "loss_alpha": config.actor_every},
            max_grad_norm=config.max_grad_norm,
        )

        buffer = run.open_buffer(config.capacity, config.buffer, **config.sampling())
        # TorchRL's Collector, or with --workers or --broker a RabbitMQCollector
        collector = run.make_collector(explorer, config.steps_per_batch)
        train_off_policy(
            run,
            collector,
            buffer,
            learner,
            explorer,
            warmup=config.warmup or 0,
            batch_size=config.draws_per_update,
            updates_per_step=config.updates_per_step,
            schedules=config.schedules(optimizer, buffer),
            overlap=config.overlap,  # collects on one core while it learns on another
        )


if __name__ == "__main__":
    launch(SACConfig, main)
