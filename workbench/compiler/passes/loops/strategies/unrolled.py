"""Unrolling a short loop that fills an array row by row, and reads all of it in each iteration.

The indices become constants, so the array falls apart into its rows, and those that are still zero
drop out. The stages of a Runge-Kutta step are such a loop.
"""

from collections.abc import Sequence
from functools import cached_property

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.dataflow import cone, dependents, free_values, mark_activity
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.table import Cost, definition
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.rows import (
    MOST_ROWS,
    as_stack,
    folding_rows,
    written_row,
)
from workbench.compiler.rewrite import switch

UNROLLED = rule("unrolled", "unrolling", "with constant indices, an array is only its rows")
#: The derivative of more operations would take too long to compile.
_MOST_IN_A_KERNEL, _MOST_IN_XLA = 1000, 300
#: XLA would fuse each row into all that read it, and so compute a large one again and again.
_LARGEST_IN_XLA = 1024
#: A product or a call of a library compiles as slowly as so many operations.
_PRODUCT = 80
_MOVES = 6
UNROLLING = Step("unroll", "Unrolls short loops that fill an array and read all of it.")


class Unrolled(Replacement):
    switch = switch("unroll_rows", "loop", "Unroll a short loop that fills an array row by row.")
    step = UNROLLING

    @cached_property
    def _buffers(self) -> list[Value]:
        loop, body = self.loop, self.loop.body
        unknown = [*free_values(body), *(c.entry for c in loop.carries if not foldable(c.init))]
        while True:
            varying = dependents(body.ops, unknown)
            if not (
                more := [
                    c.entry for c in loop.carries if c.next in varying and c.entry not in varying
                ]
            ):
                break
            unknown += more
        written = (
            op.args[0] for op in body.ops if (own := written_row(op)) and own[1] not in varying
        )
        factors = {x for op in body.walk() if op.kind == "dot" for x in op.args}
        return [x for x in written if x in body.params and x in factors]

    def concerns(self) -> bool:
        loop = self.loop
        is_short = 1 < (loop.length or 0) <= MOST_ROWS and not loop.reads and not loop.writes
        return is_short and bool(self._buffers)

    @property
    def is_plainer(self) -> bool:
        return True

    def _seconds(self, ops: Sequence[Op]) -> float:
        """By elements: the rows are vectorised alike, whether or not they are in one array."""
        return estimate.across_lanes(ops, self.on, 1) + estimate.launches(ops, self.on)

    def baseline(self) -> Estimate:
        """Each iteration also moves the arrays to the tape and back, and their cotangents."""
        moves = _MOVES * sum(x.size for x in self._buffers) * self.on.flop
        return Estimate(
            estimate.trip_count(self.loop) * (self._seconds(self.loop.body.ops) + moves)
        )

    def estimate(self) -> Estimate:
        results = self._unrolled(b := Builder())
        mark_activity(Region([], ops := cone(b.ops, results), []))
        products = sum(definition(op).cost >= Cost.MULTIPLY_ADD for op in ops)
        size = estimate.operations(ops) + _PRODUCT * products
        is_large = size > (_MOST_IN_A_KERNEL if self.on.is_kernel else _MOST_IN_XLA)
        is_large |= not self.on.is_kernel and sum(x.size for x in self._buffers) > _LARGEST_IN_XLA
        has_loops = any(
            isinstance(x, Loop) or getattr(x, "holds_loop", False) for x in self.loop.body.walk()
        )
        doubt = "each iteration would be a copy of a large body" if is_large or has_loops else None
        return Estimate(self._seconds(ops), doubt=doubt)

    def _unrolled(self, b: Builder) -> list[Value]:
        state = [as_stack(b, x) for x in self.loop.args]
        for _ in range(self.loop.length or 0):
            state = b.inline(self.loop.body, state, folding_rows)
        return state

    def build(self, b: Builder) -> Sequence[Value]:
        count = self.loop.length
        self.context.rewrote(
            UNROLLED, self.loop, f"{count} iterations", "their operations in a row"
        )
        self.context.did(self.loop, "it is unrolled, and its arrays are held as rows", closed=True)
        return self._unrolled(b)
