"""Measuring a row of the log again."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import pandas as pd

from workbench.api.calls import Function
from workbench.api.subject import Subject
from workbench.config import Config, ConfigMismatch
from workbench.devices import DeviceLike
from workbench.experiments.compare import compare
from workbench.experiments.database import FilePath
from workbench.experiments.log import DEFAULT_LOG
from workbench.experiments.runs import labelled
from workbench.gallery import EXAMPLES


def rerun(
    row: pd.Series | Mapping[str, Any],
    f: Function | None = None,
    *args: Any,
    device: DeviceLike = None,
    log: FilePath | None = DEFAULT_LOG,
) -> pd.DataFrame:
    """`compare`, with the config, arguments to differentiate, precision and tags of a logged row.

    The log keeps no code that can be run, so give the function and its arguments, unless the row
    is of a gallery program. A row that has no config, such as JAX's, is compared with the default.
    """
    if isinstance(row, pd.DataFrame):
        raise TypeError("rerun takes one row, such as log.iloc[0], and not a DataFrame")
    known = {name: row[name] for name in ("size", "target", "config") if isinstance(row[name], str)}
    config = Config.from_row(row) if known.pop("config", None) else Config()
    argnums, twin = json.loads(row["argnums"]), None
    argnums = tuple(argnums) if isinstance(argnums, list) else argnums
    with jax.enable_x64(bool(row["x64"])), labelled(origin="rerun", **known):
        if f is None:
            if (example := EXAMPLES.get(known.get("target", ""))) is None:
                raise TypeError(
                    f"{row['program']} is not from the gallery: call rerun(row, f, *args)"
                )
            (f, args), twin = example.at(known["size"]), example.baseline(known["size"])
        subject = Subject(f, args, argnums, has_aux=bool(row["has_aux"]))
        _check_same(row, subject)
        return compare(
            f,
            *args,
            argnums=argnums,
            has_aux=subject.has_aux,
            config=config,
            baseline=twin,
            device=device,
            log=log,
            tags=tuple(row["tags"]),
        )


def _check_same(row: Any, subject: Subject) -> None:
    """Another JAX may trace the same function into other operations, so it is not held to that."""
    is_comparable = isinstance(row["fingerprint"], str) and row["jax"] == jax.__version__
    if is_comparable and row["fingerprint"] not in subject.traced.fingerprints:
        raise ConfigMismatch(
            f"the row is of {row['fingerprint']}, at the shapes {row['shapes']}, and "
            f"{subject.name} at these arguments is {subject.fingerprint()}. "
            "To use its config all the same, pass Config.from_row(row) to compare"
        )
