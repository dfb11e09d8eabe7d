"""Functions that keep their digits at both ends of the range, in every derivative.

The logistic ones are analytic on either side of zero, so no kink is differentiated. They are built
on one exponential, which XLA computes once for a value and its derivative.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from workbench.runtime.predicates import all_finite


def _decay(x: Array) -> Array:
    return jnp.exp(jnp.where(x > 0, -x, x))


def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    decay = _decay(x)
    # log1p, as log and what the sum rounded away, which is quicker. The minimum changes nothing,
    # but keeps XLA from cancelling the ones.
    lost = lax.stop_gradient((decay - (jnp.minimum(1 + decay, 3) - 1)) / (1 + decay))
    return jnp.where(x > 0, x, 0) + (jnp.log(1 + decay) + lost)


def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    decay = _decay(x)
    return jnp.where(x > 0, 1, decay) / (1 + decay)


def sigmoid_slope(x: Array) -> Array:
    """sigmoid(x) * sigmoid(-x)."""
    decay = _decay(x)
    return decay / (1 + decay) ** 2


def _decay_in_two(x: Array) -> tuple[Array, Array]:
    """Two factors of `_decay(x)`, of which the first goes on where that underflows."""
    power, lift = jnp.where(x > 0, -x, x), 32.0
    is_far = power < math.log(jnp.finfo(x.dtype).tiny) + 1
    rest = jnp.where(is_far, math.exp(-lift), jnp.ones_like(x))
    return jnp.exp(jnp.where(is_far, power + lift, power)), rest


def times_sigmoid(k: Array, x: Array) -> Array:
    """k * sigmoid(x), which does not underflow before k / (1 + exp(-x)) does."""
    most, rest = _decay_in_two(x)
    return jnp.where(x > 0, k, k * most * rest) / (1 + most * rest)


def times_sigmoid_slope(k: Array, x: Array) -> Array:
    """k * sigmoid_slope(x)."""
    most, rest = _decay_in_two(x)
    return k * most * rest / (1 + most * rest) ** 2


@jax.custom_jvp
def exp_minus_one(x: Array) -> Array:
    """`expm1`, with exp(x) for its derivative. JAX's own is expm1(x) + 1, which is 0 below -37."""
    return jnp.expm1(x)


exp_minus_one.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def times_exp(x: Array, power: Array) -> Array:
    """x * exp(power), which overflows only if the product does."""
    limit = math.floor(math.log(jnp.finfo(x.dtype).max))
    third = jnp.exp(jnp.where(power > 3 * limit, limit, power / 3))
    return x * third * third * third


def rescued_sum(total: Array, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """`total`, the sum of `x`, times a scale that keeps it from overflowing; and that scale."""
    small = 0.5 ** math.prod(x.shape[axis] for axis in axes).bit_length()

    def rescue() -> tuple[Array, Array]:
        fits = jnp.isfinite(total)
        return jnp.where(fits, total, jnp.sum(x * small, axes)), jnp.where(fits, ones, small)

    ones = jnp.ones_like(total)
    scaled, scale = lax.cond(all_finite(total), lambda: (total, ones), rescue)
    return scaled, scale
