"""Contractions: unrolled if they are small, and otherwise in blocks of registers."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import mul

from workbench.compiler.backends.kernel import reductions
from workbench.compiler.backends.kernel.arithmetic import ARITHMETIC
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.indices import Index, Position
from workbench.compiler.backends.kernel.ir import Node
from workbench.compiler.backends.kernel.layout import Layout, along, natural, occupancy
from workbench.compiler.backends.kernel.nests import Nest, Sum, probed
from workbench.compiler.backends.kernel.transposing import contiguous
from workbench.compiler.backends.kernel.views import Buffer, Mapped, View
from workbench.compiler.ir.nodes import Op, Value

_ADD = ARITHMETIC["add"]
#: The multiply-adds that are unrolled, for each vector that an array in registers may have.
_UNROLLED_TERMS = 6
#: This many independent multiply-adds keep the machine busy.
_IN_FLIGHT = 8
#: XLA's library adds a product's terms in a row too, so this may be so many times a sum's length.
_IN_A_ROW = 4


def _multiply_add(x: Node, y: Node, total: Node) -> Node:
    return x.fma(y, total) if x.dtype.kind == "f" else x * y + total


class Contraction:
    """A `contract` operation: a sum of products, plus a third operand if it has one.

    `axes` places each factor's axes in a space of the result's axes and then the summed ones.
    """

    def __init__(self, arrays: Arrays, op: Op) -> None:
        self.arrays, self.op, self.result = arrays, op, op.result
        self.axes: tuple[tuple[int, ...], ...] = op.params["axes"]
        sizes = {k: n for x, own in self._factors for k, n in zip(own, x.shape, strict=True)}
        self.shape = tuple(sizes[k] for k in range(len(sizes)))
        self.rank = len(op.result.shape)
        self.summed = range(self.rank, len(self.shape))
        self.terms = math.prod(self.shape[self.rank :])
        self.views = [arrays[x] for x in op.args[:2]]

    @property
    def _factors(self) -> list[tuple[Value, tuple[int, ...]]]:
        return list(zip(self.op.args, self.axes, strict=False))

    def _read(self, position: Position) -> tuple[Node, Node]:
        pairs = zip(self.views, self.axes, strict=True)
        x, y = (view.at(tuple(position[k] for k in own)) for view, own in pairs)
        return x, y

    def _plus_addend(self, position: Position, total: Node) -> Node:
        for addend in self.op.args[2:]:
            total = total + self.arrays[addend].at(position[: self.rank]).cast(total.dtype)
        return total

    def lowered(self, target: Callable[[], Buffer]) -> View:
        arrays, layout = self.arrays, self.arrays.layout(self.result)
        by_terms, whole = layout.vectors * self.terms, self._layout_of_terms()
        by_tree = 2 * whole.vectors + 2 * self.terms.bit_length()
        most = _UNROLLED_TERMS * arrays.schedule.unrolled
        if not arrays.is_small(self.result) or min(by_terms, by_tree) > most:
            return self._blocked(target)
        if by_terms <= by_tree:
            chains = max(1, min(_IN_FLIGHT // 2 // layout.vectors, self.terms // 3))
            return arrays.registers(self.result, lambda x: self._term_by_term(x, chains))
        terms = Mapped(
            arrays.b, self.result.type.with_shape(self.shape), lambda x: mul(*self._read(x))
        )
        total = reductions.folded(terms, whole, self.summed, _ADD)
        return arrays.registers(self.result, lambda x: self._plus_addend(x, total(x)))

    def _layout_of_terms(self) -> Layout:
        for x, own in self._factors:
            if (batched := self.arrays.layouts.get(x)) and batched.axis is not None:
                return along(self.shape, own[batched.axis], batched.width)
        return natural(self.shape, self.arrays.schedule.width)

    def _term_by_term(self, position: Position, chains: int) -> Node:
        totals = [self.arrays[x].at(position) for x in self.op.args[2:]]
        for k, rest in enumerate(product(*map(range, self.shape[self.rank :]))):
            x, y = self._read((*position, *(Index((j,)) for j in rest)))
            if len(totals) < chains:
                totals.append(x * y)
            else:
                totals[k % chains] = _multiply_add(x, y, totals[k % chains])
        return reduce(_ADD, totals)

    def _reuse(self, side: int) -> int:
        """How many multiply-adds each element of a factor takes part in."""
        return math.prod(self.shape) // self.op.args[side].size

    def _cost_with(self, axis: int) -> float:
        """About the instructions that it takes, with this axis in the lanes."""
        b, width = self.arrays.b, self.arrays.schedule.width
        cost = math.prod(self.shape) / width / occupancy(self.shape[axis], width)
        if axis in self.summed:
            cost += 2 * width.bit_length() * self.result.size
        elif axis != self.arrays.layout(self.result).axis:
            cost += self.result.size
        for view, (x, own) in zip(self.views, self._factors, strict=True):
            probe = probed(b, self.arrays.layout(x), view.at)
            is_hoisted = b.within_arms(probe.depth) < b.depth
            if axis in own and not probe.is_contiguous(own.index(axis)) and not is_hoisted:
                cost += x.size
        return cost

    def _tiles(self, axis: int) -> dict[int, int]:
        """A block of rows by vectors, whose totals fill three quarters of the registers."""
        width, room = self.arrays.schedule.width, self.arrays.schedule.registers * 3 // 4
        vectors = -(-self.shape[axis] // width)
        shared = [k for k in range(self.rank) if k != axis and self.shape[k] > 1]
        row = max(
            shared,
            key=lambda k: (sum(k in x and axis in x for x in self.axes) == 0, self.shape[k]),
            default=None,
        )
        if row is None:
            return {axis: width * _even(vectors, _IN_FLIGHT)}
        if axis in self.summed:
            return {axis: width} | self._rows_by_columns(row, shared, room)
        across = _even(vectors, max(math.isqrt(room), room // 2 // self.shape[row]))
        return {axis: width * across, row: _even(self.shape[row], min(room // across, 12))}

    def _rows_by_columns(self, row: int, others: list[int], room: int) -> dict[int, int]:
        """With a sum in the lanes, a vector of either factor serves several totals."""
        sides = [(k in self.axes[0], k in self.axes[1]) for k in range(self.rank)]
        across = (k for k in others if sides[k] == sides[row][::-1] != sides[row])
        if (column := max(across, key=self.shape.__getitem__, default=None)) is None:
            return {row: _even(self.shape[row], _IN_FLIGHT)}
        columns = _even(self.shape[column], math.isqrt(room))
        return {column: columns, row: _even(self.shape[row], room // columns)}

    def _blocked(self, target: Callable[[], Buffer]) -> View:
        arrays, b = self.arrays, self.arrays.b
        axis = min(reversed(range(len(self.shape))), key=self._cost_with)
        for side, (x, own) in enumerate(self._factors):
            if axis in own:
                wanted = along(x.shape, own.index(axis), arrays.schedule.width)
                self.views[side] = contiguous(arrays, self.views[side], wanted, self._reuse(side))
        layout = along(self.shape, axis, arrays.schedule.width)
        probe = probed(b, layout, self._read)
        probe.cost = 1
        # The factor that is read by vectors stays in the cache while the rows go by.
        order = sorted(range(self.rank), key=lambda k: k != axis)
        nest = Nest(b, arrays.schedule, layout, probe, self.summed, self._tiles(axis), order)
        totals = reductions.Totals(arrays, nest, self.result, target)
        chains = _IN_A_ROW * (layout.width if axis in self.summed else 1)
        dtype = reductions.running_dtype(self.result, self.terms // chains)

        def add(total: Node, position: Position) -> Node:
            x, y = self._read(position)
            return _multiply_add(x.cast(dtype), y.cast(dtype), total)

        def finish(position: Position, total: Node) -> None:
            totals.put(position, self._plus_addend(position, total))

        nest.run(lambda _: None, [Sum(b.constant(0, dtype), add, _ADD, finish)])
        return totals.view()


def _even(n: int, most: int) -> int:
    """The size of tiles, of up to `most`, that cover n. A remainder would be more code."""
    divisors = (k for k in range(most, (2 * most - 1) // 3, -1) if n % k == 0)
    return next(divisors, -(-n // -(-n // most)))
