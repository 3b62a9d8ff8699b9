"""An `Explorer` as plain data, from which another process builds its like."""

from typing import Any

from torch import nn

from tdrl.errors import MessageError, log
from tdrl.modules.blueprint import Blueprint
from tdrl.modules.correlated import CorrelatedNoise
from tdrl.modules.exploration import (
    EpsilonGreedy,
    Explorer,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.modules.graphs import GraphError
from tdrl.modules.policy import Policy
from tdrl.modules.remote_actor import RemoteActor, describe_actor
from tdrl.modules.stochastic import ChoiceSampling, DistributionSampling
from tdrl.spaces import Spaces

# The only strategies that a description can name, with the attributes that they are built from.
_STRATEGIES: dict[type[nn.Module], tuple[str, ...]] = {
    PolicySampling: (),
    ChoiceSampling: (),
    DistributionSampling: (),
    GaussianNoise: ("std",),
    OrnsteinUhlenbeckNoise: ("shape", "std", "theta"),
    CorrelatedNoise: ("std", "correlations"),
    EpsilonGreedy: ("start", "end", "steps"),
}
# What each of them calls on an actor.
_METHODS: dict[type[nn.Module], tuple[str, ...]] = {
    PolicySampling: ("mean_and_log_std", "random_action"),
    ChoiceSampling: ("sample", "random_action"),
    DistributionSampling: ("sample", "to_action"),
    GaussianNoise: ("best_unit_action", "random_action"),
    OrnsteinUhlenbeckNoise: ("best_unit_action", "random_action"),
    CorrelatedNoise: ("best_unit_action", "random_action"),
    EpsilonGreedy: ("best_action", "random_action"),
}
_MAX_WIDTH, _MAX_LAYERS = 8_192, 32


def describe_explorer(explorer: Explorer) -> dict[str, Any] | None:
    """Return an explorer as JSON values, with an actor of the user's own as graphs.

    The result is None if its strategy or its encoder is the user's own, or if its actor cannot be
    exported.
    """
    kind, policy = type(explorer.strategy), explorer.policy.describe()
    if kind not in _STRATEGIES or "encoder" in policy["custom"]:
        return None
    if policy["custom"]:
        network, spaces = explorer.policy.module, explorer.policy.spaces
        features = network.encoder.output_spaces if network.encoder else spaces
        if spaces.agents:
            return None
        has_own_noise = kind is CorrelatedNoise and explorer.strategy.std is None
        methods = _METHODS[PolicySampling if has_own_noise else kind]
        try:
            policy["graphs"] = describe_actor(network.actor, features, methods)
        except GraphError as error:
            log.warning("Your actor cannot be sent to workers. %s", error)
            return None
    arguments = [getattr(explorer.strategy, name) for name in _STRATEGIES[kind]]
    return {"policy": policy, "strategy": kind.__name__, "arguments": arguments}


def rebuild_explorer(description: dict[str, Any], spaces: Spaces) -> Explorer:
    """Build the explorer that `describe_explorer` described, with weights yet to be loaded.

    Raises:
        MessageError: The description is damaged, or is past 32 layers of 8,192 units.
    """
    try:
        kind = {kind.__name__: kind for kind in _STRATEGIES}[description["strategy"]]
        settings = [*description["policy"]["settings"].values(), *description["arguments"]]
        settings.append([description["policy"]["blueprint"].get("memory_size", 0)])
        for sizes in (value for value in settings if isinstance(value, list)):
            if len(sizes) > _MAX_LAYERS or max(sizes, default=0) > _MAX_WIDTH:
                raise ValueError(f"past {_MAX_LAYERS} layers of {_MAX_WIDTH:,} units")
        return Explorer(
            _rebuild_policy(description["policy"], spaces), kind(*description["arguments"])
        )
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, GraphError) as error:
        raise MessageError(f"The run's policy cannot be built: {error!r:.200}.") from error


def _rebuild_policy(description: dict[str, Any], spaces: Spaces) -> Policy:
    if "graphs" not in description:
        return Policy.from_description(description, spaces)
    plan = Blueprint(spaces, **description["blueprint"])
    actor = RemoteActor(description["graphs"], plan.features)
    damps = description.get("damp_spikes", False)
    return Policy(spaces, actor, description["normalize"], plan.encoder, damps)
