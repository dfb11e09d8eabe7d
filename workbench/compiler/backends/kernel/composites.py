"""Elementwise primitives that are a few steps of those that kernels have.

Recent releases of JAX build their special functions, such as `erf` and `betaln`, out of these.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.compiler.ir.nodes import Op

Function = Callable[..., Sequence[Array]]

#: These take an `accuracy`.
_ELEMENTARY = "cbrt cos exp exp2 expm1 log log1p logistic rsqrt sin sqrt tan tanh".split()


def _at_best_accuracy(name: str, op: Op) -> Function | None:
    """Kernels have one version of a function. A numerical tolerance is left to XLA to judge."""
    is_mode = isinstance(op.params.get("accuracy"), lax.AccuracyMode)
    return (lambda x: [getattr(lax, name)(x)]) if is_mode else None


def _power(op: Op) -> Function | None:
    """With integers for exponents, as in the bias correction of Adam."""
    return (lambda x, y: [lax.pow(x, y.astype(x.dtype))]) if op.args[1].dtype.kind in "iu" else None


def _of_half_turns(shift: int, _: Op) -> Function:
    """sin(πx), moved by `shift` quarters of a turn. The reduction of x is exact."""

    def circular(x: Array) -> list[Array]:
        within = x - 2 * jnp.round(x / 2)
        quarters = jnp.round(2 * within)
        angle, k = np.pi * (within - quarters / 2), quarters + shift
        size = jnp.where((abs(k) == 1) | (k == 3), jnp.cos(angle), jnp.sin(angle))
        value = jnp.where((k == 0) | (k == 1), size, -size)
        zero = jnp.zeros_like(x) if shift else jnp.copysign(jnp.zeros_like(x), x)
        return [jnp.where(value == 0, zero, value)]

    return circular


COMPOSITES: dict[str, Callable[[Op], Function | None]] = {
    **{name: partial(_at_best_accuracy, name) for name in _ELEMENTARY},
    "pow": _power,
    "sinpi": partial(_of_half_turns, 0),
    "cospi": partial(_of_half_turns, 1),
}
