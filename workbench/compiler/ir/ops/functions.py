"""Elementary and special functions. In a derivative, `x` is the operand and `out` is the result."""

from typing import Any

import numpy as np

from workbench import compat
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Value
from workbench.compiler.ir.ops.elementwise import elementwise, function
from workbench.compiler.ir.table import Cost, Derivative, everywhere
from workbench.runtime import stable


def _as_in_numpy(kind: str, derivative: str, domain: Any, **facts: Any) -> None:
    function(kind, derivative, domain, code=f"jnp.{kind}({{0}})", fold=getattr(np, kind), **facts)


def _exp_fits(x: Any) -> Any:
    return np.isfinite(np.exp(x))


def _off_the_poles(x: Any) -> Any:
    """Those of the gamma function, at 0, -1, -2 and so on."""
    return (x > 0) | (x % 1 > 0)


_as_in_numpy("exp", "out", _exp_fits)
_as_in_numpy("expm1", "exp(x)", _exp_fits)
_as_in_numpy("log", "1 / x", lambda x: x > 0)
_as_in_numpy("log1p", "1 / (1 + x)", lambda x: x > -1)
_as_in_numpy(
    "sqrt", "0.5 * (1 / out)", lambda x: x > 0, cost=Cost.DIVISION, degrees=lambda op: (0.5,)
)
_as_in_numpy("cbrt", "(1 / 3) * out ** -2", lambda x: abs(x) > 0)
_as_in_numpy("sin", "cos(x)", everywhere)
_as_in_numpy("cos", "-1 * sin(x)", everywhere)
_as_in_numpy("tan", "1 + out ** 2", everywhere)
_as_in_numpy("sinh", "cosh(x)", lambda x: _exp_fits(abs(x)))
_as_in_numpy("cosh", "sinh(x)", lambda x: _exp_fits(abs(x)))
_as_in_numpy("tanh", "1 - out ** 2", everywhere)
_as_in_numpy("atan", "1 / (1 + x ** 2)", everywhere)

function(
    "rsqrt",
    "-0.5 * (out / x)",
    lambda x: x > 0,
    fold=lambda x: 1 / np.sqrt(x),
    cost=Cost.DIVISION,
    degrees=lambda op: (-0.5,),
)
function("exp2", "log(2) * out", lambda x: np.isfinite(np.exp2(x)))
function("asin", "rsqrt((1 - x) * (1 + x))", lambda x: abs(x) < 1)
function("acos", "-1 * rsqrt((1 - x) * (1 + x))", lambda x: abs(x) < 1)
function("asinh", "rsqrt(1 + x ** 2) if abs(x) < 1e9 else 1 / abs(x)", everywhere)
function("acosh", "rsqrt(x - 1) * rsqrt(x + 1)", lambda x: x > 1)
function("atanh", "1 / ((1 - x) * (1 + x))", lambda x: abs(x) < 1)
function("logistic", "out * (1 - out)", everywhere)
function("erf", "(2 / pi ** 0.5) * exp(-x ** 2)", everywhere)
function("erfc", "(-2 / pi ** 0.5) * exp(-x ** 2)", everywhere)
function("erf_inv", "(pi ** 0.5 / 2) * exp(out ** 2)", lambda x: abs(x) < 1)
# Each takes a series, a sine and several logarithms.
function("lgamma", "digamma(x)", _off_the_poles, units=lambda op: 5 * op.result.size)
function("digamma", "polygamma(1, x)", _off_the_poles, units=lambda op: 5 * op.result.size)

# The squares are of a and b over the larger of them, so that none leaves the range. XLA would
# make a quotient of a quotient into one by the product, and so square it after all.
_OVER_SQUARES = "{0} / {m} * rsqrt((a / {m}) ** 2 + (b / {m}) ** 2) ** 2 / {m}"
elementwise(
    "atan2",
    "lax.atan2({0}, {1})",
    operands=("a", "b"),
    partials=tuple(_OVER_SQUARES.format(top, m="max(abs(a), abs(b))") for top in ("b", "-a")),
    domain=lambda a, b: (abs(a) > 0) | (abs(b) > 0),
    cost=Cost.TRANSCENDENTAL,
)


