"""Hoisting sums over invariant data out of a loop.

A sum that is affine in a little state, such as Σ x·(x·w - y) or Xᵀ(X w - y), is A·w + b for an A
and a b that no iteration changes. This holds whether or not the rest of the loop is affine. A can
overflow, and can square the condition number of the data, so it is checked at run time.
"""

from functools import partial

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Values
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.nodes import Loop, Region, Value
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.passes.loops.transforms.fallback import guarded
from workbench.compiler.passes.loops.transforms.matrices import packed, times_vector, unpacked
from workbench.compiler.passes.loops.transforms.sums import (
    Sum,
    are_sound,
    slope_and_offset,
    sums_in,
)
from workbench.compiler.rewrite import Context, Pass, switch

HOIST = switch("hoist_sums", "loop", "Compute sums and Gram matrices of invariant data once.")
HOISTED = rule("hoist", "invariant sum", "Σ (a[j]·x + b[j]) = (Σ a[j])·x + Σ b[j]")


def _estimates(found: Sum, loop: Loop, on: Target) -> tuple[Estimate, Estimate]:
    """The cost with the sums in the loop; and with their matrices built once before it."""
    columns, iterations = found.lanes.width(found.sources), estimate.trip_count(loop)
    entries = found.target.size * columns
    once = estimate.work(found.ops, on, columns + 1) + iterations * entries * on.multiply_add
    return Estimate(iterations * estimate.work(found.ops, on)), Estimate(once, 8 * entries)


def _hoisted(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    sums = []
    for found in sums_in(loop):
        if any(
            op.result.size > sum(x.size for x in found.sources) for op in found.part.exact_offsets
        ):
            reason = "it sums differences that are exact as written, and would lose digits if split"
            context.decline(HOIST, loop, reason)
        elif context.weigh(HOIST, loop, *_estimates(found, loop, context.target)):
            sums.append(found)
    if not sums:
        return None
    forms = [(found, *slope_and_offset(b, found)) for found in reversed(sums)]
    trusted = are_sound(b, forms)
    new_loop = LoopBuilder(b, loop)
    # If they are not sound, the new loop's results are dropped. It must send back no NaN, and end.
    first = loop.carries[0].init if loop.length is None else None

    def gated(x: Value) -> Value:
        return b.emit("and" if x is first else "gate", trusted, x) if x.active or x is first else x

    new_loop.keep(loop.carries, gated)
    new_loop.env |= {x: gated(x) for x in free_values(loop.body)}
    for (target, sources, _, lanes, _), *form in forms:
        slope, offset = map(gated, form)
        inner = new_loop.body
        vector = times_vector(inner, slope, packed(inner, new_loop.compute(sources), lanes))
        new = new_loop.env[target] = inner.emit(
            "add", *unpacked(inner, vector, [target], lanes), offset
        )
        context.rewrote(HOISTED, loop, Values([target], [target]), Values([new], [target]))
    context.did(loop, "its sums over the data are taken once, before it")
    results = new_loop.compute(loop.body.results)
    exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
    return guarded(b, loop, range(len(loop.results)), [*exits, *arrays], trusted)


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_hoisted, context))


HOISTING = Pass("hoist sums", "Computes sums over invariant data once.", _run, (HOIST,))
