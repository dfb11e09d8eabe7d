"""Powers in a loop, without the call of the C library's `pow` for each element."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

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
_FEWEST_ELEMENTS = 16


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
    """With |x| = m·2^e and m near 1, the power is 2^(y·e)·m^y, and y·e is split without rounding.

    So the error is about 1 + |y| / 2 units in the last place, however large the power is.
    """
    info, integer = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    shift, bias = np.array(info.nmant, integer), info.maxexp - 1

    def bits(z: Any) -> Array:
        return lax.bitcast_convert_type(z, integer)

    def number(z: Array) -> Array:
        return lax.bitcast_convert_type(z, x.dtype)

    # A whole number plus this has that number in its last bits. AVX2 has no wide conversions.
    magic = np.array(1.5 * 2.0**info.nmant, x.dtype)

    def two_to(n: Array) -> Array:
        return number(lax.shift_left(bits(n + (magic + bias)), shift))

    size, root = abs(x), np.array(0.5**0.5, x.dtype).view(integer)
    raised = lax.shift_right_logical(
        bits(size) + (np.array(1, x.dtype).view(integer) - root), shift
    )
    m = number(bits(size) - lax.shift_left(raised - bias, shift))
    e = number(raised + magic.view(integer)) - (magic + bias)
    bounded = jnp.clip(y, -info.max / 2**12, info.max / 2**12)
    high = number(bits(bounded) & np.array(-(2**12), integer))
    whole, rest = high * e, (bounded - high) * e + bounded * (jnp.log(m) / np.log(2).item())
    n = jnp.clip(jnp.floor(whole + rest), -2 * bias + 2, 2 * bias)
    half = jnp.floor(n / 2)
    power = jnp.exp((whole - n + rest) * np.log(2).item()) * two_to(half) * two_to(n - half)

    is_extreme = (size < info.tiny) | (size == np.inf)
    power = jnp.where(is_extreme, jnp.where((size > 1) == (y > 0), np.inf, 0), power)
    is_whole = jnp.floor(y) == y
    is_negated = (bits(x) < 0) & is_whole & (jnp.floor(y / 2) != y / 2)
    is_nan = (x != x) | (y != y) | ((x < 0) & ~is_whole & ~is_extreme)
    power = jnp.where(is_nan, np.nan, jnp.where(is_negated, -power, power))
    return [jnp.where((y == 0) | (x == 1), 1, power)]


def _is_wanted(op: Op) -> bool:
    is_power = op.kind == "pow" and op.result.type.is_float
    return is_power and (halves_of(op) is not None or op.args[0].size >= _FEWEST_ELEMENTS)


def _spelt(b: Builder, op: Op) -> Sequence[Value] | None:
    if not _is_wanted(op):
        return None
    if (halves := halves_of(op)) is not None:
        return [b.broadcast(_by_root(b, op.args[0], halves), op.result.shape)]
    return [b.emit("fence", *trace_into(b, _by_logarithm, op.args))]


def _in_loop(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    count = sum(map(_is_wanted, loop.body.ops))
    if not count or not context.approve(POWERS, loop, None):
        return None
    context.rewrote(SPELT, loop, f"calls of pow in each trip: {count}", "none")
    return b.append(replace(loop, regions=[rewritten(loop.body, _spelt, deep=False)]))


SPELT_POWERS = Pass(
    "powers",
    "Takes powers by square roots, or by exp and log.",
    lambda region, context: each_loop(region, partial(_in_loop, context)),
    (POWERS,),
)
