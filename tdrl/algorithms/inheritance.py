"""What a run takes from the run of `--init`, the data of `--buffer`, or its own stored self."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.storage.folders import buffer_folders
from tdrl.buffers.storage.origin import DataOrigin, task_id
from tdrl.buffers.transfer import open_all, room_for
from tdrl.config.presets import defaults_of
from tdrl.config.record import config_near, read_config, run_of
from tdrl.config.rules import Task, automatic_settings
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, Inherited, marks, settings_of
from tdrl.config.stored import is_label, settings_in
from tdrl.config.trust import require_named, unnamed_kwargs, with_secrets
from tdrl.envs.building.factory import name_of
from tdrl.envs.building.registry import NO_ENV, canonical_name
from tdrl.envs.probes.behaviour import Behaviour
from tdrl.envs.simulators.mujoco_setup import enable_rendering
from tdrl.envs.specs.roles import key_of
from tdrl.errors import EnvError, TdrlError, printable
from tdrl.modules.saving.form import POLICY_FILE, read_policy_file, stored_spaces
from tdrl.spaces import Spaces

Config = TypeVar("Config", bound=RunConfig)
_SMALL_STD = 0.2
_OTHER_CRITICS = ("quantiles", "subset", "expectile", "central_critic")
"""Settings that only algorithms with another kind of critic have."""


def read_task(config: Config) -> tuple[Config, Task]:
    """Return a config with its env and its paths spelled out, and what it takes from them.

    Nothing is decided here. The task is for `resolve`, and lacks only the env's spaces.
    """
    if config.pixels:
        enable_rendering()  # looking a name up loads MuJoCo
    task, spelled = Task(), dict[str, Any]()
    if config.init is not None:
        spelled["init"] = str(Path(config.init).expanduser().absolute())
    if config.has_head_start:
        spelled["catch_up"] = AUTO if config.catch_up is None else config.catch_up
    if config.resume is not None:  # it has taken all already, and its sources may be gone
        task = _from_own_folder(config, Path(config.resume).expanduser())
    elif config.init is not None:
        task = _from_init(config, Path(spelled["init"]))
    if config.buffers:
        folders = _folders(config)
        spelled["buffer"] = folders[0] if len(folders) == 1 else folders
        if config.resume is None:
            task = _with_data(config, task, open_all(*folders))
    if task.inherited.get("pixels"):
        enable_rendering()
    env = config.env if config.env is not None else task.inherited.get("env", config.default_env)
    spelled |= {"env": _canonical(env), "eval_env": _canonical(config.eval_env)}
    spelled["env_kwargs"] = {**task.inherited.get("env_kwargs", {}), **config.env_kwargs}
    own = {name: getattr(config, name) for name in settings_of(type(config))} | spelled
    secrets = {name: value for name, value in with_secrets(own).items() if value is not own[name]}
    config = replace(config, **spelled | secrets)
    return config, replace(task, behaviour=_behaviour_seen_before(config, task))


def find_init(source: Path) -> tuple[Path, Path | None]:
    """Return the run or the policy file that `--init` names, and its run's folder, if any."""
    if not source.exists():
        raise TdrlError(f"--init {source} is not a run or a policy file: it does not exist.")
    if source.is_dir():
        return source, source
    if source.suffix in (".onnx", ".pt2", ".c", ".h"):
        raise TdrlError(
            f"{source} is an export, which only acts: it lacks the layers to train. Give --init "
            f"the run that it is from, or that run's {POLICY_FILE}."
        )
    source = source.resolve() if source.is_symlink() else source
    folder = run_of(source)
    return folder if folder and source.name == "latest.safetensors" else source, folder


def plant_of(path: Path) -> dict[str, Any]:
    """Return `real` and `period`, if this is the folder of a run on a plant, or lies in one."""
    document = config_near(path)
    return {"real": True, "period": document.get("period")} if document.get("real") else {}


def task_to_play(config: RunConfig, data: DataOrigin) -> DataOrigin:
    """Return the task of the run's env. That of an offline run serves only to evaluate."""
    return data.evaluation if data.evaluation and config.offline else data


def is_env_of(env: Any, data: DataOrigin) -> bool:
    """Tell whether data may be from this env."""
    return data.env is None or task_id(name_of(_canonical(env))) == task_id(data.env)


