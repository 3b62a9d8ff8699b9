"""The trained product: raw observation in, the env's own action out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from tdrl.controllers import Controller, ControllerSource
from tdrl.errors import StorageError, TdrlError, log
from tdrl.modules.acting import Stacks, entries_of
from tdrl.modules.adapters.blueprint import Networks
from tdrl.modules.adapters.checks import check_policy, fit_to_extras
from tdrl.modules.correcting import Correcting
from tdrl.modules.networks.actors import Actor
from tdrl.modules.networks.encoder import Encoder
from tdrl.modules.networks.extras import join_extras
from tdrl.modules.networks.layers import at_rest, layers_with_modes
from tdrl.modules.networks.memory import Carry
from tdrl.modules.networks.normalizer import normalize_batch
from tdrl.modules.networks.steps import ActorNetwork, PolicyNetwork
from tdrl.modules.networks.structure import structure
from tdrl.modules.saving import form
from tdrl.modules.saving.graphs import GraphError
from tdrl.modules.saving.programs import ProgramNetwork, ProgramWriter
from tdrl.spaces import MASK, PRIVILEGED, Spaces

_NO_CONTROLLER = "This policy was trained without --controller, and takes none."


class Policy(TensorDictModule):
    """The deterministic policy, which maps the env's entries to `action`.

    It carries the state of any memory and of the actor for each env, which starts anew at `is_init`
    or `reset`. Dropout and batch norm are at rest whenever it acts.

    Args:
        actor: The network that chooses actions. `as_policy` and `load_policy` give a whole
            `PolicyNetwork` here instead.
        normalize: Whether vectors are standardised by the statistics that `observe` gathers.
        encoder: What turns images, agents and memory into the actor's features.
        damp_spikes: Whether the standardising scales down features with heavy tails.
    """

    file: Path | None = None
    """The file that it was loaded from, or that its run saves. Exports find the run by it."""

    def __init__(
        self,
        spaces: Spaces,
        actor: Actor | PolicyNetwork,
        normalize: bool = False,
        encoder: Encoder | None = None,
        damp_spikes: bool = False,
    ) -> None:
        if not isinstance(actor, PolicyNetwork):
            fit_to_extras(actor, encoder.output_spaces if encoder else spaces)
            actor = ActorNetwork(spaces, actor, normalize, encoder, damp_spikes)
        super().__init__(actor, list(spaces.keys), ["action"])
        self.spaces = spaces
        self.normalizes, self.damps_spikes = actor.normalizes, actor.damps_spikes
        self.keeps_statistics = False
        self._writer = ProgramWriter(spaces)
        self._checked: list[Any] | None = None
        self._has_warned = False
        self._correcting = Correcting(spaces) if spaces.corrected else None
        self.reset()

    @property
    def encoder(self) -> Encoder | None:
        """What turns images, agents and memory into the actor's features, if anything does."""
        return self.module.encoder if isinstance(self.module, ActorNetwork) else None

    @property
    def memory(self) -> Any:
        """The encoder's recurrent cell, or None."""
        return self.encoder and self.encoder.memory

    def reset(self, envs: Any = None) -> None:
        """Forget the episode so far: the state, and the steps that `act` has stacked.

        Args:
            envs: One boolean for each row of a batch, if only those that are true start anew.
        """
        if self._correcting is not None:
            self._correcting.reset(is_partial=envs is not None)
        if envs is not None:
            self._restart(np.asarray(envs))
            return
        self._stacks = Stacks(self.spaces)
        size = self.module.state_size
        # Not a submodule, since it is no part of what is saved.
        object.__setattr__(self, "_carry", Carry(size) if size else None)

    def use_controller(self, controller: ControllerSource) -> None:
        """Give `act` the controller that the policy was trained to correct."""
        if self._correcting is None:
            raise TdrlError(_NO_CONTROLLER)
        self._correcting.controller = Controller(controller)

    def hold_corrections(self, frames: int) -> None:
        """Record the action repeat that the policy is trained with, if it corrects a controller."""
        if self._correcting is not None:
            self.spaces, self._correcting.held = replace(self.spaces, held=frames), frames

    def check(self) -> None:
        """Raise a `TdrlError` if a network of the user's would act otherwise than it is trained."""
        is_foreign = not isinstance(self.module, ActorNetwork) or layers_with_modes(self.module)
        if is_foreign and (present := structure(self.module)) != self._checked:
            check_policy(self.module, self.spaces)
            self._checked = present

    def require_history(self, entries: TensorDictBase) -> None:
        """Refuse entries without the earlier steps that the policy sees."""
        if (history := self.spaces.history) and entries["observation"].shape[-1] != history.size:
            option = f"history={history.length}" if history.length > 1 else "last_action=True"
            raise TdrlError(
                "The policy sees earlier steps too, and this observation has none. Call "
                f"act(observation), or use an env from run.make_env() or make_env(env, {option})."
            )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the best `action` for entries of any batch shape."""
        if self.spaces.masks and MASK not in tensordict:
            raise TdrlError(f"The policy was trained with action masks: give it {MASK!r} too.")
        self.require_history(tensordict)
        return tensordict.set("action", self._best_action(tensordict))

    @torch.no_grad()
    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        *,
        last_action: Any = None,
        controller_action: Any = None,
    ) -> Any:
        """Return the env's own action for its raw observation, a flat one, or a batch of either.

        A policy that corrects a controller is called at every frame, and returns the sum.

        Args:
            observation: It need not have the privileged entries.
            action_mask: What the env allows now, if it tells that in `info` or by `action_masks()`
                and not in the observation. With agents, it is a dict of their masks.
            last_action: What was applied in the last step, if that was not what `act` returned.
                Only a policy with a history or a smoothness sees it.
            controller_action: What that controller proposes, if the policy does not ask it itself.
        """
        if isinstance(observation, Tensor):
            observation = observation.detach().cpu().numpy()
        spaces = self.spaces.uncorrected
        entries = entries_of(spaces, observation, action_mask)
        if self._correcting is not None:
            if last_action is not None:
                raise TdrlError("This policy sees its own corrections, and takes no last_action.")
            return self._correcting.act(observation, entries, controller_action, self._decide)
        if controller_action is not None:
            raise TdrlError(_NO_CONTROLLER)
        action = spaces.to_env(self._decide(entries, last_action))
        if spaces.agents and isinstance(observation, Mapping):
            return {agent: own for agent, own in action.items() if agent in observation}
        return action

    def observe(self, batch: TensorDictBase) -> None:
        """Add a batch's observations to the statistics, unless `keeps_statistics` is set."""
        if self.keeps_statistics or not (self.normalizes or self.spaces.images):
            return
        network, time_dim = self.module, max(batch.ndim - 1, 0)
        if self.normalizes and self.spaces.observation_size:
            network.normalizer.update(batch.get("observation"), time_dim)
        if self.normalizes and self.spaces.privileged:
            network.privileged_normalizer.update(batch.get(PRIVILEGED), time_dim)
        if self.encoder:
            for key, brightness in self.encoder.brightness.items():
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
        encoder, batch = self.encoder, self.normalize(batch)
        return encoder.transitions(batch, shift, burn_in) if encoder else batch

    def describe(self) -> dict[str, Any]:
        """Return the kinds and sizes of the networks, and under `custom` which are the user's."""
        return form.describe(self.module, self.spaces)

    def saved_form(self, methods: Sequence[str] = ()) -> dict[str, Any]:
        """Return the policy as JSON values and tensors, which `from_saved_form` takes.

        Args:
            methods: What the program of a user's network is to compute beside the best action.

        Raises:
            GraphError: A network of the user's cannot be turned into a program.
        """
        network, weights = self.module, self.module.state_dict()
        if isinstance(network, ProgramNetwork):
            return network.saved | {"weights": network.saved["weights"] | weights}
        self.check()
        saved = self.describe() | {"weights": weights}
        if saved["custom"]:
            saved["program"] = self._writer.program(network, methods)
        return saved

    @classmethod
    def from_saved_form(
        cls, saved: dict[str, Any], spaces: Spaces, own: Networks | None = None
    ) -> "Policy":
        """Build a saved policy for acting. With `own` networks, its weights fill those."""
        policy = cls(spaces, form.restore(saved, spaces, own or Networks()))
        policy.requires_grad_(False).eval()
        return policy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a file, or to `policy.safetensors` in a folder.

        With networks of your own, the file also holds their computation as a graph of torch's
        operators, so that `load_policy` needs none of your code.
        """
        try:
            saved = self.saved_form()
        except GraphError as error:
            saved = self.describe() | {"weights": self.module.state_dict()}
            if not self._has_warned:
                log.warning(
                    "Your network cannot be saved as a program, so there will be no video, "
                    "`tdrl eval` or `tdrl export`. Its weights are saved, and "
                    "load_policy(run, actor=..., encoder=...) fills your modules with them. %s",
                    error,
                )
            self._has_warned = True
        form.write_policy_file(path, saved, self.spaces)

    def _decide(self, entries: dict[str, np.ndarray], last_action: Any = None) -> np.ndarray:
        """Return the flat action for the entries of one step."""
        if self.spaces.stacked_keys or self._carry is not None:
            entries |= self._stacks.push(entries, last_action)
        tensors = {key: torch.from_numpy(value) for key, value in entries.items()}
        chosen = self._best_action(tensors).numpy()
        if self.spaces.history:
            self._stacks.last_action = chosen.copy()
        return chosen

    def _restart(self, envs: np.ndarray) -> None:
        if envs.dtype != bool or self._stacks.rows not in (None, envs.shape):
            raise TdrlError(
                f"reset takes one boolean for each env, not {envs.dtype} of shape {envs.shape}."
            )
        if self._stacks.rows is not None:
            self._stacks.restart(envs)
        elif self._carry is not None:  # it acts on TensorDicts, or has not acted yet
            starts = torch.from_numpy(envs).reshape(-1, 1)
            self._carry.state = self._carry.before((envs.size,), starts)

    def _best_action(self, entries: Any) -> Tensor:
        spaces, carry = self.spaces, self._carry
        first, batch = entries[spaces.keys[0]], spaces.batch_shape(entries)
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
    controller: ControllerSource = None,
) -> Policy:
    """Open the policy of a run, or a policy file, on the CPU. Nothing is unpickled or imported.

    Args:
        run_dir: A run's folder, or a policy file.
        actor: A module like the one that was trained, to be filled with the stored weights.
            Without it, a network of your own runs as the program that was saved with it.
        encoder: The same for an encoder. If the run had both, give both or neither.
        best: Open the policy that did best in evaluation within any cost limit, not the last.
        controller: The one that the policy corrects, if `act` is to run it. It is never stored.
    """
    path = form.policy_file(run_dir)
    if best and path.is_file():
        path = path.with_name(form.BEST_POLICY_FILE)
        if not path.is_file():
            raise StorageError(
                f"{path.parent} has no best policy: it had no evaluation, or none within its limit."
            )
    saved, own = form.read_policy_file(path), Networks(encoder, actor)
    try:
        policy = Policy.from_saved_form(saved, Spaces.from_json(saved["spaces"]), own)
    except StorageError as error:
        raise StorageError(f"The policy in {path} cannot be opened. {error}") from error
    policy.file = path.absolute()
    if controller is not None:
        policy.use_controller(controller)
    return policy
