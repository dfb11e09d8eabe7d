"""Splicing a generated derivative into JAX's automatic differentiation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from workbench.runtime.lanes import all_finite

Function = Callable[..., Sequence[Array]]


@dataclass(frozen=True)
class Perturbed:
    """Which members of a sequence carry a tangent."""

    flags: tuple[bool, ...]

    @classmethod
    def among(cls, tangents: Iterable[Any]) -> "Perturbed":
        return cls(tuple(not isinstance(t, SymbolicZero) for t in tangents))

    def take(self, items: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(compress(items, self.flags))

    def put(self, some: Iterable[Any], items: Iterable[Any]) -> tuple[Any, ...]:
        """`items`, with the perturbed ones replaced by `some`."""
        new = iter(some)
        return tuple(next(new) if flag else x for flag, x in zip(self.flags, items, strict=True))

    def jvp(self, fn: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """`jax.jvp` that leaves the other arguments constant, so no zero meets an infinite slope."""
        return jax.jvp(
            lambda *some: fn(*self.put(some, args)), self.take(args), self.take(tangents)
        )


def is_real(x: Any) -> bool:
    """Whether `x` has a dtype that can carry a tangent."""
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def zero_tangent(x: Any) -> Any:
    return jnp.zeros(x.shape, x.dtype) if is_real(x) else np.zeros(x.shape, jax.dtypes.float0)


def with_integer_tangents(results: Sequence[Array], tangents: Iterable[Array]) -> list[Any]:
    """A tangent for every result, given those of the real ones."""
    given = iter(tangents)
    return [next(given) if is_real(x) else zero_tangent(x) for x in results]


def spliced(primal: Function, derivative: Function, active: Sequence[int]) -> Function:
    """`primal`, differentiated by `derivative`.

    `derivative` takes the arguments and then the tangents of those numbered in `active`. It
    returns the results and then the tangents of the real ones.
    """

    def rule(args: Sequence[Array], tangents: Sequence[Array]) -> Any:
        both = derivative(*args, *tangents)
        count = len(both) - sum(map(is_real, both)) // 2
        return list(both[:count]), with_integer_tangents(both[:count], both[count:])

    return _with_rule(primal, rule, active)


def with_jacobian(primal: Function, jacobian: Function, active: Sequence[int]) -> Function:
    """`primal`, differentiated through the columns of its Jacobian.

    `jacobian` returns the results, and a list of the real results' tangents for each element of
    the arguments numbered in `active`. Forward mode can meet 0 * inf where reverse mode does not,
    so a Jacobian that is not finite is set aside, and `primal` is differentiated instead.
    """

    def rule(args: Sequence[Array], tangents: Sequence[Array]) -> Any:
        results, columns = jacobian(*args)
        stacks = [jnp.stack(rows, axis=-1) for rows in zip(*columns, strict=True)]

        def contract() -> list[Array]:
            seed = jnp.concatenate([t.ravel() for t in tangents])
            return [
                jnp.sum(s * jnp.broadcast_to(seed.astype(s.dtype), s.shape), -1) for s in stacks
            ]

        def differentiate() -> list[Array]:
            moved = Perturbed(tuple(k in active for k in range(len(args))))
            _, pushed = moved.jvp(primal, args, moved.put(tangents, args))
            return list(filter(is_real, pushed))

        pushed = lax.cond(all_finite(stacks), contract, differentiate)
        return list(results), with_integer_tangents(results, pushed)

    return _with_rule(primal, rule, active)


def _with_rule(primal: Function, rule: Callable[..., Any], active: Sequence[int]) -> Function:
    def listed(*args: Array) -> list[Array]:
        return list(primal(*args))

    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moved = Perturbed.among(tangents)
        if tuple(compress(range(len(args)), moved.flags)) == tuple(active):
            return rule(args, moved.take(tangents))
        # The rule was derived for other arguments: JAX's own answer is the right one.
        return moved.jvp(listed, args, tangents)

    function = jax.custom_jvp(listed)
    function.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: function(*map(jnp.asarray, args))
