"""Complex numbers and random keys. A kernel holds an array of either as a pair of plain arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl as _threefry

from workbench.compiler.ir.nodes import Op, Opaque, Type

Pair = tuple[Array, Array]
#: It takes a pair for each operand that is one, and gives its results likewise.
Function = Callable[..., Sequence[Any]]

#: These do the same to each half.
_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate copy cumsum dynamic_slice dynamic_update_slice
    gather neg optimization_barrier pad random_clone reduce_sum reshape rev scatter scatter-add
    select_n slice split squeeze stack stop_gradient sub tile transpose unspecified
    unstack""".split()
)


def _is_key(dtype: Any) -> bool:
    return getattr(dtype, "name", None) == "key<fry>"


def is_pair(type: Type) -> bool:
    return _is_key(type.dtype) or getattr(type.dtype, "kind", None) == "c"


def part_types(type: Type) -> list[Type]:
    """An empty array has no parts."""
    if not type.size or not is_pair(type):
        return [type] * bool(type.size)
    dtype = np.dtype(np.uint32) if _is_key(type.dtype) else np.finfo(type.dtype).dtype
    return [Type(type.shape, dtype)] * 2


def taken_apart(x: Any, type: Type) -> Sequence[Any]:
    if not type.size:
        return []
    if _is_key(type.dtype):
        return _words(jax.random.key_data(x))
    return (x.real, x.imag) if is_pair(type) else [x]


def put_together(parts: Sequence[Array], type: Type) -> Array:
    if not type.size:
        return jnp.zeros(type.shape, type.dtype)
    if _is_key(type.dtype):
        keys: Array = jax.random.wrap_key_data(jnp.stack(parts, -1), impl=_threefry.name)
        return keys
    return lax.complex(*parts) if is_pair(type) else parts[0]


def _words(data: Array) -> Pair:
    return data[..., 0], data[..., 1]


def _for_each_key(function: Callable[..., Array], keys: Pair, *others: Array) -> Array:
    first, second, *rest = jnp.broadcast_arrays(*keys, *others)
    for _ in first.shape:
        function = jax.vmap(function)
    return function(jnp.stack([first, second], -1), *rest)


def _seeded(seeds: Array, **_: Any) -> Pair:
    high = seeds >> 32 if seeds.dtype.itemsize == 8 else jnp.zeros_like(seeds)
    return high.astype(np.uint32), seeds.astype(np.uint32)


def _times(x: Pair, y: Pair, times: Callable[..., Array] = lax.mul, **_: Any) -> Pair:
    return times(x[0], y[0]) - times(x[1], y[1]), times(x[0], y[1]) + times(x[1], y[0])


def _over(x: Pair, y: Pair) -> Pair:
    """By Smith's method, which squares neither part."""
    is_wide = abs(y[0]) >= abs(y[1])
    (a, b), (c, d) = ([jnp.where(is_wide, p, q), jnp.where(is_wide, q, -p)] for p, q in (x, y))
    ratio = jnp.where(d == 0, d, d / c)
    scale = c + d * ratio
    return (a + b * ratio) / scale, (b - a * ratio) / scale


