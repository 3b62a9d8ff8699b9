"""From what a user asks for to one run, or to a group of them."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tdrl.algorithms.inheritance import plant_of
from tdrl.config.record import CONFIG_FILE, GROUP_FILE
from tdrl.config.settings import flag
from tdrl.errors import TdrlError, log
from tdrl.groups.axes import Axes, applied, axis_name, check_values, combination, distinct, grid
from tdrl.groups.group import Group, as_plain
from tdrl.groups.planning import new_group, require_unswept, resumed_group, with_runs
from tdrl.groups.program import Program
from tdrl.groups.slurm import slurm_options
from tdrl.groups.supervisor import run_group
from tdrl.training.setup import set_up


@dataclass(frozen=True)
class GroupOptions:
    """The flags that make a group, and say where its runs go."""

    seeds: int | None = None
    jobs: int | None = None
    sweep: Mapping[str, Iterable[Any]] | None = None
    launcher: str | None = None
    slurm: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.seeds, list | tuple | range):
            raise TdrlError('seeds takes their number. To name them: sweep={"seed": [3, 17]}.')
        for name in ("seeds", "jobs"):
            count = getattr(self, name)
            if count is not None and not (hasattr(count, "__index__") and count >= 1):
                raise TdrlError(f"{flag(name)} must be a whole number, and at least 1.")
        if not isinstance(self.slurm or {}, Mapping):
            raise TdrlError('Give the options of sbatch by name, as in slurm={"time": 120}.')
        if self.launcher not in (None, "local", "slurm"):
            raise TdrlError(f"--launcher must be one of local, slurm; not {self.launcher!r:.60}.")


def start(program: Program, given: dict[str, Any], options: GroupOptions) -> object:
    """Make what is asked for, or go on with it. Return the group, or what a single run returns."""
    given, axes = dict(given), axes_of(program.kind, options.sweep)
    require_unswept(given, axes)
    if "seed" in axes and options.seeds:
        raise TdrlError("Give --seeds, or a sweep of seed, but not both.")
    axes |= take_envs(given)
    is_one = options.seeds in (None, 1) and len(axes.get("env", ())) < 2 and not options.sweep
    is_local = options.launcher != "slurm" and not options.slurm
    path = stored_group(program.defaults | given, goes_on=not is_local)
    if path is None and is_one and is_local:
        if options.jobs not in (None, 1):
            log.warning("--jobs has no effect on a single run. --seeds makes several.")
        return program.main(program.make(given | {name: each[0] for name, each in axes.items()}))
    if path is None and given.get("resume"):
        raise TdrlError(
            f"{given['resume']} is not a group, so it resumes without --seeds, --sweep, --launcher "
            "or more envs."
        )
    if given.get("print_config") and path is None:
        _print_configs(program, [applied(given, own) for own in grid(axes, 1)])
        return None
    group = open_group(path, program, given, axes, options)
    if "search" in group.header:
        raise TdrlError(f"{path} is a search. To go on with it: tdrl tune --resume {path}")
    group = with_runs(group, program, axes, options.seeds)
    if given.get("print_config"):
        seed = next(iter(group.runs.values()))["seed"]
        firsts = {combination(own): name for name, own in group.runs.items() if own["seed"] == seed}
        _print_configs(program, map(group.settings_of, firsts.values()))
        return None
    run_group(group, program, options.jobs)
    return group


def axes_of(kind: type, sweep: Mapping[str, Iterable[Any]] | None) -> Axes:
    """Return the values of each setting or env argument that is to vary, in their stored form."""
    if not isinstance(sweep or {}, Mapping):
        raise TdrlError('Give each setting with its values, as in {"lr": [1e-3, 3e-4]}.')
    axes: Axes = {}
    for key, values in (sweep or {}).items():
        name = axis_name(kind, key)
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TdrlError(f"{name} takes a list of values here, not {values!r:.60}.")
        axes[name] = distinct([*axes.get(name, ()), *map(as_plain, values)])
        check_values(name, axes[name])
    return axes


def take_envs(given: dict[str, Any]) -> Axes:
    """Remove the envs' names from a user's settings, and return them. An object stays."""
    env = given.get("env")
    if not isinstance(env, str | list | tuple | None):
        return {}
    given.pop("env", None)
    envs = [env] if isinstance(env, str) else list(env or ())
    if not all(isinstance(name, str) for name in envs):
        raise TdrlError("Give each of several envs by its name, or as 'module:factory'.")
    return {"env": envs} if envs else {}


def stored_group(given: Mapping[str, Any], goes_on: bool = False) -> Path | None:
    """Return the folder of the group to go on with, if there is one.

    Args:
        goes_on: Whether one in `run_dir` counts even without `resume_if_exists`.
    """
    goes_on = goes_on or bool(given.get("resume_if_exists"))
    if not (folder := given.get("resume") or (goes_on and given.get("run_dir"))):
        return None
    path = Path(folder).expanduser()
    return path if (path / GROUP_FILE).exists() and not (path / CONFIG_FILE).exists() else None


def open_group(
    path: Path | None, program: Program, given: dict[str, Any], axes: Axes, options: GroupOptions
) -> Group:
    """Return the group that is stored at `path`, or else a new one, with its launcher chosen."""
    wish = program.defaults | given
    if _is_real(wish) or any(axes.get("real", ())):
        raise TdrlError(
            "--real is for one run, since there is one plant. Start the runs one after the other, "
            "without --seeds, --sweep, --launcher or more envs. If these runs are on a simulator, "
            "give --no-real."
        )
    if wish.get("resume_if_exists") and not (path or wish.get("run_dir")):
        raise TdrlError("--resume-if-exists needs --run-dir, the folder in which to look.")
    group = resumed_group(path, program, given, axes) if path else new_group(program, given)
    header = dict(group.header)
    stored = header.pop("slurm", None)
    if (options.launcher or ("local" if stored is None else "slurm")) == "slurm":
        header["slurm"] = slurm_options(stored or {}, options.slurm or {})
    elif options.slurm:
        raise TdrlError("--slurm has no effect without --launcher slurm.")
    return replace(group, header=header)


def _is_real(settings: Mapping[str, Any]) -> bool:
    """Whether these runs would use a plant: as they say, or as what they start from did."""
    if "real" in settings:
        return bool(settings["real"])
    data = settings.get("buffer")
    sources = [settings.get("init"), *(data if isinstance(data, list | tuple) else [data])]
    return any(plant_of(Path(each).expanduser()) for each in sources if each)


def _print_configs(program: Program, each: Iterable[Mapping[str, Any]]) -> None:
    for settings in each:
        with ExitStack() as cleanup:
            print(set_up(program.config(settings), cleanup).table(), end="\n\n")
