"""Sums over invariant data that are affine in a loop's state, and their matrices."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from workbench.compiler.analysis.linear_axes import BatchAxes, find_batch_axes
from workbench.compiler.analysis.linearity import LinearPart, linear_in, linear_part
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import BOOL, Loop, Op, Value
from workbench.compiler.ir.ops.reductions import multiply_adds
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.loops.transforms.matrices import matrices

_MOST_CANDIDATES = 64
_FEWEST_TERMS = 32
_LARGEST_MATRIX = 2**22


class Sum(NamedTuple):
    """`target` is affine in `sources`, by way of `ops`."""

    target: Value
    sources: list[Value]
    ops: list[Op]
    batch: BatchAxes
    part: LinearPart


def sums_in(loop: Loop) -> Iterator[Sum]:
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
        batch = find_batch_axes(ops, sources, [last.result])
        entries = last.result.size * batch.width(sources)
        terms = max(multiply_adds(op) if op.kind == "dot" else op.result.size for op in ops)
        if max(2 * entries, _FEWEST_TERMS) <= terms and entries <= _LARGEST_MATRIX:
            covered.update(ops)
            yield Sum(last.result, sources, ops, batch, linear_part(ops, sources, [last.result]))


def matrix_and_offset(b: Builder, found: Sum) -> tuple[Value, Value]:
    coefficient = b.emit("add", *matrices(b, found.part, found.batch))
    with b.folding_zeros():
        return coefficient, b.copy(found.ops, {x: b.full(x.type, 0) for x in found.sources})[
            found.target
        ]


def is_squared(found: Sum) -> bool:
    """Whether arrays of data multiply the state twice over, as they do in a Gram matrix."""
    depth = dict.fromkeys(found.sources, 0)
    for op in found.ops:
        scales = bool(definition(op).scales) and any(x.size > 1 and x not in depth for x in op.args)
        depth[op.result] = scales + max(depth.get(x, 0) for x in op.args)
    return depth[found.target] > 1


def are_sound(b: Builder, forms: list[tuple[Sum, Value, Value]]) -> Value:
    """Whether the matrices keep the loop's digits. The sums over one state are rows of one."""
    tests = [b.emit("is_in_range", coefficient, offset) for _, coefficient, offset in forms]
    groups = defaultdict(list)
    for found, coefficient, _ in forms:
        groups[*found.sources, coefficient.shape[:-2], coefficient.shape[-1]].append(
            (found, coefficient)
        )
    for group in groups.values():
        coefficients = [coefficient for _, coefficient in group]
        matrix = b.emit("concat", *coefficients, axis=len(coefficients[0].shape) - 2)
        if min(matrix.shape[-2:]) > 1 and any(is_squared(found) for found, _ in group):
            tests.append(b.emit("is_well_conditioned", matrix))
    return reduce(partial(b.emit, "and"), tests)


def keep_their_digits(b: Builder, loop: Loop) -> Value:
    """Whether the Gram matrices do that a closed form of this loop would have in it."""
    sums = list(sums_in(loop))
    if not any(map(is_squared, sums)):
        return constant(True, BOOL)
    return are_sound(b, [(found, *matrix_and_offset(b, found)) for found in sums])
