"""Collecting from a plant: in turns with learning, or on a clock in a thread of its own."""

import copy
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdrl.collectors.local import make_collector
from tdrl.collectors.weights import shared_weights, snapshot, strategy_settings
from tdrl.envs.plants import PlantEnv
from tdrl.envs.stock.progress import layers
from tdrl.errors import EnvError
from tdrl.internals.envs import empty_batch_of
from tdrl.modules import Explorer
from tdrl.randomness import OwnGenerator

Interlude = Callable[[], Callable[[], None]]
"""It uses the plant between two episodes, and returns what the batches' reader is then to call."""


class PlantCollector:
    """Yields a plant's steps in batches of [1, steps_per_batch], of which the last may be shorter.

    A TorchRL collector takes them one at a time, and the plant is reset only when a step follows.
    If the plant keeps a clock, that happens in a thread which never waits for the batches' reader.
    It acts with a copy of the policy on the CPU, which `update_policy_weights_` renews. Acting is
    never compiled, since any change could make it compile again in mid-episode.

    Args:
        env: A `PlantEnv`, under any transforms.

    Attributes:
        limit: It stops after so many steps.
        must_stop: It asks this before each step.
        taken: The steps so far.
    """

    def __init__(self, env: EnvBase, policy: nn.Module, steps_per_batch: int) -> None:
        base = layers(env)[-1]
        if not isinstance(base, PlantEnv):
            raise EnvError("With --real, this env would be a second one. Use run.make_env().")
        self.env, self.policy, self.requested_frames_per_batch = env, policy, steps_per_batch
        self.plant, self._base = base.plant, base
        self.limit, self.taken = math.inf, 0
        self.must_stop: Callable[[], object] = lambda: False
        self._acting = policy if self.plant.clock is None else copy.deepcopy(policy).cpu()
        self._collector = make_collector(env, self._acting, 1)
        self._steps: deque[dict[Any, np.ndarray]] = deque()
        self._interludes: deque[Interlude] = deque(maxlen=1)
        self._replies: deque[Callable[[], None]] = deque()
        self._updates: deque[Callable[[], None]] = deque(maxlen=1)  # only the newest counts
        own = {} if self._acting is policy else shared_weights(self._acting).detach()
        self._weights = {name: x.numpy() for name, x in own.items()}
        self._thread: threading.Thread | None = None
        self._has_news, self._is_halted = threading.Event(), False
        self._failure: BaseException | None = None

    @property
    def waiting(self) -> int:
        """The steps that have been taken, and not yet yielded."""
        return len(self._steps)

    def is_stopping(self) -> bool:
        """Tell whether it is to take no further step."""
        return self._is_halted or bool(self.must_stop())

    def __iter__(self) -> Iterator[TensorDictBase]:
        if self.plant.clock is not None and self._thread is None:
            self.update_policy_weights_()
            work = partial(self._keep_clock, OwnGenerator())
            self._thread = threading.Thread(target=work, name="tdrl plant", daemon=True)
            self._thread.start()
        size, goes_on = self.requested_frames_per_batch, True
        while True:
            while self._replies:
                self._replies.popleft()()
            if self._failure is not None:
                raise self._failure
            if goes_on and len(self._steps) < size:
                goes_on = self._step() if self._thread is None else self._wait()
            elif self._steps:
                yield self.take(size)
            else:
                return

    def take(self, most: int) -> TensorDictBase:
        """Return the oldest of the steps that are waiting."""
        steps = [self._steps.popleft() for _ in range(min(most, len(self._steps)))]
        columns = {key: np.concatenate([step[key] for step in steps], 1) for key in steps[0]}
        tensors = {key: torch.from_numpy(column) for key, column in columns.items()}
        return TensorDict(tensors, [1, len(steps)]).refine_names(None, "time")

    def blank_batch(self, steps: int) -> TensorDictBase:
        """Return a batch of zeros, with the entries of a real one."""
        return empty_batch_of(self._collector).expand(1, steps).clone().zero_()

    def between_episodes(self, interlude: Interlude) -> None:
        """Lend the plant before its next episode, in place of any loan that is still to come."""
        self._interludes.append(interlude)

    def update_policy_weights_(self) -> None:
        """Have the next step that can be taken by the policy as it is now."""
        policy = self.policy
        if self._acting is not policy:
            weights = {name: x.numpy() for name, x in snapshot(policy).items()}
            settings: list[tuple[Any, dict[str, Any]]] = []
            if isinstance(policy, Explorer):
                own = {"step": policy.step, "warming_up": policy.warming_up}
                settings = [(self._acting, own), (self._acting.strategy, strategy_settings(policy))]
            self._updates.append(partial(self._update_copy, weights, settings))

    def halt(self) -> None:
        """Take no further step, and wait for the present one."""
        self._is_halted = True
        if self._thread is not None:
            self._thread.join()

    def _update_copy(self, weights: dict[str, np.ndarray], settings: list[Any]) -> None:
        """It goes through NumPy, which is quick enough to fit between two steps."""
        for name, values in weights.items():
            self._weights[name][...] = values
        for owner, attributes in settings:
            for name, value in attributes.items():
                setattr(owner, name, value)

    def _step(self) -> bool:
        """Take a step or an interlude, and tell whether there was one to take."""
        if self.taken >= self.limit or self.is_stopping():
            return False
        if not self._base.is_playing:
            if self._interludes:
                self._replies.append(self._interludes.pop()())
                self._has_news.set()
                return True
            self._base.begin_episode()
            self._collector.reset()
        if not self.plant.may_act(self.is_stopping):
            return False
        if self._updates:
            self._updates.pop()()
        entries = self._collector.rollout().items(True, True)
        self._steps.append(step := {key: x.numpy(force=True).copy() for key, x in entries})
        self._base.is_playing = not step["next", "done"].any()
        self.taken += 1
        if len(self._steps) >= self.requested_frames_per_batch:
            self._has_news.set()
        return True

    def _keep_clock(self, generator: OwnGenerator) -> None:
        try:
            exploring = set_exploration_type(ExplorationType.RANDOM, thread_local=True)
            with self.plant.stepping(), generator, exploring:
                while self._step():
                    pass
        except BaseException as error:
            self._failure = error
        finally:
            self._is_halted = True
            self._has_news.set()

    def _wait(self) -> bool:
        """Wait for news of the thread, and tell whether it goes on."""
        if self._is_halted:
            self.halt()
            return False
        self._has_news.wait()
        self._has_news.clear()
        return True
