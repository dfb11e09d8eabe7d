"""Sums over constant data become summaries, with JAX's results and no fewer digits."""

import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from densities import DENSITIES, SIZE, data_for
from jax import lax
from jax.scipy import stats
from jax.scipy.special import kl_div, xlogy
from support import assert_close, assert_no_worse, check, config, noise, repeat, rules

import workbench as wb
from workbench.compiler.pipeline.compilation import observed
from workbench.diagnostics.trace.document import trace_of

ROWS = 4000
SUMMARIES = {"statistics", "counts", "triangular"}
X, NOISE = noise(0, ROWS), noise(1, ROWS)
GROUP = np.arange(ROWS, dtype=np.int32) % 7


@pytest.fixture(autouse=True)
def own_arrays(monkeypatch):
    """JAX keeps an array's type by its identity, so one cannot be traced in both widths."""
    for name in ("X", "NOISE"):
        monkeypatch.setitem(globals(), name, globals()[name].copy())


def summarised(f, *points, **data):
    """The results at each point, and the trace."""
    with observed(every_site=False) as found:
        ours = wb.value_and_grad(wb.bind(f, **data), config=config(summarise=True))
        return [ours(jnp.asarray(p, float)) for p in points], trace_of(found[0])


def by_jax(f, p, **data):
    return jax.jit(jax.value_and_grad(f))(jnp.asarray(p, float), **data)


@pytest.mark.parametrize("name", DENSITIES)
@pytest.mark.sweep
def test_a_density_needs_none_of_its_rows(name):
    f, p = DENSITIES[name], noise(2, SIZE) / 3
    data = data_for(f, ROWS)
    (got,), trace = summarised(f, p, **data)
    assert_close(got, by_jax(f, p, **data), 1e-10)
    if name == "count_regression":
        assert "look-up" in rules(trace)
    else:
        assert rules(trace) & SUMMARIES
        assert "in the namespace" not in trace["code"] and str(ROWS) + "," not in trace["code"]


def squares(p, x, y):
    return jnp.sum((y - x @ p) ** 2)


def by_group(p, x, y):
    return stats.norm.logpdf(y, p[0] + p[1] * x + p[2:][GROUP]).sum()


YEARS = np.c_[np.ones(ROWS), 2000 + 8 * X]
POWERS = np.vander(np.tanh(X), 8)
HARD = {
    "far from zero": (squares, np.ones((ROWS, 1)), 1e4 + NOISE, [[1e4], [0]]),
    "years": (squares, YEARS, YEARS @ [-2650, 1.5] + NOISE, [[-2650, 1.5], [350, 0], [0, 0]]),
    "rank-deficient": (
        squares,
        np.c_[X, X, X**0, 2 * X + 1, 0 * X],
        5 + 3 * X + NOISE / 100,
        [[3, 0, 5, 0, 0], [1, 0, 4, 1, 7], [100, -97, 5, 0, 0]],
    ),
    "nearly so": (squares, np.c_[X, X + 1e-5 * X[::-1]], 3 * X + NOISE / 10, [[3, 0], [1, 2]]),
    "powers": (squares, POWERS, POWERS @ noise(3, 8) + NOISE / 1e3, [noise(3, 8), np.zeros(8)]),
    "groups": (by_group, X, 1e3 + GROUP + 2 * X + NOISE, [[1e3, 2, *range(7)], np.zeros(9)]),
    "a shift": (lambda p, x, y: jnp.sum((y - p[0]) * p[1]), X, 1e4 + NOISE, [[1e4, 2]]),
}


@pytest.mark.parametrize("name", HARD)
def test_float32_keeps_its_digits_at_the_fit_and_far_from_it(name):
    f, x, y, points = HARD[name]
    x, y, points = np.float32(x), np.float32(y), np.float32(points)
    with jax.enable_x64(False):
        ours, trace = summarised(f, *points, x=x, y=y)
        theirs = [by_jax(f, p, x=x, y=y) for p in points]
    assert "triangular" in rules(trace)
    for p, got, plain in zip(points, ours, theirs, strict=True):
        assert_no_worse(got, plain, by_jax(f, p, x=x.astype(float), y=y.astype(float)), 1e-6)


def test_float64_keeps_the_digits_of_a_small_residual():
    x, p = np.c_[X, X**0], np.array([3.0, 1e9])
    y = x @ p + NOISE / 1e3
    (got,), trace = summarised(squares, p, x=x, y=y)
    left = y.astype(np.longdouble) - x.astype(np.longdouble) @ p
    assert "triangular" in rules(trace)
    assert_no_worse(got, by_jax(squares, p, x=x, y=y), (left @ left, -2 * left @ x), 1e-14)


