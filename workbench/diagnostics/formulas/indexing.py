"""JAX's primitives that index, pad or accumulate, in index notation."""

from collections.abc import Callable, Sequence
from typing import Any

from sympy import And, Eq, S

from workbench.compiler.ir.nodes import Op, Shape
from workbench.diagnostics.formulas.terms import Total, Where, bound, indices_for

#: From an index for each axis, to that element. A flag is one of SymPy's Booleans.
Elements = Callable[..., Any]
#: From a term and the shape of its indices, to their sum.
Summing = Callable[[Elements, Shape], Any]


def clamped(x: Any, last: int) -> Any:
    return Where(x < 0, 0, Where(x > last, last, x))


def _pad(op: Op, args: Sequence[Elements], index: Sequence[Any], _: Summing) -> Any:
    widths = op.params["padding_config"]
    if any(between for _, _, between in widths):
        return None
    inner = [k - int(low) for k, (low, _, _) in zip(index, widths, strict=True)]
    inside = And(*((k >= 0) & (k < n) for k, n in zip(inner, op.args[0].shape, strict=True)))
    return args[1]() if inside is S.false else Where(inside, args[0](*inner), args[1]())


def _cumsum(op: Op, args: Sequence[Elements], index: Sequence[Any], _: Summing) -> Any:
    axis, length = op.params["axis"], op.result.shape[op.params["axis"]]
    (k,) = indices_for((length,))
    ends = (index[axis], length) if op.params["reverse"] else (0, index[axis] + 1)
    return bound(Total, args[0](*index[:axis], k, *index[axis + 1 :]), k, *ends)


def _gather(op: Op, args: Sequence[Elements], index: Sequence[Any], _: Summing) -> Any:
    dims, shape = op.params["dimension_numbers"], op.args[0].shape
    if dims.operand_batching_dims:
        return None
    offsets = (index[axis] for axis in dims.offset_dims)
    place = [0 if k in dims.collapsed_slice_dims else next(offsets) for k in range(len(shape))]
    row = [k for axis, k in enumerate(index) if axis not in dims.offset_dims]
    for column, axis in enumerate(dims.start_index_map):
        last = shape[axis] - op.params["slice_sizes"][axis]
        place[axis] += clamped(args[1](*row, S(column)), last)
    return args[0](*map(S, place))


def _scatter(op: Op, args: Sequence[Elements], index: Sequence[Any], summed: Summing) -> Any:
    """Each update is an element or a whole slice. Where it sets them, there must be only one."""
    dims, rows, updates = op.params["dimension_numbers"], op.args[1].shape[:-1], op.args[2].shape
    picked, is_set = dims.scatter_dims_to_operand_dims, op.params["update_jaxpr"] is None
    window = [axis for axis in range(len(index)) if axis not in picked]
    is_whole = [op.result.shape[k] for k in window] == list(updates[len(rows) :])
    is_last = dims.update_window_dims == tuple(range(len(rows), len(updates)))
    is_clipped = op.params["mode"].name == "CLIP"
    if not (is_whole and is_last) or is_clipped or dims.operand_batching_dims or (is_set and rows):
        return None

    def update(*row: Any, otherwise: Any = 0) -> Any:
        hit = And(*(Eq(args[1](*row, S(k)), index[axis]) for k, axis in enumerate(picked)))
        return Where(hit, args[2](*row, *(index[k] for k in window)), otherwise)

    return update(otherwise=args[0](*index)) if is_set else args[0](*index) + summed(update, rows)


#: Each gives None for a form that it has no notation for.
PRIMITIVES = {
    "pad": _pad,
    "cumsum": _cumsum,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
}
