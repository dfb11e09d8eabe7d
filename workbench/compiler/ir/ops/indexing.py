"""Operations that read, write or join parts of arrays."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder, spans_of
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.nodes import Op, Shape, Value
from workbench.compiler.ir.ops.shapes import ints, movement
from workbench.compiler.ir.table import ALL, Cost, Rows

#: A gather at constant indices becomes slices if they are this many arithmetic progressions.
_MOST_PROGRESSIONS = 4


def _read_slice(
    b: Builder, x: Value, start_indices: Any, limit_indices: Any, strides: Any
) -> Value:
    steps = ints(strides or [1] * len(x.shape))
    return b.emit("slice", x, starts=ints(start_indices), limits=ints(limit_indices), strides=steps)


def _slice(b: Builder, x: Value, **params: Any) -> Value | None:
    spans = spans_of(params)
    if tuple(map(len, spans)) == x.shape:
        return x
    if not all(spans) or x.op is None:
        return None
    if x.op.kind == "slice":
        pairs = zip(spans_of(x.op.params), spans, strict=True)
        return b.sliced(x.op.args[0], [old[new.start : new.stop : new.step] for old, new in pairs])
    if x.op.kind == "broadcast":
        (inner,) = x.op.args
        spans = [range(1) if n == 1 else span for span, n in zip(spans, inner.shape, strict=False)]
        return b.sliced(inner, spans) if spans else inner
    if x.op.kind == "concat":
        axis, offset = x.op.params["axis"], 0
        span = spans[axis]
        for part in x.op.args:
            if offset <= span[0] and span[-1] < offset + part.shape[axis]:
                spans[axis] = range(span.start - offset, span.stop - offset, span.step)
                return b.sliced(part, spans)
            offset += part.shape[axis]
    return None


def _batched_slice(b: Builder, op: Op, rows: Rows) -> Value:
    first = {"starts": 0, "limits": rows.count, "strides": 1}
    return b.emit("slice", *rows.values, **{k: (first[k], *v) for k, v in op.params.items()})


movement(
    "slice",
    "lax.slice({0}, {starts}, {limits}, {strides})",
    lambda _, **params: list(map(len, spans_of(params))),
    primitives={
        "slice": _read_slice,
        "unstack": lambda b, x, axis: [b.row(x, k, axis) for k in range(x.shape[axis])],
        "split": lambda b, x, sizes, axis: [
            b.rows(x, start, limit, axis=axis)
            for start, limit in pairwise([0, *accumulate(ints(sizes))])
        ],
    },
    fold=lambda x, starts, limits, strides: x[tuple(map(slice, starts, limits, strides))],
    simplify=_slice,
    is_view=True,
    selects=True,
    cost=Cost.FREE,
    axis=lambda op, position, axis: (
        axis if op.result.shape[axis] == op.args[0].shape[axis] else None
    ),
    batch=_batched_slice,
)


def _adjoining(left: list[range], right: list[range], axis: int) -> bool:
    others = all(p == q for k, (p, q) in enumerate(zip(left, right, strict=True)) if k != axis)
    unit = left[axis].step == right[axis].step == 1
    return others and unit and left[axis].stop == right[axis].start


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
    merged = [part or b.sliced(whole, spans) for whole, spans, part in runs] or [parts[0]]
    if len(merged) == 1:
        return merged[0]
    return b.emit("concat", *merged, axis=axis) if len(merged) < len(parts) else None


def _concatenated(*shapes: Shape, axis: int) -> Shape:
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _batched_concat(b: Builder, op: Op, rows: Rows) -> Value:
    pairs = zip(rows.values, op.args, strict=True)
    parts = (b.broadcast(x, (rows.count, *own.shape)) for x, own in pairs)
    return b.emit("concat", *parts, axis=op.params["axis"] + 1)


movement(
    "concat",
    "jnp.concatenate([{all}], {axis})",
    _concatenated,
    primitives={
        "concatenate": lambda b, *parts, dimension: b.emit("concat", *parts, axis=int(dimension)),
        "stack": lambda b, *parts, axis: b.stack(parts, axis),
    },
    fold=lambda *parts, axis: np.concatenate(parts, axis),
    simplify=_concat,
    linear=ALL,
    axis=lambda op, position, axis: None if axis == op.params["axis"] else axis,
    batch=_batched_concat,
)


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


movement(
    "take",
    "jnp.take({0}, {1}, {axis}, mode='clip')",
    lambda x, indices, axis: (*x[:axis], *indices, *x[axis + 1 :]),
    fold=lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
    simplify=_take,
    selects=True,
    units=lambda op: op.result.size,
)


def _inside(starts: Sequence[Any], sizes: Shape, shape: Shape) -> tuple[slice, ...]:
    """XLA moves a window that would stick out back inside the array."""
    firsts = [
        min(max(int(s), 0), n - size) for s, size, n in zip(starts, sizes, shape, strict=True)
    ]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _window(b: Builder, x: Value, *starts: Value, sizes: Shape) -> Value | None:
    spans = []
    for start, size, n in zip(starts, sizes, x.shape, strict=True):
        if not size or not (foldable(start) or size == n):
            return None
        first = 0 if size == n else min(max(int(start.const), 0), n - size)
        spans.append(range(first, first + size))
    return b.sliced(x, spans) if spans else x


movement(
    "window",
    "lax.dynamic_slice({0}, [{after_1}], {sizes}, allow_negative_indices=False)",
    lambda *_, sizes: sizes,
    primitives={
        "dynamic_slice": lambda b, *args, slice_sizes: b.emit(
            "window", *args, sizes=ints(slice_sizes)
        )
    },
    fold=lambda x, *starts, sizes: x[_inside(starts, sizes, x.shape)],
    simplify=_window,
    selects=True,
    units=lambda op: op.result.size,
)


def _updated(x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_inside(starts, update.shape, x.shape)] = update
    return result


movement(
    "update",
    "lax.dynamic_update_slice({0}, {1}, [{after_2}], allow_negative_indices=False)",
    lambda x, *_: x,
    primitives={"dynamic_update_slice": lambda b, *args: b.emit("update", *args)},
    fold=_updated,
    linear=(0, 1),
    units=lambda op: op.args[1].size,
)
