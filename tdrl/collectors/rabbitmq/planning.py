"""From a collector's arguments to its workers' job, by building the env once in the learner."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, TransformedEnv

from tdrl.collectors.local import make_collector
from tdrl.collectors.rabbitmq import factories
from tdrl.collectors.rabbitmq.factories import Factory
from tdrl.collectors.rabbitmq.job import UNNAMED, Job
from tdrl.collectors.weights import on_host
from tdrl.envs import make_env
from tdrl.envs.building.registry import canonical_name
from tdrl.errors import BrokerError, log
from tdrl.modules import Explorer


@dataclass(frozen=True)
class Plan:
    """What the learner knows about its workers' batches before the first one comes.

    Attributes:
        env: The env's name if it has one, and otherwise its factory.
        example: Zeros with the keys, dtypes and shape of a batch, [envs, steps].
        choices: The number of discrete actions in each part, or 0 if that is not known.
    """

    job: Job
    env: Factory
    policy: nn.Module
    example: TensorDictBase
    choices: int | tuple[int, ...]


def make_plan(
    env: Factory,
    env_options: Mapping[str, Any],
    policy: nn.Module | None,
    policy_factory: Factory | None,
    *,
    num_envs: int,
    steps_per_batch: int,
    frames_per_batch: int | None,
    seed: int,
) -> Plan:
    """Work out the job and the layout of its batches, from `RabbitMQCollector`'s arguments."""
    if isinstance(env, EnvBase) or not (isinstance(env, str) or callable(env)):
        raise BrokerError("Each worker builds its own env: give a name, or a function for that.")
    source, options = env, dict(env_options)
    if found := factories.importable_name(env):
        source = name = canonical_name(found[0])
        if found[1]:
            options["kwargs"] = found[1] | (options.get("kwargs") or {})
    else:
        name = UNNAMED + getattr(env, "__qualname__", type(env).__name__)

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        given = _as_given(source, options, policy, num_envs, by_name=isinstance(env, str))
        built = make_env(source, 0, num_envs=num_envs, **options) if given is None else given
        try:
            if policy is None:
                if policy_factory is None:
                    raise BrokerError("Give a policy, a policy_factory, or both.")
                policy = factories.build_policy(policy_factory, built)
            envs = built.batch_size.numel()
            if frames_per_batch is not None:
                steps_per_batch, rest = divmod(frames_per_batch, envs)
                if rest:
                    raise BrokerError(f"frames_per_batch must be a multiple of the {envs} envs.")
            if steps_per_batch < 1:
                raise BrokerError("A batch needs at least one step of each env.")
            sizes = {"num_envs": envs, "steps_per_batch": steps_per_batch, "seed": seed}
            job = Job.of(name, built, policy, given is not None, env_options=options, **sizes)
            if given is not None:
                collector = make_collector(built, on_host(policy), steps_per_batch)
                return Plan(job, source, policy, collector.fake_tensordict(), 0)
            step = policy(built.fake_tensordict()).exclude("reward")
            example = step.unsqueeze(1).expand(*step.shape, steps_per_batch)
            action = built.spaces.action
            return Plan(job, source, policy, example, action.counts)
        finally:
            built.close(raise_if_closed=False)


def _as_given(
    source: Factory, options: dict[str, Any], policy: nn.Module | None, envs: int, by_name: bool
) -> EnvBase | None:
    """The factory's own TorchRL env, as a batch; or None where `make_env` has to adapt it."""
    if options.keys() - {"kwargs"} or (isinstance(source, str) and ":" not in source):
        return None
    build = partial(factories.build_as_given, source, options.get("kwargs") or {})
    if (env := build()) is None:
        return None
    is_ours, transformed = isinstance(policy, Explorer), isinstance(env, TransformedEnv)
    # A name stands for what `make_env` makes of it, unless that would lose transforms.
    wanted, needs_check = transformed or not by_name, by_name or is_ours
    if wanted and (not needs_check or factories.suits(policy, env)):
        return factories.as_batch(env, build, envs, track_init=is_ours)
    if transformed:
        log.warning(
            "The policy does not fit the factory's env as it is, so workers step what make_env "
            "makes of it. The keys of its transforms will not be in the batches."
        )
    env.close()
    return None
