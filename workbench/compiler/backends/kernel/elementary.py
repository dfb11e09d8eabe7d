"""Exponentials, logarithms, powers and circular functions in vector arithmetic.

Each reduces its argument to a short interval and evaluates a polynomial there. As in XLA, subnormal
numbers count as zero. Arguments that are rare and hard go to the C library, a lane at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workbench.compiler.backends.kernel.ir import Node, Operand
from workbench.compiler.backends.kernel.polynomials import Polynomial, in_parts, mp

_LN2, _HALF_PI = +mp.ln2, mp.pi / 2
#: The square of (m - 1) / (m + 1), for m up to the root of two.
_LOG_RANGE = 0.02944

_EXP = Polynomial(lambda r: mp.hyp1f1(1, 3, r) / 2, -0.3466, 0.3466, (5, 10))
_LOG = Polynomial(lambda z: 2 * (mp.atanh(z**0.5) / z**0.5 - 1) / z, 0, _LOG_RANGE, (3, 7))
_LOG_TAIL = Polynomial(
    lambda z: 2 * (mp.atanh(z**0.5) / z**0.5 - 1 - z / 3) / z**2, 0, _LOG_RANGE, (3, 8)
)
_SIN = Polynomial(lambda z: (mp.sinc(z**0.5) - 1) / z, 0, 0.63, (4, 7))
_COS = Polynomial(lambda z: (mp.cos(z**0.5) - 1) / z, 0, 0.63, (4, 7))
_ATAN = Polynomial(lambda z: (mp.atan(z**0.5) / z**0.5 - 1) / z, 0, 1, (9, 21))


def at_least(x: Node, bound: Operand) -> Node:
    """NaN stays NaN."""
    return (x < bound).select(bound, x)


def at_most(x: Node, bound: Operand) -> Node:
    return (x > bound).select(bound, x)


def with_sign_of(x: Node, sign: Node) -> Node:
    return x.builder.op("copysign", x, sign)


def sqrt(x: Node) -> Node:
    return x.builder.op("sqrt", x)


def or_library(name: str, is_usual: Node, usual: Node, *args: Node) -> Node:
    """`usual`, but for the other lanes the C library's function, which is seldom called."""
    b = usual.builder
    operands = b.alike([usual, *args], is_usual.lanes)
    flag = b.splat(is_usual, operands[0].lanes)
    return b.pure("fallback", [flag, *operands], usual.dtype, flag.lanes, name)


def _unsigned(x: Node) -> Node:
    return x.bits(f"u{x.dtype.itemsize}")


class _Format(NamedTuple):
    mantissa: int
    bias: int
    #: Adding this rounds a number to an integer, which is then in the low bits.
    shifter: float


def _format(x: Node) -> _Format:
    info = np.finfo(x.dtype)
    return _Format(info.nmant, info.maxexp - 1, 1.5 * 2.0**info.nmant)


def _reduced(x: Node, bias: int, low: Node | None = None) -> tuple[Node, Node]:
    """For exp(x + low) = 2ᵏ·(1 + p): bits whose lowest are k + `bias`, and p."""
    shifter = _format(x).shifter + bias
    r, k = x, (shifted := x.fma(1 / math.log(2), shifter)) - shifter
    for part in in_parts(_LN2, x.dtype, 2):
        r = k.fma(-part, r)
    r = r + low if low else r
    return _unsigned(shifted), (r * r).fma(_EXP(r), r)


def _power_of_two(biased: Node, like: Node) -> Node:
    return (biased << _format(like).mantissa).bits(like.dtype)


def _exp_factors(x: Node, low: Node | None = None) -> tuple[Node, Node, Node]:
    """2ᵏ in two halves, so that the product overflows and underflows as it should; and p."""
    bias = _format(x).bias
    limit = (bias + 4) * math.log(2)
    k, p = _reduced(at_most(at_least(x, -limit), limit), 2 * bias, low)
    return _power_of_two(k >> 1, x), _power_of_two(k - (k >> 1), x), p


