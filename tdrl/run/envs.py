"""A run's envs: one to evaluate on, and one to train on unless workers do that."""

from contextlib import ExitStack
from typing import Any

from tdrl.config.run_config import RunConfig
from tdrl.envs import SimulatorEnv, make_env
from tdrl.envs.episodes import derive_seed
from tdrl.envs.sources import is_env
from tdrl.errors import TdrlError
from tdrl.modules.policy import stored_costs

_EVALUATION_STREAM = 3  # a branch of the run's seed
_MAX_EVALUATION_ENVS = 10


class RunEnvs:
    """They are closed with `cleanup`."""

    def __init__(self, config: RunConfig, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        # Probing for costs is timed, so it is done once in a run's life.
        self._costs = stored_costs(config.resume) if config.resume else None
        self.evaluation_seed = derive_seed(config.seed, _EVALUATION_STREAM)
        count = min(max(config.eval_episodes, 1), _MAX_EVALUATION_ENVS)
        if config.eval_env is None:
            self.evaluation = self._make(config, config.env, self.evaluation_seed, count, True)
        else:
            count = 1 if is_env(config.eval_env) else count
            self.evaluation = self._make(config, config.eval_env, self.evaluation_seed, count)
        self.spaces = self.evaluation.spaces
        self.vector_size = self.evaluation.members if config.eval_env is None else 0
        """Of the training env, if that is known to be a vector env."""

    def training(self, config: RunConfig) -> SimulatorEnv:
        env = self._make(config, config.env, config.seed, config.num_envs)
        if env.spaces != self.spaces:
            raise TdrlError("--eval-env must have the observations, actions and costs of --env.")
        return env

    def _make(
        self, config: RunConfig, source: Any, seed: int, count: int, copies_only: bool = False
    ) -> SimulatorEnv:
        options = config.env_options()
        options.update(num_envs=count, copies_only=copies_only, costs=self._costs)
        env = make_env(source, seed, **options)
        self._cleanup.callback(env.close)
        self._costs = env.spaces.costs
        return env
