"""Products, factorisations, solves, gathers and scatters, decomposed for small operands.

Each function here takes an operation, and gives a JAX function of its operands that has its values
and calls no library; or None if the operands are too large. Leading axes are stacks of matrices.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.compiler.ir.nodes import Op

Decomposition = Callable[..., Sequence[Array]]

#: The code of a factorisation grows with the cube of the order.
LARGEST_ORDER = 8
#: Past this many multiply-adds a library's product is quicker; and past these, for each of a stack.
_LARGEST_PRODUCT, _LARGEST_STACKED = 4095, 512
_MOST_INDICES = 16


def _at(x: Array, index: int, axis: int) -> Array:
    """x[index] along an axis, which is kept."""
    return lax.index_in_dim(x, index, axis % x.ndim)


def _is_small_matrix(op: Op) -> bool:
    a = op.args[0]
    is_real = all(x.type.is_float and x.size for x in op.args)
    return is_real and a.shape[-1] == a.shape[-2] <= LARGEST_ORDER


def product(op: Op, left: list[int], right: list[int], out: list[int]) -> Decomposition | None:
    """`left`, `right` and `out` are its indices, as in an einsum."""
    sizes = dict(zip((*left, *right), (*op.args[0].shape, *op.args[1].shape), strict=True))
    summed = [index for index in sizes if index not in out]
    terms, work = math.prod(sizes[k] for k in summed), math.prod(sizes.values())
    stacked = math.prod(sizes[k] for k in out if k in left and k in right)
    # A long stack of vectors that share a matrix is a stack of small products too.
    is_thin = terms * min(op.result.shape or (1,)) <= LARGEST_ORDER**2 / 2
    is_stack = stacked > 1 and work <= stacked * _LARGEST_STACKED
    is_small = work <= _LARGEST_PRODUCT
    if not is_small and not (terms <= LARGEST_ORDER and (is_thin or is_stack)):
        return None

    def spread(x: Array, own: list[int]) -> Array:
        x = lax.transpose(x, [own.index(k) for k in (*summed, *out) if k in own])
        return lax.reshape(x, [terms, *(sizes[k] if k in own else 1 for k in out)])

    def decomposed(a: Array, b: Array) -> list[Array]:
        a, b = spread(a, left), spread(b, right)
        # XLA stores a sum and copies terms into their users; but a large sum goes to a library.
        if is_small and terms > 2:
            return [lax.reduce_sum(lax.mul(a, b), (0,))]
        return [reduce(lax.add, (lax.mul(_at(a, k, 0), _at(b, k, 0)) for k in range(terms)))[0]]

    return decomposed


def cholesky(op: Op) -> Decomposition | None:
    """As LAPACK's, it reads the lower triangle, and gives NaN unless that is positive definite."""

    def decomposed(a: Array) -> list[Array]:
        n, columns = a.shape[-1], list[Array]()
        rows = np.arange(n).reshape((1,) * (a.ndim - 2) + (n, 1))
        for j in range(n):
            column = reduce(lax.sub, (lax.mul(x, _at(x, j, -2)) for x in columns), _at(a, j, -1))
            root = lax.sqrt(pivot := _at(column, j, -2))
            columns.append(jnp.where(rows > j, column / root, jnp.where(rows == j, root, 0)))
        # A pivot that is not positive spoils every later one.
        return [jnp.where(pivot > 0, jnp.concatenate(columns, -1), np.nan)]

    return decomposed if _is_small_matrix(op) else None


def triangular_solve(op: Op) -> Decomposition | None:
    params = op.params
    is_flipped = params["transpose_a"] == params["left_side"]
    axis = -2 if params["left_side"] else -1

    def decomposed(a: Array, b: Array) -> list[Array]:
        def entry(i: int, j: int) -> Array:
            return _at(_at(a, j if is_flipped else i, -2), i if is_flipped else j, -1)

        solved: dict[int, Array] = {}
        for i in range(a.shape[-1])[:: 1 if params["lower"] != is_flipped else -1]:
            rest = reduce(
                lax.sub, (lax.mul(entry(i, j), x) for j, x in solved.items()), _at(b, i, axis)
            )
            solved[i] = rest if params["unit_diagonal"] else lax.div(rest, entry(i, i))
        return [jnp.concatenate([solved[i] for i in sorted(solved)], axis)]

    is_narrow = op.result.size <= math.prod(op.args[0].shape[:-2]) * _LARGEST_PRODUCT
    return decomposed if _is_small_matrix(op) and is_narrow else None


def _swapped(rows: list[Array], k: int, pivot: Array) -> list[Array]:
    """With row k and the later row that `pivot` numbers in each other's places."""
    chosen, later = rows[k], []
    for i in range(k + 1, len(rows)):
        chosen = jnp.where(pivot == i, rows[i], chosen)
        later.append(jnp.where(pivot == i, rows[k], rows[i]))
    return [*rows[:k], chosen, *later]