def _power(x: Pair, y: int) -> Pair:
    if y <= 0:
        one = jnp.ones_like(x[0]), jnp.zeros_like(x[0])
        return _over(one, _power(x, -y)) if y else one
    if y == 1:
        return x
    half = _power(_times(x, x), y // 2)
    return _times(x, half) if y % 2 else half


def _product_along(x: Pair, axes: Sequence[int], **_: Any) -> Pair:
    """In a tree. `jnp.fft` takes such a product of the lengths, to scale a transform."""
    real, imaginary = (
        lax.collapse(jnp.moveaxis(y, axes, range(len(axes))), 0, len(axes)) for y in x
    )
    while (n := len(real)) > 1:
        half = n // 2
        low, high = ((real[k : k + half], imaginary[k : k + half]) for k in (0, half))
        parts = zip(_times(low, high), (real, imaginary), strict=True)
        real, imaginary = (
            jnp.concatenate([new, old[2 * half :]]) if n % 2 else new for new, old in parts
        )
    return real[0], imaginary[0]


def _exp(x: Pair, **_: Any) -> Pair:
    root = jnp.exp(x[0] / 2)
    return root * jnp.cos(x[1]) * root, jnp.where(x[1] == 0, x[1], root * jnp.sin(x[1]) * root)


def _log(x: Pair, **_: Any) -> Pair:
    large, small = jnp.maximum(*map(abs, x)), jnp.minimum(*map(abs, x))
    near_one = jnp.log1p((large - 1) * (large + 1) + small * small) / 2
    is_near = (large > 0.5) & (large < 2)
    return jnp.where(is_near, near_one, jnp.log(jnp.hypot(*x))), jnp.arctan2(x[1], x[0])


def _sqrt(x: Pair, **_: Any) -> Pair:
    large = jnp.sqrt(jnp.hypot(*x) / 2 + abs(x[0]) / 2)
    small = jnp.where(large == 0, 0, abs(x[1]) / (2 * large))
    is_right = x[0] >= 0
    return jnp.where(is_right, large, small), jnp.copysign(jnp.where(is_right, small, large), x[1])


def _converted(x: Pair | Array, new_dtype: Any, **_: Any) -> Pair | Array:
    real, imaginary = x if isinstance(x, tuple) else (x, jnp.zeros_like(x))
    if new_dtype.kind == "c":
        return real.astype(np.finfo(new_dtype).dtype), imaginary.astype(np.finfo(new_dtype).dtype)
    return (real != 0) | (imaginary != 0) if new_dtype.kind == "b" else real.astype(new_dtype)


def _product(x: Pair | Array, y: Pair | Array, dimension_numbers: Any, **_: Any) -> Pair:
    """One factor may be real."""
    dot = partial(lax.dot_general, dimension_numbers=dimension_numbers)
    if not isinstance(x, tuple):
        return dot(x, y[0]), dot(x, y[1])
    return _times(x, y, dot) if isinstance(y, tuple) else (dot(x[0], y), dot(x[1], y))


#: From the operands and the primitive's parameters, to its one result.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "complex": lambda *parts: tuple(jnp.broadcast_arrays(*parts)),
    "real": lambda x: x[0],
    "imag": lambda x: x[1],
    "conj": lambda x, **_: (x[0], -x[1]) if isinstance(x, tuple) else (x, jnp.zeros_like(x)),
    "convert_element_type": _converted,
    "eq": lambda x, y: (x[0] == y[0]) & (x[1] == y[1]),
    "ne": lambda x, y: (x[0] != y[0]) | (x[1] != y[1]),
    "mul": _times,
    "div": _over,
    "dot_general": _product,
    "reduce_prod": _product_along,
    "integer_pow": _power,
    "square": lambda x: _times(x, x),
    "abs": lambda x: jnp.hypot(*x),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "sin": lambda x, **_: (jnp.sin(x[0]) * jnp.cosh(x[1]), jnp.cos(x[0]) * jnp.sinh(x[1])),
    "cos": lambda x, **_: (jnp.cos(x[0]) * jnp.cosh(x[1]), -jnp.sin(x[0]) * jnp.sinh(x[1])),
    "random_seed": _seeded,
    "random_wrap": lambda data, **_: _words(data),
    "random_unwrap": lambda keys: jnp.stack(keys, -1),
    "random_fold_in": lambda keys, data: _words(_for_each_key(_threefry.fold_in, keys, data)),
    "random_split": lambda keys, shape, **_: _words(
        _for_each_key(lambda key: _threefry.split(key, shape), keys)
    ),
    "random_bits": lambda keys, bit_width, shape, **_: _for_each_key(
        lambda key: _threefry.random_bits(key, bit_width, shape), keys
    ),
}


def on_pairs(op: Opaque) -> Function | None:
    """An operation that has a pair among its operands or results, in terms of the halves."""

    def each_half(*operands: Any) -> list[Any]:
        halves = ([x[k] if isinstance(x, tuple) else x for x in operands] for k in (0, 1))
        apply = (lambda x: [x]) if op.primitive == "random_clone" else op.apply
        results = zip(op.results, *(apply(*own) for own in halves), strict=True)
        return [(first, second) if is_pair(x.type) else first for x, first, second in results]

    if op.primitive in _LINEAR:
        is_applied = op.primitive == "scatter" and op.params["update_jaxpr"] is not None
        return None if is_applied else each_half
    formula = _FORMULAS.get(op.primitive)
    return formula and (lambda *operands: [formula(*operands, **op.params)])


def has_pairs(op: Op) -> bool:
    return any(is_pair(x.type) for x in (*op.args, *op.results))
