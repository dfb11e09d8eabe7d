"""The benchmark: programs with and without the rewrites of loops and branches, beside JAX."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from workbench.api.calls import Function
from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.ir.nodes import Loop, Region
from workbench.config import Config, checked
from workbench.diagnostics.tables import Row, Table, duration, memory, records, times
from workbench.diagnostics.timing import seconds
from workbench.experiments.columns import frame
from workbench.experiments.compare import BASELINE, COARSENED, UNJITTED, compare
from workbench.experiments.log import DEFAULT_LOG, Writer
from workbench.experiments.programs import Program, of_example
from workbench.experiments.runs import Tags, labelled, new_row
from workbench.formats.database import FilePath
from workbench.gallery import FITTED, Example

WITHOUT_PHI = "without phi"
_NO_PHI = (
    "With no phi, no loop or branch is rewritten: there is no rerolling, hoisting or vectorising "
    "either. The command ablate says what each pass is worth."
)

#: Operation by operation, a gradient takes up to a millisecond for each operation of the value.
_MOST_EAGER_OPERATIONS = 12_000


def benchmark(
    example: Example | Program,
    size: str | None,
    config: Config | None = None,
    *,
    eager: bool = True,
    log: FilePath | None = DEFAULT_LOG,
    tags: Tags = None,
    include_data: bool = False,
) -> pd.DataFrame:
    """The rows of one program at one size."""
    configs = {
        WITHOUT_PHI: replace(checked(config), phi_calculus=False),
        COARSENED: checked(config),
    }
    program = example if isinstance(example, Program) else of_example(example)
    with program.at(size) as (f, args, twin), labelled(origin="bench"):
        logging: dict[str, Any] = {"log": log, "tags": tags, "include_data": include_data}
        rows = records(compare(f, *args, config=configs, baseline=twin, **logging))
        is_jitted = rows[0]["variant"] == BASELINE
        if samples := eager and is_jitted and _eager_seconds(twin or f, args):
            rows.append(_eager_row(rows[0], samples))
            Writer(log).append(rows[-1:])
    # Each executable keeps memory mapped, and a process may have only so many maps.
    jax.clear_caches()
    return frame(rows)


def _eager_row(first: Row, samples: list[float]) -> Row:
    """It is too slow to take turns with the others, so its speedup has no interval."""
    unknown = "speedup_low", "speedup_high", "compile_s", "temp_bytes", "error", "at_call_cost"
    own = {"variant": UNJITTED, "samples": np.array(samples), "time_s": min(samples)}
    return (
        first
        | new_row()
        | dict.fromkeys(unknown)
        | own
        | {"speedup": first["time_s"] / min(samples)}
    )


def _eager_seconds(f: Function, args: Sequence[Any]) -> list[float]:
    """The paper's kind of baseline: each operation is dispatched from Python, in loops too."""
    jaxpr = jax.make_jaxpr(lambda x: f(x, *args[1:]))(args[0])
    inputs = len(jaxpr.in_avals)
    body = capture("f", jaxpr, [None] * inputs, [False] * inputs).body
    if _operations_run(body) > _MOST_EAGER_OPERATIONS:
        return []
    with jax.disable_jit():
        return [seconds(lambda: jax.value_and_grad(f)(*args)) for _ in range(2)]


def _operations_run(region: Region) -> int:
    inner = ((op, max(map(_operations_run, op.regions), default=1)) for op in region.ops)
    return sum(count * (op.length or 1) if isinstance(op, Loop) else count for op, count in inner)


def cases(rows: pd.DataFrame) -> list[dict[str, Row]]:
    """For each whole run of the benchmark among `rows`, its rows by variant."""
    runs = rows[rows.origin == "bench"].groupby("run", sort=False)
    found = [{row["variant"]: row for row in records(own)} for _, own in runs]
    return [case for case in found if case.keys() >= {WITHOUT_PHI, COARSENED}]


def _group(row: Row) -> str:
    return ("large" if row["size"] == "large" else "other") + " fitted" * (row["program"] in FITTED)


def summary(rows: pd.DataFrame) -> Table:
    """A line for each program and size, and the geometric means."""
    found, cells, notes = cases(rows), [], []
    for case in found:
        without, ours = case[WITHOUT_PHI], case[COARSENED]
        theirs = case[ours["baseline"]]
        cells.append(
            [
                ours["program"],
                ours["size"] or "",
                duration(case.get(UNJITTED, {}).get("time_s")),
                duration(case.get(BASELINE, {}).get("time_s")),
                times(without["speedup"]),
                times(ours["speedup"]),
                " -> ".join(
                    f"{x['compile_s']:.1f}" if x["compile_s"] else "-" for x in (theirs, ours)
                ),
                f"{memory(theirs['temp_bytes'])} -> {memory(ours['temp_bytes'])}",
                f"{max(without['error'], ours['error']):.0e}",
            ]
        )
    for label in ("large", "large fitted", "other", "other fitted"):
        if chosen := [case for case in found if _group(case[COARSENED]) == label]:
            without_phi, with_phi = (
                times(statistics.geometric_mean(case[name]["speedup"] for case in chosen))
                for name in (WITHOUT_PHI, COARSENED)
            )
            notes.append(
                f"geometric mean of {len(chosen)} {label}: "
                f"{without_phi} without phi-calculus, {with_phi} with it"
            )
    notes += [_NO_PHI] * bool(found)
    header = "program size eager jit(grad)".split()
    header += ["no phi", "with phi", "compile, s", "temporary memory", "error"]
    return Table(header, cells, 2, notes)
