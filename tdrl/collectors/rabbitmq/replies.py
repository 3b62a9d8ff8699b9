"""What the learner answers when a worker asks for its job, its seed or newer weights."""

import functools
import secrets
from typing import Any

from tensordict import TensorDict
from torch import nn

from tdrl import codec
from tdrl.collectors.rabbitmq.job import Job
from tdrl.collectors.weights import Weights, snapshot, strategy_settings
from tdrl.randomness import derive_seed

_FURTHER_WORKERS = 5  # a branch of the seed that was set


class Replies:
    """Keeps the answers ready, so that the link's thread never touches the policy or its device.

    The weights of `policy` are copied now, and at each update.
    """

    def __init__(self, job: Job, policy: nn.Module) -> None:
        self._job, self._policy = job, policy
        self._first_settings = strategy_settings(policy)
        self._changed_settings: set[str] = set()
        self._seeding: tuple[int, bool, dict[int, int]] = job.seed, False, {}
        self.resume(version=0, resets=0)

    def resume(self, version: int, resets: int) -> None:
        """Count on from this many updates and resets, with the policy's present weights."""
        self.version = version
        """The number of weight updates so far."""
        self._resets, self._seeded = resets, 0
        self._take(None, updates=0)

    def update_weights(self, given: Weights | None = None) -> None:
        """Offer the `given` weights from now on, or the policy's present ones."""
        self._take(given, updates=1)

    def request_reset(self, seed: int | None = None, static_seed: bool = False) -> int:
        """Have workers reset their envs, with any `seed`, and return how often that was asked."""
        self._resets += 1
        if seed is not None:
            self._seeding, self._seeded = (seed, static_seed, {}), self._resets
        self._offer()
        return self._resets

    def answer(self, request: dict[str, Any]) -> bytes:
        """Return the encoded reply to a worker's request."""
        if request["want"] == "job":
            return codec.encode(TensorDict(), self._job.to_json())
        if request["want"] == "seed":
            seed, static, places = self._seeding
            place = places.setdefault(int(request["worker"]), len(places))
            own = seed if static or not place else derive_seed(seed, _FURTHER_WORKERS, place)
            return codec.encode(TensorDict(), {"seed": own})
        stamp, encoded = self._newest
        return codec.encode(TensorDict()) if request["have"] == stamp else encoded()

    def _take(self, given: Weights | None, updates: int) -> None:
        self._weights = snapshot(self._policy, given)
        self.version += updates
        # Only what the learner has changed, so that a strategy can keep counters in its worker.
        settings = strategy_settings(self._policy)
        first = self._first_settings
        self._changed_settings |= {name for name in settings if settings[name] != first.get(name)}
        self._info = {name: getattr(self._policy, name, None) for name in ("step", "warming_up")}
        self._info["strategy"] = {k: v for k, v in settings.items() if k in self._changed_settings}
        self._offer()

    def _offer(self) -> None:
        stamp = secrets.token_hex(8)
        counters = {"version": self.version, "resets": self._resets, "seeded": self._seeded}
        info = {**self._info, **counters, "stamp": stamp}
        # Encoded only if a worker asks.
        self._newest = stamp, functools.cache(functools.partial(codec.encode, self._weights, info))
