"""Arguments that are no arrays mean what they do under plain `jax.grad`, which is the reference."""

import math
import random
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, config

import workbench as wb
from workbench.api.subject import Subject
from workbench.compiler.pipeline.compilation import Compilation


@pytest.fixture(autouse=True)
def float32(float64):
    with jax.enable_x64(False):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """Those of the workbench's own, as they start."""
    started, start = [], Compilation.start
    monkeypatch.setattr(Compilation, "start", lambda *a, **k: started.append(a) or start(*a, **k))
    return started


def as_jax(f, *calls, rtol=1e-5):
    ours = wb.value_and_grad(f, config=config())
    for args in calls:
        assert_close(ours(*args), jax.value_and_grad(f)(*args), rtol)


def clock(x, end, dt):
    t, steps = 0.0, 0
    while t < end:
        x, t, steps = x * 0.9, t + dt, steps + 1
    return x * steps


def clock_with_an_event(x, end, dt):
    t = 0.0
    while t < end:
        x = x * 0.9
        if x < 1e-3:
            break
        t += dt
    return x * t


def dose(x, until, dt):
    for i in range(200):
        x = x * (1.001 if i * dt <= until else 0.999)
    return x


def ranged(x, end, dt):
    s = 0.0
    for _ in range(int(end / dt)):
        s = s + x
    return s


@pytest.mark.parametrize("f", [clock, clock_with_an_event, dose, ranged])
@pytest.mark.sweep
def test_a_clock_takes_the_steps_that_python_takes(f):
    as_jax(f, (1.0, 1.0, 0.1), (1.0, 0.3, 0.1), (1.0, 1.0, 0.25), (1.0, 0.9, 0.03))


def test_a_long_clock_does_not_drift():
    def wave(x):
        t = 0.0
        for _ in range(50_000):
            x, t = x + 0 * x, t + 0.002
        return x * jnp.sin(t)

    np.testing.assert_allclose(wb.grad(wave, config=config())(1.0), math.sin(100), rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(wb.grad(wave))(jnp.ones(2)), math.sin(100), rtol=1e-5)


class Span:
    """Neither its `__init__` nor its property is converted."""

    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    @property
    def length(self):
        return self.stop - self.start


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a, b: x * (b - a),
        lambda x, a, b: x * Span(a, b).length,
        lambda x, a, b: x * (min(b, 1.8e9) - a),
        lambda x, a, b: x * (a % 60 + (b > a)),
        lambda x, a, b: x * (b - 1_700_000_000.5),
        lambda x, a, b: x * ((a * 1e30) * (b * 1e30) / 1e70),
    ],
)
@pytest.mark.parametrize("kind", [float, np.float64])
def test_time_stamps_keep_their_digits(f, kind):
    as_jax(f, (1.0, kind(2.0), kind(5.0)), (1.0, kind(1.7e9), kind(1.7e9 + 30)))


@pytest.mark.parametrize("series", [list, np.array, lambda xs: np.array(xs, int) * 1000])
def test_a_series_of_time_stamps_keeps_its_steps(series):
    def f(x, times):
        return sum(x * (b - a) for a, b in zip(times, times[1:], strict=False))  # noqa: RUF007

    as_jax(f, *((1.0, series([1.7e9 + step * k for k in range(130)])) for step in (1, 3)))


def test_a_hashable_object_is_compiled_again_when_it_changes():
    class Keyed(Gain):
        def __hash__(self):
            return 0

    gain, slope = Keyed(), wb.grad(lambda x, gain: gain.apply(x))
    assert slope(1.0, gain) == 2
    gain.k = 7.0
    assert slope(1.0, gain) == 14


def test_a_new_float_compiles_nothing(compilations):
    slope = wb.grad(lambda x, rate, n: x * (0.5 * rate if rate > 0.2 else 1 - rate) / n)
    for rate in np.linspace(0.01, 0.9, 9).tolist():
        assert slope(1.0, rate, 4) == pytest.approx((0.5 * rate if rate > 0.2 else 1 - rate) / 4)
    assert len(compilations) == 1


def test_a_changing_float_is_traced_beside_one_that_is_needed(compilations):
    slope = wb.grad(lambda x, heat, dt: x * heat * math.sqrt(dt))
    for heat in np.linspace(1, 2, 9).tolist():
        assert slope(1.0, heat, 0.25) == pytest.approx(heat / 2)
    assert len(compilations) <= 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x * 0.999**n,
        lambda x, n: x / (1 - 0.9999 ** (n + 1)),
        lambda x, n: x * (n / 500 if n < 500 else 1.0) * isinstance(n, int),
        lambda x, n: x * jax.random.normal(jax.random.fold_in(jax.random.key(0), n)),
    ],
)
def test_an_integer_that_keeps_changing_is_traced(f, compilations):
    as_jax(f, *((1.0, n) for n in (0, 1, 2, 3, 77, 499, 500, 20_000)))
    assert len(compilations) == 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: jnp.sum(x * jnp.arange(n)),
        lambda x, n: x * (n**12 % 1009),
        lambda x, n: x * (Span(1, 2**n).length % 1009),
        lambda x, n: x * len(f"{n}"),
        lambda x, n: x * len(str(n)),
        lambda x, n: jax.lax.fori_loop(0, n, lambda _, s: jnp.sin(s), x),
    ],
)
def test_an_integer_stays_static_where_tracing_would_change_it(f):
    as_jax(f, *((1.0, n) for n in (1, 2, 3, 40)))


