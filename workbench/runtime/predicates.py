"""Predicates that stay scalar under `vmap`, and the gate that protects an untaken branch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap


@custom_vmap
def everywhere(flags: Array) -> Array:
    """Whether `flags` holds for every element, in every member of every enclosing `vmap`.

    A `cond` on a batched predicate runs both branches. On this one it still runs only one.
    """
    return jnp.all(flags)


@everywhere.def_vmap
def _everywhere_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return everywhere(flags), False


def gate(taken: Array, x: Array) -> Array:
    """`x`, with no derivative where `taken` is false: not even the NaN of 0 * inf."""
    return jnp.where(taken, x, lax.stop_gradient(x))


def fence(x: Array) -> Array:
    """`x`, which XLA then stores, as it does its cotangent, and does not compute again."""
    return jnp.divide(x, lax.optimization_barrier(jnp.ones((), x.dtype)))


def all_finite(tree: Any) -> Array:
    """Whether every number in `tree` is finite, in the sense of `everywhere`."""
    flags = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(tree)]
    return everywhere(jnp.stack(flags)) if flags else jnp.array(True)
