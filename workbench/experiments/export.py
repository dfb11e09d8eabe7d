"""Rows of the log in formats that other tools read."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.diagnostics.tables import inert, records
from workbench.experiments.redaction import for_sharing
from workbench.formats.database import FilePath


def export_log(rows: pd.DataFrame, path: FilePath, *, include_data: bool = False) -> None:
    """Write rows of the log as `.parquet`, or as `.csv`, less traces. Your data are left out."""
    if (suffix := Path(path).suffix.lower()) == ".parquet":
        for_sharing(rows, include_data=include_data).to_parquet(path, index=False)
    elif suffix == ".csv":
        table = for_sharing(rows.drop(columns="trace", errors="ignore"), include_data=include_data)
        _for_spreadsheets(table).to_csv(path, index=False, lineterminator="\r\n")
    else:
        raise ValueError(f"cannot export to {path}: its name must end in .csv or .parquet")


def as_json(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows as strict JSON data, less their traces. An infinite error is the string "inf"."""

    def plain(name: str, value: Any) -> Any:
        if value is None or name not in _CONVERSIONS:
            return "inf" if value == float("inf") else value
        return _CONVERSIONS[name](value)

    listed = records(rows.drop(columns="trace"))
    return [{name: plain(name, value) for name, value in row.items()} for row in listed]


_CONVERSIONS: dict[str, Any] = {
    "samples": lambda samples: list(map(float, samples)),
    "tags": list,
    "config": json.loads,
    "measured_at": lambda time: time.isoformat(),
}


def _for_spreadsheets(rows: pd.DataFrame) -> pd.DataFrame:
    table = rows.copy()
    for name in {"samples", "tags"}.intersection(table):
        table[name] = [json.dumps(_CONVERSIONS[name](x), ensure_ascii=False) for x in table[name]]
    return inert(table)
