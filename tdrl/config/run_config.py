"""The settings that every run has."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from tdrl.config import stored
from tdrl.config.origin import is_ours
from tdrl.config.presets import Presets
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import (
    AUTO,
    FREE,
    Count,
    CountOrZero,
    IfAbsent,
    Inherited,
    MayChange,
    Needs,
    OptionalCount,
    OptionalCountOrZero,
    OptionalNumber,
    Positive,
    Range,
    Search,
    needs,
    settings_of,
)
from tdrl.config.values import checked_values
from tdrl.envs.building.factory import name_of
from tdrl.errors import TdrlError
from tdrl.spaces import Spaces

if TYPE_CHECKING:
    EnvName = Any  # from Python, also an env or a factory
else:
    EnvName = str | None

_OF_VIDEO = needs("video")
_OF_EVALUATIONS = Needs(
    "evaluations before the end", lambda config, _: config.eval_every and config.eval_episodes
)
OF_CONTROLLER = Needs("--controller", lambda config, _: config.controller is not None)
_OF_HEAD_START = Needs("--init or --controller", lambda config, _: config.has_head_start)
_OF_WANDB = Needs("--logger wandb", lambda config, _: "wandb" in config.logger)


class _RunRules(Rules):
    action_repeat = 1

    def frame_stack(self) -> int:
        return 3 if self.config.pixels else 1

    def catch_up(self) -> int | None:
        if self.config.init is None and (self.config.offline or self.config.controller is None):
            return None
        are_stale = self.task.init_algorithm == self.config.algorithm
        updates = 1_000 if are_stale else 5_000
        frames = updates * self.config.frames_per_update
        return int(min(round(frames), self.config.steps // 4))


@dataclass(frozen=True, kw_only=True)
class RunConfig(metaclass=Presets):
    """The settings that every run has. A script that brings all of its own parts needs no more.

    Subclass it as a frozen dataclass to add settings: each field becomes a flag, and the docstring
    below it becomes the help. The defaults are the `fast` preset, and a dict of settings such as
    `paper` declares another. Runs are reported under `algorithm`, or else under the class's name.

    A setting that a rule or an earlier run decides is `AUTO` until a `Run` has resolved it.
    """

    algorithm: ClassVar[str] = "custom"
    paper: ClassVar[dict[str, Any]] = {}
    default_env: ClassVar[str] = "cartpole-swingup"
    offline: ClassVar[bool] = False
    RULES: ClassVar[RuleGroups] = (_RunRules,)

    _unset: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _decided: tuple[str, ...] = field(default=(), repr=False, compare=False)  # set by `resolve`
    _launcher: tuple[str, ...] = field(default=(), repr=False, compare=False)  # set by `launch`
    _of_script: tuple[str, ...] = field(default=(), repr=False, compare=False)  # its defaults
    env: EnvName = None
    """A dm_control task (cheetah-run), a Gymnasium id (Hopper-v5) or module:factory."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """KEY=VALUE arguments for the env's constructor; values are read as JSON, or else as text."""
    eval_env: EnvName = None
    """Evaluate on another env, with the same spaces and arguments."""
    simulator: Annotated[Literal["default", "envpool"], Inherited.TASK] = "default"
    """envpool plays a named task on EnvPool's native batch, with the same observations."""
    real: Annotated[bool, Inherited.TASK] = False
    """The env is one physical plant: one instance, and no step that is not part of an episode."""
    period: Annotated[float | None, Range(1e-4, 86_400), Inherited.TASK] = None
    """With --real, the seconds from one frame to the next. Learning never delays one."""
    subprocess_envs: Annotated[bool, FREE] = False
    """Step each env in a process of its own; it pays from about a millisecond a step."""
    pixels: Annotated[bool, Inherited.POLICY] = False
    """Observe rendered frames in place of the env's own observation."""
    pixel_size: Annotated[int, Range(8, 480), Inherited.POLICY, needs("pixels")] = 84
    """The side of those frames."""
    frame_stack: Annotated[Count, IfAbsent(1), Inherited.POLICY] = AUTO
    """How many of the latest images the policy sees. Auto: 3 with --pixels, or else 1."""
    history: Annotated[int, Range(1, 1_000), IfAbsent(1), Inherited.POLICY] = 1
    """The policy sees the vectors of this many decisions, and the actions between them."""
    action_masks: Annotated[bool, IfAbsent(False), Inherited.TASK] = True
    """Never take what the env forbids by action_mask, in observation or info, or action_masks()."""
    privileged: Annotated[tuple[str, ...], Inherited.TASK] = ()
    """Keys of the observation that only critics see. The policy acts without them."""
    action_low: Annotated[tuple[float, ...], Range(), Inherited.POLICY] = ()
    """The least that the policy sets: one number, or one for each action. Unset: the env's."""
    action_high: Annotated[tuple[float, ...], Range(), Inherited.POLICY] = ()
    """The most that it sets. An env with unbounded actions needs these two."""
    controller: Annotated[EnvName, IfAbsent(None)] = None
    """module:name of a function or class that gives actions. The policy learns to correct them."""
    max_correction: Annotated[
        tuple[float, ...], Range(0, open_below=True), Inherited.POLICY, OF_CONTROLLER
    ] = ()
    """The most that it adds or takes off: one number, or one for each. Unset: 20% of the range."""
    steps: Annotated[Count, MayChange.ON_RESUME] = 100_000
    """Simulator frames, summed over envs and counting action repeat; updates when offline."""
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    """Determines the whole run."""
    preset: str = "fast"
    """The other flags' defaults: fast has the best return per minute, paper the published ones."""
    num_envs: Count = 4
    """Envs stepped together."""
    action_repeat: Annotated[Count, Inherited.POLICY, Search((1, 2, 4, 8))] = AUTO
    """Frames per decision. Auto: 1; off-policy, 2 on dm_control and up to 5 on a slow task."""
    max_episode_steps: Annotated[OptionalCount, Inherited.TASK] = None
    """Truncate episodes after this many frames."""
    reset_cost: Annotated[float | None, Range(0), Inherited.TASK] = None
    """When the task terminates, take this off the reward, reset, and go on with the episode."""
    eval_every: Annotated[CountOrZero, FREE] = 20_000
    """Steps between evaluations; 0 leaves only the final one."""
    eval_episodes: Annotated[CountOrZero, FREE] = 10
    """Episodes per evaluation; 0 skips even the final one."""
    stop_at_return: Annotated[OptionalNumber, MayChange.ON_RESUME, _OF_EVALUATIONS] = None
    """Finish at the first evaluation that reaches this return, within any cost limit."""
    checkpoint_every: Annotated[CountOrZero, FREE] = 20_000
    """Steps between checkpoints; 0 saves only when it must."""
    keep_checkpoints: Annotated[CountOrZero, FREE, needs("checkpoint_every")] = 0
    """Keep the networks of the last N of them, as checkpoints/step_*.safetensors, for --init."""
    log_every: Annotated[Count, FREE] = 1_000
    """Steps between rows of metrics.jsonl."""
    info: Annotated[tuple[str, ...], FREE] = ()
    """Keys of the env's info to log for each episode. is_success is logged unasked, as success."""
    logger: Annotated[tuple[Literal["tensorboard", "wandb"], ...], FREE] = ()
    """Where rows and videos also go. W&B logs offline unless it is logged in."""
    name: Annotated[str | None, FREE] = None
    """The experiment's name in reports. Runs of one name, env and settings are its seeds."""
    experiment: Annotated[str | None, FREE] = None
    """The run's group in W&B. Unset: WANDB_RUN_GROUP, its group's folder, or algorithm and env."""
    wandb_name: Annotated[str | None, FREE, _OF_WANDB] = None
    """The run's name in W&B. Unset: WANDB_NAME, or else the name of its folder."""
    wandb_tags: Annotated[tuple[str, ...], FREE, _OF_WANDB] = ()
    """The run's tags in W&B, beside any in WANDB_TAGS."""
    video: Annotated[bool, FREE] = True
    """Record the final policy, where rendering is possible."""
    video_every: Annotated[CountOrZero, FREE, _OF_VIDEO] = 0
    """Steps between further videos; 0 leaves only the final one."""
    video_episodes: Annotated[Count, FREE, _OF_VIDEO] = 1
    """Episodes per video."""
    video_seconds: Annotated[Positive, FREE, _OF_VIDEO] = 10.0
    """Of the start of each episode."""
    video_format: Annotated[Literal["mp4", "gif"], FREE, _OF_VIDEO] = "mp4"
    """The files' format."""
    device: Annotated[str, FREE] = "cpu"
    """Where the networks live: cpu, cuda, cuda:1, mps; auto takes a CUDA GPU for large work."""
    threads: Annotated[OptionalCount, FREE] = None
    """Threads for torch. Unset: OMP_NUM_THREADS, or else 1."""
    learner: Annotated[Literal["compiled", "traced", "eager"], FREE] = "compiled"
    """How updates run: traced skips the compiler, and eager suits a debugger."""
    workers: Annotated[CountOrZero, MayChange.ON_RESUME] = 0
    """Local processes that collect, through --broker or a private RabbitMQ node."""
    broker: Annotated[str | None, FREE] = field(default=None, repr=False)
    """amqp[s]://user:password@host:port/vhost, where `tdrl worker` can join."""
    worker_timeout: Annotated[Positive, FREE] = 120.0
    """Seconds without a batch from any worker, after which the run saves and stops."""
    run_dir: Annotated[str | None, FREE] = None
    """A new or empty folder for the run. Unset: a new one under runs/."""
    init: str | None = None
    """Start from the networks of this run or policy file, and its env unless one is given."""
    catch_up: Annotated[OptionalCountOrZero, _OF_HEAD_START] = None
    """With --init or --controller, frames after the warm-up in which only critics learn."""
    resume: Annotated[str | None, FREE] = None
    """Continue the run in this folder, optionally with a larger --steps."""
    resume_if_exists: Annotated[bool, FREE] = False
    """With --run-dir: start the run, go on with it, or do nothing if it is finished."""
    print_config: Annotated[bool, FREE] = False
    """Print each resolved setting and where it is from, and train nothing."""

    def __init_subclass__(cls) -> None:
        if "algorithm" not in vars(cls) and not is_ours(cls.__module__):
            cls.algorithm = cls.__name__  # its runs are not those of its base

    def __post_init__(self) -> None:
        for name, value in checked_values(self).items():
            object.__setattr__(self, name, value)
        if self.distributed and not isinstance(self.env, str | None):
            raise TdrlError("Workers build their own envs, so give the env as 'module:factory'.")
        if self.distributed and not isinstance(self.controller, str | None):
            raise TdrlError("Workers build their own controllers, so give it as 'module:name'.")
        if self.controller is not None and (self.action_low or self.action_high):
            raise TdrlError(
                "With --controller, the policy's range is --max-correction. Leave out --action-low "
                "and --action-high."
            )
        if not all(0 < len(tag) <= 64 for tag in self.wandb_tags):
            raise TdrlError("Each of --wandb-tags must have 1 to 64 characters.")
        if isinstance(self.name, str) and not (self.name.strip() and self.name.isprintable()):
            raise TdrlError(f"--name must be a line of text; not {self.name!r:.80}.")

    @property
    def frames_per_decision(self) -> int:
        """How far one action advances the run's step count."""
        return self.action_repeat or 1

    @property
    def frames_per_update(self) -> float:
        """How far the run's step count advances for each update."""
        return self.frames_per_decision

    @property
    def steps_per_collection(self) -> int:
        """The decisions per env in each batch of the collector."""
        return 1

    @property
    def buffers(self) -> tuple[str, ...]:
        """The earlier runs or buffers whose data the run starts with."""
        return ()

    @property
    def accepted(self) -> tuple[str, ...]:
        """What that data may differ in from the run."""
        return ()

    @property
    def needs_final_observations(self) -> bool:
        """Whether learning reads the observation that follows a termination."""
        return False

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
    def has_head_start(self) -> bool:
        """Whether the policy acts well from the first step, by `init` or a `controller`."""
        return self.init is not None or self.controller is not None

    @property
    def distributed(self) -> bool:
        """Whether workers collect for the run."""
        return bool(self.workers or self.broker)

    def has_given(self, name: str) -> bool:
        """Tell whether a setting is the user's, and not a default, a rule's or a script's."""
        return name not in {*self._unset, *self._decided, *self._of_script}

    def env_options(self) -> dict[str, Any]:
        """Return the keyword arguments with which `make_env` builds this run's env."""
        return env_options({name: getattr(self, name) for name in settings_of(type(self))})

    def check(self, spaces: Spaces) -> None:
        """Refuse resolved settings that do not go together, or do not suit these spaces."""

    @classmethod
    def from_run(cls, run_dir: str | os.PathLike[str], /, **changes: Any) -> Self:
        """Return the config that resumes a run. It refuses a run of another config class.

        Args:
            **changes: Settings that replace the stored ones, such as a larger `steps`.
                `env_kwargs` join the stored ones.
        """
        settings = stored.to_resume(cls, Path(run_dir).expanduser(), changes)
        settings["resume"] = os.fspath(run_dir)
        return cls(**settings)

    def as_json(self) -> dict[str, Any]:
        """Return the settings without secrets, and with a label for whatever is an object."""
        return stored.as_json(self)


def env_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `make_env`'s keyword arguments, from a config's fields or from config.json."""
    control = {name: settings.get(name) for name in ("controller", "max_correction")}
    return {
        "action_repeat": settings["action_repeat"] or 1,
        "max_episode_steps": settings["max_episode_steps"],
        "reset_cost": settings.get("reset_cost"),
        "kwargs": settings.get("env_kwargs"),
        "pixels": settings["pixel_size"] if settings.get("pixels") else None,
        "frame_stack": settings.get("frame_stack") or 1,
        "history": settings.get("history", 1),
        "last_action": bool(settings.get("smoothness")),
        "subprocess": settings.get("subprocess_envs", False),
        "action_masks": settings.get("action_masks", False),
        "privileged": tuple(settings.get("privileged", ())),
        "info": tuple(settings.get("info", ())),
        **({"simulator": "envpool"} if settings.get("simulator") == "envpool" else {}),
        **(control if control["controller"] is not None else {}),
    }
