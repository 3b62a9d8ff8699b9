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

from tdrl.errors import StorageError, TdrlError, quiet
from tdrl.files import load_tree, save_tree
from tdrl.modules.actors import Actor, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.agents import PerAgent
from tdrl.modules.blueprint import Blueprint, Networks
from tdrl.modules.checks import check_policy, fit_to_extras
from tdrl.modules.encoder import Encoder
from tdrl.modules.extras import join_extras
from tdrl.modules.graphs import GraphError
from tdrl.modules.layers import at_rest, layers_with_modes
from tdrl.modules.memory import Carry
from tdrl.modules.normalizer import ObservationNormalizer, normalize_batch
from tdrl.modules.programs import PolicyProgram, ProgramNetwork
from tdrl.modules.specs import with_stored_range
from tdrl.modules.steps import ActorNetwork, PolicyNetwork
from tdrl.modules.stochastic import (
    CategoricalActor,
    MultiCategoricalActor,
    NormalActor,
    SquashedMeanActor,
)
from tdrl.modules.stock_network import StockNetwork
from tdrl.modules.structure import structure
from tdrl.spaces import MASK, PRIVILEGED, Spaces

POLICY_FILE, BEST_POLICY_FILE = "policy.safetensors", "best.safetensors"
# Version 2 added programs, TorchRL policies, masks, privileged entries, stacks of frames and the
# moments that damp spikes; version 3, the normaliser's extremes and the brightness of images.
_FORMAT, _VERSION = "tdrl policy", 3
# The only classes that a policy file can name. The names are part of the format.
_ACTORS: dict[str, type[Actor]] = {
    "gaussian": GaussianActor,
    "deterministic": DeterministicActor,
    "q-network": QNetwork,
    "normal": NormalActor,
    "squashed-mean": SquashedMeanActor,
    "categorical": CategoricalActor,
    "multi-categorical": MultiCategoricalActor,
}


