"""A while loop whose trip count follows from constants, as a scan.

If one flag chooses between two counts, the extra iterations come first, in a branch. A Runge-Kutta
step is such a loop: it skips its first stage when the last step has left that behind.
"""

from collections.abc import Sequence
from functools import partial

from workbench.compiler.analysis.trip_counts import Counts, counts_of
from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Region, Value
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.passes.loops.transforms.rows import (
    as_stack,
    folding_rows,
    rows_of,
    stacked_axis,
)
from workbench.compiler.rewrite import Context, Pass

COUNTED = rule("counted", "known trip count", "a while loop that constants end is a for loop")
_MOST_PEELED = 2


def _counted(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    counts = counts_of(loop) if loop.length is None else None
    if counts is None or max(counts.by_flag) > (length := min(counts.by_flag)) + _MOST_PEELED:
        return None
    new_loop, carries = LoopBuilder(b, loop), loop.carries[1:]
    starts = _peeled(b, loop, counts)[1:]
    new_loop.env[loop.carries[0].entry] = constant(True, BOOL)
    for carry, start in zip(carries, starts, strict=True):
        new_loop.env[carry.entry] = new_loop.carry(start, carry.entry.name)
    exits, _ = new_loop.finish(new_loop.compute([c.next for c in carries]), length=length)
    context.rewrote(COUNTED, loop, "a loop that ends by a test", f"one of {length} iterations")
    context.did(
        loop, f"it always has {' or '.join(map(str, sorted({*counts.by_flag})))} iterations"
    )
    return [constant(False, BOOL), *exits]


def _peeled(b: Builder, loop: Loop, counts: Counts) -> list[Value]:
    """The state after the iterations that only one value of the flag has."""
    inits = {carry.entry: as_stack(b, carry.init) for carry in loop.carries}
    arms, states = [b.nested(), b.nested()], []
    for arm, count, known in zip(arms, counts.by_flag, counts.starts, strict=True):
        env: Env = {counts.flag: constant(arm is arms[1], BOOL)} if counts.flag else {}
        state = list((inits | known).values())
        for _ in range(count - min(counts.by_flag)):
            env = arm.copy(
                loop.body.ops, env | dict(zip(loop.body.params, state, strict=True)), folding_rows
            )
            state = [env.get(x, x) for x in loop.body.results]
        states.append(state)
    if counts.flag is None:
        return states[0]
    return _merged(b, counts.flag, arms, states, loop)


def _merged(
    b: Builder, flag: Value, arms: Sequence[Builder], states: Sequence[list[Value]], loop: Loop
) -> list[Value]:
    """Phi nodes only where the states differ, so that constants and rows of zeros stay known."""
    phis: dict[tuple[Value, ...], Value] = {}

    def phi(*own: Value) -> Value:
        if own[0] is own[1]:
            return own[0]
        if (number := uniform(own[0])) is not None and number == uniform(own[1]):
            return b.full(own[0].type, number)
        return phis.setdefault(own, own[0].fresh())

    parts: list[tuple[list[Value], int | None]] = []
    for own in zip(*states, strict=True):
        axis = next((k for k in map(stacked_axis, own) if k is not None), None)
        if axis is None or own[0] is own[1]:
            parts.append(([phi(*own)], None))
            continue
        rows = (rows_of(arm, x, axis) for arm, x in zip(arms, own, strict=True))
        parts.append((list(map(phi, *rows)), axis))
    regions = [arm.finish([], [own[k] for own in phis]) for k, arm in enumerate(arms)]
    branch = Branch(args=[flag], results=list(phis.values()), regions=regions, source=loop.source)
    found = dict(zip(phis.values(), b.append(branch), strict=True))
    whole = (([found.get(x, x) for x in rows], axis) for rows, axis in parts)
    return [rows[0] if axis is None else b.stack(rows, axis) for rows, axis in whole]


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_counted, context))


COUNTING = Pass("trip counts", "Turns while loops with known trip counts into scans.", _run)
