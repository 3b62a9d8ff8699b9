"""From collected batches to the rollouts that an on-policy learner takes."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase

from tdrl.buffers.storage.schema import source_of
from tdrl.modules import Policy
from tdrl.objectives.return_scale import ReturnScale
from tdrl.protocols import AUTORESET


class WholeEpisodes:
    """Holds steps back until there are `episodes` finished episodes, of `min_steps` in all.

    An episode still in progress at an update goes on under the new policy, into the next rollout.
    """

    def __init__(self, episodes: int, min_steps: int = 2) -> None:
        self._wanted, self._min_steps = episodes, min_steps
        self._unfinished: dict[str, list[TensorDictBase]] = {}
        self._finished: list[TensorDictBase] = []

    def __call__(
        self, batch: TensorDictBase, source: str = "", wait: bool = False
    ) -> TensorDictBase | None:
        """Take in [envs, time]; return enough episodes end to end, [steps], unless told to wait."""
        for env, steps in enumerate(batch.clone().unbind(0)):
            pieces, start = self._unfinished.setdefault(f"{source}/{env}", []), 0
            if steps["is_init"][0]:  # an env that was restarted left its episode unfinished
                pieces.clear()
            for end in (steps["next", "done"].flatten().nonzero().flatten() + 1).tolist():
                episode = TensorDict.cat([*pieces, steps[start:end]])
                whole = episode["is_init"][0] and not episode.get(AUTORESET, [False])[0]
                self._finished += [episode] if whole else []
                pieces.clear()
                start = end
            pieces += [steps[start:]] if start < len(steps) else []
        steps_held = sum(map(len, self._finished))
        if wait or len(self._finished) < self._wanted or steps_held < self._min_steps:
            return None
        rollout, self._finished = TensorDict.cat(self._finished), []
        return rollout

    def forget(self, source: str) -> None:
        """Give up the source's episodes in progress, some of whose steps will not come."""
        self._unfinished = {s: p for s, p in self._unfinished.items() if s.split("/")[0] != source}

    def state_dict(self) -> dict[str, Any]:
        """Return the steps that are held back."""
        unfinished = {
            stream: [TensorDict.cat(pieces).to_dict()] if pieces else []
            for stream, pieces in self._unfinished.items()
        }
        return {"unfinished": unfinished, "finished": [e.to_dict() for e in self._finished]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the steps that `state_dict` returned."""

        def restored(pieces: list[dict[str, Any]]) -> list[TensorDictBase]:
            return [TensorDict(piece, [len(piece["is_init"])]) for piece in pieces]

        self._unfinished = {stream: restored(p) for stream, p in state["unfinished"].items()}
        self._finished = restored(state["finished"])


class JoinedBatches:
    """Holds batches back until there are `count`, and puts their envs side by side.

    Args:
        shared: Large entries, such as images, that a rollout of one batch does not copy. They
            last until the collector overwrites them with its next batch.
    """

    def __init__(self, count: int, shared: Iterable[str] = ()) -> None:
        self.count = count
        self._shared = [place for key in shared for place in (key, ("next", key))]
        self._held: list[TensorDictBase] = []

    def __call__(
        self, batch: TensorDictBase, source: str = "", wait: bool = False
    ) -> TensorDictBase | None:
        """Take in [envs, time]; return [batches x envs, time] if enough, unless it must `wait`."""
        if wait or len(self._held) + 1 < self.count:
            self._held.append(batch.clone())
            return None
        batches = [each if each.ndim > 1 else each.unsqueeze(0) for each in (*self._held, batch)]
        self._held = []
        if len(batches) > 1 or not self._shared:
            return TensorDict.cat(batches)
        own = batches[0].exclude(*self._shared).clone()
        return own.update(batches[0].select(*self._shared, strict=False))

    def forget(self, source: str) -> None:
        """Do nothing, since it holds no episodes in progress."""

    def state_dict(self) -> dict[str, Any]:
        """Return the batches that are held back."""
        return {"held": [batch.to_dict() for batch in self._held]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the batches that `state_dict` returned."""
        self._held = [TensorDict(b, b["next"]["done"].shape[:-1]) for b in state["held"]]


class Attendance:
    """Has a rollout wait for every worker, once there are too many to take turns.

    Args:
        in_turns: So many workers can take turns without their batches growing stale.
    """

    def __init__(self, in_turns: int) -> None:
        self._in_turns = in_turns
        self._workers: set[str] = set()
        self._heard: list[str] = []
        self._patience = 4  # batches for each worker, after which the silent ones count as gone

    def wait_after(self, worker: str) -> bool:
        """Note a worker's batch, and tell whether the rollout has to wait for others."""
        self._workers.add(worker)
        self._heard.append(worker)
        if len(self._heard) >= self._patience * len(self._workers):
            self._workers = set(self._heard)
        return len(self._workers) > self._in_turns and not self._workers.issubset(self._heard)

    def was_late(self, worker: str) -> None:
        """Wait for a worker whose batch was stale from now on, and for longer."""
        self._workers.add(worker)
        self._in_turns, self._patience = 0, min(2 * self._patience, 64)

    def start_rollout(self) -> None:
        """Begin the next rollout, for which no worker has been heard yet."""
        self._heard = []


class Rollouts:
    """Keeps the running statistics, and hands out rollouts normalised and scaled by them.

    Args:
        policy: Keeps the observation statistics. Without it, observations stay as they are.
        scale: Divides the rewards and costs, if it is given.
        gather: Joins batches into a rollout. Without it, each batch is one.
        max_lag: A worker's batch is left out, and counted in `stale`, if more updates than this
            have been made since its policy. To prevent that, a rollout waits for all workers.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        scale: ReturnScale | None = None,
        gather: WholeEpisodes | JoinedBatches | None = None,
        max_lag: int = 2,
    ) -> None:
        self._policy, self.scale, self._max_lag = policy, scale, max_lag
        self._gather = gather or JoinedBatches(1)
        self._attendance = Attendance(max_lag * getattr(self._gather, "count", 1))
        self.stale = 0

    def __call__(
        self, batch: TensorDictBase, of_all_ranks: Sequence[TensorDictBase] = ()
    ) -> TensorDictBase | None:
        """Take in a batch of [envs, time], and return a rollout if that completes one.

        Args:
            batch: What this rank has collected.
            of_all_ranks: Every rank's batch, which the statistics then follow.
        """
        for rank, each in enumerate(of_all_ranks or [batch]):
            # This shifts the policy a little, which the recorded log-probabilities account for.
            if self._policy is not None:
                self._policy.observe(each)
            if self.scale is not None:
                self.scale.observe(each, rank)
        source = source_of(batch)
        if source and batch["collector", "policy_lag"].max() > self._max_lag:
            self.stale += 1
            self._attendance.was_late(source)
            self._gather.forget(source)
            return None
        unused = ["action"] if "sample" in batch else []  # our losses read the sample behind it
        wait = bool(source) and self._attendance.wait_after(source)
        rollout = self._gather(batch.exclude("collector", *unused), source, wait)
        if rollout is None:
            return None
        self._attendance.start_rollout()
        if self._policy is not None:
            rollout = self._policy.normalize(rollout.to(next(self._policy.parameters()).device))
        if self.scale is not None:
            after = self.scale.clip(rollout)["next"]
            deviation = after["reward"].new_tensor(self.scale.deviation)
            after["reward"] = after["reward"] / deviation[:1]
            if len(deviation) > 1:
                after["cost"] = after["cost"] / deviation[1:]
        return rollout

    def start_from(self, state: dict[str, Any]) -> None:
        """Take the reward scale of an earlier run's `state_dict`."""
        if self.scale is not None and state["scale"]:
            self.scale.start_from(state["scale"])

    def state_dict(self) -> dict[str, Any]:
        """Return the reward scale, and what is held back."""
        scale = self.scale and self.scale.state_dict()
        return {"scale": scale, "gather": self._gather.state_dict(), "stale": self.stale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self._gather.load_state_dict(state["gather"])
        self.stale = state["stale"]
        if self.scale is not None:
            self.scale.load_state_dict(state["scale"])
