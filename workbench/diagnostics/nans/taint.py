"""Arrays in which each NaN and infinity has a stamp of when it arose, and how stamps spread."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from workbench.compiler.ir.nodes import Op, Opaque
from workbench.compiler.ir.table import definition, linear_operands

#: The stamp of a finite number, and of a bad one that came in with the data.
NONE = np.int32(2**30 - 1)
_INFINITE, _HALF = np.int32(2**30), 2**15


class Tainted(NamedTuple):
    value: Any
    #: None for what is not a float.
    stamps: Any

    @classmethod
    def of(cls, value: Any) -> "Tainted":
        is_float = jnp.issubdtype(value.dtype, jnp.inexact)
        return cls(jnp.asarray(value), jnp.full(value.shape, NONE) if is_float else None)

    @property
    def ranks(self) -> Array:
        """The least has the most blame. Beside a NaN, an infinity has none."""
        return jnp.where(jnp.isnan(self.value), self.stamps, self.stamps + _INFINITE)


def _stamps(ranks: Array) -> Array:
    return ranks & NONE


def least(ranks: Iterable[Array]) -> Array:
    return reduce(jnp.minimum, ranks, jnp.asarray(NONE + _INFINITE))


def first_of(values: Iterable[Tainted]) -> Array:
    """The stamp with the most blame in all of them."""
    own = (x.ranks.min(initial=NONE + _INFINITE) for x in values if x.stamps is not None)
    return _stamps(least(own))


def each_of(values: Iterable[Tainted]) -> Array:
    """The same for each element."""
    return _stamps(least(x.ranks for x in values if x.stamps is not None))


@jax.jit
def added(a: Tainted, b: Tainted) -> Tainted:
    return Tainted(a.value + b.value, each_of([a, b]))


def summed_to(x: Tainted, shape: Sequence[int]) -> Tainted:
    """The reverse of broadcasting."""
    own = (1,) * (x.value.ndim - len(shape)) + tuple(shape)
    axes = tuple(k for k, n in enumerate(own) if n != x.value.shape[k])
    return Tainted(x.value.sum(axes).reshape(shape), _stamps(x.ranks.min(axes)).reshape(shape))


def is_pointwise(op: Op) -> bool:
    return op.is_pointwise if isinstance(op, Opaque) else definition(op).elementwise


def only_moves(op: Op) -> bool:
    return definition(op).moves or op.kind == "masked"


def through_linear(
    linear: Callable[[list[Array]], Sequence[Array]], given: Sequence[Tainted]
) -> list[Array]:
    """The stamps of a linear function's results: exact for an element that one bad one reaches."""

    def applied(part: Callable[[Array], Array]) -> Sequence[Array]:
        parts = (jnp.where(x.stamps < NONE, part(x.stamps), 0) for x in given)
        return linear([own.astype(x.value.dtype) for own, x in zip(parts, given, strict=True)])

    # A float32 holds half of a stamp.
    found = map(applied, (jnp.ones_like, lambda x: x // _HALF, lambda x: x % _HALF))
    return [
        jnp.where(
            count == 1,
            high.astype(np.int32) * _HALF + low.astype(np.int32),
            jnp.where(abs(count) > 0, first_of(given), NONE),
        )
        for count, high, low in zip(*found, strict=True)
    ]


def linear_positions(op: Op) -> tuple[int, ...]:
    """Those of the operands that `op` only moves or adds, if no other is a float."""
    floats = tuple(k for k, x in enumerate(op.args) if x.type.has_tangent)
    is_plain = all(x.type.is_float for x in (*(op.args[k] for k in floats), *op.results))
    return floats if is_plain and floats == linear_operands(op) else ()


def inherited(op: Op, run: Callable[..., Sequence[Array]], args: Sequence[Tainted]) -> list[Array]:
    """For each result of `op`, the stamps that its bad elements would get from its operands."""
    entry, values = definition(op), [x.value for x in args]
    if op.kind == "select" and args[1].stamps is not None:
        return [jnp.where(values[0], args[1].stamps, args[2].stamps)]
    if is_pointwise(op):
        return [each_of(args)]
    if only_moves(op) and op.result.type.has_tangent:
        return list(run(*(x.value if x.stamps is None else x.stamps for x in args)))
    if entry.combines and args[0].stamps is not None:
        return [_stamps(args[0].ranks.min(op.params["axes"]))]
    if positions := linear_positions(op):

        def linear(some: list[Array]) -> Sequence[Array]:
            own = dict(zip(positions, some, strict=True))
            return run(*(own.get(k, x) for k, x in enumerate(values)))

        return through_linear(linear, [args[k] for k in positions])
    if op.kind == "dot" and args[0].stamps is not None:
        return [_in_product(run, args)]
    return [first_of(args)] * len(op.results)


def _in_product(run: Callable[..., Sequence[Array]], args: Sequence[Tainted]) -> Array:
    """A row or a column with a bad element spoils all that it meets."""

    def from_factor(k: int) -> Array:
        ones = [jnp.ones_like(x.value) for x in args]
        return through_linear(lambda some: run(*ones[:k], *some, *ones[k + 1 :]), [args[k]])[0]

    with jax.default_matmul_precision("highest"):
        return jnp.minimum(from_factor(0), from_factor(1))
