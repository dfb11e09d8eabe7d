"""Names for rows that tell apart whatever was not the same."""

import zlib
from typing import Any

import pandas as pd

from workbench.experiments.columns import checked_rows, settings_of

_LONGEST = 60


def settings_text(config: str) -> str:
    return ", ".join(f"{key}={choice}" for key, choice in settings_of(config).items())


def in_order(table: Any) -> pd.DataFrame:
    """Whole rows of the log, in the order that they were measured."""
    return checked_rows(table).reset_index(drop=True).sort_values("measured_at", kind="stable")


def named(table: Any) -> pd.DataFrame:
    """The rows in the order that they were measured, with a `label` for each variant.

    Where one name would stand for several things, `size` gains the shapes, `program` the
    fingerprint, and `label` the settings.
    """
    rows = in_order(table)

    def is_ambiguous(column: str, *by: str) -> pd.Series:
        return rows.groupby(list(by), dropna=False)[column].transform("nunique") > 1

    shapes = rows.shapes.str.slice(1, -1).str.replace(" ", "").map(_shortened).astype("string")
    with_shapes = ((rows["size"] + " ").fillna("") + shapes).astype("string")
    rows["size"] = rows["size"].mask(is_ambiguous("shapes", "program", "size"), with_shapes)
    # Another JAX may trace the same function into other operations.
    is_other = is_ambiguous("fingerprint", "program", "size", "jax") & rows.fingerprint.notna()
    rows["program"] = rows.program.mask(is_other, rows.program + " " + rows.fingerprint.str[-4:])
    needy = rows[is_ambiguous("config", "program", "size", "variant") & (rows.kind != "trial")]
    texts = needy.config.dropna().map(lambda x: _shortened(settings_text(x)) or "defaults")
    rows["label"] = rows.variant + (" (" + texts.astype("string") + ")").reindex(rows.index).fillna(
        ""
    )
    return rows


def _shortened(text: str) -> str:
    """A checksum stands for the end, so that two long texts still differ."""
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST - 6]}… {zlib.crc32(text.encode()) % 2**16:04x}"
