"""Buffers to and from local Minari datasets."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from tensordict import TensorDict, TensorDictBase

from tdrl.buffers import DataOrigin, EpisodicBuffer
from tdrl.buffers.storage.manifest import Field
from tdrl.buffers.storage.origin import changed_kwargs, task_id
from tdrl.buffers.transfer import new_buffer, open_all
from tdrl.datasets.arrays import dataset_names, import_h5py, own_dataset
from tdrl.datasets.filling import with_masks
from tdrl.datasets.logs import declared_origin
from tdrl.envs.building.factory import make_simulator
from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.errors import StorageError, TdrlError, require_package
from tdrl.files import write_atomically
from tdrl.global_state import unwinding_on_sigterm, without_warnings
from tdrl.spaces import MASK, Leaf, Spaces
from tdrl.spaces.leaves import nest

_EXPORTED = {("observation",), ("action",), ("next", "reward")}
# They change no step, or only as flattening does anyway.
_PASSIVE_WRAPPERS = {
    "DataCollector",
    "FlattenObservation",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
}


@unwinding_on_sigterm()
def export_minari(path: str | Path, dataset_id: str, env: str | None = None) -> Path:
    """Write a buffer as a dataset under MINARI_DATASETS_PATH, and return the dataset's folder.

    Args:
        path: The buffer's folder, or its run's.
        dataset_id: A new id, such as `walker/sac-v0`.
        env: The env that the data is from, if the buffer does not record its spaces.
    """
    minari = _import_minari()
    buffer, *others = open_all(path)
    fields = {field.key: field for field in buffer.fields}
    if not len(buffer) or not fields.keys() >= _EXPORTED:
        raise StorageError(f"{buffer.path} has no steps with an observation and an action.")
    # No module is imported because a buffer names it, so a factory has to be given again.
    origin, stored = declared_origin(buffer.origin, env), fields["observation",]
    if origin.controller is not None:
        raise TdrlError(
            "This buffer holds corrections to a controller, and a Minari dataset would pass them "
            "off as the env's actions. Export it as a CSV or Parquet file, which keeps its origin."
        )
    if env is not None or origin.spaces is None:
        if env is None and (origin.env is None or ":" in origin.env):
            raise TdrlError(
                "Say with --env which env the data is from; Minari records its actions."
            )
        simulator = make_simulator(str(origin.env), seed=0)  # stored arguments are never run
        simulator.close()
        origin = replace(origin, spaces=origin.spaces or simulator.spaces)
    spaces, name = origin.spaces, origin.env
    assert spaces is not None
    if spaces.agents:
        raise TdrlError("A Minari dataset has one agent, and this env has several.")
    if fields["action",].shape != tuple(spaces.action_spec().shape):
        raise StorageError(f"The actions in {buffer.path} are not those of {name}.")

    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise TdrlError(f"A dataset id looks like walker/sac-v0, not {dataset_id!r}.") from None
    folder = Path(minari.storage.get_dataset_path(dataset_id))
    if folder.exists():
        raise StorageError(f"{folder} already exists. Give the dataset another name or version.")
    try:
        with without_warnings():  # Minari asks for an author, a link and more
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                _minari_episodes(minari, [buffer, *others], spaces),
                observation_space=_box_of(np.dtype(stored.dtype), stored.shape),
                action_space=_action_space(spaces),
                jpeg_encoding=False,
            )
        _record_origin(Path(dataset.storage.data_path) / "metadata.json", origin, stored.shape)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise StorageError(f"Cannot write {folder}: {error}") from error
        raise
    return folder


def import_minari(
    dataset: str, destination: str | Path, env: str | None = None, **settings: Any
) -> EpisodicBuffer:
    """Read a dataset into a new buffer, flattened as `make_env` would, and return that.

    Args:
        dataset: The id or the folder of a local dataset.
        destination: A new folder.
        env: The env's name for the buffer; the one that the dataset records if None.
        **settings: `env_kwargs`, `max_episode_steps`, `action_repeat` and `reset_cost`, likewise.
    """
    minari = _import_minari()
    folder = Path(dataset) if Path(dataset).is_dir() else minari.storage.get_dataset_path(dataset)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        raise StorageError(
            f"There is no Minari dataset at {folder}. Try: minari download {dataset}"
        )
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would find them by running the code that the dataset names.
            raise StorageError(f"The dataset at {folder} does not record its spaces.")
        if metadata.get("data_format") in ("arrow", "parquet"):
            require_package("pyarrow", f"The dataset at {folder} is in Arrow's format, and")
        for path in folder.glob("*.hdf5"):
            with import_h5py().File(path, "r") as file:
                for name in dataset_names(path, file):
                    own_dataset(path, file, name)
        data = minari.MinariDataset(folder)
        spaces = gymnasium_spaces(data.observation_space, data.action_space)
        origin = declared_origin(_origin_of(metadata, data), env, **settings)
        infos = (data[0].infos if len(data) else None) or {}
        origin = replace(origin, spaces=_with_infos(origin.spaces or spaces, infos))
        capacity = max(int(data.total_steps) + int(data.total_episodes), 1)
        with new_buffer(destination, capacity, origin=origin) as buffer:
            for episode in data.iterate_episodes():
                if len(episode.rewards):
                    buffer.add_episode(_transitions(episode, spaces, origin.spaces or spaces))
    except (OSError, ValueError, KeyError, AssertionError, RuntimeError) as error:
        raise StorageError(f"Cannot read the dataset at {folder}: {error}") from error
    return EpisodicBuffer.open(destination)


def _record_origin(file: Path, origin: DataOrigin, shape: tuple[int, ...]) -> None:
    """Minari itself would build the env with the stored arguments before it records them."""
    metadata = json.loads(file.read_bytes()) | {"tdrl": origin.to_json()}
    spec, kwargs = gymnasium.registry.get(task_id(origin.env or "")), dict(origin.env_kwargs or {})
    features = origin.spaces.features if origin.spaces else ()
    # Minari can rebuild the env only if the data is in that env's own terms.
    native = [(f.path, f.shape, f.categories) for f in features] == [((), shape, ())]
    native &= origin.action_repeat == 1 and origin.reset_cost is None and not origin.rewards
    native &= not origin.wrappers
    if spec is not None and native and isinstance(spec.entry_point, str):
        limits = kwargs.pop("max_episode_steps", spec.max_episode_steps), origin.max_episode_steps
        limit = min(filter(None, limits), default=None)
        own = replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)
        metadata["env_spec"] = own.to_json()
    write_atomically(file, json.dumps(metadata).encode())


def _origin_of(metadata: dict[str, Any], data: Any) -> DataOrigin:
    if metadata.get("tdrl") or data.env_spec is None:
        return DataOrigin.from_json(metadata.get("tdrl") or {})
    origin = _task_of(data.env_spec)
    # Minari's only public way to this spec builds the env that it names.
    evaluation = _task_of(data._eval_env_spec or data.env_spec)
    return origin if evaluation == origin else replace(origin, evaluation=evaluation)


def _task_of(spec: EnvSpec) -> DataOrigin:
    known, limit = gymnasium.registry.get(spec.id), spec.max_episode_steps
    kwargs = changed_kwargs(spec.id, spec.kwargs)
    if known and limit and known.max_episode_steps and limit >= known.max_episode_steps:
        # A run's time limit can only shorten episodes, so a longer one is Gymnasium's argument.
        if limit > known.max_episode_steps:
            kwargs["max_episode_steps"] = limit
        limit = None
    names = (wrapper.name for wrapper in spec.additional_wrappers)
    wrappers = tuple(name for name in names if name not in _PASSIVE_WRAPPERS)
    return DataOrigin(spec.id, kwargs, limit, wrappers=wrappers)


def _with_infos(spaces: Spaces, infos: dict[str, Any]) -> Spaces:
    """Return the spaces with those masks, privileged entries and costs that `infos` has."""
    size = spaces.action.mask_size
    has_masks = np.shape(infos.get(MASK, ()))[1:] == (size,)
    return replace(
        with_masks(spaces, size if has_masks else 0),
        privileged=spaces.privileged if "privileged" in infos else (),
        costs=spaces.costs if "cost" in infos else 0,
    )


def _import_minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError:
        raise TdrlError('This needs Minari: pip install "minari[hdf5]"') from None
    return minari


def _minari_episodes(minari: Any, buffers: list[EpisodicBuffer], spaces: Spaces) -> Iterator[Any]:
    others = [field for field in buffers[0].fields if field.key not in _EXPORTED]
    for episode in (episode for buffer in buffers for episode in buffer.episodes()):
        after = episode["next"]
        terminated, truncated = (after[key].numpy()[:, 0] for key in ("terminated", "truncated"))
        truncated[-1] |= not terminated[-1]  # an unfinished episode
        yield minari.data_collector.EpisodeBuffer(
            observations=torch.cat([episode["observation"][:1], after["observation"]]).numpy(),
            actions=spaces.action.to_env(episode["action"].numpy()),
            rewards=after["reward"].numpy().reshape(-1),
            terminations=terminated,
            truncations=truncated,
            infos={_info_name(field): _as_info(episode, field) for field in others},
        )


def _info_name(field: Field) -> str:
    return ".".join(field.key).removeprefix("next.")


def _as_info(episode: TensorDictBase, field: Field) -> np.ndarray:
    """Minari has an info for the reset too, where a step's entry is 0."""
    values = episode[field.key].numpy()
    if field.kind == "observation":
        return np.concatenate([values[:1], episode["next", *field.key].numpy()])
    return np.concatenate([np.zeros_like(values[:1]), values])


