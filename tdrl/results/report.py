"""One self-contained HTML page about some runs, and its tables in Markdown."""

import base64
import io
import json
from html import escape
from pathlib import Path

from tdrl.envs.building.registry import is_suite_task
from tdrl.errors import TdrlError, log
from tdrl.files import require_own, write_atomically
from tdrl.results import tables
from tdrl.results.curves import band, plot_experiments
from tdrl.results.experiments import Experiment, unique_name

_MAX_VIDEO_BYTES = 10 * 2**20
_TITLE = "<title>tdrl report</title>"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d9dee5 }
img, video { max-width: 100% } figure { display: inline-block; margin: 0 1rem 1rem 0; width: 320px;
  vertical-align: top } p, figcaption { color: #566173 }
"""
_METHOD = (
    "Of each finished run's last evaluation. IQM is the mean of the middle half of the runs, and "
    "its interval comes from a bootstrap that redraws each env's runs. With a handful of seeds, "
    "such an interval is too narrow."
)
_BEGIN, _END = "<!-- made by tdrl report -->", "<!-- end of tdrl report -->"
Sections = dict[str, tables.Table]


def score_sections(group: list[Experiment], scales: tables.Scales | None) -> Sections:
    """Return the tables of scores by their titles: on each env, across envs, and their scales."""
    sections = {
        "Scores": tables.scores(group, scales),
        "Across envs": tables.across_envs(group, scales),
        "Normalization": tables.normalization(scales),
    }
    return {title: table for title, table in sections.items() if table}


def fill_page(page: Path, sections: Sections) -> None:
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
    filling = f"\n\n{_markdown(sections)}\n\n"
    filling = filling.encode(errors="replace").decode()
    filling = filling.replace("\n", "\r\n" if "\r\n" in text else "\n")
    write_atomically(page.resolve(), (before + _BEGIN + filling + _END + after).encode(*codec))


def write_report(
    group: list[Experiment], page: Path, more: Sections, scales: tables.Scales | None
) -> str:
    """Write `page`, and a Markdown file beside it. Returns the tables of scores in Markdown.

    Only an earlier report is overwritten. Another page is refused, and other Markdown left alone.
    """
    require_own(page, _TITLE, "report")
    scores = score_sections(group, scales)
    sections = scores | {"Settings that differ": tables.settings(group), "Runs": tables.runs(group)}
    for title, table in more.items():
        sections[unique_name(title, sections)] = table
    sections = {title: table for title, table in sections.items() if table}
    parts = [f"<h2>{escape(title)}</h2>{_table(table)}" for title, table in sections.items()]
    parts[0] += f"<p>{_METHOD}</p>"
    if not scales and len(envs := {e.env for e in group}) > 1 and not all(map(is_suite_task, envs)):
        parts[0] += "<p>For one score across all envs, give <code>--normalize FILE.csv</code>.</p>"
    if any(band(each, "return", "frames") for each in group):
        picture = io.BytesIO()
        plot_experiments(group).savefig(picture, format="png")
        image = f'<img alt="Learning curves" src="{_inline(picture.getvalue(), "image/png")}">'
        caption = "<p>Lines are means over seeds, and bands go from the lowest to the highest.</p>"
        parts.insert(len(scores), f"<h2>Curves</h2>{image}{caption}")
    if videos := "".join(map(_video, group)):
        parts.append(f"<h2>Videos</h2>{videos}")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"{_TITLE}<style>{_STYLE}</style>"
    html = f'<!doctype html><html lang="en">{head}<h1>tdrl report</h1>\n' + "\n".join(parts)
    text = _markdown(sections)
    write_atomically(page.resolve(), f"{html}\n</html>\n".encode(errors="replace"))
    if is_ours(beside := page.with_suffix(".md")):
        write_atomically(beside.resolve(), f"{text}\n\n{_METHOD}\n".encode(errors="replace"))
    else:
        log.warning(f"{beside} is not a tdrl report, so it is left as it is.")
    return "\n\n".join(tables.markdown(scores[t]) for t in ("Scores", "Across envs") if t in scores)


def is_ours(markdown: Path) -> bool:
    """Tell whether a Markdown file is missing, or is a report's with nothing added around it."""
    if not markdown.is_file():
        return not markdown.exists()
    content = markdown.read_bytes()
    return content.startswith(b"## Scores\n") and content.endswith(f"{_METHOD}\n".encode())


def _markdown(sections: Sections) -> str:
    parts = (f"## {tables.escaped(title)}\n\n{tables.markdown(t)}" for title, t in sections.items())
    return "\n\n".join(parts)


def _table(table: tables.Table) -> str:
    rows = ["".join(f"<th>{escape(cell)}</th>" for cell in table[0])]
    rows += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in table[1:]]
    return f'<div class="table"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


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
