"""Random loops over arrays, under random schedules, agree with XLA and stay in their buffers."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_programs import program
from jax import lax
from kernels import agrees, assert_same, between_guards, call_of, random_schedule, region_of
from support import noise, seeds

from workbench.compiler.backends.kernel.schedule import Chunking

SEEDS = seeds(0, 30)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_xla(seed):
    (f, args), (schedule, cut) = program(seed), random_schedule(seed)
    agrees(f, *args, rtol=1e-9, schedule=schedule, cut=cut)


def guarded(seed):
    f, args = program(seed)
    kernel = call_of(region_of(f, *args)[0], *random_schedule(seed)).kernel
    want = jax.tree.leaves(jax.jit(f)(*args))
    for at_end in (False, True):
        assert_same(between_guards(kernel, args, at_end), want, rtol=1e-9)


def test_no_access_is_outside_a_buffer():
    """In a process of its own, which a stray access would kill. Many indices are out of range."""
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    code = f"from {__name__} import guarded\nfor seed in range(30, 42): guarded(seed)"
    settings = {"PYTHONPATH": paths, "JAX_ENABLE_X64": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_arrays_that_branches_pass_through_swap_and_update(seed):
    rng = np.random.default_rng(seed)
    changes = [
        lambda x, y, k: x,
        lambda x, y, k: x,
        lambda x, y, k: y,
        lambda x, y, k: x.at[k].set(y[k + 1] + x[0]),
        lambda x, y, k: jnp.sin(x[::-1]) + y,
        lambda x, y, k: x * 0.5 + x[k],
        lambda x, y, k: lax.cond(k % 2 == 0, lambda: x, lambda: y.at[k].add(x[k])),
    ]
    arms = rng.integers(len(changes), size=(3, 3))

    def step(arrays, k):
        def arm(own):
            new = [changes[c](arrays[j], arrays[j - 1], k) for j, c in enumerate(own)]
            return new, new[0][k] + arrays[1][k]

        new, seen = lax.switch(k * k % 5 % 3, [partial(arm, own) for own in arms])
        return new, seen + arrays[seed % 3][3] * (seed % 2)

    def run(*arrays):
        return lax.scan(step, list(arrays), jnp.arange(40))

    agrees(run, *rng.normal(size=(3, 300)), schedule=random_schedule(seed)[0])


def test_a_batch_is_still_cut_when_an_outer_vmap_makes_gathers_of_its_rows():
    def delayed(history):
        def step(k, rows):
            row = lax.dynamic_index_in_dim(rows, k * k % 5, keepdims=False)
            return lax.dynamic_update_index_in_dim(rows, jnp.sin(row) + k, (k + 1) % 5, 0)

        return lax.fori_loop(0, 9, step, history)

    histories, cuts = jnp.asarray(noise(0, 2, 5, 19)), []
    region, _ = region_of(jax.vmap(delayed), histories)
    call = call_of(region, cut=lambda _, found: cuts.append(found.size) or Chunking(8, 8, True))
    assert cuts == [19]
    assert_same(jax.jit(call)(histories)[0], jax.vmap(delayed)(histories))
