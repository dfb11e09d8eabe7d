"""Random programs under random decisions agree with JAX in value and gradient."""

import jax
import pytest
from generator import generate
from support import assert_close, forward_value_and_grad, seeds

import workbench as wb

SEEDS = seeds(20, 34)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_jax(seed):
    generator, source, program, args, config = generate(seed)
    print(source, config, sep="\n")
    argnums = generator.pick(0, 1, (0, 1), (0, 2), (0, 1, 2, 3))
    reference = forward_value_and_grad if generator.has_while else jax.value_and_grad
    want = jax.jit(reference(program, argnums))(*args)
    if seed % 4:
        got = wb.value_and_grad(program, argnums, config=config)(*args)
    else:
        got = jax.jit(jax.value_and_grad(wb.coarsen(program, config=config), argnums))(*args)
    assert_close(got, want)
    text = str(wb.explain(program, *args, argnums=argnums, config=config))
    assert text.startswith("program: ") and "ran out of budget" not in text
    jax.clear_caches()
