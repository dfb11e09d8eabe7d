"""Unrolling a short loop that fills an array row by row, and reads all of it in each iteration.

The indices become constants, so the array falls apart into its rows, and those that are still zero
drop out. The stages of a Runge-Kutta step are such a loop.
"""

from collections.abc import Sequence

from workbench.calculus.rules import rule
from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.driver import switch
from workbench.ir.analysis import cone, dependents, free_values, mark_activity
from workbench.ir.builder import Builder
from workbench.ir.constants import foldable
from workbench.ir.nodes import Loop, Region, Value
from workbench.loops.rows import MOST_ROWS, folding_rows, written_row
from workbench.passes.strategies.base import Replacement

UNROLLED = rule("unrolled", "unrolling", "with constant indices, an array is only its rows")
#: The derivative of more operations would take too long to compile.
_MOST_OPERATIONS = 1000


class Unrolled(Replacement):
    switch = switch("unroll_rows", "loop", "Unroll a short loop that fills an array row by row.")
    step = "unroll", "Unrolls short loops that fill an array and read all of it."
    after = "trip counts"

    def concerns(self) -> bool:
        loop, body = self.loop, self.loop.body
        if not 1 < (loop.length or 0) <= MOST_ROWS or loop.reads or loop.writes:
            return False
        unknown = [*free_values(body), *(c.entry for c in loop.carries if not foldable(c.init))]
        while True:
            varying = dependents(body.ops, unknown)
            if not (more := [c.entry for c in loop.carries if c.next in varying and c.entry not in varying]):
                break
            unknown += more
        written = (op.args[0] for op in body.ops if (own := written_row(op)) and own[1] not in varying)
        factors = {x for op in body.walk() if op.kind == "dot" for x in op.args}
        return any(x in body.params and x in factors for x in written)

    def estimate(self) -> Estimate:
        results = self._unrolled(b := Builder())
        mark_activity(Region([], ops := cone(b.ops, results), []))
        size, on = estimate.operations(ops), self.on
        is_large = size > _MOST_OPERATIONS or any(isinstance(x, Loop) for x in self.loop.body.walk())
        doubt = "each iteration would be a copy of a large body" if is_large else None
        return Estimate(estimate.gradient(ops, on), doubt=doubt)

    def _unrolled(self, b: Builder) -> list[Value]:
        state = self.loop.args
        for _ in range(self.loop.length or 0):
            state = b.inline(self.loop.body, state, folding_rows)
        return state

    def build(self, b: Builder) -> Sequence[Value]:
        count = self.loop.length
        self.context.rewrote(UNROLLED, self.loop, f"{count} iterations", "their operations in a row")
        self.context.did(self.loop, "it is unrolled, and its arrays are held as rows", closed=True)
        return self._unrolled(b)
