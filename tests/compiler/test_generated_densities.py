"""Random sums over bound data agree with JAX's sums over the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_densities import generate
from support import assert_no_worse, config, seeds

import workbench as wb

SEEDS = seeds(0, 25)
EAGER = config(summarise=True, distinct_rows=True)
COLUMNS = ("y", "t", "w", "close")


def run(f, *args):
    """The results, and the bytes of XLA's temporaries."""
    compiled = jax.jit(f).lower(*args).compile()
    return compiled(*args), compiled.memory_analysis().temp_size_in_bytes


def nudged(data, seed):
    """A rounding away in each row, which changes the results as much as JAX's own roundings do."""
    r = np.random.default_rng(seed)
    return data | {x: data[x] * (1 + r.integers(-1, 2, len(data[x])) / 2**52) for x in COLUMNS}


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_jax(seed):
    f, data, p = generate(seed)
    is_wide, is_mapped, is_inside = np.random.default_rng([seed, 2]).random(3) < [0.4, 0.3, 0.5]
    p = np.stack([p, -p, p / 1000]) if is_mapped else p

    def mapped(g):
        return (lambda p, *rest: jax.vmap(lambda q: g(q, *rest))(p)) if is_mapped else g

    plain = jax.jit(mapped(jax.value_and_grad(f)))
    with jax.enable_x64(bool(is_wide)):
        p, data = jax.tree.map(jnp.asarray, (p, data))
        bound = wb.bind(f, data=data)
        if is_inside:
            ours = jax.value_and_grad(wb.coarsen(bound, config=EAGER))
        else:
            ours = wb.value_and_grad(bound, config=EAGER)
        (got, memory), (theirs, their_memory) = run(mapped(ours), p), run(plain, p, data)
        # XLA rounds otherwise where the data are constants.
        folded = jax.jit(lambda p: plain(p, data))(p)
    assert memory <= 4 * their_memory + 2**17
    if is_wide:
        others = [plain(p, nudged(data, k)) for k in range(4)]
        exact, theirs = theirs, jax.tree.map(farthest, theirs, folded, *others)
    else:
        wide = jax.tree.map(lambda x: x.astype(float) if x.dtype == "float32" else x, (p, data))
        exact = plain(*wide)
        theirs = jax.tree.map(farthest, exact, theirs, folded)
    if all(np.isfinite(x).all() for x in jax.tree.leaves(theirs)):
        assert_no_worse(got, theirs, exact, floor=1e-10 if is_wide else 1e-5)


def farthest(x, *others):
    return max(others, key=lambda other: np.abs(other - x).max())
