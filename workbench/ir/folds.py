"""Exact local simplifications, applied as operations are built.

They keep the IR in a normal form: a broadcast comes after the elementwise work that does not need
it, so a value's shape tells along which axes it varies; and data movement is not done twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.ir.constants import constant, foldable, uniform
from workbench.ir.nodes import BOOL, Type, Value
from workbench.ir.ops import SPECS

if TYPE_CHECKING:
    from workbench.ir.builder import Builder

Fold = Callable[..., Value | None]
_FOLDS: dict[str, Fold] = {}

#: A gather at constant indices becomes slices if they are this many arithmetic progressions.
_MOST_PROGRESSIONS = 4


def simplified(
    b: Builder, kind: str, args: list[Value], params: dict[str, Any], type: Type
) -> Value | None:
    """A simpler way to get this operation's result, or None."""
    if SPECS[kind].elementwise:
        narrow = [_unbroadcast(arg) for arg in args]
        if any(new is not old for new, old in zip(narrow, args, strict=True)):
            return b.broadcast(b.emit(kind, *narrow, **params), type.shape)
    found = _FOLDS[kind](b, *args, **params) if kind in _FOLDS else None
    return found if found is None or found.type == type else b.broadcast(found, type.shape)


def _fold(*kinds: str) -> Callable[[Fold], Fold]:
    def register(fold: Fold) -> Fold:
        _FOLDS.update(dict.fromkeys(kinds, fold))
        return fold

    return register


def _unbroadcast(x: Value) -> Value:
    if x.shape and (number := uniform(x)) is not None:
        return constant(number)
    return op.args[0] if (op := x.made_by("broadcast")) else x


@_fold("add")
def _add(b: Builder, x: Value, y: Value) -> Value | None:
    return y if uniform(x) == 0 else x if uniform(y) == 0 else None


@_fold("sub")
def _sub(b: Builder, x: Value, y: Value) -> Value | None:
    if b.fold_zeros and uniform(x) == 0:
        return b.emit("neg", y)
    return x if uniform(y) == 0 else None


@_fold("mul")
def _mul(b: Builder, x: Value, y: Value) -> Value | None:
    for factor, other in ((x, y), (y, x)):
        if uniform(factor) == 1:
            return other
        if uniform(factor) == -1:
            return b.emit("neg", other)
        if uniform(factor) == 0 and b.fold_zeros:
            return factor
    return None


@_fold("div")
def _div(b: Builder, x: Value, y: Value) -> Value | None:
    return x if uniform(y) == 1 or (b.fold_zeros and uniform(x) == 0) else None


@_fold("integer_pow")
def _integer_pow(b: Builder, x: Value, y: int) -> Value | None:
    return x if y == 1 else None


@_fold("neg")
def _neg(b: Builder, x: Value) -> Value | None:
    return op.args[0] if (op := x.made_by("neg")) else None


@_fold("not")
def _not(b: Builder, x: Value) -> Value | None:
    return op.args[0] if (op := x.made_by("not")) else None


def _logical(identity: bool) -> Fold:
    def fold(b: Builder, x: Value, y: Value) -> Value | None:
        for known, other in ((x, y), (y, x)):
            if known.dtype == BOOL and uniform(known) is not None:
                return other if uniform(known) == identity else known
        return None

    return fold


_FOLDS["and"], _FOLDS["or"] = _logical(True), _logical(False)


@_fold("select")
def _select(b: Builder, taken: Value, x: Value, y: Value) -> Value | None:
    if uniform(taken) is not None:
        return x if uniform(taken) else y
    if x.dtype == BOOL and uniform(x) is not None:
        return b.emit("or", taken, y) if uniform(x) else b.emit("and", b.emit("not", taken), y)
    if y.dtype == BOOL and uniform(y) is not None:
        return b.emit("or", b.emit("not", taken), x) if uniform(y) else b.emit("and", taken, x)
    return x if x is y and x.is_const else None


