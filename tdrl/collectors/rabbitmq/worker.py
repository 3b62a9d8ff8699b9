"""A worker: it takes the newest weights, collects a batch, delivers it, and so on."""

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
from tdrl.collectors.rabbitmq.job import Job, shared_weights
from tdrl.collectors.rabbitmq.uplink import RunEnded, Uplink
from tdrl.envs.episodes import derive_seed
from tdrl.errors import BrokerError, MessageError, log
from tdrl.modules import Explorer

_WORKER_STREAM = 4  # a branch of the run's seed


def work(
    broker: str,
    run: str = "",
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    policy: str | None = None,
    patience: float = 600,
    confirmed: Callable[[TensorDictBase], object] | None = None,
) -> None:
    """Collect for a run until it ends. It seeds the process's random generators.

    Args:
        run: the start of its name; needed if the broker has several.
        env, policy: `module:function`, where the run has its own. `policy` is given the env.
        patience: seconds to wait for a run, its learner or a lost broker.
        confirmed: called with each batch that the broker has confirmed.
    """
    # Drawn here, not handed out: a learner that resumes from a checkpoint would repeat itself.
    identity = secrets.randbits(48)
    uplink = Uplink(Address.parse(broker), identity, patience)
    with ExitStack() as cleanup, suppress(RunEnded):
        cleanup.callback(uplink.link.close)
        name = uplink.find_run(run)
        job = Job.from_json(_read(uplink.ask(want="job")).info)
        seeds = [derive_seed(job.seed, _WORKER_STREAM, identity, use) for use in range(3)]
        own_env = job.make_env(env, env_kwargs or {}, seeds[0])
        cleanup.callback(own_env.close)
        torch.manual_seed(seeds[1])
        np.random.seed(seeds[2])
        module = job.make_policy(policy, own_env)
        batches = iter(make_collector(own_env, module, job.steps_per_batch))
        log.info(f"Collecting {job.env} for {name}.")
        info: dict[str, Any] = {"stamp": None}
        for number in range(2**53):
            info = _take_weights(module, uplink.ask(want="weights", have=info["stamp"])) or info
            batch = next(batches).exclude("collector")
            uplink.deliver(codec.encode(batch, {"version": info["version"]}), number)
            if confirmed is not None:
                confirmed(batch)
    log.info("The run has ended.")


def _take_weights(module: nn.Module, reply: bytes) -> dict[str, Any]:
    """Returns what came with them, which is nothing if they have not changed."""
    message, own = _read(reply), shared_weights(module)
    if message.info:
        if codec.layout_of(message.data) != codec.layout_of(own):
            raise BrokerError("The run's weights do not fit the policy of this worker's --policy.")
        own.update_(message.data)
        if isinstance(module, Explorer):
            module.step, module.warming_up = message.info["step"], message.info["warming_up"]
    return message.info


def _read(reply: bytes) -> codec.Message:
    try:
        return codec.decode(reply)
    except MessageError as error:
        raise BrokerError(
            f"The learner's reply is of no use, because {error}. Has it another version of tdrl?"
        ) from error
