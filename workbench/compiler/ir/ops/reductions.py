"""Reductions along axes, and products of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.nodes import BOOL, Op, Shape, Type, Value
from workbench.compiler.ir.ops import small
from workbench.compiler.ir.ops.shapes import along_later_axes, ints, shifted
from workbench.compiler.ir.table import ALL, Cost, Derivative, Rows, define, everywhere

_FULL = {
    "float32": lax.DotAlgorithmPreset.F32_F32_F32,
    "float64": lax.DotAlgorithmPreset.F64_F64_F64,
}


def _without(shape: Shape, axes: Shape) -> list[int]:
    return [n for axis, n in enumerate(shape) if axis not in axes]


def _of_one_term(b: Builder, x: Value, axes: Shape) -> Value | None:
    is_single = all(x.shape[axis] == 1 for axis in axes)
    return b.reshape(x, _without(x.shape, axes)) if is_single else None


def _remaining_axis(op: Op, position: int, axis: int) -> int | None:
    axes = op.params["axes"]
    return None if axis in axes else axis - sum(k < axis for k in axes)


def _reduction(kind: str, primitive: str, function: str, combines: str, **facts: Any) -> None:
    def read(b: Builder, x: Value, axes: Sequence[int]) -> Value | None:
        is_bitwise = combines in ("and", "or") and x.dtype != BOOL
        return None if is_bitwise else b.emit(kind, x, axes=ints(sorted(axes)))

    define(
        kind,
        primitives={primitive: read},
        infer=lambda x, axes: x.with_shape(_without(x.shape, axes)),
        code=f"{function}({{0}}, {{axes}})",
        fold=lambda x, axes: getattr(np, kind)(x, axis=axes),
        domain=everywhere,
        cost=Cost.CHEAP,
        combines=combines,
        axis=_remaining_axis,
        batch=along_later_axes,
        **{"simplify": _of_one_term} | facts,
    )


_reduction("sum", "reduce_sum", "lax.reduce_sum", "add", partials=Derivative.LINEAR, linear=ALL)
_reduction("prod", "reduce_prod", "lax.reduce_prod", "mul", partials=Derivative.BY_JAX)
_reduction("amax", "reduce_max", "jnp.max", "max", partials=Derivative.BY_JAX, simplify=None)
_reduction("amin", "reduce_min", "jnp.min", "min", partials=Derivative.BY_JAX, simplify=None)
_reduction("any", "reduce_or", "jnp.any", "or", partials=Derivative.ZERO)
_reduction("all", "reduce_and", "jnp.all", "and", partials=Derivative.ZERO)


def subscripts(left: int, right: int, dims: Any) -> tuple[list[int], list[int], list[int]]:
    """A contraction of operands of these ranks, as the index lists of an einsum."""
    (left_sum, right_sum), (left_batch, right_batch) = dims
    shared = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch), strict=True))
    a, b = list(range(left)), [shared.get(axis, left + axis) for axis in range(right)]
    free = [i for i in a if i not in shared.values()] + [i for i in b if i >= left]
    return a, b, [*left_batch, *free]


def subscripts_of(dot: Op) -> tuple[list[int], list[int], list[int]]:
    """The indices of a product's two operands and of its result, as in an einsum."""
    return subscripts(len(dot.args[0].shape), len(dot.args[1].shape), dot.params["dims"])


def multiply_adds(dot: Op) -> int:
    (summed, _), _ = dot.params["dims"]
    return dot.result.size * math.prod(dot.args[0].shape[axis] for axis in summed)


def _read_dot(
    b: Builder,
    x: Value,
    y: Value,
    dimension_numbers: Any,
    preferred_element_type: Any,
    precision: Any,
) -> Value | None:
    """`exact` is the level of precision that it asks for, by name."""
    # NumPy holds that float64 equals None.
    is_widened = preferred_element_type is not None and preferred_element_type != x.dtype
    if x.dtype != y.dtype or is_widened or x.dtype == BOOL:
        return None
    if precision and precision is _FULL.get(x.dtype.name):
        precision = (lax.Precision.HIGHEST,)
    if precision and not isinstance(precision, tuple):
        return None
    exact = max(precision, key=lambda level: level.value).name.lower() if precision else False
    dims = tuple(tuple(map(ints, pair)) for pair in dimension_numbers)
    return b.emit("dot", x, y, dims=dims, exact=exact)


def _dot_type(a: Type, b: Type, dims: Any, exact: bool | str) -> Type:
    left, right, out = subscripts(len(a.shape), len(b.shape), dims)
    sizes = dict(zip((*left, *right), (*a.shape, *b.shape), strict=True))
    return a.with_shape([sizes[index] for index in out])


def _folded_dot(a: Any, b: Any, dims: Any, exact: bool | str) -> Any:
    left, right, out = subscripts(a.ndim, b.ndim, dims)
    return np.einsum(a, left, b, right, out)


def _is_identity(x: Value) -> bool:
    matrix = isinstance(x.const, np.ndarray) and len(x.shape) == 2
    return matrix and np.array_equal(x.const, np.eye(x.shape[0]))


def _dot(b: Builder, x: Value, y: Value, dims: Any, exact: bool | str) -> Value | None:
    if not b.fold_zeros:
        return None
    if uniform(x) == 0 or uniform(y) == 0:
        return constant(0, x.dtype)
    (x_sum, y_sum), (batch, _) = dims
    if not batch and len(x_sum) == 1:
        if _is_identity(y):
            return b.move_axis(x, x_sum[0], -1)
        if _is_identity(x):
            return b.move_axis(y, y_sum[0], 0)
    return None


def _dot_axis(op: Op, position: int, axis: int) -> int | None:
    *sides, out = subscripts_of(op)
    return out.index(sides[position][axis]) if sides[position][axis] in out else None


def _batched_dot(b: Builder, op: Op, rows: Rows) -> Value:
    """A product of vectors becomes one of matrices, which an accelerator would round harder."""
    left, right = rows.stacked
    summed, batch = (
        (shifted(x) if left else x, shifted(y) if right else y) for x, y in op.params["dims"]
    )
    if left and right:
        position, batch = 0, ((0, *batch[0]), (0, *batch[1]))
    else:
        position = len(batch[0]) if left else len(op.args[0].shape) - len(summed[0])
    return b.move_axis(b.emit("dot", *rows.values, dims=(summed, batch), exact=True), position, 0)


define(
    "dot",
    primitives={"dot_general": _read_dot},
    operands=("a", "b"),
    infer=_dot_type,
    code="lax.dot_general({0}, {1}, {dims})",
    fold=_folded_dot,
    simplify=_dot,
    partials=Derivative.LINEAR,
    domain=everywhere,
    scales=(0, 1),
    cost=Cost.MULTIPLY_ADD,
    units=multiply_adds,
    axis=_dot_axis,
    batch=_batched_dot,
    decomposition=lambda op: small.product(op, *subscripts_of(op)),
)
