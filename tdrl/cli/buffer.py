"""`tdrl buffer`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tdrl.cli.reporting import Parser

if TYPE_CHECKING:
    from tdrl.buffers import EpisodicBuffer


def buffer_command(arguments: list[str]) -> None:
    """Run `tdrl buffer info`, `merge`, `export` or `import`."""
    options = _parser().parse_args(arguments)

    from tdrl.buffers import EpisodicBuffer, merge_buffers
    from tdrl.pipelines.minari import export_minari, import_minari

    if options.action == "info":
        buffer = EpisodicBuffer.open(options.buffer)
        buffer.verify()
        print(_describe(buffer))
    elif options.action == "merge":
        print(
            _describe(merge_buffers(options.buffers, options.out, options.capacity, options.accept))
        )
    elif options.action == "export":
        print(f"Exported to {export_minari(options.buffer, options.dataset, options.env)}")
    else:
        print(_describe(import_minari(options.dataset, options.out, options.env)))


def _parser() -> argparse.ArgumentParser:
    parser = Parser("tdrl buffer", description="A BUFFER may also be a run's folder.")
    actions = parser.add_subparsers(dest="action", required=True)

    info = actions.add_parser("info", help="check a buffer and describe it")
    info.add_argument("buffer", metavar="BUFFER", type=Path)

    merge = actions.add_parser("merge", help="copy buffers into a new one")
    merge.add_argument("buffers", metavar="BUFFER", type=Path, nargs="+")
    merge.add_argument("-o", "--out", type=Path, required=True, help="a new folder")
    merge.add_argument("--capacity", type=_count, help="in steps; by default, room for all")
    merge.add_argument(
        "--accept", nargs="+", action="extend", default=[], help="what they may differ in"
    )

    export = actions.add_parser("export", help="write a buffer as a local Minari dataset")
    export.add_argument("buffer", metavar="BUFFER", type=Path)
    export.add_argument("dataset", metavar="DATASET", help="a new id, such as walker/sac-v0")
    export.add_argument(
        "--env", help="the env whose action space to record; by default the buffer's"
    )

    load = actions.add_parser("import", help="read a local Minari dataset into a new buffer")
    load.add_argument("dataset", metavar="DATASET", help="its id or its folder")
    load.add_argument("out", metavar="BUFFER", type=Path, help="a new folder")
    load.add_argument("--env", help="the env's name to record; by default the dataset's")
    return parser


def _count(text: str) -> int:
    from tdrl.cli.values import as_count

    if not as_count(text).isdigit() or int(as_count(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(as_count(text))


def _describe(buffer: "EpisodicBuffer") -> str:
    episodes = buffer.episodes()
    finished = buffer.episodes(finished_only=True)
    size = sum(file.stat().st_size for file in buffer.path.glob("*.bin"))
    lines = {
        "buffer": buffer.path,
        "env": buffer.origin,
        "steps": f"{len(buffer):,} of {buffer.capacity:,}",
        "episodes": f"{len(episodes):,}, of which {len(episodes) - len(finished)} unfinished",
    }
    for name, values in (("length", finished.lengths), ("return", finished.returns)):
        if len(values):
            lines[name] = f"mean {values.mean():.6g}, from {values.min():.6g} to {values.max():.6g}"
    lines["fields"] = (
        ", ".join(f"{'.'.join(f.key)} {f.describe()}" for f in buffer.fields) or "none"
    )
    lines["on disk"] = f"{size / 1e6:,.1f} MB"
    text = (f"{name:10}{value}" for name, value in lines.items())
    # Names come from a file, and must not steer the terminal.
    return "\n".join(
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in text
    )
