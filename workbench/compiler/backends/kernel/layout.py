"""How the elements of an array are spread over vector lanes, registers and memory."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np

from workbench.compiler.backends.kernel.indices import Index, Position
from workbench.compiler.ir.nodes import Shape

#: An array with fewer elements is held as scalars, since shuffles would cost more than they save.
FEWEST_IN_A_VECTOR = 4


@dataclass(frozen=True)
class Layout:
    shape: Shape
    #: The axis that runs along the lanes, and is contiguous in memory. A scalar has none.
    axis: int | None
    #: The lanes of one vector.
    width: int
    #: Whether one vector may hold several short rows.
    joins_rows: bool = True

    @cached_property
    def order(self) -> list[int]:
        """The axes, from the outermost."""
        return sorted(range(len(self.shape)), key=lambda k: k == self.axis)

    @cached_property
    def _extents(self) -> list[int]:
        """How far one vector reaches along each axis."""
        extents = [1] * len(self.shape)
        room = self.width if math.prod(self.shape) >= FEWEST_IN_A_VECTOR else 1
        for k in reversed(self.order):
            extents[k] = max(1, min(self.shape[k], room))
            room = room // extents[k] if self.joins_rows else 1
        return extents

    @cached_property
    def vectors(self) -> int:
        """How many vectors hold the array."""
        return math.prod(-(-n // e) for n, e in zip(self.shape, self._extents, strict=True))

    @cached_property
    def packs(self) -> list[Position]:
        """The position of each of those vectors."""
        spans = [
            [range(k, min(k + extent, n)) for k in range(0, n, extent)]
            for n, extent in ((self.shape[k], self._extents[k]) for k in self.order)
        ]
        columns = (list(zip(*product(*box), strict=True)) for box in product(*spans))
        places = [self.order.index(k) for k in range(len(self.shape))]
        return [tuple(Index.static(own[k]) for k in places) for own in columns]

    @cached_property
    def strides(self) -> Shape:
        """Long rows are padded to whole vectors, so that each starts aligned."""
        strides, size = [0] * len(self.shape), 1
        for k in reversed(self.order):
            strides[k], size = size, size * self.shape[k]
            if k == self.axis and size > 4 * self.width:
                size += -size % self.width
        return tuple(strides)


@lru_cache(4096)
def natural(shape: Shape, width: int) -> Layout:
    """The last axis is in the lanes, unless it is short and another fills them better."""
    long = [k for k, n in enumerate(shape) if n > 1]
    if not long:
        return Layout(shape, len(shape) - 1 if shape else None, width)
    best = max(reversed(long), key=lambda k: min(occupancy(shape[k], width), 0.8))
    return Layout(shape, long[-1] if shape[long[-1]] >= width else best, width)


@lru_cache(4096)
def along(shape: Shape, axis: int, width: int) -> Layout:
    return Layout(shape, axis, width, joins_rows=False)


def occupancy(n: int, width: int) -> float:
    """The share of the lanes that an axis of this size uses."""
    return n / (-(-n // width) * width)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def extent(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> int:
    """The bytes from the first element to the end of the last."""
    return (1 + sum((n - 1) * x for n, x in zip(shape, strides, strict=True))) * dtype.itemsize
