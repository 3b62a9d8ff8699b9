"""The settings that every run has."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args, get_type_hints

from tdrl.config import record
from tdrl.config.origin import is_ours, present_origin
from tdrl.config.own_code import own_code
from tdrl.config.presets import Presets, defaults_of
from tdrl.config.record import CONFIG_FILE as CONFIG_FILE
from tdrl.config.record import RECORD_KEYS as RECORD_KEYS
from tdrl.config.record import check_config as check_config
from tdrl.config.record import read_config
from tdrl.config.settings import (
    Count,
    CountOrZero,
    IfAbsent,
    OptionalCount,
    OptionalCountOrZero,
    Positive,
    Range,
    check_ranges,
    counts,
    flag,
    values_if_absent,
)
from tdrl.config.trust import remember, require_named, with_secrets
from tdrl.envs.evaluation import MAX_DECISIONS
from tdrl.envs.mujoco_setup import enable_rendering
from tdrl.envs.registry import canonical_name
from tdrl.envs.sources import name_of
from tdrl.errors import TdrlError, log
from tdrl.secrecy import hidden, without_passwords
from tdrl.spaces import Spaces

if TYPE_CHECKING:
    EnvName = Any  # from Python, also an env or a factory
else:
    EnvName = str | None

NO_EFFECT_ON_LEARNING = {
    *("eval_every", "eval_episodes", "checkpoint_every", "log_every", "logger", "experiment"),
    *("name", "info", "wandb_name", "wandb_tags"),
    *("video", "video_every", "video_episodes", "video_seconds", "video_format"),
    *("device", "device_buffer", "threads", "learner", "run_dir", "resume"),
    *("broker", "worker_timeout", "subprocess_envs"),
}
FREE_ON_RESUME = NO_EFFECT_ON_LEARNING | {"steps", "workers"}


@dataclass(frozen=True, kw_only=True)
class RunConfig(metaclass=Presets):
    """The settings that every run has. A script that brings all of its own parts needs no more.

    Subclass it as a frozen dataclass to add settings: each field becomes a flag, and the docstring
    below it becomes the help. The defaults are the `fast` preset, and a dict of settings such as
    `paper` declares another. Runs are reported under `algorithm`, or else under the class's name.
    """

    algorithm: ClassVar[str] = "custom"
    paper: ClassVar[dict[str, Any]] = {}
    default_env: ClassVar[str] = "cartpole-swingup"

    env: EnvName = None
    """A dm_control task (cheetah-run), a Gymnasium id (Hopper-v5) or module:factory."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """KEY=VALUE arguments for the env's constructor; values are read as JSON, or else as text."""
    eval_env: EnvName = None
    """Evaluate on another env, with the same spaces and arguments."""
    simulator: Literal["default", "envpool"] = "default"
    """envpool plays a named task on EnvPool's native batch, with the same observations."""
    subprocess_envs: bool = False
    """Step each env in a process of its own; it pays from about a millisecond a step."""
    pixels: bool = False
    """Observe rendered frames in place of the env's own observation."""
    pixel_size: Annotated[int, Range(8, 480)] = 84
    """The side of those frames."""
    frame_stack: Annotated[OptionalCount, IfAbsent(1)] = None
    """How many of the latest images the policy sees. Unset: 3 with --pixels, or else 1."""
    action_masks: Annotated[bool, IfAbsent(False)] = True
    """Never take what the env forbids by action_mask, in observation or info, or action_masks()."""
    privileged: tuple[str, ...] = ()
    """Keys of the observation that only critics see. The policy acts without them."""
    action_low: Annotated[tuple[float, ...], Range()] = ()
    """The least that the policy sets: one number, or one for each action. Unset: the env's."""
    action_high: Annotated[tuple[float, ...], Range()] = ()
    """The most that it sets. An env with unbounded actions needs these two."""
    steps: Count = 100_000
    """Simulator frames, summed over envs and counting action repeat; updates when offline."""
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    """Determines the whole run."""
    preset: str = "fast"
    """The other flags' defaults: fast has the best return per minute, paper the published ones."""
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
    info: tuple[str, ...] = ()
    """Keys of the env's info to log for each episode. is_success is logged unasked, as success."""
    logger: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where rows and videos also go. W&B logs offline unless it is logged in."""
    name: str | None = None
    """The experiment's name in reports. Runs of one name, env and settings are its seeds."""
    experiment: str | None = None
    """The run's group in W&B. Unset: WANDB_RUN_GROUP, its group's folder, or algorithm and env."""
    wandb_name: str | None = None
    """The run's name in W&B. Unset: WANDB_NAME, or else the name of its folder."""
    wandb_tags: tuple[str, ...] = ()
    """The run's tags in W&B, beside any in WANDB_TAGS."""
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
    """Where the networks live: cpu, cuda, cuda:1, mps; auto takes a CUDA GPU for large work."""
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
    init: str | None = None
    """Start from this run's networks and statistics, and its env unless one is given."""
    catch_up: OptionalCountOrZero = None
    """With --init, frames after the warm-up in which only critics learn. Unset: as they need."""
    resume: str | None = None
    """Continue the run in this folder, optionally with a larger --steps."""

    def __init_subclass__(cls) -> None:
        if "algorithm" not in vars(cls) and not is_ours(cls.__module__):
            cls.algorithm = cls.__name__  # its runs are not those of its base

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
            elif isinstance(value, list):
                object.__setattr__(self, name, tuple(value))
            elif isinstance(value, float) and value.is_integer() and counts(type(self), name):
                object.__setattr__(self, name, int(value))  # steps=1e6
        for name in ("logger", "accept", "privileged", "info", "wandb_tags"):
            if isinstance(value := getattr(self, name, None), str):
                object.__setattr__(self, name, (value,))
        for name in ("action_low", "action_high"):
            if isinstance(value := getattr(self, name), int | float):
                object.__setattr__(self, name, (value,))
        if self.distributed and not isinstance(self.env, str | None):
            raise TdrlError("Workers build their own envs, so give the env as 'module:factory'.")
        for tag in (tag for tag in self.wandb_tags if not 0 < len(tag) <= 64):
            raise TdrlError(f"Each of --wandb-tags must have 1 to 64 characters; not {tag!r:.80}.")
        if isinstance(self.name, str) and not (self.name.strip() and self.name.isprintable()):
            raise TdrlError(f"--name must be a line of text; not {self.name!r:.80}.")
        check_ranges(self)

    @property
    def frames_per_decision(self) -> int:
        """How far one action advances the run's step count."""
        return self.action_repeat or 1

    @property
    def thread_count(self) -> int:
        """The threads for torch: `threads`, or else OMP_NUM_THREADS, or else 1."""
        threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
        return self.threads or (int(threads) if threads.isdigit() else 0) or 1

    @property
    def env_name(self) -> str:
        """The env's name, or a label if it was given as an object."""
        return name_of(self.env)

    @property
    def distributed(self) -> bool:
        """Whether workers collect for the run."""
        return bool(self.workers or self.broker)

    def env_options(self) -> dict[str, Any]:
        """Return the keyword arguments with which `make_env` builds this run's env."""
        return env_options(vars(self))

    def with_env(self) -> Self:
        """Return a copy with the settings filled in that are needed to build the env."""
        if self.pixels:
            enable_rendering()  # looking a name up loads MuJoCo
        sources = self.default_env if self.env is None else self.env, self.eval_env
        env, eval_env = (canonical_name(s) if isinstance(s, str) else s for s in sources)
        own = self._settings()
        secrets = {k: v for k, v in with_secrets(own).items() if v is not own[k]}
        return replace(
            self,
            **secrets,
            env=env,
            eval_env=eval_env,
            frame_stack=self.frame_stack or (3 if self.pixels else 1),
            action_repeat=self.action_repeat or 1,
            threads=self.thread_count,
        )

    def with_spaces(self, spaces: Spaces) -> Self:
        """Return a copy with the settings filled in that depend on the spaces, or refuse those."""
        return self

    @classmethod
    def from_run(cls, run_dir: str | os.PathLike[str], /, **changes: Any) -> Self:
        """Return the config that resumes a run. It refuses a run of another config class.

        Args:
            **changes: Settings that replace the stored ones, such as a larger `steps`.
                `env_kwargs` join the stored ones.
        """
        config = cls._stored(Path(run_dir).expanduser(), changes | {"resume": os.fspath(run_dir)})
        require_named(run_dir, read_config(Path(run_dir).expanduser()), changes)
        for name, value in config._settings().items():
            if _is_label(value) and name not in ("env", "eval_env"):
                raise TdrlError(
                    f"The run's {name} was an object, {value[7:]:.60}. Give it again, from Python: "
                    f"from_run(folder, {name}=...)."
                )
        return config

    @classmethod
    def _stored(cls, run_dir: Path, changes: dict[str, Any]) -> Self:
        saved = read_config(run_dir)
        record.require_class(run_dir, saved, cls)
        hints, defaults = get_type_hints(cls), defaults_of(cls, saved.get("preset"))
        names = [setting.name for setting in fields(cls) if setting.init and setting.name in saved]
        settings = {
            name: _from_json(hints[name], saved[name], defaults.get(name)) for name in names
        }
        settings["run_dir"] = None
        kwargs = {**(settings.get("env_kwargs") or {}), **(changes.get("env_kwargs") or {})}
        return cls(**values_if_absent(cls) | settings | changes | {"env_kwargs": kwargs})

    def check_resumes(self, run_dir: Path) -> None:
        """Refuse to go on with a run if this config or the running code would change its course."""
        saved, document = (
            self._stored(run_dir, {"resume": os.fspath(run_dir)}),
            read_config(run_dir),
        )
        record.require_origin(run_dir, document, origin := present_origin(type(self)))
        if saved.distributed != self.distributed:
            raise TdrlError(
                f"{run_dir} was started {'with' if saved.distributed else 'without'} workers, and "
                f"resuming cannot change that. {record.ways_on(run_dir)}"
            )
        our_json, their_json = self.as_json(), saved.as_json()
        limited = is_first_limit(saved.max_episode_steps, self.max_episode_steps)
        free = FREE_ON_RESUME | ({"max_episode_steps"} if limited else set())
        for name in sorted(our_json.keys() - free):
            ours, theirs = (
                json.dumps(each[name], sort_keys=True) for each in (our_json, their_json)
            )
            if ours != theirs and getattr(self, name) != getattr(saved, name):
                raise TdrlError(
                    f"{run_dir} was started with {flag(name)} {getattr(saved, name)}, and resuming "
                    f"cannot change that. {record.ways_on(run_dir)}"
                )
        if limited:
            log.warning(
                f"From here on, episodes end after {self.max_episode_steps:,} frames. The earlier "
                f"returns of {run_dir} are of episodes without that limit."
            )
        record.tell_other_code(run_dir, document, origin)

    def as_json(self) -> dict[str, Any]:
        """Return the settings without secrets, and with a label for whatever is an object."""
        envs = {n: name_of(v) for n in ("env", "eval_env") if (v := getattr(self, n)) is not None}
        broker = self.broker and without_passwords(self.broker, one_url=True)
        settings = self._settings() | envs | {"broker": broker}
        return {name: hidden(_as_json(value), name) for name, value in settings.items()}

    def write(self, run_dir: Path, has_masks: bool = True, objects: Sequence[str] = ()) -> None:
        """Write the run's config.json: these settings, and the running code and its versions.

        Args:
            run_dir: The run's folder.
            has_masks: Whether the env gives action masks. If not, reports pool the run with
                those that are older than `action_masks`.
            objects: The names of the run's arguments that hold objects, such as `callbacks`.
        """
        kind, settings = type(self), self.as_json()
        older = _as_json(defaults_of(kind, self.preset) | values_if_absent(kind))
        older["action_masks"] |= self.action_masks and not has_masks
        changed = [name for name, value in settings.items() if older.get(name) != value]
        before = read_config(run_dir) if (run_dir / CONFIG_FILE).exists() else {}
        own = own_code(self, objects, before.get("own_code", {}))
        record.write_config(run_dir, kind, settings, changed, own)
        remember(settings)

    def _settings(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}


