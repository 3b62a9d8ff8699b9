"""`--keep-checkpoints`: earlier policies, each in one file with what `--init` takes beside it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdrl.modules.saving.form import read_policy_file, write_policy_file
from tdrl.protocols import Observer, RunView, Stateful
from tdrl.training.checkpoint import plain_states
from tdrl.training.states import from_plain


class CheckpointKeeper(Observer):
    """Writes `step_N.safetensors` into `folder` for each planned checkpoint, and keeps the newest.

    It writes before the checkpoint is saved, so that a run that is killed in between does it again.
    """

    def __init__(self, folder: Path, parts: Mapping[str, Stateful]) -> None:
        self._folder, self._parts = folder, parts

    def on_step(self, run: RunView) -> None:
        count = run.config.keep_checkpoints
        if not count or run.rank or not (run.due(run.config.checkpoint_every) or run.done):
            return
        parts = {n: p for n, p in self._parts.items() if n == "learner" or hasattr(p, "start_from")}
        states = plain_states(parts)  # first, since it refuses weights that have diverged
        run.policy.save(path := self._folder / f"step_{run.step}.safetensors")
        write_policy_file(path, read_policy_file(path) | {"states": states}, run.policy.spaces)
        names = (re.fullmatch(r"step_(\d+)\.safetensors", p.name) for p in self._folder.iterdir())
        files = {int(name[1]): self._folder / name[0] for name in names if name}
        # Later ones are from before a kill, and no part of the run as it goes on.
        for step in files.keys() - sorted(step for step in files if step <= run.step)[-count:]:
            files[step].unlink()


def kept_states(policy: Path) -> dict[str, Any] | None:
    """Return the states beside the policy in a file, if that is a kept checkpoint."""
    states = read_policy_file(policy).get("states")
    return None if states is None else from_plain(states)
