"""Whether two results are the same."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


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


def excess_error(got: Any, want: list[np.ndarray]) -> tuple[float, float]:
    """The largest relative error, and the largest as a multiple of half its leaf's digits."""
    worst = excess = 0.0
    for a, b in zip(as_numbers(got), want, strict=True):
        if jnp.issubdtype(b.dtype, jnp.inexact):
            error, allowed = relative_error(a, b), math.sqrt(jnp.finfo(b.dtype).eps)
        else:
            error, allowed = 0.0 if np.array_equal(a, b) else math.inf, 1.0
        if not np.array_equal(a[odd := ~np.isfinite(b)], b[odd], equal_nan=True):
            error = math.inf
        worst, excess = max(worst, error), max(excess, error / allowed)
    return worst, excess


def mended(want: list[np.ndarray], got: Any) -> list[np.ndarray]:
    """`want`, with `got` where it is not finite: a stable form may mend an overflow."""
    return [np.where(np.isfinite(b), b, a) for a, b in zip(as_numbers(got), want, strict=True)]