def _behaviour_seen_before(config: RunConfig, task: Task) -> Behaviour:
    """What this run has measured before, or else one that it starts from.

    Data has to be of the same episodes. The run of `init` also stands for another env, as a model
    does for its plant, so that its critics go on with the discount that they have learned.
    """
    if config.resume is not None:
        return _behaviour_in(config_near(Path(config.resume).expanduser()))
    own, names = config.as_json(), ("env", "env_kwargs", "max_episode_steps", "reset_cost")
    own |= {name: task.inherited.get(name) for name in names if getattr(config, name) is AUTO}
    init = {} if config.init is None else config_near(find_init(Path(config.init))[0])
    for document in (init, *(config_near(Path(data)) for data in config.buffers)):
        if "measured_behaviour" in document and all(own[k] == document.get(k) for k in names):
            return _behaviour_in(document)
    has_same_limit = own["max_episode_steps"] == init.get("max_episode_steps")
    return _behaviour_in(init) if has_same_limit else replace(_behaviour_in(init), time_limit=None)


def _behaviour_in(document: dict[str, Any]) -> Behaviour:
    seen = document.get("measured_behaviour", {})
    return Behaviour(**{each.name: seen.get(each.name) for each in fields(Behaviour)})


def _from_own_folder(config: RunConfig, folder: Path) -> Task:
    kind, document = type(config), read_config(folder)
    automatic = automatic_settings(kind)
    stored = {
        name: value
        for name, value in settings_in(kind, document).items()
        if getattr(config, name) is AUTO and not (value is None and name in automatic)
    }
    has_source = config.init is not None or config.buffers
    return Task(inherited=stored | (_env_of(config, document, folder) if has_source else {}))


def _from_init(config: RunConfig, source: Path) -> Task:
    """The env, the shape of the policy, and that of the critics if they are of the same kind."""
    kind, (source, folder) = type(config), find_init(source)
    document = read_config(folder) if folder else _settings_of_policy(config, source)
    earlier = defaults_of(kind) | {"activation": "relu"} | settings_in(kind, document)
    env = _env_of(config, document, folder) if folder else {}
    if (spaces := stored_spaces(str(source))) is not None:
        _require_controller(config, source, spaces, document.get("controller"))
    alike = folder and _alike(kind, document)
    parts = {Inherited.POLICY: True, Inherited.TASK: env, Inherited.CRITICS: alike}
    names = [name for name, part in marks(kind, Inherited).items() if parts[part]]
    taken = {name: earlier[name] for name in names if earlier.get(name, AUTO) is not AUTO}
    if "squash_mean" in taken and "initial_std" not in document:
        # An on-policy actor is to act as the off-policy one did, with little noise.
        del taken["squash_mean"], taken["initial_std"]
        if spaces is not None and spaces.action.kind == "continuous":
            taken |= {"squash_mean": True, "initial_std": _SMALL_STD}
    if folder and config.pixels is not AUTO and config.pixels != earlier["pixels"]:
        del taken["frame_stack"]
    return Task(inherited=taken | env, init_algorithm=document["algorithm"])


def _require_controller(
    config: RunConfig, source: Path, spaces: Spaces | None, name: str | None
) -> None:
    """Corrections and the env's own actions cannot stand for each other."""
    corrects = spaces is not None and spaces.corrected is not None
    if corrects and config.controller is None:
        name = name or "module:name"
        hint = "Give it again" if is_label(name) else f"To import it, pass --controller {name:.80}"
        raise TdrlError(printable(f"{source} holds corrections to a controller. {hint}"))
    if config.controller is not None and not corrects:
        raise TdrlError(
            f"{source} holds the env's own actions, and a run with --controller learns "
            "corrections. Leave out one of the two."
        )


def _settings_of_policy(config: RunConfig, file: Path) -> dict[str, Any]:
    """What a policy file that has left its run can tell of that run's config.json."""
    saved = read_policy_file(file)
    if config.env is None and not config.buffers:
        raise TdrlError(f"{file} is not in its run's folder, so name its env with --env.")
    blueprint = saved.get("blueprint", {})
    return {
        "algorithm": "",
        **saved.get("settings", {}),
        **blueprint,
        **{name: saved[name] for name in ("normalize", "damp_spikes") if name in saved},
        "share_parameters": not blueprint.get("separate"),
        "squash_mean": saved["actor"] == "squashed-mean",
        "frame_stack": saved["spaces"].get("frame_stack", 1),
        "history": saved["spaces"].get("past", [1])[0],
    }


def _alike(kind: type[RunConfig], document: Mapping[str, Any]) -> bool:
    """Whether a stored run's critics are of the kind that this class builds."""
    if document["algorithm"] == kind.algorithm:
        return True
    own = settings_of(kind)
    if "bc" in (document["algorithm"], kind.algorithm):  # it has the settings, and no critics
        return False
    return all((name in own) == (name in document) for name in ("critics", *_OTHER_CRITICS))


