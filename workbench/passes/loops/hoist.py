"""Hoisting sums over invariant data out of a loop.

A sum that is affine in a little state, such as Σ x·(x·w - y) or Xᵀ(X w - y), is A·w + b for an A
and a b that no trip changes. This holds whether or not the rest of the loop is affine. A can
overflow, and can square the condition number of the data, so it is checked at run time.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from workbench.calculus.rules import rule
from workbench.calculus.sides import Values
from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.cost.target import Target
from workbench.driver import Context, Pass, switch
from workbench.ir.builder import Builder
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.ir.table import definition
from workbench.loops.batch_axes import BatchAxes, find_batch_axes
from workbench.loops.building import LoopBuilder, each_loop
from workbench.loops.fallback import guarded
from workbench.loops.linear import LinearPart, linear_in, linear_part
from workbench.loops.matrices import matrices, packed, times_vector, unpacked
from workbench.ops.reductions import multiply_adds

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
    lanes: BatchAxes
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
        lanes = find_batch_axes(ops, sources, [last.result])
        entries = last.result.size * lanes.width(sources)
        terms = max(multiply_adds(op) if op.kind == "dot" else op.result.size for op in ops)
        if max(2 * entries, _FEWEST_TERMS) <= terms and entries <= _LARGEST_MATRIX:
            covered.update(ops)
            yield _Sum(last.result, sources, ops, lanes, linear_part(ops, sources, [last.result]))


def _estimates(found: _Sum, loop: Loop, on: Target) -> tuple[Estimate, Estimate]:
    """In every trip; and once for each column and the offset, with a small product each trip."""
    columns, trips = found.lanes.width(found.sources), estimate.trips(loop)
    entries = found.target.size * columns
    once = estimate.work(found.ops, on, columns + 1) + trips * entries * on.multiply_add
    return Estimate(trips * estimate.work(found.ops, on)), Estimate(once, 8 * entries)


def _slope_and_offset(b: Builder, found: _Sum) -> tuple[Value, Value]:
    slope = b.emit("add", *matrices(b, found.part, found.lanes))
    with b.folding_zeros():
        return slope, b.copy(found.ops, {x: b.full(x.type, 0) for x in found.sources})[found.target]


def _is_squared(found: _Sum) -> bool:
    """Whether arrays of data multiply the state twice over, as they do in a Gram matrix."""
    depth = dict.fromkeys(found.sources, 0)
    for op in found.ops:
        scales = bool(definition(op).scales) and any(x.size > 1 and x not in depth for x in op.args)
        depth[op.result] = scales + max(depth.get(x, 0) for x in op.args)
    return depth[found.target] > 1


def _are_sound(b: Builder, forms: list[tuple[_Sum, Value, Value]]) -> Value:
    """Whether the matrices keep the loop's digits. The sums over one state are rows of one."""
    tests = [b.emit("is_in_range", slope, offset) for _, slope, offset in forms]
    groups = defaultdict(list)
    for found, slope, _ in forms:
        groups[*found.sources, slope.shape[:-2], slope.shape[-1]].append((found, slope))
    for group in groups.values():
        slopes = [slope for _, slope in group]
        matrix = b.emit("concat", *slopes, axis=len(slopes[0].shape) - 2)
        if min(matrix.shape[-2:]) > 1 and any(_is_squared(found) for found, _ in group):
            tests.append(b.emit("is_well_conditioned", matrix))
    return reduce(partial(b.emit, "and"), tests)


def _hoisted(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    sums = []
    for found in _sums(loop):
        if any(
            op.result.size > sum(x.size for x in found.sources) for op in found.part.exact_offsets
        ):
            reason = "it sums differences that are exact as written, and would lose digits if split"
            context.decline(HOIST, loop, reason)
        elif context.weigh(HOIST, loop, *_estimates(found, loop, context.target)):
            sums.append(found)
    if not sums:
        return None
    forms = [(found, *_slope_and_offset(b, found)) for found in reversed(sums)]
    trusted = _are_sound(b, forms)
    new_loop = LoopBuilder(b, loop)
    # Where they are not, the loop that stands in must meet no NaN, and must end.
    first = loop.carries[0].init if loop.length is None else None
    new_loop.keep(loop.carries, lambda x: b.emit("and", trusted, x) if x is first else x)
    for (target, sources, _, lanes, _), *form in forms:
        slope, offset = (b.emit("select", trusted, x, 0) for x in form)
        inner = new_loop.body
        vector = times_vector(inner, slope, packed(inner, new_loop.compute(sources), lanes))
        new = new_loop.env[target] = inner.emit(
            "add", *unpacked(inner, vector, [target], lanes), offset
        )
        context.rewrote(HOISTED, loop, Values([target], [target]), Values([new], [target]))
    context.did(loop, "its sums over invariant data are hoisted")
    results = new_loop.compute(loop.body.results)
    exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
    return guarded(b, loop, range(len(loop.results)), [*exits, *arrays], trusted)


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_hoisted, context))


HOISTING = Pass("hoist sums", "Computes sums over invariant data once.", _run, (HOIST,))
