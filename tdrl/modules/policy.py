"""The trained product: raw observation in, the env's own action out."""

import os
from collections.abc import Mapping
from contextlib import suppress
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
from tdrl.modules.agents import PerAgent
from tdrl.modules.blueprint import Blueprint, Networks
from tdrl.modules.encoder import Encoder
from tdrl.modules.memory import Carry
from tdrl.modules.normalizer import ObservationNormalizer, normalize_batch
from tdrl.modules.stochastic import CategoricalActor, MultiCategoricalActor, NormalActor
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
    "multi-categorical": MultiCategoricalActor,
}


class _Network(nn.Module):
    def __init__(self, normalizer: nn.Module, encoder: Encoder | None, actor: Actor) -> None:
        super().__init__()
        self.normalizer, self.encoder, self.actor = normalizer, encoder, actor

    def perceive(self, entries: Mapping[str, Tensor]) -> Tensor:
        """The features before memory, on the networks' device."""
        device = next(self.actor.parameters()).device
        keys = self.encoder.spaces.keys if self.encoder else ["observation"]
        inputs = {key: entries[key].to(device) for key in keys}
        if "observation" in inputs:
            inputs["observation"] = self.normalizer(inputs["observation"].float())
        return self.encoder(inputs) if self.encoder else inputs["observation"]

    def forward(self, observation: Tensor) -> Tensor:
        """For a policy of one vector and no memory."""
        features = self.perceive({"observation": observation})
        return self.actor.best_action(features).to(observation.device)