def test_an_integer_that_is_returned_stays_one():
    slope = wb.grad(lambda x, n: (x, n + 1), has_aux=True)
    assert [repr(slope(1.0, n)[1]) for n in range(4)] == ["1", "2", "3", "4"]


def test_the_type_of_a_float_is_float():
    as_jax(lambda x, a: x * (2 if isinstance(a, float) and type(a) is float else 3), (1.0, 0.5))


def test_a_tuned_program_is_the_same_at_any_floats():
    def f(x, a, b):
        return x * (b - a)

    program = Subject(f, (1.0, 1.0, 2.0), 0).fingerprint()
    assert wb.grad(f, config=wb.Config(program=program))(1.0, 1.7e9, 1.7e9 + 30) == 30


def chosen_array(x, a, b):
    return 2 * x if (a if x > 0 else b) is a else 3 * x


def chosen_tuple(x, a, b):
    first, second = (a, 1.0), (b, 2.0)
    return 2 * x if (first if x > 0 else second) is first else 3 * x


def aliases(x, a, b):
    return 2 * x if a is b else 3 * x


@pytest.mark.parametrize("f", [chosen_array, chosen_tuple, aliases])
def test_identity_is_left_to_python(f):
    a = jnp.ones(2)
    with pytest.warns(wb.CoarseningWarning, match="`is` cannot tell"):
        assert wb.grad(f)(1.0, a, a if f is aliases else 2 * a) == 2


class Gain:
    def __init__(self):
        self.k, self.table = 1.0, np.ones(2)

    def apply(self, x):
        return self.k * self.table.sum() * x


@pytest.mark.parametrize(
    "bound",
    [
        lambda gain: gain.apply,
        lambda gain: partial(Gain.apply, gain),
        lambda gain: lambda x: gain.apply(x),
        lambda gain: lambda x, gain=gain: gain.apply(x),
    ],
)
def test_a_callable_is_compiled_again_only_when_what_it_holds_changes(bound, compilations):
    gain, slope = Gain(), wb.grad(lambda x, fn: fn(x))
    fn = bound(gain)
    assert slope(1.0, fn) == slope(1.0, fn) == slope(1.0, bound(gain)) == 2
    assert len(compilations) == 1
    gain.k = 7.0
    assert slope(1.0, fn) == 14
    gain.table[0] = 2
    assert slope(1.0, fn) == 21


@pytest.mark.parametrize("rounding", [int, round, math.floor, math.ceil])
def test_an_integer_that_does_not_fit_is_left_to_python_or_is_an_error(rounding):
    slope = wb.grad(lambda x, y: x * float(rounding(y)), config=config())
    assert slope(1.0, jnp.float32(2.5)) == rounding(2.5)
    assert slope(1.0, 1e12) == np.float32(1e12)
    assert slope(1.0, jnp.float32(1e12)) == np.float32(rounding(jnp.float32(1e12)))
    for y in (1e12, math.nan):
        with pytest.raises(Exception, match="NaN or of too large a float"):
            jax.jit(slope)(1.0, jnp.float32(y)).block_until_ready()


def test_a_folded_conversion_saturates_as_xlas_does():
    def f(x):
        numbers = jnp.array([1e12, -1e12, jnp.nan, jnp.inf, -2.7, 300.0])
        return x * jnp.concatenate([numbers.astype(kind) / 1 for kind in ("int32", "uint8")])

    np.testing.assert_array_equal(wb.coarsen(f)(jnp.ones(())), f(1.0))


@pytest.mark.parametrize("extreme", [max, min])
def test_max_and_min_order_nan_as_python_does(extreme):
    for f in (lambda x: extreme(x), lambda x: extreme(x[0], x[1], x[2])):
        for x in ([1, np.nan, 2], [np.nan, 1, 2], [2, 1, np.nan]):
            got, want = (m.value_and_grad(f)(jnp.array(x)) for m in (wb, jax))
            np.testing.assert_array_equal(np.append(*got), np.append(*want))


def keeps_a_key():
    own = SimpleNamespace(key=jax.random.key(0))

    def f(x):
        own.key, key = jax.random.split(own.key)
        return x * jax.random.normal(key)

    return f, ()


def keeps_a_mean():
    def f(x, stats):
        stats["mean"] = 0.5 * stats["mean"] + 1
        return x * stats["mean"]

    return f, ({"mean": jnp.zeros(())},)


def draws():
    rng = random.Random(0)
    return lambda x: x * rng.random(), ()


@pytest.mark.parametrize("made", [keeps_a_key, keeps_a_mean, draws])
def test_state_that_is_kept_in_python_moves_on_with_each_call(made):
    def values(wrap):
        f, args = made()
        wrapped = wrap(f)
        return [float(wrapped(jnp.ones(()), *args)) for _ in range(3)]

    with pytest.warns(wb.CoarseningWarning, match="only once") as warned:
        assert values(wb.coarsen) == values(lambda f: f)
    assert len(warned) == 1
    with pytest.raises(wb.CoarseningError, match="return its new value"):
        values(partial(wb.coarsen, config=config()))


def test_a_model_meets_the_handlers_of_its_caller():
    numpyro = pytest.importorskip("numpyro")

    def model(y):
        numpyro.factor("y", pure(y))

    def density(model):
        return numpyro.infer.util.log_density(model, (jnp.arange(3.0),), {}, {})[0]

    pure = wb.coarsen(lambda y: -jnp.sum(y**2), config=config())
    assert density(model) == -5
    (coarse := wb.coarsen(model))(jnp.arange(3.0))
    with pytest.warns(wb.CoarseningWarning, match="handlers or scopes of numpyro"):
        assert density(coarse) == -5
