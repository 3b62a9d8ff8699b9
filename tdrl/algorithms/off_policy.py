"""The settings and the assembly that all off-policy algorithms share."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import nn
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from tdrl.algorithms.base import AlgorithmConfig
from tdrl.buffers import EpisodicBuffer, PrioritizedSampler, SequenceSampler, UniformSampler
from tdrl.buffers.episodic import buffer_folder
from tdrl.buffers.samplers import EpisodeSampler
from tdrl.config.settings import (
    Count,
    CountOrZero,
    Fraction,
    IfAbsent,
    OptionalCountOrZero,
    Positive,
    Range,
)
from tdrl.envs.registry import is_suite_task
from tdrl.errors import TdrlError
from tdrl.learners import TracedLearner
from tdrl.learners.eager import Transform
from tdrl.loops.off_policy import Replay, Schedule
from tdrl.modules import Actor, Blueprint, Explorer, Networks, Policy
from tdrl.objectives import Constraint
from tdrl.run.run import Run
from tdrl.spaces import Spaces


@dataclass(frozen=True)
class Agent:
    explorer: Explorer
    learner: TracedLearner
    constraint: Constraint | None = None


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AlgorithmConfig):
    paper: ClassVar[dict[str, Any]] = {
        "num_envs": 1,
        "steps_per_batch": 1,
        "action_repeat": 1,
        "warmup": 10_000,
        "batch_size": 256,
        "n_step": 1,
        "lr": 3e-4,
        "lr_schedule": "constant",
        "polyak": 0.005,
        "hidden": (256, 256),
        "normalize": False,
        "overlap": False,
    }

    warmup: OptionalCountOrZero = 2_000
    """Frames of random actions before learning starts; data from --buffer counts."""
    buffer: str | None = None
    """An earlier run or buffer whose data this run starts with. It is left unchanged."""
    device_buffer: bool = True
    """On CUDA, sample from a copy of the buffer on the GPU."""
    steps_per_batch: Count = 5
    """Decisions per env between two blocks of updates."""
    overlap: Annotated[bool, IfAbsent(False)] = True
    """Learn while the next batch is collected. The result does not depend on the cores."""
    updates_per_step: Positive = 1.0
    """Updates per decision."""
    batch_size: Count = 128
    """Rows per update."""
    n_step: Count = 1
    """Rewards summed before bootstrapping."""
    priority_alpha: Fraction = 0.0
    """The exponent of prioritised replay; 0 samples uniformly."""
    priority_beta: Fraction = 0.4
    """The exponent of importance weights at the start; it rises to 1 over the run."""
    polyak: Annotated[float, Range(0, 0.5, open_below=True)] = 0.01
    """How far target networks move per update."""
    hard_update_every: CountOrZero = 0
    """Copy the networks to their targets after this many updates instead; 0 uses --polyak."""
    burn_in: CountOrZero = 8
    """With --recurrent, the steps before a sequence that only warm the memory up."""
    image_shift: OptionalCountOrZero = None
    """Shift replayed images at random by up to this many pixels. Unset: 4 with --pixels, or 0."""

    def build(self, spaces: Spaces, own: Networks | None = None) -> Agent:
        return self.make_agent(self.blueprint(spaces, own))

    def make_agent(self, plan: Blueprint) -> Agent:
        raise NotImplementedError

    def replay(self, run: Run[Any], buffer: EpisodicBuffer, agent: Agent) -> Replay:
        """What the loop stores to and samples from."""
        return buffer

    def sampling(self) -> dict[str, Any]:
        """How the buffer is to be read."""
        sampler: EpisodeSampler
        if self.recurrent:
            sampler = SequenceSampler(self.sequence_length, self.burn_in)
        elif self.priority_alpha:
            sampler = PrioritizedSampler(self.priority_alpha, self.priority_beta)
        else:
            sampler = UniformSampler()
        reading = {"sampler": sampler, "n_step": self.n_step, "discount": self.discount}
        mirrored = self.device_buffer and self.device.startswith("cuda")
        return reading | {"device": self.device} if mirrored else reading

    @property
    def draws_per_update(self) -> int:
        """Rows, or with memory the sequences that hold about as many."""
        return (
            max(self.batch_size // self.sequence_length, 1) if self.recurrent else self.batch_size
        )

    def transform(self, policy: Policy) -> Transform:
        """From replayed rows to what the loss takes."""
        shift = 4 * self.pixels if self.image_shift is None else self.image_shift
        return partial(policy.prepare, shift=shift, burn_in=self.burn_in)

    def target_updater(self, loss: LossModule, target_every: int = 1) -> SoftUpdate | HardUpdate:
        if not self.hard_update_every:
            return SoftUpdate(loss, tau=self.polyak)
        interval = max(self.hard_update_every // target_every, 1)
        return HardUpdate(loss, value_network_update_interval=interval)

    def schedules(self, optimizer: torch.optim.Optimizer, buffer: EpisodicBuffer) -> list[Schedule]:
        def anneal_beta(progress: float) -> None:
            buffer.sampler.beta = self.priority_beta + (1 - self.priority_beta) * progress

        return [*self.lr_schedules(optimizer), *([anneal_beta] if self.priority_alpha else [])]

    def with_env(self) -> Self:
        config = replace(self, buffer=self.buffer and str(buffer_folder(self.buffer)))
        if self.buffer is not None and self.resume is None:
            earlier = EpisodicBuffer.open(self.buffer)
            # A file's word is not enough to import a module, so a factory has to be named again.
            if self.env is None and (earlier.env is None or ":" in earlier.env):
                raise TdrlError(f"Say with --env which env the data in {self.buffer} is from.")
            config = replace(
                config,
                env=earlier.env if self.env is None else self.env,
                action_repeat=self.action_repeat or earlier.action_repeat,
            )
        resolved = super(OffPolicyConfig, config).with_env()
        if config.action_repeat is None and is_suite_task(resolved.env_name):
            return replace(resolved, action_repeat=2)
        return resolved

    def with_spaces(self, spaces: Spaces) -> Self:
        config = super().with_spaces(spaces)
        if self.priority_alpha and (self.recurrent or spaces.agents):
            raise TdrlError(
                "Prioritised replay takes neither memory nor agents: --priority-alpha 0."
            )
        if self.recurrent and self.n_step > self.sequence_length:
            raise TdrlError("--n-step must be at most --sequence-length.")
        width = 128 if spaces.observation_size + spaces.action.size <= 48 else 256
        return replace(config, hidden=self.hidden or (width, width))

    @property
    def robot(self) -> str:
        """A Gymnasium id without its version, for the settings that papers give per task."""
        return self.env_name.rpartition("-v")[0]

    def assemble(
        self,
        plan: Blueprint,
        actor: Actor,
        loss: LossModule,
        exploration: nn.Module,
        *,
        actor_every: int = 1,
        target_every: int = 1,
    ) -> Agent:
        policy = Policy(plan.spaces, actor, self.normalize, plan.encoder)
        explorer = Explorer(policy, exploration).to(self.device)
        loss.to(self.device)
        learner = TracedLearner(
            loss,
            torch.optim.Adam([*loss.parameters(), *plan.encoder_parameters], lr=self.lr),
            self.target_updater(loss, target_every),
            mode=self.learner,
            transform=self.transform(policy),
            every={"loss_actor": actor_every, "loss_alpha": actor_every},
            target_every=target_every,
            max_grad_norm=self.max_grad_norm,
        )
        return Agent(explorer, learner)