class Policy(TensorDictModule):
    """The deterministic policy: the env's entries -> `action`, with its observation statistics.

    With memory it carries a state for each env, which starts anew at `is_init` or `reset`.
    """

    def __init__(
        self, spaces: Spaces, actor: Actor, normalize: bool = False, encoder: Encoder | None = None
    ) -> None:
        normalize = normalize and spaces.observation_size > 0
        normalizer = ObservationNormalizer(spaces.observation_size) if normalize else nn.Identity()
        super().__init__(_Network(normalizer, encoder, actor), list(spaces.keys), ["action"])
        self.spaces, self.normalizes = spaces, normalize
        self.reset()

    @property
    def memory(self) -> Any:
        return self.module.encoder and self.module.encoder.memory

    def reset(self) -> None:
        """Forget the episode so far: the memory's state, and the frames that `act` has stacked."""
        self._frames: dict[str, np.ndarray] = {}
        # Not a submodule, since it is no part of what is saved.
        object.__setattr__(self, "_carry", self.memory and Carry(self.memory.state_size))

    def features(self, entries: Any, carry: Carry | None) -> tuple[Tensor, Tensor | None]:
        """What the actor takes, and the memory's state before this step. `carry` moves on."""
        x = self.module.perceive(entries)
        if carry is None:
            return x, None
        before = carry.before(x, entries.get("is_init", None))
        x, after = self.memory(x, before)
        carry.state = after.detach()
        return x, before

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("action", self._best_action(tensordict))

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """The env's own action for its raw observation, a flat one, or a batch of either."""
        if isinstance(observation, Tensor):
            observation = observation.detach().cpu().numpy()
        spaces, first = self.spaces, self.spaces.features[0]
        # Only an observation that is a container or a category can be told from its flat form.
        distinct = bool(first.path or first.categories) and not spaces.images
        is_float = isinstance(observation, np.ndarray) and observation.dtype.kind == "f"
        if distinct and is_float and observation.shape[-1:] == (spaces.observation_size,):
            entries = {"observation": observation.astype(np.float32)}
        else:
            entries = spaces.encode(observation)
        self._frames.update(spaces.stack(entries, self._frames))
        tensors = {key: torch.from_numpy(value) for key, value in (entries | self._frames).items()}
        action = spaces.to_env(self._best_action(tensors).numpy())
        if spaces.agents and isinstance(observation, Mapping):
            return {agent: own for agent, own in action.items() if agent in observation}
        return action

    def observe(self, batch: TensorDictBase) -> None:
        """Add a batch's observations to the statistics."""
        if self.normalizes:
            self.module.normalizer.update(batch.get("observation"))

    def normalize(self, batch: TensorDictBase) -> TensorDictBase:
        """A shallow copy of a batch of raw transitions, with its vectors normalised."""
        return normalize_batch(self.module.normalizer, batch)

    def prepare(self, batch: TensorDictBase, shift: int = 0, burn_in: int = 0) -> TensorDictBase:
        """A replayed batch as an off-policy loss expects it; for a learner's `transform`."""
        encoder, batch = self.module.encoder, self.normalize(batch)
        return encoder.transitions(batch, shift, burn_in) if encoder else batch

    def describe(self) -> dict[str, Any]:
        """What `from_description` needs. `custom` names the parts that are the user's own."""
        actor, encoder = self.module.actor, self.module.encoder
        kind = next((name for name, cls in _ACTORS.items() if type(actor) is cls), None)
        own = {
            "actor": kind is None or actor.is_custom,
            "encoder": encoder and encoder.own is not None,
        }
        separate = isinstance(getattr(actor, "net", None), PerAgent)
        return {
            "normalize": self.normalizes,
            "actor": kind,
            "settings": actor.settings if kind else {},
            "blueprint": {"separate": separate, **(encoder.settings if encoder else {})},
            "custom": [name for name, is_own in own.items() if is_own],
        }

    @classmethod
    def from_description(
        cls, description: dict[str, Any], spaces: Spaces, own: Networks | None = None
    ) -> "Policy":
        with torch.random.fork_rng(devices=[]):  # the caller's random stream must not move
            plan = Blueprint(spaces, own, **description.get("blueprint", {}))
            actor = plan.own.actor
            if not isinstance(actor, Actor):
                actor = plan.actor(_ACTORS[description["actor"]], **description["settings"])
            return cls(spaces, actor, description["normalize"], plan.encoder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a file, or to `policy.safetensors` in a folder."""
        content = {"spaces": self.spaces.to_json(), "weights": self.module.state_dict()}
        save_tree(_policy_file(path), content | self.describe(), _FORMAT, _VERSION)

    def _best_action(self, entries: Any) -> Tensor:
        action: Tensor = self.module.actor.best_action(self.features(entries, self._carry)[0])
        return action.to(entries[self.spaces.keys[0]].device)


def load_policy(
    run_dir: str | os.PathLike[str],
    actor: nn.Module | None = None,
    *,
    encoder: nn.Module | None = None,
    best: bool = False,
) -> Policy:
    """Open the policy of a run, or a policy file, on the CPU.

    It is the last one, or with `best` the one that did best in evaluation within any cost limit.
    A policy trained with an `actor` or an `encoder` of your own needs an instance of it to fill.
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
    content, own = load_tree(path, _FORMAT, _VERSION), Networks(encoder, actor)
    for part in content.get("custom", [] if content["actor"] in _ACTORS else ["actor"]):
        if getattr(own, part) is None:
            raise StorageError(
                f"{path} holds a custom {part}: pass one as load_policy({part}=...)."
            )
    policy = Policy.from_description(content, Spaces.from_json(content["spaces"]), own)
    try:
        policy.module.load_state_dict(content["weights"])
    except RuntimeError as error:
        raise StorageError(f"The weights in {path} do not fit: {error!s:.400}") from error
    policy.requires_grad_(False).eval()
    return policy


def stored_costs(run_dir: str) -> int | None:
    """How many costs a run's env has, if the run has saved a policy."""
    with suppress(StorageError):
        spaces = load_tree(_policy_file(Path(run_dir).expanduser()), _FORMAT, _VERSION)["spaces"]
        return int(spaces.get("costs", 0))
    return None


def _policy_file(path: str | os.PathLike[str]) -> Path:
    return Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)
