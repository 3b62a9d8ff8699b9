"""TorchRL's own env, networks, loss, buffer and collector in tdrl's loop.

The loss is compiled, and the run has evaluation, resume, video and export as any other.

python recipes/custom_torchrl_parts.py --env Pendulum-v1 --steps 12000
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import DoubleToFloat, GymEnv, SerialEnv, StepCounter
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from tdrl import Agent, TracedLearner
from tdrl.cli import launch
from tdrl.training import Run, RunConfig


@dataclass(frozen=True, kw_only=True)
class StockSACConfig(RunConfig):
    """SAC from TorchRL's parts, on a Gymnasium env with continuous actions."""

    algorithm: ClassVar[str] = "stock-sac"
    default_env: ClassVar[str] = "Pendulum-v1"

    steps: int = 12_000
    warmup: int = 1_000
    hidden: tuple[int, ...] = (128, 128)
    lr: float = 1e-3
    batch_size: int = 128
    capacity: int = 100_000
    steps_per_batch: int = 5
    updates_per_step: float = 1.0


def main(config: StockSACConfig) -> None:
    with Run(config) as run:  # evaluates and films on its own env, by the name in --env
        c = run.config
        gym_env = partial(GymEnv, c.env, frame_skip=c.frames_per_decision, **c.env_kwargs)
        limit = c.max_episode_steps and c.max_episode_steps // c.frames_per_decision
        env = SerialEnv(c.num_envs, gym_env).append_transform(StepCounter(limit))
        env.append_transform(DoubleToFloat()).set_seed(c.seed)
        spec, inputs = env.action_spec_unbatched, env.observation_spec["observation"].shape[-1]

        mlp = partial(MLP, num_cells=c.hidden, activation_class=torch.nn.ReLU)
        net = torch.nn.Sequential(mlp(inputs, 2 * spec.shape[-1]), NormalParamExtractor())
        actor = ProbabilisticActor(
            TensorDictModule(net, ["observation"], ["loc", "scale"]).to(c.device),
            ["loc", "scale"],
            spec=spec.to(c.device),
            distribution_class=TanhNormal,
            distribution_kwargs={"low": spec.low.to(c.device), "high": spec.high.to(c.device)},
        )
        # A list, since the loss would initialise copies of a single critic, and train only those.
        nets = [mlp(inputs + spec.shape[-1], 1, device=c.device) for _ in range(2)]
        critics = [ValueOperator(net, ["observation", "action"]) for net in nets]

        loss = SACLoss(actor, critics, loss_function="l2")
        optimizer = torch.optim.Adam(loss.parameters(), lr=c.lr)
        learner = TracedLearner(loss, optimizer, SoftUpdate(loss, tau=0.01), mode=c.learner)

        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(c.capacity))
        collector = Collector(
            env,
            actor,
            frames_per_batch=c.num_envs * c.steps_per_batch,
            init_random_frames=c.warmup // c.frames_per_decision,
            policy_device=c.device,
            auto_register_policy_transforms=False,
        )
        run.cleanup.callback(collector.shutdown)
        agent = Agent(
            actor,
            learner,
            warmup=c.warmup,
            batch_size=c.batch_size,
            updates_per_step=c.updates_per_step,
        )
        run.train(agent, collector, buffer)


if __name__ == "__main__":
    launch(StockSACConfig, main)
