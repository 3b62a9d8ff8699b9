"""Any TorchRL policy as the network of a `Policy`."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from tdrl.errors import TdrlError
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.networks.steps import PolicyNetwork, entry_dtypes, random_entries
from tdrl.modules.networks.structure import device_of
from tdrl.randomness import GlobalRandomState
from tdrl.spaces import Feature, Spaces

Key = tuple[str, ...]
_NO_HISTORY = (
    "This policy reads the env's own entries, and would not see what --history or --smoothness "
    "adds. Let it read the flat `observation` of run.make_env()."
)
_TRIAL_ROWS = 7


class StockNetwork(PolicyNetwork):
    """Runs a TensorDictModule deterministically on `make_env`'s entries, sharing its weights.

    The module reads either those entries, or the env's own keys, which are cut out of the flat
    observation. A trial call tells which, and whether it takes float32 or float64. Every key
    that it reads and also writes under "next" is recurrent state, which starts at zero.
    """

    def __init__(self, actor: nn.Module, spaces: Spaces) -> None:
        super().__init__()
        self.actor, self.spaces = actor, spaces
        reads, writes = _keys(actor.in_keys), _keys(actor.out_keys)
        actions = [key for key in writes if key[-1] == "action"]
        if not actions:
            raise TdrlError(f"A policy must write 'action', but this one writes {actor.out_keys}.")
        self._action_key = min(actions, key=len)
        self._carried = [key for key in reads if ("next", *key) in writes]
        self._states: dict[Key, Tensor] = {}
        # The state's last element tells the module whether the episode has begun.
        self._reads_is_init = ("is_init",) in reads
        with GlobalRandomState().forked(0), evaluating(actor):
            after = self._choose_inputs(reads)
        self._states = {key: torch.zeros_like(after["next", *key][0]) for key in self._carried}
        self.state_size = sum(x.numel() for x in self._states.values()) + int(self._reads_is_init)

    def step(
        self, entries: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the module's deterministic action, and its recurrent state as one vector."""
        inputs = self._inputs(entries)
        if state is not None:
            state, start = state.to(device_of(self.actor)), 0
            for key, zero in self._states.items():
                part = state[:, start : (start := start + zero.numel())]
                inputs[key] = part.reshape(-1, *zero.shape).to(zero.dtype)
            inputs["is_init",] = state[:, -1:] == 0
        after = self._run(inputs)
        if state is not None:
            parts = [after["next", *key].reshape(-1, x.numel()) for key, x in self._states.items()]
            parts += [torch.ones_like(state[:, :1])] if self._reads_is_init else []
            state = torch.cat(parts, dim=-1).float()
        return self._action(after), state

    def rereads_its_outputs(self) -> bool:
        """Tell whether its action depends on entries that it left behind at the step before.

        A collector would hand those back to it, and `step` does not.
        """
        first, second = (
            self._inputs(random_entries(self.spaces, _TRIAL_ROWS)) | self._first_states()
            for _ in range(2)
        )
        second["is_init",] = ~first["is_init",]
        after = self._run(first).exclude("next")
        left = {_keys([key])[0]: value for key, value in after.items(True, True)}
        torch.manual_seed(0)
        continued = self._action(self._run(left | second))
        torch.manual_seed(0)
        try:
            return not continued.allclose(self._action(self._run(second)), equal_nan=True)
        except (RuntimeError, KeyError):
            return True

    def _choose_inputs(self, reads: list[Key]) -> TensorDictBase:
        """Settle on the first form of the observation that the module takes, and return its run."""
        own_keys = [_path(feature) for feature in self.spaces.features]
        offered = [*_keys(self.spaces.keys), *own_keys, *self._carried, ("is_init",)]
        foreign = any(key not in _keys(self.spaces.keys) and key in own_keys for key in reads)
        if foreign and self.spaces.history:
            raise TdrlError(_NO_HISTORY)
        doubles = any(weight.dtype == torch.float64 for weight in self.actor.parameters())
        dtypes = (torch.float64, torch.float32) if doubles else (torch.float32, torch.float64)
        entries, errors = random_entries(self.spaces, _TRIAL_ROWS), []
        forms = (False,) if self.spaces.history else (True,) if foreign else (False, True)
        for form in product(forms, dtypes):
            self._own_keys, self._dtype = form
            inputs = self._inputs(entries) | self._first_states()
            try:
                after = self._run(inputs)
                self._action(after)
                return after
            except Exception as error:  # of the user's code
                errors.append(error)
        if missing := [key for key in reads if not any(k[: len(key)] == key for k in offered)]:
            raise TdrlError(
                f"The policy reads {_names(missing)}, but the env's observation has only "
                f"{_names(own_keys)}. Put what makes those entries into the policy or the env."
            ) from errors[0]
        raise TdrlError(f"The policy cannot act on this env: {errors[0]!s:.300}") from errors[0]

    def _first_states(self) -> dict[Key, Tensor]:
        states = {("is_init",): torch.ones(_TRIAL_ROWS, 1, dtype=torch.bool)}
        for layer in self.actor.modules():
            primer = getattr(layer, "make_tensordict_primer", lambda: None)()
            for name, spec in primer.primers.items(True, True) if primer else ():
                if (key := _keys([name])[0]) in self._carried:
                    states[key] = spec.zero([_TRIAL_ROWS]).to(self._dtype)  # type: ignore[index]
        return {key: state.to(device_of(self.actor)) for key, state in states.items()}

    def _inputs(self, entries: Mapping[str, Tensor]) -> dict[Key, Tensor]:
        spaces, device = self.spaces, device_of(self.actor)
        inputs: dict[Key, Tensor] = {
            (key,): entries[key].to(device, dtype)
            for key, dtype in entry_dtypes(spaces, self._dtype).items()
        }
        if not self._own_keys:
            return inputs
        own = {}
        for key, feature in spaces.images.items():
            axes = feature.image_axes
            image = inputs[key,].reshape(-1, *(feature.shape[axis] for axis in axes))
            own[_path(feature)] = image.movedim(tuple(range(-len(axes), 0)), axes)
        for row, features in enumerate(spaces.vectors if spaces.observation_size else ()):
            flat = inputs["observation",][:, row] if spaces.agents else inputs["observation",]
            start = 0
            for feature in features:
                part = flat[:, start : (start := start + feature.size)]
                own[_path(feature)] = _decode(feature, part)
        taken = {key[:1] for key in own}
        return {key: value for key, value in inputs.items() if key not in taken} | own

    def _run(self, inputs: dict[Key, Tensor]) -> TensorDictBase:
        rows = next(iter(inputs.values())).shape[0]
        with (
            set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True),
            set_recurrent_mode(False),
        ):
            after: TensorDictBase = self.actor(TensorDict(inputs, [rows]))
        return after

    def _action(self, after: TensorDictBase) -> Tensor:
        action: Tensor = after[self._action_key]
        space, shape = self.spaces.action, (action.shape[0], *self.spaces.agent_shape, -1)
        action, sizes = action.reshape(shape), space.counts
        if space.low:
            fits, action = action.shape[-1] == len(space.columns), action.float()
        elif action.shape[-1] == space.size > len(sizes):  # one-hot
            fits, action = True, _choices(action, sizes)
        else:
            fits, action = action.shape[-1] == len(sizes), action.long()
        if not fits:
            found = list(after[self._action_key].shape[1:])
            raise TdrlError(f"its actions have shape {found}, and the env's {list(space.shape)}.")
        return action.squeeze(-1) if space.discrete else action


def _decode(feature: Feature, flat: Tensor) -> Tensor:
    if feature.categories:
        flat = _choices(flat, feature.categories) + flat.new_tensor(feature.starts).long()
    return flat.reshape(-1, *feature.shape)


def _choices(one_hot: Tensor, sizes: tuple[int, ...]) -> Tensor:
    return torch.stack([part.argmax(-1) for part in one_hot.float().split(list(sizes), -1)], -1)


def _path(feature: Feature) -> Key:
    return tuple(map(str, feature.path)) or ("pixels" if feature.image else "observation",)


def _keys(keys: Any) -> list[Key]:
    return [(key,) if isinstance(key, str) else tuple(key) for key in keys]


def _names(keys: list[Key]) -> str:
    return ", ".join(repr(key[0] if len(key) == 1 else key) for key in keys)
