"""Putting loops in the form that the other rules expect: nothing in the body that does not vary."""

from functools import partial

from workbench.compiler.calculus.rules import F1, F4, F5, rule
from workbench.compiler.calculus.sides import Recurrence, Values
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.dataflow import dependents, inputs_of, may_fail
from workbench.compiler.ir.nodes import Loop, Region, Value
from workbench.compiler.ir.table import Cost, definition
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.rewrite import Context, Pass

HOISTED = rule(
    "invariant", "invariant code", "what no iteration changes is computed once, before the loop"
)


def _without_invariants(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if loop.length in (0, 1) and all(array.type.is_plain for array, _ in loop.writes):
        step = "it has no iterations" if loop.length == 0 else "its one iteration is inlined"
        context.did(loop, step, closed=True)
        return _skipped(context, b, loop) if loop.length == 0 else _inlined(context, b, loop)

    steady = [
        c for c in loop.carries[loop.length is None :] if c.next is c.entry or c.next is c.init
    ]
    moving = [carry for carry in loop.carries if carry not in steady]
    # A while loop may have no iterations, and then what could hang or raise is never run.
    risky = (
        x for op in loop.body.ops if loop.length is None and may_fail([op]) for x in op.results
    )
    sources = [*(c.entry for c in moving), *(row for _, row in loop.reads), *risky]
    varying = dependents(loop.body.ops, sources)
    invariant = [op for op in loop.body.ops if varying.isdisjoint(op.results)]
    rows = [row for _, row in loop.writes if row in varying or not row.type.is_plain]
    if not steady and not invariant and len(rows) == len(loop.writes):
        return None
    for carry in steady:
        context.rewrote(F1, loop, Recurrence(loop, [carry]), Values([carry.init], [carry.entry]))
    starts: Env = {carry.entry: carry.init for carry in steady}
    # A while loop may have no iterations, and then the program never computes what is hoisted.
    gated = {
        x: b.emit("gate", loop.args[0], starts.get(x, x))
        for x in inputs_of(invariant)
        if loop.length is None and x.type.is_float
    }
    copies = b.copy(invariant, starts | gated)
    outside = starts | {x: copies[x] for op in invariant for x in op.results}
    if worked := [op.results[0] for op in invariant if definition(op).cost is not Cost.FREE]:
        used = {
            *loop.body.results,
            *inputs_of([op for op in loop.body.ops if op.results and op.results[0] in varying]),
        }
        last = [x for x in worked if x in used] or worked[-1:]
        after = Values([copies[x] for x in last], last)
        context.rewrote(HOISTED, loop, "work that is the same in every iteration", after)
    new_loop = LoopBuilder(b, loop)
    new_loop.env |= outside
    new_loop.keep(moving)
    nexts = new_loop.compute([carry.next for carry in moving])
    exits, arrays = new_loop.finish(nexts, new_loop.compute(rows))
    found, stacked = dict(zip(moving, exits, strict=True)), dict(zip(rows, arrays, strict=True))
    return [
        *(found.get(carry, carry.init) for carry in loop.carries),
        *(
            stacked.get(x) or b.broadcast(outside.get(x, x), array.shape)
            for array, x in loop.writes
        ),
    ]


def _skipped(context: Context, b: Builder, loop: Loop) -> list[Value]:
    inits = [carry.init for carry in loop.carries]
    if inits:
        after = Values(inits, loop.body.params[: loop.carried])
        context.rewrote(F5, loop, Recurrence(loop, loop.carries, "exit"), after)
    return [*inits, *(b.full(array.type, 0) for array, _ in loop.writes)]


def _inlined(context: Context, b: Builder, loop: Loop) -> list[Value]:
    rows = [b.reshape(array, row.shape) for array, row in loop.reads]
    results = b.inline(loop.body, [*loop.args[: loop.carried], *rows])
    if loop.carries:
        after = Values(results[: loop.carried], loop.body.params[: loop.carried])
        context.rewrote(F4, loop, Recurrence(loop, loop.carries), after)
    return [*results[: loop.carried], *(b.stack([row]) for row in results[loop.carried :])]


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_without_invariants, context))


INVARIANTS = Pass("invariants", "Does loop-invariant code motion.", _run)
