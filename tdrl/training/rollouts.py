"""From collected batches to the rollouts that an on-policy learner takes."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from tdrl.modules import Policy
from tdrl.objectives.return_scale import ReturnScale

_KEYS = ("observation", "sample", "action_log_prob")
_NEXT_KEYS = ("observation", "reward", "cost", "done", "terminated")


class WholeEpisodes:
    """Holds steps back until there are `episodes` finished episodes, of `min_steps` in all.

    An episode still in progress at an update goes on under the new policy, into the next rollout.
    """

    def __init__(self, episodes: int, min_steps: int = 2) -> None:
        self._wanted, self._min_steps = episodes, min_steps
        self._unfinished: dict[str, list[TensorDictBase]] = {}
        self._finished: list[TensorDictBase] = []

    def __call__(self, batch: TensorDictBase, source: str = "") -> TensorDictBase | None:
        """Take in [envs, time]; return the episodes end to end, [steps], once there are enough."""
        for env, steps in enumerate(batch.clone().unbind(0)):
            pieces, start = self._unfinished.setdefault(f"{source}/{env}", []), 0
            if steps["is_init"][0]:  # an env that was restarted left its episode unfinished
                pieces.clear()
            for end in (steps["next", "done"].flatten().nonzero().flatten() + 1).tolist():
                self._finished.append(torch.cat([*pieces, steps[start:end]]))
                pieces.clear()
                start = end
            pieces += [steps[start:]] if start < len(steps) else []
        if len(self._finished) < self._wanted or sum(map(len, self._finished)) < self._min_steps:
            return None
        rollout, self._finished = torch.cat(self._finished), []
        return rollout

    def state_dict(self) -> dict[str, Any]:
        unfinished = {
            stream: [torch.cat(pieces).to_dict()] if pieces else []
            for stream, pieces in self._unfinished.items()
        }
        return {"unfinished": unfinished, "finished": [e.to_dict() for e in self._finished]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def restored(pieces: list[dict[str, Any]]) -> list[TensorDictBase]:
            return [TensorDict(piece, [len(piece["is_init"])]) for piece in pieces]

        self._unfinished = {stream: restored(p) for stream, p in state["unfinished"].items()}
        self._finished = restored(state["finished"])


class Rollouts:
    """Keeps the running statistics, and hands out rollouts normalised and scaled by them.

    Without `whole_episodes`, each batch is a rollout.
    """

    def __init__(
        self,
        policy: Policy,
        scale: ReturnScale | None = None,
        whole_episodes: WholeEpisodes | None = None,
    ) -> None:
        self._policy, self._scale, self._whole_episodes = policy, scale, whole_episodes

    def __call__(self, batch: TensorDictBase, source: str = "") -> TensorDictBase | None:
        keys = (*_KEYS, "is_init", *(("next", key) for key in _NEXT_KEYS))
        rollout = batch.select(*keys, strict=False)
        if self._scale is not None:
            self._scale.observe(rollout)
        if self._whole_episodes is not None:
            rollout = self._whole_episodes(rollout, source)
            if rollout is None:
                return None
        # This shifts the policy a little, which the log-probabilities from collection account for.
        self._policy.observe(rollout)
        rollout = self._policy.normalize(rollout.to(next(self._policy.parameters()).device))
        if self._scale is not None:
            after = rollout["next"]
            deviation = after["reward"].new_tensor(self._scale.deviation)
            after["reward"] = after["reward"] / deviation[:1]
            if len(deviation) > 1:
                after["cost"] = after["cost"] / deviation[1:]
        return rollout

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        parts = {"scale": self._scale, "whole_episodes": self._whole_episodes}
        return {name: part for name, part in parts.items() if part is not None}
