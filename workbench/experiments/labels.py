"""Names for rows that tell apart whatever was not the same."""

import zlib
from typing import Any

import pandas as pd

from workbench.experiments.columns import checked_rows, settings_of

_LONGEST = 60
_AUTOMATIC = r"coarsened|default|config \d+"


def settings_text(config: str) -> str:
    return ", ".join(f"{key}={choice}" for key, choice in settings_of(config).items())


def in_order(table: Any) -> pd.DataFrame:
    """Whole rows of the log, in the order that they were measured."""
    return checked_rows(table).reset_index(drop=True).sort_values("measured_at", kind="stable")


def named(table: Any) -> pd.DataFrame:
    """The rows in the order that they were measured, with a `label` for each variant.

    Where one name would stand for several things, `size` gains the shapes, `program` a checksum or
    a version, and `label` the settings. The function's own `name` is kept. Where one config has
    several names, it keeps the first, which is also its `series`.
    """
    rows = in_order(table)

    def is_ambiguous(column: str, *by: str) -> pd.Series:
        return rows.groupby(list(by), dropna=False)[column].transform("nunique") > 1

    rows["name"], rows["is_value"] = rows.program, rows.argnums == "null"
    is_other = is_ambiguous("is_value", "program") & rows.is_value
    rows["program"] = rows.program.mask(is_other, rows.program + " (value)")
    rows["function"] = _functions(rows)
    # Another JAX may trace the same function into other operations.
    is_other = is_ambiguous("function", "program", "jax")
    rows["program"] = rows.program.mask(is_other, rows.program + " " + rows.function)
    shapes = rows.shapes.str.slice(1, -1).str.replace(" ", "").map(_shortened).astype("string")
    with_shapes = ((rows["size"] + " ").fillna("") + shapes).astype("string")
    rows["size"] = rows["size"].mask(is_ambiguous("shapes", "program", "size"), with_shapes)
    # What is left is a constant that was changed, or a function that it calls.
    alike = rows.groupby(["program", "size", "jax"], dropna=False).fingerprint
    versions = alike.transform(lambda x: pd.factorize(x)[0] + 1).astype(int)
    rows["program"] = rows.program.mask(
        versions > 1, rows.program + ", version " + versions.astype("string")
    )
    rows["label"] = rows["series"] = _one_name_each(rows)
    compared = rows[(rows.kind != "trial") & rows.config.notna()]
    texts = compared.config.map(lambda x: _shortened(settings_text(x)) or "defaults").astype(
        "string"
    )
    is_needy = texts.groupby([compared.program, compared.label]).transform("nunique") > 1
    rows["label"] += (" (" + texts[is_needy] + ")").reindex(rows.index).fillna("")
    return rows.drop(columns=["function", "is_value"])


def _functions(rows: pd.DataFrame) -> pd.Series:
    """A checksum that is the same for one function at any size."""
    keys = zip(rows.digest.fillna(""), rows.x64, rows.argnums, strict=True)
    sums = [f"{zlib.crc32(repr(key).encode()) % 2**16:04x}" for key in keys]
    return pd.Series(sums, rows.index, dtype="string")


def _one_name_each(rows: pd.DataFrame) -> pd.Series:
    """`compare` and `tune` each have a name of their own for the config that they start from."""
    compared = rows[(rows.kind != "trial") & rows.config.notna()]
    texts = compared.config.map(settings_text).astype("string")
    is_automatic = compared.variant.str.fullmatch(_AUTOMATIC).astype(bool)
    first = compared.variant[is_automatic].groupby([compared.program, texts]).transform("first")
    # Two in one run were meant to be told apart.
    is_alone = first.groupby([compared.run, texts]).transform("size") == 1
    return first[is_alone].reindex(rows.index).fillna(rows.variant).astype("string")


def _shortened(text: str) -> str:
    """A checksum stands for the end, so that two long texts still differ."""
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST - 6]}… {zlib.crc32(text.encode()) % 2**16:04x}"
