"""Which elements of its operands an element of a result comes from. A place is a flat index."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from workbench import compat
from workbench.compiler.ir.nodes import Op, Opaque, Shape, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import definition, linear_operands
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.known import Array, Known, folded

_OPAQUE_MOVES = ("gather", "pad", "tile")


def nowhere(like: Array) -> Array:
    """Place 0 for each of `like`, in no memory."""
    return np.broadcast_to(np.intp(0), like.shape)


def at_rows(array: Array, rows: Array) -> Array:
    """It takes no memory if all of either are one number in no memory."""
    if len(array) == 1 or not array.strides[0]:
        return np.broadcast_to(array[0], rows.shape)
    is_one_row = rows.size > 1 and not any(rows.strides)
    return np.broadcast_to(array[rows.flat[0]], rows.shape) if is_one_row else array[rows]


def product(x: Array, y: Array) -> Array:
    """In double precision. It takes no memory if neither does."""
    x, y = np.broadcast_arrays(x, y)
    part = slice(None) if x.strides[0] or y.strides[0] else slice(1)
    try:
        with np.errstate(over="raise", under="raise"):
            return np.broadcast_to(np.multiply(x[part], y[part], dtype=float), x.shape)
    except FloatingPointError:
        raise Declined("a product of its data is out of the range of float64") from None


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _restrided(at: Array, shape: Shape, strides: Sequence[int]) -> Array:
    """The places of the elements `at` of `shape`, if its axes had these strides."""
    if list(strides) == _strides(shape):
        return at
    found = nowhere(at)
    for n, own, stride in zip(shape, _strides(shape), strides, strict=True):
        if n > 1 and stride:
            index = at // own if own > 1 else at
            found = found + stride * (index % n if own * n < math.prod(shape) else index)
    return found


def before_broadcast(narrow: Shape, wide: Shape, at: Array) -> Array:
    if narrow == wide:
        return at
    narrow = (1,) * (len(wide) - len(narrow)) + narrow
    strides = [stride * (n > 1) for n, stride in zip(narrow, _strides(narrow), strict=True)]
    return _restrided(at, wide, strides)


def elements(array: Array, shape: Shape, at: Array) -> Array:
    """Those of `array`, as it would be if broadcast to `shape`."""
    narrow = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    if narrow.size == 1:
        return np.broadcast_to(narrow.reshape(()), at.shape)
    return np.take(narrow, before_broadcast(narrow.shape, shape, at))


def mapped(function: Callable[[Array], Array], array: Array) -> Array:
    """An elementwise function of a column. It takes no memory if that does not."""
    return np.broadcast_to(function(array if array.strides[0] else array[:1]), array.shape)


def narrowed(array: Array) -> Array:
    """With length 1 along each axis that it does not vary along."""
    for axis in range(array.ndim):
        first, last = np.take(array, [0], axis), np.take(array, [-1], axis)
        if np.array_equal(first, last) and np.all(array == first):
            array = first
    return array


class Terms(NamedTuple):
    """Term k of the element `at[i]` of a reduction has the place `starts[i] + offsets[k]`."""

    starts: Array
    offsets: Array

    @property
    def whole(self) -> Array:
        if self.starts.size == 1 and not self.starts.any():
            return self.offsets.reshape(*self.starts.shape, -1)
        places: Array = self.starts[..., None] + self.offsets
        return places

    def term(self, k: int) -> Array:
        is_uniform = not any(self.starts.strides)
        starts = self.starts.flat[0] if is_uniform else self.starts
        return np.broadcast_to(starts + self.offsets[k], self.starts.shape)


def width_of(op: Op) -> int:
    """The terms in each element of a reduction or of a `dot`."""
    axes = op.params["dims"][0][0] if op.kind == "dot" else op.params["axes"]
    return math.prod(op.args[0].shape[axis] for axis in axes)


def terms_of(op: Op, at: Array) -> list[Terms]:
    """For each operand of a reduction or of a `dot`."""
    if op.kind == "dot":
        *sides, kept = subscripts_of(op)
    else:
        sides = [list(range(len(op.args[0].shape)))]
        kept = [axis for axis in sides[0] if axis not in op.params["axes"]]
    summed = {k: n for k, n in zip(sides[0], op.args[0].shape, strict=True) if k not in kept}
    terms, found = np.arange(math.prod(summed.values())), []
    for x, side in zip(op.args, sides, strict=True):
        strides = dict(zip(side, _strides(x.shape), strict=True))
        starts = _restrided(at, op.result.shape, [strides.get(k, 0) for k in kept])
        offsets = _restrided(terms, tuple(summed.values()), [strides[k] for k in summed])
        found.append(Terms(starts, offsets))
    return found


class Move(NamedTuple):
    """Each element of a result is the one at its place among the `sources`, laid end to end."""

    sources: list[Value]
    places: Array

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(x.size for x in self.sources)]


def move_of(op: Op, known: Known) -> Move | None:
    """If `op` only copies elements, from places that the data decide."""
    is_opaque = isinstance(op, Opaque) and op.primitive in _OPAQUE_MOVES
    moved = linear_operands(op)
    others = [x for k, x in enumerate(op.args) if k not in moved]
    if not (is_opaque or definition(op).moves) or not moved:
        return None
    move = Move([op.args[k] for k in moved], np.empty(0))
    too_many = 16 * max(move.starts[-1], op.result.size) > known.budget.most_bytes
    if too_many or not all(map(known.can_evaluate, others)):
        return None
    spans = dict(zip(moved, move.starts, strict=False))
    args = [
        np.arange(spans[k], spans[k] + x.size, dtype=np.int32).reshape(x.shape)
        if k in moved
        else known[x]
        for k, x in enumerate(op.args)
    ]
    places = _moved_by_jax(op, args) if isinstance(op, Opaque) else folded(op, args)
    return move._replace(places=places) if places.size and places.min() >= 0 else None


def _moved_by_jax(op: Opaque, args: Sequence[Any]) -> Array:
    """An index that is out of bounds gives -1, unless the derivative clips it as the value does."""
    with compat.outside_any_trace():
        if op.primitive != "gather":
            return np.asarray(op.apply(*args)[0])
        mode = "clip" if op.params["mode"] == lax.GatherScatterMode.CLIP else "fill"
        numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
        return np.asarray(lax.gather(args[0], args[1], numbers, sizes, mode=mode, fill_value=-1))
