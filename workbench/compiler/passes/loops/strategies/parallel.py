"""Parallel in time: a recurrence that is linear in a semiring, as an associative scan.

It does more work than the loop, in a number of kernels that grows as the logarithm of the trip
count.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from workbench.compiler.analysis.linear_axes import BatchAxes, find_batch_axes
from workbench.compiler.analysis.linearity import semiring_of
from workbench.compiler.analysis.loop_variables import Role
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Carry, Op, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.fission import batched_over_iterations
from workbench.compiler.passes.loops.transforms.matrices import packed, unpacked
from workbench.compiler.rewrite import switch
from workbench.runtime.parallel import states_after

ASSOCIATED = rule(
    "associative", "parallel in time", "M[n]·(…·(M[1]·s)) = (M[n]·…·M[1])·s, in any grouping"
)

#: The kernels in one level of the scan, for the states, their tangents and those transposed.
_KERNELS_PER_LEVEL = 18
PARALLEL_SCANS = Step("parallel", "Runs linear recurrences as associative scans.")


class _Found(NamedTuple):
    carries: list[Carry]
    ops: list[Op]
    semiring: str
    batch: BatchAxes


class Parallel(Replacement):
    switch = switch("parallel", "loop", "Run a linear recurrence as an associative scan.")
    step = PARALLEL_SCANS

    @cached_property
    def _found(self) -> _Found | None:
        carries = [c for c, role in self.state.roles.items() if role is Role.SEQUENTIAL]
        entries, nexts = [c.entry for c in carries], [c.next for c in carries]
        is_plain = all(x.type.is_float and x.size for x in entries)
        if (
            len({x.dtype for x in entries}) != 1
            or not is_plain
            or not any(x.active for x in entries)
        ):
            return None
        ops = cone(self.loop.body.ops, nexts)
        if any(op.regions for op in ops) or (semiring := semiring_of(ops, carries)) is None:
            return None
        return _Found(carries, ops, semiring, find_batch_axes(ops, entries, nexts))

    def concerns(self) -> bool:
        return (self.loop.length or 0) > 2 and self._found is not None

    def estimate(self) -> Estimate:
        assert self._found is not None
        (carries, ops, semiring, batch), on = self._found, self.context.target
        iterations, width = estimate.trip_count(self.loop), batch.width([c.entry for c in carries])
        entries = iterations * width * sum(carry.entry.size for carry in carries)
        rate = on.transcendental if semiring == "log" else 2 * on.flop
        kernels = _KERNELS_PER_LEVEL * math.log2(iterations)
        nbytes = 6 * entries * carries[0].entry.dtype.itemsize
        seconds = 3 * estimate.work(ops, on, iterations * width) + estimate.gradient(
            self.loop.body.ops, on, iterations
        )
        seconds += 2 * entries * width * (rate + 2 * on.flop) + nbytes * on.taping(nbytes)
        seconds += 1.5 * estimate.check(on)
        return Estimate(seconds + kernels * (on.launch + 10 * on.compiling) + on.hand_over, nbytes)

    def build(self, b: Builder) -> Sequence[Value]:
        assert self._found is not None
        (carries, ops, semiring, batch), loop = self._found, self.loop
        entries, iterations = [carry.entry for carry in carries], loop.length or 0
        others = [x for x in inputs_of(ops, [c.next for c in carries]) if x not in entries]
        rows, shared = (
            [x for x in others if self.state.varies(x) == flag] for flag in (True, False)
        )
        init, inner = packed(b, [carry.init for carry in carries], batch), Builder()
        state = Value(init.type)
        env = inner.copy(
            ops, dict(zip(entries, unpacked(inner, state, entries, batch), strict=True))
        )
        following = packed(inner, [env.get(carry.next, carry.next) for carry in carries], batch)
        step = as_function(inner.ops, [state, *rows, *shared], [following])

        def run(init: Any, *others: Any) -> list[Any]:
            own = others[: len(rows)], others[len(rows) :]
            return [states_after(lambda *xs: step(*xs)[0], semiring, iterations, init, *own)]

        def in_order(x: Value) -> Value:
            return b.emit("reverse", x, axes=(0,)) if loop.reverse else x

        batcher = batched_over_iterations(b, self.state)
        (after,) = trace_into(b, run, [init, *(in_order(batcher.rows(x)) for x in rows), *shared])
        before = b.emit("concat", b.stack([init]), b.rows(after, 0, iterations - 1), axis=0)
        # What is left of the loop reads the states, and no longer recurs.
        rest, kept = LoopBuilder(b, loop), [c for c in loop.carries if c not in carries]
        rest.keep(kept)
        for states, values in ((after, [c.next for c in carries]), (before, entries)):
            parts = unpacked(rest.body, rest.read(in_order(states)), entries, batch)
            rest.env |= {
                x: own for x, own in zip(values, parts, strict=True) if x in entries or x.op in ops
            }
        exits, arrays = rest.finish(
            rest.compute([c.next for c in kept]), rest.compute([row for _, row in loop.writes])
        )
        found = dict(zip(kept, exits, strict=True))
        found |= zip(
            carries, unpacked(b, b.row(after, iterations - 1), entries, batch), strict=True
        )
        self.context.did(loop, "its states come from an associative scan")
        levels = f"{2 * math.ceil(math.log2(iterations))} rounds of products"
        self.context.rewrote(
            ASSOCIATED, loop, f"{iterations} iterations, one after another", levels
        )
        return [*map(found.__getitem__, loop.carries), *arrays]
