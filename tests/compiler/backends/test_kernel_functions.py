"""Vector arithmetic, over each function's whole range, against mpmath and against XLA."""

import itertools

import jax
import jax.numpy as jnp
import jax.scipy.special
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from kernels import agrees, as_kernel, assert_same, call_of, region_of

INF = np.inf
#: For each: the exact function, and the interval in which it is real.
UNARY = {
    "exp": (mp.exp, -746, 710),
    "exp2": (lambda x: 2**x, -1075, 1024),
    "expm1": (mp.expm1, -INF, 710),
    "logistic": (lambda x: 1 / (1 + mp.exp(-x)), -80, 1e4),
    "sinh": (mp.sinh, -711, 711),
    "cosh": (mp.cosh, -711, 711),
    "tanh": (mp.tanh, -1e4, 1e4),
    "log": (mp.log, 0, INF),
    "log1p": (mp.log1p, -1, INF),
    "asinh": (mp.asinh, -INF, INF),
    "acosh": (mp.acosh, 1, INF),
    "atanh": (mp.atanh, -1, 1),
    "sin": (mp.sin, -INF, INF),
    "cos": (mp.cos, -INF, INF),
    "tan": (mp.tan, -INF, INF),
    "asin": (mp.asin, -1, 1),
    "acos": (mp.acos, -1, 1),
    "atan": (mp.atan, -INF, INF),
    "rsqrt": (lambda x: 1 / mp.sqrt(x), 0, INF),
    "cbrt": (mp.cbrt, 0, INF),
    "erf": (mp.erf, -100, 100),
    "erfc": (mp.erfc, -100, 28),
    "erf_inv": (mp.erfinv, -1, 1),
    "lgamma": (lambda x: mp.re(mp.loggamma(x)), -20, 1e30),
    "digamma": (mp.digamma, -20, 1e30),
}
#: Near their zeros the terms cancel, in XLA too, so the error is taken against at least 1.
CANCELLING = "lgamma", "digamma"
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, -3.0, 1e30, -1e30, INF, -INF, np.nan]

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def samples(rng, low, high, dtype, count=250):
    """Of every magnitude; of the usual ones; and near each end, and the multiples of π/2."""
    info = np.finfo(dtype)
    signs, near = rng.choice([-1, 1], count), 10 ** rng.uniform(-15, 0, count // 2)
    x = np.concatenate(
        [
            signs * 2.0 ** rng.uniform(info.minexp + 1, info.maxexp - 1, count),
            signs * 10 ** rng.uniform(-3, 3, count),
            rng.uniform(max(low, -4), min(high, 4), count),
            rng.uniform(max(low, -800), min(high, 800), count),
            np.pi / 2 * rng.integers(1, 20_000, 20),
            *(end + side * near for end in (low, 1, high) for side in (-1, 1) if abs(end) < 1e3),
        ]
    ).astype(dtype)
    return x[(low < x) & (x < high)]


def worst_errors(exact, function, *args, least=0.0):
    """Ours and XLA's, in units of the last place, where the true result is a normal number."""
    info, ours, theirs = (
        np.finfo(args[0].dtype),
        as_kernel(function, *args),
        jax.jit(function)(*args),
    )
    errors = []
    with mp.workprec(120):
        for *given, a, b in zip(
            *(np.asarray(x).tolist() for x in (*args, ours, theirs)), strict=True
        ):
            true = exact(*map(mp.mpf, given))
            if 2 * float(info.tiny) < abs(true) < float(info.max) / 1.001:
                unit = float(np.spacing(info.dtype.type(max(abs(float(true)), least))))
                errors.append([float(abs(x - true) / unit) for x in (a, b)])
    assert len(errors) > 100
    errors = np.array(errors)
    return errors[:, 0].max(), errors[np.isfinite(errors[:, 1]), 1].max()


def assert_same_edges(function, *args):
    """The same NaN, infinities and zeros with their signs, and other results nearly so."""
    got, want = np.asarray(as_kernel(function, *args)), np.asarray(jax.jit(function)(*args))
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=1e-6)
    is_zero = (got == 0) & (want == 0)
    np.testing.assert_array_equal(np.signbit(got[is_zero]), np.signbit(want[is_zero]))


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.sweep
def test_a_function_is_within_two_ulp_of_xlas_accuracy(name, dtype):
    exact, low, high = UNARY[name]
    x = samples(np.random.default_rng(0), low, high, dtype)
    x = x[x % 1 != 0] if name in CANCELLING else x
    ours, theirs = worst_errors(exact, getattr(lax, name), x, least=name in CANCELLING)
    assert ours <= theirs + 2
    assert ours <= 6 or name in CANCELLING
    assert_same_edges(getattr(lax, name), np.array(SPECIAL, dtype))


