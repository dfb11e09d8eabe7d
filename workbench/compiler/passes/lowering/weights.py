"""Weights that no iteration changes are laid out before the loop, as its products want them.

A reverse sweep multiplies by the transpose of a matrix, and may use only some of the result.
"""

from functools import partial

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import users
from workbench.compiler.ir.nodes import Loop, Op, Value
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.rewrite import Context, Pass, switch

LAY_OUT_WEIGHTS = switch(
    "lay_out_weights",
    "loop",
    "Transpose and trim a product's fixed weights before the loop.",
    "layout",
)
LAID_OUT = rule("fixed-weights", "weights laid out once", "(x·Wᵀ)[:, a:b] = x·V, for V = W[a:b]ᵀ")

#: A transpose costs as much as a few products with a vector.
_FEWEST_ITERATIONS = 16


def _columns(op: Op, readers: list[Op], results: list[Value]) -> range:
    """Those of a product's last axis that are used."""
    whole = range(op.result.shape[-1])
    if op.result in results or not readers or any(x.kind != "slice" for x in readers):
        return whole
    first = min(x.params["starts"][-1] for x in readers)
    return whole[first : max(x.params["limits"][-1] for x in readers)]


def _is_transposed(op: Op, inside: set[Value]) -> bool:
    """Whether it is a library's product with the transpose of a matrix from outside the loop."""
    if op.kind != "dot" or op.args[1] in inside or len(op.args[1].shape) != 2:
        return False
    (_, summed), (batch, _) = op.params["dims"]
    is_matrix = sum(n > 1 for n in op.args[0].shape) > 1
    return summed == (1,) and not batch and is_matrix and not estimate.can_decompose(op)


def _laid_out(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    body = loop.body
    inside = {*body.params, *(x for op in body.ops for x in op.results)}
    found = [op for op in body.ops if _is_transposed(op, inside)]
    objection = (
        "it has too few iterations" if estimate.trip_count(loop) < _FEWEST_ITERATIONS else None
    )
    if not found or not context.approve(LAY_OUT_WEIGHTS, loop, objection):
        return None
    new_loop, used_by = LoopBuilder(b, loop), users(body.ops)
    new_loop.keep(loop.carries)
    for op in found:
        columns = _columns(op, used_by[op.result], body.results)
        weights = b.move_axis(b.rows(op.args[1], columns.start, columns.stop), 0, 1)
        dims = (op.params["dims"][0][0], (0,)), ((), ())
        (x,) = new_loop.compute(op.args[:1])
        product = new_loop.body.emit("dot", x, weights, **{**op.params, "dims": dims})
        if product.shape == op.result.shape:
            new_loop.env[op.result] = product
            continue
        for reader in used_by[op.result]:
            spans = {
                key: (*reader.params[key][:-1], reader.params[key][-1] - columns.start)
                for key in ("starts", "limits")
            }
            new_loop.env[reader.result] = new_loop.body.emit(
                "slice", product, **{**reader.params, **spans}
            )
    results = new_loop.compute(body.results)
    context.did(loop, "its weights are laid out before it")
    context.rewrote(LAID_OUT, loop, f"transposed weights in each iteration: {len(found)}", "none")
    exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
    return [*exits, *arrays]


WEIGHTS = Pass(
    "weights",
    "Lays a loop's fixed weights out before it.",
    lambda region, context: each_loop(region, partial(_laid_out, context)),
    (LAY_OUT_WEIGHTS,),
)
