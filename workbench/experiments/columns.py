"""The columns of the log, and its rows as a DataFrame."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from workbench.config import Config

TEXT, REAL, WHOLE, FLAG = "string", "float64", "Int64", "boolean"
TIME, SEQUENCE = "datetime64[us, UTC]", "object"

#: The logs of the first two releases lack these.
ADDED = {
    "limit_s": REAL,
    "limited_by": TEXT,
    "share_of_limit": REAL,
    "arithmetic_s": REAL,
    "traffic_s": REAL,
    "chain_s": REAL,
    "limit_omits": TEXT,
    "digest": TEXT,
}
#: What differs from row to row.
MEASUREMENT = {
    "variant": TEXT,
    "time_s": REAL,
    "speedup": REAL,
    "speedup_low": REAL,
    "speedup_high": REAL,
    "baseline": TEXT,
    "compile_s": REAL,
    "temp_bytes": WHOLE,
    "error": REAL,
    "status": TEXT,
    "message": TEXT,
    "at_call_cost": FLAG,
    "call_cost_s": REAL,
    **ADDED,
    "samples": SEQUENCE,
    "kind": TEXT,
    "origin": TEXT,
    "trial": WHOLE,
    "elapsed_s": REAL,
    "best_speedup": REAL,
    "predicted": REAL,
    "phi_calculus": FLAG,
    "segment_limit": WHOLE,
    "coarsening": TEXT,
    "layout": TEXT,
    "fusion": TEXT,
    "tiling": TEXT,
    "codegen": TEXT,
    "segments": WHOLE,
    "primal_tree": WHOLE,
    "primal_dag": WHOLE,
    "derivative_tree": WHOLE,
    "derivative_dag": WHOLE,
    "config": TEXT,
    "trace": TEXT,
    "measured_at": TIME,
    "id": TEXT,
    "run": TEXT,
}
#: What the rows of a run share. A run is one search, or one comparison at one size.
RUN = {
    "run": TEXT,
    "program": TEXT,
    "size": TEXT,
    "fingerprint": TEXT,
    "shapes": TEXT,
    "dtypes": TEXT,
    "argnums": TEXT,
    "has_aux": FLAG,
    "x64": FLAG,
    "strategy": TEXT,
    "schedule": TEXT,
    "seed": WHOLE,
    "options": TEXT,
    "device": TEXT,
    "device_kind": TEXT,
    "machine": TEXT,
    "jax": TEXT,
    "jaxlib": TEXT,
    "python": TEXT,
    "workbench": TEXT,
    "tags": SEQUENCE,
    "target": TEXT,
    "command": TEXT,
}
COLUMNS = {"program": TEXT, "size": TEXT, **MEASUREMENT, **RUN}


def frame(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    listed = list(rows)
    return pd.DataFrame(
        {name: pd.Series([x.get(name) for x in listed], dtype=t) for name, t in COLUMNS.items()}
    )


def checked_rows(table: Any) -> pd.DataFrame:
    """`table` may be what `tune` returns, which has them as its `rows`."""
    table = table if isinstance(table, pd.DataFrame) else getattr(table, "rows", table)
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            f"expected a DataFrame from load_log or compare, or a Tuned, not {type(table).__name__}"
        )
    if absent := [name for name in ADDED if name not in table]:
        table = table.assign(**{x: pd.Series(index=table.index, dtype=ADDED[x]) for x in absent})
    if missing := [name for name in COLUMNS if name not in table]:
        raise ValueError(f"these are not whole rows of the log: they have no {missing[0]!r}")
    return table


def settings_of(config_json: str) -> dict[str, Any]:
    """Each setting and decision that is set. It need not be declared here."""
    given, defaults = json.loads(config_json), json.loads(Config().to_json())
    decisions: dict[str, Any] = given.pop("decisions", {})
    if given.get("version", 1) >= 3:
        del defaults["segment_limit"]
    named = ("version", "program", "family")
    return {k: x for k, x in given.items() if k not in named and x != defaults.get(k)} | decisions
