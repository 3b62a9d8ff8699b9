"""`tdrl train`, and the same command line for scripts."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tdrl.algorithms import registry
from tdrl.cli.flags import words_after
from tdrl.cli.help import help_text
from tdrl.cli.reporting import short_errors
from tdrl.cli.settings import class_in_files, make_config, read_settings
from tdrl.config.origin import Origin
from tdrl.config.record import GROUP_FILE, read_config
from tdrl.config.same_code import OtherCodeError, python_program, tdrl_program
from tdrl.errors import TdrlError, log
from tdrl.groups import default_jobs, new_group, read_group, resumed_group, run_group
from tdrl.pipelines import train
from tdrl.training import Interrupted, RunConfig
from tdrl.training.setup import set_up

Config = TypeVar("Config")
_HELP = {"-h", "--help"}


def launch(kind: type[Config], main: Callable[[Config], object], **defaults: Any) -> None:
    """Call `main` with a dataclass made from the script's flags, and report errors briefly.

    Args:
        kind: Any dataclass. A `RunConfig` also gets `--config`, `--resume`, `--seeds` and `--jobs`.
        main: `tdrl.train`, or a function that builds the parts itself inside a `Run`.
        **defaults: They replace the class's defaults and its presets' values.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    module = ("-m", spec.name) if spec and spec.origin == sys.argv[0] else None
    words = [python_program(), *(module or sys.argv[:1])]
    launcher = module or (str(Path(sys.argv[0]).absolute()),)
    with short_errors():
        _Command(kind, main, words, defaults, launcher).run(sys.argv[1:])


def train_command(arguments: list[str]) -> None:
    """Run `tdrl train`. Without ALGO, the run that is resumed or the config file names it."""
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
            raise TdrlError(f"Name an algorithm: tdrl train ALGO. {choices}")
        print("usage: tdrl train ALGO [flags]", choices, sep="\n")
        print("`tdrl train ALGO --help` lists the flags.")
        return
    _Command(kind, train, [*tdrl_program(), "train", name]).run(arguments)


@dataclass(frozen=True)
class _Command:
    """`tdrl train ALGO`, or a script that has called `launch`.

    Attributes:
        words: Those before the flags, as the user has typed them.
        launcher: Python's arguments that start the script from any folder.
    """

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
            print(help_text(self.kind, shlex.join(self.words), self.defaults | preset))
            raise SystemExit(0)
        given = read_settings(self.kind, arguments, own_parts=self.main is not train)
        try:
            with _flags_in_resume_hint(arguments):
                if is_run:
                    self._train(given)
                else:
                    self.main(make_config(self.kind, given, self.defaults))
        except Interrupted as stop:
            resume = shlex.join([*self.words, "--resume", str(stop.run_dir)])
            print(f"Stopped. To continue from the last checkpoint:\n  {resume}", file=sys.stderr)
            raise SystemExit(128 + stop.signal_number) from None

    def _train(self, given: dict[str, Any]) -> None:
        seeds, jobs = given.pop("seeds", None), given.pop("jobs", None)
        envs, resume = given.pop("env", None) or (), given.get("resume")
        if any(count is not None and count < 1 for count in (seeds, jobs)):
            raise TdrlError("--seeds and --jobs must be at least 1.")
        each = [given | {"env": env} for env in envs] or [given]
        wish = self.defaults | given
        if wish.get("resume_if_exists") and (folder := wish.get("run_dir")):
            resume = folder if (Path(folder).expanduser() / GROUP_FILE).exists() else resume
        if resume and (Path(resume).expanduser() / GROUP_FILE).exists():
            path = Path(resume).expanduser()
            group = resumed_group(path, self.kind, given, self._origin(), envs, seeds)
            if given.get("print_config"):
                return _print_configs([self._config(own) for own in group.first_of_each_env()])
            config = self._config(group.settings)
        elif seeds in (None, 1) and len(envs) < 2:
            if jobs not in (None, 1):
                log.warning("--jobs has no effect on a single run. --seeds makes several.")
            self.main(self._config(each[0]))
            return
        elif resume:
            raise TdrlError(f"{resume} is one run, so it resumes without --seeds or more envs.")
        else:
            configs = [self._config(own) for own in each]
            if (config := configs[0]).print_config:
                return _print_configs(configs)
            group = new_group(configs, seeds or 1, self._plain_defaults() | given, self._origin())
        after_python = ["-m", *self.words] if self.words[0] == "tdrl" else self.words[1:]
        run_group(group, [sys.executable, *after_python], jobs or default_jobs(config))

    def _config(self, given: dict[str, Any]) -> Any:
        return make_config(self.kind, given | {"_launcher": self.launcher}, self.defaults)

    def _origin(self) -> Origin:
        """A group is the script's own, unless `tdrl train` could start its runs as well."""
        origin = Origin.of_script(self.kind, self.launcher)
        objects = self.defaults.keys() - self._plain_defaults().keys() - {"env"}
        return origin if self.main is not train or objects else replace(origin, wiring=None)

    def _plain_defaults(self) -> dict[str, Any]:
        """Those that a group stores, for the runs that start after it is resumed."""
        return {k: v for k, v in self.defaults.items() if k != "env" and _is_json(v)}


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


def _print_configs(configs: list[RunConfig]) -> None:
    for config in configs:
        with ExitStack() as cleanup:
            print(set_up(config, cleanup).table(), end="\n\n")


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False
