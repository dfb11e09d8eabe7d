"""Rows of the log without the user's data. A row may be from any release."""

import re
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.diagnostics.tables import Row, records
from workbench.diagnostics.trace.document import Trace
from workbench.diagnostics.trace.redaction import (
    error_without_data,
    has_data,
    known_in,
    without_data,
)
from workbench.experiments.columns import TEXT
from workbench.experiments.stand_ins import with_stand_ins
from workbench.formats.trace import packed, unpacked
from workbench.warning import warn

#: No other column can hold data.
_COLUMNS = "message", "trace"
#: What comes before the part of a message that is not the workbench's own.
_BEFORE_ERROR = re.compile(r"(?:^\w+|failed with \w+|^exit status -?\d+): ")
_MOST_WITHHELD_CHARACTERS = 64 * 2**20

#: By a row's id, what was left out of it. It is only in memory, for a report that asks for it.
_withheld: dict[str, dict[str, str]] = {}
_lock = threading.Lock()


def trace_without_data(trace: Trace) -> Trace:
    """A logged trace, whose `call` then makes stand-ins."""
    if not has_data(trace):
        return trace
    bare = without_data(trace)
    if call := trace.get("call"):
        source = "\n".join(x["text"] for x in bare["sources"])
        bare["call"] = with_stand_ins(call, known_in(trace), source)
    return bare


def _changes(row: Mapping[str, Any]) -> dict[str, str]:
    found = {}
    if (message := row.get("message")) and (start := _BEFORE_ERROR.search(message)):
        sizes = map(int, re.findall(r"\d+", row.get("shapes") or ""))
        found["message"] = message[: start.end()] + error_without_data(
            message[start.end() :], sizes
        )
    try:
        if row.get("trace") and has_data(trace := unpacked(row["trace"])):
            found["trace"] = packed(trace_without_data(trace))
    except (ValueError, LookupError, TypeError, AttributeError, zlib.error) as error:
        raise ValueError(f"the trace of the row {row.get('id')!r} is damaged: {error!r}") from None
    return {name: x for name, x in found.items() if x != row[name]}


def row_without_data(row: Mapping[str, Any]) -> Row:
    return {**row, **_changes(row)}


def withholding(row: Row) -> Row:
    """`row_without_data`, of a row that was just measured. `with_data` undoes it for a while."""
    if changes := _changes(row):
        with _lock:
            _withheld[row["id"]] = {name: row[name] for name in changes}
            size = sum(len(x) for own in _withheld.values() for x in own.values())
            while size > _MOST_WITHHELD_CHARACTERS and len(_withheld) > 1:
                size -= sum(map(len, _withheld.pop(next(iter(_withheld))).values()))
    return row | changes


def with_data(row: Mapping[str, Any]) -> Row:
    return {**row, **_withheld.get(row.get("id", ""), {})}


def for_sharing(rows: pd.DataFrame, *, include_data: bool) -> pd.DataFrame:
    """The rows without data; or with all that they have, or that this process still has of them."""
    listed = list(map(with_data if include_data else row_without_data, records(rows)))
    traces = (unpacked(row["trace"]) for row in listed if row.get("trace"))
    if include_data and not all(map(has_data, traces)):
        warn(
            "some of these rows were logged without their data, so there is none to include. "
            "Measure them with include_data=True to log it",
            RuntimeWarning,
        )
    own = {name: pd.array([x[name] for x in listed], TEXT) for name in _COLUMNS if name in rows}
    return rows.assign(**own)
