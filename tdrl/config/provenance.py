"""Copies of the code that a run came from."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tdrl.config.origin import present_origin
from tdrl.files import write_atomically
from tdrl.secrecy import without_secrets

_MAX_DIFF_BYTES = 5 * 2**20


def git(*arguments: str) -> bytes | None:
    """Return the output of git in the working folder, or None if that is in no repository."""
    try:
        result = subprocess.run(["git", *arguments], capture_output=True)
    except OSError:
        return None
    return result.stdout if result.returncode == 0 else None


def keep_source(folder: Path, step: int) -> None:
    """Copy the script, the file of a user's config class, and changes to imported code to `folder`.

    A run that is resumed at `step` adds those that differ from the first copies.
    """
    main = sys.modules["__main__"]
    sources = {"uncommitted.diff": _uncommitted_code()}
    script = Path(getattr(main, "__file__", None) or "")
    scripts = [script] if script.suffix == ".py" and script.name != "__main__.py" else []
    for file in (*scripts, *(Path(code.file) for code in present_origin().codes if code.file)):
        with suppress(OSError):
            sources.setdefault(file.name, file.read_bytes())
    for name, content in sources.items():
        text = content[:_MAX_DIFF_BYTES].decode(errors="surrogateescape")
        content, path = without_secrets(text).encode(errors="surrogateescape"), folder / name
        if path.exists() and path.read_bytes() != content:
            path = folder / f"from_step_{step}_{name}"
        if content:
            folder.mkdir(exist_ok=True)
            write_atomically(path, content)


def _uncommitted_code() -> bytes:
    """The diff of the modules that this process has imported. Other files may hold keys."""
    if (top := git("rev-parse", "--show-toplevel")) is None:
        return b""
    root = Path(os.fsdecode(top.rstrip(b"\r\n"))).resolve()
    # Not by getattr of the name, which makes a lazy module load.
    names = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    files = {Path(n).resolve() for n in names if isinstance(n, str) and "site-packages" not in n}
    own = [str(file) for file in files if file.is_relative_to(root) and file.suffix == ".py"]
    if not own:
        return b""
    return (
        git("--literal-pathspecs", "diff", "HEAD", "--no-color", "--no-ext-diff", "--", *own) or b""
    )
