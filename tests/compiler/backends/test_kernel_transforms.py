"""Fourier transforms inside kernels, against NumPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from kernels import as_kernel, assert_same, between_guards, call_of, random_schedule, region_of
from support import check, config, noise

import workbench as wb


def every(fft, x, y, lengths):
    """The spectrum that is made real has imaginary parts where the transform ignores them."""
    axes, z = range(-len(lengths), 0), x + 1j * y
    half = z[..., : lengths[-1] // 2 + 1]
    both = fft.fftn(z, lengths, axes), fft.ifftn(z, lengths, axes)
    results = *both, fft.rfftn(x, lengths, axes), fft.irfftn(half, lengths, axes)
    return [part for own in results for part in (own.real, own.imag)][:-1]


SHAPES = [(1,), (2,), (3, 7), (26,), (48,), (2, 121), (256,), (1000,), (2, 6, 5), (1, 4, 3, 10)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_kind_of_transform_agrees_and_stays_in_its_buffers(shape):
    x, y, lengths = noise(0, *shape), noise(1, *shape), shape[len(shape) > 1 :]
    region, _ = region_of(lambda x, y: every(jnp.fft, x, y, lengths), x, y)
    kernel = call_of(region, *random_schedule(sum(shape))).kernel
    for at_end in (False, True):
        assert_same(between_guards(kernel, [x, y], at_end), every(np.fft, x, y, lengths), 1e-14)


@pytest.mark.parametrize("n", [1170, 4096])
def test_float32_transforms_are_as_accurate_as_the_library(n):
    x, y = (noise(k, n).astype("float32") for k in (0, 1))
    exact = every(np.fft, x.astype(float), y.astype(float), [n])
    with jax.enable_x64(False):
        ours, theirs = (
            as_kernel(lambda *xs: every(jnp.fft, *xs, [n]), x, y),
            every(jnp.fft, x, y, [n]),
        )
    for a, b, want in zip(ours, theirs, exact, strict=True):
        assert a.dtype == np.float32
        assert np.abs(np.asarray(a) - want).max() <= 3 * np.abs(np.asarray(b) - want).max()


def spectral(decay, u):
    def step(u, _):
        return jnp.fft.irfft(decay * jnp.fft.rfft(u - 0.1 * u * u), u.shape[-1]), None

    return jnp.sum(jnp.sin(lax.scan(step, u, length=30)[0]))


def problem(*shape):
    return np.linspace(1, 0.5, shape[-1] // 2 + 1), 0.5 * noise(0, *shape)


@pytest.mark.parametrize("lanes", ["batch", "rows", "whole"])
def test_a_batch_of_spectral_loops_is_one_kernel(lanes):
    args = problem(11, 20)
    check(spectral, *args, argnums=(0, 1), kernel_lanes=lanes)
    text = jax.jit(wb.grad(spectral, config=config(kernel_lanes=lanes))).lower(*args).as_text()
    assert "stablehlo.fft" not in text


@pytest.mark.parametrize(("n", "why"), [(254, "large prime factor"), (2**17, "a large FFT")])
def test_the_library_keeps_what_it_does_better(n, why):
    assert why in str(wb.explain(spectral, *problem(n)))


def by_eigenvalues(p, a):
    def step(a, _):
        a = jnp.tanh(a * jnp.linalg.eigvalsh(a + a.T)) * jnp.sin(a + p) + jnp.exp(-a * a)
        return a, None

    return jnp.sum(lax.scan(step, a, length=500)[0])


@pytest.mark.parametrize(
    ("f", "args", "call"),
    [(spectral, problem(254), "stablehlo.fft"), (by_eigenvalues, (0.3, noise(0, 3, 3)), "syevd")],
)
def test_a_library_is_called_no_more_often_than_by_jax(f, args, call):
    ours, theirs = (jax.jit(x.grad(f, 1)).lower(*args).as_text() for x in (wb, jax))
    assert 0 < ours.count(call) <= theirs.count(call)


def test_a_tape_of_costly_results_may_hold_transforms():
    check(spectral, *problem(20), argnums=(0, 1), store="costly", kernel=False)


def test_a_unitary_transform_and_the_complex_product_that_scales_it():
    def f(fft, x, y):
        z = x + 1j * y
        return fft.fft2(z, norm="ortho"), z.prod(0), z.prod()

    x, y = noise(0, 5, 6), noise(1, 5, 6)
    assert_same(as_kernel(lambda *xs: f(jnp.fft, *xs), x, y), f(np.fft, x, y))
