"""Python's 64-bit arithmetic, inside a program that JAX holds to 32 bits.

A double travels as two 32-bit words, so that no pass or transformation has to keep its type.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench import compat

WORDS = jax.ShapeDtypeStruct((2,), np.uint32)


def in_double(operate: Callable[..., Any], *operands: Any, dtype: Any = WORDS.dtype) -> Array:
    """`operate` on doubles or scalars. The result is a double, unless `dtype` is another."""
    arrays = map(_operand, operands)
    result: Array = _primitive.bind(*arrays, operate=operate, dtype=np.dtype(dtype))
    return result


def as_double(value: Any) -> Any:
    value = _operand(value)
    return value if value.dtype == WORDS.dtype else in_double(jnp.positive, value)


def _operand(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return lax.stop_gradient(value) if value.dtype.kind == "f" else value
    bits = int(np.float64(value).view(np.uint64))
    return np.array(divmod(bits, 2**32), WORDS.dtype)


def _widened(x: Array) -> Array:
    if x.dtype != WORDS.dtype:
        return x.astype(np.float64)
    high, low = (x[..., k].astype(np.uint64) for k in range(2))
    return lax.bitcast_convert_type(high << 32 | low, np.float64)


def _apply(*operands: Array, operate: Callable[..., Any], dtype: Any) -> Array:
    first, *others = (_widened(jnp.asarray(x)) for x in operands)
    # These choices change nothing. They keep XLA from dividing by way of a reciprocal, and LLVM
    # from fusing a product into a sum, either of which would round otherwise than Python.
    result = operate(first, *(jnp.where(jnp.isnan(first), first, x) for x in others))
    if dtype != WORDS.dtype:
        return jnp.asarray(result, dtype)
    bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(result), np.nan, result), np.uint64)
    return jnp.stack([bits >> 32, bits], -1).astype(dtype)


_primitive = compat.wide_primitive("in_double", apply=_apply)
