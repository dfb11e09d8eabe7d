"""Chosen elements of values: where they come from."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import BOOL, Op, Value
from workbench.compiler.ir.table import is_elementwise
from workbench.compiler.passes.data.summaries import library, opening, places
from workbench.compiler.passes.data.summaries.known import Array, Known

#: Each has a place for every element.
_MOVES_KEPT = 8


class Pick(NamedTuple):
    """For each of some rows, the element of `value` at a place."""

    value: Value
    at: Array

    def of(self, rows: Array) -> "Pick":
        return Pick(self.value, places.at_rows(self.at, rows))

    def picks(self) -> Iterator["Pick"]:
        yield self


class Applied(NamedTuple):
    """An operation on each row of its operands. With None for one of them, it is a step."""

    op: Op | str
    args: Sequence["Term | None"]

    def of(self, rows: Array) -> "Applied":
        return Applied(self.op, [x and x.of(rows) for x in self.args])

    def picks(self) -> Iterator[Pick]:
        return (pick for x in self.args if x for pick in x.picks())

    def around(self, inner: "Term") -> "Applied":
        return Applied(self.op, [x or inner for x in self.args])


Term = Pick | Applied


class Case(NamedTuple):
    """In these `rows`, or in all if None, an element is a copy of `pick`."""

    rows: Array | None
    pick: Pick


def number(x: float, dtype: Any, like: Array) -> Pick:
    return Pick(constant(x, dtype), places.nowhere(like))


class Elements:
    """What is opened goes to `b`."""

    def __init__(self, b: Builder, known: Known) -> None:
        self.b, self.known = b, known
        self.move_of: Callable[[Op], places.Move | None] = lru_cache(_MOVES_KEPT)(
            partial(places.move_of, known=known)
        )
        self.function_of = cache(library.function_of)
        self._opened: dict[Value, Value] = {}
        #: The values that were made in place of the program's own, to be looked into.
        self.equals: list[Value] = []

    def is_known(self, pick: Pick) -> bool:
        return self.known.can_evaluate(pick.value)

    def numbers(self, pick: Pick) -> Array:
        return places.elements(self.known[pick.value], pick.value.shape, pick.at)

    def is_pointwise(self, op: Op) -> bool:
        return is_elementwise(op) or self.function_of(op) is not None

    def opened(self, x: Value) -> Value:
        """`x`, or its equal from the code of the call or short loop that makes it."""
        if (op := x.op) is not None and x not in self._opened:
            self.equals += (found := opening.opened(self.b, op) or [])
            self._opened |= zip(op.results, found or op.results, strict=True)
        return self._opened.get(x, x)

    def operands(self, pick: Pick) -> list[Pick]:
        """Those of the pointwise operation that makes it."""
        x, at = pick
        assert x.op is not None
        return [Pick(y, places.before_broadcast(y.shape, x.shape, at)) for y in x.op.args]

    def cases(self, pick: Pick) -> list[Case] | None:
        """If the data alone decide which elements are copied to make it."""
        x, at = pick
        if (op := x.op) is None or self.is_known(pick):
            return None
        if (inner := self.opened(x)) is not x or op.kind == "reshape":
            return [Case(None, Pick(op.args[0] if inner is x else inner, at))]
        if op.kind == "broadcast":
            return [Case(None, *self.operands(pick))]
        if op.kind in ("select", "gate") and self.known.can_evaluate(op.args[0]):
            flag, *arms = self.operands(pick)
            taken = self.numbers(flag)
            return _parted(~taken, arms) if op.kind == "select" or taken.all() else None
        if op.kind == "mul" and (k := self._mask_among(op)) is not None:
            sides = self.operands(pick)
            return _parted(self.numbers(sides[k]) == 0, [sides[1 - k], number(0, x.dtype, at)])
        if (move := self.move_of(op)) is None:
            return None
        at, starts = places.elements(move.places, x.shape, at).astype(np.intp), move.starts
        arms = [Pick(y, at - start) for y, start in zip(move.sources, starts, strict=False)]
        return _parted(np.searchsorted(starts, at, "right") - 1, arms)

    def _mask_among(self, product: Op) -> int | None:
        """XLA makes a select of a product with a flag, so that a NaN under the mask is dropped."""
        for k, x in enumerate(product.args):
            flag = converted.args[0] if (converted := x.made_by("convert")) else None
            if flag and flag.dtype == BOOL and self.known.can_evaluate(x):
                return k
        return None

    def resolved(self, pick: Pick) -> tuple[Pick, list[Case]]:
        """The value that all of it is copied from; and the cases of that, if it has several."""
        while len(cases := self.cases(pick) or []) == 1:
            pick = cases[0].pick
        return pick, cases


def _parted(which: Array, arms: Sequence[Pick]) -> list[Case]:
    if which.min() == which.max():
        return [Case(None, arms[int(which.flat[0])])]
    rows = (np.flatnonzero(which == k) for k in range(len(arms)))
    return [Case(own, arm.of(own)) for own, arm in zip(rows, arms, strict=True) if len(own)]
