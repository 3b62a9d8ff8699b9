"""A table as Markdown, HTML, LaTeX and CSV. In each, a cell's text stays text."""

import csv
import io
import re
import unicodedata
from html import escape

from tdrl.results.statistics import Number

Table = list[list[str]]
"""Its first row is the header. A cell that holds figures is a `Number`."""
INTERVAL = " (95% interval)"
"""Ends the title of a column of estimates."""
LATEX_MARK = "% made by tdrl report"
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"  # those that LaTeX has a command for
_IN_LATEX = {
    **{mark: f"\\{mark}" for mark in "#$%&_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*`'"},  # they would join `\\`, or a neighbour
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    **{"≤": r"$\le$", "≥": r"$\ge$", "≈": r"$\approx$", "∞": r"$\infty$", "\N{MINUS SIGN}": "$-$"},
}


def escaped(text: str) -> str:
    """Return `text` on one line, with Markdown's marks escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$!#@])", r"\\\1", " ".join(text.split()))


def as_markdown(table: Table) -> str:
    """Return a table in Markdown."""
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])


def as_html(table: Table) -> str:
    """Return a table in HTML. The cells of columns of figures have the class `n`."""
    kinds = [' class="n"' if is_numeric else "" for is_numeric in _numeric_columns(table)]

    def row(tag: str, cells: list[str]) -> str:
        each = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(cell)}</{tag}>' for kind, cell in each)}</tr>"

    return f"<table>{row('th', table[0])}{''.join(row('td', cells) for cells in table[1:])}</table>"


def as_latex(table: Table) -> str:
    """Return a table as a `tabular`, which needs the package booktabs."""
    columns = "".join("r" if is_numeric else "l" for is_numeric in _numeric_columns(table))
    head, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table)
    lines = [rf"{LATEX_MARK}; it needs \usepackage{{booktabs}}", rf"\begin{{tabular}}{{{columns}}}"]
    lines += [r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def as_csv(table: Table) -> str:
    """Return a table in CSV, with all digits. An estimate's interval has two columns of its own."""
    columns: list[list[object]] = []
    for title, *cells in zip(*table, strict=True):
        name = title.removesuffix(INTERVAL)
        has_intervals = any(isinstance(cell, Number) and len(cell.values) > 1 for cell in cells)
        titles = [name, f"{name} low", f"{name} high"] if has_intervals else [title]
        for index, text in enumerate(titles):
            own = (c.values[index] if isinstance(c, Number) else _no_formula(c) for c in cells)
            columns.append([_no_formula(text), *own])
    csv.writer(file := io.StringIO()).writerows(zip(*columns, strict=True))
    return file.getvalue()


def _numeric_columns(table: Table) -> list[bool]:
    return [any(isinstance(cell, Number) for cell in each) for each in zip(*table, strict=True)]


def _latex(cell: str) -> str:
    if isinstance(cell, Number):
        return re.sub(r"(?<!e)-", "$-$", cell)
    text = "".join(map(_latex_letter, unicodedata.normalize("NFC", " ".join(cell.split()))))
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # pairs would become dashes and quotes


def _latex_letter(letter: str) -> str:
    if letter in _GREEK:
        name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"
    return _IN_LATEX.get(letter, letter if letter.isprintable() else "?")


def _no_formula(text: str) -> str:
    """A spreadsheet would run text that starts like a formula, and shows it after an apostrophe."""
    is_number = re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text
