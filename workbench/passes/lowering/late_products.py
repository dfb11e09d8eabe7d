"""A sum over trips of products, such as a weight's gradient, is one product after the loop."""

from functools import partial
from typing import NamedTuple

from workbench.calculus.rules import rule
from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.cost.target import Target
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import cone, users
from workbench.ir.builder import Builder
from workbench.ir.nodes import Carry, Loop, Op, Value
from workbench.ir.table import definition
from workbench.loops.batching import Batcher
from workbench.loops.building import LoopBuilder, each_loop
from workbench.loops.classify import Role, State
from workbench.ops.shapes import shifted

LATE_PRODUCTS = switch(
    "products_after", "loop", "Stack the factors of a summed product, and multiply after the loop."
)
ONE_PRODUCT = rule("late-product", "product after the loop", "Σ a[i]ᵀ·b[i] = AᵀB")


class _Term(NamedTuple):
    """`value` is added to `carry`. It is `product`, rearranged by `views`."""

    carry: Carry
    value: Value
    views: list[Op]
    product: Op


def _terms(state: State) -> list[_Term]:
    body, found = state.loop.body, []
    used_by = users(body.ops)

    def is_private(x: Value) -> bool:
        return len(used_by[x]) == 1 and x not in body.results and state.varies(x)

    for carry in (c for c, role in state.roles.items() if role is Role.SUM):
        addends = [carry.next] if all(op.kind == "add" for op in state.chain(carry)) else []
        for value in addends:
            if (op := value.made_by("add")) and (value is carry.next or is_private(value)):
                addends += [x for x in op.args if x.shape == value.shape and is_private(x)]
                continue
            x, views = value, list[Op]()
            while (view := x.made_by("transpose", "reshape")) and is_private(view.args[0]):
                x, views = view.args[0], [view, *views]
            if (op := x.made_by("dot")) and all(map(state.varies, op.args)):
                found.append(_Term(carry, value, views, op))
    return found


def _stacked(state: State, terms: list[_Term]) -> list[Value]:
    """The factors that the loop has to store, since they are not among the arrays that it scans."""
    factors = dict.fromkeys(x for term in terms for x in term.product.args)
    return [x for x in factors if state.sources(x)]


def _estimates(state: State, terms: list[_Term], on: Target) -> tuple[Estimate, Estimate]:
    products, iterations = [term.product for term in terms], estimate.trips(state.loop)
    calls = sum(map(estimate.is_library_call, products)) * on.library_call
    inside = (
        estimate.work(products, on) + calls + sum(3 * x.result.size for x in products) * on.flop
    )
    stored = _stacked(state, terms)
    # The other factors are computed again after the loop, for all its iterations at once.
    again = cone(state.loop.body.ops, [x for op in products for x in op.args], stop=stored)
    made = (x for op in again if not definition(op).moves for x in op.results if state.varies(x))
    stacked = iterations * sum(x.type.nbytes for x in stored)
    stacked += iterations * max((x.type.nbytes for x in made), default=0)
    # A library packs both factors, and does not fill its registers with a thin one.
    read = iterations * sum(x.type.nbytes for op in products for x in op.args)
    after = estimate.work(products, on, iterations) + (stacked + read) * on.byte + on.hand_over
    streamed = iterations * sum(row.type.nbytes for _, row in state.loop.reads)
    doubt = "it would store more than the loop reads" if stacked > max(streamed, 2**20) else None
    return Estimate(iterations * inside), Estimate(after, stacked, doubt)


def _after(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if not loop.length or not any(op.kind == "dot" for op in loop.body.ops):
        return None
    terms = _terms(state := State(loop))
    if not terms or not context.weigh(
        LATE_PRODUCTS, loop, *_estimates(state, terms, context.target_for(loop))
    ):
        return None
    new_loop, stored = LoopBuilder(b, loop), _stacked(state, terms)
    new_loop.keep(loop.carries)
    new_loop.env |= {term.value: new_loop.body.full(term.value.type, 0) for term in terms}
    results = new_loop.compute([*loop.body.results, *stored])
    exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
    stacks = {row: array for array, row in loop.reads}
    stacks |= zip(stored, arrays[len(loop.writes) :], strict=True)
    batcher, totals = (
        Batcher(b, loop.body.ops, loop.length, stacks),
        dict(zip(loop.carries, exits, strict=True)),
    )
    for carry, value, views, product in terms:
        summed, batch = ([shifted(axes) for axes in pair] for pair in product.params["dims"])
        dims = tuple((0, *axes) for axes in summed), tuple(batch)
        total = b.emit("dot", *map(batcher.rows, product.args), dims=dims, exact=True)
        totals[carry] = b.emit("add", totals[carry], b.copy(views, {product.result: total})[value])
    context.did(loop, "the products that it sums are taken after it")
    context.rewrote(ONE_PRODUCT, loop, f"products in each trip: {len(terms)}", "as many in all")
    return [*totals.values(), *arrays[: len(loop.writes)]]


PRODUCTS_AFTER = Pass(
    "late products",
    "Takes a sum of products over trips as one product.",
    lambda region, context: each_loop(region, partial(_after, context)),
    (LATE_PRODUCTS,),
)
