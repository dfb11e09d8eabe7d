"""Untaken branches, stable forms, kinks and ties, in float32 and float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_gives, check, config, rules

import workbench as wb

UNTAKEN = {
    "sqrt": (lambda x: jnp.where(x > 0, jnp.sqrt(x), x), [-1.0, 0.0, 4.0], 1, [1, 1, 0.25]),
    "overflow": (lambda x: jnp.where(x > 0, x, jnp.exp(x * x)), [0.0, 900.0], 901, [0, 1]),
    "tested in its arm": (
        lambda x: jnp.where(jnp.log(x) > 0, jnp.log(x), 0),
        [0.0, math.e],
        1,
        [0, 1 / math.e],
    ),
    "nested": (
        lambda x: jnp.where(x > -2, jnp.where(x > 0, jnp.sqrt(x), 1), 1 / (x + 1)),
        [-3.0, -1.0, 4.0],
        2.5,
        [-0.25, 0, 0.25],
    ),
    "shared": (
        lambda x: jnp.where(x > 0, jnp.sqrt(x), 0) + jnp.where(x > 0, 3 * jnp.sqrt(x), x),
        [0.0, 4.0],
        8,
        [1, 1],
    ),
    "scalar in the arm": (lambda x: jnp.where(x > 5, jnp.sqrt(x[0]) * x, x), [0.0, 4.0], 4, [1, 1]),
    "missing data": (
        lambda x: jnp.where(jnp.array([True, False]), (x - jnp.array([1, jnp.nan])) ** 2, 0),
        [3.0, 3.0],
        4,
        [4, 0],
    ),
    "unit vectors": (
        lambda v: jnp.where((r := jnp.linalg.norm(v, axis=1))[:, None] > 0, v / r[:, None], 0),
        [[0.0, 0.0], [3.0, 4.0]],
        1.4,
        [[0, 0], [0.032, -0.024]],
    ),
    "invariant of a loop": (
        lambda x: lax.scan(
            lambda s, t: (s + jnp.where(t > 9, jnp.sqrt(x), x), None), 0.0, jnp.arange(3)
        )[0],
        0.0,
        0,
        3,
    ),
    "vectorised cond": (
        lambda x: lax.map(lambda v: lax.cond(v[0] > 0, jnp.linalg.norm, jnp.sum, v), x),
        [[0.0, 0.0], [3.0, 4.0]],
        5,
        [[1, 1], [0.6, 0.8]],
    ),
}


@pytest.mark.parametrize("name", UNTAKEN)
@pytest.mark.parametrize("limit", [1, 1000])
def test_an_untaken_branch_adds_no_nan(name, limit, rtol):
    f, x, value, gradient = UNTAKEN[name]
    settings = wb.Config(strict=True, segment_limit=limit)
    assert_gives(lambda x: jnp.sum(f(x)), x, value, gradient, rtol, settings)


@pytest.mark.parametrize("limit", [1, 4, 1000])
def test_the_double_where_idiom_stays_safe(limit, rtol):
    def f(x):
        return jnp.sum(jnp.sqrt(jnp.where(x > 1, x * x, 0) + jnp.where(x < -1, -x, 0)))

    check(
        f,
        jnp.array([0.5, 2.0, -3.0]),
        rtol=rtol,
        settings=wb.Config(strict=True, segment_limit=limit),
    )


def test_a_flattened_cond_is_safe_in_second_derivatives(rtol):
    def f(x):
        return lax.cond(x > 0, jnp.sqrt, lambda x: x**3, x)

    assert jax.grad(wb.grad(f, config=config()))(-1.0) == -6


STABLE = {
    "softplus": (
        lambda x: jnp.log(1 + jnp.exp(x)),
        [900.0, -60.0, 0.0],
        [900, math.exp(-60), math.log(2)],
        [1, math.exp(-60), 0.5],
    ),
    "log1p": (lambda x: jnp.log(1 + x), [1e-20], [1e-20], [1]),
    "expm1": (lambda x: 1 - jnp.exp(x), [1e-20, -60.0], [-1e-20, 1], [-1, -math.exp(-60)]),
    "sigmoid": (
        lambda x: 2 / (1 + jnp.exp(-x)),
        [-900.0, 60.0, 0.0],
        [0, 2, 1],
        [0, 2 * math.exp(-60), 0.5],
    ),
    "log-sigmoid": (lambda x: jnp.log(jax.nn.sigmoid(x)), [-900.0], [-900], [1]),
    "log-cosigmoid": (lambda x: jnp.log(1 - 1 / (1 + jnp.exp(-x))), [900.0], [-900], [-1]),
    "logsumexp": (
        lambda x: jnp.log(jnp.sum(jnp.exp(jnp.stack([x, x])))),
        [900.0, -900.0],
        [900 + math.log(2), -900 + math.log(2)],
        [1, 1],
    ),
    "logaddexp": (
        lambda x: jnp.log(jnp.exp(x) + jnp.exp(2 * x)),
        [900.0, -900.0, 0.0],
        [1800, -900, math.log(2)],
        [2, 1, 1.5],
    ),
    "squared-norm": (lambda x: jnp.linalg.norm(jnp.stack([x, x])) ** 2, [0.0, 2.0], [0, 8], [0, 8]),
}


@pytest.mark.parametrize("name", STABLE)
@pytest.mark.sweep
def test_stable_forms_give_the_right_number(name, rtol):
    f, points, values, slopes = STABLE[name]
    got = jax.vmap(wb.value_and_grad(f, config=config()))(jnp.array(points))
    np.testing.assert_allclose(got, [values, slopes], rtol=rtol)
    assert name in rules(check(f, 0.3, rtol=rtol))
    np.testing.assert_allclose(jax.grad(wb.grad(f))(0.0), jax.grad(jax.grad(f))(1e-15), atol=rtol)
    assert name not in rules(check(f, 0.3, rtol=rtol, stable_form=False))


def test_kinks_and_ties_follow_jax(rtol):
    def f(x):
        running = lax.scan(lambda m, v: (jnp.maximum(m, v), None), x[0], x[1:4] * 0)[0]
        kinks = jnp.maximum(x[0], 0) + jnp.minimum(x[1], x[0]) + jnp.abs(x[2]) + jax.nn.relu(x[3])
        steps = jnp.sign(x[0]) * x[1] + jnp.floor(x[4]) * x[5] + jnp.heaviside(x[0], 0.5) * x[4]
        return running + kinks + steps + jnp.clip(x[4], -2, 2) + jnp.max(x[4:]) + x[0] ** x[4]

    check(f, jnp.array([0.0, 0.0, 0.0, 0.0, 2.0, 2.0]), rtol=rtol)


def test_roots_of_negative_numbers_are_not_rearranged(rtol):
    def f(x):
        return jnp.sqrt(x[0] * x[1]) + jnp.sqrt(x[0] ** 2) + jnp.cbrt(x[1]) + (x[1] ** 2) ** 1.5

    check(f, jnp.array([-1.5, -2.0]), rtol=rtol)
