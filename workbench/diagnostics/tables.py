"""Measurements as tables for people: in text, HTML, Markdown, LaTeX and CSV."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from workbench.diagnostics import latex
from workbench.diagnostics.trace.views import escaped

Row = dict[str, Any]


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: This many columns are names, and the rest are numbers.
    names: int = 1
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def _scaled(x: float | None, units: Sequence[str]) -> str:
    if x is None or math.isnan(x):
        return "-"
    for unit in units:
        if x < 999.5 or unit == units[-1]:
            break
        x /= 1000
    return f"{x:.3g} {unit}" if x < 999.5 else f"{x:.0f} {unit}"


def duration(seconds: float | None) -> str:
    return _scaled(None if seconds is None else seconds * 1e6, ("µs", "ms", "s"))


def memory(size: float | None) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB"))


def times(ratio: float | None) -> str:
    if ratio is None or math.isnan(ratio):
        return "-"
    if 0 < ratio < 0.0995:
        return f"{ratio:.{1 - math.floor(math.log10(ratio))}f}x"
    return f"{ratio:.{2 if ratio < 9.995 else 1 if ratio < 99.95 else 0}f}x"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def records(table: pd.DataFrame) -> list[Row]:
    """The rows as plain Python, with None for what is missing."""
    rows: list[Row] = table.astype(object).where(table.notna(), None).to_dict("records")
    return rows


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def as_text(table: Table) -> str:
    cells = [list(map(_one_line, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if k < table.names else cell.rjust(width)
            for k, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
    return "\n".join([*lines, *map(_one_line, table.notes)])


def as_html(table: Table) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("left" if k < table.names else "right" for k in range(len(row)))
        cells = (
            f'<{tag} style="text-align: {side}">{escaped(cell)}</{tag}>'
            for cell, side in zip(row, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in table.rows)
    notes = "".join(f"<p><small>{escaped(note)}</small></p>" for note in table.notes)
    return f"<table><thead>{line('th', table.header)}</thead><tbody>{body}</tbody></table>{notes}"


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~!#]", r"\\\g<0>", _one_line(text))

    rule = ["---" if k < table.names else "---:" for k in range(len(table.header))]
    head, *body = (list(map(escaped, row)) for row in (table.header, *table.rows))
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
    return "\n\n".join([lines, *map(escaped, table.notes)])


def as_latex(table: Table) -> str:
    header, notes, *rows = (
        list(map(_one_line, x)) for x in (table.header, table.notes, *table.rows)
    )
    return latex.table(header, rows, table.names, notes)


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe is first."""
    table = table.copy()
    for name in table.select_dtypes(["string", "object"]):
        table[name] = table[name].replace(r"^(\s*[=+@-](?!$)|[\t\r])", r"'\1", regex=True)
    return table


def as_csv(table: Table) -> str:
    """It has no place for the notes."""
    cells = pd.DataFrame([table.header, *table.rows], dtype="string")
    return str(inert(cells).to_csv(index=False, header=False, lineterminator="\n")).rstrip("\n")


FORMATS: dict[str, Callable[[Table], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
}
