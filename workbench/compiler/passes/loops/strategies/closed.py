"""Closed: recurrences give way to their closed forms, each checked at run time against its loop."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import F5, rule
from workbench.compiler.calculus.sides import Recurrence as Steps
from workbench.compiler.calculus.sides import Values
from workbench.compiler.cost import estimate, memory
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import INDEX, Loop, Shape, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.closed_forms import closed_form, closed_seconds
from workbench.compiler.passes.loops.transforms.exits import Stepping, counted, stepping_of
from workbench.compiler.passes.loops.transforms.fallback import guarded
from workbench.compiler.passes.loops.transforms.recurrences import Kind, Recurrence, recurrences
from workbench.compiler.passes.loops.transforms.sums import keep_their_digits
from workbench.compiler.rewrite import switch
from workbench.compiler.rewrite.records import Reason

EARLY_EXIT = rule(
    "early-exit", "early exit", "a step taken only while c holds is taken n = Σ c times"
)

_WIDEST = 2048
#: A loop of unknown length is taken to cost at least what a call from Python does. A closed form
#: that is quicker than that loses nothing that can be measured, and may save any amount.
_LEAST_OPEN_SECONDS = 10e-6
CLOSING = Step("close", "Replaces recurrences by their closed forms.")


class _Analysis(NamedTuple):
    stepping: Stepping
    state: State
    #: That of the trip count.
    shape: Shape
    found: list[Recurrence]
    #: Why the rest of the active state has no closed form.
    reasons: list[str]

    def positions(self, each: Recurrence) -> list[int]:
        return [self.state.carries.index(carry) for carry in each.carries]


def _count_shape(found: Sequence[Recurrence], stepping: Stepping) -> Shape | None:
    """The shape of the trip count, if the tests vary only along the recurrences' batch axes."""
    views = {tuple((k, n) for k, n in enumerate(view) if n > 1) for view in stepping.views} - {()}
    if not views or not found:
        return ()
    if len(views) > 1 or len({(each.batch.axes, each.batch.shape) for each in found}) > 1:
        return None
    sizes, batch = dict(views.pop()), found[0].batch
    return (
        tuple(sizes.get(axis, 1) for axis in batch.axes)
        if sizes.keys() <= set(batch.axes)
        else None
    )


def _analysed(loop: Loop) -> _Analysis:
    stepping = stepping_of(loop)
    state = State(stepping.step)
    found, reasons = recurrences(state, stepping.is_counted)
    frozen = {stepping.loop.carries.index(carry) for carry in stepping.frozen}
    if stepping.tests and any(
        state.carries.index(c) not in frozen for each in found for c in each.carries
    ):
        reasons.append("part of the state goes on changing after the rest has stopped")
    if stepping.is_counted and any(carry.entry.active for carry in state.parallel):
        reasons.append("it keeps a value from its last iteration, which is not known in advance")
    shape = _count_shape(found, stepping)
    if shape is None:
        reasons.append("its elements stop at different iterations, but are coupled")
    if stepping.tests and reasons:
        # As a recurrence whose ratio is 1 in the skipped iterations, it may still have a closed
        # form.
        stepping, shape, state = Stepping(loop, loop, [], [], []), (), State(loop)
        found, _ = recurrences(state, stepping.is_counted)
    reasons += [f"a matrix of {x.width} columns is too large" for x in found if x.width > _WIDEST]
    found = [each for each in found if each.width <= _WIDEST]
    return _Analysis(stepping, state, shape or (), found, reasons)


