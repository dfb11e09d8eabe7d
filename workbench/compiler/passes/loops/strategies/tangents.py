"""Differentiating a loop in forward mode, with the tangents carried beside the state (rule C5).

With few active inputs this needs no tape and no second sweep. Each direction is a copy of the
body's symbolic derivative, in which the zeros and ones of its seed fold away; or, in a kernel, the
directions are side by side in the lanes of a vector.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.compiler.backends.kernel.layout import FEWEST_IN_A_VECTOR
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import active_positions, free_values, inputs_of, operands
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Loop, Op, Region, Spliced, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import is_native
from workbench.compiler.passes.autodiff.segments import with_segments
from workbench.compiler.passes.loops.strategies.base import Mode
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.fallback import recomputed
from workbench.compiler.rewrite import Context, switch
from workbench.runtime.tangents import Perturbed, instantiated

#: How far back from a loop the search for fewer active inputs goes.
_LONGEST_PRELUDE = 400
#: No more tangents are carried, whatever the config says: each is a copy of the body.
_MOST_DIRECTIONS = 64
#: XLA would take over a few seconds to compile more operations.
_MOST_OPERATIONS = 4000
#: With more variables and tangents than this, each direction costs as much as the first.
_REGISTERS = 32
_FEWEST_IN_LANES = 3


IN_LANES = switch(
    "tangents_in_lanes", "loop", "Carry the tangents side by side in a vector.", "layout"
)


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
    """Some operations with their derivative, ready to be copied once for each direction.

    With `lanes`, each tangent has a last axis of that many directions.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        moving: Perturbed,
        lanes: int = 0,
    ) -> None:
        moved, run = _activity(inputs), as_function(ops, inputs, outputs)

        def one(primals: Any, seeds: Any) -> Any:
            results, tangents = moved.jvp(run, primals, moved.put(seeds, primals))
            return results, list(map(instantiated, moving.take(tangents)))

        def both(*args: Any) -> list[Any]:
            push = jax.vmap(one, (None, -1), (None, -1)) if lanes else one
            results, tangents = push(args[: len(inputs)], args[len(inputs) :])
            return [*results, *tangents]

        b, extra = Builder(), (lanes,) * bool(lanes)
        params = [value.fresh() for value in inputs]
        params += [
            Value(x.type.with_shape(x.shape + extra), active=True) for x in moved.take(inputs)
        ]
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
    name, rank, decisions = "tangents", 1, (IN_LANES,)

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

    def _by_layout(self) -> dict[bool, Estimate]:
        """As copies, and as lanes if it is to be a kernel."""
        on, ops, count = self.on, self.loop.body.ops, self._seeds.directions
        # The directions share the partial derivatives. They are copies with one index, so they
        # never cost what a gather for as many rows would.
        one, every = estimate.linear_work(ops, on), estimate.linear_work(ops, on, count)
        is_spilled = (1 + count) * sum(x.entry.active for x in self.loop.carries) > _REGISTERS
        # XLA runs the copies side by side, as it does the elements of a vector.
        copies = count * one if is_spilled or on.is_kernel else min(every, count * one)
        # In a kernel they need no addresses, and fill the time that the value's own chain waits.
        each = 1 if on.is_kernel else 1.5
        found = {False: self._estimate(one / 2 + each * copies, count)}
        is_narrow = all(x.size < 2 * on.vector_length for op in ops for x in op.results if x.active)
        if on.is_kernel and count >= _FEWEST_IN_LANES and is_narrow:
            vectors = estimate.linear_work(ops, on, _lanes(count))
            found[True] = self._estimate(one + 1.3 * vectors, 1)
        return found

    def _estimate(self, work: float, copies: int) -> Estimate:
        on, ops, count = self.on, self.loop.body.ops, self._seeds.directions
        value = estimate.value_sweep(self.loop, on)
        kernels, rows = ([*xs, *[x for x in xs if x.active] * count] for xs in value[2:4])
        sweep = value._replace(work=value.work + work, kernels=kernels, rows=rows)
        # The Jacobian is stacked, checked and contracted, and the loop is there as a fallback.
        stacked = count * sum(x.type.nbytes for x in self.loop.results if x.active)
        after = 2 * stacked * on.byte + 2 * estimate.launches(ops[-1:], on) * (2 + count)
        after += self.context.target.stall
        size = (2 + copies) * estimate.operations(ops)
        doubt = None
        if size > _MOST_OPERATIONS or (copies == count and any(op.regions for op in ops)):
            doubt = "each tangent would be a copy of a large body"
        return Estimate(sweep.seconds(on) + after + size * on.compiling, stacked, doubt)

    def estimate(self) -> Estimate:
        by_layout = self._by_layout()
        sure = {x: own for x, own in by_layout.items() if own.doubt is None}
        return by_layout[self.context.quickest(sure) if sure else False]

    def build(self, b: Builder) -> Sequence[Value]:
        count, site = self._seeds.directions, self.loop.site
        carried = "1 derivative is" if count == 1 else f"{count} derivatives are"
        step = f"{carried} carried forward with its variables, so it needs no backward pass"
        self.context.did(self.loop, step, closed=False)
        in_lanes = False
        if True in (by_layout := self._by_layout()):
            seconds = {x: own.seconds for x, own in by_layout.items()}
            default = by_layout[True] == self.estimate()
            in_lanes = self.context.decide(IN_LANES, site, default, at=self.loop, estimates=seconds)
        return _with_tangents(b, self.loop, self._seeds, self.context, _lanes(count) * in_lanes)


