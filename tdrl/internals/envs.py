"""Private names for stepping envs: unchecked TensorDicts, and the inside of a `Collector`."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase


def unchecked_tensordict(
    tensors: dict[str, Any], batch_size: torch.Size, names: list[Any] | None = None
) -> TensorDictBase:
    """Build a TensorDict without checking the shapes of `tensors`, which must fit `batch_size`."""
    return TensorDict._new_unsafe(tensors, batch_size, names=names, nested=False)


def set_unchecked(tensordict: TensorDictBase, key: str, value: Any) -> None:
    """Set an entry without checking its shape or moving it to the TensorDict's device."""
    tensordict._set_str(key, value, validated=True, inplace=False)


def carrier_of(collector: Any) -> Any:
    """Return the TensorDict that a `Collector` gives its policy next; None once it is shut down."""
    return getattr(collector, "_carrier", None)


class LazyCarrier:
    """Lets a subclass of `Collector` go without the carrier, until something asks for it."""

    def make_carrier(self) -> TensorDictBase:
        """Return the input of the env's next step."""
        raise NotImplementedError

    def drop_carrier(self, frames: int) -> None:
        """Note that the env has made so many frames without the carrier, which is now stale."""
        vars(self)["_carrier"] = None
        self._record_stepped_frames(frames)  # type: ignore[attr-defined]

    @property
    def _carrier(self) -> Any:
        own = vars(self)
        if "_carrier" not in own:
            raise AttributeError("_carrier")
        if own["_carrier"] is None:
            own["_carrier"] = self.make_carrier()
        return own["_carrier"]

    @_carrier.setter
    def _carrier(self, carrier: Any) -> None:
        vars(self)["_carrier"] = carrier

    @_carrier.deleter
    def _carrier(self) -> None:
        del vars(self)["_carrier"]


def empty_batch_of(collector: Any) -> Any:
    """Return a `Collector`'s own TensorDict for its batches, as they are before `postproc`."""
    return collector._final_rollout


def counters_of(collector: Any) -> dict[str, Any]:
    """Return those counters of a `Collector` that have a say in what it collects."""
    counters = {}
    if collector.init_random_frames > 0 or collector.total_frames < math.inf:
        counters["frames"] = collector._frames
    if collector.track_traj_ids:
        counters["trajectories"] = dict(collector._traj_pool.state_dict())
    return counters


def set_counters(collector: Any, counters: dict[str, Any]) -> None:
    """Put back what `counters_of` returned."""
    collector._frames = counters.get("frames", collector._frames)
    if "trajectories" in counters:
        collector._traj_pool.load_state_dict(counters["trajectories"])


def skip_tidying(collector: Any, clear_devices: bool) -> None:
    """Stop a `Collector` from searching each batch for private keys.

    Unless `clear_devices`, it also stops taking the device off each step's TensorDict.
    """
    collector._exclude_private_keys = False
    collector._carrier_has_no_device &= clear_devices


def hides_final_observations(env: Any) -> bool:
    """Tell whether an `EnvBase` was built with `native_autoreset=True`."""
    return bool(vars(env).get("_torchrl_native_autoreset", False))


def wrapped_env(env: Any) -> Any:
    """Return the Gymnasium env or dm_env inside a wrapper such as `GymEnv`, or else None."""
    return vars(env).get("_env")
