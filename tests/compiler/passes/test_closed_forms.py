"""Rules C5 to C9, each against the loop that it replaces, however that is spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    assert_close,
    check,
    closed,
    config,
    fold,
    noise,
    reasons,
    repeat,
    rules,
    temp_bytes,
    total,
)

import workbench as wb

SEEDS = (2, 1)


def iterations_for(seed):
    return (2, 37, 64)[seed]


def rotation(p, x, v):
    v = v - 0.1 * (p[0] * x + 0.2 * p[1] * v) + 0.01
    return x + 0.1 * v, v


def as_array(p, n):
    return repeat(n, lambda s: jnp.array(rotation(p, s[0], s[1])), p[:2])


def as_dict(p, n):
    return repeat(
        n, lambda s: dict(zip("xv", rotation(p, **s), strict=True)), {"x": p[2], "v": 1.0}
    )


def fixed_ends(p, n):
    def step(u):
        return u.at[1:-1].add(0.1 * p[0] ** 2 * (u[2:] - 2 * u[1:-1] + u[:-2])).at[0].set(p[1])

    return repeat(n, step, jnp.arange(9.0))


def lyapunov(p, n):
    a = 0.3 * jnp.tanh(jnp.outer(p, p[::-1]))
    return repeat(n, lambda cov: a @ cov @ a.T + jnp.diag(p), jnp.eye(3))


def implicit_euler(p, n):
    a = jnp.eye(3) + 0.1 * jnp.outer(p, p)
    return repeat(n, lambda u: jnp.linalg.solve(a, u + 0.1), p)


AFFINE = {
    "scalar": lambda p, n: repeat(n, lambda x: jnp.tanh(p[0]) * x + p[1], p[2]),
    "elementwise": lambda p, n: repeat(n, lambda x: x + 0.1 * p**2 * (1 - x), p),
    "tuple": lambda p, n: repeat(n, lambda s: rotation(p, *s), (1.0, p[2])),
    "array": as_array,
    "dict": as_dict,
    "coupled lanes": lambda p, n: repeat(
        n, lambda s: (s[1], 0.5 * s[1] - 0.1 * p**2 * s[0]), (p, p * p)
    ),
    "stencil": lambda p, n: repeat(
        n, lambda u: u + 0.1 * p[0] * (jnp.roll(u, 1) - u), jnp.arange(12.0)
    ),
    "fixed ends": fixed_ends,
    "convolution": lambda p, n: repeat(
        n, lambda u: jnp.convolve(u, jnp.tanh(p) / 3, "same") + 1, jnp.arange(7.0)
    ),
    "matrix state": lyapunov,
    "implicit": implicit_euler,
    "running total": lambda p, n: repeat(
        n, lambda s: (0.9 * s[0] + p[0], s[1] + p[1] * s[0]), (1.0, 0.0)
    ),
    "batched starts": lambda p, n: jax.vmap(lambda x: repeat(n, lambda s: rotation(p, *s), (x, x)))(
        p
    ),
    "batched ratios": lambda p, n: jax.vmap(lambda k: as_array(k * p, n))(jnp.arange(5.0) / 5),
    "batched stencil": lambda p, n: jax.vmap(lambda k: fixed_ends(k * p, n))(jnp.arange(4.0) / 4),
    "nested": lambda p, n: repeat(
        3, lambda s: repeat(n, lambda s: rotation(p, *s), (s[1], s[0])), (1.0, p[2])
    ),
    "reversed": lambda p, n: fold(lambda x, _: 0.9 * x - p, p, jnp.zeros(n), reverse=True),
}


@pytest.mark.parametrize("name", AFFINE)
@pytest.mark.parametrize("seed", SEEDS[1:])
@pytest.mark.sweep
def test_c6_closes_affine_loops(name, seed):
    trace = check(
        lambda p: total(AFFINE[name](p, iterations_for(seed))), 0.7 * noise(seed, 3), close=True
    )
    assert closed(trace)
    assert {"C6", "F5"} <= rules(trace)


def test_an_elementwise_recurrence_builds_no_matrix():
    def f(a):
        return jnp.sum(repeat(500, lambda x: a * x + 1, a))

    a = jnp.linspace(0, 1, 5000)
    assert closed(check(f, a, close=True))
    assert temp_bytes(wb.grad(f, config=config(close=True)), a) < temp_bytes(jax.grad(f), a) / 2


FORCED = {
    "sum": lambda p, rows: lambda x, b: x + jnp.sin(p * b),
    "conditional sum": lambda p, rows: (
        lambda x, b: lax.cond(b[0] > 0, lambda: x - p * b, lambda: x)
    ),
    "decay": lambda p, rows: lambda x, b: jnp.tanh(p) * x + b * p[0],
    "matrix": lambda p, rows: lambda x, b: 0.2 * jnp.tanh(rows[:1].T * p) @ x + jnp.cos(b * p),
}


@pytest.mark.parametrize("name", FORCED)
@pytest.mark.parametrize("seed", SEEDS)
def test_c7_closes_forced_loops(name, seed):
    def f(p, rows):
        return total(fold(FORCED[name](p, rows), p, rows, reverse=seed == 1))

    trace = check(
        f,
        noise(seed, 3),
        noise(9, iterations_for(seed), 3),
        argnums=(0, 1),
        close=True,
        vectorise=True,
    )
    assert closed(trace)
    assert {"C7", "F5"} <= rules(trace)


VARYING = {
    "affine": lambda p: lambda x, a: jnp.tanh(a * p) * x + a,
    "product": lambda p: lambda x, a: x * (1 + 0.1 * a * p),
    "with zeros": lambda p: lambda x, a: (a > -1) * p * x / 3 + 1,
    "exponentials": lambda p: lambda x, a: x * jnp.exp(0.1 * (p[0] + p[1] * a)),
}


@pytest.mark.parametrize("name", VARYING)
@pytest.mark.parametrize("seed", SEEDS)
def test_c8_closes_varying_loops(name, seed):
    def f(p, rows):
        return total(fold(VARYING[name](p), p, rows, reverse=seed == 1))

    trace = check(f, noise(seed, 3), noise(9, iterations_for(seed), 3), argnums=(0, 1), close=True)
    assert closed(trace)
    assert "C8" in rules(trace)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", [lambda p, x: p[0] * x ** p[1], lambda p, x: jnp.sqrt(x) * p[0]])
def test_c9_closes_power_loops(step, seed):
    p = np.random.default_rng(seed).uniform(0.5, 1, 3)
    trace = check(lambda p: repeat(iterations_for(seed), lambda x: step(p, x), p[2]), p, close=True)
    assert closed(trace)
    assert "C9" in rules(trace)


@pytest.mark.parametrize("p", [[-0.9, 1.1], [0.9, -1.1], [0.9, 0.0]])
def test_c9_where_the_logarithm_is_undefined(p):
    assert "C9" in rules(
        check(lambda p: repeat(3, lambda x: p[0] * x**2, p[1]), np.array(p), close=True)
    )


@pytest.mark.parametrize("mode", ["tape", "tangents", "checkpoints"])
@pytest.mark.parametrize("seed", SEEDS)
def test_c5_differentiates_general_loops(mode, seed):
    def f(p, rows):
        def step(state, row):
            h, count = state
            return (jnp.tanh(p[0] * h[::-1] + row), count + (h[0] > 0)), (h * p[1], count)

        return total(lax.scan(step, (p[1:], 0), p[2] * rows, reverse=seed == 1))

    trace = check(f, noise(seed, 3), noise(9, iterations_for(seed), 2), mode=mode)
    assert "C5" in rules(trace)
    assert "takes the tanh of what depends on" in reasons(trace)


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_cotangent_that_is_not_finite_spoils_only_what_it_bears_on(weight):
    def f(p, weight):
        def step(_, s):
            return p[0] * s[0] + 1, 0.5 * s[1] + p[1] * s[0] + p[2]

        x, y = lax.fori_loop(0, 500, step, (1.0, 1.0))
        return weight * x + y

    args = jnp.array([0.9, 0.3, 0.2]), jnp.array(weight)
    got, expected = wb.grad(f, config=config(close=True))(*args), jax.grad(f)(*args)
    assert not np.isfinite(got[0])
    assert_close(got[1:], expected[1:])
