"""The indices of an operation: which axes of its operands and its results run in step."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from workbench.compiler.ir.nodes import Branch, Loop, Op, Value, kind_of
from workbench.compiler.ir.table import definition, following_axis, is_elementwise

Axis = tuple[Value, int]
#: Axes of one operation's operands and results that run in step.
Group = list[Axis]

#: With fewer, a copy of the table for each part of the terms would cost more than the terms.
_TERMS_IN_A_BIN = 32


def _same_axes(*values: Value) -> Iterator[Group]:
    """The last of `values` has the full shape, to which the others may be broadcast."""
    for k, n in enumerate(values[-1].shape):
        yield [(x, k) for x in values if x.shape and x.shape[k] == n]


def _indexed_groups(op: Op) -> Iterator[Group]:
    """Of a gather or a scatter."""
    (array, indices, *_), dims = op.args, op.params["dimension_numbers"]
    window_dims, collapsed, _, batching, indices_batching = dims
    windows, wholes = (
        (op.result, [array]) if len(op.args) == 2 else (op.args[2], [array, op.result])
    )
    spanned = (k for k in range(len(array.shape)) if k not in (*collapsed, *batching))
    for k, own in zip(spanned, window_dims, strict=True):
        if array.shape[k] == windows.shape[own]:
            yield [(windows, own), *((x, k) for x in wholes)]
    outer = (k for k in range(len(windows.shape)) if k not in window_dims)
    for k, own in enumerate(outer):
        if k in indices_batching:
            axis = batching[indices_batching.index(k)]
            yield [(indices, k), (windows, own), *((x, axis) for x in wholes)]
        elif kind_of(op) in ("gather", "scatter-add"):
            yield [(indices, k), (windows, own)]


def _loop_groups(loop: Loop) -> Iterator[Group]:
    for carry in loop.carries:
        yield from _same_axes(*carry)
    for array, row in (*loop.reads, *loop.writes):
        yield from ([(array, k + 1), (row, k)] for k in range(len(row.shape)))


def groups(op: Op) -> Iterator[Group]:
    """An axis that is in none of them mixes its slices. One with no result in it is summed."""
    kind = kind_of(op)
    if isinstance(op, Loop):
        yield from _loop_groups(op)
    elif isinstance(op, Branch):
        for k, result in enumerate(op.results):
            yield from _same_axes(*(arm.results[k] for arm in op.regions), result)
    elif is_elementwise(op) or definition(op).is_pointwise or kind == "broadcast":
        yield from _same_axes(*op.args, *op.results)
    elif kind in ("window", "update"):
        parts = [*op.args[: 1 + (kind == "update")], op.result]
        yield from (x for x in _same_axes(*parts) if len(x) == len(parts))
    elif kind == "take":
        (x, indices), axis = op.args, op.params["axis"]
        sources = [(x, k) for k in range(len(x.shape))]
        sources[axis : axis + 1] = [(indices, k) for k in range(len(indices.shape))]
        yield from ([own, (op.result, k)] for k, own in enumerate(sources))
    elif kind == "gather" or definition(op).scatters:
        yield from _indexed_groups(op)
    else:
        yield from _followed_groups(op)


def _followed_groups(op: Op) -> Iterator[Group]:
    found: dict[int, Group] = {}
    for position, x in enumerate(op.args):
        for k in range(len(x.shape)):
            if (axis := following_axis(op, position, k)) is not None:
                found.setdefault(axis, [(op.result, axis)]).append((x, k))
    yield from found.values()
    if op.kind == "sum":
        yield from ([(op.args[0], k)] for k in op.params["axes"])
    if op.kind == "dot":
        pairs = zip(*op.params["dims"][0], strict=True)
        yield from ([(op.args[0], i), (op.args[1], j)] for i, j in pairs)


class Index(NamedTuple):
    """One index of an operation, as an axis of each operand and of the results, where they have it.

    The results have none if the operation reduces over it.
    """

    length: int
    args: tuple[int | None, ...]
    result: int | None

    @property
    def operands(self) -> dict[int, int]:
        """The axis of each operand that has it, by position."""
        return {position: axis for position, axis in enumerate(self.args) if axis is not None}


def is_binning(op: Op) -> bool:
    """Whether it adds many terms into each element of a table, and so is a sum like any other."""
    return kind_of(op) == "scatter-add" and op.args[2].size >= _TERMS_IN_A_BIN * op.result.size


def indices_of(op: Op) -> list[Index]:
    """Those of length 2 or more, along which `op` can be done a part at a time."""
    if op.regions:
        return []
    # One value may be several operands, each with other axes.
    apart = replace(op, args=[x.fresh() for x in op.args], results=[x.fresh() for x in op.results])
    found = []
    for axes in map(dict, groups(apart)):
        length = max((x.shape[k] for x, k in axes.items()), default=1)
        index = Index(length, tuple(map(axes.get, apart.args)), axes.get(apart.results[0]))
        if length > 1 and (index.result is not None or op.kind in ("sum", "dot") or is_binning(op)):
            found.append(index)
    return found


def arrival(op: Op, axes: Mapping[Value, int]) -> int | None:
    """The result's axis to which these axes of its operands all go, with their slices apart."""
    found = {following_axis(op, k, axes[x]) for k, x in enumerate(op.args) if x in axes}
    return found.pop() if len(found) == 1 else None
