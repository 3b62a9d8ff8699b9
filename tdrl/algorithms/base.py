"""The settings and the assembly that all off-policy algorithms share."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from torch import nn
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from tdrl.buffers import EpisodicBuffer, PrioritizedSampler, UniformSampler
from tdrl.buffers.episodic import buffer_folder
from tdrl.envs.registry import is_suite_task
from tdrl.errors import TdrlError
from tdrl.learners import TracedLearner
from tdrl.modules import Actor, Explorer, Policy
from tdrl.spaces import Spaces
from tdrl.training import Run, RunConfig
from tdrl.training.off_policy import Replay, Schedule
from tdrl.training.settings import (
    Count,
    CountOrZero,
    Fraction,
    OptionalCountOrZero,
    Positive,
    Range,
    Widths,
)

_KNOWN: dict[str, type["OffPolicyConfig"]] = {}


@dataclass(frozen=True)
class Agent:
    explorer: Explorer
    learner: TracedLearner


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(RunConfig):
    discrete: ClassVar[bool] = False
    offline: ClassVar[bool] = False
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
    }

    warmup: OptionalCountOrZero = 2_000
    """Frames of random actions before learning starts; data from --buffer counts."""
    buffer: str | None = None
    """An earlier run or buffer whose data this run starts with. It is left unchanged."""
    capacity: Count = 1_000_000
    """Decisions that the buffer holds."""
    steps_per_batch: Count = 5
    """Decisions per env between two blocks of updates."""
    updates_per_step: Positive = 1.0
    """Updates per decision."""
    batch_size: Count = 128
    """Rows per update."""
    discount: Fraction = 0.99
    """Per decision."""
    n_step: Count = 1
    """Rewards summed before bootstrapping."""
    priority_alpha: Fraction = 0.0
    """The exponent of prioritised replay; 0 samples uniformly."""
    priority_beta: Fraction = 0.4
    """The exponent of importance weights at the start; it rises to 1 over the run."""
    hidden: Widths = None
    """Hidden layer widths. Unset: two layers, as wide as the env's dimensions call for."""
    normalize: bool = True
    """Standardise observations by running statistics, which are saved with the policy."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 over the run."""
    max_grad_norm: Annotated[float | None, Range(0, open_below=True)] = None
    """Clip the joint norm of the gradients."""
    polyak: Annotated[float, Range(0, 0.5, open_below=True)] = 0.01
    """How far target networks move per update."""
    hard_update_every: CountOrZero = 0
    """Copy the networks to their targets after this many updates instead; 0 uses --polyak."""

    def __init_subclass__(cls) -> None:
        if "algorithm" in vars(cls):
            _KNOWN[cls.algorithm] = cls

    def build(self, spaces: Spaces) -> Agent:
        raise NotImplementedError

    def replay(self, run: Run[Any], buffer: EpisodicBuffer, agent: Agent) -> Replay:
        """What the loop stores to and samples from."""
        return buffer

    def sampling(self) -> dict[str, Any]:
        """How the buffer is to be read."""
        prioritized = self.priority_alpha > 0
        sampler = (
            PrioritizedSampler(self.priority_alpha, self.priority_beta)
            if prioritized
            else UniformSampler()
        )
        return {"sampler": sampler, "n_step": self.n_step, "discount": self.discount}

    def target_updater(self, loss: LossModule, target_every: int = 1) -> SoftUpdate | HardUpdate:
        if not self.hard_update_every:
            return SoftUpdate(loss, tau=self.polyak)
        interval = max(self.hard_update_every // target_every, 1)
        return HardUpdate(loss, value_network_update_interval=interval)

    def schedules(self, optimizer: torch.optim.Optimizer, buffer: EpisodicBuffer) -> list[Schedule]:
        def decay_lr(progress: float) -> None:
            cosine = (1 + math.cos(math.pi * progress)) / 2
            for group in optimizer.param_groups:
                group["lr"] = self.lr * (cosine if self.lr_schedule == "cosine" else 1 - progress)

        def anneal_beta(progress: float) -> None:
            buffer.sampler.beta = self.priority_beta + (1 - self.priority_beta) * progress

        wanted = {decay_lr: self.lr_schedule != "constant", anneal_beta: self.priority_alpha > 0}
        return [schedule for schedule, on in wanted.items() if on]

    def with_env(self) -> Self:
        config = replace(self, buffer=self.buffer and str(buffer_folder(self.buffer)))
        if self.buffer is not None and self.resume is None:
            earlier = EpisodicBuffer.open(self.buffer)
            # A file's word is not enough to import a module, so a factory has to be named again.
            if self.env is None and (earlier.env is None or ":" in earlier.env):
                raise TdrlError(f"Say with --env which env the data in {self.buffer} is from.")
            config = replace(
                config,
                env=self.env or earlier.env,
                action_repeat=self.action_repeat or earlier.action_repeat,
            )
        resolved = super(OffPolicyConfig, config).with_env()
        if config.action_repeat is None and is_suite_task(str(resolved.env)):
            return replace(resolved, action_repeat=2)
        return resolved

    def with_spaces(self, spaces: Spaces) -> Self:
        if spaces.action.discrete != self.discrete:
            able = [n for n, c in _KNOWN.items() if c.discrete != self.discrete and not c.offline]
            has, needs = ("continuous", "discrete") if self.discrete else ("discrete", "continuous")
            raise TdrlError(
                f"{self.env} has {has} actions, and {self.algorithm} needs {needs} ones. "
                f"For {has} actions, use: {', '.join(able)}."
            )
        width = 128 if spaces.observation_size + spaces.action.size <= 48 else 256
        return replace(self, hidden=self.hidden or (width, width))

    @property
    def robot(self) -> str:
        """A Gymnasium id without its version, for the settings that papers give per task."""
        return str(self.env).rpartition("-v")[0]

    @property
    def widths(self) -> tuple[int, ...]:
        if self.hidden is None:
            raise ValueError("`hidden` is unset: use the config of a Run, or call with_spaces.")
        return self.hidden

    def assemble(
        self,
        spaces: Spaces,
        actor: Actor,
        loss: LossModule,
        exploration: nn.Module,
        *,
        actor_every: int = 1,
        target_every: int = 1,
    ) -> Agent:
        policy = Policy(spaces, actor, self.normalize)
        explorer = Explorer(policy, exploration).to(self.device)
        loss.to(self.device)
        learner = TracedLearner(
            loss,
            torch.optim.Adam(loss.parameters(), lr=self.lr),
            self.target_updater(loss, target_every),
            mode=self.learner,
            transform=policy.normalize,
            every={"loss_actor": actor_every, "loss_alpha": actor_every},
            target_every=target_every,
            max_grad_norm=self.max_grad_norm,
        )
        return Agent(explorer, learner)
