"""The settings and the assembly that all off-policy algorithms share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import nn
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater

from tdrl import builders
from tdrl.agents import Agent
from tdrl.algorithms.base import AlgorithmConfig
from tdrl.algorithms.capacity import replay_capacity
from tdrl.algorithms.rules import usual_hidden
from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.storage.origin import Aspect
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import (
    FREE,
    Count,
    CountOrZero,
    Fraction,
    IfAbsent,
    Inherited,
    Needs,
    NotNegative,
    OptionalCount,
    OptionalCountOrZero,
    Positive,
    Range,
    Search,
    needs,
)
from tdrl.envs.building.registry import is_suite_task
from tdrl.errors import TdrlError
from tdrl.learners import TracedLearner
from tdrl.learners.eager import Transform
from tdrl.modules import Actor, Blueprint, Explorer, Policy
from tdrl.protocols import Replay, RunView, Schedule
from tdrl.spaces import Spaces

_OF_SOFT_TARGETS = Needs("--hard-update-every 0", lambda config, _: not config.hard_update_every)
_OF_IMAGES = Needs("images", lambda _, spaces: spaces.images)


class _OffPolicyRules(Rules):
    def action_repeat(self) -> int:
        return 2 if is_suite_task(self.config.env_name) else 1

    def hidden(self) -> tuple[int, ...]:
        return usual_hidden(self.spaces)

    def precision(self) -> str:
        return "float32" if self.config.preset == "paper" else "bfloat16"

    def capacity(self) -> int:
        return replay_capacity(self)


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
    RULES: ClassVar[RuleGroups] = (_OffPolicyRules,)

    warmup: CountOrZero = 2_000
    """Frames of random actions before learning starts; data from --buffer counts."""
    buffer: str | tuple[str, ...] | None = None
    """Earlier runs or buffers whose data this run starts with. They are left unchanged."""
    buffer_share: Annotated[float | None, Range(0, 1, open_below=True)] = None
    """Sample --buffer in place, as this share of every batch. Unset: it is copied in."""
    her: bool = False
    """Relabel goals in hindsight, on an env with Gymnasium-Robotics' goal interface."""
    her_share: Annotated[Fraction, needs("her")] = 0.8
    """With --her, the share of sampled rows that are relabelled."""
    accept: Annotated[tuple[Aspect, ...], needs("buffer")] = ()
    """What the data of --buffer may differ in from this run, which then does not inherit that."""
    device_buffer: Annotated[bool, FREE] = True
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
    priority_beta: Annotated[Fraction, needs("priority_alpha")] = 0.4
    """The exponent of importance weights at the start; it rises to 1 over the run."""
    recency: NotNegative = 0.0
    """Sample steps in proportion to this power of how recent they are; 0 samples uniformly."""
    scale_rewards: Annotated[bool, IfAbsent(False), Inherited.CRITICS] = False
    """Learn from rewards in the task's own unit, so that their size does not matter."""
    novelty_bonus: Annotated[NotNegative, Search((0.0,))] = 0.0
    """The first weight of a bonus for rare observations. It is 0 from 60% of --anneal-steps."""
    final_lr: Fraction = 1.0
    """The share of --lr to which it falls in the second half of --anneal-steps."""
    anneal_steps: OptionalCount = None
    """The frames over which exploration fades. Unset: --steps, and at least 100,000."""
    polyak: Annotated[float, Range(0, 0.5, open_below=True), _OF_SOFT_TARGETS] = 0.01
    """How far target networks move per update."""
    hard_update_every: CountOrZero = 0
    """Copy the networks to their targets after this many updates instead; 0 uses --polyak."""
    burn_in: Annotated[CountOrZero, needs("recurrent")] = 8
    """With --recurrent, the steps before a sequence that only warm the memory up."""
    image_shift: Annotated[OptionalCountOrZero, _OF_IMAGES] = None
    """Shift replayed images at random by up to this many pixels. Unset: 4 with --pixels, or 0."""

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.buffer,) if isinstance(self.buffer, str) else self.buffer or ()

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.accept

    @property
    def needs_final_observations(self) -> bool:
        return self.her

    @property
    def frames_per_update(self) -> float:
        return self.frames_per_decision / self.updates_per_step

    @property
    def steps_per_collection(self) -> int:
        return self.steps_per_batch

    @property
    def draws_per_update(self) -> int:
        """The rows of an update, or with memory the sequences that hold about as many."""
        if self.recurrent:
            return max(self.batch_size // self.sequence_length, 1)
        return self.batch_size

    @property
    def shift(self) -> int:
        """The pixels by which replayed images are shifted at most."""
        if self.image_shift is None:
            return 4 if self.pixels else 0
        return self.image_shift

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

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if self.priority_alpha and (self.recurrent or spaces.agents):
            raise TdrlError(
                "Prioritised replay takes neither memory nor agents: --priority-alpha 0."
            )
        if self.her and self.controller is not None:
            raise TdrlError("--her changes goals that the controller has acted on. Leave one out.")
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

    def assemble(
        self,
        plan: Blueprint,
        actor: Actor,
        loss: LossModule,
        exploration: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        target_updater: TargetNetUpdater | None = None,
        **delays: int,
    ) -> Agent:
        """Join an algorithm's parts into an agent, with these settings for all the rest.

        Args:
            plan: What the networks were built by.
            actor: The network that acts.
            loss: Trains it.
            exploration: An `Explorer`'s strategy.
            optimizer: By default, that of `make_optimizer`.
            target_updater: By default, that of `target_updater`.
            delays: `actor_every`, the period of the terms `loss_actor` and `loss_alpha`, and
                `target_every`, that of the target networks. By default, those of `delays`.
        """
        policy = Policy(plan.spaces, actor, self.normalize, plan.encoder, self.damp_spikes)
        explorer, loss = Explorer(policy, exploration).to(self.device), loss.to(self.device)
        periods: dict[str, Any] = {"actor_every": 1} | (delays or self.delays())
        options: dict[str, Any] = {"mode": self.learner, "max_grad_norm": self.max_grad_norm}
        learner = TracedLearner(
            loss,
            optimizer or self.make_optimizer([*loss.parameters(), *plan.encoder_parameters]),
            target_updater or self.target_updater(loss),
            transform=self.transform(policy),
            every=dict.fromkeys(("loss_actor", "loss_alpha"), periods.pop("actor_every")),
            **options | periods,
        )
        return self.complete(Agent(explorer, learner), plan.spaces)

    def complete(self, agent: Agent, spaces: Spaces) -> Agent:
        if agent.rewards is None:
            parts = self.scale_rewards, self.novelty_bonus, spaces.observation_size, self.discount
            agent = replace(agent, rewards=builders.make_rewards(*parts))
        if agent.rewards and agent.rewards.novelty is not None and self.learner == "compiled":
            agent.rewards.novelty.use_compiler(self.precision or None)
        if isinstance(agent.learner, TracedLearner) and agent.learner.precision is None:
            agent.learner.precision = self.precision or None
        agent = super().complete(agent, spaces)
        return agent.with_defaults(
            warmup=self.warmup,
            batch_size=self.draws_per_update,
            updates_per_step=self.updates_per_step,
            overlap=self.overlap,
        )

    def delays(self) -> dict[str, int]:
        """Return the updates between two of the actor, and between two of the target networks."""
        return {"actor_every": 1, "target_every": 1}

    def transform(self, policy: Policy) -> Transform:
        """Return the function from replayed rows to what the loss takes."""
        return partial(policy.prepare, shift=self.shift, burn_in=self.burn_in)

    def target_updater(self, loss: LossModule) -> SoftUpdate | HardUpdate | None:
        """Build the updater of the loss's target networks, or return None if it has none."""
        every = self.delays()["target_every"]
        interval = self.hard_update_every and max(self.hard_update_every // every, 1)
        return builders.make_target_updater(loss, self.polyak, interval)

    def sampling(self) -> dict[str, Any]:
        """Return the arguments that say how an `EpisodicBuffer` is to be read."""
        length = self.sequence_length if self.recurrent else None
        sampler = builders.make_sampler(
            self.priority_alpha, self.priority_beta, length, self.burn_in, self.recency
        )
        reading = {"sampler": sampler, "n_step": self.n_step, "discount": self.discount}
        return reading | {"device": self.buffer_device} if self.buffer_device else reading

    def replay(self, run: RunView, buffer: EpisodicBuffer, agent: Agent) -> Replay:
        """Return what the loop stores to and samples from, given the run's buffer."""
        return buffer

    def schedules(self, optimizer: torch.optim.Optimizer, replay: Any = None) -> list[Schedule]:
        schedules = super().schedules(optimizer)
        schedules += builders.final_lr_schedules(optimizer, self.final_lr, self.anneal_span)
        if self.priority_alpha:
            schedules += builders.beta_schedules(
                getattr(replay, "sampler", None), self.priority_beta
            )
        return schedules

    def agent_schedules(self, agent: Agent) -> list[Schedule]:
        novelty = agent.rewards.novelty if agent.rewards else None
        return builders.annealing_schedules(agent.learner, novelty, span=self.anneal_span)