def is_first_limit(before: int | None, now: int | None) -> bool:
    """Tell whether `now` is a time limit for a run that had none which could end an evaluation."""
    return now is not None and (before is None or (before >= MAX_DECISIONS and now < before))


def env_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `make_env`'s keyword arguments, from a config's fields or from config.json."""
    return {
        "action_repeat": settings["action_repeat"] or 1,
        "max_episode_steps": settings["max_episode_steps"],
        "reset_cost": settings.get("reset_cost"),
        "kwargs": settings.get("env_kwargs"),
        "pixels": settings["pixel_size"] if settings.get("pixels") else None,
        "frame_stack": settings.get("frame_stack") or 1,
        "subprocess": settings.get("subprocess_envs", False),
        "action_masks": settings.get("action_masks", False),
        "privileged": tuple(settings.get("privileged", ())),
        "info": tuple(settings.get("info", ())),
        **({"simulator": "envpool"} if settings.get("simulator") == "envpool" else {}),
    }


def _as_json(value: Any) -> Any:
    def label(part: Any) -> str:
        return part.name if isinstance(part, Enum) else name_of(part)

    return json.loads(json.dumps(value.name if isinstance(value, Enum) else value, default=label))


def _from_json(hint: Any, value: Any, default: Any) -> Any:
    """An Enum is stored by its name, and an object by a label that only the default can fill."""
    for kind in (hint, *get_args(hint)):
        if isinstance(kind, type) and issubclass(kind, Enum) and isinstance(value, str):
            return kind.__members__.get(value, value)
    return default if _is_label(value) and _as_json(default) == value else value


def _is_label(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("object:")
