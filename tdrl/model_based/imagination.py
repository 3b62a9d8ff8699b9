"""Short model rollouts from real states, served as a replay (Janner et al. 2019, algorithm 2)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from tdrl.buffers import EpisodicBuffer, MixedReplay
from tdrl.buffers.transforms.ceiling import Ceiling
from tdrl.errors import DivergedError, TdrlError
from tdrl.functional.outliers import wild_entries
from tdrl.model_based.ensemble import ProbabilisticEnsemble
from tdrl.model_based.fitting import EnsembleFitter
from tdrl.model_based.terminations import Termination

PolicyCall = Callable[[TensorDictBase], TensorDictBase]


@torch.no_grad()
@set_exploration_type(ExplorationType.RANDOM, thread_local=True)
def imagine(
    model: ProbabilisticEnsemble,
    policy: PolicyCall,
    observation: Tensor,
    horizon: int,
    termination: Termination | None = None,
) -> TensorDictBase:
    """Return the flat transitions of model rollouts, each of which stops where it terminates.

    Args:
        policy: It writes `action` for a batch of `observation`.
        observation: Shape [rollouts, size]. The states to start from.
        horizon: The most steps in a rollout.
        termination: It judges next observations. Without it, the model must have learned that.
    """
    if termination is None and not model.learn_termination:
        raise ValueError("Give a termination function, or a model with learn_termination=True.")
    steps = []
    for _ in range(horizon):
        action = policy(TensorDict({"observation": observation}, [len(observation)]))["action"]
        next_observation, reward, terminated = model.sample(observation, action)
        if termination is not None:
            terminated = torch.as_tensor(termination(next_observation), device=action.device)
            if terminated.numel() != len(action) or terminated.dtype != torch.bool:
                raise TdrlError("A termination function maps observations [B, O] to bools [B].")
        terminated = terminated.reshape(-1, 1)
        after = {"observation": next_observation, "reward": reward, "terminated": terminated}
        after |= {"done": terminated, "truncated": torch.zeros_like(terminated)}
        step = TensorDict(
            {"observation": observation, "action": action, "next": after}, [len(action)]
        )
        sound = torch.cat([next_observation, reward], -1).isfinite().all(-1)
        steps.append(step[sound])
        observation = next_observation[sound & ~terminated[:, 0]]
        if not len(observation):
            break
    return torch.cat(steps)


def _wild_rows(data: TensorDictBase) -> np.ndarray:
    """Mark the transitions with a wild value, which would swamp the model's likelihood."""
    keys = "observation", *(("next", key) for key in ("observation", "reward", "terminated"))
    before, after, reward, terminated = (data[key].numpy(force=True) for key in keys)
    ceiling = Ceiling()
    ceiling.observe(reward[None].astype(np.float64), terminated[None])
    wild: np.ndarray = (wild_entries(before) | wild_entries(after)).any(-1)
    return wild | (np.abs(reward[:, 0]) > ceiling.size)


class _Pool:
    """The latest generations of imagined rows. They stay in memory, apart from the real ones."""

    def __init__(self, generations: int) -> None:
        self._generations = generations
        self._sizes: list[int] = []
        self.rows = TensorDict(batch_size=[0])

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, rows: TensorDictBase) -> None:
        self._sizes = [*self._sizes, len(rows)][-self._generations :]
        self.rows = torch.cat([self.rows, rows])[-sum(self._sizes) :] if len(self) else rows

    def sample(self, shape: tuple[int, ...]) -> TensorDictBase:
        picks = torch.randint(len(self), shape).flatten()
        rows = self.rows.apply(lambda x: x.index_select(0, picks), batch_size=picks.shape)
        return rows.reshape(shape)

    def update_tensordict_priority(self, batch: TensorDictBase) -> None:
        pass  # imagined rows are drawn uniformly

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": self._sizes, "rows": self.rows.to_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sizes = state["sizes"]
        self.rows = TensorDict(state["rows"], [sum(self._sizes)])


class ImaginedReplay(MixedReplay):
    """Stores real steps in `real`, and samples `real_ratio` of each batch from there.

    After every `refit_every` new steps, the next sample refits the model and imagines `rollouts`
    rollouts. `horizon` gives their length from the number of real steps added so far. With
    `refit_growth`, a refit is left out until the steps have grown by that share since the last.
    """

    def __init__(
        self,
        real: EpisodicBuffer,
        fitter: EnsembleFitter,
        policy: PolicyCall,
        termination: Termination | None,
        *,
        horizon: Callable[[int], int] = lambda steps: 1,
        refit_every: int = 250,
        refit_growth: float = 0.0,
        rollouts: int = 100_000,
        generations: int = 4,
        real_ratio: float = 0.05,
        report: Callable[[Mapping[str, float]], None] = lambda metrics: None,
    ) -> None:
        super().__init__(real, _Pool(generations), share=1 - real_ratio)
        self.fitter, self.policy, self.termination = fitter, policy, termination
        self.horizon, self.refit_every, self.rollouts = horizon, refit_every, rollouts
        self.refit_growth = refit_growth
        self.report = report
        self._steps = self._fitted_at = 0

    def extend(self, batch: TensorDictBase, **options: Any) -> Any:
        """Store real steps, and count them towards the next refit."""
        self._steps += batch.numel()
        return super().extend(batch, **options)

    def sample(self, batch_size: int | tuple[int, ...] | None = None) -> TensorDictBase:
        """Return a mix of real and imagined rows, after a refit if one is due."""
        due = self._steps // self.refit_every > self._fitted_at // self.refit_every
        due = due and self._steps >= self._fitted_at * (1 + self.refit_growth)
        if due or not len(self.other):
            self._refit_and_imagine()
        return super().sample(batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Return the model, the imagined rows and the real buffer's state, for a checkpoint."""
        # The model comes first: if it has diverged, the buffer must not commit.
        own = {
            "model": self.fitter.state_dict(),
            "steps": self._steps,
            "fitted_at": self._fitted_at,
        }
        return own | super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        super().load_state_dict(state)
        self.fitter.load_state_dict(state["model"])
        self._steps, self._fitted_at = state["steps"], state["fitted_at"]

    def _refit_and_imagine(self) -> None:
        model, rows = self.fitter.model, self.main.storage.step_rows()
        data = self.main.storage.read(rows)
        if (wild := _wild_rows(data)).any():
            data, rows = data[torch.from_numpy(~wild)], rows[~wild]
        # Chosen by a hash of the row, so that the holdout stays the same from refit to refit.
        metrics = self.fitter.fit(data, torch.from_numpy((rows * 2654435761 >> 16) % 5 == 0))
        starts = data["observation"][torch.randint(len(data), (self.rollouts,))]
        horizon = self.horizon(self._steps)
        imagined = imagine(
            model, self.policy, starts.to(model.elites.device), horizon, self.termination
        )
        if not len(imagined):
            raise DivergedError("The model's predictions are not finite.")
        self.other.add(imagined.cpu().clear_device_())
        self._fitted_at = self._steps
        metrics |= {"horizon": horizon, "rollout_length": len(imagined) / self.rollouts}
        self.report({f"model/{name}": value for name, value in metrics.items()})
