"""How one element of an operation's result is computed: an index map for each operand, and for
elementwise operations a scalar function. So moving elements costs only arithmetic on indices.

Shapes are read from the values and not from the parameters, since chunking changes only the values.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from jax import lax

from workbench.compiler.backends.kernel import library
from workbench.compiler.backends.kernel.arithmetic import ARITHMETIC, COSTS
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.indices import (
    ZERO,
    Index,
    Position,
    bounded,
    dot,
    with_axis,
)
from workbench.compiler.backends.kernel.ir import OFFSET, Node
from workbench.compiler.backends.kernel.layout import row_major
from workbench.compiler.backends.kernel.views import Buffer, View, ViewBuilder
from workbench.compiler.ir.nodes import BOOL, Op, Shape, Value, kind_of

Element = Callable[[Arrays, Op, Position], Node]
#: The indices from a start to a limit along one axis, and the elements there by a local index.
Part = tuple[int, int, Callable[[Index], Node]]

_MOST_CHOICES = 12


def element(arrays: Arrays, op: Op, position: Position) -> Node:
    return (MOVEMENTS.get(kind_of(op)) or _arithmetic)(arrays, op, position)


def _broadcast_read(arrays: Arrays, x: Value, position: Position) -> Node:
    if 1 in x.shape:
        position = tuple(ZERO if n == 1 else k for n, k in zip(x.shape, position, strict=True))
    return arrays[x].at(position if x.shape else ())


@cache
def _keywords(kind: str) -> frozenset[str]:
    return frozenset(inspect.signature(ARITHMETIC[kind]).parameters)


def _arithmetic(arrays: Arrays, op: Op, position: Position) -> Node:
    operands, kind = [_broadcast_read(arrays, x, position) for x in op.args], kind_of(op)
    if probe := arrays.b.probe:
        probe.cost += COSTS.get(kind, 1)
        return operands[0]
    params = {key: x for key, x in op.params.items() if key in _keywords(kind)}
    is_called = arrays.schedule.block and kind in library.FUNCTIONS
    return (library.FUNCTIONS if is_called else ARITHMETIC)[kind](*operands, **params)


def reshaped_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes, other than those of size 1, that a reshape turns into one another."""
    left, right = ([k for k, n in enumerate(shape) if n > 1] for shape in (old, new))
    while left:
        before, after = [left.pop(0)], [right.pop(0)]
        while gap := math.prod(old[k] for k in before) - math.prod(new[k] for k in after):
            (before if gap < 0 else after).append((left if gap < 0 else right).pop(0))
        yield before, after


def _restrided(buffer: Buffer, result: Value) -> Buffer | None:
    """The same memory with the new shape, if the axes that are merged are contiguous."""
    old, strides = buffer.type.shape, [0] * len(result.shape)
    for before, after in reshaped_groups(old, result.shape):
        step = buffer.strides[before[-1]]
        dense = row_major(tuple(old[k] for k in before))
        if any(buffer.strides[k] != step * own for k, own in zip(before, dense, strict=True)):
            return None
        for k, own in zip(after, row_major(tuple(result.shape[k] for k in after)), strict=True):
            strides[k] = step * own
    return Buffer(buffer.b, result.type, buffer.pointer, tuple(strides), buffer.start)


def _reshape(arrays: Arrays, op: Op, position: Position) -> Node:
    view, old, new = arrays[op.args[0]], op.args[0].shape, op.result.shape
    if isinstance(view, Buffer) and (same := _restrided(view, op.result)):
        return same.at(position)
    source = [ZERO] * len(old)
    for before, after in reshaped_groups(old, new):
        flat = dot([position[k] for k in after], row_major(tuple(new[k] for k in after)))
        for k in reversed(before[1:]):
            flat, source[k] = flat.divided(arrays.b, old[k])
        source[before[0]] = _inside(arrays.b, flat, old[before[0]])
    return view.at(tuple(source))


def _transpose(arrays: Arrays, op: Op, position: Position) -> Node:
    axes = op.params["axes"]
    return arrays[op.args[0]].at(tuple(position[axes.index(k)] for k in range(len(axes))))


