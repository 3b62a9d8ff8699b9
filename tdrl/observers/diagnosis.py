"""Saying, once, why a run is not learning.

A false alarm costs more than a late one. So a fault that runs can outgrow is named only late in the
run, and none is named while the return shows that the run learns in spite of it.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from tensordict import TensorDictBase

from tdrl.config.settings import flag
from tdrl.errors import log
from tdrl.observers.metrics import read_metrics
from tdrl.observers.tracking import EpisodeTracker
from tdrl.observers.trends import Trends
from tdrl.protocols import Observer, RunView
from tdrl.spaces import Spaces

NOT_LEARNING = "This run is not learning: "
"""How each diagnosis begins. It is one line."""
_FIRST_STEP = 1_000  # a shorter run only tries the wiring


@dataclass(frozen=True)
class Evidence:
    """What a diagnosis is made from.

    Attributes:
        rewards: Yields the lowest and highest reward of each part of the run's data. It is None if
            the agent learns from other rewards than the env's.
        is_over: Whether the run ends now.
    """

    config: Any
    spaces: Spaces
    trends: Trends
    rewards: Callable[[], Iterable[list[float]]] | None
    is_over: bool

    @property
    def improves(self) -> bool:
        """Whether the return shows that the run learns."""
        return self.trends.has_risen("train/return") or self.trends.has_risen("eval/return")

    @property
    def horizon(self) -> float:
        """How many decisions a value adds up."""
        if (discount := getattr(self.config, "discount", 0.99)) < 1:
            return float(1 / (1 - discount))
        lengths = [*self.trends.series("train/length"), *self.trends.series("eval/length")]
        return max(lengths, default=math.inf)

    def has_waited(self, share: float, least: int) -> bool:
        """Tell whether the run is over, or past a `share` of it, within 1 to 10 times `least`."""
        patience = min(max(share * self.config.steps, least), 10 * least)
        return self.is_over or self.trends.step >= patience

    def rewards_are_below(self, size: float) -> bool:
        """Tell whether all rewards that the agent learns from are known to be smaller than this."""
        unit = self.trends.latest("train/reward_unit")
        if self.rewards is None or getattr(self.config, "smoothness", None):
            return 50 * unit < size  # a lone reward is at most 50 units
        return all(max(-low, high) < size for low, high in self.rewards())


def constant_rewards(run: Evidence) -> str | None:
    """Every reward is the same, and no policy could collect more of them than another."""
    trends, config = run.trends, run.config
    if run.rewards is None or not run.has_waited(1 / 2, 100_000):  # a first reward may come late
        return None
    if config.offline and "train/loss_qvalue" not in trends:  # it imitates, and needs none
        return None
    seen: set[float] = set()
    for extremes in run.rewards():
        if len(seen := seen | {*extremes}) > 1:
            return None
    # The log also covers evaluations, and the steps before an older checkpoint.
    episodes = [
        *trends.table("train/return", "train/length"),
        *trends.table("eval/return", "eval/length"),
    ]
    if not seen or not _all_close(total / length for total, length in episodes):
        return None
    if (reward := seen.pop()) != 0:
        starts_well = reward > 0 and (config.init or getattr(config, "controller", None))
        has_one_length = len(episodes) > 2 and _all_close(length for _, length in episodes)
        ends = getattr(config, "buffers", ()) or any(trends.series("train/terminated"))
        if starts_well or (ends and not has_one_length):
            return None
    text = f"every reward so far was {reward:g}, so no action looks better than another. "
    if config.offline:
        return text + "Check the rewards of --buffer. To imitate its actions, use the algorithm bc."
    return text + (
        "Check the env's reward. If it is only rare, reward progress towards the goal, or explore "
        f"further with --action-repeat {4 * config.action_repeat} or more --steps."
    )


def exploded_temperature(run: Evidence) -> str | None:
    """The entropy bonus outweighs the rewards."""
    trends, config = run.trends, run.config
    if "train/entropy" not in trends or not (alphas := trends.series("train/alpha")):
        return None
    alpha, has_risen = alphas[-1], alphas[-1] > 10 * min(alphas)
    if alpha < 3 or not (has_risen or run.has_waited(1 / 2, 100_000)) or run.improves:
        return None
    if "train/reward_unit" not in trends and not run.rewards_are_below(alpha / 3):
        return None
    text = f"its temperature is {alpha:.3g}, so acting at random pays more than the rewards do. "
    if alpha <= alphas[0]:
        return text + _try(config, temperature=0.05)
    action = run.spaces.action
    reachable = -action.size / 2 if action.low else trends.latest("train/entropy") / 2
    text += "It rises while the entropy is below its target. "
    return text + _try(config, target_entropy=round(reachable, 2))


def runaway_values(run: Evidence) -> str | None:
    """The critics' values have grown far past what the largest reward could add up to."""
    trends, config = run.trends, run.config
    if not hasattr(config, "discount"):  # nothing is known to bound them
        return None
    unit = max(trends.series("train/reward_unit"), default=1.0)
    logged = [trends.series(name) for name in ("train/q_value", "eval/value_estimate")]
    for name in ("train/loss_qvalue", "train/loss_critic"):  # values are as far off as their errors
        logged.append([unit * math.sqrt(abs(loss)) for loss in trends.series(name)])
    grown = [each[-1] for each in logged if each and abs(each[-1]) > 2 * min(map(abs, each))]
    value = max(grown, key=abs, default=0.0)
    bonuses = trends.table("train/alpha", "train/entropy")
    bonus = unit * max((abs(alpha * entropy) for alpha, entropy in bonuses), default=0.0)
    per_step = abs(value) / run.horizon / (3 if run.is_over else 10) - bonus
    # One unit a step covers a new critic's outputs, and a novelty bonus.
    if per_step <= unit or run.improves or not run.rewards_are_below(per_step):
        return None
    text = f"its values have run away to {value:.3g}, far more than its rewards can add up to. "
    if config.discount == 1:
        return text + _try(config, discount=0.99)
    steadier = {name: True for name in ("layer_norm", "double") if not getattr(config, name, True)}
    return text + _try(config, **steadier, lr=min(getattr(config, "lr", 1.0) / 3, 3e-4))


