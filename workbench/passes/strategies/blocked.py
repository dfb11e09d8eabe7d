"""A long loop as a loop over blocks of trips.

Some releases of XLA make one kernel of a loop only if the arrays that it scans are small. Those of
a block are, in the reverse sweep too, since JAX then stacks the tape by blocks.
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
from workbench.passes.strategies.taped import sweeps


class Blocked(Replacement):
    switch = switch(
        "block", "loop", "Run a long loop in blocks that are each one kernel.", "fusion"
    )
    step = "blocks", "Runs long loops in blocks, where XLA needs that to make one kernel of them."
    after = "general loops"

    @cached_property
    def _sweeps(self) -> Sequence[Sweep]:
        loop = self.loop
        # A settled loop carries its tangents, and so is not differentiated again.
        if loop.is_settled or not any(result.active for result in loop.results):
            return [estimate.value_sweep(loop, self.on)]
        return sweeps(loop, self.on, loop.stores)

    @cached_property
    def _block(self) -> int:
        """A divisor of the trips if one is near, since a remainder is compiled apart."""
        most = min(filter(None, (sweep.block(self.on) for sweep in self._sweeps)), default=0)
        near = range(most, most // 4, -1)
        return next((n for n in near if estimate.trips(self.loop) % n == 0), most)

    def concerns(self) -> bool:
        return self.loop.length is not None and not self.loop.levels and self._block > 1

    def baseline(self) -> Estimate:
        on = self.on
        return Estimate(sum(x.seconds(on, None if x.block(on) != 0 else 0) for x in self._sweeps))

    def estimate(self) -> Estimate:
        on, block = self.on, self._block
        return Estimate(
            sum(x.seconds(on, None if x.block(on) is None else block) for x in self._sweeps)
        )

    def build(self, b: Builder) -> Sequence[Value]:
        self.context.did(self.loop, f"it runs in blocks of {self._block} trips")
        return copy_of(b, self.loop, block=self._block)
