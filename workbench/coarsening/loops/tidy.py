"""Putting loops in the form that the other rules expect: nothing in the body that does not vary."""

from functools import partial

import sympy

from workbench.calculus.forms import Definition, LoopEntry
from workbench.calculus.render import Spelled, symbol
from workbench.calculus.rules import F1, F4, F5, rule
from workbench.coarsening.loops import notation
from workbench.coarsening.loops.draft import Draft, each_loop
from workbench.ir.analysis import dependents, inputs_of
from workbench.ir.builder import Builder, Env
from workbench.ir.nodes import Loop, Region, Value
from workbench.passes import Context, Pass

HOISTED = rule(
    "invariant", "invariant code", "what no trip changes is computed once, before the loop"
)


def _tidied(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    record = context.loop(loop)
    if loop.length in (0, 1) and all(array.type.is_plain for array, _ in loop.writes):
        record.closed = True
        context.did(loop, "it has no trips" if loop.length == 0 else "its one trip is inlined")
        return _skipped(context, b, loop) if loop.length == 0 else _inlined(context, b, loop)

    steady = [
        c for c in loop.carries[loop.length is None :] if c.next is c.entry or c.next is c.init
    ]
    moving = [carry for carry in loop.carries if carry not in steady]
    varying = dependents(
        loop.body.ops, [*(c.entry for c in moving), *(row for _, row in loop.reads)]
    )
    invariant = [op for op in loop.body.ops if varying.isdisjoint(op.results)]
    if not steady and not invariant:
        return None
    for carry in steady:
        start = symbol(carry.init)
        context.rewrote(F1, loop, Definition(symbol(carry.entry), LoopEntry(start, start)), start)
    starts: Env = {carry.entry: carry.init for carry in steady}
    # A while loop may have no trips, and then the program never computes what is hoisted.
    gated = {
        x: b.emit("gate", loop.args[0], starts.get(x, x))
        for x in inputs_of(invariant)
        if loop.length is None and x.type.is_float
    }
    copies = b.copy(invariant, starts | gated)
    outside = starts | {x: copies[x] for op in invariant for x in op.results}
    if worked := [
        op.results[0] for op in invariant if op.kind not in ("slice", "reshape", "broadcast")
    ]:
        hoisted = Spelled.out(worked[-1])
        context.rewrote(HOISTED, loop, "invariant work in each trip", hoisted)
    draft = Draft(b, loop)
    draft.env |= outside
    draft.keep(moving)
    nexts = draft.compute([carry.next for carry in moving])
    exits, arrays = draft.finish(nexts, draft.compute([row for _, row in loop.writes]))
    found = dict(zip(moving, exits, strict=True))
    return [*(found.get(carry, carry.init) for carry in loop.carries), *arrays]


def _skipped(context: Context, b: Builder, loop: Loop) -> list[Value]:
    inits = [carry.init for carry in loop.carries]
    if inits:
        start = notation.together([symbol(init) for init in inits])
        context.rewrote(F5, loop, notation.recurrence(loop, loop.carries), start)
    return [*inits, *(b.full(array.type, 0) for array, _ in loop.writes)]


def _inlined(context: Context, b: Builder, loop: Loop) -> list[Value]:
    rows = [b.reshape(array, row.shape) for array, row in loop.reads]
    results = b.inline(loop.body, [*loop.args[: loop.carried], *rows])
    if loop.carries:
        after = sympy.Tuple(*map(Spelled.out, results[: loop.carried]))
        context.rewrote(F4, loop, notation.recurrence(loop, loop.carries), after)
    return [*results[: loop.carried], *(b.stack([row]) for row in results[loop.carried :])]


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_tidied, context))


TIDY = Pass("invariants", "Moves what does not vary out of loops.", _run)
