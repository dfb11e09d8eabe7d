"""The numerical contract, in float32 and float64: no new singularity, and no digits lost."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    assert_close,
    assert_gives,
    assert_no_worse,
    check,
    closed,
    config,
    noise,
    repeat,
    rules,
)

import workbench as wb


@pytest.mark.parametrize("iterations", [0, 1, 2, 241])
def test_ratios_at_and_near_the_singular_ones(iterations, rtol):
    ratios = jnp.array([0, 1, -1, 1 + 1e-7, 1 - 1e-5, -1 + 1e-4, 1e-20, 0.5])

    def f(a, b, x):
        return jnp.sum(jnp.arange(1, 9) * repeat(iterations, lambda x: a * x + b, x))

    assert closed(
        check(f, ratios, 0.3 + 0 * ratios, 2 + ratios, argnums=(0, 1, 2), rtol=rtol, close=True)
    )


def test_a_zero_trip_scan_keeps_its_empty_output(rtol):
    def f(x):
        last, ys = lax.scan(lambda c, row: (c * row, c), x, jnp.zeros(0))
        return last**2 + jnp.sum(ys)

    assert "F5" in rules(check(f, 3.0, rtol=rtol))


def test_a_small_step_keeps_its_digits(rtol):
    """The loop itself, in float32, is off by about a percent here."""
    n, h = 1_000_000, 2.0**-22
    value = math.exp(n * math.log1p(-0.75 * h))
    slope = -n * h * value / (1 - 0.75 * h)
    assert_gives(lambda k: repeat(n, lambda x: x - h * k * x, 1.0), 0.75, value, slope, rtol / 20)


def test_a_decayed_state_keeps_its_digits(rtol):
    def f(k):
        return jnp.log(repeat(100, lambda x: x - k * x, 1.0))

    assert_gives(f, 0.25, 100 * math.log(0.75), -100 / 0.75, rtol, config(close=True))


def test_repeated_complex_and_distinct_roots(rtol):
    def f(c):
        return jnp.sum(repeat(20, lambda y: (y[1], 1.5 * y[1] + c * y[0]), (0 * c, 1 + 0 * c))[1])

    assert closed(check(f, jnp.array([-0.5625, -0.9, -0.52]), rtol=10 * rtol, close=True))


def test_a_matrix_whose_squares_cancel_is_left_to_the_loop():
    def f(k):
        step = jnp.eye(20, k=1).at[-1, -2:].set(jnp.array([-1, 2 - k]))
        return repeat(5000, lambda x: step @ x, jnp.ones(20))[0]

    # The recurrence is a sampled cosine. Its first 19 terms are ones, and it turns by `angle`.
    def exact(k):
        angle = 2 * jnp.arcsin(jnp.sqrt(k) / 2)
        return jnp.cos((5000 - 18.5) * angle) / jnp.cos(angle / 2)

    k, settings = 2.0**-20, config(close=True)
    assert closed(wb.explain(f, k, config=settings).trace)
    ours = wb.value_and_grad(f, config=settings)(k)
    assert_close(ours, wb.value_and_grad(f, config=config(close=False))(k), 1e-12)
    assert_no_worse(ours, jax.value_and_grad(f)(k), jax.value_and_grad(exact)(k), floor=1e-12)


def test_a_second_order_scheme_keeps_its_digits():
    def leapfrog(k, one=1.0):
        older, x = one, one
        for _ in range(600):
            older, x = x, 2 * x - older - k * x / 2**16
        return x

    got = wb.coarsen(leapfrog, config=config(close=True, reroll=True))(3.0)
    exact = float(leapfrog(Fraction(3), Fraction(1)))
    assert abs(got - exact) < 600 * np.finfo(float).eps


UNEXCITED = {
    "axis": lambda p, n: jnp.sum(
        repeat(n, lambda x: p * jnp.diag(jnp.array([3, 0.999])) @ x, jnp.array([0.0, 1.0])) ** 2
    ),
    "lane": lambda p, n: jnp.sum(
        repeat(n, lambda x: p * jnp.array([3, 0.999]) * x, jnp.array([0.0, 1.0])) ** 2
    ),
    "fixed point": lambda p, n: (repeat(n, lambda x: x + p * (x - 0.3), 0.3) - 0.3) ** 2 + p,
    "symmetric": lambda p, n: (
        p
        * jnp.var(
            repeat(n, lambda u: u + p * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)), jnp.ones(6))
        )
        + p
    ),
    "forced": lambda p, n: jnp.sum(
        lax.scan(
            lambda x, b: (p * jnp.array([3, 0.5]) * x + jnp.array([0, b]), None),
            jnp.zeros(2),
            jnp.ones(n),
        )[0]
        ** 2
    ),
    "varying": lambda p, n: (
        lax.scan(lambda x, a: (p * a * x, None), 0.0, 3 * jnp.ones(n) + jnp.arange(n) % 2)[0] ** 2
        + p
    ),
    "exponentials": lambda p, n: (
        lax.scan(lambda x, a: (x * jnp.exp(p * a), None), 0.0, jnp.ones(n))[0] ** 2 + p
    ),
}


@pytest.mark.parametrize("name", UNEXCITED)
@pytest.mark.parametrize("iterations", [60, 3000])
@pytest.mark.sweep
def test_a_growing_mode_that_is_not_excited(name, iterations, rtol):
    assert closed(check(lambda p: UNEXCITED[name](p, iterations), 1.0, rtol=4 * rtol, close=True))


def test_only_some_lanes_of_a_vmap_overflow(rtol):
    def f(a, x):
        return repeat(1500, lambda x: a * x, x) ** 2

    args = jnp.array([2.0, 0.999]), jnp.array([0.0, 1.0])
    ours = wb.grad(f, config=config(close=True))
    assert_close(jax.vmap(ours)(*args), jax.vmap(jax.grad(f))(*args), 4 * rtol)
    assert_close(jax.grad(ours)(2.0, 0.0), jax.grad(jax.grad(f))(2.0, 0.0))


def test_growth_from_a_tiny_start_does_not_overflow(rtol):
    tiny = float(jnp.finfo(jnp.asarray(1.0).dtype).tiny) * 1e6
    n = int(-1.2 * math.log(tiny))

    def f(rate, step):
        return jnp.log(lax.scan(lambda x, z: (step(x, rate * z), None), tiny, jnp.ones(n))[0])

    check(lambda rate: f(rate, lambda x, u: x * jnp.exp(u)), 1.0, rtol=4 * rtol)
    check(lambda rate: f(rate, lambda x, _: x * rate), 2.7, rtol=4 * rtol, close=True)


def test_an_infinite_neighbour_does_not_spread(rtol):
    def f(k):
        return repeat(3, lambda u: u + k * jnp.pad(lax.stop_gradient(k) * u[:-1], (1, 0)), u0)[1]

    u0 = jnp.array([1.0, 2.0, 3.0, 4.0, jnp.inf])
    assert closed(check(f, 0.5, rtol=rtol, close=True))


def test_carried_tangents_survive_a_singular_start(rtol):
    """Forward mode meets 0 * inf in the first iteration, and reverse mode needs no such product."""

    def f(drag):
        return repeat(100, lambda v: v + 0.1 * (1 - drag * jnp.sqrt(v)), 0.0)

    check(f, 0.5, rtol=rtol, mode="tangents")


def test_products_with_zero_factors(rtol):
    stay = jnp.array([[0.9, 0.8, 0.7, 0.6], [0.9, 0.0, 0.7, 0.6], [0.0, 0.8, 0.0, 0.6]]).T
    trace = check(
        lambda s: jnp.sum(lax.scan(lambda x, a: (x * a, None), jnp.ones(3), s)[0]),
        stay,
        rtol=rtol,
        close=True,
    )
    assert closed(trace)


@pytest.mark.parametrize("term", [lambda d: d**2, lambda d: d, lambda d: 0.1 * d])
def test_differences_far_from_the_origin_stay_exact(term, rtol):
    x = 4096 + np.arange(640) / 320

    def f(centre):
        return (
            lax.scan(lambda total, v: (total + term(v - centre), None), 0.0, jnp.asarray(x))[0] ** 2
        )

    check(f, 4096.875, rtol=rtol)


def test_a_hoisted_sum_does_not_split_exact_differences(rtol):
    x = jnp.asarray(4096 + noise(0, 999))

    def f(centre):
        def step(state):
            d = jnp.mean(x - state[0])
            return state[0] + 0.25, state[1] + jnp.sin(d)

        return repeat(8, step, (centre, 0.0))[1]

    check(f, 4095.25, rtol=rtol / 10)


@pytest.mark.parametrize("scale", [1e18, 1e-18])
def test_ratios_of_extreme_values_stay_in_range(scale, rtol):
    check(
        lambda x: (x[0] / x[1]) ** 4 * jnp.log(x[0] / x[1]),
        scale * jnp.array([3.0, 2.0]),
        rtol=rtol,
    )


def test_stop_gradient_in_a_loop_is_kept(rtol):
    check(
        lambda a: repeat(10, lambda x: a * lax.stop_gradient(x) + 1, 0.0) ** 2,
        0.8,
        rtol=rtol,
        close=True,
    )


UNARY = """exp expm1 log log1p sqrt rsqrt cbrt sin cos tan sinh cosh tanh atan abs logistic erf erfc
    lgamma digamma neg square"""


@pytest.mark.parametrize("name", UNARY.split())
@pytest.mark.sweep
def test_each_function_has_jaxs_slope(name, rtol):
    check(lambda x: jnp.sum(getattr(lax, name)(x) * x), jnp.array([0.1, 0.9, 2.3]), rtol=rtol)


@pytest.mark.parametrize("mode", ["tape", "tangents", "checkpoints"])
def test_a_constant_result_gains_no_zero_tangent(mode, rtol):
    """A zero that JAX cannot see through would meet the infinite slope of the root."""

    def f(x):
        y = jnp.sin(x)
        detached = lax.stop_gradient(y) - lax.stop_gradient(y)
        y, still = repeat(3, lambda s: (jnp.cos(s[0] + s[1]), s[1] ** 2), (y * y, detached))
        return y * jnp.sqrt(jnp.sort(jnp.stack([still, detached]))).sum() + y

    check(f, 0.3, rtol=rtol, mode=mode)
    assert_close(jax.jacfwd(wb.coarsen(f, config=config(mode=mode)))(0.3), jax.grad(f)(0.3), rtol)


@pytest.mark.parametrize(
    ("f", "a", "x"),
    [
        (lambda a, x: jnp.sum(jnp.exp(x) * jnp.exp(-a)), 85.0, 85.0),
        (lambda a, x: jnp.sum(jnp.exp(x) * jnp.exp(-a)), -85.0, -85.0),
        (lambda a, x: jnp.sum(a + x / a), 1e10, 1e36),
    ],
)
def test_the_data_of_a_factored_sum_may_overflow_alone(f, a, x):
    want = f(a, np.full(4096, x))
    with jax.enable_x64(False):
        got = wb.coarsen(f, config=config(factor_sum=True))(a, jnp.full(4096, x))
    assert float(got) == pytest.approx(float(want), rel=1e-4)


def test_ties_of_a_running_maximum_under_an_outer_derivative():
    def f(a, xs):
        return a**2 * lax.scan(lambda peak, x: (jnp.maximum(peak, x), None), 0.0, xs)[0]

    xs = jnp.array([1.0, 2.0, 2.0, 2.0, 0.5])
    got = jax.grad(wb.grad(f, config=config()), 1)(1.5, xs)
    assert_close(got, jax.grad(jax.grad(f), 1)(1.5, xs))


@pytest.mark.parametrize(
    ("divide", "slope"), [(lax.div, [-1, 0, 1, 0, 5]), (lax.rem, [7, 0, 0, 2, 0])]
)
def test_integer_division_by_zero_is_as_in_xla(divide, slope):
    def f(x):
        return lax.fori_loop(0, 4, lambda i, s: s + x[divide(i + 1, i % 2) % 5] * i, 0.0) + (
            x[0] * divide(jnp.int32(3), jnp.int32(0))
        )

    assert wb.grad(f, config=config())(np.ones(5)).tolist() == slope


def halvings(x):
    """It never ends for a negative x."""
    return lax.while_loop(
        lambda s: ~((s[0] >= 0) & (s[0] < 1)), lambda s: (s[0] / 2 - (s[0] < 0), s[1] + 1), (x, 0.0)
    )[1]


@pytest.mark.parametrize("ratio", [1.0, 0.9])
def test_a_guarded_while_loop_is_not_run_on_other_rows(ratio):
    def f(a, xs):
        def step(s, x):
            return (s if ratio == 1 else a * s) + a * lax.cond(
                x > 0, halvings, jnp.zeros_like, x
            ), None

        return lax.scan(step, a, xs)[0]

    check(f, ratio, np.tile([9.0, -3.0], 40), close=True, vectorise=True)


def test_a_product_that_asks_for_float64_gets_it():
    def f(x):
        return jnp.dot(x, jnp.ones(3, "float32"), preferred_element_type="float64")

    value, _ = wb.value_and_grad(f)(jnp.float32([1e8, 1, -1e8]))
    assert (value, value.dtype) == (1, np.float64)
