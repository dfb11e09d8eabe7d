"""Differentiating a loop in forward mode, with the tangents carried beside the state (rule C5).

With few active inputs this needs no tape and no second sweep. Each direction is a copy of the
body's symbolic derivative, in which the zeros and ones of its seed fold away.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.driver import Context
from workbench.frontend.jaxprs import trace_into
from workbench.ir.analysis import active_positions, free_values, inputs_of, operands
from workbench.ir.builder import Builder, Env
from workbench.ir.constants import constant
from workbench.ir.emit import as_function
from workbench.ir.nodes import Loop, Op, Region, Spliced, Value
from workbench.ir.prune import pruned
from workbench.ir.table import is_native
from workbench.loops.building import LoopBuilder
from workbench.loops.fallback import recomputed
from workbench.passes.derivative.segments import with_segments
from workbench.passes.strategies.base import Mode
from workbench.runtime.tangents import Perturbed, instantiated

#: How far back from a loop the search for fewer active inputs goes.
_LONGEST_PRELUDE = 400
#: No more tangents are carried, whatever the config says: each is a copy of the body.
_MOST_DIRECTIONS = 64
#: XLA would take over a few seconds to compile more operations.
_MOST_OPERATIONS = 4000
#: With more variables and tangents than this, each direction costs as much as the first.
_REGISTERS = 32


class _Seeds(NamedTuple):
    """The active `inputs` of a loop, from before `prelude` if there are fewer of them there."""

    inputs: list[Value]
    prelude: list[Op]

    @property
    def directions(self) -> int:
        return sum(value.size for value in self.inputs)


def _seeds_of(loop: Loop, earlier: Sequence[Op]) -> _Seeds:
    frontier = dict.fromkeys(value for value in operands(loop) if value.active)
    best = _Seeds(list(frontier), [])
    prelude: list[Op] = []
    for op in reversed(earlier[-_LONGEST_PRELUDE:]):
        if is_native(op) and op.result in frontier:
            del frontier[op.result]
            frontier |= dict.fromkeys(arg for arg in op.args if arg.active)
            prelude.insert(0, op)
            if _Seeds(list(frontier), prelude).directions < best.directions:
                best = _Seeds(list(frontier), list(prelude))
    return best


class _Pushforward:
    """Some operations with their derivative, ready to be copied once for each direction."""

    def __init__(
        self,
        ops: Sequence[Op],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        moving: Perturbed,
    ) -> None:
        moved, run = _activity(inputs), as_function(ops, inputs, outputs)

        def both(*args: Any) -> list[Any]:
            primals, seeds = args[: len(inputs)], args[len(inputs) :]
            results, tangents = moved.jvp(run, primals, moved.put(seeds, primals))
            return [*results, *map(instantiated, moving.take(tangents))]

        b = Builder()
        params = [value.fresh() for value in (*inputs, *moved.take(inputs))]
        self.region = pruned(b.finish(params, trace_into(b, both, params)))
        self.count = len(outputs)

    def __call__(
        self, b: Builder, primals: Sequence[Value], tangents: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The outputs and the tangents of the moving ones. The builder shares the primal work."""
        with b.folding_zeros():
            results = b.inline(self.region, [*primals, *tangents])
        return results[: self.count], results[self.count :]


def _activity(values: Sequence[Value]) -> Perturbed:
    return Perturbed(tuple(value.active for value in values))


class Tangents(Mode):
    name, rank = "tangents", 1

    @cached_property
    def _seeds(self) -> _Seeds:
        return _seeds_of(self.loop, self.earlier)

    def obstacle(self) -> str | None:
        loop, seeds = self.loop, self._seeds
        values = [*seeds.inputs, *loop.body.params, *loop.body.results, *operands(loop)]
        if not all(value.type.is_float for value in values if value.type.has_tangent):
            return "only tangents in float32 or float64 can be carried"
        if not 0 < seeds.directions <= _MOST_DIRECTIONS:
            return f"{seeds.directions} tangents cannot be carried, only 1 to {_MOST_DIRECTIONS}"
        return None

    def estimate(self) -> Estimate:
        on, ops, count = self.on, self.loop.body.ops, self._seeds.directions
        value = estimate.value_sweep(self.loop, on)
        # The directions share the slopes, and run side by side as the elements of a vector do.
        # They are copies with one index, so they never cost what a gather for as many rows would.
        one, every = estimate.linear_work(ops, on), estimate.linear_work(ops, on, count)
        is_spilled = (1 + count) * sum(x.entry.active for x in self.loop.carries) > _REGISTERS
        work = one / 2 + 1.5 * (count * one if is_spilled else min(every, count * one))
        kernels, rows = ([*xs, *[x for x in xs if x.active] * count] for xs in value[2:4])
        sweep = value._replace(work=value.work + work, kernels=kernels, rows=rows)
        # The Jacobian is stacked, checked and contracted, and the loop is there as a fallback.
        stacked = count * sum(x.type.nbytes for x in self.loop.results if x.active)
        after = 2 * stacked * on.byte + 2 * estimate.launches(ops[-1:], on) * (2 + count)
        size = (2 + count) * estimate.operations(ops)
        doubt = None
        if size > _MOST_OPERATIONS or any(op.regions for op in ops):
            doubt = "each tangent would be a copy of a large body"
        return Estimate(sweep.seconds(on) + after + size * on.compiling, stacked, doubt)

    def build(self, b: Builder) -> Sequence[Value]:
        count = self._seeds.directions
        carried = "1 derivative is" if count == 1 else f"{count} derivatives are"
        step = f"{carried} carried forward with its variables, so it needs no backward pass"
        self.context.did(self.loop, step, closed=False)
        return _with_tangents(b, self.loop, self._seeds, self.context)


