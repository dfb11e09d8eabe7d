"""Simpler forms of reductions, gathers and scatters, which fuse and which show their batch axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from jax import lax

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant, foldable, uniform
from workbench.compiler.ir.nodes import Op, Opaque, Value
from workbench.compiler.ir.table import definition

#: A reduction of this many terms is elementwise work on slices, in an array of at least so many.
_FEW_TERMS, _FEWEST_ELEMENTS = 4, 128
#: A scatter into an axis this short is a choice for each element.
_SHORT_AXIS = 8


def short_reduction(b: Builder, op: Op, args: Sequence[Value]) -> Value | None:
    if not (combines := definition(op).combines) or len(op.params["axes"]) != 1:
        return None
    (x,), (axis,) = args, op.params["axes"]
    if x.shape[axis] > _FEW_TERMS or x.size < _FEWEST_ELEMENTS:
        return None
    return reduce(partial(b.emit, combines), (b.row(x, k, axis) for k in range(x.shape[axis])))


def _counted_axis(x: Value) -> int | None:
    """The axis along which `x` is 0, 1, 2 and so on, if it is the same along every other."""
    if foldable(x):
        numbers = np.indices(x.shape, sparse=True)
        return next(
            (k for k, own in enumerate(numbers) if own.size > 1 and (x.const == own).all()), None
        )
    op = x.op
    if op is None or op.kind == "iota":
        return None if op is None else 0
    if op.kind == "select" and (test := op.args[0].made_by("lt")):
        is_wrapped = test.args[0] is op.args[2] and uniform(test.args[1]) == 0
        return _counted_axis(op.args[2]) if is_wrapped else None
    if op.kind not in ("broadcast", "reshape", "convert") or x.dtype.itemsize < 4:
        return None
    axis = _counted_axis(op.args[0])
    if axis is None or op.kind != "reshape":
        return axis
    follow = definition(op).axis
    return follow and follow(op, 0, axis)


def with_batch_axes(b: Builder, op: Opaque) -> Opaque:
    """In `x[arange(n), k]` the first index only pairs each member with its own row."""
    array, indices, *rest = op.args
    dims, joined = op.params["dimension_numbers"], indices.made_by("concat")
    window_dims, collapsed, index_map, batching, indices_batching = dims
    columns = joined.args if joined and joined.params["axis"] == len(indices.shape) - 1 else []
    for j, column in enumerate(columns if len(columns) == len(index_map) else ()):
        axis, k = _counted_axis(column), index_map[j]
        if axis is None or axis in indices_batching or k not in collapsed:
            continue
        if indices.shape[axis] == array.shape[k]:
            others = b.emit("concat", *columns[:j], *columns[j + 1 :], axis=len(indices.shape) - 1)
            new = type(dims)(
                window_dims,
                tuple(x for x in collapsed if x != k),
                (*index_map[:j], *index_map[j + 1 :]),
                (*batching, k),
                (*indices_batching, axis),
            )
            params = {**op.params, "dimension_numbers": new}
            changed = replace(op, args=[array, others, *rest], params=params, identity=object())
            return with_batch_axes(b, changed)
    return op


def short_scatter(b: Builder, op: Opaque) -> Value | None:
    """One that changes a single element along a short axis, for each member of a batch."""
    if (how := definition(op).scatters) is None:
        return None
    (array, indices, updates), dims = op.args, op.params["dimension_numbers"]
    window_dims, collapsed, index_map, batching, indices_batching = dims
    if window_dims or len(index_map) != 1 or tuple(collapsed) != tuple(index_map):
        return None
    (axis,) = index_map
    n = array.shape[axis]
    if n > _SHORT_AXIS or updates.size != math.prod(array.shape[k] for k in batching):
        return None
    order = [own for _, own in sorted(zip(batching, indices_batching, strict=True))]
    order += [k for k in range(len(updates.shape)) if k not in order]

    def spread(x: Value) -> Value:
        moved = b.emit("transpose", b.reshape(x, updates.shape), axes=tuple(order))
        return b.reshape(moved, (*array.shape[:axis], 1, *array.shape[axis + 1 :]))

    index, new = spread(indices), spread(updates)
    if op.params["mode"] == lax.GatherScatterMode.CLIP:
        index = b.emit("min", b.emit("max", index, 0), n - 1)
    places = np.arange(n).reshape([n if k == axis else 1 for k in range(len(array.shape))])
    new = new if how == "set" else b.emit(how, array, new)
    return b.emit("select", b.emit("eq", index, constant(places, index.dtype)), new, array)
