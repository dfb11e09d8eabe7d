"""In float32, a rewrite is no further from the float64 answer than ten times JAX's own distance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_no_worse, config, fold, noise, operations, repeat, rules

import workbench as wb
from workbench.compiler.ir.nodes import Loop


def no_worse(f, *args, needs, **decisions):
    args = [np.asarray(x, np.float32) for x in args]
    settings = config(**{"hoist_sums": True, "close": True} | decisions)
    exact = jax.value_and_grad(f)(*(x.astype(float) for x in args))
    with jax.enable_x64(False):
        ours = wb.value_and_grad(f, config=settings)(*args)
        assert_no_worse(ours, jax.value_and_grad(f)(*args), exact)
        assert needs <= rules(wb.explain(f, *args, config=settings).trace)


def descent(rate, x, y, w):
    w = repeat(500, lambda w: w - rate * x.T @ (x @ w - y) / len(y), w)
    return jnp.mean((x @ w - y) ** 2)


def line(rate, x, y, w):
    def step(state):
        miss = state[0] * x[:, 0] + state[1] - y
        return state[0] - rate * jnp.mean(miss * x[:, 0]), state[1] - rate * jnp.mean(miss)

    slope, height = repeat(500, step, tuple(w))
    return jnp.mean((slope * x[:, 0] + height - y) ** 2)


T = np.linspace(1, 10, 400)


@pytest.mark.parametrize(
    ("f", "x", "y"),
    [
        (descent, np.vander(T, 7), np.sin(T)),
        (descent, noise(0, 400, 3) * [1e-3, 1, 1e3], np.sin(T)),
        (line, np.vander(T + 2000, 2), T + np.sin(T) / 99),
    ],
)
@pytest.mark.parametrize("hoists", [False, True])
@pytest.mark.sweep
def test_a_gram_matrix_does_not_square_the_condition_number(f, x, y, hoists):
    rate = len(y) / np.linalg.norm(x, 2) ** 2
    start = np.linalg.lstsq(x, y)[0]

    def misfit(scale, *data):
        """At the optimum the slope is all rounding, so it is judged beside the value."""
        return scale * f(scale * float(rate), *data)

    no_worse(misfit, 1.0, x, y, start, needs={"C6"}, hoist_sums=hoists)


@pytest.mark.parametrize("scale", [1e19, 1e-20])
def test_a_gram_matrix_may_leave_the_range_of_its_data(scale):
    def f(w, x, rates):
        def step(w):
            return w - x.T @ (x @ w * rates[0]) * rates[1]

        return jnp.sum(repeat(9, step, w))

    def g(w, x, rates):
        return jnp.sum(repeat(9, lambda w: w - jnp.tanh(x.T @ (x @ w) * rates[0]) * rates[1], w))

    x = scale * noise(0, 400, 2)
    no_worse(f, [1, 2], x, [1 / scale, 1 / scale / 900], needs={"hoist"})
    no_worse(g, np.array([1, 2]) / scale, x, [1 / scale / 900, 0.1 / scale], needs={"hoist"})


def test_the_check_of_a_gram_matrix_passes_ordinary_data_in_any_units():
    x = noise(0, 900, 40) * 10 ** np.linspace(-6, 6, 40)
    grams = [np.float32(a.T @ a) for a in (x, np.vander(T, 4))]
    assert list(map(wb.runtime.is_well_conditioned, grams)) == [True, False]


def test_a_hoisted_and_closed_loop_has_one_fallback():
    args = 0.1, noise(0, 400, 3), np.sin(T), np.zeros(3)
    ops = operations(descent, *args, hoist_sums=True, close=True)
    assert sum(isinstance(op, Loop) and op.is_fallback for op in ops) == 1


@pytest.mark.parametrize(
    ("rule", "step"),
    [
        ("C6", lambda a, s, row: a * s),
        ("C7", lambda a, s, row: a * s + 0 * row),
        ("C8", lambda a, s, row: (a + 0 * row) * s + 0 * row),
    ],
)
@pytest.mark.parametrize(("ratio", "start", "iterations"), [(0.978, 1e6, 4096), (1e-7, 1e14, 6)])
def test_a_power_may_underflow_where_the_state_does_not(rule, step, ratio, start, iterations):
    def f(p, rows):
        return jnp.log(fold(lambda s, row: step(p[0], s, row), p[1], rows))

    no_worse(f, [ratio, start], np.ones(iterations), needs={rule})


@pytest.mark.parametrize("decisions", [{}, {"close": False, "mode": "tangents"}], ids=str)
def test_a_tangent_may_underflow_where_the_state_does_not(decisions):
    def f(p):
        return jnp.log(fold(lambda s, _: s * p[0], p[1], np.ones(4096)))

    with jax.enable_x64(False):
        got = wb.grad(f, config=wb.Config(decisions=decisions))(jnp.array([0.978, 1e6]))
    np.testing.assert_allclose(got, [4096 / 0.978, 1e-6], rtol=1e-4)


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_state_that_is_all_in_a_decaying_mode_keeps_its_digits(is_forced):
    def f(k, rows):
        def step(s, row):
            return s + k * (s[::-1] - s) + (row if is_forced else 0)

        return jnp.log(fold(step, jnp.array([1.0, -1.0], k.dtype), rows)[0])

    no_worse(f, 0.1, np.zeros((256, 2)), needs={"C7" if is_forced else "C6"})


@pytest.mark.parametrize("x", [80, 87.5, 88.5, -88.5])
def test_a_scaled_sigmoid_does_not_underflow_early(x):
    with jax.enable_x64(False):
        got = wb.value_and_grad(lambda x, k: k / (1 + jnp.exp(x)))(x + 0.0, jnp.float32(1e9))
    np.testing.assert_allclose(got, [1e9 / (1 + np.exp(x)), -1e9 * np.exp(-abs(x))], rtol=1e-5)


def test_the_products_of_a_closed_form_ask_for_full_precision():
    def f(rate, x, y):
        return jnp.sum(repeat(500, lambda w: w - rate * x.T @ (x @ w - y), jnp.zeros(3)))

    settings = config(hoist_sums=True, close=True)
    code = wb.explain(f, 1e-4, noise(0, 400, 3), np.sin(T), config=settings).code
    ahead = code[: code.index("def by_loop")]
    assert ahead.count("dot_general") == ahead.count("'highest'") > 1 and " @ " not in ahead
