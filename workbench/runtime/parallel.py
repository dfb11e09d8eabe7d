"""The states of a recurrence that is linear in a semiring, by an associative scan.

Each iteration is a matrix, and products of matrices can be taken in any grouping. The states are
checked against the step itself, and come from the plain loop if they fail. Their tangents follow an
affine recurrence in the step's own Jacobians, so that ties and custom rules are as in the loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from workbench.runtime.predicates import everywhere
from workbench.runtime.tangents import Perturbed, instantiated

#: From a state, whose last axis is that of the matrices, then the rows and the shared values.
Step = Callable[..., Array]

_SUMS: dict[str, Any] = {"log": jax.nn.logsumexp, "max": jnp.max}
#: The rounding that a state may be off by, in units of its last place.
_SLACK = 32


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[..., None, :], -1)


def _matrices(columns: Callable[[Array], Array], basis: Array, like: Array) -> Array:
    return jax.vmap(lambda unit: columns(jnp.broadcast_to(unit, like.shape)), out_axes=-1)(basis)


def _jacobians(every: Callable[[Array], Array], states: Array) -> Array:
    basis = jnp.eye(states.shape[-1], dtype=states.dtype)
    return _matrices(lambda unit: jax.jvp(every, (states,), (unit,))[1], basis, states)


def _affine(matrices: Array, offsets: Array, init: Array) -> tuple[Array, Array]:
    """The state after each iteration, and whether every product was finite."""

    def then(first: Any, second: Any) -> Any:
        product = jnp.sum(second[0][..., None] * first[0][..., None, :, :], -2)
        return product, _times(second[0], first[1]) + second[1]

    products, sums = lax.associative_scan(then, (matrices, offsets))
    return _times(products, init[None]) + sums, jnp.isfinite(products)


def _tropical(total: Any, matrices: Array, init: Array) -> Array:
    def then(first: Array, second: Array) -> Array:
        product: Array = total(second[..., None] + first[..., None, :, :], -2)
        return product

    states: Array = total(lax.associative_scan(then, matrices) + init[None, ..., None, :], -1)
    return states


def _before(init: Array, after: Array) -> Array:
    return jnp.concatenate([init[None], after[:-1]])


def states_after(
    step: Step,
    semiring: str,
    length: int,
    init: Array,
    rows: Sequence[Array],
    shared: Sequence[Array],
) -> Array:
    """The state after each iteration, in the "affine", the "log" or the "max" semiring."""
    count = len(rows)
    axes = (0, *[0] * count, *[None] * len(shared))
    every = jax.vmap(step, axes, axis_size=length)

    @jax.custom_jvp
    def run(init: Array, *others: Array) -> tuple[Array, Array]:
        def steps(states: Array) -> Array:
            return every(states, *others)

        zeros = jnp.zeros((length, *init.shape), init.dtype)
        if semiring == "affine":
            after, finite = _affine(_jacobians(steps, zeros), steps(zeros), init)
        else:
            basis = jnp.log(jnp.eye(init.shape[-1], dtype=init.dtype))
            after = _tropical(_SUMS[semiring], _matrices(steps, basis, zeros), init)
            finite = jnp.array(True)
        again = steps(before := _before(init, after))
        sizes = jnp.nan_to_num(jnp.maximum(abs(before), abs(again)), posinf=0) + (
            semiring != "affine"
        )
        allowed = _SLACK * jnp.finfo(init.dtype).eps * sizes.max(-1, keepdims=True)
        is_sound = everywhere(
            ((again == after) | (abs(again - after) <= allowed)).all() & finite.all()
        )

        def iteration(state: Array, own: Sequence[Array]) -> tuple[Array, Array]:
            return (step(state, *own, *others[count:]),) * 2

        def by_loop() -> Array:
            return lax.scan(iteration, init, others[:count], length=length)[1]

        return lax.cond(is_sound, lambda: after, by_loop), is_sound

    @partial(run.defjvp, symbolic_zeros=True)
    def _(args: Sequence[Array], tangents: Sequence[Any]) -> Any:
        (init, *others), (after, is_sound) = args, run(*args)
        before, start = _before(init, after), instantiated(tangents[0])
        matrices = _jacobians(lambda states: every(states, *others), before)
        offsets = jnp.zeros_like(after)
        if any((moved := Perturbed.among(tangents[1:])).flags):
            pushed = moved.jvp(lambda *xs: [every(before, *xs)], others, tangents[1:])[1]
            offsets = instantiated(pushed[0])

        def iteration(state: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
            return (_times(own[0], state) + own[1],) * 2

        found = lax.cond(
            is_sound,
            lambda: _affine(matrices, offsets, start)[0],
            lambda: lax.scan(iteration, start, (matrices, offsets))[1],
        )
        return (after, is_sound), (found, SymbolicZero(jax.typeof(is_sound).to_tangent_aval()))

    return run(init, *rows, *shared)[0]
