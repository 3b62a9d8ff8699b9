"""What of the user's made a run: its config class, its script and its networks."""

import hashlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tdrl.errors import printable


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
        if file is None or file == "<stdin>":
            return cls("interactive")
        path = Path(file).resolve()
        return cls(path.stem, str(path), digest_of([path]) if path.is_file() else None)

    @classmethod
    def of_class(cls, kind: type) -> "Code | None":
        """Describe a class, or return None if it is one of tdrl's."""
        if is_ours(kind.__module__):
            return None
        file = file_of(kind.__module__)
        code = replace(cls.of_script(file), name=f"{kind.__module__}:{kind.__qualname__}")
        return replace(code, file=None) if is_installed(file or "") else code

    @property
    def place(self) -> str:
        """Its file with the folder above, or else its module: what tells it from a namesake."""
        return "/".join(Path(self.file).parts[-2:]) if self.file else self.name.partition(":")[0]

    def matches(self, present: "Code") -> bool:
        """Tell whether `present` is this stored code, which may have been moved or edited."""
        if self.file is None and ":" not in self.name:  # a notebook's cells can be pasted anywhere
            return True
        if self.name.partition(":")[2] != present.name.partition(":")[2]:
            return False
        if self.digest and self.digest == present.digest:
            return True
        if self.file and present.file and Path(self.file).exists():
            return self.file == present.file
        return self.name == present.name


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
        parts = []
        if config := self.config:
            parts.append(f"{config.name} in {config.file}" if config.file else config.name)
        if self.wiring:
            parts.append(self.wiring.file or "an interactive session")
        parts += [f"its own {role}, a {name}" for role, name in self.networks.items()]
        return printable(" with ".join(parts)) or "tdrl's own code"

    @classmethod
    def of_script(cls, kind: type, launcher: tuple[str, ...]) -> Self:
        """Return the origin of a run whose parts the running script builds itself."""
        script = launcher[0] if len(launcher) == 1 else file_of("__main__")
        return cls(Code.of_class(kind), Code.of_script(script), launcher=launcher)

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Read what `dataclasses.asdict` has made of an origin, or else raise ValueError."""
        try:
            config, wiring = (data[key] and Code(**data[key]) for key in ("config", "wiring"))
            origin = cls(config, wiring, dict(data["networks"]), tuple(data["launcher"]))
            texts = [*origin.launcher, *origin.networks.values()]
            for code in origin.codes:
                texts += [code.name, code.file or "", code.digest or ""]
            if "\0" in "".join(texts):
                raise TypeError("a path holds a null character")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"its made_by is unreadable ({error!r:.100})") from error
        return origin

    @property
    def codes(self) -> list[Code]:
        """The config class and the script, as far as they are the user's."""
        return [code for code in (self.config, self.wiring) if code]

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


def digest_of(files: Iterable[str | Path]) -> str:
    """Return a hash of what some files hold, whatever their names, order and line ends."""
    contents = set()
    for file in files:
        with suppress(OSError):
            contents.add(Path(file).read_bytes().replace(b"\r", b""))
    return hashlib.sha256(b"\0".join(sorted(contents))).hexdigest()[:16]


def file_of(module: str) -> str | None:
    """Return the file of a module that has been imported, if it has one."""
    # Not by getattr, which makes a lazy module load.
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def is_installed(file: str) -> bool:
    """Tell whether a file is part of an installed package."""
    return "site-packages" in file or "dist-packages" in file


def is_ours(module: str) -> bool:
    """Tell whether a module is part of tdrl."""
    return module.partition(".")[0] == "tdrl"
