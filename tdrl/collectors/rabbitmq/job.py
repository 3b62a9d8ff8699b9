"""What a worker is to do, as plain data. It can name only what tdrl itself has listed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import nn

from tdrl.envs import SimulatorEnv, make_env
from tdrl.envs.mujoco_setup import enable_rendering
from tdrl.envs.registry import canonical_name, import_function
from tdrl.errors import BrokerError
from tdrl.modules import Explorer
from tdrl.modules.descriptions import describe_explorer, rebuild_explorer

_MAX_ENVS, _MAX_STEPS = 4_096, 1_000_000


def tdrl_version() -> str:
    try:
        return metadata.version("tdrl")
    except metadata.PackageNotFoundError:
        return "unknown"


@dataclass(frozen=True)
class Job:
    version: str
    env: str
    env_options: dict[str, Any]
    spaces: dict[str, Any]
    num_envs: int
    steps_per_batch: int
    seed: int
    explorer: dict[str, Any] | None
    """None for a policy that workers have to build from their own command line."""

    @classmethod
    def of(cls, name: str, env: SimulatorEnv, policy: nn.Module, **settings: Any) -> "Job":
        explorer = describe_explorer(policy) if isinstance(policy, Explorer) else None
        return cls(tdrl_version(), name, spaces=_spaces(env), explorer=explorer, **settings)

    @classmethod
    def from_json(cls, data: Any) -> "Job":
        theirs = data.get("version") if isinstance(data, dict) else None
        if theirs != tdrl_version():
            raise BrokerError(
                f"The run has tdrl {theirs!s:.40}, and this worker {tdrl_version()}. "
                "Install the same version on both."
            )
        try:
            job = cls(**data)
            if not (0 < job.num_envs <= _MAX_ENVS and 0 < job.steps_per_batch <= _MAX_STEPS):
                raise ValueError(f"at most {_MAX_ENVS:,} envs and {_MAX_STEPS:,} steps a batch")
        except (TypeError, ValueError) as error:
            raise BrokerError(f"The run's job is not usable: {error}.") from error
        return job

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def make_env(
        self, own_name: str | None, own_kwargs: Mapping[str, Any], seed: int
    ) -> SimulatorEnv:
        if own_name is None and ":" in self.env:
            raise BrokerError(
                f"The run's env is {self.env!r:.200}, and a worker imports nothing that a message "
                "names. If you trust it, give it to the worker as --env."
            )
        if (theirs := self.env_options.get("kwargs") or {}) != own_kwargs:
            raise BrokerError(
                f"The run's env has the arguments {theirs!r:.200}. They could name code to run, so "
                "give the worker the same as --env-kwargs."
            )
        if self.env_options.get("pixels"):
            enable_rendering()
        name = canonical_name(own_name or self.env)
        # A factory's module may lie elsewhere on this machine.
        if name.rpartition(":")[2] != self.env.rpartition(":")[2]:
            raise BrokerError(f"This worker's env is {name}, and the run's is {self.env!r:.200}.")
        options = {key: self.env_options[key] for key in _SHARED_OPTIONS if key in self.env_options}
        env = make_env(name, seed, num_envs=self.num_envs, kwargs=own_kwargs, **options)
        if _spaces(env) != self.spaces:
            raise BrokerError(
                f"{name} has other observations, actions or costs here than in the run. "
                "Install the same version of the env on both."
            )
        return env

    def make_policy(self, own_factory: str | None, env: SimulatorEnv) -> nn.Module:
        if own_factory is not None:
            policy: nn.Module = import_function(own_factory)(env)
            return policy
        if self.explorer is None:
            raise BrokerError(
                "The run has a policy of its own making. Give the worker --policy module:function, "
                "where the function takes the env and returns that policy."
            )
        return rebuild_explorer(self.explorer, env.spaces)


_SHARED_OPTIONS = (
    "action_repeat",
    "max_episode_steps",
    "reset_cost",
    "pixels",
    "frame_stack",
    "costs",
)


def shared_weights(policy: nn.Module) -> TensorDictBase:
    """What workers take over, sharing memory with `policy`. Exploration noise stays their own."""
    module = policy.policy if isinstance(policy, Explorer) else policy
    return TensorDict(dict(module.state_dict()))


def _spaces(env: SimulatorEnv) -> dict[str, Any]:
    spaces: dict[str, Any] = json.loads(json.dumps(env.spaces.to_json()))
    return spaces
