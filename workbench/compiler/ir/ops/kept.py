"""Primitives that stay as JAX wrote them. Their entries tell the passes what they are like."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench.compiler.ir.nodes import Op, Opaque, Value, kind_of
from workbench.compiler.ir.ops import small
from workbench.compiler.ir.ops.reductions import subscripts
from workbench.compiler.ir.table import (
    TABLE,
    Cost,
    Derivative,
    define,
    definition,
    everywhere,
    largest_size,
    nowhere_known,
)


def _kept(primitive: str, **facts: Any) -> None:
    usual = {"partials": Derivative.BY_JAX, "domain": everywhere, "cost": Cost.CHEAP}
    define(primitive, **usual | facts)


def _unless_scanned(op: Op, position: int, axis: int) -> int | None:
    return None if axis == op.params["axis"] else axis


_kept("cumsum", linear=(0,), axis=_unless_scanned)
_kept("cumprod", axis=_unless_scanned)
_kept("cummax", axis=_unless_scanned)
_kept("cummin", axis=_unless_scanned)
_kept("cumlogsumexp", axis=_unless_scanned, cost=Cost.TRANSCENDENTAL)
_kept("argmax", partials=Derivative.ZERO)
_kept("argmin", partials=Derivative.ZERO)
_kept("nextafter", fold=np.nextafter, is_pointwise=True)
_kept("log2", domain=lambda x, **_: x > 0, cost=Cost.TRANSCENDENTAL, is_pointwise=True)
_kept("in_double", partials=Derivative.ZERO)
_kept("optimization_barrier", is_arithmetic=True)
# A callback's derivative is not zero: JAX raises if it is asked for one.
for _primitive in ("buffer_callback", "pure_callback"):
    _kept(_primitive, domain=nowhere_known, cost=Cost.LIBRARY, calls_host=True)
_kept("tile", linear=(0,))
_kept("reduce_window_sum", linear=(0,))
_kept(
    "gather", linear=(0,), selects=True, units=lambda op: op.result.size, decomposition=small.gather
)
_kept(
    "pad",
    linear=(0, 1),
    axis=lambda op, position, axis: None if any(op.params["padding_config"][axis]) else axis,
)


def _scattered_axis(op: Op, position: int, axis: int) -> int | None:
    """An axis that every window spans."""
    dims, (array, _, update) = op.params["dimension_numbers"], op.args
    hidden = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    spanned = (k for k in range(len(array.shape)) if k not in hidden)
    for k, own in zip(spanned, dims.update_window_dims, strict=True):
        is_whole = array.shape[k] == update.shape[own]
        is_asked = (position, axis) in ((0, k), (2, own))
        if is_whole and is_asked and k not in dims.scatter_dims_to_operand_dims:
            return k
    return None


#: The names that `jax.checkpoint` has had.
CHECKPOINTS = ("checkpoint", "remat2")
#: And those of the primitive of `lax.empty`.
UNINITIALISED = ("empty", "empty2")


def _scatter(primitive: str, scatters: str, **facts: Any) -> None:
    usual = {"axis": _scattered_axis, "units": lambda op: op.args[2].size}
    _kept(primitive, scatters=scatters, **usual | facts)


_scatter("scatter", "set", linear=(0, 2), decomposition=small.scatter(lambda _, new: new))
_scatter("scatter-add", "add", linear=(0, 2), decomposition=small.scatter(jnp.add))
_scatter("scatter-sub", "sub", linear=(0, 2), decomposition=small.scatter(lax.sub))
for _kind in ("mul", "min", "max"):
    _scatter(f"scatter-{_kind}", _kind)
#: By the name of each scatter, what it does to an element.
SCATTERS = {kind: entry.scatters for kind, entry in TABLE.items() if entry.scatters}


def row_update(op: Op) -> str | None:
    """For `x.at[i].set(row)` or `.add(row)` along the first axis, which of the two it is."""
    if (how := definition(op).scatters) not in ("set", "add"):
        return None
    (array, index, update), dims = op.args, op.params["dimension_numbers"]
    first_axis = (
        tuple(dims.scatter_dims_to_operand_dims) == tuple(dims.inserted_window_dims) == (0,)
    )
    whole_row = index.shape == (1,) and update.shape == array.shape[1:]
    if first_axis and whole_row and op.params["mode"] != lax.GatherScatterMode.CLIP:
        return how
    return None


def _is_plain_call(op: Op, name: str) -> bool:
    """With no weights and no mask, the rule of such a function is the derivative of its code."""
    is_wrapped = library_function(op) == name
    return is_wrapped and len(op.args) == len(op.results) == 1 and op.result.type.is_float


def is_log_sum(op: Op) -> bool:
    return _is_plain_call(op, "logsumexp_impl")


def is_softmax(op: Op) -> bool:
    return _is_plain_call(op, "softmax")


def _is_positive_definite(a: Any, **_: Any) -> bool:
    return bool(np.all(np.isfinite(a)) and np.all(np.linalg.eigvalsh((a + a.mT) / 2) > 0))


def _has_full_diagonal(a: Any, b: Any, **_: Any) -> bool:
    return bool(np.ndim(a) and np.all(abs(np.diagonal(a, 0, -2, -1)) > 0))


def _cubic(op: Op) -> float:
    """The work of a factorisation of its first operand, or of a solve with that."""
    return op.results[0].size * op.args[0].shape[-1] / 2


def _matrix_axis(op: Op, position: int, axis: int) -> int | None:
    """One along which matrices are stacked, or along which a solve has its right-hand sides."""
    rank = len(op.result.shape)
    is_side = position == 1 and axis == rank - (1 if op.params["left_side"] else 2)
    return axis if is_side or axis < rank - 2 else None


_ON_MATRICES: dict[str, Any] = {"cost": Cost.LIBRARY, "units": _cubic, "axis": _matrix_axis}
_kept(
    "cholesky",
    domain=_is_positive_definite,
    decomposition=small.cholesky,
    is_for_symmetric=True,
    **_ON_MATRICES,
)
_kept(
    "triangular_solve",
    scales=(1,),
    domain=_has_full_diagonal,
    decomposition=small.triangular_solve,
    **_ON_MATRICES,
)
_kept("lu", domain=nowhere_known, cost=Cost.LIBRARY, units=_cubic, decomposition=small.lu)
_kept("custom_linear_solve", scales=(-1,), domain=nowhere_known, cost=Cost.LIBRARY)
_kept(
    "sort",
    cost=Cost.LIBRARY,
    units=lambda op: op.args[0].size * math.log2(op.args[0].size + 2),
    decomposition=small.sort,
)
CONVOLUTION = "conv_general_dilated"
_kept(
    CONVOLUTION,
    scales=(0, 1),
    cost=Cost.LIBRARY,
    units=lambda op: (
        op.result.size
        * op.args[1].size
        / max(op.args[1].shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
    ),
)


def _untransformed_axis(op: Op, position: int, axis: int) -> int | None:
    return axis if axis < len(op.result.shape) - len(op.params["fft_lengths"]) else None


for _primitive in ("complex", "conj", "imag", "real"):
    _kept(_primitive, is_real_linear=True, is_arithmetic=True)
_kept(
    "fft",
    cost=Cost.LIBRARY,
    units=lambda op: 2 * largest_size(op) * math.log2(2 * math.prod(op.params["fft_lengths"])),
    axis=_untransformed_axis,
    is_real_linear=True,
)
# A kernel's transform along one axis, which stacks the parts of its result.
_kept(
    "dft",
    units=lambda op: 3 * op.args[0].size * math.log2(2 * op.args[0].shape[op.params["axis"]]),
    axis=lambda op, position, axis: None if axis == op.params["axis"] else axis + 1,
)
# A kernel's view of an array as the windows of a convolution, whose axes come first.
_kept(
    "patches",
    cost=Cost.FREE,
    axis=lambda op, position, axis: (
        None if axis in op.params["axes"] else axis + len(op.params["axes"])
    ),
)


def _complex_product(op: Op) -> small.Decomposition | None:
    """Any other that the table did not read as a `dot` has a precision or a dtype of its own."""
    (a, b), dims = op.args, op.params["dimension_numbers"]
    is_complex = a.dtype == b.dtype == op.result.dtype and jnp.issubdtype(
        a.dtype, jnp.complexfloating
    )
    if not (is_complex and a.size and b.size):
        return None
    return small.product(op, *subscripts(len(a.shape), len(b.shape), dims))


_kept("dot_general", domain=nowhere_known, cost=Cost.LIBRARY, decomposition=_complex_product)

#: JAX's sums in log space, each with the number of its first operands that are terms.
_LOG_SUMS = {"logaddexp": 2, "logaddexp2": 2, "logsumexp_impl": 1}


def library_function(op: Op) -> str:
    """The name of the function that it calls, if that is JAX's own and has a derivative rule."""
    if not isinstance(op, Opaque) or op.body is None:
        return ""
    return op.primitive.partition(":")[2].strip("_")


def log_terms(op: Op) -> list[Value]:
    """The operands that are its terms, if it is one of JAX's sums in log space."""
    count = 1 if kind_of(op) == "cumlogsumexp" else _LOG_SUMS.get(library_function(op), 0)
    return op.args[:count] if all(x.type.is_float for x in op.args[:count]) else []
