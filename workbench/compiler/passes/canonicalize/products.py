"""The form of sums and products. XLA on a CPU is much quicker at some than at their equals."""

import math
from collections import Counter
from functools import partial, reduce

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.rewrite import Pass, switch
from workbench.compiler.rewrite.local import LocalRewrites, Match, Proposal

SUM_AS_DOT = switch(
    "sum_as_dot", "value", "Sum over leading axes by a product with ones.", "layout"
)
DOT_AS_SUM = switch(
    "dot_as_sum", "value", "Write out a matrix-vector product over a short axis.", "layout"
)
AS_DOT = rule("sum-as-dot", "sum as a product", "Σ x[i, j] over i = 1ᵀ·x")
AS_SUM = rule("dot-as-sum", "product written out", "X·b = X[:, 0]·b[0] + X[:, 1]·b[1] + ...")
REWRITES = LocalRewrites()

_SHORT_AXIS, _FEWEST_ROWS, _FEWEST_COLUMNS = 4, 64, 16
_LARGE = 2**14


def _is_shared(region: Region, op: Op) -> bool:
    """Whether the result of the operation that `op` is a copy of has several uses."""
    ops = list(region.walk())
    results = [*region.results, *(x for own in ops for arm in own.regions for x in arm.results)]
    uses = Counter([*results, *(x for own in ops for x in own.args)])
    return any(count > 1 and x.op and x.op.site == op.site for x, count in uses.items())


@REWRITES.on("sum(x := dot(left, right) | transpose(dot(left, right)))", AS_DOT, SUM_AS_DOT)
def _sum_into_dot(match: Match, x: Value, left: Value, right: Value) -> Proposal | None:
    """A sum over a stack of products that nothing else uses is one product."""
    op, on, view = match.op, match.context.target, x.made_by("transpose")
    product = (view.args[0] if view else x).op
    assert product is not None
    order = view.params["axes"] if view else range(len(x.shape))
    (summed, batch), gone = product.params["dims"], [order[axis] for axis in op.params["axes"]]
    if not gone or max(gone) >= len(batch[0]) or x.size < _LARGE or not product.site:
        return None
    if any(own and _is_shared(match.region, own) for own in (view, product)):
        return None
    dims = (
        tuple((*own, *(stack[k] for k in gone)) for own, stack in zip(summed, batch, strict=True)),
        tuple(tuple(axis for k, axis in enumerate(stack) if k not in gone) for stack in batch),
    )
    kept = [axis for axis in order if axis not in gone]

    def build(b: Builder) -> Value:
        result = b.emit("dot", left, right, dims=dims, exact=product.params["exact"])
        return b.emit("transpose", result, axes=tuple(map(sorted(kept).index, kept)))

    return Proposal(build, (x.size * on.column_sum + x.type.nbytes * on.byte, 0))


@REWRITES.on("sum(x)", AS_DOT, SUM_AS_DOT)
def _sum_as_dot(match: Match, x: Value) -> Proposal | None:
    op, context, axes = match.op, match.context, match.op.params["axes"]
    if axes != tuple(range(len(axes))) or op.result.size < _FEWEST_COLUMNS or x.size < _LARGE:
        return None

    def build(b: Builder) -> Value:
        rows = b.reshape(x, (x.size // op.result.size, op.result.size))
        ones = b.full(x.type.with_shape(rows.shape[:1]), 1)
        product = b.emit("dot", ones, rows, dims=(((0,), (0,)), ((), ())), exact=True)
        return b.reshape(product, op.result.shape)

    on = context.target.in_kernels if context.is_one_kernel else context.target
    # An active operand would be written to memory for the product, and its cotangent too.
    storing = 2 * x.type.nbytes * x.active * on.byte
    return Proposal(build, (x.size * on.column_sum, x.size * on.vector_product + storing))


@REWRITES.on("dot(left, right)", AS_SUM, DOT_AS_SUM)
def _dot_as_sum(match: Match, left: Value, right: Value) -> Proposal | None:
    """As a sum of columns, it is fused into what uses it."""
    op, on, shape = match.op, match.context.target, match.op.result.shape
    (left_sum, right_sum), _ = op.params["dims"]
    count = math.prod(left.shape[axis] for axis in left_sum)
    is_matrix_vector = max(left.size, right.size) == count * op.result.size
    is_short = len(left_sum) == 1 and count <= _SHORT_AXIS
    if not is_short or not is_matrix_vector or op.result.size < _FEWEST_ROWS:
        return None
    *sides, out = subscripts_of(op)

    def column(b: Builder, x: Value, indices: list[int], axis: int, k: int) -> Value:
        own = [index for index in indices if index in out]
        order = tuple(own.index(index) for index in out if index in own)
        spread = [n if index in own else 1 for index, n in zip(out, shape, strict=True)]
        return b.reshape(b.emit("transpose", b.row(x, k, axis), axes=order), spread if own else ())

    def build(b: Builder) -> Value:
        operands = list(zip(op.args, sides, (*left_sum, *right_sum), strict=True))
        terms = (b.emit("mul", *(column(b, *x, k) for x in operands)) for k in range(count))
        return reduce(partial(b.emit, "add"), terms)

    old = estimate.work([op], on) + on.launch
    return Proposal(build, (old, 2 * count * op.result.size * on.flop))


FORMS = Pass(
    "forms",
    "Picks the quicker form of sums and products.",
    REWRITES.run,
    (SUM_AS_DOT, DOT_AS_SUM),
    is_phi_calculus=False,
)
