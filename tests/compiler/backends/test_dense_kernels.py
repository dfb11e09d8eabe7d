"""Programs with no loop, as kernels that take a few rows at a time."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense_programs import pointwise_program, program
from jax import lax, nn
from kernels import (
    agrees,
    assert_same,
    between_guards,
    call_of,
    random_schedule,
    region_of,
    stored_by,
)
from support import assert_close, check, config, noise, operations, rules, seeds, temp_bytes

import workbench as wb
from workbench import devices
from workbench.compiler.backends.kernel.lanes import lane_axes
from workbench.compiler.backends.kernel.schedule import Chunking
from workbench.compiler.backends.kernel.tiling import tiled

SEEDS = seeds(0, 14)


def random_tiles(seed, width):
    rng = random.Random(seed)

    def choose(sweep):
        members = min(rng.choice([1, 2, 7, 16, 24, 40]), sweep.size - 1)
        chunking = Chunking(members, 0, rng.random() < 0.7, rng.choice([1, 2, 3, 200]))
        return chunking if rng.random() < 0.9 else None

    def finish(body, axes):
        body = tiled(body, choose, finish, axes)
        return body, rng.choice([lane_axes(body, width), axes, {}])

    return lambda region: tiled(region, choose, finish, {})


def kernels_in(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("custom_call @workbench_kernel")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_in_random_tiles(seed):
    make = program if seed % 3 else pointwise_program
    (loss, args), (schedule, _) = make(seed), random_schedule(seed)
    f = jax.value_and_grad(loss, (0, 1), has_aux=True)
    call = call_of(region_of(f, *args)[0], schedule, tiles=random_tiles(seed, schedule.width))
    want = jax.tree.leaves(jax.jit(f)(*args))
    assert_same(jax.jit(call)(*args), want, 1e-9)
    assert_same(between_guards(call.kernel, args, at_end=seed % 2), want, 1e-9)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.parametrize("make", [program, pointwise_program])
def test_random_programs_by_default(make, seed):
    loss, args = make(seed + 5000)
    got = wb.value_and_grad(loss, (0, 1), has_aux=True, config=config())(*args)
    assert_same(got, jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(*args), 1e-9)


def potential(x):
    d = x[:, None] - x
    return jnp.sum(lax.rsqrt(jnp.sum(d * d, -1) + 0.01))


def mixture(means, x):
    return -jnp.mean(nn.logsumexp(-jnp.sum((x[:, None] - means) ** 2, -1), axis=1))


def contrastive(a, b):
    logits = a @ b.T
    return jnp.mean(nn.logsumexp(logits, 0) + nn.logsumexp(logits, 1))


def attention(q, kv):
    return jnp.sum(jnp.sin(nn.softmax(q @ kv.T) @ kv))


def orbits(x):
    return jnp.sum(lax.fori_loop(0, 3, lambda _, x: x - 1e-4 * jax.grad(potential)(x), x) ** 2)


def test_a_pair_potential_has_the_forces_of_its_formula(rtol):
    x = noise(0, 203, 3)
    d = x[:, None] - x
    want = -2 * np.sum(d * (np.sum(d * d, -1, keepdims=True) + 0.01) ** -1.5, 1)
    ours = wb.grad(potential, config=config())
    assert_close(ours(jnp.asarray(x)), want.astype(jnp.asarray(x).dtype), rtol)
    assert kernels_in(ours, x) == 1


@pytest.mark.parametrize("n", [2000, 500_000])
def test_a_mean_and_its_gradient_take_one_pass_that_stores_only_the_gradient(n, rtol):
    def loss(x, y):
        return jnp.mean(nn.softplus(x * y) * jnp.exp(-x * x))

    x, y = noise(0, n), noise(1, n)
    first, second = np.logaddexp(0, x * y), np.exp(-x * x)
    gradient = (y / (1 + np.exp(-x * y)) - 2 * x * first) * second / n
    ours = wb.value_and_grad(loss, config=config())
    assert n <= stored_by(ours, x, y) < 1.01 * n
    assert_same(ours(x, y), jax.tree.map(jnp.asarray, (np.mean(first * second), gradient)), rtol)


def test_a_stencil_is_one_kernel(rtol):
    def energy(x):
        return jnp.sum(jnp.diff(x, axis=0) ** 2) / 2

    x, ours = noise(0, 50, 60), wb.grad(energy, config=config())
    want = -np.diff(np.pad(x, ((1, 1), (0, 0)), "edge"), 2, axis=0)
    assert kernels_in(ours, x) == 1
    assert_same(ours(x), jnp.asarray(want), rtol)


def test_terms_are_added_to_their_groups_a_chunk_at_a_time(rtol):
    def loss(means, groups, y):
        return jnp.sum(jnp.cosh(means[groups] - y))

    # No size of chunk divides a prime, so the last chunk repeats some rows.
    means, y = noise(0, 20), noise(1, n := 200_003)
    groups = np.random.default_rng(2).integers(20, size=n)
    want = np.bincount(groups, np.sinh(means[groups] - y))
    ours = wb.value_and_grad(loss, config=config())
    assert_same(ours(means, groups, y)[1], jnp.asarray(want), rtol)
    assert temp_bytes(ours, means, groups, y) < 2**18 * devices.cores()


def cross_entropy(logits, labels):
    chosen = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return jnp.sum(nn.logsumexp(logits, 1) - chosen)


def test_the_readers_of_one_array_share_a_kernel(rtol):
    logits, labels = noise(0, 40, 900), np.arange(40) * 7
    want = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(900)[labels]
    ours = wb.value_and_grad(cross_entropy, config=config())
    assert kernels_in(ours, logits, labels) == 1
    assert_same(ours(logits, labels)[1], jnp.asarray(want), rtol)


def test_the_work_between_products_may_be_a_kernel_without_them():
    def loss(w, x, labels):
        return cross_entropy(x @ w, labels)

    # Each chunk of rows would go over all the weights, which are larger than the cache.
    args = noise(0, 64, 8000) / 8, noise(1, 256, 64), np.arange(256) * 7
    ours = wb.grad(loss, config=config())
    with jax.enable_x64(False):
        assert kernels_in(ours, *args) == 1
        assert jax.jit(ours).lower(*args).as_text().count("dot_general") == 2
        assert_same(ours(*args), jax.jit(jax.grad(loss))(*args), 1e-5)


def test_a_kernel_that_is_switched_off_leaves_no_smaller_one():
    def loss(w, x, labels):
        return cross_entropy(x @ w, labels)

    args = noise(0, 4, 900), noise(1, 900, 4), np.arange(900)
    decisions = wb.explain(loss, *args, config=config()).trace["decisions"]
    (site,) = (x["site"] for x in decisions if x["name"] == "kernel" and x["choice"])
    assert kernels_in(wb.grad(loss, config=config(**{f"kernel@{site}": False})), *args) == 0


@pytest.mark.parametrize("f", [potential, mixture, contrastive, attention, orbits])
def test_memory_grows_with_the_points_and_not_with_the_pairs(f):
    def needed(n):
        args = [jax.ShapeDtypeStruct((n, 6), np.float32)] * f.__code__.co_argcount
        return temp_bytes(wb.value_and_grad(f, config=config()), *args)

    with jax.enable_x64(False):
        assert needed(40_000) < 2**21 * devices.cores() + 100 * 40_000 * 6 * 4


def test_the_trace_says_what_was_fused_and_the_decisions_act():
    args = noise(0, 9, 4), noise(1, 1500, 4)
    assert "fuse-rows" in rules(trace := check(mixture, *args))
    assert "compiled to a kernel" in trace["notes"][0]
    assert "fuse-rows" not in rules(check(mixture, *args, kernel=False))
    check(mixture, *args, kernel_tile=8)
    whole, tiles = (wb.grad(mixture, config=config(kernel_tile=n)) for n in (0, 32))
    assert temp_bytes(tiles, *args) < temp_bytes(whole, *args) / 2


def test_jaxs_transformations_of_a_coarsened_loss():
    x, ours = jnp.asarray(noise(0, 300, 2)), wb.coarsen(potential, config=config())
    assert temp_bytes(jax.grad(ours), x) < 300 * 300 * 8
    for transform in (
        jax.grad,
        lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),)),
        lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (jnp.cos(x),)),
        lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x])),
    ):
        assert_close(jax.jit(transform(ours))(x), jax.jit(transform(potential))(x))


def test_a_derivative_that_has_only_a_forward_mode_keeps_it():
    @jax.custom_jvp
    def squared(x):
        return x * x

    @squared.defjvp
    def _(primals, tangents):
        return squared(*primals), jax.pure_callback(
            np.multiply, *primals, 2 * primals[0], *tangents
        )

    x, ours = jnp.asarray(noise(0, 5000)), wb.coarsen(lambda x: squared(x).sum(), config=config())
    assert_close(jax.jvp(ours, (x,), (jnp.ones_like(x),))[1], 2 * x.sum())


def test_rows_that_the_last_chunk_repeats_count_once_even_if_infinite():
    x = noise(0, 4099, 8)
    x[4090, 2] = np.inf

    def loss(w, x):
        return jnp.sum(jnp.abs(x @ w))

    ours = wb.value_and_grad(loss, config=config(kernel=True, kernel_tile=512))
    assert_same(ours(noise(1, 8), x), jax.value_and_grad(loss)(noise(1, 8), x))


def test_a_long_float32_sum_over_chunks_keeps_its_digits():
    x = np.abs(noise(0, 400_000, 1)).astype(np.float32) + 1

    def loss(w, x):
        return jnp.sum((x @ w) ** 2)

    with jax.enable_x64(False):
        ours = wb.grad(loss, config=config(kernel=True, kernel_tile=2))(jnp.ones(1), x)
    np.testing.assert_allclose(ours, 2 * np.sum(x.astype(float) ** 2), rtol=3e-7)


def test_a_large_plain_product_is_left_to_the_library():
    def loss(w, x):
        return jnp.sum(jnp.tanh(x @ w))

    square = jax.ShapeDtypeStruct((1024, 1024), np.float64)
    assert jax.jit(wb.grad(loss)).lower(square, square).as_text().count("dot_general") == 2


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_convolutions_and_pooling(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2]), rng.choice([1, 1, 2, 3])

    def numbers(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    orders = [tuple(rng.sample(range(rank + 2), rank + 2)) for _ in range(3)]
    x = noise(seed, 3, groups * rng.choice([1, 2]), *numbers(9, 12, 17))
    w = noise(seed + 1, groups * rng.choice([1, 3]), x.shape[1] // groups, *numbers(1, 2, 3))
    x, w = (own.transpose(np.argsort(order)) for own, order in zip((x, w), orders, strict=False))
    padding = list(zip(numbers(-1, 0, 2), numbers(0, 1), strict=True))
    options = numbers(1, 2), padding, numbers(1, 1, 2), numbers(1, 2)
    window, strides, ends = [1, 1, *numbers(1, 2, 3)], [1, 1, *numbers(1, 2)], rng.random() < 0.5

    def loss(x, w):
        y = lax.conv_general_dilated(x, w, *options, lax.ConvDimensionNumbers(*orders), groups)
        start, extreme = (-np.inf, lax.max) if ends else (np.inf, lax.min)
        # The clipping makes ties.
        y = jnp.clip(y.transpose(orders[2]), -1, 1) + 0.1 * (y - lax.stop_gradient(y)).transpose(
            orders[2]
        )
        return jnp.sum(jnp.sin(lax.reduce_window(y, start, extreme, window, strides, "SAME")))

    agrees(jax.value_and_grad(loss, (0, 1)), x, w, schedule=random_schedule(seed)[0])


def flops(fn, *args):
    return jax.jit(fn).lower(*args).compile().cost_analysis()["flops"]


def test_a_small_convolution_is_a_kernel_too(rtol):
    def misfit(taps, x):
        return jnp.sum(jnp.convolve(x, taps) ** 2) / 2

    taps, x = noise(0, 5), noise(1, 60)
    want = np.correlate(np.convolve(x, taps), x, "valid")
    assert kernels_in(wb.grad(misfit), taps, x) == 1
    np.testing.assert_allclose(wb.grad(misfit)(taps, x), want, rtol=10 * rtol)
    both = jax.vmap(wb.grad(misfit), (0, None))(jnp.stack([taps, 2 * taps]), x)
    np.testing.assert_allclose(both, [want, 2 * want], rtol=10 * rtol)


def test_xla_does_not_repeat_a_residual_stream_for_each_layer():
    def network(weights, x):
        for w in weights:
            x = x + jnp.tanh(x.mean(1, keepdims=True) * w)
        return jnp.sum(x**2)

    x, ours = noise(0, 40, 128), wb.grad(network, config=config(kernel=False))
    assert flops(ours, list(noise(1, 24, 128)), x) < 2.3 * flops(ours, list(noise(1, 12, 128)), x)
    check(network, list(noise(1, 8, 128)), x, kernel=False)


def test_a_causal_mask_needs_no_guard_on_the_queries_and_a_padding_mask_does():
    def scores(mask):
        return lambda q, k: jnp.sum(jnp.where(mask, jnp.sin(q @ k.T), 0))

    q, k, causal = noise(0, 70, 2), noise(1, 70, 2), np.tri(70, dtype=bool)
    padded = causal & (np.arange(70) < 69)[:, None]
    guards = [sum(op.kind == "any" for op in operations(scores(x), q, k)) for x in (causal, padded)]
    assert guards[0] < guards[1]
    want, k[69] = jax.grad(scores(padded))(q, k), np.nan
    assert_close(wb.grad(scores(padded), config=config())(q, k), want)
