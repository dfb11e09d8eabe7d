"""The matrix of a linear map, from applying its operations to a basis."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from workbench.compiler.analysis.linear_axes import BatchAxes
from workbench.compiler.analysis.linearity import LinearPart
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import Value
from workbench.compiler.passes.loops.transforms.batching import Batcher


def _lanes_first(lanes: BatchAxes, rank: int) -> list[int]:
    return [*lanes.axes, *(axis for axis in range(rank) if axis not in lanes.axes)]


def packed(b: Builder, values: Sequence[Value], lanes: BatchAxes, leading: int = 0) -> Value:
    """The values as one vector in each lane. The first `leading` axes stay where they are."""
    parts = []
    for value in values:
        order = [leading + axis for axis in _lanes_first(lanes, len(value.shape) - leading)]
        value = b.emit("transpose", value, axes=(*range(leading), *order))
        outer = value.shape[: leading + len(lanes.axes)]
        parts.append(b.reshape(value, (*outer, value.size // int(np.prod(outer)))))
    return b.emit("concat", *parts, axis=leading + len(lanes.axes))


def unpacked(b: Builder, vector: Value, like: Sequence[Value], lanes: BatchAxes) -> list[Value]:
    """The inverse of `packed`."""
    values = []
    for value, (start, limit) in zip(like, _spans(like, lanes), strict=True):
        order = _lanes_first(lanes, len(value.shape))
        part = b.reshape(
            b.rows(vector, start, limit, axis=len(lanes.axes)), [value.shape[k] for k in order]
        )
        values.append(b.emit("transpose", part, axes=tuple(map(order.index, range(len(order))))))
    return values


def _spans(values: Sequence[Value], lanes: BatchAxes) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(lanes.width([value]) for value in values)]))


def matrices(b: Builder, part: LinearPart, lanes: BatchAxes) -> tuple[Value, Value]:
    """The moved and the scaled part, each of shape (*lanes, targets, sources)."""
    width = lanes.width(part.params)
    eye = np.eye(width, dtype=part.params[0].dtype)
    basis = {}
    for param, (start, limit) in zip(part.params, _spans(part.params, lanes), strict=True):
        shape = [1 if axis in lanes.axes else n for axis, n in enumerate(param.shape)]
        basis[param] = b.broadcast(
            constant(eye[:, start:limit].reshape(width, *shape)), (width, *param.shape)
        )
    with b.folding_zeros():
        if width == 1:
            batcher = Batcher(
                b, part.ops, 1, {}, {param: b.row(ones, 0) for param, ones in basis.items()}
            )
        else:
            batcher = Batcher(b, part.ops, width, basis)

        def matrix(targets: list[Value]) -> Value:
            columns = packed(b, [batcher.rows(target) for target in targets], lanes, leading=1)
            for axis, n in enumerate(lanes.matrices, 1):
                columns = b.rows(columns, 0, n, axis=axis)
            return b.move_axis(columns, 0, -1)

        return matrix(part.moved), matrix(part.scaled)


def times_vector(b: Builder, matrix: Value, vector: Value) -> Value:
    """The product in each lane."""
    *lanes, width = vector.shape
    if width == 1:
        return b.emit("mul", b.reshape(matrix, matrix.shape[:-1]), vector)
    if matrix.size == matrix.shape[-2] * width:
        dims = (((len(lanes),), (1,)), ((), ()))
        return b.emit("dot", vector, b.reshape(matrix, matrix.shape[-2:]), dims=dims, exact=True)
    batch = tuple(range(len(lanes)))
    matrix = b.broadcast(matrix, (*lanes, *matrix.shape[-2:]))
    return b.emit(
        "dot", matrix, vector, dims=(((len(lanes) + 1,), (len(lanes),)), (batch, batch)), exact=True
    )