def test_what_would_lose_digits_in_float64_is_declined_with_the_reason():
    def walk(p, y):
        return jnp.sum((y[1:] - p[0] - p[1] * (y[:-1] - p[0])) ** 2)

    _, trace = summarised(walk, [0, 1], y=1e9 + np.cumsum(1e6 + NOISE))
    assert not rules(trace) & SUMMARIES
    assert "lose digits in float64" in trace["notes"][0]


W = np.exp(X / 2)
#: Terms in NumPy or JAX; how to make the data from a relative spread; and points from that too.
CANCELLING = {
    "deviance": (
        lambda xp, p, y: y * xp.log(y / (p[0] * W)) - y + p[0] * W,
        lambda spread: 300 * W * (1 + spread * NOISE),
        lambda spread: [[300], [300 * (1 + spread)], [7]],
    ),
    "by group": (
        lambda xp, p, y: y / p[GROUP] - xp.log(y / p[GROUP]) - 1,
        lambda spread: (1 + GROUP) * (1 + spread * NOISE),
        lambda spread: [1 + np.arange(7), np.ones(7)],
    ),
    "a square multiplied out": (
        lambda xp, p, y: y * p[GROUP] - p[GROUP] ** 2 / 2 - y**2 / 2,
        lambda spread: 1e3 * (1 + spread * NOISE),
        lambda spread: [np.full(7, 1e3), np.arange(7)],
    ),
    "a likelihood ratio": (
        lambda xp, p, y: (y - p[0]) ** 2 - y**2,
        lambda spread: NOISE,
        lambda spread: [[0], [spread**2], [1]],
    ),
    "a divergence from itself": (
        lambda xp, p, y: y * (xp.log(y) - xp.log(p[0] * y)),
        lambda spread: np.exp(NOISE),
        lambda spread: [[1 + spread], [2]],
    ),
}


def in_long_doubles(terms, p, y):
    """The value and, by complex steps, the gradient."""
    p, y, step = np.asarray(p, np.clongdouble), y.astype(np.longdouble), np.longdouble(2) ** -200
    sums = np.array([terms(np, p + 1j * step * x, y).sum() for x in np.eye(len(p))])
    return terms(np, p.real, y).sum(), sums.imag / step


@pytest.mark.parametrize(
    ("dtype", "spread", "floor"), [("float32", 2.0**-10, 1e-6), ("float64", 2.0**-20, 1e-11)]
)
@pytest.mark.parametrize("name", CANCELLING)
@pytest.mark.sweep
def test_addends_that_cancel_within_a_row_keep_their_digits(name, dtype, spread, floor):
    terms, data, points = CANCELLING[name]
    y, points = data(spread).astype(dtype), np.array(points(spread), dtype)

    def f(p, y):
        return terms(jnp, p, y).sum()

    with jax.enable_x64(dtype == "float64"):
        ours, trace = summarised(f, *points, y=jnp.asarray(y))
        theirs = [by_jax(f, p, y=y) for p in points]
    assert rules(trace) & SUMMARIES
    for p, got, plain in zip(points, ours, theirs, strict=True):
        assert_no_worse(got, plain, in_long_doubles(terms, p, y), floor)


#: Terms, whose rows are in range for a large number `big` whose square is not.
OUT_OF_RANGE = {
    "a quotient": lambda p, big: ((big + big * p[0]) / (big * (2 + X / 50))) ** 40,
    "a power": lambda p, big: (big * p[0] / (big * (1 + X / 50))) ** 40,
    "by group": lambda p, big: (
        (big ** (GROUP / 6) * W / (big ** (np.arange(7) / 6) * p)[GROUP]) ** 9
    ),
    "an exponential": lambda p, big: jnp.exp(p[GROUP] + np.log(big) * (np.tanh(X) / 2 - 1)),
    "two powers": lambda p, big: (p[0] * (1 + X / 9)) ** 70 * (p[1] / (1 + X / 9)) ** 69,
    "only the largest rows count": lambda p, big: (p[0] * W / W.max()) ** 60 / big,
}


@pytest.mark.parametrize(("dtype", "big"), [("float32", 1e15), ("float64", 1e90)])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
@pytest.mark.sweep
def test_no_factor_is_out_of_range_where_the_rows_are_not(name, dtype, big):
    def f(p):
        return OUT_OF_RANGE[name](p, float(big)).sum()

    p = 1 + noise(2, 7) / 100
    with jax.enable_x64(dtype == "float64"):
        (got,), trace = summarised(f, p)
        theirs = jax.value_and_grad(f)(jnp.asarray(p))
    assert_close(got, theirs, 1e-4 if dtype == "float32" else 1e-11)
    assert rules(trace) & SUMMARIES


