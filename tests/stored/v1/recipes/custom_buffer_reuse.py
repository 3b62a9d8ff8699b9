"""Train SAC on an even mix of yesterday's data and today's.

`--buffer` alone copies the old data into the new buffer, where its share shrinks as the run goes
on. Here it stays where it is, read-only, and fills half of every batch.

python recipes/sac_dmc.py --run-dir runs/yesterday
python recipes/custom_buffer_reuse.py --buffer runs/yesterday --steps 20000
"""

from tdrl import EpisodicBuffer, TdrlError
from tdrl.algorithms import SACConfig
from tdrl.buffers import MixedReplay
from tdrl.cli import launch
from tdrl.training import Run, train_off_policy


def main(config: SACConfig) -> None:
    if config.buffer is None:
        raise TdrlError("Give an earlier run, or its buffer, as --buffer DIR.")
    with Run(config) as run:
        config = run.config
        agent = config.build(run.spaces)

        today = run.open_buffer(config.capacity, **config.sampling())
        yesterday = EpisodicBuffer.open(str(config.buffer), **config.sampling())
        replay = MixedReplay(today, yesterday, share=0.5)  # refuses another env's data

        episodes = yesterday.episodes()
        print(f"Reusing {len(episodes)} episodes; the best returned {episodes.returns.max():.1f}.")
        for episode in episodes:
            agent.explorer.policy.observe(episode)

        train_off_policy(
            run,
            run.make_collector(agent.explorer, config.steps_per_batch),
            replay,
            agent.learner,
            agent.explorer,
            warmup=(config.warmup or 0) - len(yesterday) * yesterday.action_repeat,
            batch_size=config.draws_per_update,
            updates_per_step=config.updates_per_step,
            schedules=config.schedules(agent.learner.optimizer, today),
        )


if __name__ == "__main__":
    launch(SACConfig, main)