def _special(kind: str, operands: str, domain: Any, module: str = "lax") -> None:
    """One that JAX differentiates. Its rules want operands of one shape."""
    elementwise(
        kind,
        f"{module}.{kind}(*jnp.broadcast_arrays({{all}}))",
        operands=tuple(operands),
        partials=Derivative.BY_JAX,
        domain=domain,
        cost=Cost.TRANSCENDENTAL,
    )


_special("bessel_i0e", "x", everywhere)
_special("bessel_i1e", "x", everywhere)
_special("polygamma", "mx", lambda m, x: (m >= 0) & (m % 1 == 0) & (x > 0))
_special("igamma", "ax", lambda a, x: (a > 0) & (x > 0))
_special("igammac", "ax", lambda a, x: (a > 0) & (x > 0))


def _relu(b: Builder, *args: Value, **params: Any) -> Value | None:
    is_relu = compat.library_function(params) == "relu" and args[0].type.is_float
    return b.emit("relu", *args) if is_relu else None


elementwise(
    "relu",
    "jax.nn.relu({0})",
    primitives={"custom_jvp_call": _relu},
    fold=lambda x: np.maximum(x, 0),
    partials=("1 if x > 0 else None",),
    is_piecewise_linear=True,
)


def _softplus(b: Builder, *args: Value, **params: Any) -> Value | None:
    for x, other in (args, args[::-1]) if compat.library_function(params) == "logaddexp" else ():
        if uniform(other) == 0 and other.size <= x.size:
            return b.emit("softplus", x)
    return None


def _exp_minus_one(b: Builder, *args: Value, call_jaxpr: Any, **_: Any) -> Value | None:
    """Generated code is captured again if a gradient is itself differentiated."""
    name, file, _line = compat.defined_at(compat.open_jaxpr(call_jaxpr)[0])
    is_ours = (name, file) == (stable.exp_minus_one.fun.__name__, stable.__file__)
    return b.emit("exp_minus_one", *args) if is_ours else None


# The stable forms. Their code is in `runtime.stable`.
function(
    "softplus",
    "sigmoid(x)",
    everywhere,
    code="rt.softplus({0})",
    primitives={"custom_jvp_call": _softplus},
    fold=lambda x: np.logaddexp(x, 0),
)
function("sigmoid", "sigmoid_slope(x)", everywhere, code="rt.sigmoid({0})", primitives={})
function(
    "exp_minus_one",
    "exp(x)",
    _exp_fits,
    code="rt.exp_minus_one({0})",
    primitives={"custom_jvp_call": _exp_minus_one},
    fold=np.expm1,
)
elementwise(
    "sigmoid_slope",
    "rt.sigmoid_slope({0})",
    primitives={},
    partials=Derivative.BY_JAX,
    cost=Cost.TRANSCENDENTAL,
)
for _kind, _partials in (
    ("sigmoid", ("times_sigmoid(1, x)", "times_sigmoid_slope(k, x)")),
    ("sigmoid_slope", Derivative.BY_JAX),
):
    elementwise(
        f"times_{_kind}",
        f"rt.times_{_kind}({{0}}, {{1}})",
        primitives={},
        operands=("k", "x"),
        meaning=f"k * {_kind}(x)",
        partials=_partials,
        scales=(0,),
        cost=Cost.TRANSCENDENTAL,
    )
elementwise(
    "times_exp",
    "rt.times_exp({0}, {1})",
    primitives={},
    operands=("x", "power"),
    meaning="x * exp(power)",
    partials=Derivative.BY_JAX,
    domain=lambda x, power: _exp_fits(power) & np.isfinite(x * np.exp(power)),
    cost=Cost.TRANSCENDENTAL,
)
