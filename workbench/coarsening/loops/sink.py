"""Moving a sum over a loop's stacked outputs into the loop, so that they need not be stored."""

from collections.abc import Sequence

import numpy as np

from workbench.calculus.render import Spelled
from workbench.calculus.rules import rule
from workbench.coarsening import cost
from workbench.coarsening.loops.draft import Draft, is_open
from workbench.coarsening.loops.lanes import following_axis
from workbench.coarsening.loops.tangents import seeds_of
from workbench.ir.analysis import cone, dependents, operands
from workbench.ir.builder import Builder, Env, each_region
from workbench.ir.folds import sliced, spans_of
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.ir.ops import is_elementwise
from workbench.ir.prune import pruned
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

SINK = switch("sum_in_loop", "loop", "Accumulate a sum over the loop's outputs inside the loop.")
SUNK = rule(
    "sum-in-loop", "sum moved into its loop", "Σ f(y[i]) over stacked y is s = φL(0, s) + f(y)"
)

#: A running float32 sum of more terms loses digits that XLA's blocked sum keeps.
_LONGEST_FLOAT32_SUM = 1024
#: Each move rebuilds its region, so only this many of a region's loops are tried.
_MOST_LOOPS = 8


def _by_rows(
    loop: Loop, later: Sequence[Op], dependent: set[Value]
) -> tuple[dict[Value, int], list[Op]]:
    """For each value that is a function of one trip's outputs at a time, its axis of trips.

    Also the sums over that axis.
    """
    axes, sums = {array: 0 for array, _ in loop.writes}, []
    for op in later:
        own = [k for k, arg in enumerate(op.args) if arg in dependent]
        plain = is_elementwise(op) or op.kind in ("reshape", "transpose", "slice", "sum")
        if not own or not plain or any(op.args[k] not in axes for k in own):
            continue
        arrivals = {following_axis(op, k, axes[op.args[k]]) for k in own}
        if op.kind == "sum" and op.result.active and arrivals == {None}:
            sums.append(op)
        elif len(arrivals) == 1 and (axis := arrivals.pop()) is not None:
            axes[op.result] = axis
    return axes, sums


def _objection(loop: Loop, ops: Sequence[Op], earlier: Sequence[Op]) -> str | None:
    if (
        any(op.results[0].dtype == np.float32 for op in ops)
        and (loop.length or 0) > _LONGEST_FLOAT32_SUM
    ):
        return "a running sum of so many float32 terms would lose digits"
    # With carried tangents, each stacked output would be stacked again for every direction.
    wide = any(row.size > 8 for _, row in loop.writes) and not seeds_of(loop, earlier).are_few
    if wide or any(map(cost.is_transcendental, ops)):
        return "the work on its outputs is quicker done all at once"
    return None


def _one_row(draft: Draft, op: Op, axes: dict[Value, int], rows: Env, env: Env) -> Value:
    """What `op` does in one trip."""
    b, outer, params = draft.body, draft.outer, op.params
    axis = next(axes[arg] for arg in op.args if arg in rows)

    def without(items: Sequence[int]) -> tuple[int, ...]:
        return tuple(k - (k > axis) for k in items if k != axis)

    def operand(x: Value) -> Value:
        if x in rows or not x.shape:
            return rows.get(x) or env.get(x, x)
        array = outer.move_axis(env.get(x, x), axis, 0)
        return outer.row(array, 0) if x.shape[axis] == 1 else draft.read(array, x.name)

    args = list(map(operand, op.args))
    if op.kind == "reshape":
        return b.reshape(
            args[0], [n for k, n in enumerate(op.result.shape) if k != axes[op.result]]
        )
    if op.kind == "slice":
        kept = [span for k, span in enumerate(spans_of(params)) if k != axis]
        return sliced(b, args[0], kept)
    if op.kind in ("transpose", "sum"):
        return b.emit(op.kind, *args, axes=without(params["axes"]))
    return b.emit(op.kind, *args, **params)


def _sunk(region: Region, loop: Loop, context: Context) -> Region:
    position = region.ops.index(loop)
    later = region.ops[position + 1 :]
    dependent = dependents(later, loop.results)
    axes, sums = _by_rows(loop, later, dependent)
    chain = [op for op in cone(later, [op.result for op in sums]) if op.results[0] in dependent]
    rest = [op for op in later if op not in chain]
    still_used = {*region.results, *(value for op in rest for value in operands(op))}
    stored = any(value in still_used for op in chain for value in op.args if value in axes)
    if not sums or stored or any(op.has_effects for op in later):
        return region
    if not context.approve(SINK, loop, _objection(loop, chain, region.ops[:position])):
        return region

    b = Builder()
    env = b.copy(
        [*region.ops[:position], *(op for op in rest if dependent.isdisjoint(op.results))], {}
    )
    renamed = b.copy([loop], env)[loop.results[0]].op
    assert isinstance(renamed, Loop)
    draft = Draft(b, renamed)
    draft.keep(renamed.carries)
    results = draft.compute(renamed.body.results)
    rows = dict(zip(loop.results[loop.carried :], results[loop.carried :], strict=True))
    for op in chain:
        draft.body.source = op.source
        rows[op.result] = _one_row(draft, op, axes, rows, env)
    totals = [
        draft.body.emit(
            "add",
            draft.carry(b.full(op.result.type, 0), op.result.name or "total"),
            rows[op.result],
        )
        for op in sums
    ]
    exits, arrays = draft.finish([*results[: loop.carried], *totals], results[loop.carried :])
    old = [
        *loop.results[: loop.carried],
        *(op.result for op in sums),
        *loop.results[loop.carried :],
    ]
    env |= zip(old, [*exits, *arrays], strict=True)
    for op, total in zip(sums, totals, strict=True):
        context.rewrote(SUNK, loop, Spelled.out(op.result), Spelled.out(total))
    context.did(loop, "the sum over its outputs is moved inside")
    b.copy([op for op in rest if not dependent.isdisjoint(op.results)], env)
    return pruned(b.finish(region.params, region.results, env))


def _run(region: Region, context: Context) -> Region | None:
    def stacks(op: Op) -> bool:
        return isinstance(op, Loop) and is_open(op) and bool(op.writes) and (op.length or 0) > 1

    def sink_all(inner: Region) -> Region:
        sites = [op.site for op in inner.ops if isinstance(op, Loop) and stacks(op)]
        for site in sites[:_MOST_LOOPS]:
            loops = [op for op in inner.ops if isinstance(op, Loop) and op.site == site]
            if loop := next(filter(stacks, loops), None):
                inner = _sunk(inner, loop, context)
        return inner

    if not any(map(stacks, region.walk())):
        return None
    recorded = len(context.rewrites)
    result = each_region(region, sink_all)
    return result if len(context.rewrites) > recorded else None


SINKING = Pass("sum in loop", "Moves a sum over stacked outputs into its loop.", _run, (SINK,))
