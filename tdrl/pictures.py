"""Figures as files, which carry a mark so that only our own are ever replaced."""

import io
from pathlib import Path
from typing import Any

from tdrl.errors import StorageError
from tdrl.files import require_own, write_atomically

_MARK = "tdrl plot"
_MARKED_AS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}


def check_picture(path: Path) -> None:
    """Refuse a path that is not of a PNG, SVG or PDF file, or that holds somebody else's file."""
    if path.suffix.lower() not in _MARKED_AS:
        raise StorageError(f"The picture must end in .png, .svg or .pdf, and {path} does not.")
    require_own(path, _MARK, "plot")


def save_picture(figure: Any, path: Path) -> None:
    """Write a Matplotlib figure, whole or not at all, in the format that the suffix names."""
    suffix, picture = path.suffix.lower(), io.BytesIO()
    figure.savefig(picture, format=suffix[1:], metadata={_MARKED_AS.get(suffix, "Creator"): _MARK})
    write_atomically(path.resolve(), picture.getvalue())
