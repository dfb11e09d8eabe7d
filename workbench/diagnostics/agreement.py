"""Whether two results are the same."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench import compat, devices


def relative_error(got: Any, want: Any) -> float:
    """The largest error in any leaf, relative to that leaf's size, where `want` is finite."""
    worst = 0.0
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = (np.asarray(x).astype(complex) for x in (a, b))
        finite = np.isfinite(b)
        if not np.isfinite(a[finite]).all():
            return math.inf
        scale = np.abs(b[finite]).max(initial=0) or 1.0
        worst = max(worst, float(np.abs(a[finite] - b[finite]).max(initial=0) / scale))
    return worst


def as_numbers(results: Any) -> list[np.ndarray]:
    def numbers(x: Any) -> np.ndarray:
        is_key = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return list(map(numbers, jax.tree.leaves(results)))


def shapes_of(results: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in as_numbers(results)]


@cache
def product_error(device: Any, precision: Any) -> float:
    """The relative error of a float32 matrix product there. A GPU or TPU keeps 10 or 7 bits."""
    a = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    with compat.outside_any_trace(), jax.set_mesh(None):
        got = jnp.matmul(own := jax.device_put(a, device), own, precision=precision)
    return relative_error(got, a.astype(float) @ a)


def _allowed(dtype: Any) -> float:
    """Half the digits; or a few times a product's error, since XLA may do one in several ways."""
    rough = product_error(devices.current(), jax.default_matmul_precision.value)
    return max(math.sqrt(jnp.finfo(dtype).eps), 16 * rough * (jnp.finfo(dtype).bits <= 32))


def excess_error(got: Any, want: list[np.ndarray]) -> tuple[float, float]:
    """The largest relative error, and the largest as a multiple of what its leaf is allowed."""
    worst = excess = 0.0
    for a, b in zip(as_numbers(got), want, strict=True):
        if jnp.issubdtype(b.dtype, jnp.inexact):
            error, allowed = relative_error(a, b), _allowed(b.dtype)
        else:
            error, allowed = 0.0 if np.array_equal(a, b) else math.inf, 1.0
        if not np.array_equal(a[odd := ~np.isfinite(b)], b[odd], equal_nan=True):
            error = math.inf
        worst, excess = max(worst, error), max(excess, error / allowed)
    return worst, excess


def mended(want: list[np.ndarray], got: Any) -> list[np.ndarray]:
    """`want`, with `got` where it is not finite: a stable form may mend an overflow."""
    return [np.where(np.isfinite(b), b, a) for a, b in zip(as_numbers(got), want, strict=True)]


def bad_phase(results: Any, has_aux: bool) -> str | None:
    """The first part of a value and gradient that has a NaN or an infinity."""
    value, gradient = results
    for phase, tree in {"value": value[0] if has_aux else value, "derivative": gradient}.items():
        if not all(np.isfinite(x).all() for x in as_numbers(tree) if x.dtype.itemsize):
            return phase
    return None
