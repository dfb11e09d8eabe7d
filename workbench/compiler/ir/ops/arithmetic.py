"""Sums, products, powers and extremes of numbers. At kinks and ties, the derivatives are JAX's."""

from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Op, Type, Value
from workbench.compiler.ir.ops.elementwise import elementwise, read_as
from workbench.compiler.ir.table import ALL, Cost, Derivative

_TWO = ("a", "b")


def _add(b: Builder, x: Value, y: Value) -> Value | None:
    return y if uniform(x) == 0 else x if uniform(y) == 0 else None


elementwise(
    "add",
    "{0} + {1}",
    primitives=dict.fromkeys(("add", "add_any"), read_as("add")),
    operands=_TWO,
    precedence=5,
    symbol=(" + ", " + "),
    fold=np.add,
    simplify=_add,
    partials=("1", "1"),
    linear=ALL,
    commutes=True,
    identity=lambda dtype: 0,
)


def _sub(b: Builder, x: Value, y: Value) -> Value | None:
    if b.fold_zeros and uniform(x) == 0:
        return b.emit("neg", y)
    return x if uniform(y) == 0 else None


elementwise(
    "sub",
    "{0} - {1}",
    operands=_TWO,
    precedence=5,
    symbol=(" - ", " - "),
    fold=np.subtract,
    simplify=_sub,
    partials=("1", "-1"),
    linear=ALL,
)

elementwise(
    "neg",
    "-{0}",
    precedence=7,
    fold=np.negative,
    simplify=lambda b, x: op.args[0] if (op := x.made_by("neg")) else None,
    partials=("-1",),
    degrees=lambda op: (1,),
    linear=ALL,
)


def _mul(b: Builder, x: Value, y: Value) -> Value | None:
    for factor, other in ((x, y), (y, x)):
        if uniform(factor) == 1:
            return other
        if uniform(factor) == -1:
            return b.emit("neg", other)
        if uniform(factor) == 0 and b.fold_zeros:
            return factor
    return None


elementwise(
    "mul",
    "{0} * {1}",
    operands=_TWO,
    precedence=6,
    symbol=("*", r" \cdot "),
    fold=np.multiply,
    simplify=_mul,
    partials=("b", "a"),
    scales=(0, 1),
    degrees=lambda op: (1, 1),
    commutes=True,
    identity=lambda dtype: 1,
)

elementwise(
    "div",
    "{0} / {1}",
    primitives={"div": lambda b, x, y: b.emit("div", x, y) if x.type.is_float else None},
    operands=_TWO,
    precedence=6,
    fold=np.divide,
    simplify=lambda b, x, y: x if uniform(y) == 1 or (b.fold_zeros and uniform(x) == 0) else None,
    partials=("1 / b", "1 / b * out * -1"),
    domain=lambda a, b: abs(b) > 0,
    scales=(0,),
    degrees=lambda op: (1, -1),
    cost=Cost.DIVISION,
)


