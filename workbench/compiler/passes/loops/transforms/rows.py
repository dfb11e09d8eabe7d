"""Scalar replacement by rows: a short array that is filled at constant indices is only its rows."""

from functools import partial, reduce

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import foldable, is_finite, uniform
from workbench.compiler.ir.nodes import Op, Opaque, Value
from workbench.compiler.ir.ops.reductions import subscripts_of

MOST_ROWS = 16


def stacked_axis(x: Value) -> int | None:
    """The short axis along which `x` is a stack of rows."""
    op = x.made_by("concat")
    is_stack = op and len(op.args) == x.shape[op.params["axis"]] <= MOST_ROWS
    return op.params["axis"] if op and is_stack else None


def rows_of(b: Builder, x: Value, axis: int) -> list[Value]:
    return [b.row(x, k, axis) for k in range(x.shape[axis])]


def written_row(op: Op) -> tuple[int, Value, Value] | None:
    """If `op` sets one whole row along a short axis: that axis, the index and the row."""
    if op.kind == "update":
        whole, row, *starts = op.args
        axes = [k for k, n in enumerate(whole.shape) if row.shape[k] != n]
        index = starts[axes[0]] if len(axes) == 1 and row.shape[axes[0]] == 1 else None
    elif isinstance(op, Opaque) and op.primitive == "scatter" and op.result.type.is_plain:
        (whole, index, row), dims = op.args, op.params["dimension_numbers"]
        axes = list(dims.scatter_dims_to_operand_dims)
        is_plain = index.shape == (1,) and op.params["update_jaxpr"] is None
        others = tuple(n for k, n in enumerate(whole.shape) if k not in axes)
        is_row = tuple(n for n in row.shape if n > 1) == tuple(n for n in others if n > 1)
        index = (
            index if is_plain and is_row and row.size * whole.shape[axes[0]] == whole.size else None
        )
    else:
        return None
    return (axes[0], index, row) if index and whole.shape[axes[0]] <= MOST_ROWS else None


def folding_rows(b: Builder, op: Op) -> list[Value] | None:
    """A rule that keeps such an array as a stack, and takes its products with vectors by rows."""
    if op.kind == "dot":
        return _by_rows(b, op, 0) or _by_rows(b, op, 1)
    if isinstance(op, Opaque) and op.primitive == "gather":
        return _as_slice(b, op)
    if not (written := written_row(op)) or not foldable(written[1]):
        return None
    (axis, index, row), whole = written, op.args[0]
    if not 0 <= (place := index.const.item()) < whole.shape[axis]:
        return None
    rows = rows_of(b, as_stack(b, whole), axis)
    rows[place] = b.reshape(row, rows[place].shape)
    return [b.stack(rows, axis)]


def as_stack(b: Builder, x: Value) -> Value:
    """`x` by its rows, if it was made by setting some at constant indices."""
    found = x.op and written_row(x.op) and folding_rows(b, x.op)
    return found[0] if found else x


def _as_slice(b: Builder, gather: Op) -> list[Value] | None:
    """A gather of one window at a constant place, as `vmap` makes of an index."""
    (x, index), dims = gather.args, gather.params["dimension_numbers"]
    if (
        not foldable(index)
        or len(index.shape) != 1
        or not x.type.is_plain
        or not gather.result.size
    ):
        return None
    starts = dict(zip(dims.start_index_map, index.const.tolist(), strict=True))
    spans = [
        range(k := starts.get(axis, 0), k + n)
        for axis, n in enumerate(gather.params["slice_sizes"])
    ]
    fits = all(span.start >= 0 and span.stop <= n for span, n in zip(spans, x.shape, strict=True))
    return [b.reshape(b.sliced(x, spans), gather.result.shape)] if fits and spans else None


def _by_rows(b: Builder, dot: Op, side: int) -> list[Value] | None:
    """The other operand has a weight for each row, and perhaps for each member of a batch."""
    stack, weights, (*both, out) = dot.args[side], dot.args[1 - side], subscripts_of(dot)
    own, other, axis = both[side], both[1 - side], stacked_axis(stack)
    if axis is None or dot.params["dims"][0][side] != (axis,) or not {*other} <= {*own}:
        return None

    def aligned(x: Value, indices: list[int]) -> Value:
        kept = [k for k in indices if k in out]
        order = sorted(range(len(kept)), key=lambda k: out.index(kept[k]))
        shape = [x.shape[kept.index(k)] if k in kept else 1 for k in out]
        return b.reshape(b.emit("transpose", x, axes=tuple(order)), shape) if kept else x

    pairs = zip(rows_of(b, weights, other.index(own[axis])), rows_of(b, stack, axis), strict=True)
    terms = [
        b.emit("mul", aligned(weight, other), aligned(row, own))
        for weight, row in pairs
        if not (is_finite(weight) and uniform(row) == 0)
    ]
    total = reduce(partial(b.emit, "add"), terms) if terms else b.full(dot.result.type, 0)
    return [b.broadcast(total, dot.result.shape)]