def exp(x: Node, low: Node | None = None) -> Node:
    first, second, p = _exp_factors(x, low)
    return first.fma(p, first) * second


def _decay(x: Node) -> Node:
    """exp(-|x|), which cannot overflow."""
    k, p = _reduced(power := -abs(x), _format(x).bias)
    scale = _power_of_two(k, x)
    return (power < math.log(np.finfo(x.dtype).tiny)).select(0, scale.fma(p, scale))


def _exp2(x: Node) -> Node:
    x = at_most(at_least(x, -2000), 2000)
    high, low = in_parts(_LN2, x.dtype, 2)
    return exp(product := x * high, x.fma(low, x.fma(high, -product)))


def _moderate_expm1(x: Node) -> Node:
    k, p = _reduced(x, _format(x).bias)
    scale = _power_of_two(k, x)
    return scale.fma(p, scale - 1)


def _expm1(x: Node) -> Node:
    """It shares nearly all its work with its derivative."""
    first, second, p = _exp_factors(x)
    less = (first * second).fma(p, first.fma(second, -1))
    return (abs(x) < 1e-30).select(x, (x > 40).select(exp(x), less))


def _tanh(x: Node) -> Node:
    less = _moderate_expm1(at_most(abs(x), 20) * 2)
    return with_sign_of(less / (less + 2), x)


def _half_exp(x: Node) -> Node:
    """exp(x) / 2, which is finite a little further than exp(x)."""
    root = exp(x * 0.5)
    return (x < 80).select(exp(x) * 0.5, root * 0.5 * root)


def _sinh(x: Node) -> Node:
    less = _moderate_expm1(at_most(abs(x), 21))
    return with_sign_of(
        (abs(x) < 21).select((less + less / (less + 1)) * 0.5, _half_exp(abs(x))), x
    )


def _cosh(x: Node) -> Node:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _split(x: Node) -> tuple[Node, Node]:
    """k and f, for a positive x = 2ᵏ·(1 + f) with 1 + f between √½ and √2."""
    mantissa, bias, _ = _format(x)
    bits = _unsigned(x)
    one, root, large = np.array([1, 0.5**0.5, 2.0**mantissa], x.dtype).view(bits.dtype).tolist()
    moved = bits + (one - root)
    k = (moved >> mantissa | large).bits(x.dtype) - (2.0**mantissa + bias)
    return k, ((moved & (1 << mantissa) - 1) + root).bits(x.dtype) - 1


def _log_of_positive(x: Node, correction: Node | None = None) -> Node:
    """log(1 + f) = 2·atanh(s) = f - s·(f - tail), for s = f / (2 + f)."""
    (k, f), (high, low) = _split(x), in_parts(_LN2, x.dtype, 2)
    s = f / (f + 2)
    small = k.fma(low, correction) if correction else k * low
    return k.fma(high, s.fma((s * s).fma(_LOG(s * s), -f), small) + f)


def _is_positive(x: Node) -> Node:
    """And finite. LLVM would make a slower test of the bits from a comparison with infinity."""
    return (x > 0) & (x <= float(np.finfo(x.dtype).max))


def log(x: Node, correction: Node | None = None) -> Node:
    edge = x.equals(0).select(-np.inf, (x < 0).select(np.nan, x))
    return _is_positive(x).select(_log_of_positive(x, correction), edge)


def log1p(x: Node) -> Node:
    rounded = x + 1
    return x.equals(0).select(x, log(rounded, (x - (rounded - 1)) / rounded))


def _log1p_of_decay(x: Node) -> Node:
    """For an x from 0 to 1, which needs no rounded sum to be taken apart."""
    is_halved, (high, low) = x > 2**0.5 - 1, in_parts(_LN2, x.dtype, 2)
    k, f = (
        is_halved.select(x.builder.constant(1, x.dtype), 0),
        is_halved.select(x.fma(0.5, -0.5), x),
    )
    s = f / (f + 2)
    return k.fma(high, s.fma((s * s).fma(_LOG(s * s), -f), k * low) + f)


