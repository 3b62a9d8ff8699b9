"""Starting a search, or going on with one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tdrl.config.record import GROUP_FILE
from tdrl.errors import StorageError, TdrlError, require_package
from tdrl.groups.axes import described, distinct
from tdrl.groups.group import Group, as_stored, read_group
from tdrl.groups.member import Member
from tdrl.groups.planning import checked, require_unswept
from tdrl.groups.program import Program
from tdrl.groups.search.advisor import Advisor
from tdrl.groups.search.space import check_space, default_space, with_preset
from tdrl.groups.search.stages import PRESET, Stages, State
from tdrl.groups.search.verdict import Tuned, write_best
from tdrl.groups.starting import GroupOptions, axes_of, open_group, stored_group, take_envs
from tdrl.groups.supervisor import supervising

_MINUTES, _EVALUATIONS, _SLURM_JOBS = 10.0, 5, 8
_OF_THE_TRIALS = ("seed", "experiment", "video", "eval_every")  # best.toml leaves these out


@dataclass(frozen=True)
class SearchOptions:
    """The flags that only a search has."""

    minutes: float | None = None
    trials: int | None = None
    space: Mapping[str, Iterable[Any]] | None = None

    def __post_init__(self) -> None:
        minutes, trials = self.minutes, self.trials
        if not (minutes is None or (isinstance(minutes, int | float) and 0 < minutes <= 1e5)):
            raise TdrlError("--minutes must be above 0 and at most 100,000. Write 10, not 10m.")
        if not (trials is None or (isinstance(trials, int) and trials >= 2)):
            raise TdrlError("--trials must be at least 2, since the first is the preset's.")


def search(
    program: Program, given: dict[str, Any], options: GroupOptions, budget: SearchOptions
) -> Tuned | None:
    """Search for settings that beat the `given` ones, and write `best.toml`.

    With `print_config` it only prints the space, and returns None.
    """
    require_package("optuna", "A search", "'tdrl[tune]'")
    group, preset = _planned(program, dict(given), options, budget)
    space = group.header["sweep"]
    lines = [f"  {name}: {', '.join(_spelled(values))}" for name, values in space.items()]
    print(f"Searching in {group.path}, among:", *lines, sep="\n", flush=True)
    if given.get("print_config"):
        return None
    state = _state(group, budget, options.seeds)
    jobs = options.jobs or (_SLURM_JOBS if "slurm" in group.header else None)
    with supervising(group, [Member(group, program, PRESET)], jobs) as supervisor:
        advisor = Advisor(space, {name: preset[name] for name in space}, preset["seed"])
        tuned = Stages(group, program, state, advisor, supervisor).run()
    shared = {k: v for k, v in as_stored(group.settings).items() if k not in _OF_THE_TRIALS}
    algorithm = program.command[-1] if program.command else program.kind.algorithm
    write_best(tuned, {"algorithm": algorithm, "env": preset["env"], **shared})
    print(f"{tuned.summary}\nTo train with the result: --config {tuned.path}")
    return tuned


def _planned(
    program: Program, given: dict[str, Any], options: GroupOptions, budget: SearchOptions
) -> tuple[Group, dict[str, Any]]:
    """The group with its space and its first trial, and the resolved settings of that trial."""
    if options.sweep:
        raise TdrlError("A search takes the values to choose from after --space, not --sweep.")
    if options.seeds == 1:
        raise TdrlError("The gain's interval needs at least 2 seeds: --seeds 2.")
    space, named = axes_of(program.kind, budget.space), take_envs(given)
    require_unswept(given, space)
    if len(named.get("env", ())) > 1:
        raise TdrlError("A search is for one env. Make one for each.")
    path = stored_group(given, goes_on=True)
    if path is None and given.get("resume"):
        raise TdrlError(f"{given['resume']} is not a search: it has no {GROUP_FILE}.")
    group = open_group(path, program, given, named, options)
    if path and not ("search" in group.header and PRESET in group.runs):
        raise TdrlError(f"{path} is a group, and not a search. Choose another --run-dir.")
    stored = group.runs.get(PRESET, {})
    env = named["env"][0] if named else stored.get("env")
    (preset,) = checked(group, program, [{"env": env}], measures=not given.get("print_config"))
    env = preset["env"]
    if not preset["eval_episodes"]:
        raise TdrlError("A search scores its runs by evaluation: give an env and --eval-episodes.")
    if preset["stop_at_return"] is not None:
        raise TdrlError("A search compares returns after all --steps. Leave --stop-at-return out.")
    if path and (env != stored["env"] or preset["steps"] != read_group(path)["settings"]["steps"]):
        raise TdrlError("A search keeps its --env and its --steps. Choose another --run-dir.")

    check_space(group, program, env, space)
    earlier = group.header["sweep"]
    space = earlier | {
        name: distinct([*earlier.get(name, ()), *each]) for name, each in space.items()
    }
    space = with_preset(space or default_space(group, program, env, preset), preset)
    if all(len(values) < 2 for values in space.values()):
        raise TdrlError("There is nothing to search. Give values, as in --space lr=1e-4..1e-2.")
    usual = {"video": False, "eval_every": max(preset["steps"] // _EVALUATIONS, 1)}
    settings = usual | group.settings | {"steps": preset["steps"]}
    runs = group.runs or {PRESET: {"env": env, "seed": preset["seed"]}}
    return replace(
        group, header=group.header | {"sweep": space}, settings=settings, runs=runs
    ), preset


def _state(group: Group, budget: SearchOptions, seeds: int | None) -> State:
    """Where the search stands, with the budget that it has from now on."""
    try:
        state = State(**group.header.get("search", {}))
        named = [*state.ended, *(n for each in state.final for n in each), PRESET]
        named += [name for trial, runs in (state.playoff or {}).items() for name in (trial, *runs)]
        if not group.runs.keys() >= {*named} or state.seconds < 0:
            raise ValueError("its search names runs that it lacks")
        SearchOptions(state.minutes, state.trials)
    except (TypeError, ValueError, AttributeError) as error:
        raise StorageError(f"{group.path / GROUP_FILE} is damaged: {error}.") from error
    if (budget.minutes or 0) > (state.minutes or 0) or (budget.trials or 0) > (state.trials or 0):
        state = replace(state, playoff=None, final=[], is_over=False)  # back to the trials
    if budget.minutes or budget.trials:
        state = replace(state, minutes=budget.minutes, trials=budget.trials)
    elif not (state.minutes or state.trials):
        state = replace(state, minutes=_MINUTES)
    if seeds and seeds != state.seeds:
        state = replace(state, seeds=seeds, is_over=False)
    return state


def _spelled(values: list[Any]) -> list[str]:
    return [described({"": value}).removeprefix("=") for value in values]