class Closed(Replacement):
    switch = switch("close", "loop", "Replace an affine or power recurrence by its closed form.")
    step = CLOSING
    # A nest of affine loops is one affine loop.
    is_outermost_first = True

    @property
    def is_plainer(self) -> bool:
        """Unknown iterations may be far more than are assumed, and a closed form does not mind."""
        return self.loop.length is None

    @cached_property
    def _analysis(self) -> _Analysis:
        return _analysed(self.loop)

    def _leaves_some(self, closing: Sequence[Recurrence]) -> bool:
        """Whether some active state would still need the loop."""
        positions = {k for each in closing for k in self._analysis.positions(each)}
        return any(c.entry.active and k not in positions for k, c in enumerate(self.loop.carries))

    def concerns(self) -> bool:
        return self.loop.length != 0 and any(carry.entry.active for carry in self.loop.carries)

    def obstacle(self) -> str | None:
        stepping, _, _, found, reasons = self._analysis
        if found and not (stepping.is_counted and self._leaves_some(found)):
            return None
        text = "; ".join(dict.fromkeys(reasons)) or "no variable depends on its own last value"
        return Reason(text).advising(getattr(reasons[0], "advice", None) if reasons else None)

    @cached_property
    def _seconds(self) -> list[tuple[Recurrence, float, float]]:
        """The recurrences to close, each with its share of the loop's time, and with its own."""
        (stepping, _, _, found, _), on, whole = (
            self._analysis,
            self.on if self.context.is_whole else self.context.target,
            super().baseline().seconds,
        )
        whole = max(whole, _LEAST_OPEN_SECONDS) if self.loop.length is None else whole
        body, each = estimate.work(stepping.step.body.ops, on), []
        is_all = len(found) == 1 and not self._leaves_some(found)
        for x in found:
            share = 1 if is_all or not body else estimate.work(x.ops, on) / body
            seconds = closed_seconds(x, self.loop.length, on) + estimate.check(self.context.target)
            if x.kind in (Kind.FORCED, Kind.VARYING) and not on.is_kernel:
                seconds += self.context.hand_over(x.ops, estimate.trip_count(self.loop))
            each.append((x, share * whole, seconds))
        # Those that do not pay are asked about again, once the others are gone.
        paying = [own for own in each if own[2] < own[1] and not stepping.is_counted]
        return paying or each

    def baseline(self) -> Estimate:
        return Estimate(sum(old for _, old, _ in self._seconds))

    def estimate(self) -> Estimate:
        by_rows = (x for x, _, _ in self._seconds if x.kind in (Kind.FORCED, Kind.VARYING))
        held = memory.at_once([op for x in by_rows for op in x.ops], self.loop)
        return held._replace(seconds=sum(new for _, _, new in self._seconds))

    def build(self, b: Builder) -> Sequence[Value]:
        loop, context, closing = self.loop, self.context, [x for x, _, _ in self._seconds]
        stepping, state, shape, _, _ = self._analysis
        iterations = constant(loop.length or 0, INDEX)
        if stepping.is_counted:
            iterations, counting = counted(b, stepping, shape)
            context.did(loop, "its iterations are counted without differentiating")
            stopping = [c for c in stepping.loop.carries if c.entry.active]
            context.rewrote(EARLY_EXIT, loop, Steps(stepping.loop, stopping), counting)
        is_all = not self._leaves_some(closing) and not any(row.active for _, row in loop.writes)
        # What is then left of the loop, such as a count of its iterations, has no derivative.
        env = {x: b.emit("stop_gradient", x) for x in operands(loop) if is_all and x.active}
        results = list(map(b.copy([loop], env).__getitem__, loop.results))
        for each in closing:
            positions = self._analysis.positions(each)
            closed = closed_form(b, state, each, iterations)
            trusted = b.emit("and", closed.trusted, keep_their_digits(b, loop))
            checked = guarded(b, loop, positions, closed.exits, trusted)
            for k, value in zip(positions, checked, strict=True):
                results[k] = value
            step = Steps(
                state.loop, each.carries, iterations=iterations if stepping.is_counted else None
            )
            form = Values(closed.exits, each.entries)
            context.rewrote(closed.rule, loop, step, form)
            context.rewrote(
                F5, loop, Steps(loop, [loop.carries[k] for k in positions], "exit"), form
            )
            names = [entry.name or "?" for entry in each.entries]
            role = f"a recurrence of the form s → {each.kind.value}"
            context.listener.met(loop, dict.fromkeys(names, role))
            did = f"{', '.join(names)} closed by {closed.rule.name}"
            context.did(loop, did, closed=is_all)
        return results
