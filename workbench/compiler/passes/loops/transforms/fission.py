"""Doing some of a loop's work for all its iterations at once, and leaving a loop for the rest."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from workbench.compiler.analysis.loop_variables import Role, State
from workbench.compiler.calculus.rules import C6, C7, C8, F4, F5, rule
from workbench.compiler.calculus.sides import Recurrence, Stacked, Values
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, inputs_of, needs
from workbench.compiler.ir.nodes import Carry, Op, Value
from workbench.compiler.ir.ops.shapes import shifted
from workbench.compiler.ir.table import identity_of, reduction_by
from workbench.compiler.passes.loops.transforms.batching import Batcher
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.rewrite import Context

MAPPED = rule("map", "map", "n times y[i] = f(x[i]) gives y = f(x)")
FISSION = rule("fission", "loop fission", "a loop's independent parts can run one after another")

_MOST_TERMS = 256


class Fission(NamedTuple):
    """What leaves a loop: some `reductions` and stacked `rows`, and the values needed `ahead`."""

    state: State
    reductions: Sequence[Carry] = ()
    rows: Sequence[Value] = ()
    ahead: Sequence[Value] = ()

    @property
    def core(self) -> list[Carry]:
        """The recurrences, which keep it a loop."""
        return [carry for carry, role in self.state.roles.items() if role is Role.SEQUENTIAL]

    @property
    def after(self) -> list[Op]:
        """The operations that are done after the loop, or in place of it."""
        body = self.state.loop.body.ops
        in_core = needs(body, [carry.next for carry in self.core])
        return cone(body, [*(carry.next for carry in self.reductions), *self.rows], stop=in_core)

    @property
    def handed(self) -> list[Value]:
        """What the loop stacks for them."""
        own = {carry.entry for carry in self.reductions}
        wanted = inputs_of(self.after, self.rows)
        return [x for x in wanted if not self.state.is_parallel(x) and x not in own]

    def build(self, b: Builder, context: Context) -> list[Value]:
        state, loop = self.state, self.state.loop
        batcher = batched_over_iterations(b, state)
        if self.core:
            found = self._core_loop(b, batcher, context)
        else:
            found = {c.exit: _parallel_exit(context, b, state, batcher, c) for c in state.parallel}
            context.did(loop, "vectorised", closed=True)
        found |= {c.exit: _reduced(context, b, state, batcher, c) for c in self.reductions}
        for array, row in loop.writes:
            if row in self.rows:
                found[array] = batcher.rows(row)
                context.rewrote(MAPPED, loop, Stacked(loop, array), Values([found[array]], [array]))
        return [found[result] for result in loop.results]

    def _core_loop(self, b: Builder, batcher: Batcher, context: Context) -> dict[Value, Value]:
        loop, handed = self.state.loop, self.handed
        carries = [carry for carry in loop.carries if carry not in self.reductions]
        rows = [row for _, row in loop.writes if row not in self.rows]
        new_loop = LoopBuilder(b, loop)
        new_loop.keep(carries)
        new_loop.env |= {x: new_loop.read(batcher.rows(x), x.name) for x in self.ahead}
        exits, arrays = new_loop.finish(
            new_loop.compute([c.next for c in carries]), new_loop.compute([*rows, *handed])
        )
        stacked = dict(zip([*rows, *handed], arrays, strict=True))
        batcher.stacked |= stacked
        left = new_loop.built()
        kept = [left.carries[carries.index(carry)] for carry in self.core]
        before = Recurrence(loop, self.core, also=self.reductions)
        context.rewrote(FISSION, loop, before, Recurrence(left, kept))
        context.did(
            loop, "the work that no later iteration needs is done for all iterations at once"
        )
        found = dict(zip((carry.exit for carry in carries), exits, strict=True))
        return found | {array: stacked[row] for array, row in loop.writes if row in rows}


class Term(NamedTuple):
    """A term of a sum, which is `product` rearranged by `views`."""

    value: Value
    views: list[Op]
    product: Op


def summed_products(state: State, carry: Carry) -> list[Term]:
    """The terms of a sum, if each is a product of two factors that vary; or else none."""
    if not all(op.kind == "add" for op in state.chain(carry)):
        return []
    addends, found = [carry.next], []
    for value in addends:
        if value.shape != carry.entry.shape or len(addends) > _MOST_TERMS:
            return []
        if (op := value.made_by("add")) and state.varies(value):
            addends += [x for x in op.args if x is not carry.entry]
            continue
        x, views = value, list[Op]()
        while view := x.made_by("transpose", "reshape"):
            x, views = view.args[0], [view, *views]
        if not (op := x.made_by("dot")) or not all(map(state.varies, op.args)):
            return []
        found.append(Term(value, views, op))
    return found


def _in_one_product(b: Builder, batcher: Batcher, term: Term) -> Value:
    """The sum of a term over all iterations, with no stack of its products."""
    value, views, product = term
    summed, batch = ([shifted(axes) for axes in pair] for pair in product.params["dims"])
    dims = tuple((0, *axes) for axes in summed), tuple(batch)
    total = b.emit("dot", *map(batcher.rows, product.args), dims=dims, exact=True)
    return b.copy(views, {product.result: total})[value]


def batched_over_iterations(b: Builder, state: State) -> Batcher:
    """The part of a loop's body that depends on no recurrence, for all iterations at once."""
    loop, iterations = state.loop, state.loop.length or 0
    batcher = Batcher(b, loop.body.ops, iterations, {row: array for array, row in loop.reads})
    for carry in state.parallel:
        if state.roles[carry] is Role.COUNTER:
            done = b.emit("iota", size=iterations, dtype=carry.init.dtype)
            done = b.emit("sub", iterations - 1, done) if loop.reverse else done
            batcher.stacked[carry.entry] = _counted(b, state, carry, done)
        else:
            first, later = b.stack([carry.init]), batcher.rows(carry.next)
            parts = (
                (b.rows(later, 1, iterations), first)
                if loop.reverse
                else (first, b.rows(later, 0, iterations - 1))
            )
            batcher.stacked[carry.entry] = b.emit("concat", *parts, axis=0)
    return batcher


