"""Figures as files, which carry a mark so that only our own are ever replaced."""

import io
from collections.abc import Iterable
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


def plain_text() -> Any:
    """Return a context in which Matplotlib gives no text to TeX, whatever the user's settings."""
    import matplotlib

    return matplotlib.rc_context({"text.usetex": False, "pdf.fonttype": 42})  # venues refuse type 3


def save_pages(figures: Iterable[Any], path: Path) -> None:
    """Write Matplotlib figures as the pages of a PDF file, each cropped to what it shows."""
    from matplotlib.backends.backend_pdf import PdfPages

    file, metadata = io.BytesIO(), {"Creator": _MARK, "CreationDate": None}
    with plain_text(), PdfPages(file, metadata=metadata) as pages:
        for figure in figures:
            pages.savefig(figure, bbox_inches="tight", pad_inches=0.03)
    write_atomically(path.resolve(), file.getvalue())


def save_picture(figure: Any, path: Path) -> None:
    """Write a Matplotlib figure, whole or not at all, in the format that the suffix names."""
    suffix, picture = path.suffix.lower(), io.BytesIO()
    if suffix == ".pdf":
        return save_pages([figure], path)
    figure.savefig(picture, format=suffix[1:], metadata={_MARKED_AS.get(suffix, "Creator"): _MARK})
    write_atomically(path.resolve(), picture.getvalue())
