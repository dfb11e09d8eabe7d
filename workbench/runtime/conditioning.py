"""Whether a matrix that stands for a sum over data keeps the digits of that sum."""

import jax.numpy as jnp
from jax import Array, lax

from workbench.runtime.maps import product
from workbench.runtime.predicates import everywhere

#: Each round halves the exponents by which the scales of rows and columns differ.
_ROUNDS = 6


def is_in_range(matrix: Array, offset: Array) -> Array:
    """Whether nothing has overflowed, and no member's matrix has underflowed."""
    info, size = jnp.finfo(matrix.dtype), jnp.abs(matrix)
    is_normal = jnp.max(size, (-2, -1)) > float(info.tiny / info.eps)
    is_finite = jnp.isfinite(size).all() & jnp.isfinite(offset).all()
    return jnp.asarray(everywhere(is_finite & jnp.all(is_normal)))


def is_well_conditioned(matrix: Array) -> Array:
    """Whether it loses under two fifths of the digits, whatever the units of its rows and columns.

    Of a Gram matrix, half of that loss is the data's own.
    """

    def balanced(_: Array, a: Array) -> Array:
        rows, columns = (jnp.max(jnp.abs(a), axis, keepdims=True) for axis in (-1, -2))
        return a * lax.rsqrt(rows) * lax.rsqrt(jnp.where(columns > 0, columns, 1))

    a = lax.stop_gradient(matrix if matrix.shape[-2] <= matrix.shape[-1] else matrix.mT)
    a = lax.fori_loop(0, _ROUNDS, balanced, a)
    square = product("...ik,...jk->...ij", a, a)
    largest = jnp.max(jnp.sum(jnp.abs(square), -1, keepdims=True), -2, keepdims=True)
    floor = largest * float(jnp.finfo(a.dtype).eps) ** 0.8
    eye = jnp.broadcast_to(jnp.eye(square.shape[-1], dtype=a.dtype), square.shape)
    return jnp.asarray(everywhere(jnp.isfinite(jnp.linalg.cholesky(square - floor * eye))))
