"""`tdrl buffer`."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdrl.cli.reporting import Parser
from tdrl.cli.values import read_kwargs, read_value
from tdrl.errors import TdrlError, log, printable
from tdrl.global_state import importing

if TYPE_CHECKING:
    from tdrl.buffers import EpisodicBuffer

_COLUMNS = {
    "observations": "what was measured before the action",
    "actions": "what was done",
    "rewards": "what the action earned",
    "next_observations": "what was measured after it; if absent, the next row's",
    "terminals": "true where the task ended with that step",
    "timeouts": "true where the episode was cut off after it",
    "episode": "a label that changes with each episode",
    "episode_starts": "true in the first row of each episode",
    "action_masks": "true for each choice that was allowed",
    "next_action_masks": "likewise, after the action",
    "privileged": "what only critics see",
    "next_privileged": "likewise, after the action",
    "costs": "what the action cost",
}
_SHOWN_DIMENSIONS = 32


def buffer_command(arguments: list[str]) -> None:
    """Run `tdrl buffer info`, `plot`, `merge`, `export` or `import`."""
    options = _parser().parse_args(arguments)

    with importing():
        from tdrl.buffers import merge_buffers
        from tdrl.buffers.transfer import open_all

    if options.action == "info":
        print(_describe(*open_all(options.buffer)))
    elif options.action == "plot":
        _plot(options.buffer, options.out)
        print(f"Wrote {options.out}")
    elif options.action == "merge":
        merged = merge_buffers(options.buffers, options.out, options.capacity, options.accept)
        print(_describe(merged))
    elif options.action == "export":
        print(f"Exported to {_export(options)}")
    else:
        print(_describe(_import(options)))


def _plot(path: Path, out: Path) -> None:
    from tdrl.buffers import merge_buffers, plot_episodes
    from tdrl.buffers.scratch import scratch_beside
    from tdrl.buffers.transfer import open_all

    buffer, *others = open_all(path)
    with ExitStack() as cleanup:
        if others:  # a run has a buffer for each rank
            buffer = merge_buffers([path], cleanup.enter_context(scratch_beside(out)) / "all")
        plot_episodes(buffer.episodes(), out, f"{path} ({buffer.origin!s:.100})")


def _export(options: argparse.Namespace) -> Path:
    from tdrl.datasets.logs import export_log, is_log
    from tdrl.datasets.minari import export_minari

    if not is_log(options.dataset):
        return export_minari(options.buffer, options.dataset, options.env)
    if options.env:
        raise TdrlError("--env is for Minari datasets. A file gets the buffer's own origin.")
    return export_log(options.buffer, options.dataset)


def _import(options: argparse.Namespace) -> "EpisodicBuffer":
    from tdrl.datasets.logs import import_log, is_log
    from tdrl.datasets.minari import import_minari

    given = {name: value for name, value in vars(options).items() if value is not None}
    recorded = ("env", "max_episode_steps", "action_repeat", "reset_cost")
    origin: dict[str, Any] = {name: given.get(name) for name in recorded}
    origin["env_kwargs"] = read_kwargs(options.env_kwargs) or None
    names = ("action_low", "action_high", "choices", "decimal_comma")
    reading = {name: given[name] for name in names if name in given}
    columns = {key: given[key] for key in _COLUMNS if key in given}
    if is_log(options.dataset):
        with _notices():
            return import_log(options.dataset, options.out, columns=columns, **reading, **origin)
    if unfit := [*reading, *columns]:
        flag = unfit[0].replace("_", "-")
        raise TdrlError(f"--{flag} is for NPZ, HDF5 and CSV files, and {options.dataset} is none.")
    return import_minari(options.dataset, options.out, **origin)


@contextmanager
def _notices() -> Iterator[None]:
    """Show what an import has made of the file, which is logged below the level of warnings."""
    level, handler = log.level, logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _parser() -> argparse.ArgumentParser:
    parser = Parser("tdrl buffer", description="A BUFFER may also be a run's folder.")
    actions = parser.add_subparsers(dest="action", required=True)

    info = actions.add_parser("info", help="check a buffer and describe it")
    info.add_argument("buffer", metavar="BUFFER", type=Path)

    plot = actions.add_parser("plot", help="draw what a buffer holds")
    plot.add_argument("buffer", metavar="BUFFER", type=Path)
    plot.add_argument("-o", "--out", type=Path, default=Path("buffer.png"), help="PNG, SVG or PDF")

    merge = actions.add_parser("merge", help="copy buffers into a new one")
    merge.add_argument("buffers", metavar="BUFFER", type=Path, nargs="+")
    merge.add_argument("-o", "--out", type=Path, required=True, help="a new folder")
    merge.add_argument("--capacity", type=_count, help="in steps; by default, room for all")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    merge.add_argument("--accept", default=[], help="what their origins may differ in", **several)

    export = actions.add_parser("export", help="write a buffer as a file or a Minari dataset")
    export.add_argument("buffer", metavar="BUFFER", type=Path)
    export.add_argument(
        "dataset", metavar="FILE", help="a new .npz, .h5 or .csv, or a Minari id: walker/sac-v0"
    )
    export.add_argument("--env", help="for Minari, the env to record; by default the buffer's")

    load = actions.add_parser("import", help="read a file or a Minari dataset into a new buffer")
    load.add_argument("dataset", metavar="FILE", help=".npz, .h5 or .csv; or a Minari id or folder")
    load.add_argument("out", metavar="BUFFER", type=Path, help="a new folder")
    group = load.add_argument_group("columns", "Titles, where * is any text, or an array's name.")
    for key, meaning in _COLUMNS.items():
        flags = dict.fromkeys(f"--{name.replace('_', '-')}" for name in (key, key.rstrip("s")))
        group.add_argument(*flags, metavar="NAME", help=meaning, **several)
    group.add_argument(
        "--no-rewards", dest="rewards", action="store_const", const=[], help="set them all to 0"
    )
    whole: dict[str, Any] = {"dest": "episode", "action": "store_const", "const": []}
    group.add_argument("--one-episode", help="no column marks episodes", **whole)
    group.add_argument("--decimal-comma", action="store_true", default=None, help="as in 0,5")
    group = load.add_argument_group("actions", "By default the env's, or else the file's range.")
    for flag in ("--action-low", "--action-high"):
        number = partial(read_value, flag, float)
        group.add_argument(flag, metavar="X", type=number, nargs="+", help="for all, or for each")
    group.add_argument("--choices", metavar="N", type=_count, help="of a discrete action")
    group = load.add_argument_group("origin", "What to record; by default, what the file does.")
    group.add_argument("--env")
    group.add_argument("--env-kwargs", metavar="KEY=VALUE", default=[], **several)
    group.add_argument("--max-episode-steps", metavar="N", type=_count)
    group.add_argument("--action-repeat", metavar="N", type=_count)
    group.add_argument("--reset-cost", metavar="X", type=partial(read_value, "--reset-cost", float))
    return parser


def _count(text: str) -> int:
    with suppress(TdrlError):
        if (count := int(read_value("", int, text))) >= 1:
            return count
    raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")


def _describe(*buffers: "EpisodicBuffer") -> str:
    """Describe a buffer, or a run's ranks' as one. Reading the ranges also checks every episode."""
    import numpy as np

    from tdrl.buffers.overview import ranges

    buffer, episodes = buffers[0], [each.episodes() for each in buffers]
    finished = np.concatenate([each.finished for each in episodes])
    size = sum(file.stat().st_size for each in buffers for file in each.path.glob("*.bin"))
    lines = {
        "buffer": ", ".join(str(each.path) for each in buffers),
        "env": buffer.origin,
        "steps": f"{sum(map(len, buffers)):,} of {sum(each.capacity for each in buffers):,}",
        "episodes": f"{len(finished):,}, of which {(~finished).sum()} unfinished",
    }
    for name in ("length", "return"):
        values = np.concatenate([getattr(each, f"{name}s") for each in episodes])[finished]
        if len(values):
            lines[name] = f"mean {values.mean():.6g}, from {values.min():.6g} to {values.max():.6g}"
    fields = [f"{'.'.join(field.key)} {field.describe()}" for field in buffer.fields]
    lines["fields"] = ", ".join(fields) or "none"
    lines["on disk"] = f"{size / 1e6:,.1f} MB"
    text = [f"{name:10}{value}" for name, value in lines.items()]
    for name, (low, high) in ranges(*episodes).items():
        spans = {f"{name}[{i}]": pair for i, pair in enumerate(zip(low, high, strict=True))}
        if not 1 < len(low) <= _SHOWN_DIMENSIONS:
            spans = {name: (low.min(), high.max())}
        text += [f"  {label:17}from {a:.6g} to {b:.6g}" for label, (a, b) in spans.items()]
    return "\n".join(map(printable, text))  # names come from a file
