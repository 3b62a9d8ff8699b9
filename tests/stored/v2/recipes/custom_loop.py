"""tdrl's loss and buffer in a bare TorchRL loop, with no Run and no learner.

python recipes/custom_loop.py --env Pendulum-v1 --steps 8000
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torchrl.collectors import Collector
from torchrl.objectives import SoftUpdate

import tdrl
from tdrl.buffers import UniformSampler
from tdrl.cli import launch
from tdrl.modules import Critic, Explorer, GaussianActor, Policy, PolicySampling
from tdrl.objectives import SACLoss


@dataclass(frozen=True)
class Settings:
    env: str = "Pendulum-v1"
    steps: int = 8_000
    warmup: int = 1_000
    seed: int = 0
    run_dir: str | None = None
    """Where to keep the buffer and the policy; by default nothing is kept."""


def main(settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)
    env = tdrl.make_env(settings.env, settings.seed)
    specs = env.observation_spec, env.action_spec

    actor = GaussianActor(*specs, hidden=(64, 64))
    loss = SACLoss(actor, Critic(*specs, hidden=(64, 64)), temperature=0.1)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
    updater = SoftUpdate(loss, tau=0.02)

    policy = Policy(env.spaces, actor)
    collector = Collector(
        env,
        Explorer(policy, PolicySampling()),
        frames_per_batch=50,
        total_frames=settings.steps,
        init_random_frames=settings.warmup,
    )

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(settings.run_dir or scratch)
        sampler = UniformSampler(settings.seed)
        path, capacity = folder / "buffer", settings.steps * 2
        with tdrl.EpisodicBuffer(path, capacity, sampler=sampler, drop=["is_init"]) as buffer:
            for batch in collector:
                buffer.extend(batch)
                for _ in range(len(batch) if len(buffer) >= settings.warmup else 0):
                    terms = loss(buffer.sample(128))
                    optimizer.zero_grad()
                    (terms["loss_qvalue"] + terms["loss_actor"] + terms["loss_alpha"]).backward()
                    optimizer.step()
                    updater.step()
                if batch["next", "done"].any():
                    latest = buffer.episodes(finished_only=True).returns[-1]
                    print(f"step {len(buffer):,}: return {latest:.1f}")
        policy.save(folder)
    collector.shutdown()


if __name__ == "__main__":
    launch(Settings, main)
