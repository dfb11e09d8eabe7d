"""Random draws in a loop are JAX's own numbers, however they are rearranged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from support import assert_close, check, config, reasons, rules, total

import workbench as wb


def diffusion(p, key, shape=(), reverse=False):
    def step(state, _):
        x, key = state
        key, own = random.split(key)
        return (jnp.sin(p[0] * x) + p[1] * random.normal(own, shape), key), x

    (x, key), path = lax.scan(step, (jnp.zeros(shape), key), length=40, reverse=reverse)
    return total((x, path)) + p[0] * random.uniform(key)


def policy(p, key):
    def step(state, row):
        x, key = state
        keys = random.split(random.fold_in(key, row), 3)
        push = random.bernoulli(keys[1], jax.nn.sigmoid(x)) - random.uniform(keys[2], (2,))
        return (p[0] * x + p[1] * push, keys[0]), keys[1]

    (x, _), keys = lax.scan(step, (jnp.ones(2), key), jnp.arange(30))
    return total(x) * random.normal(keys[7])


def substeps(p, key):
    def step(state, _):
        x, key = state
        key, own = random.split(key)
        return (jnp.tanh(p[0] * x) + p[1] * random.normal(own), key), None

    def observed(state, _):
        state = lax.scan(step, state, length=4)[0]
        return state, state[0]

    return total(lax.scan(observed, (0.1, key), length=9)[1])


def payoff(p, key):
    def body(_, state):
        mean, key = state
        key, own = random.split(key)
        return mean + jnp.maximum(jnp.exp(p[0] + p[1] * random.normal(own)) - 1, 0), key

    return lax.fori_loop(0, 3000, body, (0.0, key))[0]


P = np.array([0.6, 0.3])
PROGRAMS = {
    "scalar": diffusion,
    "vector, reversed": lambda p, key: diffusion(p, key, (3,), reverse=True),
    "batch": lambda p, key: jnp.sum(jax.vmap(diffusion, (None, 0))(p, random.split(key, 5))),
    "policy": policy,
    "nest": substeps,
}


@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_a_carried_key_is_split_first(name, make_key):
    assert "keys" in rules(check(PROGRAMS[name], P, make_key(3)))


def test_in_either_precision(rtol):
    check(diffusion, P, random.key(1), rtol=rtol)


def test_a_sum_of_draws_needs_no_loop_but_that_of_its_keys():
    assert check(payoff, P, random.key(0), vectorise=True)["loops"][0]["closed"]


def test_a_key_that_depends_on_the_state_stays():
    def f(p, key):
        def step(state, _):
            x, key = state
            key = random.fold_in(key, (x > 0).astype(int))
            return (p[0] * x + p[1] * random.normal(key), key), x

        return total(lax.scan(step, (0.1, key), length=30)[1])

    assert "keys" not in rules(check(f, P, random.key(0)))


def test_keys_that_would_fill_memory_stay():
    def f(p, key):
        def step(state, _):
            x, key = state
            keys = random.split(key, 1001)
            return (jnp.sin(p * x + jax.vmap(random.normal)(keys[1:])), keys[0]), None

        return jnp.sum(lax.scan(step, (jnp.zeros(1000), key), length=100_000)[0][0])

    assert "its keys would take 764 MiB" in reasons(wb.explain(f, 0.5, random.key(0)).trace)


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_a_hash_that_is_written_out_gives_every_bit(is_partitionable):
    def f(p, key):
        def step(state, k):
            x, key = state
            key, own = random.split(random.fold_in(key, k))
            sizes = zip(("uint8", "uint32", "uint64"), ((5,), (), (2, 3)), strict=True)
            return (jnp.sin(p * x), key), [random.bits(own, shape, dtype) for dtype, shape in sizes]

        (x, _), bits = lax.scan(step, (1.0, key), jnp.arange(9))
        return x, bits

    settings = config(keys_first=False, postpone=False, precompute=False)
    with jax.threefry_partitionable(is_partitionable):
        ours = jax.jit(wb.value_and_grad(f, has_aux=True, config=settings))
        assert "threefry" not in ours.lower(0.9, random.key(5)).as_text()
        got, want = ours(0.9, random.key(5))[0], f(0.9, random.key(5))
    assert_close(got[0], want[0])
    jax.tree.map(np.testing.assert_array_equal, got[1], want[1])
