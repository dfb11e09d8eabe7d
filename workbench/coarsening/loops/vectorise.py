"""Vectorising maps and reductions, and splitting them off a loop that has a recurrence too."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import sympy

from workbench.calculus.forms import Below, Definition, Element, LoopEntry, SumOver
from workbench.calculus.render import symbol
from workbench.calculus.rules import C6, C7, C8, F4, rule
from workbench.coarsening import cost
from workbench.coarsening.loops import notation
from workbench.coarsening.loops.classify import REDUCTIONS, Role, State
from workbench.coarsening.loops.draft import Draft, each_loop
from workbench.coarsening.loops.spread import Spread
from workbench.frontend.jaxprs import trace_into
from workbench.ir.analysis import cone, inputs_of, may_not_end, needs, operands
from workbench.ir.builder import Builder
from workbench.ir.nodes import Branch, Carry, Loop, Op, Region, Value
from workbench.ir.ops import identity_of
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

VECTORISE = switch("vectorise", "loop", "Do the trips of a map or a reduction all at once.")
PRECOMPUTE = switch(
    "precompute", "loop", "Before a recurrence, do at once what does not depend on it."
)
POSTPONE = switch("postpone", "loop", "After a recurrence, do at once what it does not depend on.")

MAPPED = rule("map", "map", "n times y[i] = f(x[i]) gives y = f(x)")
FISSION = rule("fission", "loop fission", "a loop's independent parts can run one after another")

#: With fewer, what scalar calls save does not repay starting XLA's threads.
_MANY_TRIPS = 10_000

_GATHERS = {"max": "amax", "min": "amin", "and": "all", "or": "any"}


def spread_over_trips(b: Builder, state: State) -> Spread:
    """The body of a loop for all trips at once, as far as it does not depend on a recurrence."""
    loop, trips = state.loop, state.loop.length or 0
    spread = Spread(b, loop.body.ops, trips, {row: array for array, row in loop.reads})
    for carry in state.parallel:
        if state.roles[carry] is Role.COUNTER:
            done = b.emit("iota", size=trips, dtype=carry.init.dtype)
            done = b.emit("sub", trips - 1, done) if loop.reverse else done
            spread.stacked[carry.entry] = _counted(b, state, carry, done)
        else:
            first, later = b.stack([carry.init]), spread.rows(carry.next)
            parts = (
                (b.rows(later, 1, trips), first)
                if loop.reverse
                else (first, b.rows(later, 0, trips - 1))
            )
            spread.stacked[carry.entry] = b.emit("concat", *parts, axis=0)
    return spread


def _counted(b: Builder, state: State, carry: Carry, done: Value) -> Value:
    """A counter after each number of trips in `done`."""
    step = state.step_of(carry)
    assert step is not None and carry.next.op is not None
    shape = (*done.shape, *carry.init.shape)
    done = b.reshape(done, (*done.shape, *(1 for _ in carry.init.shape)))
    moved = b.emit("mul", b.broadcast(done, shape), b.broadcast(step, shape))
    return b.emit(carry.next.op.kind, b.broadcast(carry.init, shape), moved)


def _objection(ops: Sequence[Op], state: State, context: Context) -> str | None:
    trips = state.loop.length or 0
    nested = [inner for op in ops for region in op.regions for inner in region.walk()]
    varying = [result for op in (*ops, *nested) if op.kind != "broadcast" for result in op.results]
    # Under vmap, a branch gives each row its own copy of all that its arms read.
    varying += [value for op in ops if isinstance(op, Branch) for value in operands(op)]
    largest = max((value.type.nbytes for value in varying), default=0)
    if trips * largest > context.settings.memory_limit / 4:
        return f"all trips at once would need arrays of {trips * largest / 2**20:,.0f} MiB"
    if context.is_brief:
        return "the gradient takes a few microseconds, less than XLA would to start its threads"
    if may_not_end(ops):
        return "it holds a while loop, and every trip would wait for the slowest"
    on = cost.machine(context.backend)
    arms = [cost.work(arm.ops, on) for op in ops if isinstance(op, Branch) for arm in op.regions]
    if sum(arms) > 10 * on.launch:
        return "it holds a costly branch, and every trip would take both arms"
    return None


def _vectorised(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    state = State(loop)
    context.loop(loop).state |= {c.entry.name or "?": role.value for c, role in state.roles.items()}
    if loop.length is None or loop.length < 2:
        return None
    body = loop.body.ops
    if may_not_end(op for op in loop.body.walk() if isinstance(op, Branch)):
        context.decline(VECTORISE, loop, "every trip would enter a while loop that a branch guards")
        return None
    reductions = [carry for carry in loop.carries if state.roles[carry] in REDUCTIONS]
    core = [carry for carry in loop.carries if state.roles[carry] is Role.SEQUENTIAL]
    rows = [row for _, row in loop.writes]
    if not all(row.type.is_plain for row in rows):
        return None

    free = [c for c in reductions if state.is_parallel(c.next, but=c)]
    free_rows = [row for row in rows if state.is_parallel(row)]
    moved = [*(carry.next for carry in free), *free_rows]
    if (moved or not core) and not context.approve(
        VECTORISE, loop, _objection(cone(body, moved), state, context)
    ):
        return None

    in_core = needs(body, [carry.next for carry in core])
    later = [
        *(c.next for c in reductions if c not in free),
        *(r for r in rows if r not in free_rows),
    ]
    if _worth_moving(POSTPONE, cone(body, later, stop=in_core), state, context):
        free, free_rows = reductions, rows
    remaining = [carry for carry in loop.carries if carry not in free]
    remaining_rows = [row for row in rows if row not in free_rows]
    ahead: list[Value] = []
    if core:
        sequential = cone(
            body, [*(c.next for c in remaining if c not in state.parallel), *remaining_rows]
        )
        early = [op for op in sequential if all(map(state.is_parallel, op.results))]
        if _worth_moving(PRECOMPUTE, early, state, context):
            made = {result for op in early for result in op.results if state.varies(result)}
            ahead = [
                x for x in inputs_of([op for op in sequential if op not in early]) if x in made
            ]
    worked = cone(body, [*(carry.next for carry in free), *free_rows], stop=in_core)
    if core and not ahead and not worked:
        return None

    spread = spread_over_trips(b, state)
    found: dict[Value, Value] = {}
    if core:
        found |= _core_loop(
            b, state, spread, remaining, remaining_rows, ahead, inputs_of(worked, free_rows)
        )
        context.rewrote(
            FISSION, loop, notation.recurrence(loop, loop.carries), notation.recurrence(loop, core)
        )
        context.did(loop, "the work outside its recurrence is split off and vectorised")
    else:
        found |= {
            carry.exit: _parallel_exit(context, b, state, spread, carry) for carry in state.parallel
        }
        context.loop(loop).closed = True
        context.did(loop, "vectorised")
    found |= {carry.exit: _reduced(context, b, state, spread, carry) for carry in free}
    for array, row in loop.writes:
        if row in free_rows:
            found[array] = spread.rows(row)
            each = Definition(Element(symbol(row), notation.INDEX), notation.in_body(loop, row))
            context.rewrote(MAPPED, loop, each, f"one array of {loop.length} rows")
    return [found[result] for result in loop.results]


def _worth_moving(decision: Any, ops: Sequence[Op], state: State, context: Context) -> bool:
    """Moving work out of a recurrence costs a round trip through memory, which only some repays."""
    if not any(map(cost.is_slow, ops)):
        return False
    objection = _objection(ops, state, context)
    if objection is None and context.backend == "cpu":
        dots = any(op.kind == "dot" and cost.multiply_adds(op) >= 256 for op in ops)
        calls = any(cost.is_transcendental(op) and op.result.size < 8 for op in ops)
        is_fused = cost.machine(context.backend).fuses_loops
        pays = dots or (calls and (cost.trips(state.loop) >= _MANY_TRIPS or not is_fused))
        objection = None if pays else "on a CPU, that work is as quick inside the loop"
    return context.approve(decision, state.loop, objection)


def _core_loop(
    b: Builder,
    state: State,
    spread: Spread,
    carries: list[Carry],
    rows: list[Value],
    ahead: list[Value],
    wanted: list[Value],
) -> dict[Value, Value]:
    """The loop that is left. It reads the values `ahead`, and stacks those `wanted` after it."""
    loop = state.loop
    draft = Draft(b, loop)
    draft.keep(carries)
    draft.env |= {value: draft.read(spread.rows(value), value.name) for value in ahead}
    own = {carry.entry for carry in loop.carries if carry not in carries}
    handed = [x for x in wanted if not state.is_parallel(x) and x not in own]
    exits, arrays = draft.finish(
        draft.compute([c.next for c in carries]), draft.compute([*rows, *handed])
    )
    stacked = dict(zip([*rows, *handed], arrays, strict=True))
    spread.stacked |= stacked
    found = dict(zip((carry.exit for carry in carries), exits, strict=True))
    return found | {array: stacked[row] for array, row in loop.writes if row in rows}


def _parallel_exit(
    context: Context, b: Builder, state: State, spread: Spread, carry: Carry
) -> Value:
    loop, trips = state.loop, state.loop.length or 0
    if state.roles[carry] is Role.COUNTER:
        step = state.step_of(carry)
        assert step is not None
        moved = sympy.Mul(notation.INDEX, symbol(step), evaluate=False)
        moved = sympy.Mul(-1, moved, evaluate=False) if carry.next.made_by("sub") else moved
        closed = Definition(
            symbol(carry.entry), sympy.Add(symbol(carry.init), moved, evaluate=False)
        )
        context.rewrote(C6, loop, notation.recurrence(loop, [carry]), closed)
        return _counted(b, state, carry, b.full(carry.init.type.with_shape(()), trips))
    entry = LoopEntry(symbol(carry.init), notation.in_body(loop, carry.next))
    context.rewrote(
        F4, loop, entry, "the initial value, then the rows of the next value shifted by one"
    )
    return b.row(spread.rows(carry.next), 0 if loop.reverse else trips - 1)


def _reduced(context: Context, b: Builder, state: State, spread: Spread, carry: Carry) -> Value:
    loop, role = state.loop, state.roles[carry]
    over, start = Below(notation.INDEX, notation.count(loop)), symbol(carry.init)
    before = notation.recurrence(loop, [carry])
    if role is Role.EXP_PRODUCT:
        exponents = state.exponents(carry) or []
        sums = [b.emit("sum", spread.rows(u), axes=(0,)) for u in exponents]
        terms = (SumOver(over, notation.in_body(loop, u)) for u in exponents)
        closed = sympy.Mul(
            start, sympy.exp(sympy.Add(*terms, evaluate=False), evaluate=False), evaluate=False
        )
        result = b.emit("times_exp", carry.init, reduce(partial(b.emit, "add"), sums))
    elif role is Role.SCATTER:
        result, closed = carry.init, "one indexed sum"
        for op in state.chain(carry):
            (result,) = trace_into(b, _add_rows, [result, *map(spread.rows, op.args[1:])])
    else:
        # A reduction's term is its step from the identity, which also takes it through branches.
        kind = state.extreme(carry) if role is Role.EXTREME else "add"
        assert kind is not None
        spread.plain[carry.entry] = b.full(carry.entry.type, identity_of(kind, carry.entry.dtype))
        total = b.emit(_GATHERS.get(kind, "sum"), spread.rows(carry.next), axes=(0,))
        result = b.emit(kind, carry.init, total)
        term = notation.in_body(loop, carry.next, {carry.entry: sympy.S.Zero})
        closed = (
            sympy.Add(start, SumOver(over, term), evaluate=False)
            if kind == "add"
            else f"one {_GATHERS[kind]}"
        )
    context.rewrote(C8 if role is Role.EXP_PRODUCT else C7, loop, before, closed)
    if not isinstance(closed, str):
        notation.record_exit(context, loop, [carry], closed)
    return result


def _add_rows(array: Any, indices: Any, rows: Any) -> list[Any]:
    return [array.at[indices[:, 0]].add(rows, mode="drop", wrap_negative_indices=False)]


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_vectorised, context))


VECTORISATION = Pass(
    "vectorise",
    "Does maps and reductions all at once, and splits them off recurrences.",
    _run,
    (VECTORISE, PRECOMPUTE, POSTPONE),
)
