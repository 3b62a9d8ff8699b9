"""Train SAC with help from the best of yesterday's episodes, and let that help fade.

`--buffer-share` samples all earlier steps alike, as a fixed share of every batch. Here only the
better half of the episodes is sampled, and their share falls to 0 over the run.

python recipes/sac_dmc.py --run-dir runs/yesterday
python recipes/custom_buffer_reuse.py --buffer runs/yesterday --steps 20000
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tdrl import EpisodicBuffer, TdrlError
from tdrl.algorithms import SACConfig
from tdrl.buffers.samplers import Draw, EpisodeSampler, Shape
from tdrl.buffers.storage import EpisodeStorage
from tdrl.cli import launch
from tdrl.training import Run


class BetterHalf(EpisodeSampler):
    """Draws the steps of those episodes whose return is at least the median."""

    def __init__(self, buffer: EpisodicBuffer) -> None:
        super().__init__()
        episodes, rows = buffer.episodes(), buffer.storage.step_rows()
        best = episodes.ids[episodes.returns >= np.median(episodes.returns)]
        ids = buffer.storage.read(rows, with_episode=True)["episode"].numpy()
        self.rows = rows[np.isin(ids, best)]
        print(f"Reusing {len(best)} episodes; the best returned {episodes.returns.max():.1f}.")

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        return self.generator.choice(self.rows, batch_size), {}


def main(config: SACConfig) -> None:
    if config.buffer is None or config.recurrent:
        raise TdrlError("Give an earlier run, or its buffer, as --buffer DIR, and no --recurrent.")
    first_share = config.buffer_share or 0.5
    with Run(replace(config, buffer_share=first_share)) as run:
        config = run.config
        agent = config.build(run.spaces)

        # With a share, this is a MixedReplay of the run's own buffer and the earlier ones.
        replay: Any = run.open_buffer(**config.sampling())
        for earlier in replay.other.buffers:
            earlier.set_sampler(BetterHalf(earlier))

        def fade(progress: float) -> None:
            replay.share = first_share * (1 - progress)

        run.train(replace(agent, schedules=[fade]), run.make_collector(agent.explorer), replay)


if __name__ == "__main__":
    launch(SACConfig, main)