def test_float32_falls_on_the_side_of_a_tie_that_jax_does():
    def f(p):
        level = p[0] * (4.0 + GROUP)
        return jnp.sum(jnp.where(level > 1, X, 0) * p[1] + jnp.abs(level - 1) * NOISE)

    with jax.enable_x64(False):
        (got,), trace = summarised(f, [0.1, 2])
        assert_close(got, jax.value_and_grad(f)(jnp.array([0.1, 2])), 1e-4)
    assert "counts" in rules(trace)


def test_float32_adds_nothing_for_what_is_not_taken():
    def f(p):
        return jnp.sum(jnp.where(p[GROUP] > 0, X * p[GROUP] * p[7:][GROUP], 0))

    p = np.r_[-1, np.ones(6), np.nan, np.ones(6)]
    with jax.enable_x64(False):
        (got,), trace = summarised(f, p)
        assert_close(got, by_jax(f, np.nan_to_num(p)), 1e-4)
    assert rules(trace) & SUMMARIES


GAPPY = np.where(GROUP == 3, np.nan, X)
ODD = {
    "NaN in a row": lambda p: jnp.sum((GAPPY - p[0]) ** 2) + p[1],
    "NaN with no weight": lambda p: jnp.sum(1.0 * (GROUP != 3) * (GAPPY - p[0]) ** 2) + p[1],
    "an infinite row": lambda p: jnp.sum(np.where(GROUP, X, np.inf) * p[0] + p[1]),
    "outside the support": lambda p: stats.expon.logpdf(X, scale=p[0]).sum(),
    "a log of negative data": lambda p: jnp.sum(jnp.log(X * p[0])),
    "negative data and scale": lambda p: jnp.sum(jnp.log(-np.exp(X) * -p[0])),
    "an index out of bounds": lambda p: jnp.sum(p[GROUP] ** 2),
    "a filled index": lambda p: jnp.sum(p.at[GROUP].get(mode="fill", fill_value=2) ** 2),
    "a clipped index": lambda p: jnp.sum(jnp.take(p, GROUP, mode="clip") ** 2),
    "a factor of zero": lambda p: jnp.sum(xlogy(p[1] - 2, np.exp(X) / p[0])),
    "weights of both signs": lambda p: jnp.sum(NOISE * (X - p[0]) ** 2),
    "no weight at all": lambda p: jnp.sum(0 * NOISE * (X - p[0]) ** 2),
    "an empty mask": lambda p: jnp.sum((X - p[0]) ** 2, where=X > 100),
    "totals that overflow": lambda p: jnp.sum(1e306 * np.exp(X / 9) * (p[0] * 1e-300)),
    "a stopped gradient": lambda p: jnp.sum(lax.stop_gradient(X - p[0]) * (X - p[0])),
    "a shared name": lambda p: jnp.sum(kl_div(1.0 + GROUP, p[0] * (1 + GROUP % 2))),
    "a kink": lambda p: jnp.sum(jnp.abs(GROUP - p[1]) + jnp.maximum(GROUP, p[1])),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_data_give_what_jax_gives(name):
    p = jnp.array([0.5, 2.0])
    got = wb.value_and_grad(ODD[name], config=config(summarise=True))(p)
    for ours, theirs in zip(got, jax.value_and_grad(ODD[name])(p), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11)


def test_masked_rows_may_hold_nan():
    def f(p, y):
        return jnp.where(jnp.isnan(y), 0, stats.norm.logpdf(y, p[0], p[1])).sum()

    (got,), trace = summarised(f, [0.5, 2], y=GAPPY)
    assert_close(got, by_jax(f, [0.5, 2], y=X[GROUP != 3]))
    assert "triangular" in rules(trace)


def test_a_product_with_a_mask_drops_nan_as_it_does_in_xla():
    def f(p, y):
        return jnp.sum(~jnp.isnan(y) * (y - p) ** 2)

    (got,), trace = summarised(f, 0.5, y=np.tile(GAPPY, 2))
    assert_close(got, by_jax(f, 0.5, y=np.tile(X[GROUP != 3], 2)))
    assert "triangular" in rules(trace)


def test_a_rule_of_the_user_is_kept():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
    trace = check(lambda p: jnp.sum(clipped(p[GROUP]) ** 2), noise(2, 7), summarise=True)
    assert not rules(trace) & SUMMARIES


def test_a_sum_inside_a_loop_is_summarised():
    def f(p):
        return repeat(40, lambda s: jnp.tanh(jnp.mean((X * s - NOISE * p) ** 2)), p)

    assert "triangular" in rules(check(f, 0.7))


def test_many_groups_of_uneven_sizes():
    group = np.minimum(np.random.default_rng(0).geometric(0.02, ROWS), 300) * (GROUP > 2)
    trace = check(lambda p: jnp.sum((NOISE - p[group] - p[-1] * X) ** 2), noise(2, 302))
    assert "triangular" in rules(trace)


def test_work_on_the_data_alone_is_done_once():
    def f(p):
        return jnp.sum(jnp.tanh(jnp.sort(jnp.exp(X)) * p))

    trace = check(f, 0.3)
    assert "data" in rules(trace) and "sort" not in trace["code"]
    assert "sort" in check(f, 0.3, evaluate_data=False)["code"]


def test_an_array_that_is_quicker_to_compute_than_to_read_is_not_kept():
    explained = wb.explain(lambda p: jnp.sum(jnp.tanh(p * (jnp.asarray(X)[:, None] - X))), 0.3)
    assert max(np.size(x) for x in explained.namespace.values()) == ROWS


def test_a_callback_on_the_data_runs_only_if_its_branch_does():
    def f(p):
        def refuse(x):
            raise AssertionError

        def other():
            return jnp.sum(jnp.exp(jax.pure_callback(refuse, jax.typeof(X), X))) * p

        return lax.cond(p > 0, lambda: p**2, other)

    assert wb.grad(f, config=config())(1.5) == 3


def test_each_summary_has_a_switch():
    def f(p):
        return jnp.sum((X - p[0]) ** 2) * jnp.sum(p[GROUP % 2] ** 3)

    trace = check(f, noise(2, 2))
    sites = [x["site"] for x in trace["rewrites"] if x["rule"] in SUMMARIES]
    assert len(set(sites)) == 2
    off = partial(check, f, noise(2, 2))
    assert rules(off(settings=config(**{f"summarise@{sites[0]}": False}))) & SUMMARIES == {"counts"}


def test_past_the_memory_limit_the_rows_stay():
    settings = wb.Config(strict=True, memory_limit=1000)
    trace = check(lambda p: jnp.sum((X - p) ** 2), 0.3, settings=settings)
    assert "memory_limit" in trace["notes"][0]


def peak_of(f, p, **data):
    """The bytes that NumPy held at most while it was compiled, and the trace."""
    bound = wb.bind(f, **data)
    tracemalloc.start()
    try:
        trace = wb.explain(bound, p).trace
        return tracemalloc.get_traced_memory()[1], trace
    finally:
        tracemalloc.stop()


def test_a_summary_that_would_take_too_much_memory_is_not_begun():
    x, y = noise(2, 20_000, 40), noise(3, 20_000, 40)
    peak, trace = peak_of(squares, np.eye(40), x=x, y=y)
    assert peak < 8 * (x.nbytes + y.nbytes)
    assert not rules(trace) & SUMMARIES and "their allowance is" in trace["notes"][0]


def test_many_columns_and_groups_are_factored_a_slab_at_a_time():
    x, y, group = noise(2, 60_000, 60), noise(3, 60_000), np.arange(60_000) % 3

    def f(p, x, y):
        return jnp.sum((y - x @ p[3:] - p[group]) ** 2)

    peak, trace = peak_of(f, p := noise(4, 63), x=x, y=y)
    assert peak < 4 * x.nbytes and "triangular" in rules(trace)
    assert_close(wb.value_and_grad(wb.bind(f, x=x, y=y))(p), by_jax(f, p, x=x, y=y))


def test_an_array_that_is_far_larger_than_the_data_is_not_kept():
    def f(p, x):
        return jnp.sum(jnp.tanh(jnp.exp(-abs(x[:, None] - x)) @ p))

    peak, trace = peak_of(f, NOISE, x=jnp.asarray(X))
    assert peak < 8 * ROWS**2 and "is computed in every call" in " ".join(trace["notes"])


def test_equal_rows_are_not_looked_for_past_the_limit():
    def f(p):
        return jnp.sum(jnp.tanh(X * lax.lgamma(p + GROUP)))

    assert "look-up" in rules(check(f, 0.3))
    trace = check(f, 0.3, settings=wb.Config(strict=True, memory_limit=100_000))
    assert "is computed for every row" in " ".join(trace["notes"])
