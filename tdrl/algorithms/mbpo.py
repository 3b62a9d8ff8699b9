"""Model-Based Policy Optimization."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

from tdrl import builders
from tdrl.agents import Agent
from tdrl.algorithms.families import SampleEfficientConfig, check_subset
from tdrl.buffers import EpisodicBuffer
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import AUTO, Count, Fraction, NotNegative, OptionalCount, Positive, Range
from tdrl.errors import TdrlError
from tdrl.model_based import EnsembleFitter, ImaginedReplay, ProbabilisticEnsemble
from tdrl.modules import Blueprint
from tdrl.objectives import REDQLoss, SACLoss
from tdrl.protocols import RunView
from tdrl.spaces import Spaces

_PAPER_ENTROPIES = {"Hopper": -1.0, "HalfCheetah": -3.0, "Walker2d": -3.0}


class _MBPORules(Rules):
    @property
    def paper_robot(self) -> str | None:
        return self.config.robot if self.config.preset == "paper" else None

    def target_entropy(self) -> Any:
        return _PAPER_ENTROPIES.get(self.paper_robot or "", AUTO)

    def horizon(self) -> tuple[int, int]:
        return (1, 15) if self.paper_robot == "Hopper" else (1, 1)


@dataclass(frozen=True, kw_only=True)
class MBPOConfig(SampleEfficientConfig):
    """MBPO: SAC or REDQ on short rollouts of a learned model, for continuous actions."""

    algorithm: ClassVar[str] = "mbpo"
    supports: ClassVar[set[str]] = {"continuous"}
    paper: ClassVar[dict[str, Any]] = SampleEfficientConfig.paper | {
        "models": 7,
        "elites": 5,
        "model_hidden": (200, 200, 200, 200),
        "model_batch_size": 256,
        "model_max_updates": None,
        "rollouts": 100_000,
        "real_ratio": 0.05,
    }
    RULES: ClassVar[RuleGroups] = (_MBPORules,)

    updates_per_step: Positive = 5.0
    """Updates per real decision."""
    subset: OptionalCount = None
    """Use REDQ's targets, from this many of --critics. Unset: SAC's."""
    models: Count = 4
    """Members of the dynamics ensemble."""
    elites: Count = 3
    """The best members, which make the rollouts."""
    model_hidden: Annotated[tuple[int, ...], Range(1)] = (128, 128, 128)
    """Each model's layer widths."""
    model_lr: Positive = 1e-3
    """The models' learning rate."""
    model_batch_size: Count = 128
    """Rows per member and update."""
    model_max_updates: OptionalCount = 400
    """The most updates in one refit. Unset: until the holdout error stops falling."""
    model_patience: Count = 5
    """The epochs without a lower holdout error that end a refit."""
    refit_every: Count = 250
    """Real decisions between refits; each is followed by new rollouts."""
    refit_growth: NotNegative = 0.0
    """Also wait until the real decisions have grown by this share, so that refits get rarer."""
    rollouts: Count = 20_000
    """Rollouts imagined after each refit."""
    generations: Count = 4
    """Refits whose rollouts are kept."""
    horizon: Annotated[tuple[int, int], Range(1)] = AUTO
    """The first and last rollout length. Auto: 1 1; for paper on Hopper, 1 15."""
    horizon_steps: Annotated[tuple[int, int], Range(0)] = (20_000, 100_000)
    """The frames between which the length goes from first to last."""
    real_ratio: Fraction = 0.2
    """The share of real rows in a batch."""
    termination: str = "auto"
    """learned, never, module:function, or auto: the env's known function, or else learned."""

    @property
    def needs_final_observations(self) -> bool:
        return True

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if self.elites > self.models:
            raise TdrlError(f"--elites {self.elites} cannot be chosen from --models {self.models}.")
        if self.her or self.buffer_share:
            raise TdrlError(
                "mbpo learns mostly from its model's rows, so it takes neither --her nor "
                "--buffer-share. Use sac or redq."
            )
        if spaces.history:
            raise TdrlError(
                "mbpo's model predicts single observations, so it takes neither --history nor "
                "--smoothness. Use sac or redq."
            )
        if self.n_step != 1:
            raise TdrlError("mbpo imagines single steps, so --n-step must be 1.")
        if self.horizon_steps[0] >= self.horizon_steps[1]:
            raise TdrlError("--horizon-steps takes a first frame and then a later one.")

    def make_agent(self, plan: Blueprint) -> Agent:
        check_subset(self.subset, len(plan.own.critics) or self.critics)
        actor, critic, options = self.actor(plan), self.critic(plan), self.entropy_options()
        if self.subset is None:
            loss: SACLoss | REDQLoss = SACLoss(actor, critic, **options)
        else:
            loss = REDQLoss(actor, critic, subset=self.subset, **options)
        return self.assemble(plan, actor, loss, self.exploration(plan))

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"device": None}  # real rows join imagined ones on the host

    def replay(self, run: RunView, buffer: EpisodicBuffer, agent: Agent) -> ImaginedReplay:
        # With a reset cost, nothing ends an episode but its time limit.
        spaces: Spaces = agent.explorer.policy.spaces
        is_endless = spaces.is_endless or self.reset_cost is not None
        choice = "never" if is_endless and self.termination == "auto" else self.termination
        termination = builders.choose_termination(choice, self.env_name, self.env_kwargs)
        model = ProbabilisticEnsemble(
            *spaces.specs(),
            self.model_hidden,
            members=self.models,
            elites=self.elites,
            learn_termination=termination is None,
        )
        fitter = EnsembleFitter(
            model.to(self.device),
            lr=self.model_lr,
            batch_size=self.model_batch_size,
            patience=self.model_patience,
            max_updates=self.model_max_updates,
            mode=self.learner,
        )
        return ImaginedReplay(
            buffer,
            fitter,
            agent.explorer,
            termination,
            horizon=self.horizon_at,
            refit_every=self.refit_every,
            refit_growth=self.refit_growth,
            rollouts=self.rollouts,
            generations=self.generations,
            real_ratio=self.real_ratio,
            report=run.metrics.record,
        )

    def horizon_at(self, decisions: int) -> int:
        """Return the length of imagined rollouts after so many real decisions."""
        frames = decisions * self.frames_per_decision
        return int(np.interp(frames, self.horizon_steps, self.horizon))
