"""The settings that every run has, and `config.json`."""

import json
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from tdrl.config.provenance import git
from tdrl.config.settings import (
    Count,
    CountOrZero,
    IfAbsent,
    OptionalCount,
    Positive,
    Presets,
    Range,
    check_ranges,
    counts,
    flag,
    values_if_absent,
)
from tdrl.envs.mujoco_setup import enable_rendering
from tdrl.envs.registry import canonical_name
from tdrl.envs.sources import name_of
from tdrl.errors import StorageError, TdrlError, without_passwords
from tdrl.files import check_format, write_atomically
from tdrl.spaces import Spaces

if TYPE_CHECKING:
    EnvName = Any  # from Python, also an env or a factory
else:
    EnvName = str | None

CONFIG_FILE = "config.json"
_FORMAT, _VERSION = "tdrl run", 1
_PACKAGES = ("tdrl", "torch", "torchrl", "tensordict", "numpy", "gymnasium", "dm-control", "mujoco")
RECORD_KEYS = ("format", "version", "packages", "git_commit", "command")
"""What config.json holds beside the algorithm and its settings."""
NO_EFFECT_ON_LEARNING = {
    *("eval_every", "eval_episodes", "checkpoint_every", "log_every", "logger", "experiment"),
    *("video", "video_every", "video_episodes", "video_seconds", "video_format"),
    *("device", "device_buffer", "threads", "learner", "run_dir", "resume"),
    *("broker", "worker_timeout", "subprocess_envs"),
}
FREE_ON_RESUME = NO_EFFECT_ON_LEARNING | {"steps", "workers"}