def _log2(x: Node) -> Node:
    """It is exact at the powers of two."""
    (k, f), (high, low) = _split(x), in_parts(1 / _LN2, x.dtype, 2)
    s = f / (f + 2)
    tail = s * (s * s).fma(_LOG(s * s), -f)
    edge = x.equals(0).select(-np.inf, (x < 0).select(np.nan, x))
    return _is_positive(x).select(f.fma(high, tail.fma(high, f * low)) + k, edge)


def _sum_and_error(large: Node, small: Node) -> tuple[Node, Node]:
    total = large + small
    return total, small - (total - large)


def _long_log(x: Node) -> tuple[Node, Node]:
    """The logarithm of a positive float64, as a sum of two with about twelve more bits."""
    (k, f), (third, third_error) = _split(x), in_parts(mp.mpf(2) / 3, x.dtype, 2)
    inverse = 1 / (f + 2)
    s = f * inverse
    s_error = (-s).fma(f, s.fma(-2, f)) * inverse
    square = s * s
    cube = square * s
    cube_error = s.fma(s, -square).fma(s, square.fma(s, -cube))
    second = cube * third
    tail = square.fma(_LOG_TAIL(square), third_error)
    rest = cube.fma(tail, cube_error.fma(third, cube.fma(third, -second)))
    # The first part of log 2 has few bits, so that its product with k is exact.
    high = float(np.float32(math.log(2)))
    rest = k.fma(float(_LN2 - high), s_error.fma(square.fma(square.fma(2, 2), 2), rest))
    total, first_error = _sum_and_error(k * high, s * 2)
    total, second_error = _sum_and_error(total, second)
    return _sum_and_error(total, first_error + second_error + rest)


def _by_root(x: Node, halves: int) -> Node:
    """x to the power halves / 2. The factors leave the range only if the power does."""
    whole, is_odd = divmod(abs(halves), 2)
    factors = [abs(x) if is_odd else x] * whole
    if is_odd:
        factors.append(abs(sqrt(x.equals(-np.inf).select(np.inf, x))))
    # The reciprocal of a subnormal product would be finite, so the product is kept normal.
    scale = 4 if halves < -2 else 1
    result = x.builder.constant(scale, x.dtype)
    for factor in factors:
        result = result * factor
    return scale / result if halves < 0 else result


def small_power(x: Node, y: Node) -> Node | None:
    """x ** y, if y is a constant that is a small multiple of a half."""
    is_small = y.number is not None and -2 <= y.number <= 3 and 2 * y.number % 1 == 0
    return _by_root(x, int(2 * y.number)) if is_small else None


def _pow(x: Node, y: Node) -> Node:
    if small := small_power(x, y):
        return small
    wide = y.cast(np.float64)
    if x.dtype == np.float32:
        product, error = wide * _log_of_positive(x.cast(np.float64)), None
    else:
        high, low = _long_log(x)
        error = wide.fma(low, wide.fma(high, -(product := wide * high)))
    k, p = _reduced(product, _format(product).bias, error)
    scale = _power_of_two(k, product)
    is_zero = _unsigned(x).equals(0) & (y > 0)
    is_usual = (_is_positive(x) & (abs(product) < 700)) | is_zero
    return or_library("pow", is_usual, is_zero.select(0, scale.fma(p, scale).cast(x.dtype)), x, y)


def _lower_power(x: Node, y: Node, power: Node) -> Node:
    """x ** y, given `power`, which is x ** (y + 1)."""
    is_zero = _unsigned(x).equals(0) & (y > 0)
    limits = np.finfo(x.dtype)
    is_normal = (power >= float(limits.tiny)) & (power <= float(limits.max))
    is_usual = (is_normal & (x > 0)) | is_zero
    return or_library("pow", is_usual, is_zero.select(0, power / x), x, y)


def _log_of_base(x: Node) -> Node:
    """The logarithm of the base of a power, which shares the work of that; but 0 at 0."""
    wide = x.cast(np.float64)
    usual = _log_of_positive(wide).cast(x.dtype) if x.dtype == np.float32 else _long_log(x)[0]
    return _is_positive(x).select(usual, x.equals(0).select(0, (x < 0).select(np.nan, x)))


