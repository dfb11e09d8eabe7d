"""A sweep in which each access to a large array waits for the last, so that it is one kernel.

The wait is a term of the index that is always 0. XLA does not see that, and LLVM does.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from workbench.cost import estimate
from workbench.cost.accesses import can_be_ordered, is_access
from workbench.cost.estimate import Estimate, Sweep
from workbench.driver import switch
from workbench.driver.records import IS_ONE_KERNEL
from workbench.ir.builder import Builder
from workbench.ir.constants import constant
from workbench.ir.nodes import INDEX, Op, Shape, Value
from workbench.loops.building import LoopBuilder
from workbench.passes.strategies.base import Replacement


class _Queue:
    """Appends accesses, each behind the one before it."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._last: Value | None = None

    def _behind(self, index: Value) -> Value:
        return index if self._last is None else self._b.after(self._last, index)

    def _held(self, x: Value) -> Value:
        """XLA would repeat a read in each of its users, which would all touch the array."""
        self._last = self._b.emit("barrier", x)
        return self._last

    def _starts(self, starts: Sequence[Value], sizes: Shape, array: Value) -> list[Value]:
        """XLA ignores the start along an axis that is taken whole."""
        axis = next(k for k, size in enumerate(sizes) if size < array.shape[k])
        return [self._behind(x) if k == axis else x for k, x in enumerate(starts)]

    def read(self, array: Value, starts: Sequence[Value], sizes: Shape) -> Value:
        starts = self._starts(starts, sizes, array)
        return self._held(self._b.emit("window", array, *starts, sizes=sizes))

    def write(self, array: Value, part: Value, starts: Sequence[Value]) -> Value:
        starts = self._starts(starts, part.shape, array)
        return self._held(self._b.emit("update", array, part, *starts))

    def access(self, op: Op) -> Value:
        array, *rest = op.args
        if op.kind == "update":
            return self.write(array, rest[0], rest[1:])
        if op.kind == "window":
            return self.read(array, rest, op.result.shape)
        if op.kind == "slice":
            starts = [constant(start, INDEX) for start in op.params["starts"]]
            return self.read(array, starts, op.result.shape)
        return self._held(*self._b.append(replace(op, args=[array, self._behind(*rest)])))


class Ordered(Replacement):
    switch = switch(
        "in_order", "loop", "Read and write large arrays in order, to be one kernel.", "fusion"
    )
    step = "in order", "Orders a trip's reads and writes, where XLA needs that to make one kernel."
    after = "in place"

    @cached_property
    def _sweep(self) -> Sweep:
        return estimate.value_sweep(self.loop, self.on)

    def concerns(self) -> bool:
        sweep, on = self._sweep, self.on
        has_accesses = any(is_access(op, on) for op in sweep.body)
        is_long = (has_accesses or sweep.scans_much(on)) and sweep.trips > 1
        return (
            is_long and sweep.may_be_one_kernel(on) and can_be_ordered(sweep.body, sweep.rows, on)
        )

    def baseline(self) -> Estimate:
        return Estimate(self._sweep.seconds(self.on, None))

    def estimate(self) -> Estimate:
        return Estimate(self._sweep.seconds(self.on, 0))

    def build(self, b: Builder) -> Sequence[Value]:
        self.context.did(self.loop, IS_ONE_KERNEL)
        loop, new = self.loop, LoopBuilder(b, self.loop)
        inner, queue, env = new.body, _Queue(new.body), new.env
        env |= {x.entry: new.carry(x.init, x.entry.name) for x in loop.carries}
        stacks = [new.carry(b.full(array.type, 0), array.name) for array, _ in loop.writes]
        trip = new.carry(constant((self._sweep.trips - 1) * loop.reverse, INDEX), "trip")

        def at_trip(row: Value) -> list[Value]:
            return [trip, *[constant(0, INDEX)] * len(row.shape)]

        def queued(_: Builder, op: Op) -> list[Value] | None:
            return [queue.access(op)] if is_access(op, self.on) else None

        for array, row in loop.reads:
            env[row] = inner.reshape(queue.read(array, at_trip(row), (1, *row.shape)), row.shape)
        inner.copy(loop.body.ops, env, queued, deep=False)
        results = [env.get(x, x) for x in loop.body.results]
        nexts = results[: loop.carried]
        for stack, row in zip(stacks, results[loop.carried :], strict=True):
            nexts.append(queue.write(stack, inner.reshape(row, (1, *row.shape)), at_trip(row)))
        nexts.append(inner.emit("add", trip, -1 if loop.reverse else 1))
        return new.finish(nexts, reverse=False)[0][:-1]
