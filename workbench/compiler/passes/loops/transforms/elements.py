"""Small arrays as their elements, so that zeros, ones and repeats fold away.

One long axis, the batch, may stay whole. An element is then a vector of the batch's members, or a
scalar if it is the same for all. That puts the batch last, where XLA has vector instructions.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import numpy as np

from workbench import compat
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant, foldable, uniform
from workbench.compiler.ir.dataflow import inputs_of
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Op, Opaque, Shape, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import (
    TABLE,
    Cost,
    Derivative,
    definition,
    following_axis,
    is_elementwise,
    is_native,
    linear_operands,
)

#: No array with more elements is taken apart, whatever the config says.
LARGEST = 64

Elements = np.ndarray
"""An array of values, in which the batch axis has length 1."""


def filled(shape: Sequence[int], values: Iterable[Any]) -> Elements:
    elements = np.empty(math.prod(shape), object)
    elements[:] = list(values)
    return elements.reshape(shape)


def _adds_up(op: Op) -> str | None:
    """What joins the terms of a reduction whose derivative is the same in any order."""
    entry = definition(op)
    return None if entry.partials is Derivative.BY_JAX and op.result.active else entry.combines


def _by_columns(x: Elements, axes: Sequence[int], total: Callable[[Elements], Value]) -> Elements:
    x = np.moveaxis(x, axes, range(len(axes)))
    columns = x.reshape(math.prod(x.shape[: len(axes)]), -1).T
    return filled(x.shape[len(axes) :], map(total, columns))


@lru_cache(maxsize=256)
def _jacobian_function(identity: Any, linear: tuple[int, ...], apply: "_Ignored") -> Any:
    def both(*args: Any) -> Any:
        def run(*own: Any) -> Any:
            return apply.function(*own)[0]

        return run(*args), jax.jacfwd(run, linear)(*args)

    return jax.jit(both)


class _Ignored:
    """An argument that is no part of a cache's key."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class Splitter:
    """Appends operations on elements to a builder. Values from elsewhere are split by `outer`."""

    def __init__(
        self,
        b: Builder,
        members: int = 0,
        outer: "Splitter | None" = None,
        own: Iterable[Value] = (),
    ) -> None:
        self.b, self.members, self.outer, self.own = b, members, outer, set(own)
        self.split: dict[Value, Elements] = {}
        self.whole: Env = {}
        self._differences: dict[frozenset[Value], Value] = {}

    def outline(self, shape: Sequence[int]) -> Shape:
        return tuple(1 if n == self.members else n for n in shape)

    def is_small(self, x: Value) -> bool:
        has_one_axis = x.size > 0 and x.shape.count(self.members) < 2
        return x.type.is_plain and has_one_axis and math.prod(self.outline(x.shape)) <= LARGEST

    def _batch_axis(self, x: Value) -> int | None:
        return x.shape.index(self.members) if self.members in x.shape else None

    def _keeps_batch(self, op: Op) -> bool:
        if op.kind in ("dot", "broadcast") or is_elementwise(op) or definition(op).combines:
            indices = subscripts_of(op) if op.kind == "dot" else ()
            pairs = zip(indices, map(self._batch_axis, (*op.args, op.result)), strict=False)
            return len({own[axis] for own, axis in pairs if axis is not None}) < 2
        axes, after = list(map(self._batch_axis, op.args)), self._batch_axis(op.result)
        if op.kind in ("update", "window"):
            return axes[0] == after and (op.kind == "window" or axes[1] == after)
        moved = {following_axis(op, k, axis) for k, axis in enumerate(axes) if axis is not None}
        return not moved if after is None else moved == {after}

    def can_split(self, op: Op) -> bool:
        if op.regions or len(op.results) != 1 or not all(map(self.is_small, (*op.args, op.result))):
            return False
        linear = linear_operands(op)
        fixed = all(foldable(arg) for k, arg in enumerate(op.args) if k not in linear)
        if (decomposition := definition(op).decomposition) and op.kind != "dot":
            is_asked = definition(op).cost is Cost.LIBRARY or (fixed and self.members)
            if is_asked:
                return op.result.type.is_float and decomposition(op) is not None
        if not self._keeps_batch(op):
            return False
        if is_elementwise(op) or op.kind == "dot" or _adds_up(op):
            return True
        if definition(op).combines:
            return self.members in op.result.shape
        return bool(linear) and fixed and (is_native(op) or op.result.type.is_float)

    def elements(self, value: Value, depth: int = 6) -> Elements:
        if value not in self.split:
            if self.outer is not None and value not in self.own:
                return self.outer.elements(value)
            op = value.op
            if self.outer is None and op and depth and self._is_assembled(op):
                self.apply(op, depth - 1)
            if value not in self.split:
                self.split[value] = self._taken_apart(self.whole.get(value, value))
        return self.split[value]

    def _is_assembled(self, op: Op) -> bool:
        """A matrix that is put together before the loop has zeros and ones worth finding too."""
        is_built = op.kind in ("select", "mul") or bool(linear_operands(op))
        return is_built and self.can_split(op) and bool(op.result.shape)

    def _taken_apart(self, array: Value) -> Elements:
        def element(index: Shape) -> Value:
            pairs = zip(index, array.shape, strict=True)
            part = self.b.sliced(
                array, [range(n) if n == self.members else range(k, k + 1) for k, n in pairs]
            )
            number = uniform(part)
            return self.b.reshape(part, members) if number is None else constant(number)

        outline, members = self.outline(array.shape), [self.members] * (self.members in array.shape)
        return filled(outline, map(element, np.ndindex(outline)))

    def for_every_member(self, element: Value, like: Value) -> Value:
        return self.b.broadcast(element, [self.members]) if self.members in like.shape else element

    def joined(self, value: Value) -> Value:
        if value not in self.whole and value in self.split:
            self.whole[value] = self.put_together(self.split[value], value)
        return self.whole.get(value, value)

    def put_together(self, elements: Elements, like: Value) -> Value:
        stacked = self.b.stack([self.for_every_member(x, like) for x in elements.flat])
        if (axis := self._batch_axis(like)) is None:
            return self.b.reshape(stacked, like.shape)
        others = [n for n in like.shape if n != self.members]
        return self.b.move_axis(self.b.reshape(stacked, [*others, self.members]), len(others), axis)

    @np.errstate(all="ignore")
    def apply(self, op: Op, depth: int = 6) -> None:
        self.b.source = op.source or self.b.source
        args = [self.elements(arg, depth) for arg in op.args] if self.can_split(op) else None
        if args is None or (result := self._computed(op, args)) is None:
            self.whole |= self.b.copy([op], {x: self.joined(x) for x in inputs_of([op])})
            return
        result = np.asarray(result, object).reshape(self.outline(op.result.shape))
        self.split[op.result] = result
        for index, element in zip(np.ndindex(result.shape), result.flat, strict=True):
            if is_users(op.result.name):
                element.adopt_name("_".join(map(str, [op.result.name, *index])))

    def _computed(self, op: Op, args: list[Elements]) -> Any:
        entry = definition(op)
        if op.kind == "sub" and op.args[0].shape != op.args[1].shape:
            return np.frompyfunc(self._apart, 2, 1)(*args)
        if is_elementwise(op):
            # Only a zero that was an element of an array is structural.
            with self.b.folding_zeros(not any(uniform(arg) == 0 for arg in op.args)):
                return np.frompyfunc(partial(self._emit, op.kind, **op.params), len(args), 1)(*args)
        if kind := _adds_up(op):
            is_across = self._batch_axis(op.args[0]) in op.params["axes"]
            return self._reduced(kind, args[0], op.params["axes"], op.kind if is_across else None)
        if entry.combines:
            return self._stacked(op, args[0])
        if op.kind == "dot":
            return self._dot(op, *args)
        if entry.decomposition and (entry.cost is Cost.LIBRARY or self.members):
            return self._decomposed(op, args)
        if isinstance(op, Opaque):
            return self._linear(op, args)
        fold, linear = TABLE[op.kind].fold, linear_operands(op)
        assert fold is not None
        sizes = op.params.keys() & {"shape", "limits", "sizes"}
        if op.kind == "slice":
            ends = zip(op.params["limits"], op.args[0].shape, strict=True)
            params = {**op.params, "limits": [1 if n == self.members else k for k, n in ends]}
        else:
            params = {**op.params, **{key: self.outline(op.params[key]) for key in sizes}}
        return fold(*(x if k in linear else op.args[k].const for k, x in enumerate(args)), **params)

    def _apart(self, x: Value, y: Value) -> Value:
        """A body is at no distance from itself."""
        return constant(0, x.dtype) if x is y and not x.is_const else self.b.emit("sub", x, y)

    def _emit(self, kind: str, *args: Value, **params: Any) -> Value:
        """The square of a - b is that of b - a, so that each pair of bodies is taken once."""
        is_square = args == args[::-1] and (kind == "mul" or params.get("y") == 2)
        if is_square and (op := args[0].made_by("sub")):
            first = self._differences.setdefault(frozenset(op.args), op.result)
            return self.b.emit(kind, *[first] * len(args), **params)
        return self.b.emit(kind, *args, **params)

    def _reduced(self, kind: str, x: Elements, axes: Sequence[int], across: str | None) -> Elements:
        """`across` is the reduction over the members, if they are among the axes."""

        def total(column: Elements) -> Value:
            joint: Value = reduce(partial(self.b.emit, kind), column)
            if across is None:
                return joint
            return self.b.emit(across, self.b.broadcast(joint, [self.members]), axes=(0,))

        return _by_columns(x, axes, total)

    def _stacked(self, op: Op, x: Elements) -> Elements:
        """A reduction that shares its derivative among ties stays one, with the members last."""

        def total(column: Elements) -> Value:
            terms = self.b.stack([self.b.broadcast(term, [self.members]) for term in column])
            return self.b.emit(op.kind, terms, axes=(0,))

        return _by_columns(x, op.params["axes"], total)

    def _dot(self, op: Op, x: Elements, y: Elements) -> Elements:
        left, right, out = subscripts_of(op)
        order = [*(index for index in left if index not in out), *out]

        def aligned(side: Elements, own: list[int]) -> Elements:
            side = side.transpose([own.index(index) for index in order if index in own])
            return side[tuple(slice(None) if index in own else None for index in order)]

        with self.b.folding_zeros():
            products = np.frompyfunc(partial(self._emit, "mul"), 2, 1)(
                aligned(x, left), aligned(y, right)
            )
        axis = self._batch_axis(op.args[0])
        across = "sum" if axis is not None and left[axis] not in out else None
        summed = range(len(order) - len(out))
        return self._reduced("add", np.asarray(products, object), summed, across)

    def _decomposed(self, op: Op, args: list[Elements]) -> Elements | None:
        """By way of its decomposition, if that has the derivative that JAX gives it."""
        entry = definition(op)
        if entry.is_for_symmetric and not np.all(args[0] == args[0].swapaxes(-1, -2)):
            return None
        assert entry.decomposition is not None
        decomposition, decomposed = entry.decomposition(op), Builder()
        assert decomposition is not None
        (result,) = trace_into(decomposed, decomposition, op.args)
        self.own.update(x for each in decomposed.ops for x in each.results)
        for each in decomposed.ops:
            if _marks_failure(each) and self.can_split(each):
                flag, found, failed = np.broadcast_arrays(*map(self.elements, each.args))
                kept = np.frompyfunc(self._unless_zero, 3, 1)(flag, found, failed)
                self.split[each.result] = np.asarray(kept, object)
            else:
                self.apply(each)
        return self.elements(result)

    def _unless_zero(self, flag: Value, found: Value, failed: Value) -> Value:
        return found if uniform(found) == 0 else self.b.emit("select", flag, found, failed)

    def _linear(self, op: Opaque, args: list[Elements]) -> Elements:
        """JAX gives the matrix of a linear primitive, which is mostly zeros."""
        linear = linear_operands(op)
        at = [
            np.zeros(args[k].shape, arg.dtype) if k in linear else arg.const
            for k, arg in enumerate(op.args)
        ]
        with compat.outside_any_trace():
            offset, blocks = jax.device_get(
                _jacobian_function(op.identity, linear, _Ignored(op.apply))(*at)
            )
        matrix = np.concatenate([block.reshape(offset.size, -1) for block in blocks], axis=1)
        inputs = np.concatenate([args[k].ravel() for k in linear])

        def element(start: Any, row: np.ndarray) -> Value:
            terms = (self.b.emit("mul", constant(row[k]), inputs[k]) for k in np.flatnonzero(row))
            return reduce(partial(self.b.emit, "add"), terms, constant(start))

        return filled(offset.shape, map(element, offset.flat, matrix))


def _marks_failure(op: Op) -> bool:
    """A factor that has failed is NaN, which need not spread to its structural zeros."""
    number = uniform(op.args[2]) if op.kind == "select" else None
    return number is not None and bool(np.isnan(number))
