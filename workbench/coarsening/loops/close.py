"""Replacing recurrences by their closed forms, each checked at run time against its loop."""

from collections.abc import Sequence
from dataclasses import replace

import sympy

from workbench.calculus.forms import Definition, TripsBefore
from workbench.calculus.render import symbol
from workbench.calculus.rules import rule
from workbench.coarsening import cost
from workbench.coarsening.loops import notation
from workbench.coarsening.loops.classify import State
from workbench.coarsening.loops.closed_forms import closed_cost, closed_form
from workbench.coarsening.loops.draft import copy_of, is_open
from workbench.coarsening.loops.exits import Stepping, counted, stepping_of
from workbench.coarsening.loops.fallback import recomputed
from workbench.coarsening.loops.recurrences import Recurrence, recurrences
from workbench.ir.analysis import mark_activity
from workbench.ir.builder import Builder, rewritten
from workbench.ir.constants import constant
from workbench.ir.nodes import INDEX, Branch, Loop, Op, Region, Shape, Value
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

CLOSE = switch("close", "loop", "Replace an affine or power recurrence by its closed form.")
EARLY_EXIT = rule(
    "early-exit", "early exit", "a step taken only while c holds is taken n = Σ c times"
)

_WIDEST = 2048


def _objection(found: Recurrence, stepping: Stepping, context: Context) -> str | None:
    loop, on = stepping.loop, cost.machine(context.backend)
    # The loop would be coarsened too, which about halves the time that JAX takes for it.
    looped = 0.6 * cost.loop_gradient(found.ops, cost.trips(loop), on)
    closed = closed_cost(found, loop.length, on)
    if closed > looped:
        return (
            f"the closed form of s → {found.kind.value}, of size {found.width}, would take about "
            f"{closed / 1000:,.0f} µs against {looped / 1000:,.0f} µs for the loop"
        )
    return None


def _count_shape(found: Sequence[Recurrence], stepping: Stepping) -> Shape | None:
    """The shape of the trip count, if the tests vary along the lanes of the recurrences alone."""
    views = {tuple((k, n) for k, n in enumerate(view) if n > 1) for view in stepping.views} - {()}
    if not views or not found:
        return ()
    if len(views) > 1 or len({(each.lanes.axes, each.lanes.shape) for each in found}) > 1:
        return None
    sizes, lanes = dict(views.pop()), found[0].lanes
    return (
        tuple(sizes.get(axis, 1) for axis in lanes.axes)
        if sizes.keys() <= set(lanes.axes)
        else None
    )


def _closed(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if loop.length == 0 or not any(carry.entry.active for carry in loop.carries):
        return None
    stepping = stepping_of(loop)
    state = State(stepping.step)
    found, reasons = recurrences(state, stepping.is_counted)
    frozen = {stepping.loop.carries.index(carry) for carry in stepping.frozen}
    if stepping.tests and any(
        state.carries.index(c) not in frozen for each in found for c in each.carries
    ):
        reasons.append("part of the state goes on changing after the rest has stopped")
    if stepping.is_counted and any(carry.entry.active for carry in state.parallel):
        reasons.append("it keeps a value from its last trip, which is not known in advance")
    shape = _count_shape(found, stepping)
    if shape is None:
        reasons.append("its elements stop at different trips, but are coupled")
    if stepping.tests and reasons:
        # As a recurrence whose ratio is 1 in the skipped trips, it may still have a closed form.
        stepping, shape, state = Stepping(loop, loop, [], [], []), (), State(loop)
        found, _ = recurrences(state, stepping.is_counted)
    reasons += [
        f"a matrix of {each.width} columns is too large" for each in found if each.width > _WIDEST
    ]
    found = [each for each in found if each.width <= _WIDEST]
    found = [
        each for each in found if context.approve(CLOSE, loop, _objection(each, stepping, context))
    ]
    closing = {state.carries.index(carry) for each in found for carry in each.carries}
    left = [c for k, c in enumerate(loop.carries) if c.entry.active and k not in closing]
    if reasons and left:
        context.decline(CLOSE, loop, "; ".join(reasons))
    if not found or (stepping.is_counted and left):
        return None

    n, trips = notation.count(loop), constant(loop.length or 0, INDEX)
    if stepping.is_counted:
        n, trips = sympy.Symbol("n"), counted(b, stepping, shape or ())
        _record_count(context, stepping)
    results = copy_of(b, loop)
    for each in found:
        positions = [state.carries.index(carry) for carry in each.carries]
        closed = closed_form(b, state, each, trips, n)
        context.rewrote(
            closed.rule, loop, notation.recurrence(state.loop, each.carries, n), closed.formula
        )
        notation.record_exit(context, loop, each.carries, closed.formula)
        names = [carry.entry.name or "?" for carry in each.carries]
        context.loop(loop).state |= dict.fromkeys(
            names, f"a recurrence of the form s → {each.kind.value}"
        )
        context.did(loop, f"{', '.join(names)} closed by {closed.rule.name}")
        for k, value in zip(
            positions, _guarded(b, loop, positions, closed.exits, closed.trusted), strict=True
        ):
            results[k] = value
    context.loop(loop).closed = not left and not any(row.active for _, row in loop.writes)
    return results


def _record_count(context: Context, stepping: Stepping) -> None:
    loop = stepping.loop
    context.did(loop, "its trips are counted without differentiating")
    flags = [flag for flag, _ in stepping.tests] or [loop.carries[0].next]
    tests = notation.together(
        [
            notation.in_body(loop, flag, {c.entry: symbol(c.entry) for c in loop.carries})
            for flag in flags
        ]
    )
    carries = stepping.frozen or [carry for carry in loop.carries if carry.entry.active]
    after = Definition(sympy.Symbol("n"), TripsBefore(tests))
    context.rewrote(EARLY_EXIT, loop, notation.recurrence(loop, carries), after)


def _guarded(
    b: Builder, loop: Loop, positions: list[int], exits: list[Value], trusted: Value
) -> list[Value]:
    slow = b.nested()
    by_loop = recomputed(slow, loop)
    arms = [slow.finish([], [by_loop[k] for k in positions]), Region([], [], exits)]
    results = [loop.results[k].fresh() for k in positions]
    guard = Branch(
        args=[trusted], regions=arms, results=results, site="guard", is_guard=True, is_settled=True
    )
    mark_activity(Region([], [guard], []))
    return b.append(guard)


def _run(region: Region, context: Context) -> Region | None:
    """Outermost first: a nest of affine loops is one affine loop."""
    if not any(map(is_open, region.walk())):
        return None

    def close(b: Builder, op: Op) -> Sequence[Value] | None:
        if (
            isinstance(op, Loop)
            and is_open(op)
            and (results := _closed(context, b, op)) is not None
        ):
            return results
        if op.is_settled or not op.regions:
            return None
        return b.append(
            replace(op, regions=[rewritten(inner, close, deep=False) for inner in op.regions])
        )

    recorded = len(context.rewrites)
    result = rewritten(region, close, deep=False)
    return result if len(context.rewrites) > recorded else None


CLOSING = Pass("close", "Replaces recurrences by their closed forms.", _run, (CLOSE,))
