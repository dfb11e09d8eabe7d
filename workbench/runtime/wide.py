"""A short product in 64 bits, inside a program that JAX may hold to 32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from workbench import compat


def _apply(high: Array, low: Array, x: Array) -> Array:
    matrix = high.astype(jnp.float64) + low.astype(jnp.float64)
    return jnp.sum(matrix * x.astype(jnp.float64)[..., None, :, :], -1).astype(x.dtype)


_primitive = compat.wide_primitive(
    "wide_dot",
    apply=_apply,
    result_type=lambda high, low, x: jax.core.ShapedArray(high.shape[:-1], x.dtype),
)


@jax.custom_jvp
def wide_dot(high: Array, low: Array, x: Array) -> Array:
    """Σ[k] (high + low)[i, j, k]·x[j, k], rounded once."""
    result: Array = _primitive.bind(*map(lax.stop_gradient, (high, low, x)))
    return result


def _jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    high, _, x = primals
    pairs = zip(tangents, (x, x, high), strict=True)
    terms = [jnp.sum(t * slope, -1) for t, slope in pairs if not isinstance(t, SymbolicZero)]
    return wide_dot(*primals), sum(terms[1:], terms[0])


wide_dot.defjvp(_jvp, symbolic_zeros=True)
