"""Reverse mode from a few stored states, for a loop that is too long to tape, or has no bound."""

from collections.abc import Sequence
from functools import cached_property

from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.ir.builder import Builder
from workbench.ir.nodes import Value
from workbench.loops.building import copy_of
from workbench.loops.fallback import levels_for
from workbench.passes.strategies.base import Mode
from workbench.passes.strategies.taped import sweeps
from workbench.runtime.checkpoints import radix_of

_MOST_LEVELS = 16
#: The stack of states has about this many kernels of its own in each trip.
_BOOKKEEPING = 8


class Checkpointed(Mode):
    name, rank = "checkpoints", 2

    @cached_property
    def _levels(self) -> tuple[int, int]:
        """The fewest levels that fit, or else those that save the most memory; and their bytes."""
        loop, limit = self.loop, self.context.settings.memory_limit
        state = sum(carry.entry.type.nbytes for carry in loop.carries)
        fewest = levels_for(loop) if loop.length is None else 1
        sizes = [(n, n * radix_of(loop.length, n) * state) for n in range(fewest, _MOST_LEVELS + 1)]
        return next((x for x in sizes if x[1] <= limit), min(sizes, key=lambda x: x[1]))

    def estimate(self) -> Estimate:
        (levels, nbytes), on = self._levels, self.on
        forward, backward = sweeps(self.loop, on, "state")
        # Only the levels whose blocks are shorter than the loop are run.
        runs = sum(radix_of(self.loop.length, levels) ** k < forward.trips for k in range(levels))
        stack = forward.trips * _BOOKKEEPING * on.launch
        code = 2 * on.compiling * estimate.operations(self.loop.body.ops)
        seconds = (1 + runs) * forward.seconds(on) + backward.seconds(on)
        return Estimate(seconds + stack + code, nbytes)

    def build(self, b: Builder) -> Sequence[Value]:
        levels, _ = self._levels
        step = f"reverse mode recomputes it from {levels} levels of checkpoints"
        self.context.did(self.loop, step, closed=False)
        return copy_of(b, self.loop, levels=levels)
