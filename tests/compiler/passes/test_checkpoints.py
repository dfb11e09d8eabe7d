"""Reverse mode from a stack of states, against the same loop unrolled in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from workbench import runtime as rt

COUNTS = np.array([0, 1, 2, 3, 4, 8, 9, 10, 17, 18, 26, 27])


def advanced(w, x, total):
    return jnp.sin(w * x) + 0.7 * x, total + x * x


def unrolled(w, x, count):
    total = 0.0
    for k in range(COUNTS.max()):
        x, total = (
            jnp.where(k < count, *own)
            for own in zip(advanced(w, x, total), (x, total), strict=True)
        )
    return x + total


@pytest.mark.parametrize("stores_forward", [False, True])
@pytest.mark.parametrize(("levels", "radix"), [(1, 27), (2, 9), (2, 6), (3, 3), (5, 2), (4, 9)])
@pytest.mark.sweep
def test_every_trip_count_alone_and_in_a_batch(levels, radix, stores_forward):
    def step(shared, state, _):
        (w, count), (_, k, x, total) = shared, state
        return (k + 1 < count, k + 1, *advanced(w, x, total)), ()

    def looped(w, x, count):
        (*_, x, total), () = rt.checkpointed(
            step,
            (w, count),
            (count > 0, 0, x, 0.0),
            (),
            length=None,
            levels=levels,
            radix=radix,
            bound=27,
            passive=(3,),
            stores_forward=stores_forward,
        )
        return x + total

    ours, theirs = (jax.value_and_grad(f, (0, 1)) for f in (looped, unrolled))
    want = jax.jit(jax.vmap(theirs, (None, None, 0)))(0.9, 0.4, COUNTS)
    assert_close(jax.jit(jax.vmap(ours, (None, None, 0)))(0.9, 0.4, COUNTS), want)
    assert_close(jax.lax.map(lambda count: ours(0.9, 0.4, count), COUNTS), want)
