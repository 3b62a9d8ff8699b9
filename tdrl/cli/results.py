"""`tdrl eval`, `plot`, `report` and `export`."""

from argparse import BooleanOptionalAction
from pathlib import Path
from typing import Any

from tdrl.cli.reporting import Parser
from tdrl.cli.values import read_kwargs, read_value
from tdrl.errors import TdrlError
from tdrl.global_state import importing

_RUNS = "a run, a folder of runs, or a policy file in a run"
_RUNS_OR_SUMMARY = "a run, a folder of runs, or a .jsonl summary from tdrl report"
_MAX_PRINTED_ROWS = 40
_NOT_IN = {
    ".md": ("metrics", "x", "baseline"),
    ".tex": ("metrics", "x", "baseline", "beside", "tables"),
    ".csv": ("metrics", "x", "baseline", "beside", "tables"),
    ".pdf": ("beside", "tables"),
    ".jsonl": ("x", "baseline", "beside", "tables", "normalize"),
}
"""The options of `tdrl report` that would have no effect on each kind of file."""
_EXPORTS = {"onnx": ".onnx", "torch": ".pt2", "c": ".c"}
_REAL = "the env is one physical plant (default: if the run's was)"
_BEST = "the policy that did best in training's evaluations, not the last"


def eval_command(arguments: list[str]) -> None:
    """Run `tdrl eval`, which plays new episodes with stored policies."""
    parser = Parser(prog="tdrl eval", description="Play new episodes, with 95% intervals.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help=_RUNS)
    parser.add_argument("--best", action="store_true", help=_BEST)
    parser.add_argument("--episodes", "--eval-episodes", default="20", help="(default: 20)")
    parser.add_argument("--seed", default="0", help="of the episodes (default: 0)")
    parser.add_argument("--env", help="another env with the same spaces")
    parser.add_env_kwargs("arguments of the env, over those of the run")
    parser.add_argument("--stochastic", action="store_true", help="sample the policy's actions")
    parser.add_argument("--real", action=BooleanOptionalAction, help=_REAL)
    parser.add_argument("--period", metavar="SECONDS", help="with --real (default: the run's)")
    options = parser.parse_args(arguments)
    episodes, seed = (read_value(f"--{n}", int, getattr(options, n)) for n in ("episodes", "seed"))
    if episodes < 1 or seed < 0:
        raise TdrlError("--episodes must be at least 1, and --seed at least 0.")
    changes = {"env_kwargs": read_kwargs(options.env_kwargs), "stochastic": options.stochastic}
    period = None if options.period is None else read_value("--period", float, options.period)
    changes |= {"real": options.real, "period": period}

    with importing():
        import torch

        from tdrl.results.evaluating import evaluate_run
        from tdrl.results.runs import RunWithPolicy, find_runs

    torch.set_num_threads(1)
    paths = [Path(path).expanduser() for path in options.runs]
    files = [RunWithPolicy(path) for path in paths if path.is_file()]
    for run in (*find_runs(path for path in paths if not path.is_file()), *files):
        estimates = evaluate_run(run, episodes, seed, options.best, options.env, **changes)
        which = "best" if options.best else "last"
        where = run.path if run.finished or run.stopped else f"{run.path} (unfinished)"
        if isinstance(run, RunWithPolicy):
            which, where = "saved", run.file
        which += ", sampled" if options.stochastic else ""
        print(f"{where}: the {which} policy's means over {episodes} episodes (95% interval)")
        print(*(f"  {name:7} {estimate}" for name, estimate in estimates.items()), sep="\n")


def plot_command(arguments: list[str]) -> None:
    """Run `tdrl plot`, which draws the learning curves of runs."""
    parser = Parser(prog="tdrl plot", description="Plot means over seeds, with 95% intervals.")
    _add_curve_arguments(parser, "keys of metrics.jsonl (default: return cost)")
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("curves.png"), help="PNG, SVG or PDF"
    )
    options = parser.parse_args(arguments)
    _check_suffix(options.out, ".png", ".svg", ".pdf")

    with importing():
        from tdrl.pictures import check_picture, plain_text, save_picture
        from tdrl.results.curves import plot_experiments
        from tdrl.results.experiments import experiments
        from tdrl.results.runs import require_metrics
        from tdrl.results.summaries import read_runs

    check_picture(options.out)
    runs = read_runs(options.runs)
    metrics = require_metrics(runs, options.metrics) or ["return", "cost"]
    with plain_text():
        figure = plot_experiments(experiments(runs), options.x, metrics)
        save_picture(figure, _with_folder(options.out))
    print(f"Wrote {options.out}")


