"""What a search has found, and `best.toml`, which holds it."""

import json
import math
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdrl.errors import printable
from tdrl.files import write_atomically
from tdrl.groups.axes import described, flattened
from tdrl.results.statistics import Estimate, mean_with_interval, number
from tdrl.secrecy import HIDDEN

BEST_FILE = "best.toml"
_LIKELY = 0.9  # the one-sided confidence from which the best trial replaces the preset


@dataclass(frozen=True)
class Tuned:
    """The result of a search.

    Attributes:
        path: Its `best.toml`, for `--config`.
        settings: Those that are likely to beat the preset. It is empty if none are.
        gain: The best trial's mean return minus the preset's, on fresh seeds, with its 95%
            interval; or None if no trial could be compared.
        summary: The same in words.
    """

    path: Path
    settings: dict[str, Any]
    gain: Estimate | None
    summary: str


def judge(
    folder: Path, changes: dict[str, Any], pairs: Sequence[tuple[float, float]], flaw: str = ""
) -> Tuned:
    """Compare the best trial with the preset. Only an interval above zero is a gain.

    Args:
        changes: The trial's settings.
        pairs: For each seed, the trial's return and the preset's. A seed also decides the episodes
            of the evaluation, so their luck cancels in the difference.
        flaw: Why the trial cannot count, whatever its returns.
    """
    from scipy.special import stdtrit  # slow to import

    path, keeps = folder / BEST_FILE, f"{BEST_FILE} keeps the preset."
    if flaw:
        return Tuned(path, {}, None, f"No gain: {flaw}. {keeps}")
    differences = [ours - theirs for ours, theirs in pairs]
    gain = mean_with_interval(differences)
    ours, theirs = (statistics.fmean(returns) for returns in zip(*pairs, strict=True))
    figures = (
        f"On {len(pairs)} fresh seeds, {described(changes)} has a return of {number(ours)}, and "
        f"the preset {number(theirs)}. The difference, with its 95% interval, is {gain}."
    )
    is_rounding = math.isclose(ours, theirs, rel_tol=1e-5)  # as another action repeat brings
    error = statistics.stdev(differences) / math.sqrt(len(pairs))
    if is_rounding or gain.value <= stdtrit(len(pairs) - 1, _LIKELY) * error:
        return Tuned(path, {}, gain, f"No gain. {figures} {keeps}")
    if gain.low is not None and gain.low > 0:
        return Tuned(path, changes, gain, f"A gain. {figures}")
    advice = f"These settings are likely better, so {BEST_FILE} has them. More --seeds would tell."
    return Tuned(path, changes, gain, f"No clear gain. {figures} {advice}")


def write_best(tuned: Tuned, shared: Mapping[str, Any]) -> None:
    """Write `best.toml`: the search's `shared` settings, as stored, and those that it found."""
    lines = [f"# {line}" for line in textwrap.wrap(tuned.summary, 98)]
    settings = {**shared, **tuned.settings}
    if lacking := [
        k for k, v in flattened(settings).items() if k != "env_kwargs" and not _is_stored(v)
    ]:
        lines.append(printable(f"# Secrets and objects are not stored: give {', '.join(lacking)}."))
    for name, value in settings.items():
        if isinstance(value, dict):
            value = {key: each for key, each in value.items() if _is_stored(each)}
            if "null" in json.dumps(value):  # TOML has none, and the setting also takes JSON
                value = [json.dumps(value)]
        if _is_stored(value):
            lines.append(f"{name} = {_toml(value)}")
    write_atomically(tuned.path, "\n".join([*lines, ""]).encode())


def _is_stored(value: Any) -> bool:
    return not any(mark in json.dumps(value) for mark in (HIDDEN, '"object:'))


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps("none" if value is None else value, ensure_ascii=False)
