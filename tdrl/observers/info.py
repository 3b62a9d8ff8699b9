"""Success rates, and the entries of `--info`, in a run's log."""

from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdrl.collectors import RabbitMQCollector
from tdrl.envs import FlatEnv
from tdrl.envs.engine.info import InfoTotals
from tdrl.envs.stock.progress import layers
from tdrl.errors import log
from tdrl.protocols import Observer, RunView


class InfoObserver(Observer):
    """Records `train/success` and `train/info/...` for the episodes that end in each batch.

    The values do not travel in batches, since no spec tells beforehand what `info` will hold. An
    env from `make_env` adds them up, and so does the collector of the workers.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._finished: InfoTotals | None = None
        self._checked = self._has_success = False

    def on_start(self, run: RunView) -> None:
        source = self._source
        env = getattr(source, "env", None)
        holder = layers(env)[-1] if isinstance(env, EnvBase) else source
        if isinstance(holder, FlatEnv):
            self._finished = holder.episodes.finished
        elif isinstance(holder, RabbitMQCollector):
            self._finished = holder.finished_info
        self._has_success = "train/success" in run.metrics.latest
        if run.config.info and self._finished is None and not run.config.offline:
            log.warning("This source's env is not from make_env, so --info logs only evaluations.")

    def on_batch(self, run: RunView, batch: TensorDictBase) -> None:
        if self._finished is None or not (totals := self._finished.take()):
            return
        episodes = totals.pop("episodes", [0.0, 0])[1]
        if not self._checked:
            missing = ", ".join(key for key in run.config.info if f"info/{key}" not in totals)
            if missing:
                log.warning(f"--info names {missing}, which the first episodes' info lacked.")
        self._checked, self._has_success = True, self._has_success or "success" in totals
        if self._has_success and episodes:  # an env may tell only of its successes
            totals["success"] = [totals.get("success", [0.0])[0], episodes]
        for name, (total, count) in totals.items():
            run.metrics.record_each(f"train/{name}", np.full(int(count), total / count))
