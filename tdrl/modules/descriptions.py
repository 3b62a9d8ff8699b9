"""An `Explorer` as plain data, from which another process builds its like."""

from typing import Any

from torch import nn

from tdrl.errors import MessageError
from tdrl.modules.correlated import CorrelatedNoise
from tdrl.modules.exploration import (
    EpsilonGreedy,
    Explorer,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.modules.policy import Policy
from tdrl.modules.stochastic import DistributionSampling
from tdrl.spaces import Spaces

# The only strategies that a description can name, with the attributes that they are built from.
_STRATEGIES: dict[type[nn.Module], tuple[str, ...]] = {
    PolicySampling: (),
    DistributionSampling: (),
    GaussianNoise: ("std",),
    OrnsteinUhlenbeckNoise: ("shape", "std", "theta"),
    CorrelatedNoise: ("std", "correlations"),
    EpsilonGreedy: ("start", "end", "steps"),
}
_MAX_WIDTH, _MAX_LAYERS = 8_192, 32


def describe_explorer(explorer: Explorer) -> dict[str, Any] | None:
    """None if a part of it is of the user's own making."""
    kind, policy = type(explorer.strategy), explorer.policy.describe()
    if kind not in _STRATEGIES or policy["custom"]:
        return None
    arguments = [getattr(explorer.strategy, name) for name in _STRATEGIES[kind]]
    return {"policy": policy, "strategy": kind.__name__, "arguments": arguments}


def rebuild_explorer(description: dict[str, Any], spaces: Spaces) -> Explorer:
    try:
        kind = {kind.__name__: kind for kind in _STRATEGIES}[description["strategy"]]
        settings = [*description["policy"]["settings"].values(), *description["arguments"]]
        settings.append([description["policy"]["blueprint"].get("memory_size", 0)])
        for sizes in (value for value in settings if isinstance(value, list)):
            if len(sizes) > _MAX_LAYERS or max(sizes, default=0) > _MAX_WIDTH:
                raise ValueError(f"past {_MAX_LAYERS} layers of {_MAX_WIDTH:,} units")
        policy = Policy.from_description(description["policy"], spaces)
        return Explorer(policy, kind(*description["arguments"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MessageError(f"The run's policy cannot be built: {error!r:.200}.") from error
