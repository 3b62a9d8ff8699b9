"""A search's three stages: the trials, a playoff of the best few, and the final against the preset.

The best of many trials owes some of its score to luck. So each stage has seeds of its own, and
only the final, which chooses nothing, measures the gain.
"""

import math
import shutil
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tdrl.envs.probes.costs import costs_in
from tdrl.errors import TdrlError
from tdrl.groups.axes import MAX_RUNS, described
from tdrl.groups.group import Group
from tdrl.groups.member import Member
from tdrl.groups.program import Program
from tdrl.groups.search.advisor import Advisor, Trial
from tdrl.groups.search.verdict import Tuned, judge
from tdrl.groups.supervisor import Supervisor
from tdrl.results.statistics import number

PRESET = "trial0"
_FEWEST_FINALISTS, _MOST_FINALISTS = 2, 8
_SEEDS_PER_HALVING = 2
_FEWEST_PAIRS, _USUAL_PAIRS, _MOST_PAIRS = 3, 5, 12
_SHARE_OF_THE_TRIALS = 0.5  # of the minutes, at least
_SECONDS_TO_START = 1.0
_USEFUL_RUNS = 30
_SLOW = 1.7  # times the preset's time


@dataclass
class State:
    """The entry `search` of group.json.

    Attributes:
        minutes: The budget of wall time, for all three stages.
        trials: The budget of trials, the preset's included.
        seeds: Those of the final, if the user has chosen how many.
        seconds: The time that has been used.
        ended: For each run that is over: finished, pruned or failed.
        playoff: The runs of each trial that is in the playoff; or None, before it is drawn up.
        final: For each seed of the final, the winner's run and the preset's.
    """

    minutes: float | None = None
    trials: int | None = None
    seeds: int | None = None
    seconds: float = 0.0
    ended: dict[str, str] = field(default_factory=dict)
    playoff: dict[str, list[str]] | None = None
    final: list[list[str]] = field(default_factory=list)
    is_over: bool = False


