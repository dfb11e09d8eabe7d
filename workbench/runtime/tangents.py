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

from workbench import compat
from workbench.runtime.linear import linear_map
from workbench.runtime.predicates import all_finite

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

    @classmethod
    def given(cls, cotangents: Iterable[Array | None]) -> "Perturbed":
        return cls(tuple(ct is not None for ct in cotangents))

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

    def sources(self, fn: Callable[..., Any], args: Sequence[Any]) -> "Perturbed":
        """Which of `args` get a cotangent from these results of `fn`: the reverse of `reach`."""
        found = [Perturbed.at((), len(args))]

        def spy(_: None, cts: Any) -> Any:
            found.append(Perturbed.among(cts))
            return tuple(map(instantiated, cts))

        probe = jax.custom_vjp(lambda *xs: xs)
        probe.defvjp(lambda *xs: (tuple(x.value for x in xs), None), spy, symbolic_zeros=True)

        def there_and_back(*xs: Array) -> None:
            results, pull = jax.vjp(lambda *xs: self.take(fn(*probe(*xs))), *xs)
            pull(results)

        jax.eval_shape(there_and_back, *args)
        return found[-1]


def pulled_back(
    fn: Callable[..., Any], args: Sequence[Array], cts: Sequence[Array | None]
) -> tuple[Array, ...]:
    """The cotangents of `args`, from those results of `fn` whose cotangent is not None."""
    given = Perturbed.given(cts)
    return tuple(jax.vjp(lambda *xs: given.take(fn(*xs)), *args)[1](given.take(cts)))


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
        count = len(args)
        moved, moving = Perturbed.at(active, count), Perturbed.at(varying, len(results))

        def differentiable(args: Sequence[Array]) -> Callable[..., Any]:
            return lambda *some: moving.take(primal(*moved.put(some, args)))

        def forward(known: Sequence[Array], tangents: Sequence[Array]) -> Any:
            args, stacks = known[:count], known[count:]
            seed = jnp.concatenate([t.ravel() for t in tangents])
            return lax.cond(
                all_finite(stacks),
                lambda: tuple(jnp.sum(s * _spread(seed, s, -1), -1) for s in stacks),
                lambda: jax.jvp(differentiable(args), moved.take(args), tuple(tangents))[1],
            )

        def backward(known: Sequence[Array], cts: Sequence[Array | None]) -> Any:
            args, given = known[:count], Perturbed.given(cts)
            stacks, seeds = given.take(known[count:]), moved.take(args)

            def contract() -> tuple[Array, ...]:
                weighted = (
                    s * _spread(ct, s, 0) for s, ct in zip(stacks, given.take(cts), strict=True)
                )
                total = sum(jnp.sum(w, tuple(range(w.ndim - 1))) for w in weighted)
                parts = jnp.split(total, np.cumsum([x.size for x in seeds[:-1]], dtype=int))
                return tuple(
                    p.reshape(x.shape).astype(x.dtype) for p, x in zip(parts, seeds, strict=True)
                )

            # A cotangent of NaN would spoil, through a zero, a derivative that it has no bearing
            # on. A tangent that has underflowed would still count beside a huge cotangent.
            magnified = [x * (float(jnp.finfo(x.dtype).max) ** 0.6) for x in given.take(cts)]
            is_finite = all_finite((stacks, magnified))
            return lax.cond(
                is_finite, contract, lambda: pulled_back(differentiable(args), seeds, cts)
            )

        stacks = [jnp.stack(rows, axis=-1) for rows in zip(*columns, strict=True)]
        pushed = linear_map(forward, backward, [*args, *stacks], tangents, moving.take(results))
        return list(results), tangents_of(results, moving, pushed)

    return _with_rule(primal, rule, active)


def _spread(x: Array, like: Array, end: int) -> Array:
    """`x` broadcast to `like`, in which its axes come first (0) or last (-1)."""
    first = 0 if end == 0 else like.ndim - x.ndim
    return lax.broadcast_in_dim(x.astype(like.dtype), like.shape, range(first, first + x.ndim))


def _with_rule(primal: Function, rule: Callable[..., Any], active: Sequence[int]) -> Function:
    def listed(*args: Array) -> list[Array]:
        return list(primal(*args))

    @compat.own_source_lines()
    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moved = Perturbed.among(tangents)
        if moved == Perturbed.at(active, len(args)):
            return rule(args, moved.take(tangents))
        # The rule was derived for other arguments: JAX's own answer is the right one.
        return moved.jvp(listed, args, tangents)

    function = jax.custom_jvp(listed)
    function.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: function(*map(jnp.asarray, args))
