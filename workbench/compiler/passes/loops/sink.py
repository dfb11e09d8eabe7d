"""Moving a sum over a loop's stacked outputs into the loop, so that they need not be stored."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Recurrence, side_of
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, Env, each_region, spans_of
from workbench.compiler.ir.dataflow import cone, dependents, operands
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import following_axis, is_elementwise
from workbench.compiler.passes.loops.strategies.base import looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, is_open
from workbench.compiler.rewrite import Context, Pass, switch

SINK = switch("sum_in_loop", "loop", "Accumulate a sum over the loop's outputs inside the loop.")
SUNK = rule(
    "sum-in-loop", "sum moved into its loop", "Σ f(y[i]) over stacked y is s = φL(0, s) + f(y)"
)

#: A running float32 sum of more terms loses digits that XLA's blocked sum keeps.
_LONGEST_FLOAT32_SUM = 1024
#: Each move rebuilds its region, so only this many of a region's loops are tried.
_MOST_LOOPS = 16


def _by_rows(
    loop: Loop, later: Sequence[Op], dependent: set[Value]
) -> tuple[dict[Value, int], list[Op]]:
    """For each value that uses one iteration's outputs at a time, its axis of iterations.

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


def _one_row(new_loop: LoopBuilder, op: Op, axes: dict[Value, int], rows: Env, env: Env) -> Value:
    """What `op` does in one iteration."""
    b, outer, params = new_loop.body, new_loop.outer, op.params
    axis = next(axes[arg] for arg in op.args if arg in rows)

    def without(items: Sequence[int]) -> tuple[int, ...]:
        return tuple(k - (k > axis) for k in items if k != axis)

    def operand(x: Value) -> Value:
        if x in rows or not x.shape:
            return rows.get(x) or env.get(x, x)
        array = outer.move_axis(env.get(x, x), axis, 0)
        return outer.row(array, 0) if x.shape[axis] == 1 else new_loop.read(array, x.name)

    args = list(map(operand, op.args))
    if op.kind == "reshape":
        return b.reshape(
            args[0], [n for k, n in enumerate(op.result.shape) if k != axes[op.result]]
        )
    if op.kind == "slice":
        kept = [span for k, span in enumerate(spans_of(params)) if k != axis]
        return b.sliced(args[0], kept)
    if op.kind in ("transpose", "sum"):
        return b.emit(op.kind, *args, axes=without(params["axes"]))
    return b.emit(op.kind, *args, **params)


def _sunk(region: Region, loop: Loop, context: Context) -> Region | None:
    position = region.ops.index(loop)
    later = region.ops[position + 1 :]
    dependent = dependents(later, loop.results)
    axes, sums = _by_rows(loop, later, dependent)
    chain = [op for op in cone(later, [op.result for op in sums]) if op.results[0] in dependent]
    rest = [op for op in later if op not in chain]
    still_used = {*region.results, *(value for op in rest for value in operands(op))}
    stored = any(value in still_used for op in chain for value in op.args if value in axes)
    if not sums or stored or any(op.has_effects for op in later):
        return None
    earlier = region.ops[:position]
    apart = looped(loop, context, earlier)
    apart = apart._replace(seconds=apart.seconds + _outside(chain, loop, context))
    trial = _with_sums(Builder(), loop, loop, chain, sums, axes, {})[0].built()
    inside = looped(_without_outputs(trial, loop, still_used), context, earlier)
    if (loop.length or 0) > _LONGEST_FLOAT32_SUM and any(
        x.result.dtype == np.float32 for x in chain
    ):
        inside = inside._replace(doubt="a running sum of so many float32 terms would lose digits")
    # Inside, the sum may be closed along with the recurrence.
    if not context.weigh(SINK, loop, apart, inside, is_plainer=True):
        return None

    b = Builder()
    env = b.copy([*earlier, *(op for op in rest if dependent.isdisjoint(op.results))], {})
    renamed = b.copy([loop], env)[loop.results[0]].op
    assert isinstance(renamed, Loop)
    new_loop, results = _with_sums(b, renamed, loop, chain, sums, axes, env)
    totals, carried = [op.result for op in sums], loop.carried
    env |= zip([*loop.results[:carried], *totals, *loop.results[carried:]], results, strict=True)
    summing = new_loop.built()
    for total, carry in zip(totals, summing.carries[carried:], strict=True):
        context.rewrote(SUNK, loop, side_of(total), Recurrence(summing, [carry]))
    context.did(loop, "its outputs are summed as it goes")
    b.copy([op for op in rest if not dependent.isdisjoint(op.results)], env)
    return pruned(b.finish(region.params, region.results, env))


def _outside(chain: Sequence[Op], loop: Loop, context: Context) -> float:
    """The work on the outputs, which reads them and writes their cotangents."""
    stacked = sum(array.type.nbytes for array, _ in loop.writes if array.active)
    on = context.target_for(loop)
    return estimate.gradient(chain, on) + stacked * on.byte


def _without_outputs(new: Loop, old: Loop, used: set[Value]) -> Loop:
    """`new`, stacking only those of the old loop's outputs that are still used."""
    kept = [True] * new.carried + [array in used for array, _ in old.writes]
    body = Region(new.body.params, new.body.ops, list(compress(new.body.results, kept)))
    return replace(new, regions=[body], results=list(compress(new.results, kept)))


def _with_sums(
    b: Builder,
    model: Loop,
    loop: Loop,
    chain: Sequence[Op],
    sums: Sequence[Op],
    axes: dict[Value, int],
    env: Env,
) -> tuple[LoopBuilder, list[Value]]:
    """Append `model`, a copy of `loop`, with a running total for each sum after its own carries."""
    new_loop = LoopBuilder(b, model)
    new_loop.keep(model.carries)
    results = new_loop.compute(model.body.results)
    rows = dict(zip(loop.results[loop.carried :], results[loop.carried :], strict=True))
    for op in chain:
        new_loop.body.source = op.source
        rows[op.result] = _one_row(new_loop, op, axes, rows, env)
    starts = [new_loop.carry(b.full(op.result.type, 0), _name(op.result)) for op in sums]
    totals = [
        new_loop.body.emit("add", x, rows[op.result]) for x, op in zip(starts, sums, strict=True)
    ]
    exits, arrays = new_loop.finish([*results[: loop.carried], *totals], results[loop.carried :])
    return new_loop, [*exits, *arrays]


def _name(total: Value) -> str | None:
    return total.name if is_users(total.name) else "total"


def _run(region: Region, context: Context) -> Region | None:
    def stacks(op: Op) -> bool:
        is_loop = isinstance(op, Loop) and is_open(op) and bool(op.writes) and (op.length or 0) > 1
        # A sum that was taken out of its loop stays out.
        return is_loop and ("postpone", op.site) not in context.applied

    def sink_all(inner: Region, _: str) -> Region | None:
        sites, changed = [op.site for op in inner.ops if isinstance(op, Loop)], None
        for site in sites[:_MOST_LOOPS]:
            loop = next((op for op in (changed or inner).ops if op.site == site), None)
            if isinstance(loop, Loop) and stacks(loop):
                changed = _sunk(changed or inner, loop, context) or changed
        return changed

    return each_region(region, sink_all) if any(map(stacks, region.walk())) else None


SINKING = Pass("sum in loop", "Moves a sum over stacked outputs into its loop.", _run, (SINK,))