@dataclass(frozen=True, kw_only=True)
class RunConfig(metaclass=Presets):
    """Defaults are the `fast` preset. Steps are simulator frames, summed over envs."""

    algorithm: ClassVar[str] = "custom"
    paper: ClassVar[dict[str, Any]] = {}
    default_env: ClassVar[str] = "cartpole-swingup"

    env: EnvName = None
    """A dm_control task (cheetah-run), a Gymnasium id (Hopper-v5) or module:factory."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """KEY=VALUE arguments for the env's constructor; values are read as JSON, or else as text."""
    eval_env: EnvName = None
    """Evaluate on another env, with the same spaces and arguments."""
    subprocess_envs: bool = False
    """Step each env in a process of its own; it pays from about a millisecond a step."""
    pixels: bool = False
    """Observe rendered frames in place of the env's own observation."""
    pixel_size: Annotated[int, Range(8, 480)] = 84
    """The side of those frames."""
    frame_stack: Annotated[OptionalCount, IfAbsent(1)] = None
    """How many of the latest images the policy sees. Unset: 3 with --pixels, or else 1."""
    steps: Count = 100_000
    """Simulator frames, summed over envs and counting action repeat; updates when offline."""
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    """Determines the whole run. Alias: --start_seed."""
    preset: Literal["fast", "paper"] = "fast"
    """The defaults of all other flags: the best return per minute, or the published settings."""
    num_envs: Count = 4
    """Envs stepped together."""
    action_repeat: OptionalCount = None
    """Frames per decision. Unset, it is 1; or 2 on dm_control with the fast preset."""
    max_episode_steps: OptionalCount = None
    """Truncate episodes after this many frames."""
    reset_cost: Annotated[float | None, Range(0)] = None
    """When the task terminates, take this off the reward, reset, and go on with the episode."""
    eval_every: CountOrZero = 20_000
    """Steps between evaluations; 0 leaves only the final one."""
    eval_episodes: CountOrZero = 10
    """Episodes per evaluation; 0 skips even the final one."""
    checkpoint_every: CountOrZero = 20_000
    """Steps between checkpoints; 0 saves only when it must."""
    log_every: Count = 1_000
    """Steps between rows of metrics.jsonl."""
    logger: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where rows and videos also go. W&B logs offline with WANDB_MODE=offline, or without a key."""
    experiment: str | None = None
    """The run's group in W&B. Unset: its group's folder, or else its algorithm and env."""
    video: bool = True
    """Record the final policy, where rendering is possible."""
    video_every: CountOrZero = 0
    """Steps between further videos; 0 leaves only the final one."""
    video_episodes: Count = 1
    """Episodes per video."""
    video_seconds: Positive = 10.0
    """Of the start of each episode."""
    video_format: Literal["mp4", "gif"] = "mp4"
    """The files' format."""
    device: str = "cpu"
    """Where the networks live: cpu, cuda, cuda:1, mps."""
    threads: OptionalCount = None
    """Threads for torch. Unset: OMP_NUM_THREADS, or else 1."""
    learner: Literal["compiled", "traced", "eager"] = "compiled"
    """How updates run: traced skips the compiler, and eager suits a debugger."""
    workers: CountOrZero = 0
    """Local processes that collect, through --broker or a private RabbitMQ node."""
    broker: str | None = field(default=None, repr=False)
    """amqp[s]://user:password@host:port/vhost, where `tdrl worker` can join."""
    worker_timeout: Positive = 120.0
    """Seconds without a batch from any worker, after which the run saves and stops."""
    run_dir: str | None = None
    """A new or empty folder for the run. Unset: a new one under runs/."""
    resume: str | None = None
    """Continue the run in this folder, optionally with a larger --steps."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
            elif isinstance(value, list):
                object.__setattr__(self, name, tuple(value))
            elif isinstance(value, float) and value.is_integer() and counts(type(self), name):
                object.__setattr__(self, name, int(value))  # steps=1e6
        if isinstance(self.logger, str):
            object.__setattr__(self, "logger", (self.logger,))
        if self.distributed and not isinstance(self.env, str | None):
            raise TdrlError("Workers build their own envs, so give the env as 'module:factory'.")
        check_ranges(self)

    @property
    def frames_per_decision(self) -> int:
        return self.action_repeat or 1

    @property
    def thread_count(self) -> int:
        threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
        return self.threads or (int(threads) if threads.isdigit() else 0) or 1

    @property
    def env_name(self) -> str:
        return name_of(self.env)

    @property
    def distributed(self) -> bool:
        return bool(self.workers or self.broker)

    def env_options(self) -> dict[str, Any]:
        """For `make_env`."""
        return env_options(vars(self))

    def with_env(self) -> Self:
        """With the settings filled in that are needed to build the env."""
        if self.pixels:
            enable_rendering()  # looking a name up loads MuJoCo
        sources = self.default_env if self.env is None else self.env, self.eval_env
        env, eval_env = (canonical_name(s) if isinstance(s, str) else s for s in sources)
        return replace(
            self,
            env=env,
            eval_env=eval_env,
            frame_stack=self.frame_stack or (3 if self.pixels else 1),
            action_repeat=self.action_repeat or 1,
            threads=self.thread_count,
        )

    def with_spaces(self, spaces: Spaces) -> Self:
        """With the settings filled in that depend on the env's spaces, which it may refuse."""
        return self

    @classmethod
    def from_run(cls, run_dir: str | os.PathLike[str], /, **changes: Any) -> Self:
        """The configuration that resumes a run."""
        saved = read_config(Path(run_dir))
        if saved["algorithm"] != cls.algorithm:
            raise TdrlError(
                f"{run_dir} is a run of {saved['algorithm']}, not of {cls.algorithm}. To train "
                "another algorithm on its data, use --buffer."
            )
        known = {setting.name for setting in fields(cls)}
        settings = values_if_absent(cls) | {k: v for k, v in saved.items() if k in known}
        return cls(**{**settings, "run_dir": None, **changes, "resume": os.fspath(run_dir)})

    def check_resumes(self, run_dir: Path) -> None:
        saved = self.from_run(run_dir)
        if saved.distributed != self.distributed:
            raise TdrlError(
                f"{run_dir} was started {'with' if saved.distributed else 'without'} workers, and "
                "resuming cannot change that. To go on from its data, use --buffer."
            )
        for name in sorted(vars(self).keys() - FREE_ON_RESUME):
            ours, theirs = (json.dumps(c.as_json()[name], sort_keys=True) for c in (self, saved))
            if ours != theirs and getattr(self, name) != getattr(saved, name):
                raise TdrlError(
                    f"{run_dir} was started with {flag(name)} {getattr(saved, name)}, and resuming "
                    "cannot change that. To go on from its data with other settings, use --buffer."
                )

    def as_json(self) -> dict[str, Any]:
        """The settings without passwords, and with a label for whatever is an object."""
        envs = {n: name_of(v) for n in ("env", "eval_env") if (v := getattr(self, n)) is not None}
        settings = (
            vars(self)
            | envs
            | {"broker": self.broker and without_passwords(self.broker, one_url=True)}
        )
        plain: dict[str, Any] = json.loads(json.dumps(settings, default=name_of))
        return plain

    def write(self, run_dir: Path) -> None:
        versions = {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES}
        commit = git("rev-parse", "HEAD")
        document = {
            "format": _FORMAT,
            "version": _VERSION,
            "algorithm": self.algorithm,
            **self.as_json(),
            "packages": versions,
            "git_commit": commit and commit.decode().strip(),
            "command": [without_passwords(word, one_url=True) for word in sys.orig_argv],
        }
        write_atomically(run_dir / CONFIG_FILE, json.dumps(document, indent=2).encode())


def env_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For `make_env`, from a config's fields or from config.json."""
    return {
        "action_repeat": settings["action_repeat"] or 1,
        "max_episode_steps": settings["max_episode_steps"],
        "reset_cost": settings.get("reset_cost"),
        "kwargs": settings.get("env_kwargs"),
        "pixels": settings["pixel_size"] if settings.get("pixels") else None,
        "frame_stack": settings.get("frame_stack") or 1,
        "subprocess": settings.get("subprocess_envs", False),
    }


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / CONFIG_FILE
    if not path.is_file():
        raise StorageError(f"{run_dir} is not a run: it has no {CONFIG_FILE}.")
    try:
        return check_config(path, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error


def check_config(path: Path, document: dict[str, Any]) -> dict[str, Any]:
    check_format(path, document, _FORMAT, _VERSION)
    for key, kind in {"algorithm": str, "env": str, "steps": int, "seed": int}.items():
        if not isinstance(document.get(key), kind):
            raise StorageError(f"{path} is damaged: it has no {key}.")
    return document


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
