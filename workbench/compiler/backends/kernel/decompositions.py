"""Primitives that have no element function, as JAX functions of those that have.

Each entry takes an operation, and gives a function of its operands; or None if it is of a form that
is left to XLA. Leading axes of matrices are stacks. Above a few rows the work is in real loops, so
the code does not grow with the size.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from workbench.compiler.backends.kernel import factorisations
from workbench.compiler.backends.kernel.composites import COMPOSITES
from workbench.compiler.backends.kernel.windows import WINDOWS
from workbench.compiler.ir.nodes import Op, Opaque
from workbench.compiler.ir.ops import small
from workbench.compiler.ir.ops.kept import CHECKPOINTS, SCATTERS, UNINITIALISED

Function = Callable[..., Sequence[Array]]

#: Up to this many keys are ranked by comparing every pair, which vectorises well.
_MOST_COUNTED, _MOST_IN_A_NETWORK = 256, 4
_COMBINED: dict[str, Callable[[Array, Array], Array]] = {
    name: (lambda _, new: new) if how == "set" else getattr(lax, how)
    for name, how in SCATTERS.items()
}


def _cumulative(combine: Callable[[Array, Array], Array], start: float, op: Op) -> Function:
    axis = op.params["axis"]
    # JAX adds in a tree, so a long running sum needs more digits to be as accurate.
    is_long = op.result.dtype == np.float32 and op.result.shape[axis] > 256

    def cumulative(x: Array) -> list[Array]:
        rows = jnp.moveaxis(x.astype(np.float64) if is_long else x, axis, 0)
        limits = np.iinfo(x.dtype) if math.isinf(start) and x.dtype.kind != "f" else None
        first = start if limits is None else limits.max if start > 0 else limits.min
        _, totals = lax.scan(
            lambda total, row: (combine(total, row),) * 2,
            jnp.full(rows.shape[1:], first, rows.dtype),
            rows,
            reverse=op.params["reverse"],
        )
        return [jnp.moveaxis(totals, 0, axis).astype(x.dtype)]

    return cumulative


def _arg_extreme(extreme: Callable[..., Array], op: Op) -> Function:
    """The first place of the extreme, or of a NaN."""
    (axis,) = op.params["axes"]

    def found(x: Array) -> list[Array]:
        places = lax.broadcasted_iota(op.result.dtype, x.shape, axis)
        is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
        return [jnp.min(jnp.where(is_extreme, places, x.shape[axis] - 1), axis)]

    return found


def _in_total_order(x: Array) -> Array:
    """Integers that are ordered as the floats are, from -NaN through -0 and +0 to +NaN."""
    if x.dtype.kind != "f":
        return x.astype(np.int8) if x.dtype.kind == "b" else x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sort_key(x: Array) -> Array:
    """The two zeros tie, and NaN comes last."""
    if x.dtype.kind == "f":
        x = jnp.where(x == 0, 0, jnp.where(x != x, np.nan, x))
    return _in_total_order(x)


def _precedes(first: Sequence[Array], second: Sequence[Array]) -> Array:
    result = first[-1] < second[-1]
    for a, b in zip(first[-2::-1], second[-2::-1], strict=True):
        result = (a < b) | ((a == b) & result)
    return result


def _sorting_order(keys: list[Array]) -> Array:
    """The stable permutation that sorts the last axis."""
    *stack, n = keys[0].shape
    if n <= _MOST_COUNTED:
        places = jnp.arange(n)
        earlier = [*(x[..., None] for x in keys), places[:, None]]
        ranks = jnp.sum(_precedes(earlier, [*(x[..., None, :] for x in keys), places]), -2)
        places = jnp.broadcast_to(places, ranks.shape)
        return jnp.put_along_axis(places, ranks, places, -1, inplace=False, mode="clip")
    # Batcher's bitonic network. What pads the keys to a power of two sorts last.
    rounds = (n - 1).bit_length()
    places, widths = jnp.arange(2**rounds), [(0, 0)] * len(stack) + [(0, 2**rounds - n)]

    def exchange(own: list[Array], stage: Array) -> tuple[list[Array], None]:
        other = [jnp.take(x, places ^ stage[1], -1, mode="clip") for x in own]
        wants_less = (places & stage[1] == 0) == (places & stage[0] == 0)
        stays = _precedes(own, other) == wants_less
        return [jnp.where(stays, a, b) for a, b in zip(own, other, strict=True)], None

    filled = [jnp.pad(x, widths, constant_values=np.iinfo(x.dtype).max) for x in keys]
    stages = jnp.array([(2 << k, 1 << j) for k in range(rounds) for j in range(k, -1, -1)])
    final, _ = lax.scan(exchange, [*filled, jnp.broadcast_to(places, filled[0].shape)], stages)
    return final[-1][..., :n]


def _sort(op: Op) -> Function:
    axis = op.params["dimension"]

    def ordered(*arrays: Array) -> list[Array]:
        rows = [jnp.moveaxis(x, axis, -1) for x in arrays]
        order = _sorting_order(list(map(_sort_key, rows[: op.params["num_keys"]])))
        return [
            jnp.moveaxis(jnp.take_along_axis(x, order, -1, mode="clip"), -1, axis) for x in rows
        ]

    return (op.args[0].shape[axis] <= _MOST_IN_A_NETWORK and small.sort(op)) or ordered


def _top(op: Op) -> Function:
    axis = op.params.get("axis", -1)

    def top(x: Array) -> list[Array]:
        order = _sorting_order([~_in_total_order(jnp.moveaxis(x, axis, -1))])
        order = jnp.moveaxis(order[..., : op.params["k"]], -1, axis)
        return [jnp.take_along_axis(x, order, axis, mode="clip"), order.astype(op.results[1].dtype)]

    return top


def _tile(op: Op) -> Function:
    def tiled(x: Array) -> list[Array]:
        pairs = list(zip(op.params["reps"], x.shape, strict=True))
        copies = lax.broadcast_in_dim(x, sum(pairs, ()), range(1, 2 * x.ndim, 2))
        return [copies.reshape(op.result.shape)]

    return tiled


def _counters(op: Op) -> Function | None:
    """The high and low words of each element's number."""
    shape = op.results[0].shape

    def words() -> list[Array]:
        steps = (np.uint32(math.prod(shape[k + 1 :])) for k in range(len(shape)))
        terms = (lax.broadcasted_iota(np.uint32, shape, k) * x for k, x in enumerate(steps))
        zeros = jnp.zeros(shape, np.uint32)
        return [zeros, reduce(lax.add, terms, zeros)]

    return words if math.prod(shape) < 2**32 else None


