"""TorchRL's policies as ours."""

from tensordict.nn import TensorDictModule
from torch import nn

from tdrl.errors import TdrlError
from tdrl.modules.adapters.stock_policy import StockNetwork
from tdrl.modules.exploration import Explorer
from tdrl.modules.networks.actors import Actor
from tdrl.modules.policy import Policy
from tdrl.spaces import Spaces


def as_policy(module: nn.Module, spaces: Spaces) -> Policy:
    """Return the deterministic `Policy` of a collector's policy, which shares its weights.

    The result can be evaluated, saved, filmed and exported. It takes `make_env`'s entries and
    gives `make_env`'s actions, so a one-hot choice becomes an index.

    Args:
        module: A `Policy`, an `Explorer`, an `Actor`, any TensorDictModule that writes "action",
            or a plain module from observations to actions. A TensorDictModule may read the env's
            own keys, such as "position". Its exploration modules rest, and the state of an
            `LSTMModule` or a `GRUModule` is carried for each env.

    Raises:
        TdrlError: The module cannot act on such an env, ignores its action masks, or has a state
            that cannot be saved.
    """
    if isinstance(module, Policy):
        policy = module
    elif isinstance(module, Explorer):
        policy = module.policy
    elif isinstance(module, Actor):
        policy = Policy(spaces, module)
    elif isinstance(module, nn.Module):
        if not hasattr(module, "in_keys"):
            module = TensorDictModule(module, list(spaces.seen_keys), ["action"])
        policy = Policy(spaces, StockNetwork(module, spaces))
    else:
        raise TdrlError(f"A policy must be an nn.Module to be saved, not {type(module).__name__}.")
    policy.check()
    return policy
