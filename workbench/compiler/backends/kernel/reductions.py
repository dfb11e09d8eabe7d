"""Reductions: a pairwise tree for an array in registers, or totals that a nest carries."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np

from workbench.compiler.backends.kernel.arithmetic import ARITHMETIC
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.indices import ZERO, Index, Position, with_axis
from workbench.compiler.backends.kernel.ir import Node
from workbench.compiler.backends.kernel.layout import Layout
from workbench.compiler.backends.kernel.nests import Nest, Sum
from workbench.compiler.backends.kernel.views import Buffer, Registers, View
from workbench.compiler.ir.nodes import Op, Shape, Value
from workbench.compiler.ir.table import definition, identity_of

Combine = Callable[[Node, Node], Node]

#: A running float32 total of more terms is kept in float64, or it would lose digits that XLA keeps.
LONGEST_FLOAT32_SUM = 1024


@lru_cache(4096)
def _resized(layout: Layout, shape: Shape) -> Layout:
    return replace(layout, shape=shape)


def _halved(view: View, layout: Layout, axis: int, combine: Combine) -> View:
    """The reduction along one axis, which is kept with size 1."""
    n = view.type.shape[axis]

    def mapped(size: int, element: Callable[[Position], Node]) -> View:
        type = view.type.with_shape(with_size(view.type.shape, axis, size))
        return Registers.of(view.b, type, _resized(layout, type.shape), element)

    def moved(position: Position, by: int) -> Node:
        return view.at(with_axis(position, axis, position[axis] + by))

    if n <= 3:
        return mapped(1, lambda x: reduce(combine, (moved(x, k) for k in range(n))))
    half = _halved(
        mapped(n // 2, lambda x: combine(view.at(x), moved(x, n // 2))), layout, axis, combine
    )
    return mapped(1, lambda x: combine(half.at(x), moved(x, n - 1))) if n % 2 else half


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def folded(
    view: View, layout: Layout, axes: Collection[int], combine: Combine
) -> Callable[[Position], Node]:
    """The reduction of a small array. The lanes' axis, which needs shuffles, goes last."""
    for axis in layout.order:
        if axis in axes:
            view = _halved(view, layout, axis, combine)

    def element(position: Position) -> Node:
        kept = iter(position)
        return view.at(tuple(ZERO if k in axes else next(kept) for k in range(len(layout.shape))))

    return element


def combiner(op: Op) -> Combine:
    return ARITHMETIC[definition(op).combines or ""]


def running_dtype(result: Value, terms: int) -> np.dtype[np.generic]:
    is_long = result.dtype == np.float32 and terms > LONGEST_FLOAT32_SUM
    return np.dtype(np.float64 if is_long else result.dtype)


class Totals:
    """Receives the totals of a nest, in registers if it can, and else in a buffer."""

    def __init__(
        self, arrays: Arrays, nest: Nest, result: Value, target: Callable[[], Buffer]
    ) -> None:
        self._arrays, self._result, self._reduced = arrays, result, nest.reduced
        self._is_small = arrays.is_small(result)
        self._packs: list[tuple[Position, Node]] = []
        self._buffer = None if self._is_small and nest.is_static else target()

    def place(self, position: Position) -> tuple[Index, ...]:
        return tuple(x for k, x in enumerate(position) if k not in self._reduced)

    def put(self, position: Position, total: Node) -> None:
        pack = self.place(position), total.cast(self._result.dtype)
        self._buffer.put(*pack) if self._buffer else self._packs.append(pack)

    def view(self) -> View:
        if self._buffer is None:
            return Registers(self._arrays.b, self._result.type, self._packs)
        sealed = self._buffer.sealed()
        return self._arrays.registers(self._result, sealed.at) if self._is_small else sealed


def running(arrays: Arrays, op: Op, totals: Totals) -> Sum:
    (x,), combine, kind = op.args, combiner(op), definition(op).combines or ""
    layout = arrays.layout(x)
    terms = math.prod(
        -(-x.shape[k] // (layout.width if k == layout.axis else 1)) for k in op.params["axes"]
    )
    dtype = running_dtype(op.result, terms if kind == "add" else 0)
    return Sum(
        arrays.b.constant(identity_of(kind, dtype), dtype),
        lambda total, position: combine(total, arrays[x].at(position).cast(dtype)),
        combine,
        totals.put,
    )
