"""Operations that rearrange a whole array.

Their simplifications keep a normal form: a broadcast comes last, so that a value's shape tells
along which axes it varies; and no array is rearranged twice.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder, unbroadcast
from workbench.compiler.ir.nodes import Op, Shape, Type, Value
from workbench.compiler.ir.ops.elementwise import aligned
from workbench.compiler.ir.table import Cost, Derivative, Rows, define, everywhere


def ints(numbers: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, numbers))


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def along_later_axes(b: Builder, op: Op, rows: Rows) -> Value:
    """The batching of an operation on one array, along its `axes`."""
    return b.emit(op.kind, *rows.values, axes=shifted(op.params["axes"]))


def movement(kind: str, code: str, shape: Callable[..., Any], **facts: Any) -> None:
    """An operation that copies elements. `shape` takes the operands' shapes and the parameters."""

    def infer(*types: Type, **params: Any) -> Type:
        return types[0].with_shape(shape(*(t.shape for t in types), **params))

    usual = {
        "linear": (0,),
        "cost": Cost.CHEAP,
        "partials": Derivative.LINEAR,
        "domain": everywhere,
    }
    define(kind, code=code, infer=infer, moves=True, **usual | facts)


def _read_reshape(b: Builder, x: Value, new_sizes: Any, dimensions: Any) -> Value:
    x = x if dimensions is None else b.emit("transpose", x, axes=ints(dimensions))
    return b.reshape(x, ints(new_sizes))


def _reshape(b: Builder, x: Value, shape: Shape) -> Value | None:
    if x.shape == shape:
        return x
    if op := x.made_by("reshape"):
        return b.reshape(op.args[0], shape)
    if (op := x.made_by("broadcast")) and op.args[0].size == 1:
        return b.broadcast(b.reshape(op.args[0], ()), shape)
    if op and [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        kept = (own for own, n in zip(op.args[0].shape, x.shape, strict=True) if n != 1)
        return b.broadcast(
            b.reshape(op.args[0], [1 if n == 1 else next(kept) for n in shape]), shape
        )
    return None


def _reshaped_axis(op: Op, position: int, axis: int) -> int | None:
    old, new = op.args[0].shape, op.result.shape
    before = math.prod(old[:axis])
    same = (k for k, n in enumerate(new) if n == old[axis] and math.prod(new[:k]) == before)
    return next(same, None)


movement(
    "reshape",
    "jnp.reshape({0}, {shape})",
    lambda _, shape: shape,
    primitives={
        "reshape": _read_reshape,
        "squeeze": lambda b, x, dimensions: b.reshape(
            x, [n for axis, n in enumerate(x.shape) if axis not in dimensions]
        ),
    },
    fold=lambda x, shape: x.reshape(shape),
    simplify=_reshape,
    is_view=True,
    cost=Cost.FREE,
    is_transparent=True,
    axis=_reshaped_axis,
    batch=lambda b, op, rows: b.reshape(rows.values[0], (rows.count, *op.result.shape)),
)


def _read_broadcast(b: Builder, x: Value, shape: Any, broadcast_dimensions: Any) -> Value:
    if x.shape:
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = b.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return b.broadcast(x, ints(shape))


def _broadcast(b: Builder, x: Value, shape: Shape) -> Value | None:
    if x.size == math.prod(shape):
        return b.reshape(x, shape)
    if x.shape and x.size == 1:
        return b.broadcast(b.reshape(x, ()), shape)
    narrow = unbroadcast(x)
    return None if narrow is x else b.broadcast(narrow, shape)


movement(
    "broadcast",
    "jnp.broadcast_to({0}, {shape})",
    lambda _, shape: shape,
    primitives={"broadcast_in_dim": _read_broadcast},
    fold=np.broadcast_to,
    simplify=_broadcast,
    is_view=True,
    cost=Cost.FREE,
    is_transparent=True,
    axis=lambda op, position, axis: axis,
    batch=lambda b, op, rows: b.broadcast(aligned(b, op, rows)[0], (rows.count, *op.result.shape)),
)


def _transpose(b: Builder, x: Value, axes: Shape) -> Value | None:
    long = [axis for axis in axes if x.shape[axis] != 1]
    if long == sorted(long):
        return b.reshape(x, [x.shape[axis] for axis in axes])
    if op := x.made_by("transpose"):
        return b.emit("transpose", op.args[0], axes=tuple(op.params["axes"][axis] for axis in axes))
    if op := x.made_by("broadcast"):
        return b.emit("transpose", op.args[0], axes=axes) if op.args[0].shape else op.args[0]
    return None


movement(
    "transpose",
    "jnp.transpose({0}, {axes})",
    lambda x, axes: [x[axis] for axis in axes],
    primitives={
        "transpose": lambda b, x, permutation: b.emit("transpose", x, axes=ints(permutation))
    },
    fold=np.transpose,
    simplify=_transpose,
    is_view=True,
    axis=lambda op, position, axis: op.params["axes"].index(axis),
    batch=lambda b, op, rows: b.emit(op.kind, *rows.values, axes=(0, *shifted(op.params["axes"]))),
)


def _reverse(b: Builder, x: Value, axes: Shape) -> Value | None:
    if (op := x.made_by("reverse")) and op.params["axes"] == axes:
        return op.args[0]
    return x if all(x.shape[axis] == 1 for axis in axes) else None


movement(
    "reverse",
    "jnp.flip({0}, {axes})",
    lambda x, axes: x,
    primitives={"rev": lambda b, x, dimensions: b.emit("reverse", x, axes=ints(dimensions))},
    fold=lambda x, axes: np.flip(x, axes),
    simplify=_reverse,
    is_view=True,
    axis=lambda op, position, axis: None if axis in op.params["axes"] else axis,
    batch=along_later_axes,
)


def _read_iota(b: Builder, dtype: Any, shape: Any, dimension: int) -> Value:
    numbers = b.emit("iota", size=int(shape[dimension]), dtype=dtype)
    return _read_broadcast(b, numbers, shape, [dimension])


define(
    "iota",
    primitives={"iota": _read_iota},
    operands=(),
    infer=lambda size, dtype: Type((size,), dtype),
    code="lax.iota('{dtype}', {size})",
    fold=lambda size, dtype: np.arange(size, dtype=dtype),
    partials=Derivative.ZERO,
    domain=everywhere,
    cost=Cost.CHEAP,
)
