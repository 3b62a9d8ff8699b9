"""The TorchRL collector whose envs run elsewhere."""

import functools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector

from tdrl import codec
from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.broker import PrivateBroker
from tdrl.collectors.rabbitmq.hub import Hub
from tdrl.collectors.rabbitmq.intake import Intake
from tdrl.collectors.rabbitmq.job import Job, shared_weights
from tdrl.collectors.rabbitmq.link import connect
from tdrl.collectors.rabbitmq.local_workers import LocalWorkers
from tdrl.envs import make_env
from tdrl.envs.registry import canonical_name
from tdrl.errors import BrokerError, log


class RabbitMQCollector(BaseCollector):
    """Yields batches of [num_envs, steps_per_batch], each from one worker, and each once.

    Under `collector`, a batch has the `source` whose episodes it continues, which an
    `EpisodicBuffer` reads by itself, and its `policy_lag` in calls of `update_policy_weights_`.

    Args:
        env: a name for `make_env`, which also gets `env_options`.
        policy: an `Explorer` of tdrl's own parts; or any module, with a `policy_factory`.
        broker: a URL. Without one, a private node runs on loopback, with its data in `folder`.
        workers: local processes to start. Others can join with `tdrl worker`.
        policy_factory: `module:function`, with which local workers build the policy for an env.
        label: the start of the name by which workers find this run.
        commit: makes all batches so far durable. It is called now and then, and only then are
            they acknowledged. Without it, a batch is acknowledged when the next is asked for.
        waiting: called several times a second while there is no batch.
        timeout: seconds without a batch, after which iterating raises `BrokerError`.
        queue_length: chunks that may wait in the broker before workers are held back.
    """

    def __init__(
        self,
        env: str,
        policy: nn.Module,
        *,
        broker: str | None = None,
        workers: int = 0,
        num_envs: int = 1,
        steps_per_batch: int = 50,
        total_frames: int = -1,
        seed: int = 0,
        env_options: Mapping[str, Any] | None = None,
        policy_factory: str | None = None,
        label: str = "run",
        folder: str | os.PathLike[str] | None = None,
        commit: Callable[[], object] | None = None,
        waiting: Callable[[], object] | None = None,
        timeout: float = 120,
        queue_length: int = 4,
    ) -> None:
        super().__init__()
        if broker is None and workers < 1:
            raise BrokerError("Give a broker's URL, a number of local workers, or both.")
        self.policy, self.total_frames = policy, total_frames
        self.requested_frames_per_batch = num_envs * steps_per_batch
        self.name = f"{re.sub(r'[^A-Za-z0-9_-]+', '_', label)[:80]}-{secrets.token_hex(4)}"
        self._commit, self._waiting, self._timeout = commit, waiting, timeout
        self._queue_length, self._policy_factory = queue_length, policy_factory
        self._workers = LocalWorkers(workers)
        self._hub: Hub | None = None
        self._version = self._frames = self._lag = 0
        self._settings = {"num_envs": num_envs, "steps_per_batch": steps_per_batch, "seed": seed}
        self._describe(canonical_name(env), dict(env_options or {}))
        if workers and self._job.explorer is None and policy_factory is None:
            raise BrokerError("Local workers need a policy_factory to build this policy.")
        self._share()
        self._cleanup = ExitStack()
        self._private = None
        if broker is None:
            self._private = self._cleanup.enter_context(PrivateBroker(folder))
        self._address = self._private.address if self._private else Address.parse(str(broker))
        if self._private is None:
            connect(self._address).close()

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self.iterator()  # the parent's would end the run on any error

    def iterator(self) -> Iterator[TensorDictBase]:
        hub = self.start()
        while not 0 <= self.total_frames <= self._frames:
            batch, deadline = None, time.monotonic() + self._timeout
            while batch is None:
                if self._commit is None or self._intake.commit_is_due:
                    self.acknowledge()
                batch = self._intake.take(hub, self._version, timeout=0.2)
                if batch is None and hub.inbox.empty():
                    self._check_health(hub, overdue=time.monotonic() > deadline)
            self._frames += batch.numel()
            self._lag = int(batch["collector", "policy_lag"].max())
            yield batch

    def start(self) -> Hub:
        """Open the run to workers. Iterating does this too."""
        if self._hub is None:
            self._hub = Hub(self._address, self.name, self._queue_length, self._answer)
            self._cleanup.callback(self._hub.link.close)
            self._cleanup.callback(self._workers.stop)
            self._workers.start(self._address, self.name, self._job, self._policy_factory)
            if self._private is None:
                log.info(f"To join: tdrl worker --broker {self._address} --run {self.name}")
        return self._hub

    def update_policy_weights_(self, *_: Any, **__: Any) -> None:
        """Workers take the policy as it is now, before their next batch."""
        self._version += 1
        self._share()

    def acknowledge(self) -> None:
        """Commit, and release the broker from all batches so far."""
        if self._commit is not None:
            self._commit()
        if self._hub is not None:
            self._intake.acknowledge(self._hub)

    def drain(self) -> Iterator[TensorDictBase]:
        """Send the workers away, and yield what the broker had confirmed to them by then."""
        hub = self.start()
        hub.stop_admitting()
        while hub.has_more():
            if (batch := self._intake.take(hub, self._version, timeout=0)) is not None:
                yield batch

    def shutdown(self, *_: Any, **__: Any) -> None:
        """End the run: workers leave, and its queues are deleted with whatever they hold."""
        with self._cleanup:
            hub, self._hub = self._hub, None
            if hub is not None:
                if self._commit is not None:
                    self._commit()
                with suppress(BrokerError):  # they expire by themselves
                    hub.stop_admitting()
                    hub.delete_queues()
            if self._private is not None:
                self._private.keep_data = False

    def suspend(self) -> None:
        """Stop for now. A collector that loads this one's `state_dict` finds its queues again."""
        self._hub = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.shutdown() if kind is None else self.suspend()

    def metrics(self) -> dict[str, float]:
        repeat, hub = self._job.env_options.get("action_repeat", 1), self._hub
        frames = {
            f"frames_{n}": steps * repeat for n, steps in enumerate(self._intake.ledger.steps)
        }
        link = {"queue_depth": hub.depth, "reconnects": hub.link.reconnects} if hub else {}
        return {**frames, **link, **self._intake.counts, "policy_lag": self._lag}

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """For the workers that join from now on."""
        self._settings["seed"] = seed
        self._describe(self._job.env, self._job.env_options)
        return seed

    def state_dict(self) -> dict[str, Any]:
        counters = {"version": self._version, "frames": self._frames, "counts": self._intake.counts}
        return {"name": self.name, "ledger": self._intake.ledger.state_dict(), **counters}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.name, self._version = state_dict["name"], state_dict["version"]
        self._frames = state_dict["frames"]
        self._intake.ledger.load_state_dict(state_dict["ledger"])
        self._intake.counts.update(state_dict["counts"])
        self._share()

    def _describe(self, name: str, options: dict[str, Any]) -> None:
        env = make_env(name, num_envs=self._settings["num_envs"], **options)
        self._job = Job.of(name, env, self.policy, env_options=options, **self._settings)
        if not hasattr(self, "_intake"):
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                step = self.policy(env.fake_tensordict()).exclude("reward")
            example = step.unsqueeze(1).expand(*step.shape, self._job.steps_per_batch)
            self._intake = Intake(example, env.spaces.action.choices or env.spaces.action.parts)
        env.close()

    def _share(self) -> None:
        info = {name: getattr(self.policy, name, None) for name in ("step", "warming_up")}
        info |= {"version": self._version, "stamp": secrets.token_hex(8)}
        # A copy now, since training goes on; encoded only if a worker asks.
        encoded = functools.partial(codec.encode, shared_weights(self.policy).clone(), info)
        self._newest = info["stamp"], functools.cache(encoded)

    def _answer(self, request: dict[str, Any]) -> bytes:
        if request["want"] == "job":
            return codec.encode(TensorDict(), self._job.to_json())
        stamp, encoded = self._newest
        return codec.encode(TensorDict()) if request["have"] == stamp else encoded()

    def _check_health(self, hub: Hub, overdue: bool) -> None:
        hub.link.raise_if_failed()
        if self._waiting is not None:
            self._waiting()
        if self._private is not None:
            self._private.revive()
            if self._workers.gone:
                raise BrokerError("All workers have exited.")
        if overdue:
            advice = "Start a worker, or raise --worker-timeout if a batch takes that long."
            raise BrokerError(
                f"No worker has sent a batch for {self._timeout:g} s. {hub.link.problem or advice}"
            )
