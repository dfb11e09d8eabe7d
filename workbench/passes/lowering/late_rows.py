"""What a loop writes and can be had from its state is computed after it, for all trips at once.

JAX's forward sweep stores every slope, each by a kernel of its own in each trip.
"""

from functools import partial

from workbench.calculus.rules import rule
from workbench.cost import estimate
from workbench.cost.target import Target
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import cone, inputs_of
from workbench.ir.builder import Builder
from workbench.ir.nodes import Loop, Op, Value
from workbench.ir.table import TABLE, is_elementwise, is_native
from workbench.loops.batching import Batcher
from workbench.loops.building import LoopBuilder, each_loop

LATE_ROWS = switch(
    "rows_after",
    "loop",
    "Store a loop's state, and compute what it writes again after it.",
    "fusion",
    2,
)
AFTER = rule("late-rows", "rows after the loop", "[f(s[i]) for each i] = f(S)")

_FEWEST_TRIPS, _LARGEST_ROW = 16, 1024


def _is_light(op: Op) -> bool:
    is_stored = op.kind in ("fence", "barrier")
    return is_native(op) and not is_stored and (is_elementwise(op) or TABLE[op.kind].moves)


def _plan(loop: Loop) -> tuple[list[Value], list[Op]]:
    """What has to be stored, and the operations that give the loop's rows from that."""
    ops, rows = loop.body.ops, [row for _, row in loop.writes]
    heavy = {x for op in ops if not _is_light(op) for x in op.results}
    again = cone(ops, rows, stop=heavy)
    own = heavy | {carry.entry for carry in loop.carries}
    return [x for x in inputs_of(again, rows) if x in own], again


def _objection(loop: Loop, stored: list[Value], again: list[Op], on: Target) -> str | None:
    """It saves the launches of small kernels, and costs a second pass over the rows."""
    if estimate.value_sweep(loop, on).is_one_kernel(on):
        return "it is one kernel, in which a row costs little"
    if 2 * len(stored) > len(loop.writes) or estimate.trips(loop) < _FEWEST_TRIPS:
        return "it would save few kernels"
    rows = [row for _, row in loop.writes]
    largest = max((x.size for x in (*stored, *(op.result for op in again))), default=0)
    if max(largest, sum(x.size for x in stored)) > sum(row.size for row in rows):
        return "it would store more than the loop does"
    is_small = all(row.size <= _LARGEST_ROW for row in rows)
    return None if is_small else "its rows are large, and are best written while in the cache"


def _after(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if not loop.length or len(loop.writes) < 3:
        return None
    stored, again = _plan(loop)
    if len(stored) > len(loop.writes) - 2 or not all(x.type.is_plain for x in stored):
        return None
    if not context.approve(LATE_ROWS, loop, _objection(loop, stored, again, context.target)):
        return None
    new_loop = LoopBuilder(b, loop)
    new_loop.keep(loop.carries)
    results = new_loop.compute([*(carry.next for carry in loop.carries), *stored])
    exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
    stacks = {row: array for array, row in loop.reads} | dict(zip(stored, arrays, strict=True))
    batcher = Batcher(b, again, loop.length, stacks)
    context.did(loop, "what it writes is computed after it, from its state")
    context.rewrote(AFTER, loop, f"{len(loop.writes)} rows stored in each trip", f"{len(stored)}")
    return [*exits, *(batcher.rows(row) for _, row in loop.writes)]


ROWS_AFTER = Pass(
    "late rows",
    "Computes what a loop writes after it.",
    lambda region, context: each_loop(region, partial(_after, context)),
    (LATE_ROWS,),
)
