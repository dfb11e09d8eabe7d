"""The error function and the gamma function, with their relatives, in vector arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.compiler.backends.kernel.elementary import (
    at_most,
    exp,
    log,
    or_library,
    sqrt,
    tan,
    with_sign_of,
)
from workbench.compiler.backends.kernel.ir import Node
from workbench.compiler.backends.kernel.polynomials import Polynomial, mp

#: Past this, erfc underflows.
_LAST_ERFC = 27.5
#: The inverse is fitted in w = -log(1 - x²) up to here, and then in the root of that. This follows
#: Giles, "Approximating the erfinv function", GPU Computing Gems, Jade Edition, 2011.
_CENTRE = 6.25
#: An asymptotic series serves from here, and smaller arguments are moved up by the recurrence.
_LARGE = 8


def _scaled_erfc(t: Any) -> Any:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def _inverse_over_x(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def _stirling_remainder(z: Any) -> Any:
    x = z**-0.5
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


_ERF = Polynomial(lambda z: mp.erf(z**0.5) / z**0.5 - 1, 0, 1, (7, 13))
_ERFC = Polynomial(_scaled_erfc, -1, 0.804, (11, 24))
_INVERSE = Polynomial(lambda v: _inverse_over_x(v + _CENTRE / 2), -3.125, 3.125, (11, 25))
_INVERSE_TAIL = Polynomial(lambda v: _inverse_over_x((v + 4.25) ** 2), -1.75, 1.8, (13, 32))
_LGAMMA = Polynomial(_stirling_remainder, 0, _LARGE**-2, (3, 7))
_LGAMMA_NEAR = Polynomial(lambda v: mp.loggamma(v + 2.5) / (v + 0.5), -0.5, 0.5, (8, 17))
_DIGAMMA = Polynomial(
    lambda z: (mp.log(z**-0.5) - z**0.5 / 2 - mp.digamma(z**-0.5)) / z, 0, _LARGE**-2, (3, 7)
)


def _upper_tail(x: Node) -> Node:
    """erfc(|x|)."""
    size = at_most(abs(x), _LAST_ERFC)
    square = size * size
    scaled = _ERFC((size - 3) / (size + 3)) / size.fma(2, 1)
    return scaled * exp(-square, (-size).fma(size, square))


def _near_zero(x: Node) -> Node:
    return x.fma(_ERF(x * x), x)


def _erf(x: Node) -> Node:
    return (abs(x) < 1).select(_near_zero(x), with_sign_of(1 - _upper_tail(x), x))


def _erfc(x: Node) -> Node:
    tail = _upper_tail(x)
    return (abs(x) < 0.5).select(1 - _near_zero(x), (x < 0).select(2 - tail, tail))


def _erf_inv(x: Node) -> Node:
    w = -log((-x).fma(x, 1))
    ratio = (w < _CENTRE).select(_INVERSE(w - _CENTRE / 2), _INVERSE_TAIL(sqrt(w) - 4.25))
    return abs(x).equals(1).select(np.inf, ratio) * x


def _rising(x: Node) -> tuple[Node, Node]:
    """x·(x + 1)···(x + 7) and its derivative. The factors pair up as u + k, for u = x·(x + 7)."""
    u = x * (x + 7)
    first, second = u * (u + 6), (u + 10) * (u + 12)
    return first * second, u.fma(2, 6).fma(second, u.fma(2, 22) * first) * x.fma(2, 7)


def _in_float64(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """For a function whose terms cancel."""
    return lambda x: function(x.cast(np.float64)).cast(x.dtype)


def _lgamma(x: Node) -> Node:
    """A small argument is moved to between 2 and 3, by factors that one logarithm takes."""
    fraction = x - x.builder.op("floor", x)
    product = (x < 1).select(x.fma(x, x), (x < 2).select(x, 1))
    for k in range(2, _LARGE - 1):
        product = (x >= k + 1).select(product * (fraction + k), product)
    logarithm, inverse = log((x < _LARGE).select(product, x)), 1 / x
    small = fraction.fma(_LGAMMA_NEAR(fraction - 0.5), (x < 2).select(-logarithm, logarithm))
    series = inverse.fma(_LGAMMA(inverse * inverse), (math.log(2 * math.pi) - 1) / 2)
    result = (x < _LARGE).select(small, (x - 0.5).fma(logarithm - 1, series))
    return or_library("lgamma", x > 0, x.equals(1).select(0, result), x)


def _digamma(x: Node) -> Node:
    is_reflected = x < 0
    positive = is_reflected.select(1 - x, x)
    is_small = positive < _LARGE
    y, (product, derivative) = is_small.select(positive + _LARGE, positive), _rising(positive)
    inverse = 1 / y
    result = log(y) - inverse * inverse.fma(_DIGAMMA(inverse * inverse), 0.5)
    result = result - is_small.select(derivative / product, 0)
    fraction = x - x.builder.op("roundeven", x)
    result = is_reflected.select(result - math.pi / tan(fraction * math.pi), result)
    return ((x <= 0) & fraction.equals(0)).select(np.nan, result)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "erf": _erf,
    "erfc": _erfc,
    "erf_inv": _erf_inv,
    "lgamma": _in_float64(_lgamma),
    "digamma": _in_float64(_digamma),
}
