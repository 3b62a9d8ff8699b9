"""Keeping the code that a run came from."""

from tdrl.config.provenance import keep_source
from tdrl.protocols import Observer, RunView


class SourceKeeper(Observer):
    """Copies the script and the uncommitted changes into the run's `source` folder."""

    def on_start(self, run: RunView) -> None:
        keep_source(run.path / "source", run.step)