def report_command(arguments: list[str]) -> None:
    """Run `tdrl report`, which writes a page, tables and figures, or a summary about runs."""
    parser = Parser(prog="tdrl report", description="Write an HTML page, and Markdown beside it.")
    _add_curve_arguments(parser, "keys of metrics.jsonl, for more curves")
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("report.html"),
        help="or a folder, for the page and each table as LaTeX and CSV and figure as PDF; a .tex "
        "or .csv of the scores; a .pdf of the figures; a .md page to put tables in; or a .jsonl "
        "summary of the runs",
    )
    parser.add_argument(
        "--baseline", metavar="LABEL", help="the experiment that others are to beat"
    )
    files: dict[str, Any] = {"type": Path, "metavar": "CSV", "action": "append", "default": []}
    parser.add_argument("--beside", help="others' scores, by env", **files)
    parser.add_argument(
        "--normalize", type=Path, metavar="CSV", help="env,low,high: the returns for 0 and for 1"
    )
    parser.add_argument("--table", dest="tables", help="a further table", **files)
    options = vars(parser.parse_args(arguments))
    out = options.pop("out")
    if kind := "" if out.is_dir() else out.suffix.lower():
        _check_suffix(out, ".html", ".md", ".tex", ".csv", ".pdf", ".jsonl")
    for name in _NOT_IN.get(kind, ()):
        if options[name] != parser.get_default(name):
            flag = "--table" if name == "tables" else f"--{name}"
            raise TdrlError(f"A {kind} file has no place for {flag}. Give -o a folder, or a .html.")
    if kind == ".jsonl":
        return _summarize(options["runs"], options["metrics"], out)

    with importing():
        from tdrl.results.formats import as_markdown
        from tdrl.results.report import Report

    report = Report(**options)
    written = report.save(out)
    for title in ("Scores", "Across envs") if kind in ("", ".html") else ():
        if table := report.tables.get(title):
            rest = len(table[_MAX_PRINTED_ROWS + 1 :])
            print(as_markdown(table[: _MAX_PRINTED_ROWS + 1]))
            print(f"and {rest} more rows\n" if rest else "")
    others = f", and {len(written) - 1} more files in {out}"
    print(f"Wrote {' and '.join(map(str, written))}" if kind else f"Wrote {written[0]}{others}")


def _summarize(runs: list[str], metrics: list[str], out: Path) -> None:
    with importing():
        from tdrl.results.experiments import without_copies
        from tdrl.results.runs import require_metrics
        from tdrl.results.summaries import read_runs, write_summary

    found = without_copies(read_runs(runs))
    write_summary(found, _with_folder(out), require_metrics(found, metrics))
    print(f"Wrote {out}")


def _add_curve_arguments(parser: Parser, of_metrics: str) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help=_RUNS_OR_SUMMARY)
    parser.add_argument("--x", choices=("frames", "minutes"), default="frames")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY"}
    parser.add_argument("--metrics", "--metric", help=of_metrics, **several)


def export_command(arguments: list[str]) -> None:
    """Run `tdrl export`, which writes a policy for use without tdrl."""
    parser = Parser(prog="tdrl export", description="Write a policy for use without tdrl.")
    parser.add_argument("run", metavar="RUN", help="a run, or a policy file in one")
    parser.add_argument("--best", action="store_true", help=_BEST)
    parser.add_argument("--format", choices=_EXPORTS, help="(default: by --out, or onnx)")
    parser.add_argument("-o", "--out", type=Path, help="(default: RUN/policy.onnx, .pt2 or .c)")
    options = parser.parse_args(arguments)
    suffixes = [_EXPORTS[options.format]] if options.format else list(_EXPORTS.values())

    with importing():
        from tdrl.results.exporting import export_policy
        from tdrl.results.runs import Result, RunWithPolicy

    given = Path(options.run).expanduser()
    run = RunWithPolicy(given) if given.is_file() else Result(given)
    source = given if given.is_file() else given / ("best" if options.best else "policy")
    path = options.out or source.with_suffix(suffixes[0])
    _check_suffix(path, *suffixes)
    interface = export_policy(run.policy(best=options.best), _with_folder(path))
    if "functions" in interface:
        print(f"Wrote {path} and {path.with_suffix('.h')}")
        print(*(f"  {function};" for function in interface["functions"]), sep="\n")
        weights, stack = interface["weight_bytes"], interface["stack_bytes"]
        print(f"The weights take {weights:,} bytes of flash, and a step {stack:,} of stack.")
    else:
        print(f"Wrote {path}")
        print(*(f"  in   {name}: {kind}" for name, kind in interface["inputs"].items()), sep="\n")
        print(*(f"  out  {name}" for name in interface["outputs"]), sep="\n")
    if (repeat := interface["action_repeat"]) > 1:
        print(f"Repeat each action for {repeat} frames, as in training.")
    if period := interface["period"]:
        print(f"Choose an action every {period * repeat:g} s, as in training.")


def _check_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise TdrlError(f"--out must end in {' or '.join(suffixes)}, and {path} does not.")


def _with_folder(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TdrlError(f"Cannot write {path}: {error.strerror}.") from error
    return path