def _reverse(arrays: Arrays, op: Op, position: Position) -> Node:
    axes, shape = op.params["axes"], op.result.shape
    flipped = (x * -1 + (shape[k] - 1) if k in axes else x for k, x in enumerate(position))
    return arrays[op.args[0]].at(tuple(flipped))


def _slice(arrays: Arrays, op: Op, position: Position) -> Node:
    spans = zip(position, op.params["starts"], op.params["strides"], strict=True)
    return arrays[op.args[0]].at(tuple(x * stride + start for x, start, stride in spans))


def _patches(arrays: Arrays, op: Op, position: Position) -> Node:
    axes, strides, gaps = (op.params[name] for name in ("axes", "strides", "gaps"))
    source = list(position[len(axes) :])
    for tap, axis, stride, gap in zip(position, axes, strides, gaps, strict=False):
        source[axis] = source[axis] * stride + tap * gap
    return arrays[op.args[0]].at(tuple(source))


def _iota(arrays: Arrays, op: Op, position: Position) -> Node:
    return position[0].node(arrays.b).cast(op.result.dtype)


def _inside(b: ViewBuilder, index: Index, size: int) -> Index:
    """A probe reads nothing, and an index that stays affine shows it the cuts further on."""
    return index if b.probe and index.terms else index.clamped(b, size)


