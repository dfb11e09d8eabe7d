"""Elementwise operations on nodes, with JAX's results at every edge: NaN, overflow and zero."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from workbench.compiler.backends.kernel import elementary, special
from workbench.compiler.backends.kernel.elementary import at_least, at_most
from workbench.compiler.backends.kernel.ir import COMPARISONS, DType, Node

#: Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3",
#: SC 2011, doi:10.1145/2063384.2063405.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _instruction(name: str) -> Callable[..., Node]:
    return lambda x, *others: x.builder.op(name, x, *others)


def _extreme(name: str, x: Node, y: Node) -> Node:
    if x.dtype.kind == "b":
        return x | y if name == "max" else x & y
    for bound, other in ((x, y), (y, x)):
        # One instruction does where the bound is neither NaN nor a zero, whose sign would count.
        if bound.dtype.kind == "f" and bound.number is not None and abs(bound.number) > 0:
            return (at_least if name == "max" else at_most)(other, bound)
    return x.builder.op(name, x, y)


def _multiply_add(x: Node, y: Node, term: Node, negated: tuple[bool, bool]) -> Node:
    """`negated` says whether the product is, and whether the term is."""
    return (-x if negated[0] else x).fma(y, -term if negated[1] else term)


def _divide(x: Node, y: Node) -> Node:
    """As XLA does, it multiplies by the reciprocal of a constant."""
    with np.errstate(all="ignore"):
        inverse = None if y.number is None else 1 / y.number
    is_normal = inverse is not None and np.finfo(y.dtype).tiny <= abs(inverse) < np.inf
    return x * y.builder.constant(inverse, y.dtype, y.lanes) if is_normal else x / y


def _integer_division(name: str, x: Node, y: Node) -> Node:
    """A quotient by zero has every bit set, and the remainder is the dividend."""
    b = x.builder
    if y.number is not None and y.number > 0:
        return b.op(name, x, y)
    is_zero = traps = y.equals(0)
    if x.dtype.kind == "i":
        traps = is_zero | (x.equals(np.iinfo(x.dtype).min) & y.equals(-1))
    result = b.op(name, x, traps.select(1, y))
    return is_zero.select(x if name == "rem" else ~b.constant(0, x.dtype), result)


def _remainder(x: Node, y: Node) -> Node:
    if x.dtype.kind != "f":
        return _integer_division("rem", x, y)
    # With the right quotient the product and difference are exact. One too large shows in the sign.
    b, size, step = x.builder, abs(x), abs(y)
    count = b.op("floor", size / step)
    rest = (-count).fma(step, size)
    rest = (rest < 0).select((1 - count).fma(step, size), rest)
    is_usual = (count < 2.0 ** np.finfo(x.dtype).nmant) & (step < np.inf)
    return elementary.or_library("fmod", is_usual, b.op("copysign", rest, x), x, y)


def _integer_power(x: Node, y: int) -> Node:
    if y <= 0:
        return 1 / _integer_power(x, -y) if y else x.builder.constant(1, x.dtype)
    if y == 1:
        return x
    half = _integer_power(x * x, y // 2)
    return x * half if y % 2 else half


def _sign(x: Node) -> Node:
    one = x.builder.constant(1, x.dtype)
    return (x > 0).select(one, x if x.dtype.kind == "u" else (x < 0).select(-one, x))


def _absolute(x: Node) -> Node:
    return abs(x) if x.dtype.kind == "f" else _extreme("max", x, -x) if x.dtype.kind == "i" else x


def _converted(x: Node, dtype: DType) -> Node:
    """A float past an integer's range becomes the nearest that fits, and NaN becomes 0."""
    if dtype.kind == "b":
        return x if x.dtype == dtype else x.differs(0)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.cast(dtype)
    limits = np.iinfo(dtype)
    end = float(limits.max + 1)
    inside = (x < end).select(at_least(x, limits.min), 0)
    return (x >= end).select(limits.max, inside.cast(dtype))


def _shifted(kind: str, shift: Callable[[Node, Node], Node], x: Node, count: Node) -> Node:
    """A shift by the width or more leaves only the sign, if that."""
    width, unsigned = 8 * x.dtype.itemsize, f"u{x.dtype.itemsize}"
    own, count = x.bits(f"{kind}{x.dtype.itemsize}"), count.bits(unsigned)
    result = shift(own, x.builder.op("min", count, width - 1).bits(own.dtype))
    return (result if kind == "i" else (count < width).select(result, 0)).bits(x.dtype)


def _next_after(x: Node, y: Node) -> Node:
    b = x.builder
    if x.op == y.op == "constant":
        return b.constant(np.nextafter(x.attribute, y.attribute), x.dtype, max(x.lanes, y.lanes))
    return b.op("library", x, y, attribute="nextafter")


def _threefry(first: Node, second: Node, x: Node, y: Node, word: int) -> Node:
    keys = first, second, first ^ second ^ _PARITY
    x, y = x + first, y + second
    for k in range(1, 6):
        for turn in _ROTATIONS[(k - 1) % 2]:
            x = x + y
            y = x ^ (y << turn | y >> (32 - turn))
        x, y = x + keys[k % 3], y + (keys[(k + 1) % 3] + k)
    return (x, y)[word]


def _same(x: Node) -> Node:
    return x


#: By an operation's kind, its result from its operands and from the parameters that are named.
ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{name: _instruction(name) for name in (*COMPARISONS, "sub", "and", "or", "xor")},
    **{name: _instruction(name) for name in ("floor", "ceil", "sqrt", "population_count", "clz")},
    **dict.fromkeys(("copy", "stop_gradient", "barrier", "unspecified"), _same),
    "add": lambda x, y: x | y if x.dtype.kind == "b" else x + y,
    "mul": lambda x, y: x & y if x.dtype.kind == "b" else x * y,
    "fma": _multiply_add,
    "neg": operator.neg,
    "not": operator.invert,
    "div": _divide,
    "quotient": partial(_integer_division, "div"),
    "rem": _remainder,
    "integer_pow": _integer_power,
    "one_minus_square": lambda x: (-x).fma(x, 1),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "clamp": lambda low, x, high: _extreme("min", _extreme("max", x, low), high),
    "abs": _absolute,
    "sign": _sign,
    "round": lambda x, rounding_method: x.builder.op(("round", "roundeven")[rounding_method], x),
    "convert": _converted,
    "bitcast_convert_type": lambda x, new_dtype: x.bits(new_dtype),
    "is_finite": lambda x: abs(x) < np.inf,
    "select": Node.select,
    "shift_left": partial(_shifted, "u", operator.lshift),
    "shift_right_logical": partial(_shifted, "u", operator.rshift),
    "shift_right_arithmetic": partial(_shifted, "i", operator.rshift),
    "nextafter": _next_after,
    "threefry": _threefry,
    "rsqrt": lambda x: 1 / x.builder.op("sqrt", x),
    **elementary.FUNCTIONS,
    **special.FUNCTIONS,
}

#: About how many instructions each takes, where that is more than a few.
COSTS: dict[str, int] = {
    **dict.fromkeys(("div", "sqrt", "quotient"), 8),
    **dict.fromkeys(("rsqrt", "rem"), 16),
    **dict.fromkeys(elementary.FUNCTIONS, 30),
    **dict.fromkeys(("pow", "threefry", *special.FUNCTIONS), 70),
    "threefry2x32": 140,
}
