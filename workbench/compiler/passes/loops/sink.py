"""Moving a sum over a loop's stacked outputs into the loop, so that they need not be stored."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from workbench.compiler.analysis.axes import arrival
from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Recurrence, side_of
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, Env, each_region, spans_of
from workbench.compiler.ir.dataflow import cone, dependents, operands
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import is_elementwise
from workbench.compiler.passes.loops.strategies.base import looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, is_open
from workbench.compiler.rewrite import Context, Pass, Transformation, switch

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
        own = [x for x in op.args if x in dependent]
        plain = is_elementwise(op) or op.kind in ("reshape", "transpose", "slice", "sum")
        if not own or not plain or any(x not in axes for x in own):
            continue
        if (axis := arrival(op, axes)) is not None:
            axes[op.result] = axis
        elif op.kind == "sum" and op.result.active:
            sums.append(op)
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


class Sunk(Transformation):
    """It rebuilds the whole of `region`, and gives that region's results."""

    switch = switch(
        "sum_in_loop", "loop", "Accumulate a sum over the loop's outputs inside the loop."
    )
    op: Loop

    def __init__(self, loop: Loop, context: Context, region: Region) -> None:
        super().__init__(loop, context)
        position, self._results = region.ops.index(loop), region.results
        self._earlier, later = region.ops[:position], region.ops[position + 1 :]
        self._dependent = dependent = dependents(later, loop.results)
        self._axes, self._sums = _by_rows(loop, later, dependent)
        terms = cone(later, [op.result for op in self._sums])
        self._chain = [op for op in terms if op.results[0] in dependent]
        self._rest = [op for op in later if op not in self._chain]
        self._still_used = {*region.results, *(x for op in self._rest for x in operands(op))}

    @property
    def is_plainer(self) -> bool:
        """Inside, the sum may be closed along with the recurrence."""
        return True

    def concerns(self) -> bool:
        rows = (x for op in self._chain for x in op.args if x in self._axes)
        is_pure = not any(op.has_effects for op in self._rest)
        return bool(self._sums) and self._still_used.isdisjoint(rows) and is_pure

    def baseline(self) -> Estimate:
        """The work on the outputs reads them, and writes their cotangents."""
        apart, on = looped(self.op, self.context, self._earlier), self.context.target_for(self.op)
        stacked = sum(array.type.nbytes for array, _ in self.op.writes if array.active)
        outside = estimate.gradient(self._chain, on) + stacked * on.byte
        return apart._replace(seconds=apart.seconds + outside)

    def estimate(self) -> Estimate:
        new = self._with_sums(Builder(), self.op, {})[0].built()
        kept = [True] * new.carried + [array in self._still_used for array, _ in self.op.writes]
        body = Region(new.body.params, new.body.ops, list(compress(new.body.results, kept)))
        trial = replace(new, regions=[body], results=list(compress(new.results, kept)))
        inside = looped(trial, self.context, self._earlier)
        is_single = any(op.result.dtype == np.float32 for op in self._chain)
        if is_single and (self.op.length or 0) > _LONGEST_FLOAT32_SUM:
            return inside._replace(doubt="a running sum of so many float32 terms would lose digits")
        return inside

    def build(self, b: Builder) -> list[Value]:
        loop, carried, totals = self.op, self.op.carried, [op.result for op in self._sums]
        after = [op for op in self._rest if not self._dependent.isdisjoint(op.results)]
        env = b.copy([*self._earlier, *(op for op in self._rest if op not in after)], {})
        renamed = b.copy([loop], env)[loop.results[0]].op
        assert isinstance(renamed, Loop)
        new_loop, results = self._with_sums(b, renamed, env)
        old = [*loop.results[:carried], *totals, *loop.results[carried:]]
        env |= zip(old, results, strict=True)
        summing = new_loop.built()
        for total, carry in zip(totals, summing.carries[carried:], strict=True):
            self.context.rewrote(SUNK, loop, side_of(total), Recurrence(summing, [carry]))
        self.context.did(loop, "its outputs are summed as it goes")
        b.copy(after, env)
        return [env.get(x, x) for x in self._results]

    def _with_sums(self, b: Builder, copy: Loop, env: Env) -> tuple[LoopBuilder, list[Value]]:
        """Append a `copy` of the loop, with a running total for each sum after its own carries."""
        new_loop, carried = LoopBuilder(b, copy), copy.carried
        new_loop.keep(copy.carries)
        results = new_loop.compute(copy.body.results)
        rows = dict(zip(self.op.results[carried:], results[carried:], strict=True))
        for op in self._chain:
            new_loop.body.source = op.source
            rows[op.result] = _one_row(new_loop, op, self._axes, rows, env)
        sums = [op.result for op in self._sums]
        starts = [new_loop.carry(b.full(x.type, 0), _name(x)) for x in sums]
        totals = [new_loop.body.emit("add", x, rows[y]) for x, y in zip(starts, sums, strict=True)]
        exits, arrays = new_loop.finish([*results[:carried], *totals], results[carried:])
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
                results = Sunk(loop, context, changed or inner).if_chosen(b := Builder())
                changed = pruned(b.finish(inner.params, results)) if results else changed
        return changed

    return each_region(region, sink_all) if any(map(stacks, region.walk())) else None


SINKING = Pass(
    "sum in loop", "Moves a sum over stacked outputs into its loop.", _run, (Sunk.switch,)
)
