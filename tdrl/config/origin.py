"""What code made a run: its config class, its wiring and its networks, where they are a user's."""

import hashlib
import inspect
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tdrl.errors import TdrlError, log, printable


@dataclass(frozen=True)
class Code:
    """A class or a script of the user's.

    Attributes:
        name: `module:Class`, or a script's name without its suffix.
        file: Its absolute path. Code from a notebook, or from site-packages, has none.
        digest: A hash of that file, by which it is known after it was moved.
    """

    name: str
    file: str | None = None
    digest: str | None = None

    @classmethod
    def of_script(cls, file: str | Path | None) -> Self:
        """Describe the script at a path, or with None an interactive session."""
        if file is None:
            return cls("interactive")
        path, digest = Path(file).resolve(), None
        with suppress(OSError):
            digest = hashlib.sha256(path.read_bytes().replace(b"\r", b"")).hexdigest()[:16]
        return cls(path.stem, str(path), digest)

    @classmethod
    def of_class(cls, kind: type) -> "Code | None":
        """Describe a class, or return None if it is one of tdrl's."""
        if is_ours(kind.__module__):
            return None
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        code = replace(cls.of_script(file), name=f"{kind.__module__}:{kind.__qualname__}")
        installed = {"site-packages", "dist-packages"} & set(Path(file or "").parts)
        return replace(code, file=None) if installed else code

    @property
    def place(self) -> str:
        """Its file with the folder above, or else its module: what tells it from a namesake."""
        return "/".join(Path(self.file).parts[-2:]) if self.file else self.name.partition(":")[0]

    def matches(self, other: "Code") -> bool:
        """Tell whether both are one piece of code, which may have been either edited or moved."""
        if self.name.partition(":")[2] != other.name.partition(":")[2]:
            return False
        if self.digest and self.digest == other.digest:
            return True
        return self.file == other.file if self.file and other.file else self.name == other.name

    def may_have_become(self, other: "Code") -> bool:
        """Tell whether it `matches`, or its file is gone and may have been moved and edited."""
        if self.file is None and ":" not in self.name:  # a notebook's cells can be pasted anywhere
            return True
        gone = self.file is None or not Path(self.file).exists()
        short = (code.name.removeprefix("__main__") for code in (self, other))
        return self.matches(other) or (gone and len(set(short)) == 1)


@dataclass(frozen=True)
class Origin:
    """The user's part in a run. It is empty for a built-in algorithm that `train` has wired.

    Attributes:
        config: The config class.
        wiring: The script that built the parts inside a `Run` of its own.
        networks: The class names of the modules that were given to `train`, by their role.
        launcher: Python's arguments that start the script, if it takes flags through `launch`.
    """

    config: Code | None = None
    wiring: Code | None = None
    networks: dict[str, str] = field(default_factory=dict)
    launcher: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.config or self.wiring or self.networks)

    def __str__(self) -> str:
        config, wiring = self.config, self.wiring
        parts = [config.name + f" in {config.file}" * bool(config.file)] if config else []
        parts += [f"the wiring in {wiring.file or 'an interactive session'}"] if wiring else []
        parts += [f"its own {role}, a {name}" for role, name in self.networks.items()]
        return printable(" with ".join(parts)) or "tdrl's own code"

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Read what `dataclasses.asdict` has made of an origin, or else raise ValueError."""
        try:
            config, wiring = (data[key] and Code(**data[key]) for key in ("config", "wiring"))
            origin = cls(config, wiring, dict(data["networks"]), tuple(data["launcher"]))
            texts = [*origin.launcher, *origin.networks.values()]
            for code in filter(None, (config, wiring)):
                texts += [code.name, code.file or "", code.digest or ""]
            if "\0" in "".join(texts):
                raise TypeError("a path holds a null character")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"its made_by is unreadable ({error!r:.100})") from error
        return origin

    @property
    def codes(self) -> list[Code]:
        """The config class and the wiring, as far as they are the user's."""
        return [code for code in (self.config, self.wiring) if code]

    def matches(self, other: "Origin") -> bool:
        """Tell whether two runs are of the same code, so that they can be seeds of one result."""
        pairs = (self.config, other.config), (self.wiring, other.wiring)
        same = (
            ours.matches(theirs) if ours and theirs else ours == theirs for ours, theirs in pairs
        )
        return all(same) and self.networks == other.networks

    def without_paths(self) -> Self:
        """Return a copy to publish. A hash stands for the folders above each file's own."""

        def hidden(code: Code | None) -> Code | None:
            if code is None or code.file is None or code.file.startswith("#"):
                return code
            above = hashlib.sha256(code.file.encode(errors="replace")).hexdigest()[:8]
            return replace(code, file=f"#{above}/{code.place}")

        return replace(self, config=hidden(self.config), wiring=hidden(self.wiring), launcher=())

    def title(self, algorithm: str) -> str:
        """Return the name under which a run of `algorithm` with this origin is reported."""
        name = self.wiring.name if self.wiring and not self.config else algorithm
        return " with ".join([name, *dict.fromkeys(self.networks.values())])


