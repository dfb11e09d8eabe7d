"""Random sums over bound data agree with JAX's sums over the rows."""

import os

import jax
import jax.numpy as jnp
import pytest
from random_densities import generate
from support import assert_close, assert_no_worse, config

import workbench as wb

#: For a longer search, set WORKBENCH_SEEDS to a range such as 100:2000.
SEEDS = range(*map(int, os.environ.get("WORKBENCH_SEEDS", "0:18").split(":")))
EAGER = config(summarise=True, distinct_rows=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_jax(seed):
    f, data, p = generate(seed)
    plain = jax.jit(jax.value_and_grad(f))
    if seed % 3 != 1:
        got = wb.value_and_grad(wb.bind(f, data=data), config=EAGER)(p)
        assert_close(got, plain(p, data), 1e-10)
        return
    with jax.enable_x64(False):
        p, data = jax.tree.map(jnp.asarray, (p, data))
        got = jax.jit(jax.value_and_grad(wb.coarsen(wb.bind(f, data=data), config=EAGER)))(p)
        theirs = plain(p, data)
    wide = jax.tree.map(lambda x: x.astype(float) if x.dtype == "float32" else x, (p, data))
    assert_no_worse(got, theirs, plain(*wide), floor=1e-5)