def lu(op: Op) -> Decomposition | None:
    """As LAPACK's, it pivots on the first of the largest entries, and passes over a zero column."""

    def decomposed(a: Array) -> list[Array]:
        n, stack = a.shape[-1], a.shape[:-2]
        rows, columns = [_at(a, i, -2) for i in range(n)], np.arange(n)[(None,) * (a.ndim - 1)]
        order, pivots = [jnp.full((*stack, 1, 1), i, np.int32) for i in range(n)], []
        for k in range(n):
            pivot, largest = jnp.full((*stack, 1, 1), k, np.int32), abs(_at(rows[k], k, -1))
            for i in range(k + 1, n):
                is_larger = (size := abs(_at(rows[i], k, -1))) > largest
                pivot, largest = jnp.where(is_larger, i, pivot), jnp.where(is_larger, size, largest)
            pivots.append(pivot)
            rows, order = _swapped(rows, k, pivot), _swapped(order, k, pivot)
            divisor = jnp.where(largest == 0, 1, _at(rows[k], k, -1))
            for i in range(k + 1, n):
                factor = _at(rows[i], k, -1) / divisor
                done = jnp.where(columns == k, factor, rows[i])
                rows[i] = jnp.where(columns > k, rows[i] - factor * rows[k], done)
        numbers = (jnp.concatenate(x, -1).reshape(*stack, n) for x in (pivots, order))
        return [jnp.concatenate(rows, -2), *numbers]

    return decomposed if _is_small_matrix(op) else None


def sort(op: Op) -> Decomposition | None:
    """By one key. As in JAX, ties keep their order, the two zeros tie, and NaN comes last."""
    key, axis = op.args[0], op.params["dimension"]

    def is_less(x: Array, y: Array) -> Array:
        return (x < y) | ((x == x) & (y != y)) if key.type.is_float else x < y

    def decomposed(*arrays: Array) -> list[Array]:
        count = key.shape[axis]
        rows = [[_at(x, k, axis) for x in arrays] for k in range(count)]
        # Swapping only neighbours keeps the order of ties.
        for turn in range(count):
            for k in range(turn % 2, count - 1, 2):
                swaps = is_less(rows[k + 1][0], rows[k][0])
                pairs = list(zip(rows[k], rows[k + 1], strict=True))
                rows[k] = [lax.select(swaps, y, x) for x, y in pairs]
                rows[k + 1] = [lax.select(swaps, x, y) for x, y in pairs]
        return [lax.concatenate(parts, axis) for parts in zip(*rows, strict=True)]

    is_short = all(x.type.is_plain and x.size for x in op.args) and key.shape[axis] <= LARGEST_ORDER
    return decomposed if is_short and op.params["num_keys"] == 1 else None


def _windows(
    indices: Array, shape: Sequence[int], sizes: Sequence[int], axes: Sequence[int]
) -> list[tuple[list[Array], Array]]:
    """For each vector of indices along these axes, where its window starts, and if that fits."""
    indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
    found, zero = [], jnp.zeros((), indices.dtype)
    for vector in indices.reshape(-1, len(axes)):
        starts = dict(zip(axes, vector, strict=True))
        fits = ((x >= 0) & (x <= shape[k] - sizes[k]) for k, x in starts.items())
        found.append(
            ([starts.get(k, zero) for k in range(len(shape))], reduce(operator.and_, fits))
        )
    return found


def _indices(op: Op) -> float:
    """How many windows a gather or scatter has, if they are all of one array."""
    is_plain = all(x.type.is_plain and x.size for x in op.args)
    is_stacked = op.params["dimension_numbers"].operand_batching_dims
    return math.prod(op.args[1].shape[:-1]) if is_plain and not is_stacked else math.inf


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
    return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def gather(op: Op) -> Decomposition | None:
    """XLA fuses any gather. As windows, those that are known in advance fold, and others merge."""
    dims, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]

    def decomposed(x: Array, indices: Array) -> list[Array]:
        parts = []
        for starts, fits in _windows(indices, x.shape, sizes, dims.start_index_map):
            part = lax.squeeze(_window(x, starts, sizes), dims.collapsed_slice_dims)
            is_filled = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            fill: Any = np.array(op.params["fill_value"], x.dtype) if is_filled else None
            parts.append(jnp.where(fits, part, fill) if is_filled else part)
        whole = jnp.stack(parts).reshape((*indices.shape[:-1], *parts[0].shape))
        return [jnp.moveaxis(whole, range(indices.ndim - 1, whole.ndim), dims.offset_dims)]

    return decomposed if _indices(op) <= (_MOST_INDICES if op.args[1].is_const else 1) else None


def scatter(combine: Callable[[Array, Array], Array]) -> Callable[[Op], Decomposition | None]:
    """For a scatter that gives a window `combine(old, update)`."""

    def decomposition(op: Op) -> Decomposition | None:
        dims = op.params["dimension_numbers"]

        def decomposed(x: Array, indices: Array, updates: Array) -> list[Array]:
            spans = iter(updates.shape[k] for k in dims.update_window_dims)
            sizes = [1 if k in dims.inserted_window_dims else next(spans) for k in range(x.ndim)]
            last = range(indices.ndim - 1, updates.ndim)
            parts = jnp.moveaxis(updates, dims.update_window_dims, last).reshape(-1, *sizes)
            windows = _windows(indices, x.shape, sizes, dims.scatter_dims_to_operand_dims)
            for (starts, fits), part in zip(windows, parts, strict=True):
                new = combine(old := _window(x, starts, sizes), part)
                if op.params["mode"] != lax.GatherScatterMode.CLIP:
                    new = jnp.where(fits, new, old)
                x = lax.dynamic_update_slice(x, new, starts, allow_negative_indices=False)
            return [x]

        return decomposed if _indices(op) <= _MOST_INDICES else None

    return decomposition
