"""A report's sections as one self-contained HTML page, and as tables in a Markdown page."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from tdrl.errors import TdrlError
from tdrl.files import write_atomically
from tdrl.results.experiments import Experiment
from tdrl.results.formats import Table, as_html, as_markdown, escaped

TITLE = "<title>tdrl report</title>"
_MAX_VIDEO_BYTES = 10 * 2**20
_ROWS_IN_VIEW = 31  # a longer table scrolls
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 76rem;
  margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2.2rem 0 .3rem } nav a { margin-right: 1rem; white-space: nowrap; color: #1f5fa8 }
.table { overflow: auto; width: fit-content; max-width: 100%; margin: .5rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d9dee5 }
th { position: sticky; top: 0; background: #fff; box-shadow: 0 1px #566173 }
.n { text-align: right } td.n { white-space: nowrap }
img, video { max-width: 100%; vertical-align: top } p, figcaption { color: #566173 }
figure { display: inline-block; margin: 0 1rem 1rem 0; width: 320px; vertical-align: top }
@media screen { .long { max-height: 36rem } }
"""
_BEGIN, _END = "<!-- made by tdrl report -->", "<!-- end of tdrl report -->"


def html_page(sections: Mapping[str, Sequence[Any]]) -> str:
    """Return a page of sections by their titles.

    Each part of one is a note, a table, a Matplotlib figure, or an experiment, for its video.
    """
    links, parts = [], []
    for index, (title, own) in enumerate(sections.items()):
        if content := "".join(_html(part, title) for part in own):
            links.append(f'<a href="#s{index}">{escape(title)}</a>')
            parts.append(f'<h2 id="s{index}">{escape(title)}</h2>{content}')
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"{TITLE}<style>{_STYLE}</style><h1>tdrl report</h1><nav>{' '.join(links)}</nav>"
    return "\n".join([f'<!doctype html><html lang="en">{head}', *parts, "</html>\n"])


def markdown_page(tables: Mapping[str, Table]) -> str:
    """Return tables in Markdown, each under its title."""
    return "\n\n".join(f"## {escaped(title)}\n\n{as_markdown(t)}" for title, t in tables.items())


def fill_page(page: Path, tables: Mapping[str, Table]) -> None:
    """Put tables between the two marks of a Markdown page, new or not."""
    try:
        content = page.read_bytes() if page.exists() else f"{_BEGIN}{_END}\n".encode()
        # Stray bytes and line ends come back as they were, so nothing outside the marks changes.
        codec = json.detect_encoding(content), "surrogateescape"
        text = content.decode(*codec)
        if text.encode(*codec) != content:
            raise ValueError("its encoding cannot be kept, so save it as UTF-8")
    except (OSError, ValueError) as error:
        raise TdrlError(f"{page} is left as it is: {error}.") from error
    before, _, rest = text.partition(_BEGIN)
    _, found, after = rest.partition(_END)
    if not found:
        raise TdrlError(f"{page} is left as it is. Mark the report's place: {_BEGIN} {_END}")
    filling = f"\n\n{markdown_page(tables)}\n\n"
    filling = filling.encode(errors="replace").decode()
    filling = filling.replace("\n", "\r\n" if "\r\n" in text else "\n")
    write_atomically(page.resolve(), (before + _BEGIN + filling + _END + after).encode(*codec))


def _html(part: Any, title: str) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    if isinstance(part, list):
        count = f"<p>The table has {len(part) - 1:,} rows.</p>" if len(part) > _ROWS_IN_VIEW else ""
        return f'<div class="table{" long" if count else ""}">{as_html(part)}</div>{count}'
    if isinstance(part, Experiment):
        return _video(part)
    part.savefig(picture := io.BytesIO(), format="png", dpi=1.5 * part.dpi)
    width, source = round(88 * part.get_figwidth()), _inline(picture.getvalue(), "image/png")
    return f'<img alt="{escape(title)}" width="{width}" src="{source}">'


def _video(experiment: Experiment) -> str:
    """Of its first run that has one, so that no seed is picked; the newer, if that has two."""
    for run in experiment.runs:
        paths = (run.path / "videos" / name for name in ("final.mp4", "final.gif"))
        found = [p for p in paths if p.is_file() and p.stat().st_size <= _MAX_VIDEO_BYTES]
        if path := max(found, key=lambda each: each.stat().st_mtime, default=None):
            if path.suffix == ".gif":
                media = f'<img alt="An episode" src="{_inline(path.read_bytes(), "image/gif")}">'
            else:
                source = _inline(path.read_bytes(), "video/mp4")
                media = f'<video controls loop muted src="{source}"></video>'
            caption = escape(f"{experiment.label} on {experiment.env}: {run.name}")
            return f"<figure>{media}<figcaption>{caption}</figcaption></figure>"
    return ""


def _inline(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
