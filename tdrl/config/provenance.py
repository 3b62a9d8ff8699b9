"""The code that a run came from."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tdrl.errors import without_passwords

_MAX_DIFF_BYTES = 5 * 2**20


def git(*arguments: str) -> bytes | None:
    """In the repository that the run was started in; None if there is none."""
    try:
        result = subprocess.run(["git", *arguments], capture_output=True)
    except OSError:
        return None
    return result.stdout if result.returncode == 0 else None


def keep_source(folder: Path, step: int) -> None:
    """Copy the script and the uncommitted changes. A resumed run adds those that differ."""
    main = sys.modules["__main__"]
    sources = {"uncommitted.diff": (git("diff", "HEAD", "--no-color", "--no-ext-diff") or b"")}
    script = Path(getattr(main, "__file__", None) or "")
    if script.suffix == ".py" and script.name != "__main__.py":
        with suppress(OSError):
            sources[script.name] = script.read_bytes()
    for name, content in sources.items():
        text = content[:_MAX_DIFF_BYTES].decode(errors="surrogateescape")
        content, path = without_passwords(text).encode(errors="surrogateescape"), folder / name
        if path.exists() and path.read_bytes() != content:
            path = folder / f"from_step_{step}_{name}"
        if content:
            folder.mkdir(exist_ok=True)
            path.write_bytes(content)
