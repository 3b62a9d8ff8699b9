"""Which settings to try next, and which trials to give up. Optuna decides both.

Its study is built anew from the runs for each question, so the group's folder is the only record.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tdrl.errors import quiet
from tdrl.groups.axes import Axes, identity
from tdrl.groups.search.space import is_ordered

if TYPE_CHECKING:  # an extra
    import optuna

_OPENING_TRIALS, _ATTEMPTS = 6, 10


@dataclass(frozen=True)
class Trial:
    """What is known of one run.

    Attributes:
        changes: The settings in which it departs from the preset.
        returns: Those of its evaluations, by their number from 1.
        score: Its final return, if it has one that counts.
        is_over: Whether it will get no further.
    """

    changes: dict[str, Any]
    returns: dict[int, float]
    score: float | None = None
    is_over: bool = False


@dataclass(frozen=True)
class Advisor:
    """Searches a `space` around the `preset`, whose values are among those of the space."""

    space: Axes
    preset: dict[str, Any]
    seed: int

    def suggest(self, trials: Sequence[Trial]) -> dict[str, Any] | None:
        """Return changes that no trial has had, or None if the space has no more."""
        tried = {identity(trial.changes) for trial in trials}
        for values in self._proposals(trials):
            changes = {name: value for name, value in values.items() if value != self.preset[name]}
            if identity(changes) not in tried:
                return changes
        return None

    def should_prune(self, trial: Trial, trials: Sequence[Trial], is_slow: bool = False) -> bool:
        """Tell whether a trial is behind the median of the finished ones, after two evaluations.

        One that `is_slow` takes the time of several others, so it has to be among the best.
        """
        from optuna.pruners import PercentilePruner

        share, needed = (10, 1) if is_slow else (50, 3)
        pruner = PercentilePruner(share, n_startup_trials=needed, n_warmup_steps=2)
        with self._study(trials) as study:
            return pruner.prune(study, self._frozen(trial))

    def _proposals(self, trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
        yield from self._opening()
        with self._study(trials) as study:
            asked = [study.ask(self._distributions()).params for _ in range(_ATTEMPTS)]
        for places in asked:
            yield {name: self.space[name][place] for name, place in places.items()}
        # In a small space, TPE soon suggests only what has been tried.
        for trial in sorted(trials, key=lambda t: math.inf if t.score is None else -t.score):
            yield from self._neighbours(self.preset | trial.changes)

    def _neighbours(self, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """With one setting at its next value up or down, or at any other if they have no order."""
        for name, each in self.space.items():
            place = each.index(values[name])
            for value in each[max(place - 1, 0) : place + 2] if is_ordered(each) else each:
                yield values | {name: value}

    def _opening(self) -> Iterator[dict[str, Any]]:
        """Trials that spread over each setting's values, and leave half of them at the preset's."""
        chance, columns = random.Random(self.seed), {}
        for name, values in self.space.items():
            others = [value for value in values if value != self.preset[name]] or values
            half = _OPENING_TRIALS // 2
            spread = [others[((2 * i + 1) * len(others) - 1) // (2 * half)] for i in range(half)]
            columns[name] = chance.sample(spread + [self.preset[name]] * half, _OPENING_TRIALS)
        for row in zip(*columns.values(), strict=True):
            yield dict(zip(columns, row, strict=True))

    @contextmanager
    def _study(self, trials: Sequence[Trial]) -> Iterator["optuna.Study"]:
        import optuna

        seed = random.Random(f"{self.seed} {len(trials)}").getrandbits(32)
        with quiet():
            sampler = optuna.samplers.TPESampler(n_startup_trials=3, multivariate=True, seed=seed)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials([self._frozen(trial) for trial in trials if trial.is_over])
            yield study

    def _distributions(self) -> dict[str, Any]:
        """Over the places of the values, so that neighbours count as alike where there is order."""
        from optuna.distributions import CategoricalDistribution, IntDistribution

        return {
            name: IntDistribution(0, len(values) - 1)
            if is_ordered(values)
            else CategoricalDistribution(range(len(values)))
            for name, values in self.space.items()
        }

    def _frozen(self, trial: Trial) -> "optuna.trial.FrozenTrial":
        from optuna.trial import TrialState, create_trial

        values = self.preset | trial.changes
        return create_trial(
            state=TrialState.PRUNED if trial.score is None else TrialState.COMPLETE,
            value=trial.score,
            params={name: each.index(values[name]) for name, each in self.space.items()},
            distributions=self._distributions(),
            intermediate_values=trial.returns,
        )