class _Episodes(NamedTuple):
    """The means over some episodes."""

    total: float
    length: float
    terminated: float
    last_reward: float

    @property
    def step_reward(self) -> float:
        """That of a step before the last."""
        return (self.total - self.last_reward) / max(self.length - 1, 1e-9)


_length = attrgetter("length")


def early_endings(run: Evidence) -> str | None:
    """Steps cost, and the policy escapes them by an ending that is a failure."""
    trends = run.trends
    if run.rewards is None or not run.has_waited(1 / 3, 30_000):
        return None
    names = "train/return", "train/length", "train/terminated", "train/last_reward"
    spans = [_Episodes(*means) for means in trends.table(*names)]
    now, before = (
        _Episodes(*map(statistics.fmean, zip(*table, strict=True))) if table else None
        for table in (trends.table(*names, since=0.8), trends.table(*names, since=0.5, until=0.7))
    )
    if now is None or before is None or min(now.terminated, spans[-1].terminated) < 0.9:
        return None
    # One span with a few lucky episodes does not show that they used to be long.
    middles = (sorted(spans[i : i + 3], key=_length)[1] for i in range(len(spans) - 2))
    first, longest = spans[0], max([spans[0], *middles], key=_length)
    if trends.latest("eval/length", 0) > max(2 * now.length, longest.length / 2):
        return None  # it is the noise of exploration that ends them
    cost = -(now if now.length > 1.5 else longest).step_reward
    recovers = max(now.length, spans[-1].length) > 1.5 * before.length
    gets_cheaper = not run.is_over and cost < -0.8 * before.step_reward
    if cost <= 0 or recovers or gets_cheaper or not _is_failure(trends, spans, now, cost):
        return None

    has_paid = longest.total < min(now.total, 2 * now.last_reward)
    has_shrunk = has_paid and now.length < longest.length / 2
    was_always_short = (
        now.length < min(1.25 * first.length, max(run.horizon / 4, 25))
        and cost * run.horizon > -now.last_reward
        and cost > -0.8 * first.step_reward
        and len(trends.series("train/updates")) >= 4
        and not _all_close(span.length for span in spans)
    )
    if not (has_shrunk or was_always_short):
        return None
    has_limit = run.config.max_episode_steps or run.spaces.time_limit
    limit = "" if has_limit else f" --max-episode-steps {max(round(longest.length, -2), 100):.0f}"
    earlier = f", down from {longest.length:,.0f}" if has_shrunk else ""
    return (
        f"its episodes end after {now.length:,.0f} decisions{earlier}, because ending costs less "
        f"than going on. The last step pays {now.last_reward:.3g}, and each other {-cost:.3g}. Try "
        f"--reset-cost {float(f'{10 * cost:.1g}'):g}{limit}, with which an ending saves nothing; "
        "or add a constant to the reward, so that steps pay more than 0."
    )


