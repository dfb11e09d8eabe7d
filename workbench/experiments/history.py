"""How the time of each program has changed, over edits of it and releases of JAX."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from workbench.diagnostics.tables import Row, Table, duration, records, times
from workbench.diagnostics.timing import paired_ratio
from workbench.experiments.labels import in_order

#: Between two processes on a quiet machine, a time typically varies by this share.
NOISE = 0.25

#: Rows that agree in these are of one thing at different times. Its code is free to change.
_SUBJECT = ["program", "size", "shapes", "dtypes", "argnums", "variant", "device"]
_MACHINE = ["device_kind", "machine"]
_CHANGES = {
    "jax": "JAX {} to {}",
    "workbench": "the workbench {} to {}",
    "python": "Python {} to {}",
    "config": "its config",
}
_COLUMNS = [*_SUBJECT, "measured_at", "before_s", "after_s", "slowdown", "changed", "id"]


def checked_noise(noise: Any) -> float:
    if not (isinstance(noise, int | float) and 0 <= noise < np.inf):
        raise ValueError(f"noise must be a share such as 0.25, not {noise!r}")
    return float(noise)


def timed(rows: Any) -> pd.DataFrame:
    """The comparisons that gave a right result, each with the number of its `line` in time."""
    rows = in_order(rows)
    rows = rows[(rows.kind == "comparison") & (rows.status == "ok") & (rows.origin != "ablate")]
    return rows.assign(line=rows.groupby(_SUBJECT + _MACHINE, sort=False, dropna=False).ngroup())


def changes(before: Row, after: Row) -> list[str]:
    """Another JAX may trace the same function into other operations."""
    found = [
        text.format(before[x], after[x]) for x, text in _CHANGES.items() if before[x] != after[x]
    ]
    is_edited = before["jax"] == after["jax"] and before["fingerprint"] != after["fingerprint"]
    return ["an edit of the function"] * is_edited + found


def _periods(line: pd.DataFrame) -> list[list[Row]]:
    """Runs in a row between which nothing changed. How they differ is noise."""
    periods: list[list[Row]] = []
    for row in records(line):
        if not periods or changes(periods[-1][-1], row):
            periods.append([])
        periods[-1].append(row)
    return periods


def _bounds(row: Row) -> tuple[float, float]:
    samples = np.asarray(row["samples"])
    median, low, high = paired_ratio(samples, np.ones(len(samples))) if len(samples) else (1, 1, 1)
    return row["time_s"] * low / median, row["time_s"] * high / median


def _regression(before: list[Row], after: list[Row], noise: float) -> Iterator[Row]:
    """The later period's quick runs must be slower than the earlier one's slow runs, and by far."""
    slow = np.quantile([_bounds(x)[1] for x in before], 0.75)
    quick = np.quantile([_bounds(x)[0] for x in after], 0.25, method="lower")
    if quick > (1 + noise) * slow and quick - slow > (after[0]["call_cost_s"] or 0):
        then, now = (float(np.median([x["time_s"] for x in own])) for own in (before, after))
        changed = ", ".join(changes(before[-1], after[0])) or "nothing that the log records"
        yield after[0] | {
            "before_s": then,
            "after_s": now,
            "slowdown": now / then,
            "changed": changed,
        }


def regressions(rows: Any, noise: float = NOISE) -> pd.DataFrame:
    """A row for each change after which a variant was slower, beyond noise."""
    periods = (_periods(line) for _, line in timed(rows).groupby("line"))
    pairs = (pair for own in periods for pair in pairwise(own))
    return pd.DataFrame([x for pair in pairs for x in _regression(*pair, noise)], columns=_COLUMNS)


def against(earlier: Any, now: Any, noise: float = NOISE) -> pd.DataFrame | None:
    """The regressions of the workbench's variants in `now`; or None if `earlier` has none of them.

    Rows from another machine are first scaled by how the baseline's time differs there.
    """
    new = timed(now)
    new = new[new.config.notna()].assign(is_new=True)
    both = pd.concat([timed(earlier).assign(is_new=False), new])
    found, is_comparable = [], False
    for _, own in both.groupby(_SUBJECT, sort=False, dropna=False):
        old, after = own[~own.is_new], records(own[own.is_new])
        if old.empty or not after:
            continue
        if (is_here := old.machine == after[0]["machine"]).any():
            old = old[is_here]
        else:
            old = old.assign(time_s=after[0]["time_s"] * after[0]["speedup"] / old.speedup)
        # A regression that was logged stays one when it is measured again.
        *others, last = _periods(old)
        references = [last, *others[-1:] * (not changes(last[-1], after[0]))]
        found += [x for before in references for x in _regression(before, after, noise)][:1]
        is_comparable = True
    return pd.DataFrame(found, columns=_COLUMNS) if is_comparable else None


def table_of(found: pd.DataFrame, noise: float = NOISE) -> Table:
    cells = [
        [
            f"{row['program']} {row['size'] or ''}".strip(),
            *(row["variant"], f"{row['measured_at']:%Y-%m-%d %H:%M}", row["changed"]),
            *(duration(row["before_s"]), duration(row["after_s"]), times(row["slowdown"])),
        ]
        for row in records(found)
    ]
    header = ["program", "variant", "since, UTC", "what changed", "before", "after", "slowdown"]
    note = (
        f"A regression is a time that has grown by over {noise:.0%}, beyond the 95% intervals of "
        "both times and the spread of repeated runs."
    )
    return Table(header, cells, 4, [note if cells else f"There is no regression. {note}"])
