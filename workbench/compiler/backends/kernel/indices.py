"""Indices along one axis, as affine expressions with known bounds.

Bounds are what keep a kernel inside its arrays. Every index starts from a loop's counter or from
`bounded`, and each operation here keeps track of the range of its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from workbench.compiler.backends.kernel.ir import OFFSET, KernelBuilder, Node


@dataclass(frozen=True, slots=True)
class Index:
    """The sum of each term's node times its coefficient, and of a static offset for each lane.

    One offset stands for all the lanes.
    """

    offsets: tuple[int, ...] = (0,)
    terms: tuple[tuple[Node, int], ...] = ()

    @staticmethod
    def static(offsets: Sequence[int]) -> Index:
        return Index(_collapsed(offsets))

    @staticmethod
    def of(node: Node) -> Index:
        low, high = node.bounds
        return Index((low,)) if low == high else Index(terms=((node, 1),))

    @property
    def lanes(self) -> int:
        return max([len(self.offsets), *(node.lanes for node, _ in self.terms)])

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = min(self.offsets), max(self.offsets)
        for node, factor in self.terms:
            ends = node.bounds[0] * factor, node.bounds[1] * factor
            low, high = low + min(ends), high + max(ends)
        return low, high

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(tuple(x + other for x in self.offsets), self.terms) if other else self
        if len(other.offsets) == 1:
            offsets = tuple(x + other.offsets[0] for x in self.offsets)
        else:
            own = self.offsets * (len(other.offsets) // len(self.offsets))
            offsets = _collapsed([x + y for x, y in zip(own, other.offsets, strict=True)])
        terms = dict(self.terms)
        for node, factor in other.terms:
            terms[node] = terms.get(node, 0) + factor
        return Index(offsets, tuple(term for term in terms.items() if term[1]))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else ZERO
        terms = tuple((node, own * factor) for node, own in self.terms)
        return Index(tuple(x * factor for x in self.offsets), terms)

    def node(self, b: KernelBuilder) -> Node:
        total = b.constant(0, OFFSET)
        for node, factor in self.outermost_first():
            total = total + (node if factor == 1 else node * factor)
        return total + b.constant(self.offsets, OFFSET)

    def outermost_first(self) -> list[tuple[Node, int]]:
        """The terms, in the order that lets most partial sums leave the inner loops."""
        return sorted(self.terms, key=lambda term: term[0].block.depth)

    def clamped(self, b: KernelBuilder, size: int) -> Index:
        """The nearest index into an axis of this size."""
        low, high = self.bounds
        if low >= 0 and high < size:
            return self
        if not self.terms:
            return Index.static([min(max(x, 0), size - 1) for x in self.offsets])
        return bounded(self.node(b), size)

    def divided(self, b: KernelBuilder, n: int) -> tuple[Index, Index]:
        """The quotient and remainder of an index that is not negative."""
        if n == 1:
            return self, ZERO
        whole = Index(terms=tuple((x, k // n) for x, k in self.terms if k % n == 0))
        rest = Index(self.offsets, tuple((x, k) for x, k in self.terms if k % n))
        if not rest.terms:
            quotients, remainders = zip(*(divmod(x, n) for x in rest.offsets), strict=True)
            return whole + Index.static(quotients), Index.static(remainders)
        low, high = (x // n for x in rest.bounds)
        if low == high:
            return whole + low, rest - low * n
        node = self.node(b).bits(np.uint64)
        quotient, remainder = (b.op(op, node, n).bits(OFFSET) for op in ("div", "rem"))
        quotient.bounds, remainder.bounds = (
            (self.bounds[0] // n, self.bounds[1] // n),
            (0, n - 1),
        )
        return Index.of(quotient), Index.of(remainder)


ZERO = Index()
#: An index for each axis of an array.
Position: TypeAlias = tuple[Index, ...]


def _collapsed(offsets: Sequence[int]) -> tuple[int, ...]:
    return tuple(offsets[:1] if len(set(offsets)) == 1 else offsets)


def bounded(x: Node, size: int) -> Index:
    """An integer of any dtype and value, clamped to an axis of this size."""
    b = x.builder
    if x.op == "constant":
        return Index.static([min(max(int(k), 0), size - 1) for k in x.attribute])
    if size == 1:
        return ZERO
    wide = x.cast(np.uint64) if x.dtype.kind == "u" else b.op("max", x.cast(OFFSET), 0)
    node = b.op("min", wide, size - 1).bits(OFFSET)
    node.bounds = (0, size - 1)
    return Index.of(node)


def dot(position: Sequence[Index], strides: Sequence[int]) -> Index:
    total = ZERO
    for index, stride in zip(position, strides, strict=True):
        if index != ZERO:
            total = index * stride if total is ZERO else total + index * stride
    return total


def lanes_of(position: Sequence[Index]) -> int:
    return max((index.lanes for index in position), default=1)


def with_axis(position: Position, axis: int, index: Index) -> Position:
    return (*position[:axis], index, *position[axis + 1 :])
