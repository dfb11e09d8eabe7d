"""Chosen elements of values: where they come from, and code that computes only them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from workbench.ir.builder import Builder
from workbench.ir.constants import constant
from workbench.ir.nodes import BOOL, INDEX, Op, Value
from workbench.ir.table import definition, is_elementwise
from workbench.summaries import library, opening, places
from workbench.summaries.known import Array, Known

#: A value with no data and no more elements is computed whole, if any of them is needed.
_SMALL = 4096


class Pick(NamedTuple):
    """For each of some rows, the element of `value` at a place."""

    value: Value
    at: Array

    def of(self, rows: Array) -> "Pick":
        return Pick(self.value, places.in_rows(self.at, rows))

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
    """New code goes to `b`."""

    def __init__(self, b: Builder, known: Known) -> None:
        self.b, self.known = b, known
        self.move_of: Callable[[Op], places.Move | None] = cache(
            partial(places.move_of, known=known)
        )
        self._function_of = cache(library.function_of)
        self._opened: dict[Value, Value] = {}
        self._built: dict[Any, Value] = {}

    def is_known(self, pick: Pick) -> bool:
        return self.known.can_evaluate(pick.value)

    def numbers(self, pick: Pick) -> Array:
        return places.elements(self.known[pick.value], pick.value.shape, pick.at)

    def is_pointwise(self, op: Op) -> bool:
        return is_elementwise(op) or self._function_of(op) is not None

    def opened(self, x: Value) -> Value:
        """`x`, or its equal from the code of the call or short loop that makes it."""
        if (op := x.op) is not None and x not in self._opened:
            self._opened |= zip(op.results, opening.opened(self.b, op) or op.results, strict=True)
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

    def built(self, term: Term, inner: Value | None = None) -> Value:
        """It broadcasts to the shape of its places. A step is applied to `inner`."""
        if isinstance(term, Applied):
            args = [self.built(x) if x else inner for x in term.args]
            return self._applied(term.op, [x for x in args if x])
        at = places.narrowed(term.at)
        key = term.value, (short := np.squeeze(at)).shape, short.tobytes()
        if key not in self._built:
            found = self._computed(Pick(term.value, short))
            self._built[key] = self.b.broadcast(found, short.shape)
        return self.b.reshape(self._built[key], at.shape if at.size > 1 else ())

    def _applied(self, op: Op | str, args: list[Value]) -> Value:
        if isinstance(op, str):
            return self.b.emit(op, *args)
        if (function := self._function_of(op)) is not None:
            return library.called(self.b, function, args)
        return self.b.emit(op.kind, *args, **op.params)

    def _computed(self, pick: Pick) -> Value:
        (x, at), b = pick, self.b
        if self.is_known(pick):
            return constant(np.array(self.numbers(pick)))
        is_small = x.size <= _SMALL and not self.known.has_data(x) and not x.made_by("broadcast")
        if (op := x.op) is None or is_small or x.size <= 2 * at.size:
            return self.taken(x, at)
        if (cases := self.cases(Pick(x, at.ravel()))) is not None:
            return self._joined(cases, at)
        if self.is_pointwise(op):
            return self.built(Applied(op, self.operands(pick)))
        if op.kind == "dot" or definition(op).combines:
            lanes = [each.whole for each in places.lanes_of(op, at)]
            picks = list(map(Pick, op.args, lanes))
            terms = self.built(Applied("mul", picks) if op.kind == "dot" else picks[0])
            kind = "sum" if op.kind == "dot" else op.kind
            return b.emit(kind, b.broadcast(terms, lanes[0].shape), axes=(at.ndim,))
        return self.taken(x, at)

    def _joined(self, cases: list[Case], at: Array) -> Value:
        if len(cases) == 1:
            return self.built(Pick(cases[0].pick.value, cases[0].pick.at.reshape(at.shape)))
        parts = (self.b.broadcast(self.built(pick), pick.at.shape) for _, pick in cases)
        order = np.argsort(np.concatenate([rows for rows, _ in cases if rows is not None]))
        return self.taken(self.b.emit("concat", *parts, axis=0), order.reshape(at.shape))

    def taken(self, x: Value, at: Array) -> Value:
        b = self.b
        flat = b.reshape(x, (x.size,))
        if at.size == 1:
            return b.reshape(b.row(flat, at.item()), at.shape)
        return b.reshape(b.emit("take", flat, constant(at.ravel(), INDEX), axis=0), at.shape)


def _parted(which: Array, arms: Sequence[Pick]) -> list[Case]:
    if which.min() == which.max():
        return [Case(None, arms[int(which.flat[0])])]
    rows = (np.flatnonzero(which == k) for k in range(len(arms)))
    return [Case(own, arm.of(own)) for own, arm in zip(rows, arms, strict=True) if len(own)]
