"""Reads and writes at indices known in advance, as scanned arrays.

`x[i + 1]` in a `fori_loop` then becomes a slice when the loop is vectorised, and costs reverse mode
one row an iteration, not a whole array, when it is not.
"""

import math
from functools import partial

import numpy as np

from workbench.compiler.analysis.known_indices import Tables, known_integers
from workbench.compiler.analysis.loop_variables import Role, State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import INDEX, Carry, Loop, Op, Region, Value
from workbench.compiler.ir.ops.kept import row_update
from workbench.compiler.passes.loops.strategies.base import looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.rewrite import Context, Pass

SCANNED = rule("scanned", "index as a scan", "x[k(i)] is row i of x[k], when k is known in advance")

_MOST_ITERATIONS = 2**24
#: Rows that are read more than once are copied out only up to this many elements.
_LARGEST_COPY = 2**18
#: A recurrence reads wider ones where they lie.
_WIDEST_COPY = 32


def _rows_read(b: Builder, state: State, op: Op, tables: Tables) -> Value | None:
    """The windows that `op` reads, stacked."""
    array, *starts = op.args
    sizes, iterations = op.params["sizes"], state.loop.length or 0
    moving = [axis for axis, start in enumerate(starts) if state.varies(start)]
    if not moving or any(starts[axis] not in tables for axis in moving):
        return None
    # What does not vary is outside the loop, unless loop-invariant code motion is switched off.
    body = state.loop.body
    if any(x.op in body.ops or x in body.params for x in op.args if not state.varies(x)):
        return None
    is_worth_copying = op.result.size <= _WIDEST_COPY or Role.SEQUENTIAL not in state.roles.values()
    if iterations * op.result.size > max(array.size, _LARGEST_COPY * is_worth_copying):
        return None
    zero = constant(0, starts[0].dtype)
    fixed = [zero if axis in moving else start for axis, start in enumerate(starts)]
    spans = tuple(array.shape[axis] if axis in moving else size for axis, size in enumerate(sizes))
    order = (*moving, *(axis for axis in range(len(sizes)) if axis not in moving))
    block = b.emit("transpose", b.emit("window", array, *fixed, sizes=spans), axes=order)
    extents, rest = block.shape[: len(moving)], block.shape[len(moving) :]
    block = b.reshape(block, (math.prod(extents), *rest))

    window = [sizes[axis] for axis in moving]
    firsts = [
        np.clip(tables[starts[axis]].astype(np.int64), 0, array.shape[axis] - sizes[axis])
        for axis in moving
    ]
    offsets = np.ravel(np.ravel_multi_index(tuple(np.indices(window)), extents))
    indices = np.ravel_multi_index(firsts, extents)[:, None] + offsets

    def take(which: np.ndarray) -> Value:
        return b.emit("take", block, constant(which, INDEX), axis=0)

    # Overlapping windows are a few shifted slices. Anything else is one slice, or one gather.
    overlap = 1 < len(offsets) <= 8 and np.any(np.diff(indices.ravel()) != 1)
    rows = b.stack([take(column) for column in indices.T], 1) if overlap else take(indices.ravel())
    rows = b.reshape(rows, (iterations, *window, *rest))
    return b.emit(
        "transpose", rows, axes=(0, *(1 + order.index(axis) for axis in range(len(order))))
    )


def _rows_written(state: State, carry: Carry, tables: Tables) -> tuple[Value, np.ndarray] | None:
    """The row and its indices, if each iteration only sets the next row of this array."""
    op = carry.next.op
    if op is None or state.chain(carry) != [op] or state.is_read(carry):
        return None
    if row_update(op) == "set":
        _, index, row = op.args
    elif op.kind == "update" and op.args[1].shape == (1, *carry.entry.shape[1:]):
        _, row, index, *_ = op.args
    else:
        return None
    if index not in tables or row is carry.entry or op.args[0] is not carry.entry:
        return None
    indices = tables[index].astype(np.int64)
    inside = indices.min() >= 0 and indices.max() < carry.entry.shape[0]
    return (row, indices) if inside and set(np.diff(indices)) in ({1}, {-1}) else None


def _scanned(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    indexes = any(op.kind in ("window", "update") or row_update(op) for op in loop.body.ops)
    if not indexes or loop.length is None or not 1 < loop.length <= _MOST_ITERATIONS:
        return None
    # The arrays would take more operations than a call can have without being handed over.
    is_brief = context.hand_over(loop.body.ops, loop.length) > looped(loop, context, b.ops).seconds
    if is_brief and context.settings.choice("vectorise", loop.site) is not True:
        return None
    state = State(loop)
    tables = known_integers(state)
    windows = [op for op in loop.body.ops if op.kind == "window" and not state.varies(op.args[0])]
    read = {op.result: rows for op in windows if (rows := _rows_read(b, state, op, tables))}
    written = {
        carry: write for carry in loop.carries if (write := _rows_written(state, carry, tables))
    }
    if not read and not written:
        return None
    context.rewrote(
        SCANNED,
        loop,
        f"{len(read)} indexed reads and {len(written)} indexed writes",
        "scanned arrays",
    )

    new_loop = LoopBuilder(b, loop)
    kept = [carry for carry in loop.carries if carry not in written]
    new_loop.keep(kept)
    for window, rows in read.items():
        assert window.op is not None
        new_loop.env[window] = new_loop.read(rows, window.name)
    outputs = [*(row for row, _ in written.values()), *(row for _, row in loop.writes)]
    exits, arrays = new_loop.finish(
        new_loop.compute([carry.next for carry in kept]), new_loop.compute(outputs)
    )
    found = dict(zip(kept, exits, strict=True))
    for (carry, (_, indices)), rows in zip(written.items(), arrays, strict=False):
        rows = b.reshape(rows, (loop.length, *carry.init.shape[1:]))
        rows = rows if indices[1] > indices[0] else b.emit("reverse", rows, axes=(0,))
        before = b.rows(carry.init, 0, int(indices.min()))
        after = b.rows(carry.init, int(indices.max()) + 1, carry.init.shape[0])
        found[carry] = b.emit("concat", before, rows, after, axis=0)
    return [*(found[carry] for carry in loop.carries), *arrays[len(written) :]]


def _run(region: Region, context: Context) -> Region | None:
    return each_loop(region, partial(_scanned, context))


INDEXING = Pass("indexing", "Turns reads and writes at known indices into scanned arrays.", _run)
