"""How a loop that keeps JAX's tape is handed to XLA."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from workbench import compat

_COSTLY = frozenset(
    """div sqrt rsqrt cbrt pow exp expm1 log log1p logistic sin cos tan sinh cosh tanh atan erf erfc
    lgamma digamma dot_general conv_general_dilated reduce_sum""".split()
)


def recomputing(step: Callable[..., Any], stores: str) -> Callable[..., Any]:
    """`step`, with a tape of its "state" alone, or of that and its "costly" operations."""

    def is_stored(primitive: Any, *_: Any, **__: Any) -> bool:
        return stores == "costly" and primitive.name in _COSTLY

    return jax.checkpoint(step, prevent_cse=False, policy=is_stored)


def kernel_scan(step: Callable[..., Any], init: Any, xs: Any = None, **options: Any) -> Any:
    """`lax.scan`, compiled into one CPU kernel. The step may hold only elementwise operations."""
    return compat.in_one_kernel(lambda init, xs: lax.scan(step, init, xs, **options), init, xs)
