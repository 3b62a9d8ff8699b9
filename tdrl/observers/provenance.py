"""Keeping copies of the code that a run came from."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from tdrl.config.origin import Origin, file_of, is_installed
from tdrl.config.record import git
from tdrl.files import write_atomically
from tdrl.protocols import Observer, RunView
from tdrl.secrecy import without_secrets

_MAX_BYTES = 5 * 2**20


class SourceKeeper(Observer):
    """Copies the script, the user's config class and uncommitted changes to the run's `source`.

    A resumed run adds those that differ from the first copies.
    """

    def __init__(self, origin: Origin) -> None:
        self._files = [Path(code.file) for code in origin.codes if code.file]
        script = Path(file_of("__main__") or "")
        if script.suffix == ".py" and script.name != "__main__.py":
            self._files.insert(0, script)

    def on_start(self, run: RunView) -> None:
        folder, sources = run.path / "source", {"uncommitted.diff": _uncommitted_code()}
        for file in self._files:
            with suppress(OSError):
                sources.setdefault(file.name, file.read_bytes())
        for name, content in sources.items():
            text = content[:_MAX_BYTES].decode(errors="surrogateescape")
            content, path = without_secrets(text).encode(errors="surrogateescape"), folder / name
            if path.exists() and path.read_bytes() != content:
                path = folder / f"from_step_{run.step}_{name}"
            if content:
                folder.mkdir(exist_ok=True)
                write_atomically(path, content)


def _uncommitted_code() -> bytes:
    """The diff of the modules that this process has imported. Other files may hold keys."""
    if (top := git("rev-parse", "--show-toplevel")) is None:
        return b""
    root = Path(os.fsdecode(top.rstrip(b"\r\n"))).resolve()
    names = filter(None, map(file_of, list(sys.modules)))
    files = {Path(name).resolve() for name in names if not is_installed(name)}
    own = [str(file) for file in files if file.is_relative_to(root) and file.suffix == ".py"]
    if not own:
        return b""
    diff = git("--literal-pathspecs", "diff", "HEAD", "--no-color", "--no-ext-diff", "--", *own)
    return diff or b""
