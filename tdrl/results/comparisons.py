"""Experiments of one label across envs, and how they compare with those of other labels."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from tdrl.envs.building.registry import is_suite_task
from tdrl.errors import TdrlError, printable, suggest
from tdrl.results.experiments import Experiment
from tdrl.results.statistics import Estimate, probability_of_improvement

Scales = dict[str, tuple[float, float]]
"""For each env, the returns that count as 0 and as 1."""
Scores = dict[str, dict[str, list[float]]]
"""Each run's score, by its label and then its env."""
_MAX_FOR_ALL_PAIRS = 5


class Improvement(NamedTuple):
    """The probability that a run of `label` beats one of `other`, on the envs that both have."""

    label: str
    other: str
    envs: int
    probability: Estimate


def scores_by_label(group: list[Experiment], scales: Scales | None = None) -> Scores:
    """Return the final returns; with `scales`, normalized."""
    found: Scores = defaultdict(dict)
    for each in group:
        if each.scored:
            found[each.label][each.env] = normalized(each, scales) if scales else each.finals()
    return dict(found)


def on_one_scale(group: list[Experiment], scales: Scales | None) -> list[Experiment]:
    """Return the scored experiments whose scores can be pooled.

    Without `scales` those are of the only env, or of dm_control, whose returns go from 0 to 1,000.
    """
    scored = [each for each in group if each.scored]
    is_one_scale = scales or len({each.env for each in scored}) == 1
    return [each for each in scored if is_one_scale or is_suite_task(each.env)]


def normalized(experiment: Experiment, scales: Scales) -> list[float]:
    """Return the final returns of an experiment, from 0 at its env's low to 1 at its high."""
    low, high = scales[experiment.env]
    return [(value - low) / (high - low) for value in experiment.finals()]


def best_first(group: list[Experiment]) -> list[Experiment]:
    """Return experiments of one env by their scores. Those without one come last."""
    return sorted(group, key=lambda each: -each.score.value if each.scored else math.inf)


def ranked_labels(group: list[Experiment]) -> list[str]:
    """Return the labels that have scores, by their mean rank. A missing env counts as the last."""
    points: dict[str, float] = defaultdict(float)
    for env in dict.fromkeys(each.env for each in group):
        ranked = best_first([each for each in group if each.env == env and each.scored])
        for place, each in enumerate(ranked):
            points[each.label] += 1 - place / len(ranked)
    return sorted(points, key=lambda label: -points[label])


def on_same_envs(scores: Scores) -> Scores:
    """Return scores that can be compared, since every label has the same envs.

    They are those of the labels that have all envs; or if that leaves nothing to compare, those on
    the envs that all labels have.
    """
    envs = [set(own) for own in scores.values()]
    every = set[str]().union(*envs)
    shared = every.intersection(*envs)
    whole = {label: own for label, own in scores.items() if own.keys() == every}
    if len(whole) > 1 or not shared:
        return whole
    return {label: {env: own[env] for env in sorted(shared)} for label, own in scores.items()}


def improvements(group: list[Experiment], baseline: str | None) -> list[Improvement]:
    """Compare each label with the `baseline`; or else each pair, or of many the best with each."""
    scores, labels = scores_by_label(group), ranked_labels(group)
    if baseline is not None:
        if baseline not in labels:
            known = suggest(baseline, labels) or f" There are: {'; '.join(labels):.300}"
            raise TdrlError(printable(f"--baseline {baseline!r} is no label with scores.{known}"))
        pairs = [(label, baseline) for label in labels if label != baseline]
    elif len(labels) <= _MAX_FOR_ALL_PAIRS:
        pairs = list(itertools.combinations(labels, 2))
    else:
        pairs = [(labels[0], label) for label in labels[1:]]
    found = []
    for label, other in pairs:
        envs = [env for env in scores[label] if env in scores[other]]
        ours, theirs = ([scores[name][env] for env in envs] for name in (label, other))
        if sum(map(len, ours + theirs)) > 2:  # one run against one tells no probability
            chance = probability_of_improvement(ours, theirs)
            found.append(Improvement(label, other, len(envs), chance))
    return found
