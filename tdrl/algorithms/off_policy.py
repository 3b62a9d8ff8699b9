"""The settings and the assembly that all off-policy algorithms share."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import nn
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from tdrl import builders
from tdrl.algorithms.base import AlgorithmConfig
from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.storage.folders import buffer_folders
from tdrl.buffers.storage.origin import Aspect
from tdrl.builders import Agent
from tdrl.config.data_roles import inherit_roles
from tdrl.config.inheriting import inherit
from tdrl.config.settings import (
    Count,
    CountOrZero,
    Fraction,
    IfAbsent,
    NotNegative,
    OptionalCount,
    OptionalCountOrZero,
    Positive,
    Range,
)
from tdrl.envs.registry import is_suite_task
from tdrl.errors import TdrlError
from tdrl.learners.eager import Transform
from tdrl.modules import Actor, Blueprint, Networks, Policy
from tdrl.protocols import Replay, Schedule
from tdrl.run.run import Run
from tdrl.spaces import Spaces

__all__ = ["Agent", "OffPolicyConfig"]


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AlgorithmConfig):
    """The settings of an off-policy algorithm. A subclass adds its own, and a `make_agent`."""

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
        "scale_rewards": False,
    }

    warmup: OptionalCountOrZero = 2_000
    """Frames of random actions before learning starts; data from --buffer counts."""
    buffer: str | tuple[str, ...] | None = None
    """Earlier runs or buffers whose data this run starts with. They are left unchanged."""
    buffer_share: Annotated[float | None, Range(0, 1, open_below=True)] = None
    """Sample --buffer in place, as this share of every batch. Unset: it is copied in."""
    her: bool = False
    """Relabel goals in hindsight, on an env with Gymnasium-Robotics' goal interface."""
    her_share: Fraction = 0.8
    """With --her, the share of sampled rows that are relabelled."""
    accept: tuple[Aspect, ...] = ()
    """What the data of --buffer may differ in from this run, which then does not inherit that."""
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
    recency: NotNegative = 0.0
    """Sample steps in proportion to this power of how recent they are; 0 samples uniformly."""
    scale_rewards: Annotated[bool, IfAbsent(False)] = False
    """Learn from rewards in the task's own unit, so that their size does not matter."""
    novelty_bonus: NotNegative = 0.0
    """The first weight of a bonus for rare observations. It is 0 from 60% of --anneal-steps."""
    final_lr: Fraction = 1.0
    """The share of --lr to which it falls in the second half of --anneal-steps."""
    anneal_steps: OptionalCount = None
    """The frames over which exploration fades. Unset: --steps, and at least 100,000."""
    polyak: Annotated[float, Range(0, 0.5, open_below=True)] = 0.01
    """How far target networks move per update."""
    hard_update_every: CountOrZero = 0
    """Copy the networks to their targets after this many updates instead; 0 uses --polyak."""
    burn_in: CountOrZero = 8
    """With --recurrent, the steps before a sequence that only warm the memory up."""
    image_shift: OptionalCountOrZero = None
    """Shift replayed images at random by up to this many pixels. Unset: 4 with --pixels, or 0."""

    @property
    def buffers(self) -> tuple[str, ...]:
        """The paths of `buffer`, of which there may be none, one or several."""
        return (self.buffer,) if isinstance(self.buffer, str) else self.buffer or ()

    @property
    def draws_per_update(self) -> int:
        """The rows of an update, or with memory the sequences that hold about as many."""
        return (
            max(self.batch_size // self.sequence_length, 1) if self.recurrent else self.batch_size
        )

    @property
    def shift(self) -> int:
        """The pixels by which replayed images are shifted at most."""
        return 4 * self.pixels if self.image_shift is None else self.image_shift

    @property
    def buffer_device(self) -> str | None:
        """The device that has a copy of the buffer to sample from, if one has."""
        return self.device if self.device_buffer and self.device.startswith("cuda") else None

    @property
    def anneal_span(self) -> float:
        """How long exploration takes to fade, as a share of the run."""
        # With the floor, a short run is the start of a longer one, and can be extended into it.
        return (self.anneal_steps or max(self.steps, 100_000)) / self.steps

    @property
    def robot(self) -> str:
        """A Gymnasium id without its version, for the settings that papers give per task."""
        return self.env_name.rpartition("-v")[0]

    def with_env(self) -> Self:
        folders = tuple(str(each) for path in self.buffers for each in buffer_folders(path))
        if len({Path(folder).resolve() for folder in folders}) < len(folders):
            raise TdrlError("--buffer names the same data twice.")
        config = replace(self, buffer=folders[0] if len(folders) == 1 else folders or None)
        if folders and self.resume is None:
            origins = {folder: EpisodicBuffer.open(folder).origin for folder in folders}
            named = next((folder for folder in folders if origins[folder].env), folders[0])
            config = inherit(config, origins[named], named)
            config = inherit_roles(config, EpisodicBuffer.open(named))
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
        if not self.her and self.her_share != type(self).her_share:
            raise TdrlError("--her-share has no effect without --her.")
        if self.her and self.recurrent:
            raise TdrlError("--her relabels single transitions, so it does not take --recurrent.")
        if self.buffer_share and (self.offline or not self.buffers):
            raise TdrlError("--buffer-share divides batches between --buffer and new data.")
        if self.buffer_share and not round(self.buffer_share * self.draws_per_update):
            raise TdrlError(f"--buffer-share {self.buffer_share} is less than one row of a batch.")
        if self.recurrent and self.n_step > self.sequence_length:
            raise TdrlError("--n-step must be at most --sequence-length.")
        if self.recency and (self.recurrent or self.priority_alpha):
            raise TdrlError("--recency takes neither memory nor prioritised replay: set it to 0.")
        if self.novelty_bonus and (spaces.agents or not spaces.observation_size):
            raise TdrlError("--novelty-bonus needs one agent that observes a vector: set it to 0.")
        if self.final_lr != 1 and self.lr_schedule != "constant":
            raise TdrlError("--final-lr is a schedule of its own: give --lr-schedule constant.")
        width = 128 if spaces.observation_size + spaces.action.size <= 48 else 256
        return replace(config, hidden=self.hidden or (width, width))

    def build(self, spaces: Spaces, own: Networks | None = None) -> Agent:
        """Build the agent as a run on these spaces does, around the user's `own` networks."""
        config = self.resolved(spaces)
        return config.make_agent(config.blueprint(spaces, own))

    def make_agent(self, plan: Blueprint) -> Agent:
        """Build the networks by `plan` and the loss, and `assemble` them into an agent."""
        raise NotImplementedError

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
        """Join an algorithm's parts by `builders.make_agent`, with these settings.

        Args:
            plan: What the networks were built by.
            actor: The network that acts.
            loss: Trains it.
            exploration: An `Explorer`'s strategy.
            actor_every: The terms `loss_actor` and `loss_alpha` count in every n-th update.
            target_every: The updates between two steps of the target networks.
        """
        policy = Policy(plan.spaces, actor, self.normalize, plan.encoder, self.damp_spikes)
        agent = builders.make_agent(
            policy,
            exploration,
            loss,
            lr=self.lr,
            actor_every=actor_every,
            device=self.device,
            target_updater=self.target_updater(loss.to(self.device), target_every),
            target_every=target_every,
            mode=self.learner,
            transform=self.transform(policy),
            max_grad_norm=self.max_grad_norm,
        )
        size = plan.spaces.observation_size
        rewards = builders.make_rewards(self.scale_rewards, self.novelty_bonus, size, self.discount)
        schedules = builders.annealing_schedules(
            agent.learner,
            rewards.novelty,
            final_lr=self.final_lr,
            final_entropy=getattr(self, "final_entropy", None),
            span=self.anneal_span,
        )
        return replace(agent, rewards=rewards, schedules=schedules)

    def transform(self, policy: Policy) -> Transform:
        """Return the function from replayed rows to what the loss takes."""
        return partial(policy.prepare, shift=self.shift, burn_in=self.burn_in)

    def target_updater(
        self, loss: LossModule, target_every: int = 1
    ) -> SoftUpdate | HardUpdate | None:
        """Build the updater of the loss's targets, which steps every `target_every` updates."""
        interval = self.hard_update_every and max(self.hard_update_every // target_every, 1)
        return builders.make_target_updater(loss, self.polyak, interval)

    def sampling(self) -> dict[str, Any]:
        """Return the arguments that say how an `EpisodicBuffer` is to be read."""
        length = self.sequence_length if self.recurrent else None
        sampler = builders.make_sampler(
            self.priority_alpha, self.priority_beta, length, self.burn_in, self.recency
        )
        reading = {"sampler": sampler, "n_step": self.n_step, "discount": self.discount}
        return reading | {"device": self.buffer_device} if self.buffer_device else reading

    def replay(self, run: Run[Any], buffer: EpisodicBuffer, agent: Agent) -> Replay:
        """Return what the loop stores to and samples from, given the run's buffer."""
        return buffer

    def schedules(self, optimizer: torch.optim.Optimizer, buffer: EpisodicBuffer) -> list[Schedule]:
        """Return the schedules of the learning rate and of the importance weights."""
        beta = builders.beta_schedules(buffer.sampler, self.priority_beta)
        return [*self.lr_schedules(optimizer), *(beta if self.priority_alpha else [])]
