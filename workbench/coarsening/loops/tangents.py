"""Differentiating a loop in forward mode, with the tangents carried beside the state (rule C5).

With few active inputs this needs no tape and no second sweep. Each direction is a copy of the
body's symbolic derivative, in which the zeros and ones of its seed fold away.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from workbench.coarsening.loops.draft import Draft
from workbench.coarsening.loops.fallback import recomputed
from workbench.coarsening.segments import with_segments
from workbench.frontend.jaxprs import trace_into
from workbench.ir.analysis import free_values, inputs_of, operands
from workbench.ir.builder import Builder, Env, rewritten
from workbench.ir.constants import constant
from workbench.ir.emit import as_function
from workbench.ir.nodes import Loop, Op, Region, Spliced, Value
from workbench.ir.ops import SPECS
from workbench.ir.prune import pruned
from workbench.passes import Context
from workbench.runtime.tangents import Perturbed

#: How far back from a loop the search for fewer active inputs goes.
_LONGEST_PRELUDE = 200


class Seeds(NamedTuple):
    """The active `inputs` of a loop, taken from before `prelude` if there are fewer of them there."""

    inputs: list[Value]
    prelude: list[Op]

    @property
    def directions(self) -> int:
        return sum(value.size for value in self.inputs)


def seeds_of(loop: Loop, earlier: Sequence[Op]) -> Seeds:
    frontier = dict.fromkeys(value for value in operands(loop) if value.active)
    best = Seeds(list(frontier), [])
    prelude: list[Op] = []
    for op in reversed(earlier):
        if op.kind in SPECS and op.result in frontier and len(prelude) < _LONGEST_PRELUDE:
            del frontier[op.result]
            frontier |= dict.fromkeys(arg for arg in op.args if arg.active)
            prelude.insert(0, op)
            if Seeds(list(frontier), prelude).directions < best.directions:
                best = Seeds(list(frontier), list(prelude))
    return best


def _pushforward(ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> Region:
    """A region from `inputs` and the tangents of the active ones, to `outputs` and likewise."""
    moved, moving = (Perturbed(tuple(x.active for x in values)) for values in (inputs, outputs))
    run = as_function(ops, inputs, outputs)

    def both(*args: Any) -> list[Any]:
        results, tangents = moved.jvp(
            run, args[: len(inputs)], moved.put(args[len(inputs) :], inputs)
        )
        return [*results, *moving.take(tangents)]

    b = Builder()
    params = [value.fresh() for value in (*inputs, *moved.take(inputs))]
    return pruned(b.finish(params, trace_into(b, both, params)))


def _pushed(
    b: Builder, push: Region, primals: Sequence[Value], tangents: Sequence[Value], count: int
) -> list[Value]:
    """The tangents for one direction. Its primal work is shared with the others by the builder."""
    with b.folding_zeros():
        return b.inline(push, [*primals, *tangents])[count:]


def with_tangents(b: Builder, loop: Loop, seeds: Seeds, context: Context) -> list[Value]:
    """Append the loop as an operation whose derivative comes from carried tangents."""
    ops = [*seeds.prelude, loop]
    inputs = inputs_of(ops)
    active = tuple(k for k, value in enumerate(inputs) if value.active)

    reference = Builder()
    params = [value.fresh() for value in inputs]
    reference.copy(ops, dict(zip(inputs, params, strict=True)))
    copied = reference.ops.pop()
    assert isinstance(copied, Loop)
    regions = [
        reference.finish(params, recomputed(reference, copied)),
        _jacobian(loop, seeds, inputs, context),
    ]
    results = [result.fresh() for result in loop.results]
    label = loop.site.replace("-", "_")
    return b.append(
        Spliced(
            kind="forward",
            args=inputs,
            results=results,
            regions=list(map(pruned, regions)),
            active=active,
            label=label,
        )
    )


def _jacobian(original: Loop, seeds: Seeds, inputs: list[Value], context: Context) -> Region:
    b = Builder()
    params = [value.fresh() for value in inputs]
    env = b.copy([*seeds.prelude, original], dict(zip(inputs, params, strict=True)))
    loop = b.ops.pop()
    assert isinstance(loop, Loop)

    # The tangents of the loop's operands, for each element of the active inputs.
    handed = [value for value in inputs_of([original]) if value.active]
    push = _pushforward(seeds.prelude, inputs, handed)
    directions: list[Env] = []
    for varied in (value for value in inputs if value.active):
        for unit in np.eye(varied.size, dtype=varied.dtype):
            seed = [
                constant(unit.reshape(x.shape)) if x is varied else b.full(x.type, 0)
                for x in inputs
                if x.active
            ]
            tangents = _pushed(b, push, params, seed, len(handed))
            directions.append(dict(zip((env[value] for value in handed), tangents, strict=True)))

    def tangent(direction: Env, value: Value) -> Value:
        return direction.get(value) or b.full(value.type, 0)

    body = with_segments(rewritten(loop.body), context, loop.site)
    shared = free_values(body)
    outputs = [*body.results]
    wanted = [
        *(carry.entry.active for carry in loop.carries),
        *(row.active for _, row in loop.writes),
    ]
    push = _pushforward(body.ops, [*body.params, *shared], outputs)

    draft = Draft(b, loop)
    draft.keep(loop.carries)
    primals = [*(draft.env[param] for param in loop.body.params), *shared]
    columns = []
    for k, direction in enumerate(directions):
        own = [
            draft.carry(tangent(direction, c.init), f"d{k}_{c.entry.name}")
            for c in loop.carries
            if c.entry.active
        ]
        own += [draft.read(tangent(direction, array)) for array, row in loop.reads if row.active]
        own += [tangent(direction, value) for value in shared if value.active]
        pushed = iter(_pushed(draft.body, push, primals, own, len(outputs)))
        every = [
            next(pushed) if x.active else draft.body.full(x.type, 0) if flag else x
            for x, flag in zip(outputs, wanted, strict=True)
        ]
        columns.append(every)
    results = draft.body.inline(push, [*primals, *own])[: len(outputs)]

    count = loop.carried
    nexts = [x for column in columns for x in compress(column[:count], wanted[:count])]
    rows = [x for column in columns for x in compress(column[count:], wanted[count:])]
    exits, arrays = draft.finish(
        [*results[:count], *nexts], [*results[count:], *rows], is_settled=True
    )
    carried, stacked = iter(exits[count:]), iter(arrays[len(outputs) - count :])
    found = [*exits[:count], *arrays[: len(outputs) - count]]
    for _ in directions:
        for k, (result, flag) in enumerate(zip(loop.results, wanted, strict=True)):
            if result.type.has_tangent:
                found.append(
                    next(carried if k < count else stacked) if flag else b.full(result.type, 0)
                )
    return b.finish(params, found)