def _piecewise(b: ViewBuilder, index: Index, parts: Sequence[Part]) -> Node:
    """A part that the bounds of the index rule out is not evaluated."""
    low, high = index.bounds
    met = [part for part in parts if max(part[0], low) < min(part[1], high + 1)] or parts[:1]
    if not index.terms:
        met = [part for part in met if any(part[0] <= x < part[1] for x in index.offsets)] or met
    values = [at(_inside(b, index - start, limit - start)) for start, limit, at in met]
    if len(met) == 1:
        return values[0]
    if b.probe:
        for counter, factor in index.terms[:1]:
            distances = (start - index.offsets[0] for start, _, _ in met[1:])
            b.probe.cuts[counter] |= {
                -(-x // factor) if factor > 0 else x // factor + 1 for x in distances
            }
        return values[0]
    if not index.terms:
        picks = (sum(x >= start for start, _, _ in met[1:]) for x in index.offsets)
        return b.assemble([(values[k], lane) for lane, k in enumerate(picks)])
    result = values[0]
    for (start, _, _), value in zip(met[1:], values[1:], strict=True):
        result = (index.node(b) >= start).select(value, result)
    return result


def _concat(arrays: Arrays, op: Op, position: Position) -> Node:
    axis, parts = op.params["axis"], list[Part]()

    def reader(view: View) -> Callable[[Index], Node]:
        return lambda index: view.at(with_axis(position, axis, index))

    for x in op.args:
        start = parts[-1][1] if parts else 0
        parts.append((start, start + x.shape[axis], reader(arrays[x])))
    return _piecewise(arrays.b, position[axis], parts)


def _overlaid(
    b: ViewBuilder,
    position: Position,
    shape: Shape,
    box: Sequence[range],
    inner: View,
    outer: Callable[[], Node],
) -> Node:
    """The elements of `inner` at the indices of `box`, and `outer` elsewhere."""

    def along(axis: int, local: Position) -> Node:
        if axis == len(shape):
            return inner.at(local)
        span, size = box[axis], inner.type.shape[axis]

        def within(index: Index) -> Node:
            count, rest = (index, ZERO) if b.probe else index.divided(b, span.step)
            value = along(axis + 1, (*local, _inside(b, count, size)))
            return value if rest == ZERO else rest.node(b).equals(0).select(value, outer())

        if span.step > 1 and b.probe:
            outer()
        first, limit = span[0], span[-1] + 1
        parts: list[Part] = [(0, first, lambda _: outer()), (first, limit, within)]
        return _piecewise(b, position[axis], [*parts, (limit, shape[axis], lambda _: outer())])

    return along(0, ())


def _pad(arrays: Arrays, op: Op, position: Position) -> Node:
    (x, fill), config = op.args, op.params["padding_config"]
    box = [
        range(low, low + n * (gap + 1), gap + 1)
        for n, (low, _, gap) in zip(x.shape, config, strict=True)
    ]
    shape = op.result.shape
    return _overlaid(arrays.b, position, shape, box, arrays[x], lambda: arrays[fill].at(()))


def _overlay(arrays: Arrays, op: Op, position: Position) -> Node:
    (x, part), shape = op.args, op.result.shape
    box = [range(k, k + n) for k, n in zip(op.params["starts"], part.shape, strict=True)]
    return _overlaid(arrays.b, position, shape, box, arrays[part], lambda: arrays[x].at(position))


def window_starts(arrays: Arrays, starts: Sequence[Value], whole: Shape, part: Shape) -> Position:
    """XLA moves a window that would stick out back inside the array."""
    triples = zip(starts, whole, part, strict=True)
    return tuple(bounded(arrays[x].at(()), n - size + 1) for x, n, size in triples)


def _window(arrays: Arrays, op: Op, position: Position) -> Node:
    x, *starts = op.args
    firsts = window_starts(arrays, starts, x.shape, op.result.shape)
    return arrays[x].at(tuple(k + first for k, first in zip(position, firsts, strict=True)))


def _looked_up(view: View, place: Position) -> Node:
    """Where each lane has its own index into a few elements, choosing is quicker than gathering."""
    axes = [k for k, x in enumerate(place) if any(node.lanes > 1 for node, _ in x.terms)]
    if len(axes) != 1 or view.type.shape[axes[0]] > _MOST_CHOICES:
        return view.at(place)
    (axis,), (low, high) = axes, place[axes[0]].bounds
    index, value = place[axis].node(view.b), view.at(with_axis(place, axis, Index((low,))))
    for k in range(low + 1, high + 1):
        value = index.equals(k).select(view.at(with_axis(place, axis, Index((k,)))), value)
    return value


def _take(arrays: Arrays, op: Op, position: Position) -> Node:
    (x, indices), axis = op.args, op.params["axis"]
    after = axis + len(indices.shape)
    index = bounded(arrays[indices].at(position[axis:after]), x.shape[axis])
    return _looked_up(arrays[x], (*position[:axis], index, *position[after:]))


def indexed(
    indices: View,
    shape: Shape,
    position: Position,
    window: Shape,
    dims: tuple[Any, Any, Any, Any, Any],
) -> tuple[Position, Node]:
    """For a gather or a scatter: a position's place in the array, and whether its window fits.

    `window` is the shape of the result or of the updates, which `position` is in.
    """
    window_dims, collapsed, index_map, batching, indices_batching = dims
    outer = tuple(x for k, x in enumerate(position) if k not in window_dims)
    spanned = [k for k in range(len(shape)) if k not in (*collapsed, *batching)]
    place, sizes = [ZERO] * len(shape), [1] * len(shape)
    for k, own in zip(spanned, window_dims, strict=True):
        place[k], sizes[k] = position[own], window[own]
    for k, own in zip(batching, indices_batching, strict=True):
        place[k] = outer[own]
    fits = indices.b.constant(True, BOOL)
    for j, k in enumerate(index_map):
        given = indices.at((*outer, Index((j,))))
        start = bounded(given, shape[k] - sizes[k] + 1)
        place[k] += start
        fits = fits & start.node(indices.b).equals(given.cast(OFFSET))
    return tuple(place), fits


def _gather(arrays: Arrays, op: Op, position: Position) -> Node:
    (x, indices), dims = op.args, op.params["dimension_numbers"]
    place, fits = indexed(arrays[indices], x.shape, position, op.result.shape, tuple(dims))
    value = _looked_up(arrays[x], place)
    if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return value
    return fits.select(value, arrays.b.constant(op.params["fill_value"], x.dtype))


#: These only map indices, so nothing is gained by storing their results.
AFFINE: dict[str, Element] = {
    "broadcast": lambda arrays, op, position: _broadcast_read(arrays, op.args[0], position),
    "iota": _iota,
    "patches": _patches,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
    "window": _window,
}
#: These choose among their operands by the position.
PIECEWISE: dict[str, Element] = {"concat": _concat, "overlay": _overlay, "pad": _pad}
MOVEMENTS: dict[str, Element] = {**AFFINE, **PIECEWISE, "gather": _gather, "take": _take}
