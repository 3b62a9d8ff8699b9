"""A worker: it takes the newest weights, collects a batch, delivers it, and so on."""

import itertools
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from tdrl import codec
from tdrl.collectors.local import make_collector
from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.factories import Factory
from tdrl.collectors.rabbitmq.job import Job
from tdrl.collectors.rabbitmq.uplink import RunEnded, Uplink
from tdrl.collectors.weights import shared_weights, strategy_settings
from tdrl.envs import FlatEnv
from tdrl.errors import BrokerError, MessageError, log
from tdrl.modules import Explorer
from tdrl.randomness import derive_seed

_WORKER_STREAM = 4  # a branch of the run's seed


def work(
    broker: str | Address,
    run: str = "",
    *,
    env: Factory | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    policy: Factory | None = None,
    controller: str | None = None,
    patience: float = 600,
    confirmed: Callable[[TensorDictBase], object] | None = None,
) -> None:
    """Collect for a run until it ends. It seeds the process's random generators.

    Args:
        broker: The broker's URL.
        run: The start of the run's name, which is needed if the broker has several.
        env: The env's factory or its `module:function`, unless tdrl knows the env by name.
        env_kwargs: The env's arguments, as the run has them.
        policy: A factory or its `module:function`, if the policy is of the user's own making.
            It is given the env, if it takes an argument.
        controller: The `module:name` of the one that the run corrects, if any.
        patience: Seconds to wait for a run, its learner or a lost broker.
        confirmed: Called with each batch that the broker has confirmed.
    """
    # Drawn here, not handed out: a learner that resumes from a checkpoint would repeat itself.
    identity = secrets.randbits(48)
    address = Address.parse(broker) if isinstance(broker, str) else broker
    uplink = Uplink(address, identity, patience)
    with ExitStack() as cleanup, suppress(RunEnded):
        cleanup.callback(uplink.link.close)
        name = uplink.find_run(run)
        job = Job.from_json(_read(uplink.ask(want="job")).info)
        seed = derive_seed(job.seed, _WORKER_STREAM, identity)
        own_env = job.make_env(env, env_kwargs or {}, seed, controller)
        cleanup.callback(own_env.close)
        _seed_generators(seed)
        module = job.make_policy(policy, own_env)
        collector = make_collector(own_env, module, job.steps_per_batch)
        batches, numbers = iter(collector), itertools.count()
        log.info(f"Collecting {job.env} for {name}.")
        info: dict[str, Any] = {"stamp": None, "resets": 0, "seeded": 0}
        while True:
            before = info
            info = _take_weights(module, uplink.ask(want="weights", have=info["stamp"])) or info
            if info["resets"] != before["resets"]:
                if info["seeded"] not in (0, before["seeded"]):
                    seed = _read(uplink.ask(want="seed", worker=identity)).info["seed"]
                    own_env.set_seed(seed)
                    _seed_generators(seed)
                collector.reset()
                next(numbers)  # a gap tells the learner that no episode goes on
            batch = next(batches).exclude("collector")
            labels = {"version": info["version"], "resets": info["resets"]}
            if isinstance(own_env, FlatEnv):
                labels["episodes"] = own_env.episodes.finished.take()
            uplink.deliver(codec.encode(batch, labels), next(numbers))
            if confirmed is not None:
                confirmed(batch)
    log.info("The run has ended.")


def _seed_generators(seed: int) -> None:
    torch.manual_seed(derive_seed(seed, _WORKER_STREAM, 1))
    np.random.seed(derive_seed(seed, _WORKER_STREAM, 2))


def _take_weights(module: nn.Module, reply: bytes) -> dict[str, Any]:
    """Return what came with the weights, which is nothing if they have not changed."""
    message, own = _read(reply), shared_weights(module)
    if message.info:
        if codec.layout_of(message.data) != codec.layout_of(own):
            raise BrokerError("The run's weights do not fit the policy of this worker's --policy.")
        own.update_(message.data)
        if isinstance(module, Explorer):
            module.step, module.warming_up = message.info["step"], message.info["warming_up"]
            changed = message.info["strategy"]
            for name in changed.keys() & strategy_settings(module).keys():
                setattr(module.strategy, name, changed[name])
    return message.info


def _read(reply: bytes) -> codec.Message:
    try:
        return codec.decode(reply)
    except MessageError as error:
        raise BrokerError(
            f"The learner's reply is of no use, because {error}. Has it another version of tdrl?"
        ) from error
