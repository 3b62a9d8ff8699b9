"""The `EnvBase` around a TorchRL env that is a batch by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv

from tdrl.arrays import Array, on_host
from tdrl.envs.engine.episodes import Arrays, Batch, Episodes, Outcome, merge
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.engine.info import vector_lookup
from tdrl.envs.specs.reading import torchrl_entries
from tdrl.envs.specs.roles import with_roles
from tdrl.envs.stock.progress import layers, restore_progress, save_progress
from tdrl.envs.stock.reset_cost import ResetCost
from tdrl.envs.stock.translation import (
    TeamTranslation,
    Translation,
    require_single_agent,
    seeded_torch,
    team_of,
)
from tdrl.errors import EnvError
from tdrl.internals.envs import hides_final_observations, wrapped_env
from tdrl.randomness import derive_seed
from tdrl.spaces import MASK


class NativeEnv(FlatEnv):
    """Steps a batched `EnvBase` as it is given, with no Python work for each of its envs.

    It may be on any device, and may have one group of agents, as VMAS does. It must reset only the
    envs that `_reset` marks. The other arguments are those of `make_env`.
    """

    def __init__(
        self,
        env: EnvBase,
        seed: int = 0,
        action_repeat: int = 1,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        reset_cost: float | None = None,
        *,
        info: Sequence[str] = (),
        history: int = 1,
        last_action: bool = False,
        **roles: Any,
    ) -> None:
        if reset_cost is not None and max_episode_steps and team_of(env) is None:
            # Stored runs have this transform's state in their checkpoints.
            env = TransformedEnv(env, ResetCost(reset_cost, max_episode_steps), auto_unwrap=False)
            reset_cost = None
        batch = NativeBatch(env, seed, **roles)
        rules = action_repeat, max_episode_steps, frame_stack, reset_cost
        super().__init__(Episodes(batch, *rules, info, history, last_action), members=batch.size)


class NativeBatch(Batch):
    """A batched `EnvBase`. `seed` also seeds torch's generators while it resets."""

    def __init__(
        self, env: EnvBase, seed: int, action_masks: bool = True, privileged: Sequence[str] = ()
    ) -> None:
        if (team := team_of(env)) is None:
            require_single_agent(env)
        if hides_final_observations(env):
            raise EnvError(
                "With native_autoreset=True, the env drops each episode's final observation, "
                "which learning needs at a time limit. Build it without that."
            )
        if team is None:
            translation, offered = Translation(env), torchrl_entries(env)
            translation.spaces = with_roles(translation.spaces, action_masks, privileged, offered)
        elif privileged or (action_masks and MASK in env.observation_spec[team]):
            raise EnvError("A batch with agents takes neither action masks nor --privileged.")
        else:
            translation = TeamTranslation(env, team)
        super().__init__(translation.spaces, env.batch_size.numel(), [env])
        self.env, self._translation = env, translation
        self.on_gpu = translation.on_gpu
        inner = wrapped_env(layers(env)[-1])
        is_vmas = hasattr(inner, "scenario") and getattr(inner, "max_steps", None) is not None
        self._vmas = inner if is_vmas else None
        self._carried: Any = None  # the input of the env's next step
        self._after: Any = None  # what its last step led to
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._resets = seed, 0
        with seeded_torch(seed):
            self.env.set_seed(seed)

    def begin(self, chosen: np.ndarray | None, within: bool) -> Arrays:
        with seeded_torch(derive_seed(self._seed, 0, self._resets)):
            if chosen is None:
                self._carried = self.env.reset()
            else:
                done = self._carried.get("done")
                mask = torch.tensor(chosen, device=done.device).reshape(done.shape)
                self._carried.set("_reset", mask)
                self._carried = self.env.reset(self._carried, select_reset_only=True)
        self._resets += 1
        return self._encode(self._carried)

    def step(self, actions: Array, playing: np.ndarray, observes: bool) -> Outcome:
        inputs = self._translation.set_action(self._carried, self.own_actions(actions))
        if playing is not self.all:  # an env that ignores this goes past its end, to no effect
            mask = torch.as_tensor(playing, device=inputs.get("done").device)
            inputs.set("_step", mask.reshape(inputs.shape))
        step = self.env.step(inputs)
        self._carried, self._after = self.env.step_mdp(step).exclude("_step"), step.get("next")
        if self._vmas is not None:
            _mark_time_limit(self._vmas, self._after)
        reward, *others = self._translation.outcome(self._after)
        return reward.astype(float), *others

    def observe(self, before: Arrays) -> Arrays:
        return self._encode(self._after)

    def has_info(self, key: str) -> bool:
        return key in self._after

    def read_info(self, key: str) -> np.ndarray:
        return vector_lookup(self._after, key, self.size)

    def snapshot(self, episodes: Episodes) -> list[dict[str, Any]]:
        arrays = {"frames": self.frames, **episodes.entries}
        own = {key: torch.from_numpy(on_host(value).copy()) for key, value in arrays.items()}
        return [save_progress(self.env, self._carried) | {"resets": self._resets, "arrays": own}]

    def restore(self, episodes: Episodes, snapshot: list[Any], replay: bool) -> list[int]:
        """All envs start anew, unless the env has a `snapshot` and a `restore` of its own."""

        def restart() -> TensorDictBase:
            episodes.reset()
            return self._carried

        (state,) = snapshot
        if self._carried is None:  # transforms take their shapes at the first reset
            restart()
        self._resets = state["resets"]
        if state["episodes"] is None:  # or the run's first episodes would come again
            seed = derive_seed(self._seed, 1, self._resets)
            with seeded_torch(seed):
                self.env.set_seed(seed)
        restarted = restore_progress(self.env, state, restart, replay)
        resumed = ~self.mask_of(restarted)
        arrays = {key: value.numpy() for key, value in state["arrays"].items()}
        self.frames = np.where(resumed, arrays.pop("frames"), 0)
        episodes.entries = episodes.entries | merge(resumed, arrays, episodes.entries)
        self._resets = state["resets"] + (1 if restarted else 0)
        return restarted

    def close(self) -> None:
        self.env.close(raise_if_closed=False)

    def _encode(self, tensordict: TensorDictBase) -> Arrays:
        try:
            return self._translation.encode(tensordict, self.device)
        except (KeyError, ValueError) as error:
            raise EnvError(f"The env's observation does not fit its spec ({error}).") from error


def _mark_time_limit(vmas: Any, after: TensorDictBase) -> None:
    """`VmasEnv` calls the end at `max_steps` a termination. Only its scenario's is one."""
    if (at_limit := vmas.steps >= vmas.max_steps).any():
        terminated, cut_short = after.get("terminated"), at_limit & ~vmas.scenario.done()
        after.set("terminated", terminated & ~cut_short.to(terminated).reshape(terminated.shape))
