"""Binding other data reuses the executable, and never a choice that the earlier data led to."""

import gc
import weakref
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.scipy import stats
from support import assert_close, config, noise

import workbench as wb
from workbench.api import abstracting, rebinding, templates

ROWS, P = 1200, np.array([0.3, -0.2, 0.5, 0.1])
OFFSET = 0.0


@pytest.fixture
def made(monkeypatch):
    """How often a function has been traced, and an executable built, in empty caches."""
    counts = Counter()

    def counting(owner, name, label):
        old = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([label]) or old(*args))

    counting(rebinding, "trace", "traces")
    counting(abstracting, "trace", "traces")
    counting(templates, "_Executable", "executables")
    for cache in (rebinding._traces, templates._templates):
        monkeypatch.setattr(cache, "_items", {})
    return counts


def columns(seed):
    r = np.random.default_rng(seed)
    x, group = r.normal(size=ROWS), r.integers(0, 3, ROWS)
    return {"x": x, "group": group, "y": x + group + r.normal(size=ROWS)}


def regression(p, x, group, y):
    return jnp.sum((y - OFFSET - p[3] * x - p[group]) ** 2)


def robust(p, x, group, y):
    return jnp.sum(jnp.log1p((y - p[3] * x - p[group]) ** 2) + jax.scipy.special.gammaln(2 + x * x))


def filtered(p, x, group, y):
    def step(level, row):
        return jnp.tanh(p[0] * level + p[1] * row[0]), (row[1] - level) ** 2

    return jnp.sum(lax.scan(step, y[0], (x, y))[1])


def by_jax(f, p, **data):
    return jax.jit(jax.value_and_grad(lambda p: f(p, **data)))(p)


def check(f, data, p=P, rtol=1e-9):
    assert_close(
        wb.value_and_grad(wb.bind(f, **data), config=config())(p), by_jax(f, p, **data), rtol
    )


@pytest.mark.parametrize("f", [regression, robust, filtered])
def test_other_data_need_no_trace_and_no_executable(f, made, rtol):
    sets = [columns(seed) for seed in range(3)]
    gradients = [wb.value_and_grad(wb.bind(f, **data), config=config()) for data in sets]
    gradients[0](P)
    before = made.copy()
    for gradient, data in [*zip(gradients, sets, strict=True)][::-1]:
        assert_close(gradient(P), by_jax(f, P, **data), rtol)
    assert made["executables"] == 1
    # In float32, NumPy's arithmetic on the data has more digits than JAX's, and so is done again.
    assert made == before or not jax.enable_x64.value


def test_jax_can_transform_each(made):
    for data in map(columns, range(2)):
        bound = wb.bind(regression, **data)
        assert_close((bound(P), jax.jit(jax.grad(bound))(P)), by_jax(regression, P, **data))
    assert made["executables"] == 1
    assert f"<{ROWS}x" not in jax.jit(jax.grad(bound)).lower(P).as_text()


def test_work_that_numpy_does_on_a_table_is_done_again(made):
    def f(p, table):
        y = np.log(np.exp(table.y.to_numpy()))
        return jnp.sum((y - p[0] * table.x.to_numpy()) ** 2) / (p[1] * table.y.std())

    for seed in range(4):
        check(f, {"table": pd.DataFrame(columns(seed))})
    # The second shows that the standard deviation is data too.
    assert made["executables"] == 2


def test_numpy_keeps_its_digits_and_its_errors():
    def f(p, start, end, at):
        return jnp.sum(jnp.sin(p[0] * (end - start)[at]))

    with jax.enable_x64(False):
        for seed in range(2):
            start = 1e7 * noise(seed, 100)
            check(f, {"start": start, "end": start + 0.25, "at": np.arange(100)}, rtol=1e-5)
    with pytest.raises(IndexError):
        wb.bind(f, start=start, end=start, at=np.arange(100) + 1)(P)


def test_each_kind_of_data_gets_its_own_choices():
    def f(p, x, w):
        return jnp.sum(w * jnp.logaddexp(p[0], p[1] * x)) + jnp.sum(jnp.where(x == x, x - p[2], 0))

    x, ones = noise(0, ROWS), np.ones(ROWS)
    for own, w in [(x, ones), (0 * x, ones), (np.sign(x), 0 * x), (np.round(x), x), (x, -ones)]:
        check(f, {"x": own, "w": w})
    assert f"<{ROWS}x" not in jax.jit(wb.grad(wb.bind(f, x=np.round(x), w=x))).lower(P).as_text()
    assert np.isnan(wb.bind(f, x=np.where(x > 2, np.nan, x), w=ones)(P))


