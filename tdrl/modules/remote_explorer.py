"""An `Explorer` as JSON values, from which a worker builds its like.

They hold its strategy, and its policy's saved form with the shapes of the weights. The weights
themselves change, and so travel apart.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from tdrl.errors import MessageError, TdrlError, log
from tdrl.modules.exploration import Explorer
from tdrl.modules.networks.layers import EXPLORING_LAYERS
from tdrl.modules.policy import Policy
from tdrl.modules.saving.graphs import CONSTANTS, GraphError
from tdrl.modules.strategies import (
    ChoiceSampling,
    CorrelatedNoise,
    DistributionSampling,
    EpsilonGreedy,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.spaces import Spaces

# The only strategies that a description can name. Each has the attributes that it is built from,
# and the methods that it calls on an actor.
_STRATEGIES: dict[type[nn.Module], tuple[list[str], list[str]]] = {
    PolicySampling: ([], ["mean_and_log_std", "random_action"]),
    ChoiceSampling: ([], ["sample", "random_action"]),
    DistributionSampling: ([], ["sample", "to_action"]),
    GaussianNoise: (["std"], ["best_unit_action", "random_action"]),
    OrnsteinUhlenbeckNoise: (["shape", "std", "theta"], ["best_unit_action", "random_action"]),
    CorrelatedNoise: (["std", "correlations"], ["best_unit_action", "random_action"]),
    EpsilonGreedy: (["start", "end", "steps"], ["best_action", "random_action"]),
}
_MAX_WIDTH, _MAX_LAYERS = 8_192, 32
_MAX_WEIGHTS, _MAX_CONSTANTS = 2**28, 100_000


def describe_explorer(explorer: Explorer) -> dict[str, Any] | None:
    """Return an explorer as JSON values.

    The result is None if its strategy is the user's own, or if its networks cannot be exported.
    """
    policy, strategy = explorer.policy, explorer.strategy
    kind = type(strategy)
    if kind not in _STRATEGIES:
        return None
    attributes, calls = _STRATEGIES[kind]
    if kind is CorrelatedNoise and strategy.std is None:  # it takes the place of the actor's noise
        _, calls = _STRATEGIES[PolicySampling]
    methods = [f"actor.{name}" for name in calls]
    methods += ["perceive", "execute"] if policy.module.actor.state_size else ["perceive"]
    try:
        if any(isinstance(layer, EXPLORING_LAYERS) for layer in policy.modules()):
            raise GraphError("It has layers that draw exploration noise.")
        saved = _as_json(policy.saved_form(methods))
    except GraphError as error:
        log.warning("Your network cannot be sent to workers, so they need --policy. %s", error)
        return None
    arguments = [getattr(strategy, name) for name in attributes]
    return {"policy": saved, "strategy": kind.__name__, "arguments": arguments}


def rebuild_explorer(description: dict[str, Any], spaces: Spaces) -> Explorer:
    """Build the explorer that `describe_explorer` described, with weights yet to be loaded.

    Raises:
        MessageError: The description is damaged, or is past 32 layers of 8,192 units or past
            2**28 weights.
    """
    try:
        kind = {kind.__name__: kind for kind in _STRATEGIES}[description["strategy"]]
        settings = [*description["policy"]["settings"].values(), *description["arguments"]]
        settings.append([description["policy"]["blueprint"].get("memory_size", 0)])
        for sizes in (value for value in settings if isinstance(value, list)):
            if len(sizes) > _MAX_LAYERS or max(sizes, default=0) > _MAX_WIDTH:
                raise ValueError(f"past {_MAX_LAYERS} layers of {_MAX_WIDTH:,} units")
        policy = Policy.from_saved_form(_from_json(description["policy"]), spaces)
        return Explorer(policy, kind(*description["arguments"]))
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, TdrlError) as error:
        raise MessageError(f"The run's policy cannot be built: {error!r:.200}.") from error


def _as_json(saved: dict[str, Any]) -> dict[str, Any]:
    weights = saved["weights"]
    if not all(isinstance(weight, Tensor) for weight in weights.values()):
        raise GraphError("Its state holds more than tensors.")
    for method in _methods_of(saved):
        constants = method["constants"]
        if sum(x.numel() for x in constants.values()) > _MAX_CONSTANTS:
            raise GraphError(f"It has more than {_MAX_CONSTANTS:,} numbers outside its state.")
        method["constants"] = {name: [str(x.dtype), x.tolist()] for name, x in constants.items()}
    return saved | {"weights": {name: [str(x.dtype), [*x.shape]] for name, x in weights.items()}}


def _from_json(description: dict[str, Any]) -> dict[str, Any]:
    saved, dtypes = copy.deepcopy(description), dict[str, Any](CONSTANTS)
    if sum(math.prod(map(abs, shape)) for _, shape in saved["weights"].values()) > _MAX_WEIGHTS:
        raise ValueError(f"past {_MAX_WEIGHTS:,} weights")
    for method in _methods_of(saved):
        for name, (dtype, values) in method["constants"].items():
            method["constants"][name] = torch.tensor(values, dtype=dtypes[dtype])
    for name, (dtype, shape) in saved["weights"].items():
        saved["weights"][name] = torch.ones(shape, dtype=dtypes[dtype])  # some are divisors
    return saved


def _methods_of(saved: dict[str, Any]) -> list[dict[str, Any]]:
    program = saved.get("program")
    return [program, *program["methods"].values()] if program else []
