"""Splicing a generated derivative into JAX's automatic differentiation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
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

    @classmethod
    def at(cls, positions: Sequence[int], count: int) -> "Perturbed":
        return cls(tuple(k in positions for k in range(count)))

    def take(self, items: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(compress(items, self.flags))

    def put(self, some: Iterable[Any], items: Iterable[Any]) -> tuple[Any, ...]:
        """`items`, with the perturbed ones replaced by `some`."""
        new = iter(some)
        return tuple(next(new) if flag else x for flag, x in zip(self.flags, items, strict=True))

    def jvp(self, fn: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """`jax.jvp` with symbolic zeros going in and coming out, so that none meets an inf."""
        reached: list[Perturbed] = []

        def spy(results: Any, tangents: Any) -> Any:
            reached.append(Perturbed.among(tangents))
            return results, tangents

        probe = jax.custom_jvp(lambda *results: results)
        probe.defjvp(spy, symbolic_zeros=True)
        results, pushed = jax.jvp(
            lambda *some: probe(*fn(*self.put(some, args))), self.take(args), self.take(tangents)
        )
        varying = reached[0] if reached else Perturbed.at((), len(results))
        return list(results), tangents_of(results, varying, varying.take(pushed))

    def reach(self, fn: Callable[..., Any], args: Sequence[Any]) -> "Perturbed":
        """Which results of `fn` get a tangent. Only the shapes and dtypes of `args` count."""
        found: list[Perturbed] = []
        jax.eval_shape(lambda *xs: found.append(Perturbed.among(self.jvp(fn, xs, xs)[1])), *args)
        return found[0]


def is_real(x: Any) -> bool:
    """Whether `x` has a dtype that can carry a tangent."""
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def instantiated(tangent: Any) -> Array:
    return jnp.zeros(tangent.shape, tangent.dtype) if isinstance(tangent, SymbolicZero) else tangent


def tangents_of(
    results: Sequence[Array], varying: Perturbed, tangents: Iterable[Array]
) -> list[Any]:
    """A tangent for every result. A zero that JAX could not see through might later meet an inf."""
    zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results]
    return list(varying.put(tangents, zeros))


def spliced(
    primal: Function, derivative: Function, active: Sequence[int], varying: Sequence[int]
) -> Function:
    """`primal`, differentiated by `derivative`.

    `derivative` takes the arguments and then the tangents of those numbered in `active`. It
    returns the results and then the tangents of those numbered in `varying`.
    """

    def rule(args: Sequence[Array], tangents: Sequence[Array]) -> Any:
        both = derivative(*args, *tangents)
        count = len(both) - len(varying)
        results = list(map(jnp.asarray, both[:count]))
        return results, tangents_of(results, Perturbed.at(varying, count), both[count:])

    return _with_rule(primal, rule, active)


def with_jacobian(
    primal: Function, jacobian: Callable[..., Any], active: Sequence[int], varying: Sequence[int]
) -> Function:
    """`primal`, differentiated through the columns of its Jacobian.

    `jacobian` returns the results, and the tangents of those numbered in `varying` for each element
    of the arguments numbered in `active`. Forward mode can meet 0 * inf where reverse mode does
    not, so a Jacobian that is not finite is set aside, and `primal` is differentiated instead.
    """

    def rule(args: Sequence[Array], tangents: Sequence[Array]) -> Any:
        results, columns = jacobian(*args)
        moved, moving = Perturbed.at(active, len(args)), Perturbed.at(varying, len(results))
        stacks = [jnp.stack(rows, axis=-1) for rows in zip(*columns, strict=True)]

        def contract() -> tuple[Array, ...]:
            seed = jnp.concatenate([t.ravel() for t in tangents])
            return tuple(
                jnp.sum(s * jnp.broadcast_to(seed.astype(s.dtype), s.shape), -1) for s in stacks
            )

        def differentiate() -> tuple[Array, ...]:
            pushed = moved.jvp(primal, args, moved.put(tangents, args))[1]
            return tuple(map(instantiated, moving.take(pushed)))

        pushed = lax.cond(all_finite(stacks), contract, differentiate)
        return list(results), tangents_of(results, moving, pushed)

    return _with_rule(primal, rule, active)


def _with_rule(primal: Function, rule: Callable[..., Any], active: Sequence[int]) -> Function:
    def listed(*args: Array) -> list[Array]:
        return list(primal(*args))

    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moved = Perturbed.among(tangents)
        if moved == Perturbed.at(active, len(args)):
            return rule(args, moved.take(tangents))
        # The rule was derived for other arguments: JAX's own answer is the right one.
        return moved.jvp(listed, args, tangents)

    function = jax.custom_jvp(listed)
    function.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: function(*map(jnp.asarray, args))
