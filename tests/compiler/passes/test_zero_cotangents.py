"""What JAX does not differentiate must not be differentiated here either, not even times zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import stop_gradient
from support import assert_close, check, closed, config, forward_value_and_grad

import workbench as wb

MODES = ["tape", "tangents", "checkpoints"]


def test_truncated_backpropagation_is_kept():
    def f(a):
        return lax.fori_loop(
            0, 40, lambda i, s: jnp.where(i % 10 == 5, stop_gradient(s), s) + a, 0.0
        )

    assert wb.grad(f, config=config())(0.3) == pytest.approx(5)


@pytest.mark.parametrize("batched", [False, True])
def test_a_masked_stop_gradient_is_kept(batched):
    def one(a, mask):
        def step(_, s):
            return a * jnp.where(mask, s, stop_gradient(s)) + 1

        return lax.fori_loop(0, 5000, step, jnp.ones(mask.shape)).sum()

    def f(a, mask):
        return jax.vmap(one, (None, 0))(a, mask).sum() if batched else one(a, mask)

    mask = np.array([True, False, True])
    assert wb.grad(f, config=config(close=True))(0.9, mask) == pytest.approx(210)


def test_a_stop_gradient_that_crosses_lanes_is_no_gate():
    def f(a, mask):
        def step(_, s):
            return jnp.where(mask, a * jnp.where(mask, s, stop_gradient(s))[::-1] + 1, a * s)

        return lax.fori_loop(0, 50, step, jnp.ones(4)).sum()

    check(f, 0.9, np.array([True, True, True, False]), close=True)


def settling(a):
    """The state and its distance from the start, whose slope is infinite in the first iteration."""
    start = jnp.stack([a, 1.0])

    def step(x, _):
        return jnp.sin(x) * a, jnp.linalg.norm(x - start)

    x, distances = lax.scan(step, start, length=70)
    return x.sum(), distances


def first_apart(x):
    roots = [jnp.sqrt(x[k]) for k in range(40)]
    return sum(roots[1:]), roots[0]


def shifted(x):
    return jnp.sqrt(x[1:]).sum(), jnp.sqrt(x[:-1])


PAIRS = {
    **{mode: (settling, 0.7, {"mode": mode, "postpone": False}) for mode in MODES},
    "postponed": (settling, 0.7, {"postpone": True}),
    "rerolled": (first_apart, np.arange(40.0), {"reroll": True}),
    "neighbours": (shifted, np.arange(40.0), {}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_value_that_only_steers(name):
    pair, x, decisions = PAIRS[name]

    def f(x):
        value, other = pair(x)
        return value * jnp.any(other < 1) + stop_gradient(other).sum()

    check(f, x, **decisions)


@pytest.mark.parametrize("name", PAIRS)
def test_an_auxiliary_result(name):
    f, x, decisions = PAIRS[name]
    want = jax.value_and_grad(f, has_aux=True)(x)
    assert_close(wb.value_and_grad(f, has_aux=True, config=config(**decisions))(x), want)
    coarsened = wb.coarsen(f, config=config(**decisions))
    assert_close(jax.value_and_grad(coarsened, has_aux=True)(x), want)


def newton(a):
    """It ends on a step of exactly zero, where the slope of the step's length is not finite."""

    def step(state):
        x, _ = state
        new = (x + a / x) / 2
        return new, jnp.sqrt((new - x) ** 2)

    return lax.while_loop(lambda state: state[1] > 0, step, (a, 1.0))


@pytest.mark.parametrize("mode", ["tangents", "checkpoints"])
def test_the_residual_of_a_while_loop(mode):
    assert wb.grad(lambda a: newton(a)[0], config=config(mode=mode))(4.0) == pytest.approx(0.25)
    slope, _ = wb.grad(newton, has_aux=True, config=config(mode=mode))(4.0)
    assert slope == pytest.approx(0.25)


def test_a_carried_residual_does_not_stop_a_loop_from_closing():
    def f(rate):
        def step(state):
            new = state[0] - rate * (state[0] - 3)
            return new, jnp.abs(new - state[0])

        return lax.while_loop(lambda state: state[1] > 1e-3, step, (0.0, 1.0))[0]

    assert closed(check(f, 0.1, reference=forward_value_and_grad, close=True))


@pytest.mark.parametrize("mode", ["tangents", "checkpoints"])
def test_a_while_loop_with_no_iterations_adds_nothing(mode):
    def f(x):
        return lax.while_loop(lambda y: y > 1, lambda y: jnp.sin(y) * jnp.sqrt(x), 2 * x)

    assert wb.grad(f, config=config(mode=mode))(-1.0) == 2
