"""SAC on dm_control, with every part in plain view: copy this file to change one of them.

python recipes/sac_dmc.py
python recipes/sac_dmc.py --env walker-walk --steps 150000
"""

from functools import partial

from torch.optim import Adam

from tdrl import TracedLearner, builders
from tdrl.algorithms import SACConfig
from tdrl.cli import launch
from tdrl.modules import Blueprint, CorrelatedNoise, Explorer, GaussianActor, Policy, PolicySampling
from tdrl.objectives import SACLoss
from tdrl.training import Run, train_off_policy


def main(config: SACConfig) -> None:
    with Run(config) as run:  # seeds, logs, evaluation, checkpoints, plot and video
        c = run.config  # the flags, with every value filled in
        env = run.make_env()  # a TorchRL EnvBase

        # The blueprint puts an encoder before the networks, if images, memory or agents need one.
        plan = Blueprint(
            env.spaces,
            recurrent=c.recurrent,
            memory_size=c.memory_size,
            separate=not c.share_parameters,
        )
        actor = plan.actor(GaussianActor, c.widths)
        critic = plan.critic(
            c.critic_widths,
            members=c.critics,
            layer_norm=c.layer_norm,
            residual=c.residual_critics,
            dynamics_weight=c.dynamics_weight,  # it also predicts what an action does
        )
        policy = Policy(env.spaces, actor, c.normalize, plan.encoder, c.damp_spikes)
        noise = CorrelatedNoise() if c.correlated_noise else PolicySampling()
        explorer = Explorer(policy, noise).to(c.device)

        loss = SACLoss(
            actor,
            critic,
            combine=c.combine,
            discount=c.discount,
            temperature=c.filled("temperature"),
            tune_temperature=c.tune_temperature,
            target_entropy=c.target_entropy,
            center_entropy=c.center_entropy,
            min_temperature=c.min_temperature,
        ).to(c.device)
        optimizer = Adam([*loss.parameters(), *plan.encoder_parameters], lr=c.lr)
        learner = TracedLearner(
            loss,
            optimizer,
            builders.make_target_updater(loss, c.polyak, c.hard_update_every),  # a SoftUpdate
            mode=c.learner,
            transform=partial(policy.prepare, shift=c.shift, burn_in=c.burn_in),  # normalises
            every={"loss_actor": c.actor_every, "loss_alpha": c.actor_every},
            max_grad_norm=c.max_grad_norm,
        )

        size = env.spaces.observation_size
        rewards = builders.make_rewards(c.scale_rewards, c.novelty_bonus, size, c.discount)
        schedules = builders.annealing_schedules(
            learner,
            rewards.novelty,
            final_lr=c.final_lr,
            final_entropy=c.final_entropy,
            span=c.anneal_span,
        )
        schedules += builders.lr_schedules(optimizer, c.lr, c.lr_schedule)

        sequences = c.sequence_length if c.recurrent else None
        sampler = builders.make_sampler(
            c.priority_alpha, c.priority_beta, sequences, c.burn_in, c.recency
        )
        reading = {"n_step": c.n_step, "discount": c.discount, "device": c.buffer_device}
        buffer = run.open_buffer(c.capacity, c.buffer, sampler=sampler, **reading)
        # TorchRL's Collector, or with --workers or --broker a RabbitMQCollector
        collector = run.make_collector(explorer, c.steps_per_batch, env=env)
        train_off_policy(
            run,
            collector,
            buffer,
            learner,
            explorer,
            warmup=c.warmup or 0,
            batch_size=c.draws_per_update,
            updates_per_step=c.updates_per_step,
            schedules=schedules + builders.beta_schedules(sampler, c.priority_beta),
            overlap=c.overlap,  # collects on one core while it learns on another
            rewards=rewards,  # scaled, with a bonus for novelty
        )


if __name__ == "__main__":
    launch(SACConfig, main)