def _with_tangents(b: Builder, loop: Loop, seeds: _Seeds, context: Context) -> list[Value]:
    """Append the loop as an operation whose derivative comes from carried tangents."""
    inputs = inputs_of([*seeds.prelude, loop])

    def region(build: Callable[[Builder, Loop, list[Value]], list[Value]]) -> Region:
        inner, params = Builder(), [value.fresh() for value in inputs]
        inner.copy([*seeds.prelude, loop], dict(zip(inputs, params, strict=True)))
        copied = inner.ops.pop()
        assert isinstance(copied, Loop)
        return pruned(inner.finish(params, build(inner, copied, params)))

    def jacobian(inner: Builder, copied: Loop, params: list[Value]) -> list[Value]:
        return _carrying(inner, copied, _directions(inner, copied, params), context)

    forward = Spliced(
        kind="forward",
        args=inputs,
        results=[result.fresh() for result in loop.results],
        regions=[region(lambda inner, copied, _: recomputed(inner, copied)), region(jacobian)],
        active=active_positions(inputs),
        varying=active_positions(loop.results),
        label=loop.site.replace("-", "_"),
    )
    return b.append(forward)


def _directions(b: Builder, loop: Loop, params: list[Value]) -> list[Env]:
    """The tangents of the loop's operands, for each element of the active parameters."""
    handed = [value for value in inputs_of([loop]) if value.active]
    push = _Pushforward(list(b.ops), params, handed, _activity(handed))
    varied = _activity(params).take(params)
    directions = []
    for one in varied:
        for unit in np.eye(one.size, dtype=one.dtype):
            seed = [
                constant(unit.reshape(x.shape)) if x is one else b.full(x.type, 0) for x in varied
            ]
            directions.append(dict(zip(handed, push(b, params, seed)[1], strict=True)))
    return directions


def _carrying(b: Builder, loop: Loop, directions: list[Env], context: Context) -> list[Value]:
    """The loop's results, and then the tangents of the active ones in each direction."""
    body = with_segments(loop.body, context, loop.site)
    shared = free_values(body)
    push = _Pushforward(body.ops, [*body.params, *shared], body.results, _activity(loop.results))
    new_loop = LoopBuilder(b, loop)
    new_loop.keep(loop.carries)
    primals = [*(new_loop.env[param] for param in loop.body.params), *shared]
    carries = [carry for carry in loop.carries if carry.entry.active]

    nexts, rows = [], []
    for k, direction in enumerate(directions):
        starts = [direction.get(carry.init) or b.full(carry.init.type, 0) for carry in carries]
        names = (f"d{k}_{carry.entry.name}" for carry in carries)
        own = list(map(new_loop.carry, starts, names))
        own += [new_loop.read(direction[array]) for array, row in loop.reads if row.active]
        own += [direction[value] for value in shared if value.active]
        results, tangents = push(new_loop.body, primals, own)
        nexts += tangents[: len(carries)]
        rows += tangents[len(carries) :]

    count, stacked = loop.carried, len(loop.writes)
    exits, arrays = new_loop.finish(
        [*results[:count], *nexts], [*results[count:], *rows], is_settled=True
    )
    columns = zip(
        np.split(np.array(exits[count:], object), len(directions)),
        np.split(np.array(arrays[stacked:], object), len(directions)),
        strict=True,
    )
    return [
        *exits[:count],
        *arrays[:stacked],
        *(x for column in columns for part in column for x in part),
    ]
