"""Other forms of products give the same numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, check, config, noise, operations, rules

import workbench as wb
from workbench.tuning.problem import Problem


def gated(weights, xs, reverse=False):
    a, b, c = weights

    def cell(h, x):
        both = jnp.concatenate([h, jnp.sin(x)], -1)
        keep, reset = jax.nn.sigmoid(both @ a), jax.nn.sigmoid(both @ b)
        h = keep * h + (1 - keep) * jnp.tanh(jnp.concatenate([x, reset * h], -1) @ c)
        return h, h * x

    return jnp.sum(jnp.sin(lax.scan(cell, xs[0], xs, reverse=reverse)[1]))


def forced(weights, inputs):
    """A plant with its state in columns, and a control that enters through a matrix."""
    a, b, c = (w[:6] for w in weights)

    def step(x, u):
        return jnp.tanh(a @ x + b @ u.T) * jnp.cos(c @ x), None

    return jnp.sum(lax.scan(step, inputs[0].T, inputs)[0] ** 2)


@pytest.mark.parametrize(
    ("f", "rtol"),
    [(gated, False), (partial(gated, reverse=True), True), (forced, True)],
    indirect=["rtol"],
)
@pytest.mark.sweep
def test_products_move_out_of_a_loop(f, rtol):
    args = jax.tree.map(jnp.asarray, (list(noise(0, 3, 12, 6) / 3), noise(1, 9, 64, 6)))
    moved = {"products_before": True, "write_out_algebra": False}
    how = {"argnums": (0, 1), "rtol": rtol, "mode": "tape", "store": "all", **moved}
    assert "early-product" in rules(check(f, *args, **how))
    trace = check(f, *args, **how, kernel=False)
    assert "early-product" in rules(trace)
    derived = jax.value_and_grad(f, (0, 1))
    assert_close(wb.jit(derived, config=config(**moved))(*args), derived(*args), rtol)


def test_repeated_layers_are_twins_unless_one_is_pinned():
    def f(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    args = list(noise(0, 3, 20, 20)), noise(1, 30, 20)

    def twins(**pinned):
        problem = Problem(f, args, None, wb.Config(decisions=pinned))
        sites = problem.build({}).sites
        return {key: site.twins for key, site in sites.items() if key.startswith("dot_form")}

    first, *others = keys = tuple(twins())
    assert len(keys) == 3 and set(twins().values()) == {keys}
    assert twins(**{first: "transposed"})[others[0]] == tuple(others)


@pytest.mark.parametrize(("out", "axes"), [("abik", (0,)), ("kaib", (1, 3)), ("ibka", (1,))])
def test_a_sum_over_a_stack_of_products_is_one_product(out, axes):
    def f(x, y):
        return jnp.sum(jnp.sin(jnp.sum(jnp.einsum(f"iajb,bkja->{out}", x, y), axes)))

    args = noise(0, 12, 11, 5, 10), noise(1, 10, 13, 5, 11)
    trace = check(f, *args, argnums=(0, 1))
    assert "sum-as-dot" in rules(trace)
    assert [op.kind for op in operations(f, *args)].count("dot") == 1