def _test_of_flag(when_0: bool | None, when_1: bool) -> Fold:
    """A test of a flag that was converted to an index is the flag, or its negation."""

    def fold(b: Builder, x: Value, y: Value) -> Value | None:
        view = x.made_by("reshape")
        op = (view.args[0] if view else x).made_by("convert")
        wanted = {0: when_0, 1: when_1}.get(uniform(y))
        if op is None or op.args[0].dtype != BOOL or wanted is None:
            return None
        return b.reshape(op.args[0] if wanted else b.emit("not", op.args[0]), x.shape)

    return fold


_FOLDS["eq"], _FOLDS["ge"] = _test_of_flag(False, True), _test_of_flag(None, True)


@_fold("gate")
def _gate(b: Builder, taken: Value, x: Value) -> Value | None:
    if uniform(taken) is not None:
        return x if uniform(taken) else b.emit("stop_gradient", x)
    return x if x.is_const or x.made_by("stop_gradient") else None


@_fold("stop_gradient")
def _stop_gradient(b: Builder, x: Value) -> Value | None:
    return x if x.is_const or x.made_by("stop_gradient") or not x.type.has_tangent else None


@_fold("convert")
def _convert(b: Builder, x: Value, dtype: Any) -> Value | None:
    return x if x.dtype == dtype else None


