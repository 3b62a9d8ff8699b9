"""Saving and restoring the episodes in progress of any `EnvBase`, with its transforms."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import envs
from torchrl.envs import Compose, EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv

from tdrl.envs.stock.reset_cost import ResetCost
from tdrl.errors import EnvError

# All that these remember is in their state_dict, or in the entries that pass from step to step.
# Any other transform, a subclass too, may keep more.
_FULLY_SAVED = {
    *(envs.RewardScaling, envs.RewardClipping, envs.RewardSum, envs.SignTransform),
    *(envs.StepCounter, envs.InitTracker, envs.TensorDictPrimer, ResetCost),
    *(envs.ObservationNorm, envs.VecNorm, envs.VecNormV2, envs.CatFrames, envs.ClipTransform),
    *(envs.DoubleToFloat, envs.DTypeCastTransform, envs.CatTensors, envs.RenameTransform),
    *(envs.SelectTransform, envs.ExcludeTransform, envs.FlattenObservation),
    *(envs.SqueezeTransform, envs.UnsqueezeTransform, envs.PermuteTransform),
    *(envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.CenterCrop),
}


def layers(env: EnvBase) -> list[EnvBase]:
    """Return `env` and the envs that it transforms, with the innermost last."""
    return [env, *layers(env.base_env)] if isinstance(env, TransformedEnv) else [env]


def transforms(env: EnvBase) -> list[Transform]:
    """Return all transforms around `env`, with every `Compose` taken apart."""
    return [part for layer in layers(env)[:-1] for part in taken_apart(layer.transform)]


def taken_apart(transform: Transform) -> list[Transform]:
    """Return the members of a `Compose`, at any depth, or else the transform itself."""
    if type(transform) is not Compose:
        return [transform]
    return [part for member in transform for part in taken_apart(member)]


def transform_state(env: EnvBase) -> list[Any]:
    """Copy the `state_dict` of each transform, as far as it is tensors and plain values."""
    parts = _stateful_parts(env)  # a closed batch would start its members again to answer
    return [None if vars(part).get("is_closed") else _plain(part.state_dict()) for part in parts]


def load_transform_state(env: EnvBase, state: list[Any]) -> None:
    """Load what `transform_state` returned into an env that has been reset at least once."""
    try:
        for part, own in zip(_stateful_parts(env), state, strict=True):
            if own:
                part.load_state_dict(_plain(own))
    except (KeyError, RuntimeError, ValueError) as error:
        raise EnvError(
            f"The env's transforms are not those that were saved ({error!s:.200}). Resume with "
            "the env that the run began with."
        ) from error


def save_entries(tensordict: TensorDictBase) -> list[Any]:
    """Copy the tensors of a TensorDict, as pairs of a key and a value."""
    items = tensordict.items(True, True)
    return [[key, value.detach().clone()] for key, value in items if torch.is_tensor(value)]


def load_entries(tensordict: TensorDictBase, entries: list[Any]) -> None:
    """Put what `save_entries` returned into `tensordict`."""
    for key, value in entries:
        tensordict.set(key if isinstance(key, str) else tuple(key), value.clone())


def save_progress(env: EnvBase, carried: TensorDictBase | None) -> dict[str, Any]:
    """Describe where `env` stands, for `restore_progress`.

    Args:
        env: Any env. Its episodes can be saved if it is from `make_env`, under any transforms.
        carried: The input of its next step, or None if that is lost.
    """
    base = layers(env)[-1]
    # On the class, since SerialEnv and the wrappers answer for any attribute of their members.
    has_snapshots = hasattr(type(base), "snapshot") and hasattr(type(base), "restore")
    state: dict[str, Any] = {"episodes": base.snapshot() if has_snapshots else None}
    if _stateful_parts(env):
        state["transforms"] = transform_state(env)
    if state["episodes"] is not None and carried is not None:
        observed = {*env.observation_spec.keys(), *env.done_keys}
        if env is not base or not observed.issuperset(carried.keys()):
            state["carried"] = save_entries(carried)
    return state


def restore_progress(
    env: EnvBase, state: Mapping[str, Any], reset: Callable[[], TensorDictBase], replay: bool = True
) -> list[int]:
    """Bring `env` back to where `save_progress` found it, or else start new episodes.

    Args:
        env: An env like the saved one, which has been reset at least once.
        reset: Resets `env`, and returns the input of its next step, which is then changed in place.
        replay: If false, all episodes start anew.

    Returns:
        The envs whose episodes started anew. Their transforms still keep what was saved of them.
    """
    base, everyone = layers(env)[-1], list(range(env.batch_size.numel()))
    whole = not transforms(env) or ("carried" in state and not lossy_transforms(env))
    restarted = everyone
    if state["episodes"] is not None:
        restarted = base.restore(state["episodes"], replay=replay and whole)
    if 0 < len(restarted) < len(everyone) and "carried" in state:  # that cannot be split by env
        restarted = base.restore(state["episodes"], replay=False)
    if "transforms" in state:
        load_transform_state(env, state["transforms"])
    carried = reset()
    if not restarted:  # take back what the reset did
        load_transform_state(env, state.get("transforms", []))
        load_entries(carried, state.get("carried", []))
    return restarted


def lossy_transforms(env: EnvBase) -> list[str]:
    """Name the transforms around `env` that may remember more than a checkpoint holds."""
    return [type(part).__name__ for part in transforms(env) if type(part) not in _FULLY_SAVED]


def _stateful_parts(env: EnvBase) -> list[Any]:
    parts, base = transforms(env), layers(env)[-1]
    # A batch answers with the state of its members' transforms.
    return [*parts, base] if isinstance(base, SerialEnv | ParallelEnv) else parts


def _plain(state: Any) -> Any:
    """Copy a tree of tensors and JSON values; return None if it holds anything else."""

    def copy(node: Any) -> Any:
        if isinstance(node, Mapping | TensorDictBase):
            return {key: copy(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [copy(value) for value in node]
        if isinstance(node, torch.Tensor) and not torch.nn.parameter.is_lazy(node):
            return node.detach().clone()
        if isinstance(node, bool | int | float | str | None):
            return node
        raise TypeError

    try:
        return copy(state)
    except TypeError:
        return None
