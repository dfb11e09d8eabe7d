"""Reverse mode from a tape of one block of iterations at a time, which stays in the cache.

The forward sweep stores only the state at the start of each block. The reverse sweep runs each
block again. For a wide state and cheap steps, as in a stencil, that is less work than a long tape.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Value
from workbench.compiler.passes.loops.strategies.base import Mode
from workbench.compiler.passes.loops.strategies.checkpointed import interval
from workbench.compiler.passes.loops.strategies.taped import Taped, doubt_of_repeating, sweeps
from workbench.compiler.passes.loops.transforms.building import copy_of


class Retaped(Mode):
    name, rank = "blocks", 3

    def obstacle(self) -> str | None:
        return Taped(self.loop, self.context, self.earlier).obstacle()

    @cached_property
    def _state(self) -> int:
        return sum(carry.entry.type.nbytes for carry in self.loop.carries)

    def _block(self, taped: int) -> int:
        """The iterations whose tape fills the cache, or more if that takes less memory in all."""
        iterations = estimate.trip_count(self.loop)
        least = math.sqrt(iterations * self._state / max(taped, 1))
        most = max(1, min(iterations, round(max(least, self.on.cached_bytes / 2 / max(taped, 1)))))
        return estimate.near_divisor(iterations, most)

    @cached_property
    def _options(self) -> dict[tuple[str, int], Estimate]:
        on, loop, found = self.on, self.loop, {}
        value = estimate.value_sweep(loop, on).seconds(on)
        code = 2 * on.compiling * estimate.operations(loop.body.ops)
        for stores in Taped(loop, self.context, self.earlier).by_store():
            both = sweeps(loop, on, stores)
            block = self._block(both[0].streamed)
            count = math.ceil(estimate.trip_count(loop) / block)
            seconds = count * sum(x._replace(iterations=block).seconds(on) for x in both)
            # The rows that it scans still come from memory, and the states go there.
            rows = sum(x.type.nbytes for x, _ in (*loop.reads, *loop.writes))
            stored = count * self._state
            seconds += value + code + (3 * stored + 2 * rows) * on.byte
            # XLA holds the zeros that each tape starts from, beside the tape.
            found[stores, block] = Estimate(seconds, 2 * (stored + block * both[0].streamed))
        return found

    @cached_property
    def _best(self) -> tuple[str, int]:
        return min(self._options, key=lambda each: self._options[each].seconds)

    def estimate(self) -> Estimate:
        return self._options[self._best]._replace(doubt=doubt_of_repeating(self.loop, self.context))

    def build(self, b: Builder) -> Sequence[Value]:
        (stores, planned), iterations = self._best, estimate.trip_count(self.loop)
        if (block := interval(self.loop, self.context, planned, iterations)) != planned:
            block = estimate.near_divisor(iterations, block)
        step = f"the backward pass runs each block of {block} iterations again, to store less"
        self.context.did(self.loop, step, closed=False)
        return copy_of(b, self.loop, stores=stores, retaped=block)
