"""All of JAX's indexing as two operations along a first axis, with indices that are in range.

`take` is x[index]. `put` gives x with `x[index] = update`, or `+=` if its `how` is "add".
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from jax import lax

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant, foldable
from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.nodes import BOOL, INDEX, Loop, Op, Opaque, Region, Shape, Value, kind_of
from workbench.compiler.ir.table import definition

_CLIP, _DROP = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP


def lowered(b: Builder, op: Op) -> Value | None:
    """The result of `op`, if it is indexing."""
    if (kind := kind_of(op)) in ("pad", "tile"):
        return _rearranged(b, op) if isinstance(op, Opaque) and op.args[0].size else None
    if kind in ("window", "update"):
        (x, *starts), update = op.args, None
        if kind == "update":
            update, *starts = starts
        sizes = (update or op.result).shape
        offsets = np.arange(x.size).reshape(x.shape)[tuple(map(slice, sizes))]
        where = _Places(b, x, dict(enumerate(starts)), sizes, offsets)
        return where.taken() if update is None else where.put(update, "set")
    if kind == "gather":
        where = _places_of(b, op, op.params["dimension_numbers"], op.params["slice_sizes"])
        if op.params["mode"] != _DROP:
            return where.taken()
        fill = constant(op.params["fill_value"], op.result.dtype)
        return b.emit("select", where.fits, where.taken(), fill)
    return _scattered(b, op) if definition(op).scatters in ("set", "add", "sub") else None


def _rearranged(b: Builder, op: Opaque) -> Value:
    """The operation is run on the numbers of the elements, to see where they go."""
    ends = pairwise([0, *accumulate(x.size for x in op.args)])
    numbers = (
        np.arange(*k, dtype=INDEX).reshape(x.shape) for k, x in zip(ends, op.args, strict=True)
    )
    whole = b.emit("concat", *(b.reshape(x, [x.size]) for x in op.args), axis=0)
    return _take(b, whole, constant(np.asarray(op.apply(*numbers)[0])))


def _take(b: Builder, x: Value, index: Value) -> Value:
    if index.is_const and not index.shape:
        return b.row(x, int(index.const))
    return b.emit("take", x, index, axis=0)


def _scattered(b: Builder, op: Op) -> Value:
    (x, _, update), dims, how = op.args, op.params["dimension_numbers"], definition(op).scatters
    hidden = *dims.inserted_window_dims, *dims.operand_batching_dims
    spans = iter(update.shape[k] for k in dims.update_window_dims)
    sizes = [1 if k in hidden else next(spans) for k in range(len(x.shape))]
    # The two have the same fields in the same order.
    where = _places_of(b, op, lax.GatherDimensionNumbers(*dims), sizes)
    update = b.emit("neg", update) if how == "sub" else update
    if op.params["mode"] in (_CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS):
        return where.put(update, "set" if how == "set" else "add")
    if how == "set":
        return where.put_where_it_fits(update)
    return where.put(b.emit("select", where.fits, update, 0), "add")


def _places_of(b: Builder, op: Op, dims: Any, sizes: Sequence[int]) -> "_Places":
    x, indices = op.args[:2]
    numbers = np.arange(x.size, dtype=INDEX).reshape(x.shape)
    offsets = np.asarray(lax.gather(numbers, np.zeros(indices.shape, INDEX), dims, sizes))
    shape = [1 if k in dims.offset_dims else n for k, n in enumerate(offsets.shape)]
    starts = {
        axis: b.reshape(b.row(indices, k, len(indices.shape) - 1), shape * (math.prod(shape) > 1))
        for k, axis in enumerate(dims.start_index_map)
    }
    return _Places(b, x, starts, tuple(sizes), offsets)


class _Places:
    """Windows of `sizes` in `x`. At starts of zero, they would have the elements `offsets`."""

    def __init__(
        self, b: Builder, x: Value, starts: dict[int, Value], sizes: Shape, offsets: np.ndarray
    ) -> None:
        self._b, self._x, self._shape = b, x, offsets.shape
        self.fits, terms = constant(True, BOOL), []
        # Last axes that every window spans stay axes, so that whole rows are moved.
        for count in range(min(len(x.shape), offsets.ndim), -1, -1):
            self._row, lead = x.shape[len(x.shape) - count :], offsets.ndim - count
            width = math.prod(self._row)
            is_whole = self._row == sizes[len(sizes) - count :] == offsets.shape[lead:]
            is_alike = all(math.prod(k.shape[lead:]) == 1 for k in starts.values())
            if is_whole and is_alike and (offsets.reshape(-1, width) % width == range(width)).all():
                break
        for axis, start in starts.items():
            last = x.shape[axis] - sizes[axis]
            tests = self.fits, b.emit("ge", start, 0), b.emit("le", start, last)
            self.fits = reduce(lambda p, q: b.emit("and", p, q), tests)
            if last:
                inside = b.convert(b.emit("min", b.emit("max", start, 0), last), INDEX)
                stride = math.prod(x.shape[axis + 1 :]) // width
                terms.append(b.emit("mul", b.reshape(inside, inside.shape[:lead]), stride))
        first = offsets.reshape(*offsets.shape[:lead], width)[..., 0] // width
        index = constant(first.reshape(()) if first.size == 1 else first, INDEX)
        self._index = reduce(lambda p, q: b.emit("add", p, q), terms, index)
        self._rows = b.reshape(x, (x.size // width, *self._row))

    def taken(self) -> Value:
        return self._b.reshape(_take(self._b, self._rows, self._index), self._shape)

    def put(self, update: Value, how: str) -> Value:
        return self._b.reshape(self._put(self._rows, self._index, update, how), self._x.shape)

    def put_where_it_fits(self, update: Value) -> Value:
        b, count = self._b, self._rows.shape[0]
        if self._index.size == 1 or (foldable(self.fits) and self.fits.const.all()):
            return self.put(b.emit("select", self.fits, update, self.taken()), "set")
        # The rest go to a spare row.
        fits = b.reshape(self.fits, self.fits.shape[: len(self._index.shape)])
        longer = b.emit("concat", self._rows, b.rows(self._rows, 0, 1), axis=0)
        whole = self._put(longer, b.emit("select", fits, self._index, count), update, "set")
        return b.reshape(b.rows(whole, 0, count), self._x.shape)

    def _put(self, rows: Value, index: Value, update: Value, how: str) -> Value:
        b, shape = self._b, [index.size] * bool(index.shape or index.is_const)
        args = [rows, b.reshape(index, shape), b.reshape(update, [*shape, *self._row])]
        return b.append(Op(kind="put", args=args, results=[rows.fresh()], params={"how": how}))[0]


def with_rows(b: Builder, loop: Op) -> list[Value] | None:
    """What a loop takes by its counter becomes a row that it reads, as one would write it there."""
    if not (isinstance(loop, Loop) and loop.length):
        return None
    known: dict[Value, Any] = {}
    for carry in loop.carries:
        op = carry.next.made_by("add")
        if op and carry.entry in op.args and foldable(carry.init) and not carry.init.shape:
            stride = op.args[1 - op.args.index(carry.entry)]
            if foldable(stride) and stride.dtype.kind == "i":
                known[carry.entry] = carry.init.const + stride.const * np.arange(loop.length)
    outside, inner, env = set(free_values(loop.body)), b.nested(), dict[Value, Value]()
    arrays, params = list(loop.args), list(loop.body.params)
    for op in loop.body.ops:
        entry = definition(op)
        if (
            op.kind == "take"
            and op.args[1] in known
            and (op.args[0] in outside or op.args[0].is_const)
        ):
            indices = constant(known[op.args[1]][:: -1 if loop.reverse else 1], INDEX)
            arrays.append(_take(b, op.args[0], indices))
            params.append(env.setdefault(op.result, op.result.fresh()))
            continue
        is_known = all(x in known or (foldable(x) and not x.shape) for x in op.args)
        if entry.elementwise and entry.fold and is_known:
            with np.errstate(all="ignore"):
                known[op.result] = entry.fold(
                    *(known.get(x, x.const) for x in op.args), **op.params
                )
        inner.copy([op], env)
    body: Region = inner.finish(params, loop.body.results, env)
    return b.append(replace(loop, args=arrays, regions=[body])) if arrays != loop.args else None
