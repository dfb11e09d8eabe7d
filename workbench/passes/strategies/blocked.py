"""A long sweep as a loop over blocks of trips.

Some releases of XLA make one kernel of a loop that is not `ordered` only if the arrays that it
scans are small. Those of a block are, at the cost of copying them.
"""

from collections.abc import Sequence
from functools import cached_property

from workbench.cost import estimate
from workbench.cost.estimate import Estimate, Sweep
from workbench.driver import switch
from workbench.ir.builder import Builder
from workbench.ir.nodes import Value
from workbench.loops.building import copy_of
from workbench.passes.strategies.base import Replacement


class Blocked(Replacement):
    switch = switch(
        "block", "loop", "Run a long loop in blocks that are each one kernel.", "fusion"
    )
    step = "blocks", "Runs long loops in blocks, where XLA needs that to make one kernel of them."
    after = "in order"

    @cached_property
    def _sweep(self) -> Sweep:
        return estimate.value_sweep(self.loop, self.on)

    @cached_property
    def _block(self) -> int:
        return estimate.near_divisor(self._sweep.trips, self._sweep.block(self.on) or 0)

    def concerns(self) -> bool:
        return self.loop.length is not None and self._block > 1

    def baseline(self) -> Estimate:
        return Estimate(self._sweep.seconds(self.on, None))

    def estimate(self) -> Estimate:
        return Estimate(self._sweep.seconds(self.on, self._block))

    def build(self, b: Builder) -> Sequence[Value]:
        self.context.did(self.loop, "it runs in blocks of trips, each compiled as one kernel")
        return copy_of(b, self.loop, block=self._block)
