"""Which elements of a value are equal in every call, since equal data make them."""

import math
from collections.abc import Iterable

import numpy as np

from workbench.compiler.ir.nodes import Op, Shape, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.data.summaries import groups, places
from workbench.compiler.passes.data.summaries.elements import Elements, Term
from workbench.compiler.passes.data.summaries.groups import Groups
from workbench.compiler.passes.data.summaries.known import Array, ancestors

#: Arrays of whole numbers that broadcast to a value's shape. Two elements are equal, with their
#: derivatives, if they agree in all. With None, each element is taken to be unlike the others.
Keys = list[Array] | None

#: The elements of a value with no more than this are not compared.
_SMALL = 64
#: Equal data are looked for if they take this few values, or else have this few elements.
_FEW_VALUES, _LARGEST_SORTED = 2**16, 2**22


class Equality:
    def __init__(self, elements: Elements) -> None:
        self.elements, self._known = elements, elements.known
        self._keys: dict[Value, Keys] = {}
        self._positions: dict[Shape, Array] = {}

    def groups(self, terms: Iterable[Term], length: int, *more: Array) -> Groups:
        """Those of rows in which all the terms, and the columns in `more`, are equal."""
        return groups.grouped([*more, *self._columns(terms)], length)

    def table(self, terms: Iterable[Term], length: int, *more: Array) -> Groups:
        """The same, where the code will have an entry for each group."""
        found = self.groups(terms, length, *more)
        return found.rounded_up() if self._known.pads_tables else found

    def likely_groups(self, terms: Iterable[Term], length: int, *more: Array) -> float:
        """About how many of them there are, from a sample."""
        rows = groups.sample(length)
        columns = self._columns(term.of(rows) for term in terms)
        return groups.likely_groups([*(x[rows] for x in more), *columns], length)

    def _columns(self, terms: Iterable[Term]) -> list[Array]:
        found = []
        for pick in (pick for term in terms for pick in term.picks()):
            x, at = self.elements.resolved(pick)[0]
            keys = self.keys(x) if x.size > 1 else []
            found += [at] if keys is None else [places.elements(k, x.shape, at) for k in keys]
        return found

    def keys(self, x: Value) -> Keys:
        for op in ancestors([x], self._is_to_be_derived):
            self._keys |= {y: self._derived(op, y) for y in op.results}
        if x not in self._keys:
            self._keys[x] = self._of_data(x) if self._known.can_evaluate(x) else None
        return self._keys[x]

    def _is_to_be_derived(self, x: Value) -> bool:
        return x not in self._keys and x.size > _SMALL and not self._known.can_evaluate(x)

    def _of_data(self, x: Value) -> Keys:
        numbers = self._known[x]
        numbers = numbers[tuple(slice(None) if n else slice(1) for n in numbers.strides)]
        sampled = groups.coded(np.take(numbers, groups.sample(numbers.size)))
        count = groups.likely_groups([sampled], numbers.size)
        if count <= _FEW_VALUES and 3 * count <= numbers.size:
            return _varying([places.narrowed(groups.coded_few(numbers))])
        if 3 * count > numbers.size or numbers.size > _LARGEST_SORTED:
            return None if numbers.size == x.size else [self._positions_in(numbers.shape)]
        return _varying([places.narrowed(groups.coded(numbers))])

    def _positions_in(self, shape: Shape) -> Array:
        if shape not in self._positions:
            self._positions[shape] = np.arange(math.prod(shape)).reshape(shape)
        return self._positions[shape]

    def _explicit(self, x: Value) -> list[Array]:
        keys = self.keys(x) if x.size > 1 else []
        return _varying([self._positions_in(x.shape)]) if keys is None else keys

    def _derived(self, op: Op, x: Value) -> Keys:
        if (inner := self.elements.opened(x)) is not x:
            return self.keys(inner)
        if op.kind == "broadcast" or self.elements.is_pointwise(op):
            if any(y.size == x.size and self.keys(y) is None for y in op.args):
                return None
            rank, keys = len(x.shape), (key for y in op.args for key in self._explicit(y))
            return _varying(k if k.ndim == rank else k[(None,) * (rank - k.ndim)] for k in keys)
        if op.kind == "dot":
            *sides, kept = subscripts_of(op)
            pairs = zip(op.args, sides, strict=True)
            return self._joined([self._reduced(y, side, kept) for y, side in pairs], x)
        if definition(op).combines:
            axes = list(range(len(op.args[0].shape)))
            kept = [axis for axis in axes if axis not in op.params["axes"]]
            return self._joined([self._reduced(op.args[0], axes, kept)], x)
        return self._moved(op, x)

    def _joined(self, sides: list[list[Array]], x: Value) -> Keys:
        keys = _varying(key for side in sides for key in side)
        return None if any(key is self._positions.get(x.shape) for key in keys) else keys

    def _reduced(self, x: Value, axes: list[int], kept: list[int]) -> list[Array]:
        """The keys of an operand's runs of terms, whose `axes` are named as the result's are."""
        order = [axes.index(k) for k in kept if k in axes]
        order += [axis for axis in range(len(axes)) if axis not in order]

        def outer(shape: Shape) -> Shape:
            return tuple(shape[axes.index(k)] if k in axes else 1 for k in kept)

        if (keys := self.keys(x)) is None:
            return [self._positions_in(outer(x.shape))]
        found = []
        for key in keys:
            reduced = key.transpose(order).reshape(math.prod(shape := outer(key.shape)), -1)
            if len(reduced) > 1:
                found.append(self._of_terms(reduced, shape))
        return found

    def _of_terms(self, reduced: Array, shape: Shape) -> Array:
        count, width = reduced.shape
        if width == 1:
            return reduced.reshape(shape)
        is_long = width > max(count, _SMALL)
        if (
            is_long
            or 2 * groups.likely_groups(list(reduced[groups.sample(count)].T), count) > count
        ):
            return self._positions_in(shape)
        return groups.grouped(reduced.T, count).codes.reshape(shape)

    def _moved(self, op: Op, x: Value) -> Keys:
        is_each_once = len(op.args) == 1 and definition(op).moves
        if is_each_once and self.keys(op.args[0]) is None:
            return None
        if (move := self.elements.move_of(op)) is None:
            return None
        own = [self._explicit(y) for y in move.sources]
        # The elements of different sources differ, so their keys may share columns.
        tables = [[np.full((), k), *keys] for k, keys in enumerate(own)]
        found = []
        for k in range(len(own) == 1, max(map(len, tables))):
            parts = [
                np.broadcast_to(table[k] if k < len(table) else 0, y.shape).ravel()
                for table, y in zip(tables, move.sources, strict=True)
            ]
            found.append(places.narrowed(np.concatenate(parts)[move.places]))
        return _varying(found)


def _varying(keys: Iterable[Array]) -> list[Array]:
    return list({id(key): key for key in keys if key.size > 1}.values())
