"""Each rewrite of sums and products changes the code and keeps the result."""

from functools import reduce

import jax.numpy as jnp
import pytest
from jax import lax
from support import check, noise

import workbench as wb


def swinging(p, _):
    def step(_, s):
        return s[0] + 0.1 * s[1], s[1] - p[0] * jnp.sin(s[0])

    return lax.fori_loop(0, 70, step, (p[1], 0.0))[0]


CASES = {
    "factor_sum": lambda p, x: jnp.sum(jnp.sin(jnp.sum(p[0] - p[1] * x / 50, axis=1))),
    "sum_as_dot": lambda p, x: jnp.sum(jnp.sin(p[0] * jnp.sum(x, axis=0))),
    "dot_as_sum": lambda p, x: jnp.sum(jnp.sin(x[:, :2] @ p)),
    "sum_in_lanes": lambda p, x: (
        jnp.sum((p[0] - x[:199, :11]) ** 2) * jnp.sum(x * x) * jnp.sum(jnp.exp(p[1] * x))
    ),
}


@pytest.mark.parametrize("decision", CASES)
def test_switches(decision):
    args = noise(0, 2) / 2, noise(1, 200, 100)
    on, off = (check(CASES[decision], *args, **{decision: x}) for x in (True, False))
    assert (on["code"], on["scheduled_code"]) != (off["code"], off["scheduled_code"])


def test_what_the_tape_stores():
    args = noise(0, 2) / 2, 0.0
    codes = {
        check(swinging, *args, mode="tape", store=store)["code"]
        for store in ("all", "costly", "state")
    }
    assert len(codes) == 3


def test_a_long_formula_on_large_arrays_is_left_to_jax():
    def f(p, x):
        return jnp.sum(reduce(lambda x, k: jnp.tanh(p[0] * x + k / 90), range(90), x))

    def declined(size):
        settings = wb.Config(decisions={"reroll": False})
        trace = wb.explain(f, noise(0, 2), noise(1, size), config=settings).trace
        return {"long formula" in (x["declined"] or "") for x in trace["segments"]}

    assert (declined(5000), declined(50)) == ({True}, {False})
