"""Whether evaluation has the transforms under which a collector's policy learns."""

from collections import Counter
from typing import Any

from torchrl.envs import (
    CatTensors,
    DTypeCastTransform,
    FrameSkipTransform,
    InitTracker,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    Transform,
)

from tdrl.config.run_config import RunConfig
from tdrl.envs import FlatEnv
from tdrl.envs.building.factory import SimulatorFactory
from tdrl.envs.probes.lasting import parts_of
from tdrl.errors import EnvError

_BOOKKEEPING = DTypeCastTransform | RewardSum | StepCounter | InitTracker | TensorDictPrimer


def require_same_transforms(env: Any, policy: Any, evaluation: FlatEnv, config: RunConfig) -> None:
    """Refuse a collector's env with a transform that the policy needs and `evaluation` lacks."""

    def names(env: Any) -> Counter[str]:
        transforms = (part for part in parts_of(env) if isinstance(part, Transform))
        return Counter(
            type(t).__name__ for t in transforms if _matters(t, policy, evaluation, config)
        )

    if config.eval_env is not None or not (needed := names(env)):
        return
    own = names(evaluation)
    if config.subprocess_envs:  # their transforms are out of sight
        spares = SimulatorFactory(config.env, config.env_kwargs, copies_only=True)
        own = spares.try_spare(evaluation, names) or own
    if missing := needed - own:
        raise EnvError(
            f"Evaluation, video and export build the env from --env, and would lack the "
            f"collector's {', '.join(missing)}. Give a function that builds the env with its "
            "transforms, as --env module:factory."
        )


def _matters(transform: Transform, policy: Any, evaluation: FlatEnv, config: RunConfig) -> bool:
    """Whether the policy sees or does something else for it than it would in `evaluation`."""
    if isinstance(transform, _BOOKKEEPING):
        return False
    if isinstance(transform, FrameSkipTransform):
        return bool(transform.frame_skip != config.frames_per_decision)
    own_paths = [feature.path for feature in evaluation.spaces.features]
    if isinstance(transform, CatTensors) and _paths(transform.in_keys) == own_paths:
        return False  # it joins what tdrl joins too
    written, read = set(_paths(transform.out_keys)), _paths(getattr(policy, "in_keys", None))
    if not written and not type(transform).__module__.startswith("torchrl."):
        hooks = "_call", "_inv_call"  # with these, it need not name what it changes
        if any(getattr(type(transform), hook) is not getattr(Transform, hook) for hook in hooks):
            return True
    changes_input = written.intersection(read) if read else written - {("reward",)}
    return bool(changes_input or transform.in_keys_inv)


def _paths(keys: Any) -> list[tuple[str, ...]]:
    return [(key,) if isinstance(key, str) else tuple(key) for key in keys or ()]