def test_rows_that_cancel_keep_their_digits_after_rows_that_do_not():
    def deviance(p, y):
        return jnp.sum(y / p[0] - jnp.log(y / p[0]) - 1)

    for y in (np.exp(noise(0, ROWS)), 2 + 1e-5 * noise(1, ROWS)):
        value = wb.value_and_grad(wb.bind(deviance, y=y))(np.full(4, 2.0))[0]
        np.testing.assert_allclose(value, np.sum(y / 2 - 1 - np.log1p(y / 2 - 1)), rtol=1e-5)


def test_the_number_of_distinct_rows_may_vary(made):
    def f(p, counts):
        rates = jnp.exp(p[:2] + 1)
        return jnp.sum(jax.nn.logsumexp(stats.poisson.logpmf(counts[:, None], rates), axis=1))

    for top in (9, 10, 12, 13, 15):
        check(f, {"counts": np.random.default_rng(top).integers(0, top, ROWS)})
    assert made["executables"] == 2


def test_the_data_may_decide_a_branch_and_a_number_may_change():
    def f(p, y, scale):
        return scale * jnp.sum((y - p[0]) ** 2) if y[0] > 0 else jnp.sum(p[1] * y[y > 0])

    for sign, scale in [(1, 2.0), (-1, 2.0), (1, 3.0), (1, 0.5)]:
        check(f, {"y": sign * abs(noise(0, 1)) + np.append(0, noise(1, 300)), "scale": scale})


def test_a_global_that_has_changed_is_read_again(monkeypatch):
    check(regression, columns(0))
    monkeypatch.setitem(globals(), "OFFSET", 2.0)
    check(regression, columns(1))


def test_an_array_that_is_changed_in_place_is_read_again(rtol):
    def f(p, y):
        return jnp.sum(weights * (y - p[0]) ** 2)

    weights, y = np.ones(ROWS), noise(0, ROWS)
    first = wb.bind(f, y=y)
    for _ in range(2):
        want = np.sum(weights * (y - P[0]) ** 2)
        np.testing.assert_allclose([first(P), wb.bind(f, y=y)(P)], want, rtol)
        weights *= 2


def test_a_function_may_tell_an_array_from_a_tracer():
    def asks(p, y):
        return jnp.sum((np.sort(y) if isinstance(y, np.ndarray) else y)[:9] * p[0])

    def tries(p, y):
        try:
            y = np.sort(y)
        except TypeError:
            y = jnp.asarray(y)
        return jnp.sum(y[:9] * p[0])

    for f in (asks, tries):
        check(f, {"y": noise(0, 100)})


def test_a_rule_or_a_callback_may_close_over_the_data():
    def f(p, y):
        surrogate = jax.custom_vjp(lambda x: jnp.sum(x))
        surrogate.defvjp(lambda x: (jnp.sum(x), None), lambda _, ct: (ct * y[:4],))
        first = jax.pure_callback(lambda: y[0], jax.ShapeDtypeStruct((), y.dtype))
        return surrogate(p) * first

    for seed in range(2):
        check(f, {"y": noise(seed, 100)})


def test_a_solver_is_compiled_once(made):
    diffrax = pytest.importorskip("diffrax")

    def f(p, times, y):
        term = diffrax.ODETerm(lambda t, state, _: -p[0] * state)
        at = diffrax.SaveAt(ts=times)
        path = diffrax.diffeqsolve(term, diffrax.Heun(), 0, times[-1], 0.05, p[2], saveat=at)
        return jnp.sum((path.ys - y) ** 2)

    for seed in range(2):
        times, y = np.linspace(0, 1 + seed, 5), noise(seed, 5)
        value, _ = wb.value_and_grad(wb.bind(f, times=times, y=y))(P)
        np.testing.assert_allclose(value, np.sum((P[2] * np.exp(-P[0] * times) - y) ** 2), 1e-4)
    assert made["executables"] == 1


@pytest.mark.parametrize(
    "f", [regression, robust, lambda p, **d: robust(p, **jax.tree.map(np.copy, d))]
)
def test_nothing_keeps_the_data_alive(f, made):
    def count():
        gc.collect()
        return sum(x.shape == (5 * ROWS,) for x in jax.live_arrays())

    before, bound = count(), wb.bind(f, **jax.tree.map(lambda x: np.tile(x, 5), columns(0)))
    wb.grad(bound)(P), bound(P)
    copies = list(map(weakref.ref, bound.keywords.values()))
    del bound
    assert count() == before and not any(x() is not None for x in copies)


def test_a_loop_over_the_rows_gives_way_to_their_summary():
    def f(p, x, y):
        def step(total, row):
            return total + (row[1] - p[0] - p[1] * row[0]) ** 2, None

        return lax.scan(step, 0.0, (x[1:], y[1:]))[0]

    for seed in range(2):
        check(f, data := {"x": noise(seed, 20_001), "y": noise(2, 20_001)})
    text = jax.jit(wb.grad(wb.bind(f, **data))).lower(P).compile().as_text()
    assert "[20000]" not in text