def _comparison(compare: Callable[[Array, Array], Array], _: Op) -> Function:
    return lambda x, y: [compare(_in_total_order(x), _in_total_order(y))]


def _uninitialised(op: Op) -> Function:
    return lambda: [jnp.zeros(op.result.shape, op.result.dtype)]


def _body(op: Op) -> Function:
    jaxpr = op.params["jaxpr"]
    return (
        jaxpr_as_fun(jaxpr) if hasattr(jaxpr, "consts") else partial(jax.core.eval_jaxpr, jaxpr, ())
    )


def without_empties(op: Opaque) -> Function | None:
    """An operation that has an empty operand or result, as those on the other arrays."""
    types, name = [x.type for x in op.results], op.primitive

    def full(number: Any) -> list[Array]:
        return [jnp.full(x.shape, number, x.dtype) for x in types]

    def split(x: Array) -> list[Array]:
        axis, ends = op.params["axis"], np.cumsum([0, *op.params["sizes"]]).tolist()
        return [lax.slice_in_dim(x, *own, axis=axis) for own in pairwise(ends)]

    if not any(x.size for x in types):
        return lambda *_: full(0)
    # `x.at[:]` has a window, whose position takes no numbers.
    if name == "gather" and op.args[1].shape == (0,) and op.result.shape == op.args[0].shape:
        return lambda x, _: [x]
    if (combine := _COMBINED.get(name)) and op.args[2].size:
        is_whole = op.args[2].shape == op.result.shape and op.args[1].shape == (0,)
        is_plain = name != "scatter" or op.params["update_jaxpr"] is None
        return (lambda x, _, new: [combine(x, new)]) if is_whole and is_plain else None
    if name == "dynamic_update_slice" or combine:
        return lambda x, *_: [x]
    identities = {
        "dot_general": 0,
        "reduce_sum": 0,
        "reduce_or": 0,
        "reduce_and": 1,
        "reduce_prod": 1,
    }
    others: dict[str, Function] = {
        "concatenate": lambda *xs: [
            lax.concatenate([x for x in xs if x.size], op.params["dimension"])
        ],
        "pad": lambda _, fill: full(fill),
        "split": split,
    }
    return (lambda *_: full(identities[name])) if name in identities else others.get(name)


DECOMPOSITIONS: dict[str, Callable[[Op], Function | None]] = {
    **COMPOSITES,
    **WINDOWS,
    "cumsum": partial(_cumulative, lax.add, 0),
    "cumprod": partial(_cumulative, lax.mul, 1),
    "cummax": partial(_cumulative, lax.max, -np.inf),
    "cummin": partial(_cumulative, lax.min, np.inf),
    "cumlogsumexp": partial(_cumulative, jnp.logaddexp, -np.inf),
    "argmax": partial(_arg_extreme, jnp.max),
    "argmin": partial(_arg_extreme, jnp.min),
    "sort": _sort,
    "top_k": _top,
    **{f"{name}_to": partial(_comparison, getattr(operator, name)) for name in ("eq", "le", "lt")},
    "fmuladd": lambda _: lambda x, y, z: [x * y + z],
    "polynomial": lambda _: lambda x, *terms: [reduce(lambda y, term: y * x + term, terms[::-1])],
    "pow": lambda op: lambda x, y: [lax.pow(x, y.astype(op.result.dtype))],
    "tile": _tile,
    **dict.fromkeys(UNINITIALISED, _uninitialised),
    "iota_2x32_shape": _counters,
    "optimization_barrier": lambda _: lambda *operands: operands,
    **dict.fromkeys(CHECKPOINTS, _body),
    "cholesky": factorisations.cholesky,
    "lu": factorisations.lu,
    "lu_pivots_to_permutation": factorisations.permutation,
    "triangular_solve": factorisations.triangular_solve,
}
