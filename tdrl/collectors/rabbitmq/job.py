"""What a worker is to do, as plain data. It can name only what tdrl itself has listed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from tdrl import codec
from tdrl.collectors.rabbitmq import factories
from tdrl.collectors.rabbitmq.factories import Factory
from tdrl.envs import make_env
from tdrl.envs.building.registry import canonical_name
from tdrl.envs.simulators.mujoco_setup import enable_rendering
from tdrl.errors import BrokerError
from tdrl.importing import short_name
from tdrl.modules import Explorer
from tdrl.modules.remote_explorer import describe_explorer, rebuild_explorer
from tdrl.secrecy import hidden
from tdrl.spaces import Spaces

UNNAMED = "object:"
"""How the name of an env starts whose factory cannot be imported."""

_MAX_ENVS, _MAX_STEPS = 4_096, 1_000_000
_SHARED_OPTIONS = (
    "action_repeat",
    "max_episode_steps",
    "reset_cost",
    "simulator",
    "pixels",
    "frame_stack",
    "history",
    "last_action",
    "costs",
    "action_masks",
    "privileged",
    "info",
    "max_correction",
)


def tdrl_version() -> str:
    """Return the installed version of tdrl, which a run and its workers must share."""
    try:
        return metadata.version("tdrl")
    except metadata.PackageNotFoundError:
        return "unknown"


@dataclass(frozen=True)
class Job:
    """The learner's answer to a worker that joins.

    Attributes:
        version: The learner's version of tdrl.
        env: The env's name. A worker compares it with its own, and never imports it.
        env_options: The arguments of `make_env`.
        spaces: The env's `Spaces` as JSON; empty if neither it nor the policy has any.
        num_envs: The number of envs that each worker steps.
        steps_per_batch: The steps of each env in a batch.
        seed: What the workers' seeds are derived from.
        explorer: The policy's description; None if workers have to build it themselves.
        specs: The dtype and shape of each entry of a TorchRL env that is stepped as its factory
            gives it; None for an env from `make_env`.
    """

    version: str
    env: str
    env_options: dict[str, Any]
    spaces: dict[str, Any]
    num_envs: int
    steps_per_batch: int
    seed: int
    explorer: dict[str, Any] | None
    specs: dict[str, str] | None = None

    @classmethod
    def of(
        cls, name: str, env: EnvBase, policy: nn.Module, as_given: bool, **settings: Any
    ) -> "Job":
        """Describe the job of stepping `env` with `policy`. `settings` are the other fields."""
        explorer = describe_explorer(policy) if isinstance(policy, Explorer) else None
        if as_given:
            spaces = _json(policy.policy.spaces) if isinstance(policy, Explorer) else {}
        else:
            spaces = _json(env.spaces)
        specs = _specs(env) if as_given else None
        return cls(tdrl_version(), name, spaces=spaces, explorer=explorer, specs=specs, **settings)

    @classmethod
    def from_json(cls, data: Any) -> "Job":
        """Read what `to_json` returned, and raise `BrokerError` if this worker cannot do it."""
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
        """Return the fields as a JSON object, without secrets."""
        return asdict(self) | {"env_options": hidden(self.env_options)}

    def make_env(
        self,
        own_name: Factory | None,
        own_kwargs: Mapping[str, Any],
        seed: int,
        controller: Any = None,
    ) -> EnvBase:
        """Build the worker's batch of envs, and check that it is the run's.

        All that may run code is from the worker's user: `own_name`, `own_kwargs` and `controller`.
        """
        if own_name is None and (":" in self.env or self.specs is not None):
            raise BrokerError(
                f"The run's env is {self.env!r:.200}, and a worker imports nothing that a message "
                "names. If you trust it, give it to the worker as --env."
            )
        if (theirs := hidden(self.env_options.get("kwargs") or {})) != hidden(dict(own_kwargs)):
            raise BrokerError(
                f"The run's env has the arguments {theirs!r:.200}. They could name code to run, so "
                "give the worker the same as --env-kwargs."
            )
        self._require_controller(controller)
        if self.env_options.get("pixels"):
            enable_rendering()
        source = self.env if own_name is None else own_name
        if isinstance(source, str):
            source = canonical_name(source)
            # A factory's module may lie elsewhere on this machine.
            is_other = source.rpartition(":")[2] != self.env.rpartition(":")[2]
            if is_other and not self.env.startswith(UNNAMED):
                raise BrokerError(
                    f"This worker's env is {source}, and the run's is {self.env!r:.200}."
                )
        if self.specs is not None:
            return self._make_as_given(source, own_kwargs, seed, self.specs)
        options = {key: self.env_options[key] for key in _SHARED_OPTIONS if key in self.env_options}
        env = make_env(
            source,
            seed,
            num_envs=self.num_envs,
            kwargs=own_kwargs,
            controller=controller,
            **options,
        )
        if _json(env.spaces) != self.spaces:
            raise _other_env(source)
        return env

    def make_policy(self, own_factory: Factory | None, env: EnvBase) -> nn.Module:
        """Build the worker's policy for `env`: by the user's factory, or else as described."""
        if own_factory is not None:
            return factories.build_policy(own_factory, env)
        if self.explorer is None:
            raise BrokerError(
                "The run has a policy of its own making. Give the worker --policy module:function, "
                "where the function takes the env and returns that policy."
            )
        if self.specs is None:
            return rebuild_explorer(self.explorer, env.spaces)
        spaces = Spaces.from_json(self.spaces)
        if not factories.has_spaces(env, spaces):
            raise BrokerError("The run's policy does not fit its env's observations or actions.")
        return rebuild_explorer(self.explorer, spaces)

    def _require_controller(self, own: Any) -> None:
        theirs = self.env_options.get("controller")
        if theirs is not None and own is None:
            raise BrokerError(
                f"The run corrects the controller {theirs!r:.200}, and a worker imports nothing "
                "that a message names. If you trust it, give it to the worker as --controller."
            )
        if isinstance(own, str) and short_name(own) != short_name(str(theirs)):
            raise BrokerError(f"This worker's controller is {own}, and the run's {theirs!r:.200}.")

    def _make_as_given(
        self, source: Factory, kwargs: Mapping[str, Any], seed: int, specs: dict[str, str]
    ) -> EnvBase:
        build = partial(factories.build_as_given, source, kwargs)
        if (env := build()) is None:
            raise _other_env(source)
        env = factories.as_batch(env, build, self.num_envs, track_init="is_init" in specs)
        if _specs(env) != specs:
            raise _other_env(source)
        env.set_seed(seed)
        return env


def _other_env(source: Factory) -> BrokerError:
    return BrokerError(
        f"{source} has other observations, actions or costs here than in the run. "
        "Install the same version of the env on both."
    )


def _json(spaces: Spaces) -> dict[str, Any]:
    return dict(json.loads(json.dumps(spaces.to_json())))


def _specs(env: EnvBase) -> dict[str, str]:
    layout = codec.layout_of(env.fake_tensordict())
    return {".".join(key): f"{dtype}{list(shape)}" for key, (dtype, shape) in layout.items()}