def _quotient(a: Any, b: Any) -> Any:
    """In XLA, a quotient by zero has every bit set, and the remainder is the dividend."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


elementwise(
    "quotient",
    "lax.div({0}, {1})",
    primitives={"div": lambda b, x, y: None if x.type.is_float else b.emit("quotient", x, y)},
    operands=_TWO,
    fold=_quotient,
    partials=Derivative.ZERO,
    cost=Cost.DIVISION,
)

elementwise(
    "rem",
    "lax.rem({0}, {1})",
    operands=_TWO,
    fold=lambda a, b: np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b)),
    partials=Derivative.BY_JAX,
    domain=lambda a, b: abs(b) > 0,
    cost=Cost.DIVISION,
)


def halves_of(power: Op) -> int | None:
    """Twice its exponent, if that is a small whole number and known."""
    exponent = uniform(power.args[1])
    is_small = exponent is not None and abs(exponent) <= 4 and 2 * exponent % 1 == 0
    return int(2 * exponent) if is_small else None


elementwise(
    "pow",
    "{0} ** {1}",
    operands=_TWO,
    precedence=8,
    fold=np.power,
    partials=("b * a ** (b - 1)", "log(1 if a == 0 else a) * out"),
    domain=lambda a, b: (a > 0) & np.isfinite(a**b),
    degrees=lambda op: None if (b := uniform(op.args[1])) is None else (float(b), 0),
    units=lambda op: op.result.size * (3 if halves_of(op) is None else 0.5),
    cost=Cost.TRANSCENDENTAL,
)

elementwise(
    "integer_pow",
    "{0} ** {y}",
    primitives={
        "integer_pow": lambda b, x, y: b.emit("integer_pow", x, y=int(y)),
        "square": lambda b, x: b.emit("integer_pow", x, y=2),
    },
    precedence=8,
    fold=lambda x, y: x**y,
    simplify=lambda b, x, y: x if y == 1 else None,
    partials=("y * x ** (y - 1) if y != 0 else 0",),
    domain=lambda x, y: (y >= 0) | (abs(x) > 0),
    degrees=lambda op: (op.params["y"],),
)


elementwise(
    "one_minus_square",
    "rt.one_minus_square({0})",
    fold=lambda x: (1 + x) * (1 - x),
    partials=("-2 * x",),
    meaning="1 - x ** 2",
)


def _limit(dtype: np.dtype[Any], is_highest: bool) -> Any:
    if dtype.kind == "f":
        return np.inf if is_highest else -np.inf
    return is_highest if dtype.kind == "b" else getattr(np.iinfo(dtype), ("min", "max")[is_highest])


_LARGER = "1 if a > b else 0.5 if a == b else 0", "1 if b > a else 0.5 if b == a else 0"

for _kind, _name, _partials in (("max", "maximum", _LARGER), ("min", "minimum", _LARGER[::-1])):
    elementwise(
        _kind,
        f"jnp.{_name}({{0}}, {{1}})",
        operands=_TWO,
        takes_numbers=True,
        fold=getattr(np, _name),
        partials=_partials,
        is_piecewise_linear=True,
        passes_over="lt" if _kind == "max" else "gt",
        identity=lambda dtype, kind=_kind: _limit(dtype, kind == "min"),
    )


def _clamp(b: Builder, low: Value, x: Value, high: Value) -> Value:
    """At a bound, the derivative of clamp is not that of min and max."""
    if x.type.is_float:
        return b.emit("clamp", low, x, high)
    return b.emit("min", b.emit("max", x, low), high)


elementwise(
    "clamp",
    "lax.clamp(*jnp.broadcast_arrays({all}))",
    primitives={"clamp": _clamp},
    operands=("low", "x", "high"),
    partials=Derivative.BY_JAX,
    is_piecewise_linear=True,
)

elementwise(
    "abs", "jnp.abs({0})", fold=np.abs, partials=("1 if x >= 0 else -1",), is_piecewise_linear=True
)

for _kind in ("sign", "floor", "ceil"):
    elementwise(_kind, f"jnp.{_kind}({{0}})", fold=getattr(np, _kind), partials=Derivative.ZERO)

elementwise(
    "round",
    "lax.round({0}, {rounding_method})",
    primitives={
        "round": lambda b, x, rounding_method: b.emit(
            "round", x, rounding_method=int(rounding_method)
        )
    },
    partials=Derivative.ZERO,
)


def _converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """In XLA, a float past an integer's range becomes the nearest that fits, and NaN becomes 0."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = (np.array(_limit(dtype, is_highest), dtype) for is_highest in (False, True))
    return np.where(x >= high, high, np.where(x <= low, low, np.nan_to_num(x).astype(dtype)))


elementwise(
    "convert",
    "lax.convert_element_type({0}, '{dtype}')",
    primitives={
        "convert_element_type": lambda b, x, new_dtype, weak_type: (
            x if x.dtype == new_dtype else b.convert(x, new_dtype)
        ),
        "copy": lambda b, x: x,
    },
    infer=lambda x, dtype: Type(x.shape, dtype),
    fold=_converted,
    simplify=lambda b, x, dtype: x if x.dtype == dtype else None,
    partials=Derivative.LINEAR,
    is_piecewise_linear=True,
    is_transparent=True,
    cost=Cost.FREE,
)
