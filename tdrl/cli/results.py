"""`tdrl plot`, `report` and `export`."""

from pathlib import Path
from typing import Any

from tdrl.cli.reporting import Parser
from tdrl.errors import TdrlError
from tdrl.global_state import importing

RUNS = "a run, a folder of runs, or a policy file in a run"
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
BEST = "the policy that did best in training's evaluations, not the last"


def plot_command(arguments: list[str]) -> None:
    """Run `tdrl plot`, which draws the learning curves of runs."""
    parser = Parser(prog="tdrl plot", description="Plot means over seeds, with 95% intervals.")
    _add_curve_arguments(parser, "keys of metrics.jsonl (default: return cost)")
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("curves.png"), help="PNG, SVG or PDF"
    )
    options = parser.parse_args(arguments)
    check_suffix(options.out, ".png", ".svg", ".pdf")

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
        save_picture(figure, with_folder(options.out))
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
        check_suffix(out, ".html", ".md", ".tex", ".csv", ".pdf", ".jsonl")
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
    write_summary(found, with_folder(out), require_metrics(found, metrics))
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
    parser.add_argument("--best", action="store_true", help=BEST)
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
    check_suffix(path, *suffixes)
    interface = export_policy(run.policy(best=options.best), with_folder(path))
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


def check_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise TdrlError(f"--out must end in {' or '.join(suffixes)}, and {path} does not.")


def with_folder(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TdrlError(f"Cannot write {path}: {error.strerror}.") from error
    return path
