"""Choosing at run time between a faster form and the loop that it stands for."""

from collections.abc import Callable, Sequence
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from workbench import compat
from workbench.runtime.linear import linear_map
from workbench.runtime.predicates import all_finite
from workbench.runtime.tangents import Perturbed, instantiated, pulled_back, tangents_of


def guarded(
    trusted: Array,
    fast: Sequence[Array],
    by_loop: Callable[..., Sequence[Array]],
    operands: Sequence[Array],
) -> tuple[Array, ...]:
    """`fast` if it is `trusted`, or else `by_loop(*operands)`, which closes over nothing traced.

    A cotangent that is not finite also goes back through the loop. A matrix's zeros would spread
    it to variables that it has no bearing on.
    """

    def chosen(trusted: Array, fast: Sequence[Array], operands: Sequence[Array]) -> Any:
        return lax.cond(trusted, lambda: tuple(fast), lambda: tuple(by_loop(*operands)))

    @compat.own_source_lines()
    def jvp(args: Any, tangents: Any) -> Any:
        (trusted, _, operands), (_, of_fast, of_operands) = args, tangents
        results, moved = chosen(*args), Perturbed.among(of_operands)
        reached = moved.reach(by_loop, operands).flags
        moving = Perturbed(tuple(map(or_, reached, Perturbed.among(of_fast).flags)))
        count = sum(moving.flags)

        def differentiable(operands: Sequence[Array]) -> Callable[..., Any]:
            return lambda *some: moving.take(by_loop(*moved.put(some, operands)))

        def forward(known: Sequence[Array], given: Sequence[Array]) -> Any:
            loop, seeds = differentiable(known[1:]), moved.take(known[1:])
            return lax.cond(
                known[0],
                lambda: tuple(given[:count]),
                lambda: jax.jvp(loop, seeds, tuple(given[count:]))[1],
            )

        def backward(known: Sequence[Array], cts: Sequence[Array | None]) -> Any:
            loop, seeds = differentiable(known[1:]), moved.take(known[1:])
            is_fast = known[0] & all_finite(cts)
            slow = lax.cond(
                is_fast,
                lambda: tuple(map(jnp.zeros_like, seeds)),
                lambda: pulled_back(loop, seeds, cts),
            )
            kept = (ct if ct is None else lax.select(is_fast, ct, jnp.zeros_like(ct)) for ct in cts)
            return (*kept, *slow)

        given = [*map(instantiated, moving.take(of_fast)), *moved.take(of_operands)]
        pushed = linear_map(forward, backward, [trusted, *operands], given, moving.take(results))
        return results, tuple(tangents_of(results, moving, pushed))

    function = jax.custom_jvp(chosen)
    function.defjvp(jvp, symbolic_zeros=True)
    found: tuple[Array, ...] = function(*jax.tree.map(jnp.asarray, (trusted, fast, operands)))
    return found