def test_powers_and_angles(dtype):
    rng = np.random.default_rng(1)
    x = samples(rng, 0, INF, dtype)
    x = x[x != 1]
    reach = np.log(np.finfo(dtype).max) * rng.uniform(-1, 1, len(x))
    for y in (reach / np.log(x.astype(float)), rng.uniform(-4, 4, len(x))):
        ours, theirs = worst_errors(mp.power, lax.pow, x, y.astype(dtype))
        assert ours <= theirs + 2
    for y in (-2.5, -1.5, -0.5, 1.5, 2.5, 3.0):
        ours, theirs = worst_errors(lambda x, y=y: x**y, lambda x, y=y: x**y, x)
        assert ours <= theirs + 2
        assert_same_edges(lambda x, y=y: x**y, np.array(SPECIAL, dtype))
    x = samples(rng, -INF, INF, dtype)
    ours, theirs = worst_errors(mp.atan2, lax.atan2, x, rng.permutation(x))
    assert ours <= theirs + 2


@pytest.mark.parametrize("name", ["pow", "atan2", "rem", "max", "min", "div", "nextafter"])
def test_every_pair_of_special_values(name, dtype):
    x, y = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T
    assert_same_edges(getattr(lax, name), x, y)


def test_the_derivative_of_a_power_at_special_values(dtype):
    def both(x, y):
        return jnp.stack(jax.vmap(jax.grad(lambda x, y: jnp.exp(-(x**y)), (0, 1)))(x, y))

    x, y = np.array(list(itertools.product([*SPECIAL, 0.3, 1e-30], repeat=2)), dtype).T
    np.testing.assert_allclose(as_kernel(both, x, y), jax.jit(both)(x, y), rtol=2e-5, atol=1e-30)


def test_rounding_remainders_and_conversions_are_exact(dtype):
    rng = np.random.default_rng(2)
    x = np.concatenate(
        [samples(rng, -INF, INF, dtype), SPECIAL, np.arange(-4, 4, 0.25)], dtype=dtype
    )

    def every(x, y):
        rounded = [jnp.floor(x), jnp.ceil(x), lax.round(x), jnp.round(x), jnp.sign(x), x % y]
        kinds = "bool int8 uint8 int32 uint32 int64 uint64".split()
        return *rounded, jnp.isfinite(x), *(x.astype(kind) for kind in kinds)

    y = rng.uniform(0.1, 7, len(x)).astype(dtype)
    for got, want in zip(as_kernel(every, x, y), jax.jit(every)(x, y), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integers_at_their_limits(kind, dtype):
    def every(x, y):
        binary = lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.max, lax.mul, lax.lt
        unary = lax.population_count, lax.clz, jnp.abs, jnp.sign, jnp.invert, jnp.negative
        return (
            [f(x, y) for f in (*binary, lax.shift_right_arithmetic)],
            [f(x) for f in unary],
            x.astype(dtype),
        )

    limits = np.iinfo(kind)
    numbers = {
        limits.min,
        limits.max,
        0,
        1,
        2,
        7,
        limits.bits,
        limits.bits - 1,
        max(-1, limits.min),
    }
    agrees(every, *np.array(list(itertools.product(numbers, repeat=2)), kind).T, rtol=0)


@pytest.mark.parametrize("name", ["log2", "sinpi", "cospi"])
def test_the_primitives_of_recent_releases(name, dtype):
    function = getattr(lax, name, None) or pytest.skip(f"this JAX has no {name}")
    exact, low = (lambda x: mp.log(x, 2), 0) if name == "log2" else (getattr(mp, name), -INF)
    x = samples(np.random.default_rng(0), low, INF, dtype)
    ours, theirs = worst_errors(exact, function, x)
    assert ours <= theirs + 2
    assert_same_edges(function, np.array([*SPECIAL, 1.5, -1.5, 3.0], dtype))
    powers = np.arange(-100, 100).astype(dtype)
    np.testing.assert_allclose(as_kernel(jnp.log2, 2**powers), powers, rtol=1e-6 * (name != "log2"))


def test_special_functions_and_integer_exponents(dtype):
    def every(x, k):
        special = jax.scipy.special
        values = special.log_ndtr(x), special.erf(x), special.betaln(abs(x), 2 + x * x), x**k
        return values, jax.grad(lambda x: jnp.sum(special.ndtr(x) + x**k))(x)

    x, k = np.linspace(-9, 9, 12, dtype=dtype), np.arange(-5, 7, dtype=np.int32)
    assert_same(as_kernel(every, x, k), jax.jit(every)(x, k), 100 * np.finfo(dtype).eps)


def test_logaddexp_and_its_sigmoids_share_an_exponential_and_keep_their_digits(dtype):
    def every(x):
        return jax.nn.softplus(x), lax.logistic(x), lax.logistic(-x)

    x = samples(np.random.default_rng(0), -750, 750, dtype)
    for k, exact in enumerate([lambda x: mp.log1p(mp.exp(x)), UNARY["logistic"][0]]):
        ours, theirs = worst_errors(exact, lambda x, k=k: jnp.stack(every(x))[k], x)
        assert ours <= min(theirs + 2, 4)
    assert_same_edges(lambda x: jnp.stack(every(x)), np.array(SPECIAL, dtype))
    kernel = call_of(region_of(every, x[:1])[0]).kernel
    assert kernel.source.count(" = shl ") == 1