class _Quadrant(NamedTuple):
    """For x = r + k·π/2: bits whose lowest are k, sin r, cos r, and whether r is accurate."""

    k: Node
    sine: Node
    cosine: Node
    is_usual: Node


def _quadrant(x: Node) -> _Quadrant:
    shifter = _format(x).shifter
    r, k = x, (shifted := x.fma(2 / math.pi, shifter)) - shifter
    for part in in_parts(_HALF_PI, x.dtype, 3):
        r = k.fma(-part, r)
    z, is_huge = r * r, abs(x) > (2.0**30 if x.dtype.itemsize == 8 else 2.0**15)
    sine = x.equals(0).select(x, (r * z).fma(_SIN(z), r))
    return _Quadrant(_unsigned(shifted), sine, z.fma(_COS(z), 1), ~is_huge)


def _circular(name: str, x: Node, turns: int) -> Node:
    k, sine, cosine, is_usual = _quadrant(x)
    size = (k & 1).equals(turns).select(sine, cosine)
    sign = ((k + turns) & 2) << (8 * x.dtype.itemsize - 2)
    return or_library(name, is_usual, (_unsigned(size) ^ sign).bits(x.dtype), x)


def sin(x: Node) -> Node:
    return _circular("sin", x, 0)


def tan(x: Node) -> Node:
    if x.dtype == np.float32:
        return tan(x.cast(np.float64)).cast(x.dtype)
    k, sine, cosine, is_usual = _quadrant(x)
    is_even = (k & 1).equals(0)
    ratio = is_even.select(sine, -cosine) / is_even.select(cosine, sine)
    return or_library("tan", is_usual, ratio, x)


def _angle(y: Node, x: Node) -> Node:
    """atan(y / x), for two numbers that are not negative."""
    is_steep = y > x
    t = is_steep.select(x, y) / is_steep.select(y, x)
    angle = (t * (t * t)).fma(_ATAN(t * t), t)
    high, low = in_parts(_HALF_PI, x.dtype, 2)
    return is_steep.select(high - (angle - low), angle)


def _atan2(y: Node, x: Node) -> Node:
    angle = _angle(abs(y), abs(x))
    high, low = in_parts(2 * _HALF_PI, x.dtype, 2)
    result = with_sign_of((x < 0).select(high - (angle - low), angle), y)
    return or_library("atan2", result.equals(result), result, y, x)


def _other_side(x: Node) -> Node:
    return sqrt((-x).fma(x, 1))


def _asinh(x: Node) -> Node:
    size = abs(x)
    is_large = size > 1e9
    near = size + size * size / (1 + sqrt(size.fma(size, 1)))
    result = log1p(is_large.select(size, near) - is_large.cast(x.dtype))
    return with_sign_of(is_large.select(result + math.log(2), result), x)


def _acosh(x: Node) -> Node:
    less, is_large = x - 1, x > 1e9
    result = log1p(is_large.select(less, less + sqrt(less.fma(less, less * 2))))
    return (x < 1).select(np.nan, is_large.select(result + math.log(2), result))


def _atanh(x: Node) -> Node:
    size = abs(x)
    return with_sign_of(log1p(size * 2 / (1 - size)) * 0.5, x)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": exp,
    "decay": _decay,
    "exp2": _exp2,
    "expm1": _expm1,
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "log": log,
    "log1p": log1p,
    "log1p_of_decay": _log1p_of_decay,
    "log2": _log2,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "pow": _pow,
    "lower_power": _lower_power,
    "log_of_base": _log_of_base,
    "cbrt": lambda x: x.builder.op("library", x, attribute="cbrt"),
    "sin": sin,
    "cos": lambda x: _circular("cos", x, 1),
    "tan": tan,
    "asin": lambda x: with_sign_of(_angle(abs(x), _other_side(x)), x),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: with_sign_of(_angle(abs(x), x.builder.constant(1, x.dtype)), x),
    "atan2": _atan2,
}