class Policy(TensorDictModule):
    """The deterministic policy, which maps the env's entries to `action`.

    It carries the state of any memory and of the actor for each env, which starts anew at `is_init`
    or `reset`. Dropout and batch norm are at rest whenever it acts.

    Args:
        spaces: The env's observations and actions.
        actor: The network that chooses actions. `as_policy` and `load_policy` give a whole
            `PolicyNetwork` here instead.
        normalize: Whether vectors are standardised by the statistics that `observe` gathers.
        encoder: What turns images, agents and memory into the actor's features.
        damp_spikes: Whether the standardising scales down features with heavy tails.
    """

    def __init__(
        self,
        spaces: Spaces,
        actor: Actor | PolicyNetwork,
        normalize: bool = False,
        encoder: Encoder | None = None,
        damp_spikes: bool = False,
    ) -> None:
        size = spaces.observation_size
        normalize = normalize and size + spaces.privileged_size > 0
        normalizer = (
            ObservationNormalizer(size, damp_spikes) if normalize and size else nn.Identity()
        )
        if not isinstance(actor, PolicyNetwork):
            fit_to_extras(actor, encoder.output_spaces if encoder else spaces)
            actor = ActorNetwork(normalizer, encoder, actor)
        if normalize and spaces.privileged:
            actor.privileged_normalizer = ObservationNormalizer(spaces.privileged_size, damp_spikes)
        super().__init__(actor, list(spaces.keys), ["action"])
        self.spaces, self.normalizes = spaces, normalize
        self.damps_spikes = normalize and damp_spikes
        self._program = PolicyProgram(spaces, actor.state_size)
        self.keeps_statistics = False
        self._checked: list[Any] | None = None
        self.reset()

    @property
    def memory(self) -> Any:
        """The encoder's recurrent cell, or None."""
        return self.module.encoder and self.module.encoder.memory

    def reset(self) -> None:
        """Forget the episode so far: the state, and the frames that `act` has stacked."""
        self._frames: dict[str, np.ndarray] = {}
        size = self.module.state_size
        # Not a submodule, since it is no part of what is saved.
        object.__setattr__(self, "_carry", Carry(size) if size else None)

    def check(self) -> None:
        """Raise a `TdrlError` if a network of the user's would act otherwise than it is trained."""
        is_foreign = not isinstance(self.module, ActorNetwork) or layers_with_modes(self.module)
        if is_foreign and (present := structure(self.module)) != self._checked:
            check_policy(self.module, self.spaces)
            self._checked = present

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the best `action` for entries of any batch shape."""
        if self.spaces.masks and MASK not in tensordict:
            raise TdrlError(f"The policy was trained with action masks: give it {MASK!r} too.")
        return tensordict.set("action", self._best_action(tensordict))

    @torch.no_grad()
    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the env's own action for its raw observation, a flat one, or a batch of either.

        Args:
            observation: It need not have the privileged entries.
            action_mask: What the env allows now, if it tells that in `info` or by `action_masks()`
                and not in the observation. With agents, it is a dict of their masks.
        """
        if isinstance(observation, Tensor):
            observation = observation.detach().cpu().numpy()
        spaces, first = self.spaces, self.spaces.features[0]
        # Only an observation that is a container or a category can be told from its flat form.
        distinct = bool(first.path or first.categories) and not spaces.images
        is_float = isinstance(observation, np.ndarray) and observation.dtype.kind == "f"
        if distinct and is_float and observation.shape[-1:] == (spaces.observation_size,):
            entries = {"observation": observation.astype(np.float32)}
        else:
            entries = spaces.encode_seen(observation)
        if spaces.masks:
            entries[MASK] = self._mask(observation, action_mask, entries)
        elif action_mask is not None:
            raise TdrlError("This policy was trained without action masks, and takes none.")
        self._frames.update(spaces.stack(entries, self._frames))
        tensors = {key: torch.from_numpy(value) for key, value in (entries | self._frames).items()}
        action = spaces.to_env(self._best_action(tensors).numpy())
        if spaces.agents and isinstance(observation, Mapping):
            return {agent: own for agent, own in action.items() if agent in observation}
        return action

    def observe(self, batch: TensorDictBase) -> None:
        """Add a batch's observations to the statistics, unless `keeps_statistics` is set."""
        if self.keeps_statistics:
            return
        network, time_dim = self.module, max(batch.ndim - 1, 0)
        if self.normalizes and self.spaces.observation_size:
            network.normalizer.update(batch.get("observation"), time_dim)
        if self.normalizes and self.spaces.privileged:
            network.privileged_normalizer.update(batch.get(PRIVILEGED), time_dim)
        for key, brightness in network.encoder.brightness.items() if network.encoder else ():
            brightness.update(batch.get(key))

    def normalize(self, batch: TensorDictBase) -> TensorDictBase:
        """Return a shallow copy of a batch of raw transitions, with its vectors normalised.

        For our networks, privileged entries and masks join the observations: here, or else after
        the encoder.
        """
        network = self.module
        batch = normalize_batch(network.normalizer, batch)
        if self.normalizes and self.spaces.privileged:
            batch = normalize_batch(network.privileged_normalizer, batch, PRIVILEGED)
        joins = isinstance(network, ActorNetwork) and network.encoder is None
        return join_extras(batch, self.spaces.extra_keys) if joins else batch

    def prepare(self, batch: TensorDictBase, shift: int = 0, burn_in: int = 0) -> TensorDictBase:
        """Return a replayed batch as an off-policy loss expects it. It is a learner's `transform`.

        Args:
            batch: Raw transitions, [batch], or with memory sequences of them, [batch, time].
            shift: Images are moved at random by up to this many pixels.
            burn_in: This many steps of each sequence only warm the memory up.
        """
        encoder, batch = self.module.encoder, self.normalize(batch)
        return encoder.transitions(batch, shift, burn_in) if encoder else batch

    def describe(self) -> dict[str, Any]:
        """Return what `from_description` needs, as JSON values.

        Its entry `custom` names the parts that the description alone would not bring back: the
        user's own networks, and ours if their layers, attributes or hooks have been edited.
        """
        network = self.module
        if not isinstance(network, ActorNetwork):
            return {"actor": "torchrl", "custom": ["actor"]}
        actor, encoder = network.actor, network.encoder
        role = getattr(actor, "stands_for", type(actor))
        kind = next((name for name, cls in _ACTORS.items() if role is cls), None)
        separate = isinstance(getattr(actor, "net", None), PerAgent)
        description = {
            "normalize": self.normalizes,
            "actor": kind,
            "settings": actor.settings if kind else {},
            "blueprint": {"separate": separate, **(encoder.settings if encoder else {})},
        }
        if getattr(actor, "net_gives_actions", False):
            description["net_gives_actions"] = True
        if self.damps_spikes:
            description["damp_spikes"] = True
        return description | {"custom": self._custom_parts(description)}

    @classmethod
    def from_description(
        cls, description: dict[str, Any], spaces: Spaces, own: Networks | None = None
    ) -> "Policy":
        """Build a policy like the one described, with new weights and around `own` networks."""
        own = own or Networks()
        if description["actor"] == "torchrl" and own.actor is not None:
            return cls(spaces, StockNetwork(own.actor, spaces))
        with torch.random.fork_rng(devices=[]):  # the caller's random stream must not move
            plan = Blueprint(with_stored_range(spaces), own, **description.get("blueprint", {}))
            actor = plan.own.actor
            if not isinstance(actor, Actor):
                actor = plan.actor(_ACTORS[description["actor"]], **description["settings"])
            if getattr(actor, "net_gives_actions", False) and actor is not own.actor:
                # An older file may hold such a network that was trained before a tanh.
                actor.net_gives_actions = description.get("net_gives_actions", False)
            damps = description.get("damp_spikes", False)
            return cls(spaces, actor, description["normalize"], plan.encoder, damps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a file, or to `policy.safetensors` in a folder.

        With networks of your own, the file also holds their computation as a graph of torch's
        operators, so that `load_policy` needs none of your code.
        """
        self.check()
        content = {"spaces": self.spaces.to_json(), "weights": self.module.state_dict()}
        content |= self.describe()
        if content["custom"] and (program := self._program.of(self.module, content["weights"])):
            content["program"] = program
        save_tree(_policy_file(path), content, _FORMAT, _VERSION)

    def _custom_parts(self, description: dict[str, Any]) -> list[str]:
        network = self.module
        own = Networks(encoder=network.encoder)
        parts = ["actor"] if description["actor"] is None or network.actor.is_custom else []
        with torch.random.fork_rng(devices=[]), quiet():
            if not parts:
                plan = Blueprint(with_stored_range(self.spaces), own, **description["blueprint"])
                actor = plan.actor(_ACTORS[description["actor"]], **description["settings"])
                settings = self.normalizes, network.encoder, self.damps_spikes
                plain = Policy(self.spaces, actor, *settings).module
                parts += ["actor"] if structure(plain) != structure(network) else []
            if (encoder := network.encoder) is not None and (
                encoder.own is not None
                or structure(Blueprint(self.spaces, **encoder.settings).encoder)
                != structure(encoder)
            ):
                parts.append("encoder")
        return parts

    def _mask(self, observation: Any, given: Any, entries: dict[str, np.ndarray]) -> np.ndarray:
        spaces = self.spaces
        if given is None and spaces.mask_source == "observation":
            if isinstance(observation, np.ndarray):
                raise TdrlError("This observation has no mask: give it as act(..., action_mask=).")
            mask = spaces.flatten(observation, spaces.masks) != 0
        else:
            missing = given is None
            if isinstance(given, Mapping) and isinstance(observation, Mapping):
                missing = any(given.get(agent) is None for agent in observation)
            if missing:
                each = ", with a dict that has each acting agent's mask" if spaces.agents else ""
                raise TdrlError(
                    "The policy was trained with action masks, and could take a forbidden action "
                    f"without one. Call act(observation, action_mask){each}."
                )
            mask = spaces.encode_mask(given)
        if not spaces.agents and spaces.action.dead_ends(mask).any():
            raise TdrlError("The action mask forbids every action, so the policy cannot act.")
        rows = entries[spaces.keys[0]].shape[: -1 if spaces.observation_size else -3]
        return np.array(np.broadcast_to(mask, (*rows, spaces.action.size)))

    def _best_action(self, entries: Any) -> Tensor:
        spaces, carry = self.spaces, self._carry
        first = entries[spaces.keys[0]]
        batch = first.shape[: -1 - bool(spaces.agents) if spaces.observation_size else -3]
        rows = {key: entries[key] for key in spaces.keys}
        if len(batch) != 1:  # a user's network may count on one batch dimension
            rows = {key: x.reshape(-1, *x.shape[len(batch) :]) for key, x in rows.items()}
        state = None
        if carry is not None:
            is_init = entries.get("is_init", None)
            is_init = None if is_init is None else is_init.reshape(-1, 1)
            state = carry.before((batch.numel(),), is_init)
        with at_rest(self.module):
            action, state = self.module.step(rows, state)
        if carry is not None:
            carry.state = state.detach()
        return action.reshape((*batch, *action.shape[1:])).to(first.device)


def load_policy(
    run_dir: str | os.PathLike[str],
    actor: nn.Module | None = None,
    *,
    encoder: nn.Module | None = None,
    best: bool = False,
) -> Policy:
    """Open the policy of a run, or a policy file, on the CPU. Nothing is unpickled or imported.

    Args:
        run_dir: A run's folder, or a policy file.
        actor: A module like the one that was trained, to be filled with the stored weights.
            Without it, a network of your own runs as the program that was saved with it.
        encoder: The same for an encoder. If the run had both, give both or neither.
        best: Open the policy that did best in evaluation within any cost limit, not the last.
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
    if "program" in content and actor is None and encoder is None:
        policy = _from_program(path, content)
    else:
        policy = _from_weights(path, content, Networks(encoder, actor))
    policy.requires_grad_(False).eval()
    return policy


def _from_program(path: Path, content: dict[str, Any]) -> Policy:
    spaces = Spaces.from_json(content["spaces"])
    try:
        return Policy(spaces, ProgramNetwork(spaces, content["program"], content["weights"]))
    except (GraphError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise StorageError(
            f"The program in {path} cannot be run: {error!s:.300} Its weights may still fill "
            "your own module, as load_policy(actor=...)."
        ) from error


def _from_weights(path: Path, content: dict[str, Any], own: Networks) -> Policy:
    for part in content.get("custom", [] if content["actor"] in _ACTORS else ["actor"]):
        if getattr(own, part) is None:
            raise StorageError(
                f"{path} holds a custom {part}: pass one as load_policy({part}=...)."
            )
    if content["actor"] is None and not isinstance(own.actor, Actor):
        raise StorageError(f"{path} holds a subclass of Actor: pass one as load_policy(actor=...).")
    policy = Policy.from_description(content, Spaces.from_json(content["spaces"]), own)
    try:
        policy.module.load_state_dict(content["weights"])
    except RuntimeError as error:
        raise StorageError(f"The weights in {path} do not fit: {error!s:.400}") from error
    return policy


def read_policy_file(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what a run's policy file holds: `spaces`, `weights`, and the policy's description."""
    if not (path := _policy_file(run_dir)).is_file():
        raise StorageError(f"There is no policy at {path}. Give the folder of a run.")
    return load_tree(path, _FORMAT, _VERSION)


def stored_spaces(run_dir: str) -> Spaces | None:
    """Return the spaces of a run's env, if the run has saved a policy."""
    with suppress(StorageError):
        content = load_tree(_policy_file(Path(run_dir).expanduser()), _FORMAT, _VERSION)
        return Spaces.from_json(content["spaces"])
    return None


def _policy_file(path: str | os.PathLike[str]) -> Path:
    return Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)
