"""Powers in a loop, without the call of the C library's `pow` for each element."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.calculus.rules import rule
from workbench.driver import Context, Pass, switch
from workbench.frontend.jaxprs import trace_into
from workbench.ir.builder import Builder, rewritten
from workbench.ir.constants import constant
from workbench.ir.nodes import Loop, Op, Value
from workbench.loops.building import each_loop
from workbench.ops.arithmetic import halves_of

POWERS = switch("spell_powers", "loop", "Take powers by square roots, or by exp and log.")
SPELT = rule("power", "power", "x^(n + 1/2) = xⁿ·sqrt(x), and x^y = exp(y·log(x))")

#: Vector instructions are what makes exp and log the quicker.
_FEWEST_ELEMENTS = 64
_LARGEST_EXPONENT = 10


def _by_root(b: Builder, x: Value, halves: int) -> Value:
    """The factors are taken in an order that leaves the range only if the power does."""
    whole, is_odd = divmod(abs(halves), 2)
    # `pow` takes minus infinity for plus infinity here.
    x = b.emit("select", b.emit("eq", x, -np.inf), np.inf, x) if is_odd else x
    result = b.emit("abs", b.emit("sqrt", x)) if is_odd else constant(1, x.dtype)
    for _ in range(whole):
        result = b.emit("mul", result, x)
    return b.emit("div", 1, result) if halves < 0 else result


def _by_logarithm(x: Array, y: Array) -> list[Array]:
    """The rounding of the logarithm grows with its size, so a large one is left to `pow`."""
    exponent = y * jnp.log(x)
    is_moderate = jnp.all(abs(exponent) <= _LARGEST_EXPONENT)
    return [
        lax.cond(
            is_moderate, lambda: jnp.exp(exponent), lambda: lax.pow(*jnp.broadcast_arrays(x, y))
        )
    ]


def _is_wanted(op: Op) -> bool:
    is_power = op.kind == "pow" and op.result.type.is_float
    return is_power and (halves_of(op) is not None or op.result.size >= _FEWEST_ELEMENTS)


def _spelt(b: Builder, op: Op) -> Sequence[Value] | None:
    if not _is_wanted(op):
        return None
    if (halves := halves_of(op)) is not None:
        return [b.broadcast(_by_root(b, op.args[0], halves), op.result.shape)]
    return trace_into(b, _by_logarithm, op.args)


def _in_loop(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    count = sum(map(_is_wanted, loop.body.ops))
    if not count or not context.approve(POWERS, loop, None):
        return None
    context.rewrote(SPELT, loop, f"calls of pow in each trip: {count}", "none")
    return b.append(replace(loop, regions=[rewritten(loop.body, _spelt, deep=False)]))


SPELT_POWERS = Pass(
    "spelt powers",
    "Takes powers by square roots, or by exp and log.",
    lambda region, context: each_loop(region, partial(_in_loop, context)),
    (POWERS,),
)