def _lanes(directions: int) -> int:
    return max(directions, FEWEST_IN_A_VECTOR)


def _with_tangents(
    b: Builder, loop: Loop, seeds: _Seeds, context: Context, lanes: int
) -> list[Value]:
    """Append the loop as an operation whose derivative comes from carried tangents."""
    inputs = inputs_of([*seeds.prelude, loop])

    def region(build: Callable[[Builder, Loop, list[Value]], list[Value]]) -> Region:
        inner, params = Builder(), [value.fresh() for value in inputs]
        inner.copy([*seeds.prelude, loop], dict(zip(inputs, params, strict=True)))
        copied = inner.ops.pop()
        assert isinstance(copied, Loop)
        return pruned(inner.finish(params, build(inner, copied, params)))

    def jacobian(inner: Builder, copied: Loop, params: list[Value]) -> list[Value]:
        directions = _directions(inner, copied, params)
        if not lanes:
            return _carrying(inner, copied, directions, context)
        padded = directions + directions[-1:] * (lanes - len(directions))
        stacked = {x: inner.stack([own[x] for own in padded], len(x.shape)) for x in directions[0]}
        found, count = _carrying(inner, copied, [stacked], context, lanes), len(loop.results)
        columns = (
            inner.row(x, k, len(x.shape) - 1) for k in range(len(directions)) for x in found[count:]
        )
        return [*found[:count], *columns]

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


def _carrying(
    b: Builder, loop: Loop, directions: list[Env], context: Context, lanes: int = 0
) -> list[Value]:
    """The loop's results, and then the tangents of the active ones in each direction."""
    body = with_segments(loop.body, context, loop.site)
    shared = free_values(body)
    push = _Pushforward(
        body.ops, [*body.params, *shared], body.results, _activity(loop.results), lanes
    )
    new_loop = LoopBuilder(b, loop)
    new_loop.keep(loop.carries)
    primals = [*(new_loop.env[param] for param in loop.body.params), *shared]
    carries = [carry for carry in loop.carries if carry.entry.active]

    nexts, rows = [], []
    for k, direction in enumerate(directions):
        types = (c.init.type.with_shape(c.init.shape + (lanes,) * bool(lanes)) for c in carries)
        starts = [
            direction.get(c.init) or b.full(x, 0) for c, x in zip(carries, types, strict=True)
        ]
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
