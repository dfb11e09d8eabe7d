"""A loop that touches a little of large arrays is one kernel, and copies none of them."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from kernels import stored_by
from support import check, config, forward_value_and_grad, noise, total

import workbench as wb


def indices(seed, limit, count):
    return np.random.default_rng(seed).integers(0, limit, count)


def smoother(p, ys, seen, reverse=False):
    def step(state, row):
        (level, slope), (y, is_seen) = state, row
        new = jnp.where(is_seen, level + p[0] * jnp.tanh(y - level), level + slope)
        return (new, p[1] * (new - level)), (jnp.stack([new, slope]), new > 0)

    path, is_up = lax.scan(step, (0.0, 0.0), (ys, seen), reverse=reverse)[1]
    return jnp.var(jnp.where(is_up[:, None], path, 0))


def echo(p, sound, line):
    def step(state, x):
        line, k = state
        y = jnp.tanh(x + p[0] * line[k % len(line)] + p[1] * line[(k - 7) % len(line)] + line[3])
        return (line.at[k % len(line)].set(y), k + 1), y

    return total(lax.scan(step, (line, 0), sound)[1])


def factors(p, users, items, left, right):
    def step(state, row):
        (u, v), (a, b) = state, row
        miss = 1 - u[a] @ v[b]
        return (u.at[a].add(p[0] * miss * v[b]), v.at[b].add(p[1] * miss * u[a])), miss**2

    return jnp.mean(lax.scan(step, (left, right), (users, items))[1])


def terrain(p, columns, heights):
    """Its indices leave the arrays, and one window takes a first axis whole."""

    def step(x, _):
        k = (x * 9000).astype(int)
        rise = jnp.sum(columns[:, k]) + jnp.sum(jnp.take(heights, k + jnp.arange(3), mode="clip"))
        return jnp.sin(p[0] * x + p[1] * rise), x

    return total(lax.scan(step, 0.3, length=60)[1])


def wander(p, a, b):
    def step(state):
        k, x = state
        at = (abs(x) * 999).astype(int)
        return k + 1, jnp.sin(p[0] * x + a[at]) + p[1] * b[at + k]

    return lax.while_loop(lambda state: state[0] < 50, step, (0, 0.3))[1]


def programs(n):
    """Their arrays have about `n` elements."""
    rows = noise(0, n), noise(1, n) > -1
    pairs = indices(0, n // 4, 80), indices(1, 9, 80)
    return {
        "rows": (smoother, *rows),
        "reversed": (lambda *args: smoother(*args, reverse=True), *rows),
        "ring": (echo, noise(0, 70), noise(1, n)),
        "two tables": (factors, *pairs, noise(0, n // 4, 4) / 2, noise(1, n // 4, 4) / 2),
        "windows": (terrain, noise(0, 2, n), noise(1, n)),
        "while": (wander, noise(0, n), noise(1, n)),
    }


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "tape") for name in programs(36) if name != "while"]
    + [(name, "tangents") for name in ("reversed", "ring", "while")],
)
@pytest.mark.sweep
def test_the_gradient_is_jaxs(name, mode, rtol):
    f, *args = programs(5000)[name]
    how = {"mode": mode, "reference": forward_value_and_grad, "rtol": 20 * rtol}
    check(f, jnp.array([0.3, 0.2]), *args, **how)


@pytest.mark.parametrize("name", ["rows", "ring", "two tables", "windows"])
def test_no_iteration_copies_an_array(name):
    f, *args = programs(n := 50_000)[name]
    gradient = wb.grad(f, config=config(mode="tape", sum_in_lanes=False, postpone=False))
    assert 0 < stored_by(gradient, jnp.array([0.3, 0.2]), *args) < 20 * n
