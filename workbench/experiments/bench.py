"""The benchmark: programs with and without the rewrites of loops and branches, beside JAX."""

import statistics
from dataclasses import replace
from typing import Any

import jax
import pandas as pd

from workbench.api.subject import Subject
from workbench.config import Config, checked
from workbench.diagnostics.tables import Row, Table, duration, memory, records, times
from workbench.experiments.columns import frame
from workbench.experiments.compare import compare
from workbench.experiments.log import DEFAULT_LOG
from workbench.experiments.programs import Program, of_example
from workbench.experiments.rivals import TIMEOUT_S, Rivals, named
from workbench.experiments.rivals.eager import expected_seconds
from workbench.experiments.rivals.systems import EAGER
from workbench.experiments.runs import Tags, labelled
from workbench.experiments.variants import BASELINE, COARSENED, UNJITTED, WITHOUT_PHI
from workbench.formats.database import FilePath
from workbench.gallery import FITTED, Example

_NO_PHI = (
    "With no phi, no loop or branch is rewritten: there is no rerolling, hoisting or vectorising "
    "either. The command ablate says what each pass is worth."
)

#: JAX with no `jit` is timed too, where it should take no longer than this.
_MOST_EAGER_SECONDS = 12


def benchmark(
    example: Example | Program,
    size: str | None,
    config: Config | None = None,
    *,
    eager: bool = True,
    rivals: Rivals = None,
    rival_timeout_s: float = TIMEOUT_S,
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
        is_brief = eager and expected_seconds(Subject(twin or f, args, 0)) <= _MOST_EAGER_SECONDS
        others: dict[str, Any] = {"baseline": twin, "rival_timeout_s": rival_timeout_s}
        others["rivals"] = named(rivals) | ({UNJITTED: EAGER} if is_brief else {})
        rows = records(compare(f, *args, config=configs, **others, **logging))
    # Each executable keeps memory mapped, and a process may have only so many maps.
    jax.clear_caches()
    return frame(rows)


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
