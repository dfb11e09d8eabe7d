"""A long loop that `jax.jit` would unroll gives the same answer, whether or not it is kept."""

import jax
import numpy as np
import pytest
from support import assert_close, config

import workbench as wb


def catching(x):
    y = 0.0
    for k in range(200):
        try:
            y += x / (1 / k)
        except ZeroDivisionError:
            y += x
    return y


def refilled_buffer(x):
    weights, y = np.ones(3, "float32"), x
    for k in range(3):
        weights[:] = k + 1
        for i in range(200):
            y = y + weights[i % 3] * x
    return y


def time_stamps(x):
    seconds, y = 1.7e9 + 10.0 * np.arange(201), 0.0
    for k in range(200):
        y += x * (seconds[k + 1] - seconds[k])
    for stamp in 1_700_000_000_000 + np.arange(201):
        y += x * (stamp - 1_700_000_000_000)
    return y


def congruential_generator(x):
    seed, y = 1, 0.0
    for _ in range(200):
        seed = (1103515245 * seed + 12345) % 2**31
        y += x if seed % 3 else -2 * x
    return y


def large_intermediates(x):
    y, t = 0.0, 0.0
    for k in range(200):
        t += 0.01
        y += (2**k / 3**k + (t >= 1.0)) * x
    return y


def a_shared_iterator(x):
    numbers, y = iter(range(1000)), 0.0
    for _ in range(200):
        for _, n in zip(range(2), numbers, strict=False):
            y += n * x
    return y


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    @property
    def draw(self):
        return self.rng.normal()


def draws_in_a_property(x):
    source, y = Noisy(), 0.0
    for _ in range(200):
        y += x * source.draw
    return y


def narrow_integers(x):
    bytes_, y = np.arange(200, dtype="uint8"), 0.0
    for k in range(200):
        y += x * (bytes_[k] << 2)
    return y


def mixed_types(x):
    y = 0.0
    for item in [1, 2.5] * 100:
        y += x if isinstance(item, int) else 2 * x
    return y


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        catching,
        refilled_buffer,
        time_stamps,
        congruential_generator,
        large_intermediates,
        a_shared_iterator,
        draws_in_a_property,
        narrow_integers,
        mixed_types,
    ],
)
def test_agrees_with_jax(f, x64):
    with jax.enable_x64(x64):
        assert_close(wb.value_and_grad(f, config=config())(0.7), jax.value_and_grad(f)(0.7), 1e-5)
