"""A linear map whose transpose is written by hand.

`custom_vjp` rules out forward mode, and JAX cannot transpose a `while_loop`. A `custom_jvp` rule
that ends in `linear_map` has neither limit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from workbench import compat

Map = Callable[[Sequence[Array], Sequence[Any]], Sequence[Array]]


def linear_map(
    forward: Map,
    backward: Map,
    known: Sequence[Array],
    operands: Sequence[Array],
    like: Sequence[Any],
) -> list[Array]:
    """`forward(known, operands)`, whose transpose is `backward(known, cotangents)`.

    A cotangent that is known to be zero is None, so that it need meet no infinite derivative.
    `like` gives the results' shapes and dtypes. Neither function may close over a traced value.
    """
    types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in like)
    return list(
        _primitive.bind(
            *known, *operands, forward=forward, backward=backward, split=len(known), types=types
        )
    )


def _apply(*args: Array, forward: Map, split: int, **_: Any) -> list[Array]:
    return list(forward(args[:split], args[split:]))


def _transpose(cotangents: list[Array], *args: Any, backward: Map, split: int, **_: Any) -> Any:
    return [None] * split + list(backward(args[:split], cotangents))


def _batch(
    size: int, args: Any, axes: Any, *, forward: Map, backward: Map, split: int, types: Any
) -> Any:
    operands = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args[split:], axes[split:], strict=True)
    ]

    def batched(fn: Map) -> Map:
        mapped = jax.vmap(fn, (list(axes[:split]), 0), axis_size=size)
        return lambda known, xs: mapped(list(known), xs)

    like = [jax.ShapeDtypeStruct((size, *t.shape), t.dtype) for t in types]
    results = linear_map(batched(forward), batched(backward), args[:split], operands, like)
    return results, [0] * len(results)


_primitive = compat.linear_primitive(
    "linear_map",
    apply=_apply,
    result_types=lambda *_, types, **params: list(types),
    transpose=_transpose,
    batch=_batch,
)
