"""Measuring a row of the log again."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import pandas as pd

from workbench.api.calls import Function
from workbench.api.models import subject_of
from workbench.api.subject import Subject
from workbench.compiler.passes import order
from workbench.config import Config, ConfigMismatch, ConfigWarning
from workbench.devices import DeviceLike
from workbench.diagnostics.trace.document import fired
from workbench.diagnostics.trace.redaction import Known, has_data
from workbench.experiments.compare import compare
from workbench.experiments.log import DEFAULT_LOG
from workbench.experiments.recipe import recipe
from workbench.experiments.runs import labelled, labels
from workbench.experiments.stand_ins import with_stand_ins
from workbench.formats.database import FilePath
from workbench.formats.trace import unpacked
from workbench.gallery import EXAMPLES
from workbench.warning import warn


def rerun(
    row: pd.Series | Mapping[str, Any],
    f: Function | None = None,
    *args: Any,
    device: DeviceLike = None,
    log: FilePath | None = DEFAULT_LOG,
    include_data: bool = False,
    **keywords: Any,
) -> pd.DataFrame:
    """`compare`, with the config, arguments to differentiate, precision and tags of a logged row.

    Nothing that a log holds or names is run, so give the function and its arguments, unless the row
    is of a gallery program. A row that has no config, such as JAX's, is compared with the default.
    The `keywords` are those of a NumPyro model.
    """
    if isinstance(row, pd.DataFrame):
        raise TypeError("rerun takes one row, such as log.iloc[0], and not a DataFrame")
    known = {name: row[name] for name in ("size", "target", "config") if isinstance(row[name], str)}
    known |= {"target": named} if (named := labels().get("target")) else {}
    _check_extensions(row)
    has_config = known.pop("config", None)
    try:
        config = {row["variant"]: Config.from_row(row)} if has_config else None
    except ValueError as error:
        raise ConfigMismatch(f"the row's config needs a pass that is not added: {error}") from None
    # A search's seed is its own, and not that of the data.
    is_seeded = not pd.isna(row["seed"]) and pd.isna(row["strategy"])
    seed = int(row["seed"]) if is_seeded else None
    argnums, twin = json.loads(row["argnums"]), None
    argnums = tuple(argnums) if isinstance(argnums, list) else argnums
    with jax.enable_x64(bool(row["x64"])), labelled(origin="rerun", seed=seed, **known):
        if f is None:
            if (example := EXAMPLES.get(known.get("target", ""))) is None:
                raise TypeError(
                    f"{row['program']} is not from the gallery: call rerun(row, f, *args)"
                )
            (f, args), twin = example.at(known["size"], seed or 0), example.baseline(known["size"])
        subject = subject_of(f, args, keywords, argnums, bool(row["has_aux"]))
        _check_same(row, subject)
        return compare(
            subject.f,
            *subject.args,
            argnums=argnums,
            has_aux=subject.has_aux,
            config=config,
            baseline=twin,
            device=device,
            log=log,
            tags=tuple(row["tags"]),
            include_data=include_data,
        )


def _check_extensions(row: Any) -> None:
    """The first release's traces do not list the user's passes, but have their decisions."""
    if not isinstance(row["trace"], str):
        return
    trace, pipeline = unpacked(row["trace"]), order.current()
    if "added" in trace:
        used, known = {*trace["added"]}.intersection(fired(trace)), set(pipeline.by_name)
    else:
        used, known = {x["name"] for x in trace["decisions"]}, set(pipeline.decisions)
    if missing := sorted(used - known):
        raise ConfigMismatch(
            f"the row was measured with {', '.join(missing)}, which is not added now. Define it "
            "again first, or give its file to the command as --rules FILE.py"
        )
    if new := [
        x.added.name for x in pipeline.added if x.added.name not in trace.get("added", used)
    ]:
        warn(f"the row was measured without {', '.join(new)}, which is added now", ConfigWarning)
    elif used and (then := trace.get("call")):
        now = recipe({})
        now = now if has_data(trace) else with_stand_ins(now, Known(), "")
        is_same = all(now["passes"][name] == then["passes"][name] for name in used)
        if not is_same or not set(now["setup"]) <= set(then["setup"]):
            warn("an added rule or pass is not as it was when the row was measured", ConfigWarning)


def _check_same(row: Any, subject: Subject) -> None:
    """Another JAX may trace the same function into other operations, so it is not held to that."""
    is_comparable = isinstance(row["fingerprint"], str) and row["jax"] == jax.__version__
    if is_comparable and row["fingerprint"] not in subject.traced.fingerprints:
        raise ConfigMismatch(
            f"the row is of {row['fingerprint']}, at the shapes {row['shapes']}, and "
            f"{subject.name} at these arguments is {subject.fingerprint()}. "
            "To use its config all the same, pass Config.from_row(row) to compare"
        )
