"""`tdrl eval`."""

import json
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from tdrl.cli.reporting import Parser
from tdrl.cli.results import BEST, RUNS, check_suffix, with_folder
from tdrl.cli.values import read_kwargs, read_value
from tdrl.errors import TdrlError, printable
from tdrl.global_state import importing
from tdrl.secrecy import hidden

_VERDICTS = {
    "policy": "The policy has the higher return.",
    "controller": "The controller has the higher return.",
    "": "Neither has a clearly higher return. More --episodes narrow the interval.",
}


def eval_command(arguments: list[str]) -> None:
    """Run `tdrl eval`, which plays new episodes with stored policies, a controller or both."""
    options = _parser().parse_args(arguments)
    settings = _settings(options)
    if not options.runs and not (options.controller and options.env):
        raise TdrlError("Give a RUN; or give --controller and --env, to play a controller alone.")
    if options.out and not options.sweep:
        raise TdrlError("--out is for the plot of --sweep. Give both, or neither.")
    check_suffix(out := options.out or Path("sweep.png"), ".png", ".svg", ".pdf")

    with importing():
        import torch

        from tdrl.results.evaluating import compare
        from tdrl.results.runs import RunWithPolicy, find_runs

    torch.set_num_threads(1)
    paths = [Path(path).expanduser() for path in options.runs]
    files = [RunWithPolicy(path) for path in paths if path.is_file()]
    runs: list[Any] = [*find_runs(path for path in paths if not path.is_file()), *files] or [None]
    if options.sweep:
        return _sweep(runs, options, settings, out)
    for run in runs:
        _show(run, compare(run, options.controller, **settings), options)


def _parser() -> Parser:
    parser = Parser(prog="tdrl eval", description="Play new episodes, with 95% intervals.")
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="*", help=RUNS)
    add("--best", action="store_true", help=BEST)
    usual = "(default: 20; 100 with --controller and RUN, but no --sweep or --real)"
    add("--episodes", "--eval-episodes", metavar="N", help=usual)
    add("--seed", default="0", help="of the episodes (default: 0)")
    add("--env", help="another env with the same spaces")
    parser.add_env_kwargs("arguments of the env, over those of the run")
    add("--max-episode-steps", metavar="N", help="a time limit, in place of the run's")
    add("--stochastic", action="store_true", help="sample the policy's actions")
    add("--controller", metavar="MODULE:NAME", help="compare with this; with no RUN, play it alone")
    words: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY=A,B,C"}
    add("--sweep", help="play on each value of an argument of the env, and plot that", **words)
    add("-o", "--out", type=Path, help="that plot: PNG, SVG or PDF (default: sweep.png)")
    add("--json", action="store_true", help="print each result as a line of JSON")
    plant = "the env is one physical plant (default: as in the run)"
    add("--real", action=BooleanOptionalAction, help=plant)
    add(
        "--period",
        metavar="SECONDS",
        help="with --real, the time between steps (default: the run's)",
    )
    return parser


def _settings(options: Namespace) -> dict[str, Any]:
    """The keyword arguments of `compare`."""
    kinds = {"episodes": int, "seed": int, "max_episode_steps": int, "period": float}
    settings = {name: getattr(options, name) for name in ("best", "env", "stochastic", "real")}
    for name, kind in kinds.items():
        if (text := getattr(options, name)) is not None:
            settings[name] = read_value(f"--{name.replace('_', '-')}", kind, text)
    counts = (settings.get(name, 1) for name in ("episodes", "max_episode_steps"))
    if min(counts) < 1 or settings["seed"] < 0:
        raise TdrlError(
            "--episodes must be at least 1, and so must --max-episode-steps; --seed at least 0."
        )
    return settings | {"env_kwargs": read_kwargs(options.env_kwargs)}


def _sweep(runs: list[Any], options: Namespace, settings: dict[str, Any], out: Path) -> None:
    with importing():
        from tdrl.cli.sweeps import read_env_sweep
        from tdrl.pictures import check_picture
        from tdrl.results.robustness import plot_sweep, sweep_env

    (key, values), sweeps = read_env_sweep(options.sweep), dict[str, Any]()
    check_picture(with_folder(out))
    for run in runs:
        sweep = sweeps.setdefault(options.env if run is None else _place(run), [])
        for value in values:  # one by one, so that each is printed when it is known
            sweep += sweep_env(run, key, [value], options.controller, **settings)
            _show(run, sweep[-1][1], options, {key: hidden(value, key)})
    plot_sweep(sweeps, key, out)
    if not options.json:
        print(f"Wrote {out}")


def _place(run: Any) -> str:
    return str(getattr(run, "file", run.path))


def _show(run: Any, result: Any, options: Namespace, swept: dict[str, Any] | None = None) -> None:
    sides = {side: each for side, each in vars(result).items() if each and side != "episodes"}
    if options.json:
        line = {"run": run and _place(run), "episodes": result.episodes, "sweep": swept or {}}
        for side, estimates in sides.items():
            line[side] = {name: estimate._asdict() for name, estimate in estimates.items()}
        print(json.dumps(line | {"verdict": result.verdict or None}, default=str), flush=True)
        return
    where, whose = options.env, "the controller's"
    if run is not None:
        is_file, is_over = hasattr(run, "file"), run.finished or run.stopped
        where = _place(run) if is_file or is_over else f"{run.path} (unfinished)"
        which = "saved" if is_file else "best" if options.best else "last"
        whose = f"the {which}{', sampled' if options.stochastic else ''} policy's"
    where += "".join(printable(f", {key}={value}") for key, value in (swept or {}).items())
    print(f"{where}: {whose} means over {result.episodes} episodes (95% interval)")
    names = dict.fromkeys(name for estimates in sides.values() for name in estimates)
    rows = [[name, *(str(each.get(name, "")) for each in sides.values())] for name in names]
    rows = [["", *sides], *rows] if result.difference else rows
    widths = [max(map(len, column)) + 1 for column in zip(*rows, strict=True)]
    for row in rows:
        print(" ", " ".join(map(str.ljust, row, widths)).rstrip(), flush=True)
    if result.difference:
        print(_VERDICTS[result.verdict], flush=True)
