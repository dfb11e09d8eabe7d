"""The tables with which a report stands alone: what was measured, in which variants, and where."""

import json
import math
import re
from itertools import groupby

import pandas as pd

from workbench.diagnostics.tables import Row, Table, duration, records
from workbench.diagnostics.trace.redaction import has_data
from workbench.experiments.labels import named, settings_text
from workbench.experiments.options import rivals_in
from workbench.experiments.variants import AS_IS, BASELINE, UNJITTED, WITHOUT_PHI
from workbench.formats.trace import unpacked
from workbench.gallery import EXAMPLES
from workbench.tuning.confirm import REJECTED, TUNED

_MOST_TYPES = 8
_BASELINES = {
    BASELINE: "JAX's own gradient, jax.jit(jax.value_and_grad(f)).",
    AS_IS: "JAX's own jax.jit(f), with no gradient.",
    UNJITTED: "jax.value_and_grad(f) with no jit, which dispatches each operation from Python.",
}
_RIVALS = {
    "jax-eager": _BASELINES[UNJITTED],
    "jax-forward": "JAX's forward mode under jit, with a tangent for each number differentiated.",
    "pytorch": "f translated for PyTorch, which overloads operators and records a tape.",
    "torch-compile": "f translated for PyTorch, under torch.compile.",
    "casadi": "f translated for CasADi, in the quickest of its forms and modes that were tried.",
}
_OURS = {
    TUNED: "The workbench, with the config that a search found",
    REJECTED: "The workbench, with a search's best config, which a fresh timing did not confirm",
    WITHOUT_PHI: "The workbench, with no rewrite of a loop or a branch",
}


def case_of(row: Row) -> str:
    return f"{row['program']} {row['size'] or ''}".strip()


def _arguments(row: Row) -> str:
    pairs = zip(json.loads(row["dtypes"]), json.loads(row["shapes"]), strict=True)
    types = (dtype + str(shape) * bool(shape) for dtype, shape in pairs)
    runs = [(text, len(list(own))) for text, own in groupby(types)]
    listed = [text if count == 1 else f"{count} × {text}" for text, count in runs[:_MOST_TYPES]]
    rest = sum(count for _, count in runs[_MOST_TYPES:])
    return ", ".join(listed + [f"and {rest} more"] * bool(rest)) or "none"


def _timed(row: Row) -> str:
    if (argnums := json.loads(row["argnums"])) is None:
        return "the value alone"
    listed = argnums if isinstance(argnums, list) else [argnums]
    by = f"argument{'s' * (len(listed) > 1)} {', '.join(map(str, listed))}"
    return f"the value, and the gradient by {by}"


def subjects(rows: pd.DataFrame) -> Table:
    firsts = records(
        named(rows).drop_duplicates(["program", "size", "shapes", "dtypes", "argnums"])
    )
    own = rows[~rows.target.isin(list(EXAMPLES))]
    traces = [unpacked(x) for x in own.drop_duplicates("run", keep="last").trace.dropna()]
    traces = traces or [unpacked(x) for x in own.trace.dropna()[:1]]
    notes = ["The gallery's programs have seeded data, which come with the workbench."] * (
        len(own) < len(rows)
    )
    if traces and all(map(has_data, traces)):
        notes.append("Of each array of over 256 numbers, this report has only the shape and range.")
    elif len(own):
        notes.append("The user's data are left out of this report. Its script runs on stand-ins.")
    cells = [[case_of(row), _timed(row), _arguments(row)] for row in firsts]
    return Table(
        ["program", "what was timed", "arrays and numbers in its arguments"], cells, 3, notes
    )


def _definition(row: Row) -> str:
    if row["config"] is not None:
        settings = settings_text(row["config"])
        if row["origin"] == "ablate" and (off := re.fullmatch("without (.+)", row["variant"])):
            return f"The workbench, with its pass {off[1]} switched off."
        start = _OURS.get(row["variant"], "The workbench")
        return (
            f"{start}. Its config sets {settings}." if settings else f"{start}, with its defaults."
        )
    if built_in := rivals_in(row["options"]).get(row["variant"]):
        return _RIVALS[built_in]
    return _BASELINES.get(row["variant"], "An implementation that the report's author wrote.")


def variants(rows: pd.DataFrame) -> Table:
    compared = records(named(rows[rows.kind == "comparison"]))
    cells = dict.fromkeys((row["label"], _definition(row)) for row in compared)
    return Table(["variant", "is"], list(cells), 2)


def _calls_to_pay(row: Row, baseline: Row) -> str:
    saved = baseline["time_s"] - row["time_s"]
    if (extra := row["compile_s"] - (baseline["compile_s"] or 0)) <= 0:
        return "at once" if saved >= 0 else f"only up to {math.floor(extra / saved):,} calls"
    if saved <= 0 or (row["speedup_low"] or math.inf) <= 1:
        return "never, as it is no quicker"
    calls = math.ceil(extra / saved)
    return f"after {float(f'{calls:.2g}'):,.0f} call{'s' * (calls > 1)}"


def paying_off(rows: pd.DataFrame) -> Table:
    """For the workbench's variants, less those that an ablation has weakened."""
    cells = []
    for _, run in named(rows[rows.kind == "comparison"]).groupby("run", sort=False):
        listed = records(run[run.status == "ok"])
        ours = [
            x for x in listed if x["config"] and x["compile_s"] and x["variant"] != x["baseline"]
        ]
        for baseline in (x for x in listed if x["variant"] == x["baseline"]):
            cells += [
                [
                    *(case_of(x), x["label"], duration(baseline["compile_s"])),
                    *(duration(x["compile_s"]), _calls_to_pay(x, baseline)),
                ]
                for x in ours[: 1 if baseline["origin"] == "ablate" else None]
            ]
    note = "It pays off when the calls have saved the time that it takes longer to compile."
    return Table(
        ["program", "variant", "the baseline's compile", "its compile", "pays off"],
        cells,
        2,
        [note],
    )


def machines(rows: pd.DataFrame) -> Table:
    names = ["machine", "device", "device_kind", "jax", "jaxlib", "python", "workbench"]
    days = rows.measured_at.dt.strftime("%Y-%m-%d")
    cells = [
        [*own, " to ".join(dict.fromkeys([dates.min(), dates.max()]))]
        for own, dates in days.groupby([rows[name] for name in names], sort=False)
    ]
    return Table([*(x.replace("_", " ") for x in names), "measured"], cells, len(names) + 1)
