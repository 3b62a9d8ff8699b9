"""The tables and figures that compare runs, and the files that they are written to."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

from tdrl.errors import StorageError, TdrlError, log
from tdrl.files import require_own, write_atomically
from tdrl.pictures import check_picture, plain_text, save_pages
from tdrl.results import comparisons, curves, figures, references
from tdrl.results import tables as tabulate
from tdrl.results.experiments import Experiment, experiments, unique_name
from tdrl.results.formats import LATEX_MARK, Table, as_csv, as_latex
from tdrl.results.page import TITLE, fill_page, html_page, markdown_page
from tdrl.results.panels import COLORS
from tdrl.results.runs import require_metrics
from tdrl.results.summaries import read_runs
from tdrl.results.sweeps import sweeps

Place = str | os.PathLike[str]
SUFFIXES = (".html", ".md", ".tex", ".csv", ".pdf")
_MAX_DRAWN, _MAX_VIDEOS = 30, 24
_WRITTEN = ".tdrl-report"  # lists a folder's CSV files, which cannot carry a mark
_SCORES, _ACROSS, _SCALES, _CURVES = "Scores", "Across envs", "Normalization", "Curves"
_PROFILES, _IMPROVEMENT = "Performance profiles", "Probability of improvement"
_BY_ENV, _SWEEPS = "Scores by env", "Swept settings"
_ORDER = (_SCORES, _BY_ENV, _ACROSS, _SCALES, _SWEEPS, _CURVES, _PROFILES, _IMPROVEMENT)
_METHOD = (
    "Of each finished run's last evaluation. IQM is the mean of the middle half of the runs, and "
    "its interval comes from a bootstrap that redraws each env's runs. With a handful of seeds, "
    "such an interval is too narrow."
)
_NOTES = {
    _SCORES: _METHOD,
    _CURVES: "Lines are means over seeds, and bands their 95% bootstrap intervals.",
    _PROFILES: "The share of runs that score above each threshold, with 95% bootstrap intervals. "
    "A line that lies above another is better there.",
    _IMPROVEMENT: "The chance that a run of one experiment beats a run of the other, on one of the "
    "envs that both have. At 0.5, neither is better.",
    _SWEEPS: "Each dot is an experiment's IQM. Lines join the best experiment at each value, with "
    "its 95% interval. The best of many is partly luck: confirm it on new seeds.",
}


class Report:
    """Tables and figures that compare runs. A notebook shows it as the page of `tdrl report`.

    Args:
        runs: Runs, folders with runs at any depth, or summaries; or one of these.
        metrics: Keys of `metrics.jsonl` whose curves are drawn beside return and cost.
        x: What curves are drawn against: frames or minutes.
        baseline: The label that the others are compared with, in the probability of improvement.
        normalize: A CSV file with the returns that count as 0 and as 1 on each env.
        beside: CSV files with others' scores.
        tables: CSV files that are shown as they are.

    Attributes:
        experiments: The runs, sorted into seeds of the same settings.
        tables: Rows of text by their titles. The first row is the header.
    """

    def __init__(
        self,
        runs: Place | Iterable[Place],
        *,
        metrics: str | Sequence[str] = (),
        x: str = "frames",
        baseline: str | None = None,
        normalize: Place | None = None,
        beside: Place | Iterable[Place] = (),
        tables: Place | Iterable[Place] = (),
    ) -> None:
        if x not in ("frames", "minutes"):
            raise TdrlError(f"x must be frames or minutes; not {x!r:.60}.")
        found = read_runs(_paths(runs))
        if not found:
            raise TdrlError("A report needs at least one run.")
        self._metrics, self._x = require_metrics(found, metrics), x
        self.experiments = group = experiments(found)
        envs = (each.env for each in group)
        self._scales = references.read_scales(_paths(normalize)[0], envs) if normalize else None
        self._improvements = comparisons.improvements(group, baseline)
        self._sweeps = sweeps(group)
        own = {
            _SCORES: tabulate.scores(self._listed(), self._scales),
            _BY_ENV: tabulate.side_by_side(group),
            _ACROSS: tabulate.across_envs(self._listed(), self._scales),
            _SCALES: tabulate.normalization(self._scales),
            _SWEEPS: tabulate.sweeps(self._sweeps),
            _IMPROVEMENT: tabulate.improvements(self._improvements),
            "Settings that differ": tabulate.settings(self._listed()),
            "Runs": tabulate.runs(self._listed()),
        }
        self.tables = {title: table for title, table in own.items() if table}
        given = [(p.stem.replace("_", " ").capitalize(), p) for p in _paths(tables)]
        more = [(title, references.read_table(path)) for title, path in given]
        for path in _paths(beside):
            more += references.beside(group, references.read_references(path)).items()
        self._given: dict[str, Table] = {}
        for title, table in more:
            self._given[unique_name(title, self._given)] = table
            self.tables[unique_name(title, {*own, *self.tables, *_ORDER, "Videos"})] = table

    @property
    def figures(self) -> dict[str, Any]:
        """The Matplotlib figures by their titles. Changes to them show in what is saved."""
        return {title: figure for own in self._drawn.values() for title, figure in own.items()}

    def save(self, path: Place) -> list[Path]:
        """Write the report, and return the files. Only what tdrl has written is replaced.

        Args:
            path: A folder gets the page, each table as LaTeX and CSV, and each figure as PDF.
                `.html` is the page, with its tables in Markdown beside it, and `.pdf` has all
                figures. `.tex` and `.csv` are the table of scores. `.md` is a page to fill.
        """
        path = Path(path).expanduser()
        kind = "" if path.is_dir() else path.suffix.lower()
        if kind not in ("", *SUFFIXES):
            raise TdrlError(f"{path} must end in {', '.join(SUFFIXES)}, or be a folder.")
        try:
            (path.parent if kind else path).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
        if not kind:
            return self._save_all(path)
        if kind == ".html":
            return self._save_page(path)
        if kind == ".pdf":
            check_picture(path)
            if not self.figures:
                raise TdrlError("These runs have logged no return yet, so there is no figure.")
            save_pages(self.figures.values(), path)
        elif kind == ".md":
            titles = (
                (_SCORES, _ACROSS, _SCALES) if self._scales else () if self._given else [_SCORES]
            )
            fill_page(path, {t: self.tables[t] for t in titles if t in self.tables} | self._given)
        else:
            require_own(path, LATEX_MARK if kind == ".tex" else "Env,Experiment,Seeds,", "table")
            _write(path, (as_latex if kind == ".tex" else as_csv)(self.tables[_SCORES]))
        return [path]

    def html(self) -> str:
        """Return the page, which holds its pictures and videos."""
        sections: dict[str, list[Any]] = {}
        for title in dict.fromkeys([*_ORDER, *self.tables]):
            table = [self.tables[title]] if title in self.tables else []
            if parts := [*self._drawn.get(title, {}).values(), *table]:
                sections[title] = [*self._notes(title), *parts]
        labels = comparisons.ranked_labels(self.experiments)
        places = {label: place for place, label in enumerate(labels)}
        filmed = sorted(self.experiments, key=lambda each: places.get(each.label, len(places)))
        with plain_text():
            return html_page(sections | {"Videos": filmed[:_MAX_VIDEOS]})

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{escape(self.html())}" width="100%" height="800"></iframe>'

    def _listed(self, limit: int | None = None) -> list[Experiment]:
        """By env, and where one has many, the best first. Of very many, only the best `limit`."""
        listed = []
        for env in dict.fromkeys(each.env for each in self.experiments):
            own = [each for each in self.experiments if each.env == env]
            own = comparisons.best_first(own) if len(own) > COLORS else own
            listed += own[:limit] if len(own) > _MAX_DRAWN else own
        return listed

    @cached_property
    def _profiled(self) -> comparisons.Scores:
        pooled = comparisons.on_one_scale(self.experiments, self._scales)
        scores = comparisons.on_same_envs(comparisons.scores_by_label(pooled, self._scales))
        best = [label for label in comparisons.ranked_labels(pooled) if label in scores][:COLORS]
        has_spread = any(sum(map(len, scores[label].values())) > 1 for label in best)
        return {label: scores[label] for label in best} if has_spread else {}

    @cached_property
    def _drawn(self) -> dict[str, dict[str, Any]]:
        """The figures, by the titles of their sections and then by their own."""
        drawn: dict[str, dict[str, Any]] = {_CURVES: {}, _SWEEPS: {}}
        shown, what = self._listed(COLORS), "normalized return" if self._scales else "return"
        with plain_text():
            if scores := tabulate.aggregates(self.experiments, self._scales):
                rows = sorted(scores.items(), key=lambda row: -row[1].value)[:_MAX_DRAWN]
                drawn[_ACROSS] = {_ACROSS: figures.plot_estimates(rows, f"IQM of the {what}")}
            for metric in dict.fromkeys(["return", "cost", "success", *self._metrics]):
                if any(curves.band(each, metric, self._x) for each in shown):
                    figure = curves.plot_experiments(shown, self._x, [metric])
                    drawn[_CURVES][f"{_CURVES} of {metric}"] = figure
            if self._profiled:
                labels = list(dict.fromkeys(each.label for each in self.experiments))
                drawn[_PROFILES] = {_PROFILES: figures.plot_profiles(self._profiled, what, labels)}
            if pairs := self._improvements[:_MAX_DRAWN]:
                drawn[_IMPROVEMENT] = {_IMPROVEMENT: figures.plot_improvements(pairs)}
            for setting in dict.fromkeys(each.setting for each in self._sweeps):
                own = [each for each in self._sweeps if each.setting == setting]
                drawn[_SWEEPS][f"Score against {setting}"] = figures.plot_sweeps(own)
        return drawn

    def _notes(self, title: str) -> list[str]:
        """What a section shows, and what its figure leaves out."""
        notes, group = [_NOTES.get(title, "")], self.experiments
        scored = [each for each in group if each.scored]
        labels = len({each.label for each in scored})
        if title == _SCORES and len(comparisons.on_one_scale(group, self._scales)) < len(scored):
            notes.append("For a score and profiles across all envs, give --normalize FILE.csv.")
        if title == _CURVES and len(self._listed(COLORS)) < len(group):
            notes.append(f"Of more than {_MAX_DRAWN} on an env, the best {COLORS} are drawn.")
        if title == _PROFILES:
            notes.append(f"They are of {', '.join(next(iter(self._profiled.values())))}.")
            if (count := len(self._profiled)) < labels:
                notes.append(f"Of {labels} labels, the best {count} that have these are drawn.")
        if title == _IMPROVEMENT and len(pairs := self._improvements) > 1:
            if len({each.other for each in pairs}) == 1:
                notes.append(f"The figure is of beating {pairs[0].other}.")
            elif len({each.label for each in pairs}) == 1:
                notes.append(f"The figure is of losing to the best, {pairs[0].label}.")
        if title in (_ACROSS, _IMPROVEMENT) and len(self.tables[title]) - 1 > _MAX_DRAWN:
            notes.append(f"The figure has {_MAX_DRAWN} of the table's rows, the best.")
        return [text] if (text := " ".join(notes).strip()) else []

    def _save_page(self, page: Path) -> list[Path]:
        require_own(page, TITLE, "report")
        _write(page, self.html())
        if not _is_our_markdown(beside := page.with_suffix(".md")):
            log.warning(f"{beside} is not a tdrl report, so it is left as it is.")
            return [page]
        _write(beside, f"{markdown_page(self.tables)}\n\n{_METHOD}\n")
        return [page, beside]

    def _save_all(self, folder: Path) -> list[Path]:
        tables, pictures = _by_file_name(self.tables), _by_file_name(self.figures)
        listed = folder / _WRITTEN
        ours = set(listed.read_text(errors="replace").split() if listed.is_file() else ())
        for name in tables:  # every refusal comes before the first file is written
            require_own(folder / f"{name}.tex", LATEX_MARK, "table")
            if name not in ours:
                require_own(folder / f"{name}.csv", LATEX_MARK, "table")
        for name in pictures:
            check_picture(folder / f"{name}.pdf")
        written = self._save_page(folder / "report.html")
        _write(listed, "\n".join(sorted(ours | tables.keys())))
        for name, table in tables.items():
            for suffix, text in {".tex": as_latex(table), ".csv": as_csv(table)}.items():
                _write(path := folder / f"{name}{suffix}", text)
                written.append(path)
        for name, figure in pictures.items():
            save_pages([figure], path := folder / f"{name}.pdf")
            written.append(path)
        return written


def _paths(given: Place | Iterable[Place]) -> list[Path]:
    each = [given] if isinstance(given, str | os.PathLike) else given
    return [Path(path).expanduser() for path in each]


def _by_file_name(parts: Mapping[str, Any]) -> dict[str, Any]:
    """With names that any system and LaTeX take, whatever the titles hold."""
    named: dict[str, Any] = {}
    for title, part in parts.items():
        name = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:80] or "table"
        numbered = (f"{name}-{number}" for number in range(2, len(parts) + 2))
        named[next(each for each in (name, *numbered) if each not in named)] = part
    return named


def _is_our_markdown(path: Path) -> bool:
    """Whether a file is missing, or is a report's with nothing added around it."""
    if not path.is_file():
        return not path.exists()
    content = path.read_bytes()
    return content.startswith(b"## Scores\n") and content.endswith(f"{_METHOD}\n".encode())


def _write(path: Path, text: str) -> None:
    write_atomically(path.resolve(), text.encode(errors="replace"))