def _counted(b: Builder, state: State, carry: Carry, done: Value) -> Value:
    """A counter after each number of iterations in `done`."""
    step = state.step_of(carry)
    assert step is not None and carry.next.op is not None
    shape = (*done.shape, *carry.init.shape)
    done = b.reshape(done, (*done.shape, *(1 for _ in carry.init.shape)))
    moved = b.emit("mul", b.broadcast(done, shape), b.broadcast(step, shape))
    return b.emit(carry.next.op.kind, b.broadcast(carry.init, shape), moved)


def _parallel_exit(
    context: Context, b: Builder, state: State, batcher: Batcher, carry: Carry
) -> Value:
    loop, iterations = state.loop, state.loop.length or 0
    if state.roles[carry] is Role.COUNTER:
        found, last = (
            C6,
            _counted(b, state, carry, b.full(carry.init.type.with_shape(()), iterations)),
        )
    else:
        found, last = F4, b.row(batcher.rows(carry.next), 0 if loop.reverse else iterations - 1)
    context.rewrote(found, loop, Recurrence(loop, [carry]), Values([last], [carry.entry]))
    return last


def _reduced(context: Context, b: Builder, state: State, batcher: Batcher, carry: Carry) -> Value:
    loop, role = state.loop, state.roles[carry]
    if role is Role.EXP_PRODUCT:
        sums = [b.emit("sum", batcher.rows(u), axes=(0,)) for u in state.exponents(carry) or []]
        result = b.emit("times_exp", carry.init, reduce(partial(b.emit, "add"), sums))
    elif role is Role.SCATTER:
        result = carry.init
        for op in state.chain(carry):
            (result,) = trace_into(b, _add_rows, [result, *map(batcher.rows, op.args[1:])])
    elif role is Role.SUM and (terms := summed_products(state, carry)):
        totals = (_in_one_product(b, batcher, term) for term in terms)
        result = reduce(partial(b.emit, "add"), totals, carry.init)
    else:
        # A reduction's term is its step from the identity, which also takes it through branches.
        kind = state.extreme(carry) if role is Role.EXTREME else "add"
        assert kind is not None
        batcher.plain[carry.entry] = b.full(carry.entry.type, identity_of(kind, carry.entry.dtype))
        total = b.emit(reduction_by(kind), batcher.rows(carry.next), axes=(0,))
        result = b.emit(kind, carry.init, total)
    closed = Values([result], [carry.entry])
    context.rewrote(C8 if role is Role.EXP_PRODUCT else C7, loop, Recurrence(loop, [carry]), closed)
    context.rewrote(F5, loop, Recurrence(loop, [carry], "exit"), closed)
    return result


def _add_rows(array: Any, indices: Any, rows: Any) -> list[Any]:
    return [array.at[indices[:, 0]].add(rows, mode="drop", wrap_negative_indices=False)]
