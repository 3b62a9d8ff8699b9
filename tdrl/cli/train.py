"""`tdrl train`, and the same command line for scripts."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tdrl.algorithms import registry
from tdrl.cli.flags import OF_THE_COMMAND, Flags, words_after
from tdrl.cli.help import help_text
from tdrl.cli.reporting import short_errors
from tdrl.cli.settings import class_in_files, make_config, read_settings
from tdrl.config.origin import Origin
from tdrl.config.record import GROUP_FILE, read_config
from tdrl.config.same_code import OtherCodeError, python_program, tdrl_program
from tdrl.config.settings import settings_of
from tdrl.errors import TdrlError
from tdrl.groups.group import read_group
from tdrl.groups.program import Program
from tdrl.groups.starting import GroupOptions, start
from tdrl.pipelines import train, train_in
from tdrl.training import Interrupted, RunConfig

Config = TypeVar("Config")
_HELP = {"-h", "--help"}


def launch(kind: type[Config], main: Callable[[Config], object], **defaults: Any) -> None:
    """Call `main` with a dataclass made from the script's flags, and report errors briefly.

    Args:
        kind: Any dataclass. A `RunConfig` also gets `--config`, `--resume` and the flags of groups.
        main: `tdrl.train`, or a function that builds the parts itself inside a `Run`.
        **defaults: They replace the class's defaults and its presets' values.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    module = ("-m", spec.name) if spec and spec.origin == sys.argv[0] else None
    words = [python_program(), *(module or sys.argv[:1])]
    launcher = module or (str(Path(sys.argv[0]).absolute()),)
    with short_errors():
        Command(kind, main, words, defaults, launcher).run(sys.argv[1:])


def train_command(arguments: list[str]) -> None:
    """Run `tdrl train`. Without ALGO, the run that is resumed or the config file names it."""
    algorithm_command(Command, "train", arguments)


def algorithm_command(command: "type[Command]", verb: str, arguments: list[str]) -> None:
    """Run `tdrl VERB [ALGO] [flags]`."""
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        kind = registry.config_class(name)
    elif kind := _implied_class(arguments):
        is_built_in = registry.ALGORITHMS.get(kind.algorithm) is kind
        name = kind.algorithm if is_built_in else f"{kind.__module__}:{kind.__qualname__}"
    else:
        names = ", ".join(registry.algorithm_names())
        choices = f"ALGO is one of: {names}; or module:Config for your own."
        if _HELP.isdisjoint(arguments):
            raise TdrlError(f"Name an algorithm: tdrl {verb} ALGO. {choices}")
        print(f"usage: tdrl {verb} ALGO [flags]", choices, sep="\n")
        print(f"`tdrl {verb} ALGO --help` lists the flags.")
        return
    command(kind, train, [*tdrl_program(), verb, name]).run(arguments)


@dataclass(frozen=True)
class Command:
    """`tdrl train ALGO`, or a script that has called `launch`.

    Attributes:
        words: Those before the flags, as the user has typed them.
        launcher: Python's arguments that start the script from any folder.
    """

    flags: ClassVar[Flags] = OF_THE_COMMAND

    kind: Any
    main: Callable[[Any], object]
    words: list[str]
    defaults: dict[str, Any] = field(default_factory=dict)
    launcher: tuple[str, ...] = ()

    def run(self, arguments: list[str]) -> None:
        """Print the help, or start what the flags ask for."""
        if is_run := issubclass(self.kind, RunConfig):
            registry.check_class(self.kind)
        if _HELP & set(arguments):
            presets = words_after(arguments, "preset")
            preset = read_settings(self.kind, ["--preset", presets[-1]]) if presets else {}
            print(help_text(self.kind, shlex.join(self.words), self.defaults | preset, self.flags))
            raise SystemExit(0)
        given = read_settings(self.kind, arguments, self.main is not train, self.flags)
        try:
            with _flags_in_resume_hint(arguments):
                if is_run:
                    self.start(given)
                else:
                    self.main(make_config(self.kind, given, self.defaults))
        except Interrupted as stop:
            resume = shlex.join([*self.words, "--resume", str(stop.run_dir)])
            print(f"Stopped. To continue from the last checkpoint:\n  {resume}", file=sys.stderr)
            raise SystemExit(128 + stop.signal_number) from None

    def start(self, given: dict[str, Any]) -> None:
        """Make the run or the group that the settings and the command's own flags describe."""
        start(self.program, given, take(GroupOptions, given))

    @property
    def program(self) -> Program:
        """What makes the runs. A group is the script's own, unless `tdrl train` could make it."""
        plain = {k: v for k, v in self.defaults.items() if k != "env" and _is_json(v)}
        origin = Origin.of_script(self.kind, self.launcher)
        if self.main is train and self.defaults.keys() <= {"env", *plain}:
            origin = replace(origin, wiring=None)
        command = [sys.executable, *(self.launcher or ("-m", "tdrl", "train", self.words[-1]))]
        wire = train_in if self.main is train else None
        return Program(self.kind, self._config, self.main, origin, command, plain, wire)

    def _config(self, given: dict[str, Any]) -> Any:
        return make_config(self.kind, given | {"_launcher": self.launcher}, self.defaults)


def take(options: Any, given: dict[str, Any]) -> Any:
    """Remove the fields of the dataclass `options` from `given`, and return one made of them."""
    return options(**{name: given.pop(name, None) for name in settings_of(options)})


def _implied_class(arguments: list[str]) -> Any:
    if not (resume := words_after(arguments, "resume")):
        return class_in_files(arguments)
    folder = Path(resume[-1]).expanduser()
    read = read_group if (folder / GROUP_FILE).exists() else read_config
    with _flags_in_resume_hint(arguments):
        return registry.stored_class(folder, read(folder))


@contextmanager
def _flags_in_resume_hint(arguments: list[str]) -> Iterator[None]:
    """Have the command in a refusal to resume keep all the flags that the user has typed."""
    try:
        yield
    except OtherCodeError as error:
        flags = arguments if words_after(arguments, "resume") else ()
        raise OtherCodeError(error.folder, error.document, flags) from None


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False
