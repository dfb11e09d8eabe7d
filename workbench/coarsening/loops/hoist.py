"""Hoisting sums over invariant data out of a loop.

A sum that is affine in a little state, such as Σ x·(x·w - y) or Xᵀ(X w - y), is A·w + b for an A
and a b that no trip changes. This holds whether or not the rest of the loop is affine.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from workbench.calculus.forms import Definition
from workbench.calculus.render import Spelled, symbol
from workbench.calculus.rules import rule
from workbench.coarsening import cost
from workbench.coarsening.loops.draft import Draft, each_loop
from workbench.coarsening.loops.lanes import Lanes, find_lanes
from workbench.coarsening.loops.linear import LinearPart, linear_in, linear_part
from workbench.coarsening.loops.matrices import matrices, packed, times_vector, unpacked
from workbench.ir.builder import Builder
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

HOIST = switch("hoist_sums", "loop", "Compute sums and Gram matrices of invariant data once.")
HOISTED = rule("hoist", "invariant sum", "Σ (a[j]·x + b[j]) = (Σ a[j])·x + Σ b[j]")

_MOST_CANDIDATES = 64
_FEWEST_TERMS = 32
_LARGEST_MATRIX = 2**22


class _Sum(NamedTuple):
    """`target` is affine in `sources`, by way of `ops`."""

    target: Value
    sources: list[Value]
    ops: list[Op]
    lanes: Lanes
    part: LinearPart


def _sums(loop: Loop) -> Iterator[_Sum]:
    """The outermost sums whose terms outnumber the entries of their matrix."""
    body = loop.body.ops
    varying = {*loop.body.params, *(result for op in body for result in op.results)}
    affine = {op for op in body if not op.regions and linear_in(op, varying) is not None}
    covered: set[Op] = set()
    reducing = [op for op in body if op in affine and op.kind in ("sum", "dot")]
    for last in reducing[::-1][:_MOST_CANDIDATES]:
        if last in covered:
            continue
        wanted, ops = {last.result: None}, []
        for op in reversed(body):
            if op in affine and op.result in wanted:
                del wanted[op.result]
                wanted |= dict.fromkeys(arg for arg in op.args if arg in varying)
                ops.append(op)
        sources, ops = list(wanted), ops[::-1]
        if not sources or any(source.dtype != last.result.dtype for source in sources):
            continue
        lanes = find_lanes(ops, sources, [last.result])
        entries = last.result.size * lanes.width(sources)
        terms = max(cost.multiply_adds(op) if op.kind == "dot" else op.result.size for op in ops)
        if max(2 * entries, _FEWEST_TERMS) <= terms and entries <= _LARGEST_MATRIX:
            covered.update(ops)
            yield _Sum(last.result, sources, ops, lanes, linear_part(ops, sources, [last.result]))


def _objection(found: _Sum, loop: Loop) -> str | None:
    columns = found.lanes.width(found.sources)
    # The columns are done together, as a matrix product, which is several times quicker.
    if cost.trips(loop) < 2 + columns / 2:
        return f"its {cost.trips(loop)} trips would not repay a matrix of {columns} columns"
    return None


def _hoisted(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    sums = []
    for found in _sums(loop):
        if any(
            op.result.size > sum(x.size for x in found.sources) for op in found.part.exact_offsets
        ):
            reason = "it sums differences that are exact as written, and would lose digits if split"
            context.decline(HOIST, loop, reason)
        elif context.approve(HOIST, loop, _objection(found, loop)):
            sums.append(found)
    if not sums:
        return None
    draft = Draft(b, loop)
    draft.keep(loop.carries)
    for target, sources, ops, lanes, part in reversed(sums):
        slope = b.emit("add", *matrices(b, part, lanes))
        with b.folding_zeros():
            offset = b.copy(ops, {source: b.full(source.type, 0) for source in sources})[target]
        inner = draft.body
        vector = times_vector(inner, slope, packed(inner, draft.compute(sources), lanes))
        new = draft.env[target] = inner.emit(
            "add", *unpacked(inner, vector, [target], lanes), offset
        )
        name = symbol(target)
        context.rewrote(
            HOISTED, loop, Definition(name, Spelled.out(target)), Definition(name, Spelled.out(new))
        )
    context.did(loop, "its sums over invariant data are hoisted")
    results = draft.compute(loop.body.results)
    exits, arrays = draft.finish(results[: loop.carried], results[loop.carried :])
    return [*exits, *arrays]


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_hoisted, context))


HOISTING = Pass("hoist sums", "Computes sums over invariant data once.", _run, (HOIST,))