class OtherCodeError(TdrlError):
    """A run cannot go on with the code at hand, because other code made it.

    Attributes:
        program: The words before the flags of the command that resumes it. They are empty where
            only a call from Python can.
    """

    def __init__(self, message: str, program: list[str] | None = None) -> None:
        super().__init__(message)
        self.program = program or []

    @classmethod
    def about(cls, folder: Path, origin: Origin, algorithm: str) -> Self:
        """Make the error that says how the run or group in `folder` can be resumed."""
        made, program = f"{folder} was made by {origin}", _program(origin, folder, algorithm)
        if program:
            command = printable(shlex.join([*program, "--resume", str(folder)]))
            return cls(f"{made}, and only that code resumes it:\n  {command}", program)
        config = f"from_run({str(folder)!r})"
        call = f"Run(Config.{config})" if origin.wiring else f"train(Config.{config}, ...)"
        return cls(f"{made}. Resume it from that code, where Config is its config class: {call}")


_PRESENT: ContextVar[Origin | None] = ContextVar("origin", default=None)


def present_origin(kind: type | None = None) -> Origin:
    """Return what is known of the code that is running, with `kind` as its config class."""
    origin = _PRESENT.get()
    origin = Origin() if origin is None else origin
    return origin if kind is None else replace(origin, config=Code.of_class(kind))


@contextmanager
def noting(**parts: Any) -> Iterator[None]:
    """Add to what `present_origin` returns, for as long as the context lasts."""
    before = _PRESENT.get()
    _PRESENT.set(replace(present_origin(), **parts))
    try:
        yield
    finally:
        _PRESENT.set(before)


@contextmanager
def opening_run(kind: type) -> Iterator[None]:
    """Note the code of a run that is being opened. The wiring is that of whoever opens it."""
    frame, wiring = inspect.currentframe(), None
    while frame and (module := frame.f_globals.get("__name__", "")) != "tdrl.pipelines":
        if not is_ours(module) and module != "contextlib":
            script = sys.argv[0] if present_origin().launcher else frame.f_globals.get("__file__")
            wiring = Code.of_script(None if script == "<stdin>" else script)
            break
        frame = frame.f_back
    with noting(config=Code.of_class(kind), wiring=wiring):
        yield


def require_same_code(folder: Path, stored: Origin, present: Origin, algorithm: str) -> None:
    """Refuse to resume a run with other code than made it.

    One change is let through: from Python, a `Run` may take over a run that `train` had wired.
    """
    taken_over = not stored.wiring and not present.launcher
    fits = _follows(stored.config, present.config)
    fits &= taken_over or _follows(stored.wiring, present.wiring)
    fits &= stored.networks.keys() == present.networks.keys() or bool(taken_over and present.wiring)
    if not fits:
        raise OtherCodeError.about(folder, stored, algorithm)


def tell_changes(folder: Path, stored: Origin, present: Origin) -> None:
    """Warn if a run goes on with code that is not, to the letter, what made it."""
    digests = [{code.digest for code in origin.codes} for origin in (stored, present)]
    if digests[0] == digests[1] and stored.networks == present.networks:
        return
    if stored.matches(present):
        log.warning(f"The code of {folder} has been edited since it last ran: {present}.")
    else:
        log.warning(f"{folder} was made by {stored}, and goes on with {present}.")


def is_ours(module: str) -> bool:
    """Tell whether a module is part of tdrl."""
    return module.partition(".")[0] == "tdrl"


def python_program() -> str:
    """Return the interpreter as the user has called it."""
    return sys.orig_argv[0] if sys.orig_argv else "python"


def tdrl_program() -> list[str]:
    """Return the words that start tdrl, in the way that the user has started it."""
    return ["tdrl"] if Path(sys.argv[0]).stem == "tdrl" else [python_program(), "-m", "tdrl"]


def _follows(stored: Code | None, present: Code | None) -> bool:
    return stored.may_have_become(present) if stored and present else stored == present


def _program(origin: Origin, folder: Path, algorithm: str) -> list[str]:
    """The command that runs the origin's code, if there is one. Nothing is imported to find it."""
    config = origin.config
    by_name = config is None or not config.name.startswith("__main__:")
    if origin.launcher and (origin.wiring or origin.networks or not by_name):
        *options, script = origin.launcher
        return [python_program(), *options, script if options else _found(script, folder)]
    if origin.wiring or origin.networks or (config and "<locals>" in config.name):
        return []
    if config is None:
        return [*tdrl_program(), "train", algorithm]
    module, _, name = config.name.partition(":")
    if config.file and not (by_name and _is_on_path(module, Path(config.file))):
        module = _found(config.file, folder)
    return [] if module == "__main__" else [*tdrl_program(), "train", f"{module}:{name}"]


def _found(file: str, folder: Path) -> str:
    """The file; or if it is gone, the copy that the run or one of the group's runs has kept."""
    copies = (place / "source" / Path(file).name for place in (folder, *folder.glob("*/")))
    return str(next((path for path in (Path(file), *copies) if path.is_file()), file))


def _is_on_path(module: str, file: Path) -> bool:
    bases = (Path(place, *module.split(".")).resolve() for place in ("", *sys.path))
    return file.is_file() and any(file in (Path(f"{b}.py"), b / "__init__.py") for b in bases)
