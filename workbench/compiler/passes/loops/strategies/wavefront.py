"""Wavefront: a nest over a table as one loop over its antidiagonals, each a vector operation."""

from collections.abc import Sequence
from functools import cached_property

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate, memory
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Loop, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.fission import batched_over_iterations
from workbench.compiler.passes.loops.transforms.fronts import Fronts
from workbench.compiler.passes.loops.transforms.nests import Nest, for_each_row, nest_of
from workbench.compiler.passes.loops.transforms.strips import in_strips
from workbench.compiler.rewrite import switch

SKEWED = rule("wavefront", "wavefront", "the cells T[i, k - i] depend only on those of smaller k")

#: In a kernel, a front is at most this many vectors, which stay in registers.
_STRIP_VECTORS = 6
WAVEFRONTS = Step("wavefronts", "Fills a table by its antidiagonals.")


class Wavefront(Replacement):
    switch = switch("wavefront", "loop", "Fill a table by antidiagonals, each of them at once.")
    step = WAVEFRONTS

    @cached_property
    def _nest(self) -> Nest:
        nest = nest_of(self.loop)
        assert nest is not None
        return nest

    @cached_property
    def _wanted(self) -> list[Value]:
        """What the fronts need of each iteration of the outer loop."""
        nest, body = self._nest, self.loop.body
        own = {*body.params, *(x for op in body.ops for x in op.results)}
        borders = (x for row in nest.rows for x in (*row.before, *row.after))
        inits = (carry.init for carry in nest.inner.carries)
        return [
            *dict.fromkeys([*inits, *borders, *nest.data, *(x for x in nest.steady if x in own)])
        ]

    @cached_property
    def _height(self) -> int:
        """The rows that are filled together. In a short strip few lanes are outside the table."""
        rows, most = self.loop.length or 0, _STRIP_VECTORS * self.on.vector_length
        return estimate.near_divisor(rows, most) if self.on.is_kernel and rows > 2 * most else rows

    def concerns(self) -> bool:
        return nest_of(self.loop) is not None

    def obstacle(self) -> str | None:
        if for_each_row(Builder(), self._nest, self._wanted) is None:
            return "a row needs more of the one above than the cells that are near"
        return None

    def baseline(self) -> Estimate:
        """Each cell waits for the last, in both sweeps."""
        inner, own = self._nest.inner, super().baseline()
        cells = estimate.trip_count(self.loop) * estimate.trip_count(inner)
        waiting = 0 if self.on.is_kernel else cells * estimate.latency(inner, self.on)
        return own._replace(seconds=own.seconds + waiting)

    def estimate(self) -> Estimate:
        nest, on = self._nest, self.on
        fronts, ops = Fronts(Builder(), nest), nest.inner.body.ops
        lanes, idle = self._height, fronts.skew * (fronts.lanes - self._height)
        count = -(-fronts.lanes // lanes) * (fronts.count - idle)
        is_one = estimate.value_sweep(nest.inner, on).is_one_kernel(on)
        # A cell's small arrays are later held as vectors along the lanes.
        front = estimate.across_lanes(ops, on, lanes)
        front += 0 if is_one else estimate.launches(ops, on)
        # Each lane has its own copy of what the cells share, so that its derivative can be stopped.
        shared = (
            x for x in nest.steady if x in self._wanted or (x.active and not nest.looks_up(x))
        )
        front += (1 + estimate.DERIVATIVE) * lanes * sum(x.size for x in shared) * on.flop
        # Data and results are skewed or straightened, and so are their cotangents.
        moved = [
            x.type.nbytes // fronts.columns for x in (*nest.data, *(row.cells for row in nest.rows))
        ]
        taped = sum(x.type.nbytes for x in memory.residuals(ops))
        nbytes = count * lanes * (min(taped, 4 * max(moved)) + 3 * sum(moved))
        return Estimate(count * front + nbytes * on.byte + on.hand_over, nbytes)

    def build(self, b: Builder) -> Sequence[Value]:
        if self._height == self.loop.length:
            return self._by_fronts(b)
        return in_strips(b, self.loop, self._height, self._strip)

    def _strip(self, b: Builder, loop: Loop) -> Sequence[Value]:
        own = Wavefront(loop, self.context, b.ops)
        return own._by_fronts(b) if own.concerns() and not own.obstacle() else b.append(loop)

    def _by_fronts(self, b: Builder) -> Sequence[Value]:
        nest, outer = self._nest, self.loop
        arrays = for_each_row(b, nest, self._wanted)
        assert arrays is not None
        fronts = Fronts(b, nest)
        stacked, state = dict(zip(self._wanted, arrays, strict=True)), State(outer)
        # Data that no row changes show along which axis they vary.
        batcher = batched_over_iterations(b, state)
        stacked |= {x: batcher.rows(x) for x in nest.data if state.is_parallel(x)}
        tables, last_cells = fronts.run(stacked)
        # What is left of the outer loop reads its rows from the tables, and no longer recurs.
        rest = LoopBuilder(b, outer)
        rest.keep(outer.carries)
        rest.env |= zip(nest.inner.results, map(rest.read, tables), strict=True)
        results = rest.compute(outer.body.results)
        exits, outputs = rest.finish(results[: outer.carried], results[outer.carried :])
        # Often only the last row is used, and then no table is stored.
        cells = dict(zip(nest.inner.results[nest.inner.carried :], last_cells, strict=True))
        last = 0 if outer.reverse else fronts.lanes - 1
        for row in nest.rows:
            parts = (*row.before, row.cells, *row.after)
            own = (cells.get(x) or b.row(stacked[x], last) for x in parts)
            exits[outer.carries.index(row.carry)] = b.emit("concat", *own, axis=0)
        for loop in (outer, nest.inner):
            self.context.did(loop, "its table is filled by antidiagonals, each of them at once")
        before = f"{fronts.lanes} rows of {fronts.columns} cells, one after another"
        self.context.rewrote(SKEWED, outer, before, f"{fronts.count} fronts")
        return [*exits, *outputs]
