"""Rows of the log as a table that compares them."""

import numpy as np
import pandas as pd

from workbench.diagnostics.roofline.columns import caveats, limit_in, limit_in_words
from workbench.diagnostics.tables import (
    FORMATS,
    Row,
    Table,
    as_html,
    as_text,
    duration,
    memory,
    percent,
    records,
    times,
)
from workbench.diagnostics.timing import paired_ratio
from workbench.experiments.columns import COLUMNS
from workbench.experiments.labels import named
from workbench.experiments.variants import COARSENED, UNJITTED

_LEGEND = (
    "The limit is the least time that this machine needs for the compiled program's arithmetic, "
    "its memory traffic or its longest chain of dependent operations, whichever takes longest. "
    "The share is the limit divided by the time."
)


def interval(row: Row) -> str:
    low, high = row["speedup_low"], row["speedup_high"]
    is_known = low is not None and row["variant"] != row["baseline"]
    return f"{times(low)} to {times(high)}" if is_known else "-"


def speedup(row: Row) -> str:
    """Or the reason that there is none. A time to compute a NaN says nothing."""
    if row["status"] not in ("ok", "differs"):
        return str(row["status"])
    return times(row["speedup"]) + (" ‡" if row["status"] == "differs" else "")


def comparison(rows: pd.DataFrame) -> Table:
    """Program, size, device, seed and baseline are shown only where they differ between rows."""
    rows = named(rows)
    shown = [x for x in ("program", "size", "device") if rows[x].nunique(dropna=False) > 1]
    if rows.seed[rows.origin == "ablate"].nunique() > 1:
        rows, shown = rows.assign(seed=rows.seed.astype("string")), [*shown, "seed"]
    shown += ["label", *["baseline"] * (rows.baseline.nunique() > 1)]
    cells, notes, limits = [], [], rows.limit_s.count()
    said = rows[rows.groupby("label").message.transform("nunique") == 1]
    said = said[(said.message != "") & said.duplicated("label")]
    everywhere = set(zip(said.label, said.message, strict=True))
    for row in records(rows):
        limit = [duration(row["limit_s"]), row["limited_by"] or "-", percent(row["share_of_limit"])]
        cells.append(
            [
                *(row[name] or "" for name in shown),
                duration(row["time_s"]) + " †" * bool(row["at_call_cost"]),
                speedup(row),
                "-" if row["status"] == "not finite" else interval(row),
                duration(row["compile_s"]),
                memory(row["temp_bytes"]),
                "-" if row["error"] is None else f"{row['error']:.0e}",
                *(limit if limits else ()),
            ]
        )
        label = " ".join(row[name] or "" for name in shown if name != "baseline")
        if (remark := (row["label"], row["message"])) in everywhere:
            notes.append("‡ " * (row["status"] == "differs") + ": ".join(remark))
        elif row["message"]:
            notes.append("‡ " * (row["status"] == "differs") + f"{label}: {row['message']}")
        if row["limit_s"] is not None and limits == 1:
            notes.append(limit_in_words(label, limit_in(row), row["share_of_limit"]))
        elif row["limit_s"] is not None and (own := caveats(limit_in(row), row["share_of_limit"])):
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


def rivals_of(run: list[Row]) -> dict[str, Row]:
    return {x["variant"]: x for x in run if not x["config"] and x["variant"] != x["baseline"]}


def over(ours: Row, rival: Row | None) -> str:
    """The rival's time divided by ours; or why there is no such figure."""
    if rival is None or not rival["status"] == ours["status"] == "ok":
        return (
            "-" if rival is None else rival["status"] if ours["status"] == "ok" else ours["status"]
        )
    if rival["speedup_low"] is None:
        return times(rival["time_s"] / ours["time_s"])
    return times(paired_ratio(np.asarray(rival["samples"]), np.asarray(ours["samples"])).median)


def beside_rivals(rows: pd.DataFrame) -> Table:
    """A line for each run that has a rival other than JAX with no `jit`."""
    found = []
    for _, own in named(rows[rows.kind == "comparison"]).groupby("run", sort=False):
        run = records(own)
        rivals = {name: x for name, x in rivals_of(run).items() if name != UNJITTED}
        ours = [x for x in run if x["config"]]
        if rivals and ours:
            usual = next((x for x in ours if x["variant"] == COARSENED), ours[0])
            found.append((usual, {x["variant"]: x for x in run[:1] if not x["config"]} | rivals))
    names, cells = list(dict.fromkeys(name for _, rivals in found for name in rivals)), []
    for own, rivals in found:
        right = (x for x in rivals.values() if x["status"] == "ok")
        best = min(right, key=lambda x: x["time_s"], default=None)
        start = [f"{own['program']} {own['size'] or ''}".strip(), own["label"]]
        start += [best["variant"] if best else "-", duration(own["time_s"])]
        cells.append([*start, *(over(own, rivals.get(name)) for name in names)])
    header = ["program", "ours", "quickest other", "our time", *(f"over {x}" for x in names)]
    note = "Each figure is the other's time divided by ours, so under 1x it is the quicker."
    return Table(header, cells, 3, [note])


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
