"""A run's envs: one to evaluate on, and one to train on unless workers do that."""

from contextlib import ExitStack
from typing import Any

import torch
from torchrl.envs import EnvBase, ObservationNorm, Transform, VecNorm, VecNormV2

from tdrl.config.run_config import RunConfig
from tdrl.envs import FlatEnv, NativeEnv, make_env
from tdrl.envs.episodes import derive_seed
from tdrl.envs.progress import transforms
from tdrl.envs.sources import is_env
from tdrl.errors import TdrlError, log
from tdrl.modules.policy import stored_spaces

_EVALUATION_STREAM = 3  # a branch of the run's seed
_MAX_EVALUATION_ENVS = 10


class RunEnvs:
    """Builds the env that a run is evaluated on, and on request the one that it trains on.

    Args:
        config: The run's settings, with its env filled in.
        cleanup: Closes the envs.
    """

    def __init__(self, config: RunConfig, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        # A run keeps the entries that it began with. Probing for costs is timed, so is done once.
        stored = stored_spaces(config.resume) if config.resume else None
        self._costs: int | None = stored.costs if stored else None
        self._features = stored.features if stored else ()
        self.evaluation_seed = derive_seed(config.seed, _EVALUATION_STREAM)
        count = min(max(config.eval_episodes, 1), _MAX_EVALUATION_ENVS)
        if config.eval_env is None:
            self.evaluation = self._make(config, config.env, self.evaluation_seed, count, True)
        else:
            count = 1 if is_env(config.eval_env) else count
            self.evaluation = self._make(config, config.eval_env, self.evaluation_seed, count)
        self.spaces = self.evaluation.spaces
        self.vector_size = self.evaluation.members if config.eval_env is None else 0
        """The size of the training env, if that is known to be a batch already; or else 0."""

    def training(self, config: RunConfig) -> FlatEnv:
        """Build the env to train on, with the batch size [config.num_envs]."""
        env = self._make(config, config.env, config.seed, config.num_envs)
        if env.spaces != self.spaces:
            raise TdrlError("--eval-env must have the observations, actions and costs of --env.")
        if env.batch_size != (config.num_envs,):
            raise TdrlError(
                f"--env is a batch of {env.members} envs. With --eval-env, also give "
                f"--num-envs {env.members}."
            )
        pairs = zip(_transforms(env), _transforms(self.evaluation), strict=False)
        if names := [type(own).__name__ for own, other in pairs if _differ(own, other)]:
            log.warning(
                f"The env's {names[0]} has other statistics in each copy of the env, so "
                "evaluations see other numbers than training, and a saved policy does not include "
                "them. Give it fixed statistics, or leave it out: tdrl can normalise by itself."
            )
        return env

    def _make(
        self, config: RunConfig, source: Any, seed: int, count: int, copies_only: bool = False
    ) -> FlatEnv:
        options = config.env_options()
        options.update(num_envs=count, copies_only=copies_only)
        env = make_env(source, seed, costs=self._costs, features=self._features, **options)
        self._cleanup.callback(env.close)
        self._costs = env.spaces.costs
        return env


def _transforms(env: FlatEnv) -> list[Transform]:
    """Return the transforms of the user's `EnvBase` inside `env`, or of its first member."""
    holder = env if isinstance(env, NativeEnv) else getattr(env.streams[0], "simulator", None)
    inner = getattr(holder, "env", None)
    return transforms(inner) if isinstance(inner, EnvBase) else []


def _differ(first: Transform, second: Transform) -> bool:
    if isinstance(first, ObservationNorm) and isinstance(second, ObservationNorm):
        return not (torch.equal(first.loc, second.loc) and torch.equal(first.scale, second.scale))
    return isinstance(first, VecNorm | VecNormV2) and not first.frozen