def _is_failure(trends: Trends, spans: list[_Episodes], now: _Episodes, cost: float) -> bool:
    """A goal also ends episodes ever sooner. But it pays no less than a step, or ever more."""
    if successes := trends.series("train/success", since=0.8):
        return statistics.fmean(successes) < 0.1
    worst = min(span.last_reward for span in spans if span.terminated >= 0.9)
    return now.last_reward < min(-1.25 * cost, 0.7 * worst)


def collapsed_temperature(run: Evidence) -> str | None:
    """The entropy bonus has vanished, and the return has not improved."""
    trends, config = run.trends, run.config
    alpha = trends.latest("train/alpha")
    if "train/entropy" not in trends or not alpha < 1e-5:
        return None
    if not run.has_waited(1 / 2, 100_000) or run.improves:  # it also falls until a first reward
        return None
    is_scaled = "train/reward_unit" in trends
    if not is_scaled and (run.rewards is None or run.rewards_are_below(1e5 * alpha)):
        return None
    floor = {"min_temperature": 0.01} if getattr(config, "tune_temperature", False) else {}
    text = f"its temperature is {alpha:.2g}, so nothing keeps the policy exploring. "
    return text + _try(config, temperature=0.1, **floor)


FAULTS = (
    constant_rewards,
    exploded_temperature,
    runaway_values,
    early_endings,
    collapsed_temperature,
)
"""Each gives its cause and remedy, or None. One may bring about those after it."""


class Diagnosis(Observer):
    """Logs a warning when it first finds a fault, and marks that row with `diagnosis/FAULT`.

    It has no state but the rows of the log, which a checkpoint restores.

    Args:
        episodes: Knows the rewards that the run has collected.
        data: Yields the steps in the run's buffers, which may be older than the run.
        changes_rewards: Whether the agent learns from other rewards than the env's.
    """

    def __init__(
        self,
        spaces: Spaces,
        episodes: EpisodeTracker,
        data: Callable[[], Iterable[TensorDictBase]],
        changes_rewards: bool = False,
    ) -> None:
        self._spaces, self._episodes, self._data = spaces, episodes, data
        self._changes_rewards = changes_rewards
        self._trends = Trends()

    def on_start(self, run: RunView) -> None:
        if run.step and run.metrics.path.exists():
            self._trends = Trends(read_metrics(run.metrics.path))

    def before_row(self, run: RunView) -> None:
        if run.rank or not (self._trends.add(run.step, run.metrics.means) or run.done):
            return
        has_learned = getattr(run.agent and run.agent.learner, "updates", None) != 0
        if run.step < _FIRST_STEP or not has_learned:
            return
        rewards = None if self._changes_rewards else lambda: self._rewards(run)
        is_over = run.step >= run.config.steps
        evidence = Evidence(run.config, self._spaces, self._trends, rewards, is_over)
        for fault in FAULTS:
            if text := fault(evidence):
                if (mark := f"diagnosis/{fault.__name__}") not in run.metrics.latest:
                    log.warning(NOT_LEARNING + text)
                    run.metrics.record({mark: 1})
                    run.request_checkpoint()  # or a run that is killed would say it again
                return

    def _rewards(self, run: RunView) -> Iterator[list[float]]:
        if collected := self._episodes.reward_range:
            yield collected
        for steps in self._data() if getattr(run.config, "buffers", ()) else ():
            yield [float(extreme) for extreme in steps["next", "reward"].aminmax()]


def _try(config: Any, **settings: float) -> str:
    """The advice to use these settings, as flags if the config has them all."""
    if not all(hasattr(config, name) for name in settings):
        named = (f"{name.replace('_', ' ')} = {value:.2g}" for name, value in settings.items())
        return f"Try {', '.join(named)}."
    flags = (flag(name) + ("" if x is True else f" {x:.2g}") for name, x in settings.items())
    return f"Try {' '.join(flags)}."


def _all_close(values: Iterable[float]) -> bool:
    listed = list(values)
    return all(math.isclose(value, listed[0], rel_tol=1e-5) for value in listed)
