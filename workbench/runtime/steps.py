"""How a loop that keeps JAX's tape is handed to XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from workbench import compat

#: The primitives whose results a "costly" tape holds. The table of operations fills this in.
COSTLY_PRIMITIVES = set[str]()


def recomputing(step: Callable[..., Any], stores: str) -> Callable[..., Any]:
    """`step`, with a tape of its "state" alone, or of that and its "costly" operations."""
    # A softplus is read from this primitive, but so are functions as cheap as `relu`.
    costly = COSTLY_PRIMITIVES - {"custom_jvp_call"}

    def is_costly(primitive: Any, params: Any) -> bool:
        inside = (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in jaxpr.eqns)
        is_call = primitive.name in ("custom_jvp_call", "jit")
        return primitive.name in costly or (
            is_call and any(is_costly(x.primitive, x.params) for x in inside)
        )

    def is_stored(primitive: Any, *operands: Any, **params: Any) -> bool:
        # Some releases fail to store a complex number.
        is_real = not any(getattr(getattr(x, "dtype", 0), "kind", 0) == "c" for x in operands)
        is_real = params["fft_type"] == lax.FftType.IRFFT if primitive is lax.fft_p else is_real
        return stores == "costly" and is_real and is_costly(primitive, params)

    return compat.checkpoint(step, prevent_cse=False, policy=is_stored)


def blocked_scan(
    step: Callable[..., Any],
    init: Any,
    xs: Any,
    *,
    length: int,
    block: int,
    reverse: bool = False,
    retaped: bool = False,
    **options: Any,
) -> Any:
    """`lax.scan`, as a scan over blocks of `block` iterations, and another over the rest.

    If it is `retaped`, reverse mode runs each block again, and keeps no tape of the others.
    """
    count, rest = divmod(length, block)
    whole, last = slice(0, count * block), slice(count * block, length)
    if reverse:
        whole, last = slice(rest, length), slice(0, rest)

    def run(state: Any, rows: Any, iterations: int = block) -> Any:
        return lax.scan(step, state, rows, length=iterations, reverse=reverse, **options)

    blocks = jax.tree.map(lambda x: x[whole].reshape(count, block, *x.shape[1:]), xs)
    each = compat.checkpoint(run, prevent_cse=False) if retaped else run
    state, ys = lax.scan(each, init, blocks, length=count, reverse=reverse)
    ys = jax.tree.map(lambda y: y.reshape(count * block, *y.shape[2:]), ys)
    if not rest:
        return state, ys
    state, more = run(state, jax.tree.map(lambda x: x[last], xs), rest)
    return state, jax.tree.map(lambda *y: jnp.concatenate(y[::-1] if reverse else y), ys, more)
