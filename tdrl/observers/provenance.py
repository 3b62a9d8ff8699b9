"""Keeping the code that a run came from."""

from typing import TYPE_CHECKING, Any

from tdrl.config.provenance import keep_source
from tdrl.protocols import Observer

if TYPE_CHECKING:
    from tdrl.run.run import Run


class SourceKeeper(Observer):
    """Copies the script and the uncommitted changes into the run's `source` folder."""

    def on_start(self, run: "Run[Any]") -> None:
        keep_source(run.path / "source", run.step)
