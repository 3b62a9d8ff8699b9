"""The TorchRL collector whose envs run elsewhere."""

import math
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector

from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.broker import PrivateBroker
from tdrl.collectors.rabbitmq.factories import Factory, importable_name
from tdrl.collectors.rabbitmq.hub import Hub
from tdrl.collectors.rabbitmq.intake import Intake
from tdrl.collectors.rabbitmq.link import connect
from tdrl.collectors.rabbitmq.local_workers import CAN_FORK, LocalWorkers
from tdrl.collectors.rabbitmq.planning import make_plan
from tdrl.collectors.rabbitmq.replies import Replies
from tdrl.collectors.rabbitmq.worker import work
from tdrl.collectors.weights import Weights, on_host
from tdrl.errors import BrokerError, log

_STEPS_PER_BATCH = 50


class RabbitMQCollector(BaseCollector):
    """Yields batches of shape [num_envs, steps_per_batch], each from one worker, and each once.

    Under `collector`, a batch has the `source` whose episodes it continues, which an
    `EpisodicBuffer` reads by itself, and its `policy_lag` in calls of `update_policy_weights_`.

    Args:
        env: A name for `make_env`, or a function that builds an env. A TorchRL env from a function
            is stepped as it is, transforms included, unless there are `env_options`.
        policy: The module that acts. Workers rebuild an `Explorer` of tdrl's own parts. For another
            module, remote workers need `--policy`; local ones use `policy_factory`, or are forked.
        broker: A URL. Without one, a private node runs on loopback.
        workers: How many local processes to start. Others can join with `tdrl worker`.
        num_envs: The envs that each worker steps. A factory's batched env keeps its own number.
        steps_per_batch: The steps of each env in a batch.
        frames_per_batch: The steps of all envs in a batch, in place of `steps_per_batch`.
        total_frames: The steps after which iterating ends, in whole batches; never if -1.
        seed: What the workers' seeds are derived from, each with a random part of its own.
        env_options: Arguments for `make_env`.
        policy_factory: A function or its `module:function`, which returns the policy. It is given
            the env if it takes an argument. Without `policy`, it builds the learner's as well.
        postproc: Applied to each batch in this process, which then yields its result.
        pre_collect_hook: Called in this process before each batch is waited for.
        post_collect_hook: Called in this process with each batch, after `postproc`.
        label: The start of the name by which workers find this run.
        folder: Where a private node keeps its queues; a temporary folder if None.
        commit: Makes all batches so far durable. It is called now and then, and only then are
            they acknowledged. Without it, a batch is acknowledged when the next is asked for.
        waiting: Called several times a second while there is no batch.
        timeout: Seconds without a batch, after which iterating raises `BrokerError`.
        queue_length: How many chunks may wait in the broker before workers are held back.
    """

    def __init__(
        self,
        env: Factory,
        policy: nn.Module | None = None,
        *,
        broker: str | None = None,
        workers: int = 0,
        num_envs: int = 1,
        steps_per_batch: int = _STEPS_PER_BATCH,
        frames_per_batch: int | None = None,
        total_frames: int = -1,
        seed: int = 0,
        env_options: Mapping[str, Any] | None = None,
        policy_factory: Factory | None = None,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        pre_collect_hook: Callable[[], None] | None = None,
        post_collect_hook: Callable[[TensorDictBase], None] | None = None,
        label: str = "run",
        folder: str | os.PathLike[str] | None = None,
        commit: Callable[[], object] | None = None,
        waiting: Callable[[], object] | None = None,
        timeout: float = 120,
        queue_length: int = 4,
    ) -> None:
        super().__init__(pre_collect_hook=pre_collect_hook, post_collect_hook=post_collect_hook)
        if broker is None and workers < 1:
            raise BrokerError("Give a broker's URL, a number of local workers, or both.")
        if frames_per_batch is not None and steps_per_batch != _STEPS_PER_BATCH:
            raise BrokerError("Give either frames_per_batch or steps_per_batch.")
        self._plan = plan = make_plan(
            env,
            env_options or {},
            policy,
            policy_factory,
            num_envs=num_envs,
            steps_per_batch=steps_per_batch,
            frames_per_batch=frames_per_batch,
            seed=seed,
        )
        self.policy = plan.policy
        self.total_frames = total_frames
        self.requested_frames_per_batch = self.frames_per_batch = plan.example.numel()
        self.postproc = postproc
        self.name = f"{re.sub(r'[^A-Za-z0-9_-]+', '_', label)[:80]}-{secrets.token_hex(4)}"
        self._commit, self._waiting, self._timeout = commit, waiting, timeout
        self.commits_when_due = True  # or else its owner does, and then calls `acknowledge`
        self._queue_length, self._policy_factory = queue_length, _named(policy_factory)
        self._workers = LocalWorkers(workers)
        self._forks = bool(workers) and self._needs_forks()
        self._intake = Intake(plan.example, plan.choices)
        self.finished_info = self._intake.finished_info
        self._replies = Replies(plan.job, plan.policy)
        self._hub: Hub | None = None
        self._frames = self._lag = 0
        self._ended = False
        self._cleanup = ExitStack()
        self._private = None
        if broker is None:
            self._private = self._cleanup.enter_context(PrivateBroker(folder))
            self._address = self._private.address
        else:
            self._address = Address.parse(str(broker))
            connect(self._address).close()

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self.iterator()  # the parent's would end the run on any error

    def iterator(self) -> Iterator[TensorDictBase]:
        """Yield batches as they arrive, until there have been `total_frames`."""
        while not 0 <= self.total_frames <= self._frames:
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            hub, batch, deadline = self.start(), None, time.monotonic() + self._timeout
            while batch is None:
                if self._commit is None or (self.commits_when_due and self.commit_is_due):
                    self.acknowledge()
                batch = self._intake.take(hub, self._replies.version, timeout=0.2)
                if batch is None and hub.inbox.empty():
                    self._check_health(hub, overdue=time.monotonic() > deadline)
            self._frames += batch.numel()
            self._lag = int(batch["collector", "policy_lag"].max())
            yield self._finish(batch)

    def next(self) -> TensorDictBase | None:
        """Return the next batch, or None once there have been `total_frames`."""
        return next(self.iterator(), None)

    def start(self) -> Hub:
        """Open the run to workers, and start the local ones. Iterating does this too."""
        if self._ended:
            raise BrokerError("This collector was shut down. Make a new one.")
        if self._hub is None:
            self._cleanup.callback(self._workers.stop)
            self._start_workers()  # first, since a fork should not meet the link's thread
            self._hub = Hub(self._address, self.name, self._queue_length, self._replies.answer)
            self._cleanup.callback(self._hub.link.close)
            self._cleanup.callback(self._workers.stop)
            if self._private is None:
                log.info(f"To join: tdrl worker --broker {self._address} --run {self.name}")
        return self._hub

    def update_policy_weights_(
        self,
        policy_or_weights: Weights | None = None,
        *,
        weights: Weights | None = None,
        policy: nn.Module | None = None,
        worker_ids: Any = None,
        model_id: str | None = None,
        weights_dict: Mapping[str, Weights] | None = None,
    ) -> None:
        """Have every worker take new weights before its next batch. Those under way keep the old.

        Args:
            policy_or_weights: A module, a `TensorDict` of weights or a state dict, which is copied
                now and leaves `self.policy` unchanged. If None, the weights of `self.policy`.
            weights: The same, as are `policy` and `weights_dict["policy"]`.
        """
        by_model = dict(weights_dict or {})
        given = [policy_or_weights, weights, policy, by_model.pop("policy", None)]
        given = [each for each in given if each is not None]
        if len(given) > 1:
            raise ValueError("Give the weights in one argument only.")
        if by_model or model_id not in (None, "policy"):
            raise BrokerError('Workers have one model, "policy", so no other can be updated.')
        if worker_ids is not None or self.weight_updater is not None:
            raise BrokerError(
                "All workers take the same weights, through the broker: leave out worker_ids and "
                "weight_updater."
            )
        self._replies.update_weights(*given)

    def reset(self, index: Any = None) -> None:
        """Start new episodes in all envs. Batches from before that are dropped when they arrive."""
        if index is not None:
            raise BrokerError("Workers' envs can only be reset all together: leave out index.")
        self._intake.resets = self._replies.request_reset()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the workers' envs and generators, and `reset`. Workers that join later count too.

        The first worker to ask gets `seed`, and each further one a seed derived from it. So one
        worker repeats its batches, as long as its weights are the same.

        Args:
            seed: From 0 to 2**32 - 1.
            static_seed: Whether all workers get `seed` itself.

        Returns:
            The seed.
        """
        if not 0 <= seed < 2**32:
            raise BrokerError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
        self._intake.resets = self._replies.request_reset(int(seed), static_seed)
        return seed

    @property
    def commit_is_due(self) -> bool:
        """Whether the broker has held so many batches, or so long, that it is time to commit."""
        return self._intake.commit_is_due

    def acknowledge(self, commit: bool = True) -> None:
        """Commit, unless that is done, and release the broker from all batches so far."""
        if commit and self._commit is not None:
            self._commit()
        if self._hub is not None:
            self._intake.acknowledge(self._hub)

    def drain(self) -> Iterator[TensorDictBase]:
        """Send the workers away, and yield what the broker had confirmed to them by then."""
        hub = self.start()
        hub.stop_admitting()
        while hub.has_more():
            if (batch := self._intake.take(hub, self._replies.version, timeout=0)) is not None:
                yield self._finish(batch)

    def shutdown(self, *_: Any, **__: Any) -> None:
        """End the run: workers leave, and its queues are deleted with whatever they hold.

        TorchRL's arguments have no bearing here: this process has no env to close, each wait has a
        limit of its own, and the queues of a lost broker expire by themselves.
        """
        with self._cleanup:
            hub, self._hub, self._ended = self._hub, None, True
            if hub is not None:
                if self._commit is not None:
                    self._commit()
                with suppress(BrokerError):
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
        if kind is None:
            self.shutdown()
        else:
            self.suspend()

    def metrics(self) -> dict[str, float]:
        """Return each worker's frames, the latest `policy_lag`, and the counters of the link."""
        repeat, hub = self._plan.job.env_options.get("action_repeat", 1), self._hub
        frames = {
            f"frames_{n}": steps * repeat for n, steps in enumerate(self._intake.ledger.steps)
        }
        link = {"queue_depth": hub.depth, "reconnects": hub.link.reconnects} if hub else {}
        return {**frames, **link, **self._intake.counts, "policy_lag": self._lag}

    def state_dict(self) -> dict[str, Any]:
        """Return the run's name and what has arrived, as JSON values; not weights or episodes."""
        return {
            "name": self.name,
            "ledger": self._intake.ledger.state_dict(),
            "version": self._replies.version,
            "frames": self._frames,
            "counts": dict(self._intake.counts),
            "resets": self._intake.resets,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on with the run that was saved, with the weights that `self.policy` has now."""
        if self._hub is not None and state_dict["name"] != self.name:
            raise BrokerError("Load another collector's state before this one starts.")
        self.name, self._frames = state_dict["name"], state_dict["frames"]
        self._intake.ledger.load_state_dict(state_dict["ledger"])
        self._intake.counts = Counter(state_dict["counts"])
        self._intake.resets = state_dict.get("resets", 0)
        self._replies.resume(state_dict["version"], self._intake.resets)

    def _finish(self, batch: TensorDictBase) -> TensorDictBase:
        if self.postproc is not None:
            batch = self.postproc(batch)
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def _needs_forks(self) -> bool:
        """Tell whether local workers need something that they cannot import or rebuild."""
        job, factory = self._plan.job, self._policy_factory
        has_policy = isinstance(factory, str) or (factory is None and job.explorer is not None)
        if has_policy and isinstance(self._plan.env, str):
            return False
        if not CAN_FORK or job.env_options.get("pixels"):  # a fork loses the GL context
            raise BrokerError(
                f"Local workers have to import the {'env' if has_policy else 'policy_factory'} "
                "here. Give a function at the top of a module other than the main script."
            )
        return True

    def _start_workers(self) -> None:
        job, factory = self._plan.job, self._policy_factory
        if not self._forks:
            self._workers.start(self._address, self.name, job, factory and str(factory))
            return
        if factory is None:
            factory = partial(lambda policy: policy, on_host(self.policy))
        own: dict[str, Any] = {"env": self._plan.env, "env_kwargs": job.env_options.get("kwargs")}
        own["controller"] = job.env_options.get("controller")
        self._workers.fork(
            partial(work, self._address, self.name, policy=factory, patience=math.inf, **own)
        )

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
            cause = hub.link.alarm or hub.link.problem or advice
            raise BrokerError(f"No worker has sent a batch for {self._timeout:g} s. {cause}")


def _named(factory: Factory | None) -> Factory | None:
    """The factory's `module:function` if that says all about it, and otherwise the factory."""
    found = None if factory is None else importable_name(factory)
    return found[0] if found and not found[1] else factory
