"""Affine maps x -> A x + b, held so that squaring them loses no digits.

A is kept as `diag(shift) + deviation`, where each shift is 0 or 1, whichever is nearer to the
diagonal. A small time step then keeps its digits, which 1 + h would round away, and so does a
decayed mode, which 1 - (1 - a) would.

Every number is clamped to a size at which products stay finite. A clamped result is wrong, and
is reported as such, but neither it nor its derivative is ever NaN.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def ceiling(dtype: Any) -> float:
    return math.pow(jnp.finfo(dtype).max, 0.4)


def clamped(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < ceiling(x.dtype), x, ceiling(x.dtype))


def product(subscripts: str, *operands: Array) -> Array:
    """`einsum` at full precision, which is not the default on accelerators."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def _shift(diagonal: Array) -> Array:
    return (diagonal > 0.5).astype(diagonal.dtype)


class DenseMap(NamedTuple):
    """A map held as matrices. Leading axes are independent members."""

    shift: Array
    deviation: Array
    offset: Array

    @classmethod
    def of(cls, moved: Array, scaled: Array, offset: Array) -> "DenseMap":
        """The map with A = `moved` + `scaled`, a sum that is never rounded."""
        eye = jnp.broadcast_to(np.eye(moved.shape[-1], dtype=moved.dtype), moved.shape)
        shift = _shift(jnp.diagonal(moved + scaled, axis1=-2, axis2=-1))
        return cls(shift, clamped(moved - eye * shift[..., None] + scaled), clamped(offset))

    @staticmethod
    def split(x: Array) -> Array:
        return x

    @staticmethod
    def joined(x: Array) -> Array:
        return x

    @staticmethod
    def norm(x: Array) -> Array:
        return jnp.max(jnp.abs(x), axis=-1)

    @staticmethod
    def chosen(taken: Array, new: Array, old: Array) -> Array:
        return jnp.where(jnp.broadcast_to(taken[..., None], new.shape), clamped(new), old)

    def apply(self, x: Array) -> Array:
        return self.shift * x + (product("...ij,...j->...i", self.deviation, x) + self.offset)

    def reach(self, x: Array) -> Array:
        """The size of the largest sum in `apply`, had nothing cancelled."""
        return self.norm(product("...ij,...j->...i", jnp.abs(self.deviation), jnp.abs(x)))

    def row_sizes(self) -> Array:
        return jnp.sum(jnp.abs(self.deviation), axis=-1)

    def squared(self) -> "DenseMap":
        shift, deviation, offset = self
        shifts = shift[..., :, None] + shift[..., None, :]
        square = shifts * deviation + product("...ij,...jk->...ik", deviation, deviation)
        eye = jnp.broadcast_to(np.eye(shift.shape[-1], dtype=shift.dtype), square.shape)
        return DenseMap.of(eye * shift[..., None], square, self.apply(offset))


class ScalarMap(NamedTuple):
    """A small map with each entry in an array of its own, which XLA keeps in registers."""

    shift: list[Array]
    deviation: list[list[Array]]
    offset: list[Array]

    @classmethod
    def of(cls, moved: Array, scaled: Array, offset: Array) -> "ScalarMap":
        dense = DenseMap.of(moved, scaled, offset)
        rows = [cls.split(row) for row in jnp.unstack(dense.deviation, axis=-2)]
        return cls(cls.split(dense.shift), rows, cls.split(dense.offset))

    @staticmethod
    def split(x: Array) -> list[Array]:
        return list(jnp.unstack(x, axis=-1))

    @staticmethod
    def joined(x: list[Array]) -> Array:
        return jnp.stack(x, axis=-1)

    @staticmethod
    def norm(x: list[Array]) -> Array:
        return reduce(jnp.maximum, map(jnp.abs, x))

    @staticmethod
    def chosen(taken: Array, new: list[Array], old: list[Array]) -> list[Array]:
        return [jnp.where(taken, clamped(a), b) for a, b in zip(new, old, strict=True)]

    def apply(self, x: list[Array]) -> list[Array]:
        rows = zip(self.shift, self.deviation, self.offset, x, strict=True)
        return [shift * own + (_dot(row, x) + offset) for shift, row, offset, own in rows]

    def reach(self, x: list[Array]) -> Array:
        sizes = [jnp.abs(v) for v in x]
        return self.norm([_dot([jnp.abs(v) for v in row], sizes) for row in self.deviation])

    def row_sizes(self) -> list[Array]:
        return [reduce(jnp.add, map(jnp.abs, row)) for row in self.deviation]

    def squared(self) -> "ScalarMap":
        old, size = self.shift, range(len(self.shift))
        columns = [[row[j] for row in self.deviation] for j in size]
        square = [
            [(old[i] + old[j]) * row[j] + _dot(row, columns[j]) for j in size]
            for i, row in enumerate(self.deviation)
        ]
        shift = [_shift(old[i] + square[i][i]) for i in size]
        for i in size:
            square[i][i] += old[i] - shift[i]
        rows = [[clamped(v) for v in row] for row in square]
        return ScalarMap(shift, rows, [clamped(v) for v in self.apply(self.offset)])


def _dot(row: list[Array], column: list[Array]) -> Array:
    return reduce(jnp.add, (a * b for a, b in zip(row, column, strict=True)))
