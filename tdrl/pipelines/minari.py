"""Buffers to and from local Minari datasets."""

import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.transfer import new_buffer
from tdrl.envs.foreign_spaces import gymnasium_spaces
from tdrl.envs.registry import canonical_name
from tdrl.envs.sources import make_simulator
from tdrl.errors import StorageError, TdrlError, log
from tdrl.spaces import Spaces

_EXPORTED = {("observation",), ("action",), ("next", "reward")}


def export_minari(path: str | Path, dataset_id: str, env: str | None = None) -> Path:
    """Write a buffer as a dataset under MINARI_DATASETS_PATH, and return the dataset's folder.

    Args:
        path: The buffer's folder, or its run's.
        dataset_id: A new id, such as `walker/sac-v0`.
        env: The env that the data is from, if the buffer names none or a `module:factory`.
    """
    minari = _import_minari()
    buffer = EpisodicBuffer.open(path)
    fields = {field.key: field for field in buffer.fields}
    if not len(buffer) or not fields.keys() >= _EXPORTED:
        raise StorageError(f"{buffer.path} has no steps with an observation and an action.")
    if left_out := sorted(".".join(key) for key in fields.keys() - _EXPORTED):
        log.warning("The dataset will not have the buffer's %s.", ", ".join(left_out))
    # A file's word is not enough to import a module, so a factory has to be named again.
    if env is None and (buffer.env is None or ":" in buffer.env):
        raise TdrlError("Say with --env which env the data is from; Minari records its actions.")
    name = canonical_name(env or str(buffer.env))
    simulator = make_simulator(name, seed=0)
    simulator.close()
    spaces, stored = simulator.spaces, fields["observation",]
    if spaces.agents:
        raise TdrlError("A Minari dataset has one agent, and this env has several.")
    if fields["action",].shape != tuple(spaces.action_spec().shape):
        raise StorageError(f"The actions in {buffer.path} are not those of {name}.")
    # Minari can rebuild the env only if the data is in that env's own terms.
    native = buffer.action_repeat == 1 and name in gymnasium.registry
    native = native and simulator.env.observation_space.shape == stored.shape

    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise TdrlError(f"A dataset id looks like walker/sac-v0, not {dataset_id!r}.") from None
    folder = Path(minari.storage.get_dataset_path(dataset_id))
    if folder.exists():
        raise StorageError(f"{folder} already exists. Give the dataset another name or version.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Minari asks for an author, a link and more
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                _minari_episodes(minari, buffer, spaces),
                env=name if native else None,
                observation_space=_box_of(np.dtype(stored.dtype), stored.shape),
                action_space=_action_space(spaces),
                jpeg_encoding=False,
            )
        dataset.storage.update_metadata(
            {"tdrl": {"env": name, "action_repeat": buffer.action_repeat}}
        )
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise StorageError(f"Cannot write {folder}: {error}") from error
        raise
    return folder


def import_minari(dataset: str, destination: str | Path, env: str | None = None) -> EpisodicBuffer:
    """Read a dataset into a new buffer, flattened as `make_env` would, and return that.

    Args:
        dataset: The id or the folder of a local dataset.
        destination: A new folder.
        env: The env's name for the buffer; the one that the dataset records if None.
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
        data = minari.MinariDataset(folder)
        spaces = gymnasium_spaces(data.observation_space, data.action_space)
        origin = metadata.get("tdrl") or {"env": data.env_spec and data.env_spec.id}
        name = canonical_name(env) if env else origin["env"]
        capacity = max(int(data.total_steps) + int(data.total_episodes), 1)
        with new_buffer(destination, capacity, name, origin.get("action_repeat", 1)) as buffer:
            for episode in data.iterate_episodes():
                if len(episode.rewards):
                    buffer.add_episode(_transitions(episode, spaces))
    except (OSError, ValueError, KeyError, AssertionError, RuntimeError) as error:
        raise StorageError(f"Cannot read the dataset at {folder}: {error}") from error
    return EpisodicBuffer.open(destination)


def _import_minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError:
        raise TdrlError('This needs Minari: pip install "minari[hdf5]"') from None
    return minari


def _minari_episodes(minari: Any, buffer: EpisodicBuffer, spaces: Spaces) -> Iterator[Any]:
    for episode in buffer.episodes():
        after = episode["next"]
        terminated, truncated = (after[key].numpy()[:, 0] for key in ("terminated", "truncated"))
        truncated[-1] |= not terminated[-1]  # an unfinished episode
        yield minari.data_collector.EpisodeBuffer(
            observations=torch.cat([episode["observation"][:1], after["observation"]]).numpy(),
            actions=spaces.action.to_env(episode["action"].numpy()),
            rewards=after["reward"].numpy().reshape(-1),
            terminations=terminated,
            truncations=truncated,
        )


def _transitions(episode: Any, spaces: Spaces) -> TensorDictBase:
    steps = len(episode.rewards)
    observed = spaces.encode(episode.observations)
    actions: np.ndarray
    if spaces.action.discrete:
        actions = np.asarray(episode.actions, np.int64).reshape(steps) - spaces.action.start
    elif spaces.action.parts:
        actions = np.asarray(episode.actions, np.int64).reshape(steps, -1) - spaces.action.starts
    else:
        actions = np.asarray(episode.actions, np.float32).reshape(steps, -1)
    after = {
        **{key: value[1:] for key, value in observed.items()},
        "reward": np.asarray(episode.rewards, np.float32).reshape(steps, 1),
        "terminated": np.asarray(episode.terminations, bool).reshape(steps, 1),
        "truncated": np.asarray(episode.truncations, bool).reshape(steps, 1),
    }
    before = {key: value[:-1] for key, value in observed.items()}
    return TensorDict({**before, "action": actions, "next": after}, [steps])


def _box_of(dtype: np.dtype[Any], shape: tuple[int, ...]) -> gymnasium.spaces.Box:
    whole = dtype.kind in "iu"
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-np.inf, np.inf)
    return gymnasium.spaces.Box(low, high, shape, dtype.type)


def _action_space(spaces: Spaces) -> gymnasium.Space[Any]:
    action = spaces.action
    if action.discrete:
        return gymnasium.spaces.Discrete(action.choices, start=action.start)
    if action.parts:
        parts, starts = (np.reshape(x, action.shape) for x in (action.parts, action.starts))
        return gymnasium.spaces.MultiDiscrete(parts, start=starts)
    low, high = (np.array(b, action.dtype).reshape(action.shape) for b in (action.low, action.high))
    return gymnasium.spaces.Box(low, high, action.shape, low.dtype.type)
