"""Random chains, tables, stencils and filters agree with JAX, under the rules that are for them."""

import random

import jax
import jax.numpy as jnp
import pytest
from random_models import MAKERS
from support import assert_close, assert_no_worse, config, rules, seeds

import workbench as wb

SEEDS = seeds(0, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_agrees_with_jax(make, seed):
    r = random.Random(f"{make.__name__} {seed}")
    f, p = make(r)
    others = {
        "mode": r.choice(["tape", "tape", "blocks"]),
        "store": r.choice(["all", "costly", "state"]),
        "scalars": r.random() < 0.4,
        "kernel": r.random() < 0.7,
        "kernel_unroll": r.choice([1, 4, 16]),
        "kernel_lanes": r.choice(["batch", "rows", "whole"]),
    }
    settings = config(**others | MAKERS[make][0])
    print(settings)
    exact = jax.jit(jax.value_and_grad(f))(p := jax.tree.map(jnp.asarray, p))
    if seed % 3 == 1:
        with jax.enable_x64(False):
            p = jax.tree.map(lambda x: jnp.asarray(x, "float32"), p)
            got = jax.jit(jax.value_and_grad(wb.coarsen(f, config=settings)))(p)
            assert_no_worse(got, jax.jit(jax.value_and_grad(f))(p), exact)
    else:
        assert_close(wb.value_and_grad(f, config=settings)(p), exact, 1e-8)


@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_reaches_its_rules(make):
    decisions, wanted = MAKERS[make]
    for seed in range(2):
        f, p = make(random.Random(f"{make.__name__} {seed}"))
        if not (wanted := wanted - rules(wb.explain(f, p, config=config(**decisions)).trace)):
            break
    assert not wanted