class Stages:
    """Takes a search from where its `state` says that it is to its end."""

    def __init__(
        self, group: Group, program: Program, state: State, advisor: Advisor, supervisor: Supervisor
    ) -> None:
        self._group, self._program, self._state = group, program, state
        self._advisor, self._supervisor = advisor, supervisor
        self._members = {name: Member(group, program, name) for name in group.runs}
        self._began, self._saved_at = time.monotonic() - state.seconds, time.monotonic()
        self._judged: dict[str, int] = {}

    def run(self) -> Tuned:
        """Make the runs that are lacking, and return the result."""
        unfinished = []
        for member in self._members.values():
            member.follow()
            if self._is_owed(member):
                del self._state.ended[member.name]
            if member.name in self._state.ended:
                continue
            if member.is_finished():
                self._note_end(member)
            else:
                unfinished.append(member)
        try:
            self._start(unfinished)
            if self._state.playoff is None:
                self._try_settings()
                self._state.playoff = {member.name: [] for member in self._finalists()}
            if not self._state.final:
                self._play_off()
            tuned = self._play_final()
            self._state.is_over = True
        finally:
            self._save()
            for member in self._named(self._state.ended):  # a cancelled job saves as it ends
                self._free_space(member)
        return tuned

    def _try_settings(self) -> None:
        has_more = True
        while True:
            while has_more and self._has_free_core and self._may_try_another():
                changes = self._advisor.suggest([*map(self._as_trial, self._trials)])
                if has_more := changes is not None:
                    name, seed = f"trial{len(self._trials)}", self._members[PRESET].own["seed"]
                    self._start([self._add(name, changes, seed)])
            if not self._supervisor.active:
                return
            self._wait()
            self._require_time()
            for member in list(self._supervisor.active):
                if member.name != PRESET and self._should_prune(member):
                    self._supervisor.cancel(member)
                    self._note_end(member, "pruned")

    def _may_try_another(self) -> bool:
        if len(self._trials) >= min(self._state.trials or math.inf, MAX_RUNS):
            return False
        if not self._finalists() or PRESET not in self._state.ended:
            return self._seconds_left > 0 or len(self._trials) < 2
        usual = statistics.median(self._seconds([m]) for m in self._trials if self._is_scored(m))
        return self._seconds_left > self._reserve() + usual * self._supervisor.jobs / 2

    def _should_prune(self, member: Member) -> bool:
        if self._finalists() and self._seconds_left < 0.8 * self._reserve():
            return member.latest.get("step", 0) < 0.8 * member.steps
        usual, minutes = self._members[PRESET].whole_seconds, self._state.minutes or math.inf
        is_slow = minutes < math.inf and 0 < _SLOW * usual < member.whole_seconds
        room = min(self._seconds_left, (1 - _SHARE_OF_THE_TRIALS) * 60 * minutes)
        if is_slow and self._seconds_for_final(member) > room:
            return True
        if self._judged.get(member.name, 0) == len(member.returns):
            return False
        self._judged[member.name] = len(member.returns)
        trials = [*map(self._as_trial, self._trials)]
        is_early = max(member.returns, default=0) < 0.75 * member.steps
        return is_early and self._advisor.should_prune(self._as_trial(member), trials, is_slow)

    def _require_time(self) -> None:
        """Say at once if the budget cannot even hold two trials and the shortest final."""
        if self._finalists() or (minutes := self._state.minutes) is None:
            return
        preset, pairs = self._members[PRESET], self._pairs(_FEWEST_PAIRS)
        if (needed := self._seconds_for_final(preset) * (pairs + 1) / pairs) > 60 * minutes:
            whole = preset.whole_seconds
            enough = math.ceil(max(2 * needed, _USEFUL_RUNS * whole / self._supervisor.jobs) / 60)
            raise TdrlError(
                f"A run takes about {whole:,.0f} s, so --minutes {minutes:g} is too few for a "
                f"search. Go on with --minutes {enough}, or start one with fewer --steps in "
                "another --run-dir."
            )

    def _seconds_for_final(self, member: Member) -> float:
        """What the shortest final would take if this trial won, as far as its pace is known."""
        pair = member.whole_seconds + self._members[PRESET].whole_seconds
        return self._pairs(_FEWEST_PAIRS) * pair / self._supervisor.jobs

    def _reserve(self) -> float:
        """The seconds to keep for the playoff and the final."""
        if not (finalists := self._finalists()) or self._state.minutes is None:
            return 0.0
        pair = self._seconds([finalists[0], self._members[PRESET]])
        playoff = 2 * _SEEDS_PER_HALVING * self._seconds(finalists)
        wanted = playoff + self._pairs(_USUAL_PAIRS) * pair
        allowed = (1 - _SHARE_OF_THE_TRIALS) * 60 * self._state.minutes
        return max(min(wanted, allowed), self._pairs(_FEWEST_PAIRS) * pair)

    def _play_off(self) -> None:
        """Give the leaders a fresh seed in each round, and halve their number every few rounds.

        Where one seed in three fails, the best of many trials is often just a lucky one.
        """
        playoff = self._state.playoff or {}
        while True:
            while self._supervisor.active:
                self._wait()
            if len(leaders := self._leaders()) < 2:
                return
            if (rounds := len(playoff[leaders[0].name])) and rounds % _SEEDS_PER_HALVING == 0:
                leaders = leaders[: math.ceil(len(leaders) / 2)]
            pair = self._seconds([leaders[0], self._members[PRESET]])
            spare = self._seconds_left - self._pairs(_USUAL_PAIRS - 1) * pair
            # Leave time for one round of each later halving.
            while leaders[1:] and self._seconds(leaders) * math.log2(len(leaders)) > spare:
                leaders.pop()
            if len(leaders) < 2:
                return
            (seed,) = self._fresh_seeds(1)
            runs = [self._again(leader, seed, "playoff") for leader in leaders]
            for leader, run in zip(leaders, runs, strict=True):
                playoff[leader.name].append(run.name)
            self._start(runs)

    def _leaders(self) -> list[Member]:
        """The trials that have come furthest in the playoff, with the best mean first."""
        playoff = self._state.playoff or {}
        entries = [self._named([trial, *runs]) for trial, runs in playoff.items()]
        entries = [runs for runs in entries if all(map(self._is_scored, runs))]
        furthest = [runs for runs in entries if len(runs) == max(map(len, entries))]
        furthest.sort(key=lambda runs: statistics.fmean(map(_score, runs)), reverse=True)
        return [trial for trial, *_ in furthest]

    def _play_final(self) -> Tuned:
        state, folder = self._state, self._group.path
        if not self._leaders():
            return judge(folder, {}, [], "no trial but the preset's has finished with a result")
        winner = self._leaders()[0]
        sides = [winner, self._members[PRESET]]
        while self._supervisor.active or self._wants_another_pair(sides):
            while self._has_free_core and self._wants_another_pair(sides):
                (seed,) = self._fresh_seeds(1)
                pair = [self._again(member, seed, "final") for member in sides]
                state.final.append([member.name for member in pair])
                self._start(pair)
            self._wait()
        ours, theirs = map(self._named, zip(*state.final, strict=True))
        changes = _changes(winner)
        if not all(map(self._is_scored, [*ours, *theirs])):
            flaw = f"{described(changes)} has failed on a fresh seed, which --resume tries again"
            return judge(folder, changes, [], flaw)
        if not _holds_limits(ours):
            return judge(folder, changes, [], f"{described(changes)} exceeds the cost limit")
        pairs = [(_score(our), _score(their)) for our, their in zip(ours, theirs, strict=True)]
        return judge(folder, changes, pairs)

    def _wants_another_pair(self, sides: list[Member]) -> bool:
        """By the clock alone: stopping by the results would make the interval too narrow."""
        state = self._state
        if state.is_over or state.seeds or state.minutes is None:
            return not state.is_over and len(state.final) < self._pairs(_USUAL_PAIRS)
        last = [pair for pair in state.final if all(name in state.ended for name in pair)][-1:]
        runs = self._named(last[0]) if last else sides  # these have not had to compile
        needed = max(self._seconds([run]) for run in runs) * self._supervisor.jobs
        has_time = self._seconds_left > 1.3 * max(needed, self._seconds(runs))
        return len(state.final) < (_MOST_PAIRS if has_time else _FEWEST_PAIRS)

    @property
    def _trials(self) -> list[Member]:
        return [member for name, member in self._members.items() if name.startswith("trial")]

    @property
    def _has_free_core(self) -> bool:
        return len(self._supervisor.active) < self._supervisor.jobs

    @property
    def _seconds_left(self) -> float:
        return 60 * (self._state.minutes or math.inf) - (time.monotonic() - self._began)

    def _finalists(self) -> list[Member]:
        scored = [m for m in self._trials[1:] if self._is_scored(m) and _holds_limits([m])]
        # Two trials are one run if a rule gives one of them what the other was given.
        unlike = {tuple(member.returns.items()): member for member in reversed(scored)}
        count = min(max(len(self._trials) // 3, _FEWEST_FINALISTS), _MOST_FINALISTS)
        return sorted(unlike.values(), key=_score, reverse=True)[:count]

    def _pairs(self, otherwise: int) -> int:
        return self._state.seeds or otherwise

    def _seconds(self, members: Iterable[Member]) -> float:
        """The wall time that runs like these take, among others that keep all cores busy."""
        seconds = sum(member.latest.get("time", 0) + _SECONDS_TO_START for member in members)
        return float(seconds / self._supervisor.jobs)

    def _named(self, names: Iterable[str]) -> list[Member]:
        return [self._members[name] for name in names]

    def _is_scored(self, member: Member) -> bool:
        return self._state.ended.get(member.name) == "finished"

    def _as_trial(self, member: Member) -> Trial:
        every = self._group.settings["eval_every"] or member.steps
        returns = {step // every: value for step, value in member.returns.items()}
        score = _score(member) if self._is_scored(member) and _holds_limits([member]) else None
        return Trial(_changes(member), returns, score, member.name in self._state.ended)

    def _fresh_seeds(self, count: int) -> range:
        first = max(own["seed"] for own in self._group.runs.values()) + 1
        return range(first, first + count)

    def _again(self, trial: Member, seed: int, stage: str) -> Member:
        return self._add(f"{stage}_{trial.name}_seed{seed}", _changes(trial), seed)

    def _add(self, name: str, changes: Mapping[str, Any], seed: int) -> Member:
        self._group.runs[name] = {"env": self._members[PRESET].own["env"], **changes, "seed": seed}
        self._members[name] = Member(self._group, self._program, name)
        return self._members[name]

    def _start(self, members: Sequence[Member]) -> None:
        self._save()
        self._supervisor.start(members)

    def _wait(self) -> None:
        for member in self._supervisor.wait():
            self._note_end(member)
        if time.monotonic() - self._saved_at > 10:
            self._save()

    def _note_end(self, member: Member, how: str = "finished") -> None:
        if how == "finished" and (member.has_failed or member.latest.get("eval/return") is None):
            if not _changes(member):
                raise TdrlError(f"The preset's run has failed, see {member.log}. {member.cause}")
            how = "failed"
        self._state.ended[member.name] = how
        self._save()
        self._free_space(member)
        if how == "finished":
            outcome = f"return {number(_score(member))}"
        else:
            step = member.latest.get("step", 0)
            outcome = f"{how} at step {step:,}" + (
                f" ({member.cause})" if member.has_failed else ""
            )
        clock = "{}:{:02}".format(*divmod(round(self._state.seconds), 60))
        what = described(_changes(member)) or "the preset"
        print(f"{clock:>6}  {member.name}: {outcome}, with {what}", flush=True)

    def _is_owed(self, member: Member) -> bool:
        """Whether it is a failed run of the final, without which there is no result."""
        has_failed = self._state.ended.get(member.name) == "failed"
        return has_failed and any(member.name in pair for pair in self._state.final)

    def _free_space(self, member: Member) -> None:
        """A run that is over keeps its config, its log and its policies."""
        if not (self._is_owed(member) or member.folder.is_symlink()):
            for name in ("buffer", "checkpoints"):
                shutil.rmtree(member.folder / name, ignore_errors=True)

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        self._state.seconds = round(self._saved_at - self._began, 1)
        self._group.header["search"] = asdict(self._state)
        self._group.write()


def _changes(member: Member) -> dict[str, Any]:
    return {name: value for name, value in member.own.items() if name not in ("env", "seed")}


def _score(member: Member) -> float:
    return float(member.latest["eval/return"])


def _holds_limits(members: Sequence[Member]) -> bool:
    """Whether the runs' mean final costs are within the limits, if the algorithm has any."""
    limits = members[0].cost_limits
    finals = [{k.removeprefix("eval/"): v for k, v in m.latest.items()} for m in members]
    costs = zip(*(costs_in(final, "cost", len(limits)) for final in finals), strict=True)
    return all(statistics.fmean(each) <= limit for each, limit in zip(costs, limits, strict=True))