@_fold("reshape")
def _reshape(b: Builder, x: Value, shape: tuple[int, ...]) -> Value | None:
    if x.shape == shape:
        return x
    if op := x.made_by("reshape"):
        return b.reshape(op.args[0], shape)
    if (op := x.made_by("broadcast")) and op.args[0].size == 1:
        return b.broadcast(b.reshape(op.args[0], ()), shape)
    if op and [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        kept = (own for own, n in zip(op.args[0].shape, x.shape, strict=True) if n != 1)
        return b.broadcast(
            b.reshape(op.args[0], [1 if n == 1 else next(kept) for n in shape]), shape
        )
    return None


@_fold("broadcast")
def _broadcast(b: Builder, x: Value, shape: tuple[int, ...]) -> Value | None:
    if x.size == np.prod(shape):
        return b.reshape(x, shape)
    if x.shape and x.size == 1:
        return b.broadcast(b.reshape(x, ()), shape)
    narrow = _unbroadcast(x)
    return None if narrow is x else b.broadcast(narrow, shape)


@_fold("transpose")
def _transpose(b: Builder, x: Value, axes: tuple[int, ...]) -> Value | None:
    long = [axis for axis in axes if x.shape[axis] != 1]
    if long == sorted(long):
        return b.reshape(x, [x.shape[axis] for axis in axes])
    if op := x.made_by("transpose"):
        return b.emit("transpose", op.args[0], axes=tuple(op.params["axes"][axis] for axis in axes))
    if op := x.made_by("broadcast"):
        return b.emit("transpose", op.args[0], axes=axes) if op.args[0].shape else op.args[0]
    return None


@_fold("reverse")
def _reverse(b: Builder, x: Value, axes: tuple[int, ...]) -> Value | None:
    if (op := x.made_by("reverse")) and op.params["axes"] == axes:
        return op.args[0]
    return x if all(x.shape[axis] == 1 for axis in axes) else None


def sliced(b: Builder, x: Value, spans: Sequence[range]) -> Value:
    """The elements of `x` at these indices along each axis, of which there is at least one."""
    limits = tuple(span[-1] + 1 for span in spans)
    strides = tuple(span.step if len(span) > 1 else 1 for span in spans)
    return b.emit("slice", x, starts=tuple(s.start for s in spans), limits=limits, strides=strides)


def spans_of(params: Any) -> list[range]:
    """The indices that a slice takes along each axis."""
    return list(map(range, params["starts"], params["limits"], params["strides"]))


@_fold("slice")
def _slice(b: Builder, x: Value, **params: Any) -> Value | None:
    spans = spans_of(params)
    if tuple(map(len, spans)) == x.shape:
        return x
    if not all(spans) or x.op is None:
        return None
    if x.op.kind == "slice":
        pairs = zip(spans_of(x.op.params), spans, strict=True)
        return sliced(b, x.op.args[0], [old[new.start : new.stop : new.step] for old, new in pairs])
    if x.op.kind == "broadcast":
        (inner,) = x.op.args
        spans = [range(1) if n == 1 else span for span, n in zip(spans, inner.shape, strict=False)]
        return sliced(b, inner, spans) if spans else inner
    if x.op.kind == "concat":
        axis, offset = x.op.params["axis"], 0
        span = spans[axis]
        for part in x.op.args:
            if offset <= span[0] and span[-1] < offset + part.shape[axis]:
                spans[axis] = range(span.start - offset, span.stop - offset, span.step)
                return sliced(b, part, spans)
            offset += part.shape[axis]
    return None


@_fold("window")
def _window(b: Builder, x: Value, *starts: Value, sizes: tuple[int, ...]) -> Value | None:
    spans = []
    for start, size, n in zip(starts, sizes, x.shape, strict=True):
        if not size or not (foldable(start) or size == n):
            return None
        first = 0 if size == n else min(max(int(start.const), 0), n - size)
        spans.append(range(first, first + size))
    return sliced(b, x, spans) if spans else x


@_fold("take")
def _take(b: Builder, x: Value, indices: Value, axis: int) -> Value | None:
    if not isinstance(indices.const, np.ndarray) or len(indices.shape) != 1 or indices.size < 2:
        return None
    rest = indices.const.astype(np.int64)
    if rest.min() < 0 or rest.max() >= x.shape[axis]:
        return None
    progressions: list[range] = []
    while len(rest) and len(progressions) < _MOST_PROGRESSIONS:
        steps = np.diff(rest)
        step = int(steps[0]) if len(steps) and steps[0] else 1
        count = 1 + int(np.argmax(np.append(steps != step, True)))
        progressions.append(range(int(rest[0]), int(rest[0]) + count * step, step))
        rest = rest[count:]
    if len(rest):
        return None
    pieces = []
    for each in progressions:
        rows = b.rows(x, min(each[0], each[-1]), max(each[0], each[-1]) + 1, abs(each.step), axis)
        pieces.append(rows if each.step > 0 else b.emit("reverse", rows, axes=(axis,)))
    return b.emit("concat", *pieces, axis=axis)


def _adjoining(left: list[range], right: list[range], axis: int) -> bool:
    others = all(p == q for k, (p, q) in enumerate(zip(left, right, strict=True)) if k != axis)
    unit = left[axis].step == right[axis].step == 1
    return others and unit and left[axis].stop == right[axis].start


@_fold("concat")
def _concat(b: Builder, *parts: Value, axis: int) -> Value | None:
    runs: list[tuple[Value, list[range], Value | None]] = []
    for part in parts:
        op = part.made_by("slice")
        whole, spans = (
            (op.args[0], spans_of(op.params)) if op else (part, list(map(range, part.shape)))
        )
        if part.size and runs and runs[-1][0] is whole and _adjoining(runs[-1][1], spans, axis):
            spans[axis] = range(runs[-1][1][axis].start, spans[axis].stop)
            runs[-1] = (whole, spans, None)
        elif part.shape[axis]:
            runs.append((whole, spans, part))
    merged = [part or sliced(b, whole, spans) for whole, spans, part in runs] or [parts[0]]
    if len(merged) == 1:
        return merged[0]
    return b.emit("concat", *merged, axis=axis) if len(merged) < len(parts) else None


@_fold("sum", "prod", "any", "all")
def _reduce(b: Builder, x: Value, axes: tuple[int, ...]) -> Value | None:
    if all(x.shape[axis] == 1 for axis in axes):
        return b.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])
    return None


@_fold("dot")
def _dot(b: Builder, x: Value, y: Value, dims: Any, exact: bool) -> Value | None:
    if not b.fold_zeros:
        return None
    if uniform(x) == 0 or uniform(y) == 0:
        return constant(0, x.dtype)
    (x_sum, y_sum), (batch, _) = dims
    if not batch and len(x_sum) == 1:
        if _is_identity(y):
            return b.move_axis(x, x_sum[0], -1)
        if _is_identity(x):
            return b.move_axis(y, y_sum[0], 0)
    return None


def _is_identity(x: Value) -> bool:
    matrix = isinstance(x.const, np.ndarray) and len(x.shape) == 2
    return matrix and np.array_equal(x.const, np.eye(x.shape[0]))
