"""The part of a loop's product that does not depend on its state is one product before the loop.

A recurrent cell multiplies its input, or its input joined to its state, by fixed weights.
"""

from functools import partial, reduce

from workbench.calculus.rules import rule
from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.cost.target import Target
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import cone
from workbench.ir.builder import Builder, Env
from workbench.ir.nodes import Loop, Op, Value
from workbench.ir.table import is_native
from workbench.loops.batching import Batcher
from workbench.loops.building import LoopBuilder, each_loop
from workbench.loops.classify import State

EARLY_PRODUCTS = switch(
    "products_before",
    "loop",
    "Multiply the inputs of all trips by their weights before the loop.",
    prior=2,
)
BEFORE = rule("early-product", "product before the loop", "[x[i], h]·W = (X·W₁)[i] + h·W₂")


def _pieces(state: State, op: Op) -> tuple[int, list[Value]] | None:
    """The side of a product that varies, and the pieces that it is joined from along its sum."""
    sides = [k for k, x in enumerate(op.args) if state.varies(x)]
    if op.kind != "dot" or len(sides) != 1 or not op.result.type.is_float:
        return None
    x, summed = op.args[sides[0]], op.params["dims"][0][sides[0]]
    joined = x.made_by("concat")
    pieces = joined.args if joined and summed == (joined.params["axis"],) else [x]
    pieces = pieces if state.sources(x) else [x]
    return (sides[0], pieces) if any(_is_early(state, piece) for piece in pieces) else None


def _is_early(state: State, piece: Value) -> bool:
    if not state.varies(piece) or state.sources(piece):
        return False
    made = (op for op in cone(state.loop.body.ops, [piece]) if state.varies(op.results[0]))
    return all(map(is_native, made))


def _estimates(
    state: State, found: dict[Op, tuple[int, list[Value]]], on: Target
) -> tuple[Estimate, Estimate]:
    trips, inside, before, stored = estimate.trips(state.loop), 0.0, 0.0, 0
    for op, (side, pieces) in found.items():
        share = sum(x.size for x in pieces if _is_early(state, x)) / op.args[side].size
        weights = op.args[1 - side].type.nbytes
        # A library packs the weights in each call.
        inside += share * (
            estimate.work([op], on) + weights * on.byte * estimate.is_library_call(op)
        ) + (share == 1) * on.library_call * estimate.is_library_call(op)
        before += share * estimate.work([op], on, trips)
        early = cone(state.loop.body.ops, [x for x in pieces if _is_early(state, x)])
        made = (x for each in (op, *early) for x in each.results if state.varies(x))
        stored += trips * max(x.type.nbytes for x in made)
    streamed = trips * sum(row.type.nbytes for _, row in (*state.loop.reads, *state.loop.writes))
    doubt = "it would store more than the loop does" if stored > max(streamed, 2**22) else None
    return Estimate(trips * inside), Estimate(
        before + stored * on.byte + on.hand_over, stored, doubt
    )


def _before(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if not loop.length or not loop.reads or not any(op.kind == "dot" for op in loop.body.ops):
        return None
    state = State(loop)
    found = {op: own for op in loop.body.ops if (own := _pieces(state, op))}
    if not found or not context.weigh(
        EARLY_PRODUCTS, loop, *_estimates(state, found, context.target_for(loop))
    ):
        return None
    new_loop = LoopBuilder(b, loop)
    new_loop.keep(loop.carries)
    rows = Batcher(b, loop.body.ops, loop.length, {row: array for array, row in loop.reads})
    for op, (side, pieces) in found.items():
        new_loop.env[op.result] = _split(new_loop, rows, state, op, side, pieces)
    results = new_loop.compute(loop.body.results)
    context.did(loop, "the products of its inputs are taken before it")
    context.rewrote(
        BEFORE, loop, f"products of inputs in each trip: {len(found)}", "as many in all"
    )
    exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
    return [*exits, *arrays]


def _split(
    new_loop: LoopBuilder, rows: Batcher, state: State, op: Op, side: int, pieces: list[Value]
) -> Value:
    outer, inner, summed = new_loop.outer, new_loop.body, op.params["dims"][0]
    weights, start, terms = rows.same(op.args[1 - side]), 0, []
    assert weights is not None
    for piece in pieces:
        own = weights
        if len(pieces) > 1:
            start, first = start + piece.shape[summed[side][0]], start
            own = outer.rows(weights, first, start, axis=summed[1 - side][0])
        if _is_early(state, piece):
            one = Builder()
            product = one.emit("dot", *[piece, own][:: -1 if side else 1], **op.params)
            stacked = Batcher(outer, one.ops, rows.count, Env({piece: rows.rows(piece)}))
            terms.append(new_loop.read(stacked.rows(product)))
        else:
            args = [*new_loop.compute([piece]), own]
            terms.append(inner.emit("dot", *args[:: -1 if side else 1], **op.params))
    return reduce(partial(inner.emit, "add"), terms)


PRODUCTS_BEFORE = Pass(
    "early products",
    "Takes the products of a loop's inputs as one product.",
    lambda region, context: each_loop(region, partial(_before, context)),
    (EARLY_PRODUCTS,),
)
