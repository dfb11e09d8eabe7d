"""IEEE 754's 64-bit arithmetic in integers, for a TPU.

A TPU refuses a 64-bit bitcast, and its own float64 has fewer digits than Python's. Every 64-bit
integer here is unsigned and none is divided, since a TPU has those only by way of 32-bit ones.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ONE = np.uint64(1)


class Number(NamedTuple):
    """If it is finite, its size is mantissa · 2^exponent."""

    is_negative: Array
    mantissa: Array
    exponent: Array
    is_infinite: Array
    is_nan: Array

    @property
    def is_zero(self) -> Array:
        return (self.mantissa == 0) & ~self.is_infinite & ~self.is_nan


def _wide(x: Array) -> Array:
    return x.astype(np.uint32).astype(np.uint64)


def _left(x: Any, count: Array) -> Array:
    return jnp.asarray(x << _wide(jnp.clip(count, 0, 64)))


def _right(x: Array, count: Array) -> Array:
    return x >> _wide(jnp.clip(count, 0, 64))


def _top_bit(x: Array) -> Array:
    high, low = (lax.clz(half.astype(np.uint32)).astype(np.int32) for half in (x >> 32, x))
    return jnp.where(high < 32, 63 - high, 31 - low)


def _normalised(x: Number) -> Number:
    """With 53 bits in its mantissa. A zero has the least exponent."""
    shift = 52 - _top_bit(x.mantissa)
    exponent = jnp.where(x.mantissa == 0, -2000, x.exponent - shift)
    return x._replace(mantissa=_left(x.mantissa, shift), exponent=exponent)


def from_bits(bits: Array, dtype: Any) -> Number:
    """`bits` is a uint64, which holds a float of this dtype."""
    info = np.finfo(dtype)
    field = (bits >> info.nmant & 2**info.nexp - 1).astype(np.uint32).astype(np.int32)
    fraction, is_special = bits & 2**info.nmant - 1, field == 2**info.nexp - 1
    mantissa = jnp.where(field > 0, fraction + 2**info.nmant, fraction)
    exponent = jnp.maximum(field, 1) - 1 + info.minexp - info.nmant
    kinds = is_special & (fraction == 0), is_special & (fraction != 0)
    return _normalised(Number(bits >> info.bits - 1 != 0, mantissa, exponent, *kinds))


def from_integer(x: Array) -> Number:
    """`x` has at most 32 bits."""
    size, no = _wide(jnp.where(x < 0, 0 - x.astype(np.uint32), x.astype(np.uint32))), x != x
    return _normalised(Number(x < 0, size, no.astype(np.int32), no, no))


def to_bits(x: Number, dtype: Any) -> Array:
    """The nearest float of this dtype, with ties to even. The mantissa has at most 63 bits."""
    info = np.finfo(dtype)
    exponent = jnp.clip(x.exponent + _top_bit(x.mantissa), info.minexp, info.maxexp)
    dropped = jnp.minimum(exponent - info.nmant - x.exponent, 64)
    kept = _right(x.mantissa, dropped)
    rest, half = x.mantissa - _left(kept, dropped), _left(_ONE, dropped - 1)
    is_up = (rest > half) | ((rest == half) & (kept & 1 == 1))
    # The mantissa's leading bit, and any carry out of it, add to the exponent.
    size = (_wide(exponent - info.minexp) << info.nmant) + _left(kept, -dropped) + is_up
    infinity = np.uint64(2**info.nexp - 1 << info.nmant)
    is_infinite = x.is_infinite | ((x.mantissa != 0) & (exponent == info.maxexp))
    size = jnp.where(is_infinite, infinity, jnp.where(x.mantissa == 0, 0, size))
    signed = size | x.is_negative.astype(np.uint64) << info.bits - 1
    return jnp.where(x.is_nan, infinity | np.uint64(2 ** (info.nmant - 1)), signed)


def _negated(x: Number) -> Number:
    return x._replace(is_negative=~x.is_negative)


def _sum(x: Number, y: Number) -> Number:
    exponent = jnp.maximum(x.exponent, y.exponent)

    def aligned(own: Number) -> Array:
        """Its lowest bit says whether any was shifted out."""
        whole, shift = own.mantissa << 9, exponent - own.exponent
        return _right(whole, shift) | (_left(_right(whole, shift), shift) != whole)

    a, b, differ = aligned(x), aligned(y), x.is_negative != y.is_negative
    return Number(
        jnp.where(a > b, x.is_negative, y.is_negative & ((a < b) | x.is_negative)),
        jnp.where(differ, jnp.maximum(a, b) - jnp.minimum(a, b), a + b),
        exponent - 9,
        x.is_infinite | y.is_infinite,
        x.is_nan | y.is_nan | (x.is_infinite & y.is_infinite & differ),
    )


def _product(x: Number, y: Number) -> Number:
    (a, b), (c, d) = ((own.mantissa >> 26, own.mantissa & 2**26 - 1) for own in (x, y))
    middle = a * d + b * c + (b * d >> 26)
    is_inexact = (middle & 2**18 - 1 | b * d & 2**26 - 1) != 0
    return Number(
        x.is_negative != y.is_negative,
        (a * c << 8) + (middle >> 18) | is_inexact,
        x.exponent + y.exponent + 44,
        x.is_infinite | y.is_infinite,
        x.is_nan | y.is_nan | (x.is_infinite & y.is_zero) | (x.is_zero & y.is_infinite),
    )


def _quotient(x: Number, y: Number) -> Number:
    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        fits = state[1] >= y.mantissa
        return state[0] << 1 | fits, jnp.where(fits, state[1] - y.mantissa, state[1]) << 1

    first = jnp.broadcast_arrays(x.mantissa, y.mantissa)[0]
    digits, rest = lax.fori_loop(np.int32(0), np.int32(61), step, (jnp.zeros_like(first), first))
    return Number(
        x.is_negative != y.is_negative,
        jnp.where(y.is_infinite, 0, digits | (rest != 0)),
        x.exponent - y.exponent - 60,
        x.is_infinite | y.is_zero,
        x.is_nan | y.is_nan | (x.is_infinite & y.is_infinite) | (x.is_zero & y.is_zero),
    )


def _compared(test: Callable[[Array, Array], Array]) -> Callable[[Number, Number], Array]:
    def rank(x: Number) -> Array:
        size, zero = to_bits(x, np.float64) & 2**63 - 1, np.uint64(2**63)
        return jnp.where(x.is_negative, zero - size, zero + size)

    return lambda x, y: jnp.where(x.is_nan | y.is_nan, test is operator.ne, test(rank(x), rank(y)))


#: Each gives a `Number` that is still to be rounded, or a flag.
OPERATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys((jnp.positive, operator.pos), lambda x: x),
    **{x: _compared(x) for x in (getattr(operator, name) for name in "eq ne lt le gt ge".split())},
    abs: lambda x: x._replace(is_negative=jnp.zeros_like(x.is_negative)),
    operator.neg: _negated,
    operator.add: _sum,
    operator.sub: lambda x, y: _sum(x, _negated(y)),
    operator.mul: _product,
    operator.truediv: _quotient,
}
