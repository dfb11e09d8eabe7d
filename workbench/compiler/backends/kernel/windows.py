"""Convolutions and pooling, as JAX functions of the operations that kernels have.

A convolution is a product with a view that only kernels have: the `patches` of an array. That has
an axis for each spatial axis of the window, and then the array's own axes, with a place for each
window along the spatial ones. It only maps indices, so no patch is ever copied.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from workbench.compiler.ir.nodes import Op
from workbench.compiler.ir.table import identity_of

Function = Callable[..., list[Array]]

#: A window of up to this many taps may be a sum of shifted copies.
_MOST_TAPS = 64
#: Of up to so many, the one that was the extreme may be found again.
_MOST_CHOICES = 9

_patches_p = Primitive("patches")
_patches_p.def_abstract_eval(lambda x, shape, **_: ShapedArray(shape, x.dtype))


def _padded(x: Array, padding: Any, dilation: Any, fill: Any = 0) -> Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.array(fill, x.dtype), config)


def _shifted(x: Array, offsets: Any, shape: Any, strides: Any) -> Array:
    limits = [k + (n - 1) * step + 1 for k, n, step in zip(offsets, shape, strides, strict=True)]
    return lax.slice(x, offsets, limits, strides)


def _split(x: Array, axis: int, groups: int) -> Array:
    """With the group as a new first axis."""
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return lax.transpose(x.reshape(shape), (axis, *(k for k in range(len(shape)) if k != axis)))


def _convolution(op: Op) -> Function | None:
    params, (left, right, out) = op.params, op.params["dimension_numbers"]
    window = [op.args[1].shape[k] for k in right[2:]]
    places = dict(zip(left[2:], (op.result.shape[k] for k in out[2:]), strict=True))
    strides, gaps = params["window_strides"], params["rhs_dilation"]
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]

    def spread(numbers: Any, other: Any) -> list[Any]:
        """Numbers for the spatial axes, among all the axes of the input."""
        given = dict(zip(left[2:], numbers, strict=True))
        return [given.get(k, other) for k in range(len(left))]

    def stencil(x: Array, weights: Array) -> Array:
        """With one weight for each tap, it fuses with the work around it."""
        shape = [places.get(k, n) for k, n in enumerate(x.shape)]
        weights = lax.transpose(weights, right)[0, 0]
        terms = (
            _shifted(x, spread(np.multiply(k, gaps).tolist(), 0), shape, spread(strides, 1))
            * weights[k]
            for k in np.ndindex(*window)
        )
        return lax.transpose(reduce(lax.add, terms), left)

    def product(x: Array, weights: Array) -> Array:
        count = by_feature * by_batch
        x, weights = _split(x, left[by_batch == 1], count), _split(weights, right[0], count)
        own, taps = [k + 1 for k in left[2:]], len(window)
        shape = (*window, *(places.get(k - 1, n) for k, n in enumerate(x.shape)))
        x = _patches_p.bind(x, shape=shape, axes=tuple(own), strides=strides, gaps=gaps)
        summed = (taps + 1 + left[1], *range(taps)), tuple(k + 1 for k in right[1:])
        result = lax.dot_general(x, weights, (summed, ((taps,), (0,))))
        kept = sorted((left[0], *left[2:]))
        batch, *spatial = (1 + kept.index(k) for k in (left[0], *left[2:]))
        result = lax.transpose(result, (batch, 0, result.ndim - 1, *spatial))
        return result.reshape([op.result.shape[k] for k in out])

    def convolved(x: Array, weights: Array) -> list[Array]:
        x = _padded(x, spread(params["padding"], (0, 0)), spread(params["lhs_dilation"], 1))
        is_stencil = weights.size == math.prod(window) <= min(_MOST_TAPS, op.result.size)
        result = (stencil if is_stencil else product)(x, weights)
        return [lax.transpose(result, np.argsort(out).tolist())]

    return convolved if len({x.dtype for x in (*op.args, op.result)}) == 1 else None


def _pooling(kind: str, op: Op) -> Function | None:
    params, window = op.params, op.params["window_dimensions"]

    def pooled(x: Array) -> list[Array]:
        x = _padded(x, params["padding"], params["base_dilation"], identity_of(kind, x.dtype))
        taps = (np.multiply(k, params["window_dilation"]).tolist() for k in np.ndindex(*window))
        copies = (_shifted(x, k, op.result.shape, params["window_strides"]) for k in taps)
        return [reduce(getattr(lax, kind), copies)]

    return pooled if math.prod(window) <= _MOST_TAPS else None


def _unpooling(op: Op) -> Function | None:
    """The transpose of pooling by an extreme. As in XLA, a tap is kept while it passes the test."""
    window, strides = op.params["window_dimensions"], op.params["window_strides"]
    test, padding, taps = op.params["select_prim"], op.params["padding"], list(np.ndindex(*window))

    def scattered(source: Array, x: Array) -> list[Array]:
        fill = identity_of("max" if test is lax.ge_p else "min", x.dtype)
        wide = _padded(x, padding, [1] * x.ndim, fill)
        best, *others = (_shifted(wide, k, source.shape, strides) for k in taps)
        chosen = lax.full(source.shape, 0, np.int32)
        for number, other in enumerate(others, 1):
            stays = test.bind(best, other)
            best = lax.select(stays, best, other)
            chosen = lax.select(stays, chosen, lax.full_like(chosen, number))

        def part(number: int) -> Array:
            own = lax.select(chosen == np.int32(number), source, lax.full_like(source, 0))
            lows = np.subtract(taps[number], [low for low, _ in padding])
            highs = x.shape - lows - np.multiply(np.subtract(source.shape, 1), strides) - 1
            return _padded(own, zip(lows.tolist(), highs.tolist(), strict=True), strides)

        return [reduce(lax.add, map(part, range(len(taps))))]

    return scattered if len(taps) <= _MOST_CHOICES else None


WINDOWS: dict[str, Callable[[Op], Function | None]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_pooling, "add"),
    "reduce_window_max": partial(_pooling, "max"),
    "reduce_window_min": partial(_pooling, "min"),
    "select_and_scatter_add": _unpooling,
}