def _env_of(config: RunConfig, document: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """A stored run's env and its arguments, unless the config names another."""
    env, kwargs = document["env"], document.get("env_kwargs") or {}
    if config.env is None and (":" in env or (env == NO_ENV and config.resume is None)):
        if config.buffers and config.resume is None:
            return {}
        if env == NO_ENV:
            raise TdrlError(f"{source} had no env. Name one with --env.")
        raise TdrlError(
            printable(f"{source} used the env {env:.80}. To import it, pass --env {env:.80}")
        )
    if config.env is not None and _canonical(config.env) != env:
        return {}
    given = {"env": env, "env_kwargs": config.env_kwargs}
    require_named(source, {"env": env, "env_kwargs": kwargs}, given)
    return {"env": env, "env_kwargs": kwargs}


def _folders(config: RunConfig) -> tuple[str, ...]:
    folders = tuple(str(each) for path in config.buffers for each in buffer_folders(path))
    if len({Path(folder).resolve() for folder in folders}) < len(folders):
        raise TdrlError("--buffer names the same data twice.")
    return folders


def _with_data(config: RunConfig, task: Task, buffers: list[EpisodicBuffer]) -> Task:
    """Add what the data tells, where `--init` has not told it."""
    if config.offline and not any(map(len, buffers)):
        raise TdrlError(f"{buffers[0].path} is empty, so there is nothing to learn from.")
    data = next((each for each in buffers if each.origin.env), buffers[0])
    origin, played, spaces = data.origin, task_to_play(config, data.origin), data.origin.spaces
    for each in buffers:
        _require_controller(config, each.path, each.origin.spaces, each.origin.controller)
    env = config.env if config.env is not None else task.inherited.get("env")
    if env is None:
        env = _env_of_data(played, data.path, config.offline)
    taken: dict[str, Any] = {"env": env, "action_repeat": origin.action_repeat}
    if spaces is not None and spaces.privileged:
        taken["privileged"] = tuple(dict.fromkeys(key_of(f, spaces) for f in spaces.privileged))
    if spaces is not None and spaces.corrected:
        taken["max_correction"] = spaces.action.high
    kwargs = task.inherited.get("env_kwargs", {})
    if env != NO_ENV and is_env_of(env, played):
        _refuse_wrappers(config, played, data.path)
        for name in ("max_episode_steps", "reset_cost"):
            if name.replace("_", "-") not in config.accepted:
                taken[name] = getattr(played, name)
        taken |= plant_of(data.path)
        kwargs = _kwargs_of_data(config, env, kwargs, played, data.path) | kwargs
    told = {k: v for k, v in task.inherited.items() if k not in taken or v not in (None, ())}
    inherited = {k: v for k, v in taken.items() if v is not None} | told | {"env_kwargs": kwargs}
    return replace(task, inherited=inherited, earlier_rows=sum(map(room_for, buffers)))


def _env_of_data(data: DataOrigin, path: Path, offline: bool) -> str:
    if data.env is None and offline:
        return NO_ENV
    hint = ""
    if data.env is not None and ":" in data.env:
        hint = f" It names {data.env}. To import that, pass --env {data.env}"
    elif data.env is not None:
        try:
            return canonical_name(data.env)
        except EnvError:
            hint = f" It names {data.env}: if a module registers that, give MODULE:{data.env}"
    if offline:
        hint += f" (With --env {NO_ENV}, it is learned from without evaluations.)"
    raise TdrlError(printable(f"Say with --env which env the data in {path} is from.{hint}"))


def _refuse_wrappers(config: RunConfig, data: DataOrigin, path: Path) -> None:
    if data.wrappers and "env" not in config.accepted:
        without = f"; or --env {NO_ENV}, for no evaluations" if config.offline else ""
        raise TdrlError(
            printable(
                f"{path} is of {data.env} under {' and '.join(data.wrappers):.200}, and data "
                "cannot choose code to run. Build that env in a function, and give "
                f"--env module:function{without}. To use the bare env all the same, add "
                "--accept env"
            )
        )


def _kwargs_of_data(
    config: RunConfig, env: Any, known: dict[str, Any], data: DataOrigin, path: Path
) -> dict[str, Any]:
    """The data's arguments of the env. What could name code has to be given again."""
    own = known | config.env_kwargs
    stored = {"env": data.env, "env_kwargs": data.env_kwargs}
    given = {"env": name_of(env), "env_kwargs": own | {"render_mode": None}}
    kwargs = {k: v for k, v in (data.env_kwargs or {}).items() if k != "render_mode"}
    if "env-kwargs" not in config.accepted:
        require_named(path, stored, given)
        return kwargs
    unnamed = unnamed_kwargs(stored, given)
    return {k: v for k, v in kwargs.items() if own and k not in unnamed}


def _canonical(env: Any) -> Any:
    return canonical_name(env) if isinstance(env, str) else env
