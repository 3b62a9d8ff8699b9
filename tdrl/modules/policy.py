"""The trained product: raw observation in, the env's own action out."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from tdrl.errors import StorageError
from tdrl.files import load_tree, save_tree
from tdrl.modules.actors import Actor, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.normalizer import ObservationNormalizer, normalize_batch
from tdrl.modules.stochastic import CategoricalActor, NormalActor
from tdrl.spaces import Spaces

POLICY_FILE, BEST_POLICY_FILE = "policy.safetensors", "best.safetensors"
_FORMAT, _VERSION = "tdrl policy", 1
# The only classes that a policy file can name. The names are part of the format.
_ACTORS: dict[str, type[Actor]] = {
    "gaussian": GaussianActor,
    "deterministic": DeterministicActor,
    "q-network": QNetwork,
    "normal": NormalActor,
    "categorical": CategoricalActor,
}


class _BestAction(nn.Module):
    def __init__(self, normalizer: nn.Module, actor: Actor) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.actor = actor

    def forward(self, observation: Tensor) -> Tensor:
        device = next(self.actor.parameters()).device
        normalized = self.normalizer(observation.to(device, torch.float32))
        return self.actor.best_action(normalized).to(observation.device)


class Policy(TensorDictModule):
    """The deterministic policy: `observation` -> `action`, with its observation statistics."""

    def __init__(self, spaces: Spaces, actor: Actor, normalize: bool = False) -> None:
        size = spaces.observation_size
        normalizer = ObservationNormalizer(size) if normalize else nn.Identity()
        super().__init__(_BestAction(normalizer, actor), ["observation"], ["action"])
        self.spaces = spaces
        self.normalizes = normalize

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """The env's own action for its raw observation, a flat one, or a batch of either."""
        if isinstance(observation, Tensor):
            observation = observation.detach().cpu().numpy()
        size, features = self.spaces.observation_size, self.spaces.features
        # Only an observation that is a container or a category can be told from its flat form.
        distinct = bool(features[0].path or features[0].categories)
        is_float = isinstance(observation, np.ndarray) and observation.dtype.kind == "f"
        if distinct and is_float and observation.shape[-1:] == (size,):
            flat = observation.astype(np.float32)
        else:
            flat = self.spaces.flatten(observation)
        return self.spaces.action.to_env(self.module(torch.from_numpy(flat)).numpy())

    def observe(self, batch: TensorDictBase) -> None:
        """Add a batch's observations to the statistics."""
        if self.normalizes:
            self.module.normalizer.update(batch.get("observation"))

    def normalize(self, batch: TensorDictBase) -> TensorDictBase:
        """A batch of raw transitions as the networks expect it."""
        return normalize_batch(self.module.normalizer, batch)

    def describe(self) -> dict[str, Any]:
        """What `from_description` needs. The actor is None if its class is the user's own."""
        actor = self.module.actor
        kind = next((name for name, cls in _ACTORS.items() if type(actor) is cls), None)
        settings = actor.settings if kind else {}
        return {"normalize": self.normalizes, "actor": kind, "settings": settings}

    @classmethod
    def from_description(
        cls, description: dict[str, Any], spaces: Spaces, actor: Actor | None = None
    ) -> "Policy":
        with torch.random.fork_rng(devices=[]):  # the caller's random stream must not move
            if actor is None:
                actor = _ACTORS[description["actor"]](*spaces.specs(), **description["settings"])
            return cls(spaces, actor, description["normalize"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a file, or to `policy.safetensors` in a folder."""
        content = {"spaces": self.spaces.to_json(), "weights": self.module.state_dict()}
        save_tree(_policy_file(path), content | self.describe(), _FORMAT, _VERSION)


def load_policy(
    run_dir: str | os.PathLike[str], actor: Actor | None = None, *, best: bool = False
) -> Policy:
    """Open the policy of a run, or a policy file, on the CPU.

    It is the last one, or with `best` the one that did best in evaluation within any cost limit.
    A policy trained with an `Actor` class of your own needs an instance of it to fill.
    """
    path = _policy_file(run_dir)
    if best and path.is_file():
        path = path.with_name(BEST_POLICY_FILE)
        if not path.is_file():
            raise StorageError(
                f"{path.parent} has no best policy: it had no evaluation, or none within its limit."
            )
    if not path.is_file():
        raise StorageError(f"There is no policy at {path}. Give the folder of a run.")
    content = load_tree(path, _FORMAT, _VERSION)
    if actor is None and content["actor"] not in _ACTORS:
        raise StorageError(f"{path} holds a custom actor: pass one as load_policy(actor=...).")
    policy = Policy.from_description(content, Spaces.from_json(content["spaces"]), actor)
    policy.module.load_state_dict(content["weights"])
    policy.requires_grad_(False)
    return policy


def _policy_file(path: str | os.PathLike[str]) -> Path:
    return Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)
