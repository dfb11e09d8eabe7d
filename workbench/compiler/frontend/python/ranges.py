"""The least and the greatest value that a traced number can have, which spare it a check."""

import math
import operator
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.compiler.frontend.python.session import current

_MONOTONE = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul}


class Range(NamedTuple):
    low: float
    high: float
    #: It is one of Python's own numbers, which raise in a division where NumPy's and JAX's do not.
    is_pythons: bool = False
    #: It is so on some of the paths to here, as a total is that starts from 0.0.
    may_be_pythons: bool = False

    def is_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


ANY = Range(-math.inf, math.inf)


def range_of(value: Any) -> Range:
    if isinstance(value, int | np.integer):
        return Range(int(value), int(value), isinstance(value, int))
    if type(value) is float:
        return Range(value, value, True)
    if not isinstance(value, jax.core.Tracer):
        return ANY
    found: Range = current().ranges.get(id(value), (None, ANY))[1]
    return found._replace(low=0, high=1) if value.dtype == bool else found


def within(value: Any, known: Range) -> Any:
    """Note what is known of a tracer."""
    if isinstance(value, jax.core.Tracer) and known != ANY:
        current().ranges[id(value)] = value, known
    return value


def union(ranges: list[Range]) -> Range:
    lows, highs, are_pythons, may_be = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), all(are_pythons), any(are_pythons + may_be))


def of_operator(name: str, a: Range, b: Range) -> Range:
    """That of the result of a binary operator on integers, which is named as in `ast`."""
    unknown = ANY._replace(is_pythons=a.is_pythons and b.is_pythons)
    if name in _MONOTONE:
        corners = [_MONOTONE[name](x, y) for x in a[:2] for y in b[:2]]
        if name != "Mult":
            corners = corners[::3] if name == "Add" else corners[1:3]
        is_known = not any(map(math.isnan, corners))
        return unknown._replace(low=min(corners), high=max(corners)) if is_known else unknown
    if name == "Mod" and b.low > 0:
        return unknown._replace(low=0, high=b.high - 1)
    if name == "FloorDiv" and b.low > 0 and a.low >= 0:
        return unknown._replace(low=0, high=a.high if a.high == math.inf else a.high // b.low)
    return unknown
