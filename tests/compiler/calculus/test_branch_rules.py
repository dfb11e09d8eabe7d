"""Each rule on branches is recorded by name, and keeps the value and the gradient."""

import jax.numpy as jnp
import pytest
from jax import lax
from support import check, noise, rules

w = jnp.where

CASES = [
    ("F1", lambda x, k: w(x > 0, jnp.sin(k * x), jnp.sin(k * x))),
    ("F2", lambda x, k: w(x > 0, jnp.sin(k * x), jnp.sin(k + x))),
    ("F3", lambda x, k: w(~(x > 0), k * x, jnp.cos(x))),
    ("C1", lambda x, k: w(x > 0, k + jnp.sin(x), k + x)),
    ("C2", lambda x, k: w(x > 0, x**3, jnp.exp(k * x))),
    ("C3", lambda x, k: x * w(k > 0, w(x > 0, k, 2.0), -k)),
    ("C4", lambda x, k: w(x > k, w(x > 0, k, x), w(x > 0, k, -x))),
    ("C4", lambda x, k: w(x > 0, w(x > 0, x, k), jnp.cos(x))),
    ("flatten", lambda x, k: lax.cond(k > 0, jnp.sin, lambda x: k * x, x)),
    ("flatten", lambda x, k: lax.switch((2 * k).astype(int), [jnp.sin, jnp.square, jnp.exp], x)),
    ("cancel", lambda x, k: jnp.log(k * k * jnp.exp(x)) + jnp.log(jnp.exp(x + k))),
    ("collect", lambda x, k: jnp.sin(x * x)),
]


@pytest.mark.parametrize(("rule", "f"), CASES, ids=[rule for rule, _ in CASES])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sweep
def test_rule(rule, f, seed):
    x, k = noise(seed, 6), (0.7, -0.4, 1.9)[seed]
    assert rule in rules(check(lambda x, k: jnp.sum(jnp.tanh(f(x, k))), x, k, argnums=(0, 1)))


def test_a_costly_branch_stays_a_branch_with_segments_inside():
    def f(x):
        return lax.cond(x[0] > 0, lambda: jnp.sum(jnp.sin(x) ** 2), lambda: jnp.sum(jnp.exp(x)))

    trace = check(f, noise(0, 5000))
    assert "lax.cond" in trace["code"]
    assert [segment["within"][:6] for segment in trace["segments"]] == ["branch", "branch"]
