"""Python's 64-bit arithmetic, inside a program that JAX holds to 32 bits.

A double travels as two 32-bit words, so that no pass or transformation has to keep its type.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench import compat
from workbench.compiler.frontend.python import soft_doubles as soft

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


def _joined(words: Array) -> Array:
    high, low = (words[..., k].astype(np.uint64) for k in range(2))
    return high << 32 | low


def _split(bits: Array) -> Array:
    return jnp.stack([bits >> 32, bits], -1).astype(WORDS.dtype)


def _widened(x: Array) -> Array:
    if x.dtype != WORDS.dtype:
        return x.astype(np.float64)
    return lax.bitcast_convert_type(_joined(x), np.float64)


def _apply(*operands: Array, operate: Callable[..., Any], dtype: Any) -> Array:
    first, *others = (_widened(jnp.asarray(x)) for x in operands)
    # These choices change nothing. They keep XLA from dividing by way of a reciprocal, and LLVM
    # from fusing a product into a sum, either of which would round otherwise than Python.
    result = operate(first, *(jnp.where(jnp.isnan(first), first, x) for x in others))
    if dtype != WORDS.dtype:
        return jnp.asarray(result, dtype)
    return _split(lax.bitcast_convert_type(jnp.where(jnp.isnan(result), np.nan, result), np.uint64))


def _number(x: Array) -> soft.Number:
    if x.dtype == WORDS.dtype:
        return soft.from_bits(_joined(x), np.float64)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return soft.from_integer(x)
    bits = lax.bitcast_convert_type(x.astype(np.float32), np.uint32)
    return soft.from_bits(bits.astype(np.uint64), np.float32)


def apply_in_integers(*operands: Array, operate: Callable[..., Any], dtype: Any) -> Array:
    """What has no such form, as a power or a remainder, is left to the host."""
    exact = partial(_apply, operate=operate, dtype=dtype)
    if operate not in soft.OPERATIONS or dtype not in (WORDS.dtype, np.float32, bool):
        found = jax.pure_callback(
            partial(_on_host, exact), jax.eval_shape(exact, *operands), *operands
        )
        return jnp.asarray(found)
    result = soft.OPERATIONS[operate](*(_number(jnp.asarray(x)) for x in operands))
    if not isinstance(result, soft.Number):
        return jnp.asarray(result)
    bits = soft.to_bits(result, np.float64)
    if dtype == WORDS.dtype:
        return _split(bits)
    narrow = soft.to_bits(soft.from_bits(bits, np.float64), np.float32)
    return lax.bitcast_convert_type(narrow.astype(np.uint32), np.float32)


def _on_host(function: Callable[..., Array], *operands: Array) -> Any:
    with jax.enable_x64(True), jax.default_device("cpu"):
        return np.asarray(function(*map(np.asarray, operands)))


_primitive = compat.wide_primitive("in_double", apply=_apply, on_tpu=apply_in_integers)
