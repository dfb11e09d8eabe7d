"""Polynomials for the elementary functions, fitted in high precision when they are first needed."""

from collections.abc import Callable
from functools import cache
from typing import Any

import mpmath

from workbench.compiler.backends.kernel.ir import DType, Node

#: A context of our own, since the precision of mpmath's is global.
mp = mpmath.MPContext()
mp.prec = 160


class Polynomial:
    """It interpolates `function` at Chebyshev's nodes, with `terms` for float32 and float64."""

    def __init__(
        self, function: Callable[[Any], Any], low: float, high: float, terms: tuple[int, int]
    ) -> None:
        self._function, self._interval, self._terms = cache(function), (low, high), terms
        self._coefficients = cache(self._fitted)

    def _fitted(self, count: int) -> list[float]:
        return [float(x) for x in reversed(mp.chebyfit(self._function, self._interval, count))]

    def __call__(self, x: Node) -> Node:
        """By Estrin's scheme, which has a short critical path. The last step is Horner's."""
        first, *rest = self._coefficients(self._terms[x.dtype.itemsize == 8])
        terms, power = [x.builder.constant(k, x.dtype) for k in rest], x
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            terms = [power.fma(high, low) for low, high in pairs] + terms[len(terms) & ~1 :]
            power = power * power
        return x.fma(terms[0], first)


@cache
def in_parts(number: Any, dtype: DType, count: int) -> tuple[float, ...]:
    """Floats whose sum is `number`, from the largest."""
    first = float(dtype.type(float(number)))
    return (first, *in_parts(number - first, dtype, count - 1)) if count else ()
