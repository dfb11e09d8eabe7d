"""The form of sums and products. XLA on a CPU is much quicker at some than at their equals."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial, reduce

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.rewrite import Context, Pass, switch

SUM_AS_DOT = switch(
    "sum_as_dot", "value", "Sum over leading axes by a product with ones.", "layout"
)
DOT_AS_SUM = switch(
    "dot_as_sum", "value", "Write out a matrix-vector product over a short axis.", "layout"
)
AS_DOT = rule("sum-as-dot", "sum as a product", "Σ x[i, j] over i = 1ᵀ·x")
AS_SUM = rule("dot-as-sum", "product written out", "X·b = X[:, 0]·b[0] + X[:, 1]·b[1] + ...")

_SHORT_AXIS = 4
_LARGE = 2**14


def _sum_as_dot(b: Builder, op: Op, context: Context) -> Value | None:
    (x,), axes = op.args, op.params["axes"]
    if (
        axes != tuple(range(len(axes)))
        or op.result.size < 16
        or x.size < _LARGE
        or not x.type.is_float
    ):
        return None
    site = fingerprint("sum", [op])
    # An active operand would be written to memory for the product, and its cotangent too.
    on, stored = context.target, 2 * x.type.nbytes * x.active
    old, new = x.size * on.column_sum, x.size * on.vector_product + stored * on.byte
    if not context.pays(SUM_AS_DOT, site, old, new, op):
        return None
    rows = b.reshape(x, (x.size // op.result.size, op.result.size))
    ones = b.full(x.type.with_shape(rows.shape[:1]), 1)
    product = b.emit("dot", ones, rows, dims=(((0,), (0,)), ((), ())), exact=True)
    result = b.reshape(product, op.result.shape)
    context.rewrote(AS_DOT, op, side_of(op.result), side_of(result), site=site)
    return result


def _sum_into_dot(b: Builder, op: Op, context: Context, shared: Collection[str]) -> Value | None:
    """A sum over a stack of products that nothing else uses."""
    (x,), axes = op.args, op.params["axes"]
    view = x.made_by("transpose")
    product = (view.args[0] if view else x).made_by("dot")
    if product is None or not product.site or any(y and y.site in shared for y in (view, product)):
        return None
    order = view.params["axes"] if view else range(len(x.shape))
    (summed, batch), gone = product.params["dims"], [order[axis] for axis in axes]
    if not gone or max(gone) >= len(batch[0]) or x.size < _LARGE or not x.type.is_float:
        return None
    if not context.decide(SUM_AS_DOT, site := fingerprint("sum", [op]), True, at=op):
        return None
    dims = (
        tuple((*own, *(stack[k] for k in gone)) for own, stack in zip(summed, batch, strict=True)),
        tuple(tuple(axis for k, axis in enumerate(stack) if k not in gone) for stack in batch),
    )
    kept = [axis for axis in order if axis not in gone]
    result = b.emit("dot", *product.args, dims=dims, exact=product.params["exact"])
    result = b.emit("transpose", result, axes=tuple(map(sorted(kept).index, kept)))
    context.rewrote(AS_DOT, op, side_of(op.result), side_of(result), site=site)
    return result


def _dot_as_sum(b: Builder, op: Op, context: Context) -> Value | None:
    (left_sum, right_sum), _ = op.params["dims"]
    count = math.prod(op.args[0].shape[axis] for axis in left_sum)
    is_matrix_vector = max(arg.size for arg in op.args) == count * op.result.size
    if len(left_sum) != 1 or count > _SHORT_AXIS or not is_matrix_vector or op.result.size < 64:
        return None
    site = fingerprint("dot", [op])
    # Written out, it is fused into what uses it.
    on = context.target
    old, new = estimate.work([op], on) + on.launch, 2 * count * op.result.size * on.flop
    if not context.pays(DOT_AS_SUM, site, old, new, op):
        return None
    *sides, out = subscripts_of(op)

    def column(x: Value, indices: list[int], axis: int, k: int) -> Value:
        own = [index for index in indices if index in out]
        x = b.emit(
            "transpose", b.row(x, k, axis), axes=tuple(own.index(i) for i in out if i in own)
        )
        return b.reshape(
            x,
            [n if index in own else 1 for index, n in zip(out, op.result.shape, strict=True)]
            if own
            else (),
        )

    operands = list(zip(op.args, sides, (*left_sum, *right_sum), strict=True))
    terms = (b.emit("mul", *(column(*operand, k) for operand in operands)) for k in range(count))
    result = reduce(partial(b.emit, "add"), terms)
    context.rewrote(AS_SUM, op, side_of(op.result), side_of(result), site=site)
    return result


def _run(region: Region, context: Context) -> Region | None:
    ops = list(region.walk())
    results = [*region.results, *(x for op in ops for own in op.regions for x in own.results)]
    uses = Counter([*results, *(x for op in ops for x in op.args)])
    shared = {x.op.site for x, count in uses.items() if count > 1 and x.op}

    def reform(b: Builder, op: Op) -> Sequence[Value] | None:
        if op.kind == "sum" and (whole := _sum_into_dot(b, op, context, shared)):
            return [whole]
        form = {"sum": _sum_as_dot, "dot": _dot_as_sum}.get(op.kind)
        result = form(b, op, context) if form else None
        return None if result is None else [result]

    return if_rewritten(region, reform)


FORMS = Pass(
    "forms",
    "Picks the quicker form of sums and products.",
    _run,
    (SUM_AS_DOT, DOT_AS_SUM),
    is_phi_calculus=False,
)
