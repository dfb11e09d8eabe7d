"""What kernels take apart into simpler operations gives XLA's results."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.signal
import numpy as np
import pytest
from jax import lax
from kernels import agrees, as_kernel, assert_same, call_of, region_of
from support import noise


def awkward(n, *stack):
    """With ties, both zeros, infinities and NaN."""
    rng = np.random.default_rng(n)
    special = rng.choice([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan], (*stack, n))
    return np.where(rng.random((*stack, n)) < 0.3, special, noise(n, *stack, n))


@pytest.mark.parametrize("n", [3, 17, 300])
def test_sorts_and_searches(n):
    def every(x):
        clean = jnp.nan_to_num(x)
        pairs = lax.sort((jnp.sign(clean).astype("int32"), x, jnp.cos(clean)), num_keys=2)
        places = [jnp.searchsorted(jnp.sort(x[0]), x[1], side) for side in ("left", "right")]
        extremes = jnp.argmax(x, 1), jnp.argmin(clean, 0), lax.top_k(clean + 1, 2)
        return jnp.sort(x), jnp.argsort(x), jnp.argsort(x.T, 0), pairs, places, extremes

    agrees(every, awkward(n, 2))


def test_cumulative_operations():
    def every(x, k):
        ways = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin
        on_both = [f(y, axis, reverse=bool(axis)) for f in ways for y in (x, k) for axis in (0, 1)]
        return on_both, lax.cumlogsumexp(x, 1)

    agrees(every, noise(0, 5, 40), (3 * noise(1, 5, 40)).astype("int32"))


def test_long_float32_sums_keep_their_digits():
    x = np.random.default_rng(0).uniform(0.1, 0.2, 300_000).astype("float32")
    got = as_kernel(lambda x: (x.sum(), x @ x, jnp.cumsum(x)[-1]), x)
    wide = x.astype(float)
    np.testing.assert_allclose(got, [wide.sum(), wide @ wide, wide.sum()], rtol=5e-7)


@pytest.mark.parametrize("shape", [(3, 3), (8, 8), (5, 6, 6), (21, 21)])
@pytest.mark.sweep
def test_solves_and_factorisations_with_their_derivatives(shape):
    def loss(a, b):
        root = jnp.linalg.cholesky(a @ a.mT + jnp.eye(a.shape[-1]))
        solved = jnp.linalg.solve(a, b), jax.scipy.linalg.cho_solve((root, True), b)
        return sum(jnp.sum(jnp.sin(x)) for x in (*solved, jnp.linalg.slogdet(a)[1]))

    agrees(jax.value_and_grad(loss, (0, 1)), noise(0, *shape), noise(1, *shape[:-1], 2), rtol=1e-8)


@pytest.mark.parametrize("n", [3, 7])
def test_factorisations_fail_and_pivot_as_lapack_does(n):
    def every(a):
        solves = [
            lax.linalg.triangular_solve(
                a + 9 * jnp.eye(n), a, left_side=k & 1 > 0, lower=k & 2 > 0,
                transpose_a=k & 4 > 0, unit_diagonal=k % 3 == 0,
            )
            for k in range(8)
        ]  # fmt: skip
        return (
            jnp.linalg.cholesky(a + a.T),
            lax.linalg.lu(a),
            lax.linalg.lu(a.at[:, 1].set(0)),
            solves,
        )

    agrees(every, noise(3, n, n))


def test_the_code_for_a_solve_does_not_grow_with_its_order():
    def size(n):
        region, _ = region_of(jnp.linalg.solve, noise(0, n, n), noise(1, n))
        return call_of(region).kernel.instructions

    assert size(32) < 2 * size(16) < 4000


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.sweep
def test_random_numbers_are_jaxs_bit_for_bit(partitionable):
    def draws(key, seed):
        def step(key, k):
            key, first, second = jax.random.split(jax.random.fold_in(key, k), 3)
            return key, (
                jax.random.uniform(first, (19,)),
                jax.random.uniform(second, (), "float32"),
                jax.random.randint(first, (2, 3), 0, 1000),
                jax.random.bernoulli(second, 0.3, (5,)),
                jax.random.permutation(first, 9),
            )

        keys = jax.random.split(jax.random.key(seed), 11).at[3].set(key)
        return jax.vmap(lambda key: lax.scan(step, key, jnp.arange(6)))(keys)

    with jax.threefry_partitionable(partitionable):
        agrees(draws, jax.random.key(7), np.int64(2**40 + 5), rtol=0)


def test_normal_draws_agree_to_rounding():
    agrees(lambda key: jax.random.normal(key, (1000,)), jax.random.key(0), rtol=1e-14)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.sweep
def test_complex_numbers_with_their_derivatives(dtype):
    def loss(z, x):
        def step(z, x):
            mixed = (z @ z.conj().T / 9 + jnp.exp(1j * x) * jnp.sin(z.T)) / (2 + 1j + z**2 / 9)
            z = jnp.where(x > 0, mixed, jnp.sqrt(z + 3) - jnp.log(z - 4j) * z.real / 9)
            return z.at[0, 1].add(jnp.cos(z[1, 0])) / 2, jnp.abs(z.sum(0)) + jnp.angle(z[0])

        z, sizes = lax.scan(step, z, x)
        return jnp.sum(sizes) + jnp.sum(z.imag)

    z = (noise(0, 3, 3) + 1j * noise(1, 3, 3)).astype(dtype) / 2
    x = noise(2, 5).astype(z.real.dtype)
    agrees(jax.value_and_grad(loss, (0, 1)), z, x, rtol=1e-4 if dtype == "complex64" else 1e-11)


def test_complex_quotients_neither_overflow_nor_hide_a_zero():
    z = np.array([1e200 + 1e200j, 1 + 1j, 1e-200j, 3])
    w = np.array([2e200 - 1e200j, 0, 1e-200, 2j])
    got, want = as_kernel(jnp.divide, z, w), jax.jit(jnp.divide)(z, w)
    assert_same(got[np.array([0, 2, 3])], want[np.array([0, 2, 3])])
    assert not np.isfinite(got[1])


def test_stencils_that_are_written_as_convolutions():
    def loss(u, weights):
        blurred = jax.scipy.signal.convolve2d(u, weights, "same")
        channels = jnp.stack([u, blurred])[None], jnp.stack([weights, -weights.T])[None]
        strided = lax.conv_general_dilated(*channels, (2, 1), "SAME", rhs_dilation=(1, 2))
        pooled = lax.reduce_window(blurred, 0.0, lax.add, (2, 3), (1, 2), "SAME")
        return sum(jnp.sum(jnp.sin(x)) for x in (strided, pooled, jnp.convolve(u[0], weights[0])))

    agrees(jax.value_and_grad(loss, (0, 1)), noise(0, 12, 19), noise(1, 3, 3))


@pytest.mark.parametrize("dtype", [float, complex])
def test_an_update_of_a_whole_array_has_no_indices_and_still_counts(dtype):
    x, y = np.arange(12.0).reshape(2, 2, 3).astype(dtype) * 1.5
    agrees(lambda x, y: [x.at[:].add(y), x.at[...].set(y), x.at[:, :].subtract(y[0])], x, y)
    agrees(jax.vmap(lambda x, y: x.at[:].multiply(y)), x, y)


def test_a_complex_literal_has_the_precision_of_the_program():
    agrees(jax.grad(lambda a, x: jnp.abs(x * jnp.exp(1j * a) + 2j).sum()), 0.5, noise(0, 9))


def test_empty_arrays_and_loops():
    def every(x, none):
        def step(state, row):
            joined = jnp.concatenate([none, state[0], row[:0]]) + none.sum() + none @ none
            return (joined.at[jnp.zeros(0, int)].add(none) * row, state[1] * 2), none

        return (
            lax.scan(step, (x[0], none), x),
            lax.scan(step, (x[0], none), x[:0]),
            jnp.pad(none, 2),
        )

    agrees(every, noise(0, 30, 4), np.zeros(0))


def test_a_quadrature_does_not_store_its_integrand():
    def integrals(x, weights):
        terms = jnp.sin(x[:, None] * np.linspace(0, 1, 40))
        return terms[:, None, :] @ weights, weights @ (terms * terms).T

    x, weights = noise(0, 300), noise(1, 40)
    agrees(integrals, x, weights)
    kernel = call_of(region_of(lambda *xs: integrals(*xs)[0], x, weights)[0]).kernel
    assert kernel.scratch_bytes < x.nbytes * 10
