"""Factorisations and triangular solves, as loops over columns that each update a whole matrix.

They follow LAPACK in what they read, in how they pivot and in what a failure gives. Leading axes
are stacks of matrices.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.compiler.ir.nodes import Op
from workbench.compiler.ir.ops import small

Function = Callable[..., Sequence[Array]]

#: Up to this order the loops are unrolled, and past the other LAPACK's blocked code is the quicker.
_LARGEST_UNROLLED, _LARGEST = 4, 32


def _by_order(
    op: Op, unrolled: Callable[[Op], Function | None], looped: Function
) -> Function | None:
    *_, rows, columns = op.args[0].shape
    if rows != columns or rows > _LARGEST or not op.args[0].type.is_float:
        return None
    return (rows <= _LARGEST_UNROLLED and unrolled(op)) or looped


def _at(x: Array, index: Array, axis: int) -> Array:
    """x[index] along an axis, which is kept."""
    return lax.dynamic_slice_in_dim(x, index, 1, axis % x.ndim, allow_negative_indices=False)


def _numbers(a: Array) -> tuple[Array, Array]:
    """Those of the rows and of the columns."""
    numbers = jnp.arange(a.shape[-1]).reshape((1,) * (a.ndim - 1) + (-1,))
    return numbers.mT, numbers


def cholesky(op: Op) -> Function | None:
    def looped(a: Array) -> list[Array]:
        rows, columns = _numbers(a)

        def eliminate(k: Array, upper: Array) -> Array:
            row = _at(upper, k, -2)
            pivot = _at(row, k, -1)
            row = row / jnp.where(pivot > 0, lax.sqrt(pivot), np.nan)
            return jnp.where(rows > k, upper - row.mT * row, jnp.where(rows == k, row, upper))

        upper = lax.fori_loop(0, a.shape[-1], eliminate, a.mT)
        # A pivot that is not positive spoils every later one.
        is_sound = upper[..., -1:, -1:] > 0
        return [jnp.where(is_sound, jnp.where(rows >= columns, upper.mT, 0), np.nan)]

    return _by_order(op, small.cholesky, looped)


def _swapped(x: Array, k: Array, pivot: Array, rows: Array) -> tuple[Array, Array]:
    """With row k and the row that `pivot` numbers in each other's places; and the new row k."""
    if pivot.size == 1:
        chosen = _at(x, pivot.reshape(()), -2)
    else:
        chosen = jnp.sum(jnp.where(rows == pivot, x, 0), -2, x.dtype, keepdims=True)
    return jnp.where(rows == k, chosen, jnp.where(rows == pivot, _at(x, k, -2), x)), chosen


def lu(op: Op) -> Function | None:
    def looped(a: Array) -> list[Array]:
        (rows, columns), n = _numbers(a), a.shape[-1]

        def eliminate(k: Array, state: list[Array]) -> list[Array]:
            a, pivots, order = state
            column = _at(a, k, -1)
            sizes = jnp.where((rows >= k) & (column == column), abs(column), -1)
            largest = jnp.max(sizes, -2, keepdims=True)
            pivot = jnp.min(
                jnp.where((sizes == largest) & (rows >= k), rows, n - 1), -2, keepdims=True
            )
            (a, row), (column, divisor) = (_swapped(x, k, pivot, rows) for x in (a, column))
            factors = column / jnp.where(largest == 0, 1, divisor)
            below = jnp.where(columns > k, a - factors * row, jnp.where(columns == k, factors, a))
            pivots, order = jnp.where(rows == k, pivot, pivots), _swapped(order, k, pivot, rows)[0]
            return [jnp.where(rows > k, below, a), pivots, order]

        start = jnp.broadcast_to(rows, (*a.shape[:-1], 1))
        a, *numbers = lax.fori_loop(0, n, eliminate, [a, start, start])
        return [a, *(x[..., 0].astype(np.int32) for x in numbers)]

    return _by_order(op, small.lu, looped)


def permutation(op: Op) -> Function:
    def looped(pivots: Array) -> list[Array]:
        size, pivots = op.result.shape[-1], pivots[..., None]
        rows = jnp.arange(size, dtype=pivots.dtype).reshape((1,) * (pivots.ndim - 2) + (-1, 1))

        def swap(k: Array, order: Array) -> Array:
            return _swapped(order, k, _at(pivots, k, -2), rows)[0]

        start = jnp.broadcast_to(rows, (*op.result.shape, 1))
        return [lax.fori_loop(0, pivots.shape[-2], swap, start)[..., 0]]

    return looped


def triangular_solve(op: Op) -> Function | None:
    params = op.params
    is_flipped = params["transpose_a"] == params["left_side"]
    is_forward = params["lower"] != is_flipped

    def looped(a: Array, b: Array) -> list[Array]:
        (rows, _), n = _numbers(a), a.shape[-1]
        a, b = a.mT if is_flipped else a, b if params["left_side"] else b.mT

        def substitute(done: Array, b: Array) -> Array:
            k = done if is_forward else n - 1 - done
            column, x = _at(a, k, -1), _at(b, k, -2)
            x = x if params["unit_diagonal"] else x / _at(column, k, -2)
            is_waiting = rows > k if is_forward else rows < k
            return jnp.where(is_waiting, b - column * x, jnp.where(rows == k, x, b))

        solved = lax.fori_loop(0, n, substitute, b)
        return [solved if params["left_side"] else solved.mT]

    return _by_order(op, small.triangular_solve, looped)
