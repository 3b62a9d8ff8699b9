"""A run goes on only with the code that made it. A refusal gives the command that does."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdrl.config.origin import Code, Origin
from tdrl.config.own_code import own_files
from tdrl.config.record import RECORD_KEYS, origin_of, restart_hint, started_by
from tdrl.config.settings import settings_of
from tdrl.errors import TdrlError, log, printable


class OtherCodeError(TdrlError):
    """A run cannot go on with the code at hand, because other code made it.

    Args:
        document: The config.json of the run in `folder`, or the group.json of the group there.
        flags: Those of the command that resumes it. By default, only `--resume`.
    """

    def __init__(self, folder: Path, document: dict[str, Any], flags: Sequence[str] = ()) -> None:
        super().__init__(folder, document, flags)
        self.folder, self.document, self.flags = folder, document, flags

    def __str__(self) -> str:
        folder, algorithm = self.folder, self.document["algorithm"]
        origin, flags = origin_of(folder, self.document), self.flags or ["--resume", str(folder)]
        lines = [f"{folder} was made by {origin}, and only that code resumes it:"]
        verb = "tune" if "runs" in self.document and "search" in self.document else "train"
        if program := _program(origin, folder, algorithm, verb):
            lines.append(f"  {shlex.join([*program, *flags])}")
        else:
            config = f"Config.from_run({str(folder)!r})"
            call = f"Run({config})" if origin.wiring else f"train({config}, ...)"
            lines.append(f"  {call}, where Config is its config class")
        if origin and self.document["version"] == 1:
            lines.append(f"If that script trains plain {algorithm}, you can also name that:")
            lines.append(f"  {shlex.join([*tdrl_program(), 'train', algorithm, *flags])}")
        return "\n".join(map(printable, lines))


def require_class(folder: Path, document: dict[str, Any], kind: Any) -> None:
    """Refuse a config class that is not that of a stored run or group, or lacks a setting of it."""
    algorithm, stored, own = document["algorithm"], origin_of(folder, document), Code.of_class(kind)
    is_group, is_recorded = document["format"] == "tdrl group", document["version"] > 1
    # In version 1, a subclass went by the name of its base.
    names = [getattr(base, "algorithm", "") for base in ([kind] if is_recorded else kind.__mro__)]
    if not stored.config and algorithm not in names:
        if own or stored:
            raise OtherCodeError(folder, document)
        raise TdrlError(
            f"{folder} is a {'group' if is_group else 'run'} of {algorithm}, not of "
            f"{kind.algorithm}. {restart_hint(folder)}".strip()
        )
    if is_recorded and not _matches(stored.config, own):
        raise OtherCodeError(folder, document)
    settings = document["settings"].keys() if is_group else document.keys() - RECORD_KEYS
    if unknown := sorted(settings - {"algorithm", *settings_of(kind)}):
        script = started_by(document)
        raise TdrlError(
            printable(
                f"{folder} has settings that {kind.algorithm} lacks: {', '.join(unknown):.200}. "
                "Resume it with the config class and the version of tdrl that made it"
                + (f", in {script}." if script else ".")
            )
        )


def resumed_origin(folder: Path, document: dict[str, Any], present: Origin) -> Origin:
    """Return the origin with which a run or group goes on, or refuse other code than made it.

    From Python, a `Run` may take over a run that `train` had wired. A script that was imported
    counts as that script. Version 1 has no record to compare with.
    """
    if document["version"] == 1:
        return present
    stored, is_from_python = origin_of(folder, document), present.wiring and not present.launcher
    if is_from_python and stored.wiring and stored.wiring.file:
        imported = filter(stored.wiring.matches, map(Code.of_script, own_files()))
        if script := next(imported, None):
            present = replace(present, wiring=script, launcher=stored.launcher)
    takes_over = is_from_python and not stored.wiring
    has_same_networks = stored.networks.keys() == present.networks.keys()
    has_same_parts = has_same_networks and _matches(stored.wiring, present.wiring)
    if not (_matches(stored.config, present.config) and (has_same_parts or takes_over)):
        raise OtherCodeError(folder, document)
    return present


def warn_code_changed(
    folder: Path, document: dict[str, Any], present: Origin, imports: Sequence[str] = ()
) -> None:
    """Warn if a run goes on with code that is not, to the letter, what made it."""
    stored = origin_of(folder, document)
    before, now = ({code.digest for code in origin.codes} for origin in (stored, present))
    if before == now and stored.networks == present.networks:
        script = started_by(document) if document["version"] == 1 else None
        if script and not (folder / "source" / Path(script).name).exists():
            log.warning(printable(f"{folder} was started by {script}. It goes on with {present}."))
        last = document.get("own_code", {}).get("imports", [])[-1:]
        if last and imports and last != list(imports):
            log.warning(
                f"Since {folder} last ran, its env's module or another of yours has been edited, "
                "or others are imported. If the task has changed, start a new run with --init."
            )
    elif str(stored) == str(present):
        log.warning(f"The code of {folder} has been edited since it last ran: {present}.")
    else:
        log.warning(f"{folder} was made by {stored}, and goes on with {present}.")


def python_program() -> str:
    """Return the interpreter as the user has called it."""
    return sys.orig_argv[0] if sys.orig_argv else "python"


def tdrl_program() -> list[str]:
    """Return the words that start tdrl, in the way that the user has started it."""
    return ["tdrl"] if Path(sys.argv[0]).stem == "tdrl" else [python_program(), "-m", "tdrl"]


def _matches(stored: Code | None, present: Code | None) -> bool:
    return stored.matches(present) if stored and present else stored == present


def _program(origin: Origin, folder: Path, algorithm: str, verb: str) -> list[str]:
    """The command that runs the origin's code, if there is one. Nothing is imported to find it."""
    config = origin.config
    by_name = config is None or not config.name.startswith("__main__:")
    if origin.launcher and (origin.wiring or origin.networks or not by_name):
        *options, script = origin.launcher
        return [python_program(), *options, script if options else _file_or_copy(script, folder)]
    if origin.wiring or origin.networks or (config and "<locals>" in config.name):
        return []
    if config is None:
        return [*tdrl_program(), verb, algorithm]
    module, _, name = config.name.partition(":")
    if config.file and not (by_name and _is_on_path(module, Path(config.file))):
        module = _file_or_copy(config.file, folder)
    return [] if module == "__main__" else [*tdrl_program(), verb, f"{module}:{name}"]


def _file_or_copy(file: str, folder: Path) -> str:
    """The file; or if it is gone, the copy that the run or one of the group's runs has kept."""
    copies = (place / "source" / Path(file).name for place in (folder, *folder.glob("*/")))
    return str(next((path for path in (Path(file), *copies) if path.is_file()), file))


def _is_on_path(module: str, file: Path) -> bool:
    bases = (Path(place, *module.split(".")).resolve() for place in ("", *sys.path))
    return file.is_file() and any(file in (Path(f"{b}.py"), b / "__init__.py") for b in bases)
