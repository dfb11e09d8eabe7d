"""Names for rows that tell apart whatever was not the same."""

import zlib
from typing import Any

import pandas as pd

from workbench.experiments.columns import checked_rows, settings_of
from workbench.formats.trace import unpacked

_LONGEST = 60
_AUTOMATIC = r"coarsened|default|config \d+"


def settings_text(config: str) -> str:
    return ", ".join(f"{key}={choice}" for key, choice in settings_of(config).items())


def in_order(table: Any) -> pd.DataFrame:
    """Whole rows of the log, in the order that they were measured."""
    return checked_rows(table).reset_index(drop=True).sort_values("measured_at", kind="stable")


def named(table: Any) -> pd.DataFrame:
    """The rows in the order that they were measured, with a `label` for each variant.

    Where one name would stand for several things, `size` gains the shapes, `program` a checksum,
    and `label` the settings. Where one config has several names, it keeps the first, which is
    also its `series`.
    """
    rows = in_order(table)

    def is_ambiguous(column: str, *by: str) -> pd.Series:
        return rows.groupby(list(by), dropna=False)[column].transform("nunique") > 1

    rows["function"] = _functions(rows)
    is_other = is_ambiguous("function", "program") & rows.function.notna()
    rows["program"] = rows.program.mask(is_other, rows.program + " " + rows.function)
    shapes = rows.shapes.str.slice(1, -1).str.replace(" ", "").map(_shortened).astype("string")
    with_shapes = ((rows["size"] + " ").fillna("") + shapes).astype("string")
    rows["size"] = rows["size"].mask(is_ambiguous("shapes", "program", "size"), with_shapes)
    # Another JAX may trace the same function into other operations.
    is_other = is_ambiguous("fingerprint", "program", "size", "jax") & rows.fingerprint.notna()
    rows["program"] = rows.program.mask(is_other, rows.program + " " + rows.fingerprint.str[-4:])
    rows["label"] = rows["series"] = _one_name_each(rows)
    compared = rows[(rows.kind != "trial") & rows.config.notna()]
    texts = compared.config.map(lambda x: _shortened(settings_text(x)) or "defaults").astype(
        "string"
    )
    is_needy = texts.groupby([compared.program, compared.label]).transform("nunique") > 1
    rows["label"] += (" (" + texts[is_needy] + ")").reindex(rows.index).fillna("")
    return rows.drop(columns="function")


def _functions(rows: pd.DataFrame) -> pd.Series:
    """A checksum that is the same for one function at any size, if it has more than one form."""
    has_several = rows.groupby("program").fingerprint.transform("nunique") > 1
    traced = rows[has_several & rows.trace.notna()].drop_duplicates("fingerprint")
    texts = dict(zip(traced.fingerprint, map(_lines_of, traced.trace), strict=True))
    sums = {key: zlib.crc32(repr(text).encode()) for key, text in texts.items() if any(text)}
    source = rows.fingerprint.map(sums).groupby(rows.run).transform("first")
    keys = zip(source, rows.x64, rows.argnums, strict=True)
    found = (None if pd.isna(x[0]) else f"{zlib.crc32(repr(x).encode()) % 2**16:04x}" for x in keys)
    return pd.Series(list(found), rows.index, dtype="string")


def _lines_of(packed: str) -> list[str]:
    trace = unpacked(packed)
    used = {line.get("source") for stage in trace["stages"][:1] for line in stage["lines"]}
    return sorted({trace["sources"][k]["text"].strip() for k in used - {None}})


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
