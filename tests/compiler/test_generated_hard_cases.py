"""Random programs under random decisions, at hard values, are no further off than JAX is."""

import jax
import pytest
from support import seeds
from wild import assert_as_good_as_jax, generate

import workbench as wb

SEEDS = seeds(0, 24)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_is_as_good_as_jax(seed):
    wild, source, program, arrays, objects, config = generate(seed)
    argnums = wild.pick(0, 1, (0, 1), (0, 2), (0, 1, 2, 3))
    print(source, wild.dtype, wild.values, argnums, *arrays[:3], config, sep="\n")
    with jax.enable_x64(wild.dtype == "float64"):
        if seed % 4:
            got = wb.value_and_grad(program, argnums, config=config)(*arrays, *objects)
        else:
            coarse = wb.coarsen(program, config=config)
            got = jax.jit(jax.value_and_grad(lambda *xs: coarse(*xs, *objects), argnums))(*arrays)
    assert_as_good_as_jax(got, wild, program, arrays, objects, argnums)
    if seed % 32 == 0:
        jax.clear_caches()
