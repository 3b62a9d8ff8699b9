"""A run's envs: one to evaluate on, and one to train on unless workers do that."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchrl.envs import EnvBase

from tdrl.config.run_config import RunConfig
from tdrl.envs import FlatEnv, SimulatorEnv, make_env
from tdrl.envs.batches.singles import SingleEnvs
from tdrl.envs.batches.vector import VectorBatch
from tdrl.envs.building.factory import ONLY_ONE, OnlyOneError, SimulatorFactory, is_batch, is_env
from tdrl.envs.building.nesting import share_a_simulator
from tdrl.envs.building.registry import is_registered_by_user
from tdrl.envs.engine.episodes import warn_of_own_limit
from tdrl.envs.plants import Plant
from tdrl.envs.probes.lasting import lasting_state, remembering_wrapper
from tdrl.envs.stock.progress import layers
from tdrl.errors import EnvError, TdrlError, log
from tdrl.modules.saving.form import stored_spaces
from tdrl.randomness import derive_seed

_EVALUATION_STREAM = 3  # a branch of the run's seed
_MAX_EVALUATION_ENVS = 10


class RunEnvs:
    """Builds the env that a run is evaluated on, and on request the one that it trains on.

    Attributes:
        shared: Whether training and evaluation take turns on a simulator that exists only once.
        ahead: The env of `training_ahead`, until `training` hands it out.
    """

    plant: Plant | None = None

    def __init__(self, config: RunConfig, cleanup: ExitStack) -> None:
        self._cleanup, self._built = cleanup, list[FlatEnv]()
        # A run keeps the entries that it began with. Probing for costs is timed, so is done once.
        stored = stored_spaces(config.resume) if config.resume else None
        self._costs: int | None = stored.costs if stored else None
        self._features = stored.features if stored else ()
        self.shared = self._only_one = False
        self.ahead: FlatEnv | None = None
        self._trained: SingleEnvs | None = None  # that trains on the shared simulator
        self.evaluation_seed = derive_seed(config.seed, _EVALUATION_STREAM)
        self.evaluation = self._make_evaluation(config)
        self.spaces = self.evaluation.spaces
        is_sized = config.eval_env is None and config.simulator == "default"
        self.vector_size = self.evaluation.members if is_sized else 0
        """The size of the training env, if that is known to be a batch already; or else 0."""
        asked, own = config.max_episode_steps or 0, self.spaces.time_limit
        self._expected_length = 0 if config.resume is not None else asked
        if own is not None and own < asked:
            warn_of_own_limit(asked, own)
            self._expected_length = 0  # or the env would say it again
        if config.frame_stack > 1 and not self.spaces.images and config.resume is None:
            raise EnvError(
                f"--frame-stack {config.frame_stack} stacks images, and this env shows none. Leave "
                "it out. For a policy with a memory, give --recurrent gru; for the last "
                f"observations, --history {config.frame_stack}."
            )
        evaluated = config.env if config.eval_env is None else config.eval_env
        self._check_wrappers(config, evaluated, self.evaluation)
        if config.distributed and config.eval_env is not None:
            self._check_wrappers(config, config.env, None)

    def training(self, config: RunConfig) -> FlatEnv:
        """Build the env to train on, with the batch size [config.num_envs]."""
        if (env := self.ahead) is not None:
            self.ahead = None
            return env
        env = self._make_training(config)
        if env.spaces != self.spaces:
            raise TdrlError("--eval-env must have the observations, actions and costs of --env.")
        if env.batch_size != (config.num_envs,):
            raise TdrlError(
                f"--env is a batch of {env.members} envs. With --eval-env, also give "
                f"--num-envs {env.members}."
            )
        if not config.distributed:
            self.admit(env)
        if config.eval_env is not None:
            self._check_wrappers(config, config.env, env)
        env.episodes.expected_length = self._expected_length
        if isinstance(batch := env.episodes.batch, VectorBatch):
            batch.needs_final_observations = config.needs_final_observations
        self._built.append(env)
        return env

    def training_ahead(self, config: RunConfig) -> FlatEnv:
        """Build the env that the next call of `training` returns."""
        self.ahead = self.training(config)
        return self.ahead

    def can_repeat(self) -> bool:
        """Tell whether the envs that have been built could hold an action for several frames."""
        batches = [env.episodes.batch for env in (self.evaluation, *self._built)]
        is_whole = any(isinstance(each, VectorBatch) and not each.selective for each in batches)
        return not (is_whole or self.spaces.masks)

    def set_repeat(self, frames: int) -> None:
        """Give those envs another action repeat, and drop the steps that they have played ahead."""
        for env in (self.evaluation, *self._built):
            env.episodes.action_repeat, env.played = frames, None

    def has_built(self, env: object) -> bool:
        """Tell whether an env is from `training`."""
        return any(env is own for own in self._built)

    def admit(self, env: EnvBase) -> None:
        """Take note of an env that will be trained on, in case evaluation steps its simulator."""
        if self.shared or not share_a_simulator(env, self.evaluation):
            return
        base = layers(env)[-1]
        batch = base.episodes.batch if isinstance(base, FlatEnv) else None
        if isinstance(batch, SingleEnvs) and batch.size == 1:
            when, self._trained = "between episodes", batch
        elif batch is not None and not isinstance(batch, SingleEnvs):
            when = "only at the end"
        else:
            raise EnvError(f"Training and evaluation share one simulator. {ONLY_ONE}")
        self.shared = True
        log.warning(
            f"Training and evaluation share one simulator, so the policy is evaluated {when}, "
            "and there is no video. If it is a physical plant, give --real."
        )

    def when_free(self, evaluate: Callable[[], None]) -> None:
        """Call `evaluate` now, or on a shared simulator when the episode has ended.

        On a shared batch, whose episodes never all end at once, it is not called.
        """
        batch = self._trained
        if not self.shared:
            evaluate()
        elif batch is not None:

            def once() -> None:
                batch.before_reset = None
                evaluate()

            batch.before_reset = once

    def _make_evaluation(self, config: RunConfig) -> FlatEnv:
        count, seed = min(max(config.eval_episodes, 1), _MAX_EVALUATION_ENVS), self.evaluation_seed
        try:
            if config.eval_env is None:
                return self._make(config, config.env, seed, count, copies_only=True)
            count = 1 if is_env(config.eval_env) else count
            return self._make(config, config.eval_env, seed, count)
        except OnlyOneError as error:
            self._only_one = config.eval_env is None
            takes_several = self._only_one and config.num_envs > 1 and not is_batch(error.env)
            if error.env is None or takes_several or config.subprocess_envs:
                raise
            self._costs = self._costs or 0  # there is no spare env to try out
            return self._make(config, error.env, seed, 1, kwargs=None)

    def _make_training(self, config: RunConfig) -> FlatEnv:
        own = self.evaluation
        if not self._only_one:
            try:
                return self._make(config, config.env, config.seed, config.num_envs)
            except Exception as error:
                alone = not isinstance(own, SimulatorEnv) or own.batch_size.numel() == 1
                fits = alone and own.batch_size == (config.num_envs,) and not config.subprocess_envs
                problem = f"A second env cannot be built ({error!r:.300})."
                if config.eval_env is None and fits:
                    log.warning(problem)
                elif config.eval_env is not None or isinstance(error, TdrlError):
                    raise
                else:
                    raise EnvError(f"{problem} {ONLY_ONE}") from error
        if not isinstance(own, SimulatorEnv):
            own.set_seed(config.seed)
            return own
        options: dict[str, Any] = config.env_options()
        options |= {"kwargs": None, "features": self.spaces.features}
        simulator = own.episodes.batch.envs[0]
        return make_env(simulator, config.seed, num_envs=1, costs=self._costs, **options)

    def _make(self, config: RunConfig, source: Any, seed: int, count: int, **more: Any) -> FlatEnv:
        options: dict[str, Any] = config.env_options() | {"num_envs": count} | more
        env = make_env(source, seed, costs=self._costs, features=self._features, **options)
        self._cleanup.callback(env.close)
        self._costs = env.spaces.costs
        return env

    def _check_wrappers(self, config: RunConfig, source: Any, env: FlatEnv | None) -> None:
        """Refuse wrappers that would give a policy other returns in each copy of the env.

        `env` is what was built from `source`, if anything.
        """
        if isinstance(source, str) and ":" not in source and not is_registered_by_user(source):
            return  # one of the suites' own tasks
        spares = SimulatorFactory(source, config.env_kwargs, copies_only=True)
        seen = spares.take_any(0) if env is None or config.subprocess_envs else env
        problem = lasting_state(seen, spares)
        if env is self.evaluation:  # for training alone, a wrapper may be a curriculum
            problem = problem or remembering_wrapper(seen, spares)
        if seen is not env:
            seen.close()
        if problem:
            raise EnvError(problem)
