"""Loop fission for the products in a loop's sweeps, which `transforms.fission` carries out.

A recurrent cell multiplies its input by fixed weights, which is one product before the loop. The
gradient of those weights is a sum over iterations of products, which is one product after it. Both
are decided on the sweeps, where a weight's gradient first exists, by the traffic of the weights.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain

from workbench.compiler.analysis.loop_variables import Role, State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone
from workbench.compiler.ir.nodes import Carry, Op, Value
from workbench.compiler.ir.table import definition, is_native
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.fission import Fission, summed_products
from workbench.compiler.rewrite import switch
from workbench.compiler.rewrite.records import Listener

PRODUCTS_BEFORE = Step("early products", "Takes the products of a loop's inputs as one product.")
PRODUCTS_AFTER = Step("late products", "Takes a sum of products over iterations as one product.")
BEFORE = rule("early-product", "product before the loop", "[x[i], h]·W = (X·W₁)[i] + h·W₂")
AFTER = rule("late-product", "product after the loop", "Σ a[i]ᵀ·b[i] = AᵀB")

#: For a product, the side that varies, and the pieces that it is joined from along its sum.
Pieces = dict[Op, tuple[int, list[Value]]]


class _Moved(Replacement):
    """Products that leave a recurrence."""

    keeps_loop = True

    @property
    @abstractmethod
    def estimates(self) -> tuple[Estimate, Estimate]:
        """Those of the products in the loop, and outside it."""

    def concerns(self) -> bool:
        has_products = any(op.kind == "dot" for op in self.loop.body.ops)
        return bool(self.loop.length and has_products and Fission(self.state).core)

    def baseline(self) -> Estimate:
        return self.estimates[0]

    def estimate(self) -> Estimate:
        return self.estimates[1]

    def _built(self, fission: Fission, b: Builder) -> list[Value]:
        """The trace has formulas for the user's variables, and a sweep's are not among them."""
        return fission.build(b, replace(self.context, listener=Listener()))


def _pieces(state: State, op: Op) -> tuple[int, list[Value]] | None:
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


def _with_products_split(b: Builder, state: State, found: Pieces) -> Fission:
    """A copy of the loop with a product for each piece, of which the early ones go ahead."""
    loop, ahead = state.loop, list[Value]()
    split = LoopBuilder(b, loop)
    split.keep(loop.carries)
    for op, (side, pieces) in found.items():
        (weights,), summed = split.compute([op.args[1 - side]]), op.params["dims"][0]
        outer, start, terms = split.body if weights.op in split.body.ops else b, 0, []
        for piece in pieces:
            own = weights
            if len(pieces) > 1:
                start, first = start + piece.shape[summed[side][0]], start
                own = outer.rows(weights, first, start, axis=summed[1 - side][0])
            factors = [*split.compute([piece]), own][:: -1 if side else 1]
            terms.append(split.body.emit("dot", *factors, **op.params))
            ahead += terms[-1:] * _is_early(state, piece)
        split.env[op.result] = reduce(partial(split.body.emit, "add"), terms)
    results = split.compute(loop.body.results)
    split.finish(results[: loop.carried], results[loop.carried :])
    return Fission(State(split.built()), ahead=ahead)


class ProductsBefore(_Moved):
    switch = switch(
        "products_before",
        "loop",
        "Multiply the inputs of all iterations by their weights before the loop.",
        prior=2,
    )
    step = PRODUCTS_BEFORE

    @cached_property
    def _found(self) -> Pieces:
        return {op: own for op in self.loop.body.ops if (own := _pieces(self.state, op))}

    def concerns(self) -> bool:
        return bool(self.loop.reads) and super().concerns() and bool(self._found)

    @cached_property
    def estimates(self) -> tuple[Estimate, Estimate]:
        state, found, on = self.state, self._found, self.on
        iterations, inside, before, stored = estimate.trip_count(state.loop), 0.0, 0.0, 0
        for op, (side, pieces) in found.items():
            share = sum(x.size for x in pieces if _is_early(state, x)) / op.args[side].size
            weights = op.args[1 - side].type.nbytes
            # A library packs the weights in each call.
            inside += share * (
                estimate.work([op], on) + weights * on.byte * estimate.is_library_call(op)
            ) + (share == 1) * on.library_call * estimate.is_library_call(op)
            before += share * estimate.work([op], on, iterations)
            early = cone(state.loop.body.ops, [x for x in pieces if _is_early(state, x)])
            made = (x for each in (op, *early) for x in each.results if state.varies(x))
            stored += iterations * max(x.type.nbytes for x in made)
        streamed = iterations * sum(
            row.type.nbytes for _, row in (*state.loop.reads, *state.loop.writes)
        )
        doubt = "it would store more than the loop does" if stored > max(streamed, 2**22) else None
        return Estimate(iterations * inside), Estimate(
            before + stored * on.byte + on.hand_over, stored, doubt
        )

    def build(self, b: Builder) -> Sequence[Value]:
        self.context.did(self.loop, "the products of its inputs are taken before it")
        before = f"products of inputs in each iteration: {len(self._found)}"
        self.context.rewrote(BEFORE, self.loop, before, "as many in all")
        return self._built(_with_products_split(b, self.state, self._found), b)


class ProductsAfter(_Moved):
    switch = switch(
        "products_after",
        "loop",
        "Stack the factors of a summed product, and multiply after the loop.",
    )
    step = PRODUCTS_AFTER

    @cached_property
    def _sums(self) -> dict[Carry, list[Op]]:
        """The products that each sum adds up."""
        sums = (carry for carry, role in self.state.roles.items() if role is Role.SUM)
        terms = {carry: summed_products(self.state, carry) for carry in sums}
        return {carry: [x.product for x in own] for carry, own in terms.items() if own}

    def concerns(self) -> bool:
        return super().concerns() and bool(self._sums)

    @cached_property
    def estimates(self) -> tuple[Estimate, Estimate]:
        state, on, products = self.state, self.on, list(chain(*self._sums.values()))
        stored = Fission(state, list(self._sums)).handed
        iterations = estimate.trip_count(state.loop)
        calls = sum(map(estimate.is_library_call, products)) * on.library_call
        inside = (
            estimate.work(products, on) + calls + sum(3 * x.result.size for x in products) * on.flop
        )
        # The other factors are computed again after the loop, for all its iterations at once.
        again = cone(state.loop.body.ops, [x for op in products for x in op.args], stop=stored)
        made = (
            x for op in again if not definition(op).moves for x in op.results if state.varies(x)
        )
        stacked = iterations * sum(x.type.nbytes for x in stored)
        stacked += iterations * max((x.type.nbytes for x in made), default=0)
        # A library packs both factors, and does not fill its registers with a thin one.
        read = iterations * sum(x.type.nbytes for op in products for x in op.args)
        after = estimate.work(products, on, iterations) + (stacked + read) * on.byte + on.hand_over
        streamed = iterations * sum(row.type.nbytes for _, row in state.loop.reads)
        doubt = (
            "it would store more than the loop reads" if stacked > max(streamed, 2**20) else None
        )
        return Estimate(iterations * inside), Estimate(after, stacked, doubt)

    def build(self, b: Builder) -> Sequence[Value]:
        self.context.did(self.loop, "the products that it sums are taken after it")
        before = f"products in each iteration: {sum(map(len, self._sums.values()))}"
        self.context.rewrote(AFTER, self.loop, before, "as many in all")
        return self._built(Fission(self.state, list(self._sums)), b)
