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


def _batch_first(batch: BatchAxes, rank: int) -> list[int]:
    return [*batch.axes, *(axis for axis in range(rank) if axis not in batch.axes)]


def packed(b: Builder, values: Sequence[Value], batch: BatchAxes, leading: int = 0) -> Value:
    """The values as one vector in each member. The first `leading` axes stay where they are."""
    parts = []
    for value in values:
        order = [leading + axis for axis in _batch_first(batch, len(value.shape) - leading)]
        value = b.emit("transpose", value, axes=(*range(leading), *order))
        outer = value.shape[: leading + len(batch.axes)]
        parts.append(b.reshape(value, (*outer, value.size // int(np.prod(outer)))))
    return b.emit("concat", *parts, axis=leading + len(batch.axes))


def unpacked(b: Builder, vector: Value, like: Sequence[Value], batch: BatchAxes) -> list[Value]:
    """The inverse of `packed`."""
    values = []
    for value, (start, limit) in zip(like, _spans(like, batch), strict=True):
        order = _batch_first(batch, len(value.shape))
        part = b.reshape(
            b.rows(vector, start, limit, axis=len(batch.axes)), [value.shape[k] for k in order]
        )
        values.append(b.emit("transpose", part, axes=tuple(map(order.index, range(len(order))))))
    return values


def _spans(values: Sequence[Value], batch: BatchAxes) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(batch.width([value]) for value in values)]))


def matrices(b: Builder, part: LinearPart, batch: BatchAxes) -> tuple[Value, Value]:
    """The moved and the scaled part, each of shape (*batch, targets, sources)."""
    width = batch.width(part.params)
    eye = np.eye(width, dtype=part.params[0].dtype)
    basis = {}
    for param, (start, limit) in zip(part.params, _spans(part.params, batch), strict=True):
        shape = [1 if axis in batch.axes else n for axis, n in enumerate(param.shape)]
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
            columns = packed(b, [batcher.rows(target) for target in targets], batch, leading=1)
            for axis, n in enumerate(batch.matrices, 1):
                columns = b.rows(columns, 0, n, axis=axis)
            return b.move_axis(columns, 0, -1)

        return matrix(part.moved), matrix(part.scaled)


def times_vector(b: Builder, matrix: Value, vector: Value) -> Value:
    """The product in each member."""
    *members, width = vector.shape
    if width == 1:
        return b.emit("mul", b.reshape(matrix, matrix.shape[:-1]), vector)
    if matrix.size == matrix.shape[-2] * width:
        dims = (((len(members),), (1,)), ((), ()))
        return b.emit("dot", vector, b.reshape(matrix, matrix.shape[-2:]), dims=dims, exact=True)
    batch = tuple(range(len(members)))
    matrix = b.broadcast(matrix, (*members, *matrix.shape[-2:]))
    return b.emit(
        "dot", matrix, vector, dims=(((len(batch) + 1,), (len(batch),)), (batch, batch)), exact=True
    )
