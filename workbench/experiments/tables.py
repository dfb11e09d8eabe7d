"""Measurements as tables for people: in text, HTML, Markdown and LaTeX."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from workbench.experiments.columns import COLUMNS, Row, records
from workbench.experiments.export import inert
from workbench.experiments.labels import named
from workbench.experiments.limits import limit_in
from workbench.roofline.limit import Limit
from workbench.trace.views import escaped

_PARTS = {
    "arithmetic": "arithmetic",
    "traffic": "memory traffic",
    "chain": "longest chain of dependent operations",
}
_LEGEND = (
    "The limit is the least time that this machine needs for the compiled program's arithmetic, "
    "its memory traffic or its longest chain of dependent operations, whichever takes longest. "
    "The share is the limit divided by the time."
)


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
    return f"{ratio:.{2 if ratio < 9.995 else 1 if ratio < 99.95 else 0}f}x"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def limit_in_words(name: str, limit: Limit, share: float) -> str:
    parts = sorted(limit.parts.items(), key=lambda part: -part[1])
    first, second, third = ((part, round(took, 9)) for part, took in parts)
    return (
        f"{name} runs at {percent(share)} of this machine's limit for it. "
        f"Its {_PARTS[first[0]]} needs at least {duration(first[1])}, "
        f"its {_PARTS[second[0]]} {duration(second[1])}, "
        f"and its {_PARTS[third[0]]} {duration(third[1])}. {_caveats(limit, share)}"
    ).strip()


def _caveats(limit: Limit, share: float) -> str:
    omitted = f"The limit leaves out {', '.join(limit.omitted)}, so the true share may be higher. "
    excess = "A share over 100% means that the machine was busy while its rates were measured, "
    excess += "or that XLA avoids some of the work."
    return (omitted * bool(limit.omitted) + excess * (share > 1)).strip()


def interval(row: Row) -> str:
    low, high = row["speedup_low"], row["speedup_high"]
    is_known = low is not None and row["variant"] != row["baseline"]
    return f"{times(low)} to {times(high)}" if is_known else "-"


def comparison(rows: pd.DataFrame) -> Table:
    """Program, size, device, seed and baseline are shown only where they differ between rows."""
    rows = named(rows)
    shown = [x for x in ("program", "size", "device") if rows[x].nunique(dropna=False) > 1]
    if rows.seed[rows.origin == "ablate"].nunique() > 1:
        rows, shown = rows.assign(seed=rows.seed.astype("string")), [*shown, "seed"]
    shown += ["label", *["baseline"] * (rows.baseline.nunique() > 1)]
    cells, notes, limits = [], [], rows.limit_s.count()
    for row in records(rows):
        limit = [duration(row["limit_s"]), row["limited_by"] or "-", percent(row["share_of_limit"])]
        cells.append(
            [
                *(row[name] or "" for name in shown),
                duration(row["time_s"]) + " †" * bool(row["at_call_cost"]),
                times(row["speedup"]) + " ‡" * (row["status"] == "differs"),
                interval(row),
                duration(row["compile_s"]),
                memory(row["temp_bytes"]),
                "-" if row["error"] is None else f"{row['error']:.0e}",
                *(limit if limits else ()),
            ]
        )
        label = " ".join(row[name] or "" for name in shown if name != "baseline")
        if row["message"]:
            notes.append("‡ " * (row["status"] == "differs") + f"{label}: {row['message']}")
        if row["limit_s"] is not None and limits == 1:
            notes.append(limit_in_words(label, limit_in(row), row["share_of_limit"]))
        elif row["limit_s"] is not None and (own := _caveats(limit_in(row), row["share_of_limit"])):
            notes.append(f"{label}: {own}")
    notes += [_LEGEND] * int(limits > 1)
    if rows.at_call_cost.any():
        notes.append(
            f"† This is near the fixed cost of a call, {duration(rows.call_cost_s.median())}, "
            "so it says little of the program. Try a larger size."
        )
    header = ["time", "speedup", "95% interval", "compile", "temporary memory", "error"]
    header += ["limit", "limited by", "share of limit"] if limits else []
    return Table(
        [*(name.replace("label", "variant") for name in shown), *header],
        cells,
        len(shown),
        list(dict.fromkeys(notes)),
    )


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


_LATEX = str.maketrans(
    {
        **{c: f"\\{c}" for c in "&%$#_{}"},
        # After the end of a row, either would be read as part of that command.
        **{c: f"{{{c}}}" for c in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "µ": r"\textmu{}",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
    }
)


def as_latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return _one_line(text).translate(_LATEX)

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows))
    sides = "l" * table.names + "r" * (len(table.header) - table.names)
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n\n".join(["\n".join([*lines, r"\end{tabular}"]), *map(escaped, table.notes)])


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


class Comparison(pd.DataFrame):
    """Rows of the log that show as their table. Whatever is made from them is a plain DataFrame."""

    def as_table(self, format: str = "latex") -> str:
        """The table that they show as, in "latex", "markdown", "csv" or "text"."""
        if format not in FORMATS:
            raise ValueError(f"there is no format {format!r}; there are: {', '.join(FORMATS)}")
        return FORMATS[format](self._table())

    def _table(self) -> Table:
        return comparison(self)

    def _is_whole(self) -> bool:
        return list(self.columns) == list(COLUMNS)

    def __repr__(self) -> str:
        return as_text(self._table()) if self._is_whole() else str(super().__repr__())

    def _repr_html_(self) -> str | None:
        return as_html(self._table()) if self._is_whole() else super()._repr_html_()