def _transitions(episode: Any, spaces: Spaces, task: Spaces) -> TensorDictBase:
    """`spaces` are the dataset's own, and `task` says which of its infos belong to the steps."""
    steps, infos = len(episode.rewards), episode.infos or {}
    observed = spaces.encode(episode.observations)
    for key in (key for key in (*task.images, *task.extra_keys) if key in infos):
        observed.setdefault(key, infos[key] != 0 if key == MASK else infos[key])
    actions = spaces.action.from_env(episode.actions)
    after = {
        **{key: value[1:] for key, value in observed.items()},
        "reward": np.asarray(episode.rewards, np.float32).reshape(steps, 1),
        "terminated": np.asarray(episode.terminations, bool).reshape(steps, 1),
        "truncated": np.asarray(episode.truncations, bool).reshape(steps, 1),
    }
    if task.costs:
        after["cost"] = np.asarray(infos["cost"][1:], np.float32).reshape(steps, task.costs)
    before = {key: value[:-1] for key, value in observed.items()}
    return TensorDict({**before, "action": actions, "next": after}, [steps])


def _box_of(dtype: np.dtype[Any], shape: tuple[int, ...]) -> gymnasium.spaces.Box:
    whole = dtype.kind in "iu"
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-np.inf, np.inf)
    return gymnasium.spaces.Box(low, high, shape, dtype.type)


def _action_space(spaces: Spaces) -> Any:
    action, kinds = spaces.action, gymnasium.spaces
    plain = Leaf(shape=action.shape, dtype=action.dtype, is_box=bool(action.low))
    least, most = (action.to_env(x[0] if action.discrete else x) for x in action.limits)
    found = []
    for leaf in action.leaves or (plain,):
        low, high = (np.asarray(leaf.take(end), leaf.dtype) for end in (least, most))
        own: Any
        if leaf.is_box:
            own = kinds.Box(low, high, leaf.shape, low.dtype.type)
        elif leaf.is_discrete:
            own = kinds.Discrete(int(high) - int(low) + 1, start=int(low))
        else:
            own = kinds.MultiDiscrete(high.astype(int) - low + 1, start=low)
        found.append((leaf, own))
    return nest(found, kinds.Dict, kinds.Tuple)
