"""What a replay is made of, and how rewards of the user's own get into it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torchrl.data import MultiStep, ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives import DistributionalDQNLoss, LossModule, default_value_kwargs
from torchrl.objectives.value import ValueEstimatorBase

from tdrl.agents import Rewards
from tdrl.buffers import EpisodicBuffer, MixedReplay, NoveltyBonus, PooledBuffers, RewardScale
from tdrl.errors import TdrlError
from tdrl.learners.team import Team
from tdrl.protocols import Observer, RunView
from tdrl.training import ranks

Kind = TypeVar("Kind")
SUMMED_REWARDS = (
    "Rewards of your own, and --smoothness, are those of single steps, and this replay has only "
    "their n-step sums. Use run.open_buffer(n_step=...), which keeps the steps."
)


def stores_of(replay: Any) -> list[Any]:
    """Return the buffers that a replay samples from. The first takes the new steps."""
    if isinstance(replay, MixedReplay):
        return [*stores_of(replay.main), *stores_of(replay.other)]
    return list(replay.buffers) if isinstance(replay, PooledBuffers) else [replay]


def transform_of(replay: Any, kind: type[Kind]) -> Kind | None:
    """Return the transform of this kind in the buffer that takes the new steps, if it has one."""
    store = stores_of(replay)[0]
    return _module_of(store.transform, kind) if isinstance(store, ReplayBuffer) else None


def n_step_of(replay: Any, source: Any) -> int | None:
    """Return how many rewards a sampled row sums at most, or None if the replay does not show."""
    in_source = _module_of(getattr(source, "postproc", None), MultiStep)
    if summing := in_source or transform_of(replay, MultiStepTransform):
        return int(summing.n_steps)
    store = stores_of(replay)[0]
    return getattr(store, "n_step", 1) if isinstance(store, ReplayBuffer) else None


def discount_of(loss: Any) -> float | None:
    """Return the discount that a loss bootstraps with, or None if it does not show just one."""
    if hasattr(loss, "discount"):
        return None if callable(loss.discount) else float(loss.discount)
    found = set()
    for part in loss.modules() if isinstance(loss, nn.Module) else ():
        if isinstance(part, DistributionalDQNLoss):
            found.add(float(part.gamma))
        elif isinstance(part, LossModule) and part.default_value_estimator is not None:
            # Reading `value_estimator` would make one, and so change the loss's state.
            made = _module_of(part, ValueEstimatorBase)
            default = default_value_kwargs(part.default_value_estimator)["gamma"]
            found.add(float(getattr(made, "gamma", default)))
    return found.pop() if len(found) == 1 else None


def follow_discount(loss: Any, replay: Any) -> bool:
    """Have the buffers sum rewards with the discount that the loss bootstraps with.

    Returns:
        Whether any of them had another.
    """
    summing = [s for s in stores_of(replay) if isinstance(s, EpisodicBuffer) and s.n_step > 1]
    if not summing or (discount := discount_of(loss)) is None:
        return False
    others = [s for s in summing if not math.isclose(s.discount, discount, rel_tol=1e-6)]
    for store in others:
        store.discount = discount
    return bool(others)


def beside_transforms(rewards: Rewards, replay: Any) -> Rewards:
    """Return `rewards` without the parts that the replay's transforms already apply."""
    kinds = {"scale": RewardScale, "novelty": NoveltyBonus}
    applied = {name: kind for name, kind in kinds.items() if transform_of(replay, kind) is not None}
    if applied and rewards.own is not None:
        names = " and ".join(kind.__name__ for kind in applied.values())
        raise TdrlError(
            f"The buffer's {names} would act on the env's rewards, and not on your own. Take that "
            "out of the buffer: --scale-rewards and --novelty-bonus act on yours."
        )
    return replace(rewards, **dict.fromkeys(applied))


def relabel_in_buffers(rewards: Rewards, replay: Any, source: Any) -> bool:
    """Have the buffers give the user's own rewards, if they all can; and tell whether they do."""
    stores = stores_of(replay)
    if any(getattr(store, "reward", None) is not None for store in stores):
        raise TdrlError(
            "Both the agent and its buffer have a reward function. Leave one out."
            if rewards.own is not None
            else "With --smoothness, give the buffer's reward function as the config's make_reward."
        )
    can_relabel = all(isinstance(store, EpisodicBuffer) for store in stores)
    n_step = n_step_of(replay, source) or 1
    if n_step > (stores[0].n_step if can_relabel else 1):
        raise TdrlError(SUMMED_REWARDS)
    for store in stores if can_relabel else ():
        store.reward = rewards.of_steps
    return can_relabel


class ScaleFollower(Observer):
    """Measures the unit of a reward that learns anew, whenever the run's steps have doubled.

    A scale keeps the largest size that it has seen. That of an untrained network's rewards says
    nothing of later ones, and an offline run collects no steps that could correct it.
    """

    def __init__(self, rewards: Rewards, buffers: Sequence[EpisodicBuffer], team: Team) -> None:
        self._rewards, self._buffers, self._team = rewards, buffers, team

    def on_start(self, run: RunView) -> None:
        if run.step == 0:
            self._measure()

    def on_step(self, run: RunView) -> None:
        if run.step and run.due(1 << (run.step.bit_length() - 1)):
            self._measure()

    def _measure(self) -> None:
        scale = self._rewards.scale
        assert scale is not None
        scale.load_state_dict(RewardScale(scale.horizon).state_dict())
        for buffer in self._buffers:
            for steps in buffer.episodes().blocks(buffer.history):
                self._rewards.observe(steps, "earlier")
        ranks.align(self._team, {"reward scale": scale})


def _module_of(holder: object, kind: type[Kind]) -> Kind | None:
    modules = holder.modules() if isinstance(holder, nn.Module) else ()
    return next((module for module in modules if isinstance(module, kind)), None)
