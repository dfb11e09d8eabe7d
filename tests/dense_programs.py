"""Random losses with no loop, on arrays that have an element for each pair of points."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn


def _pairs(rng, a, b):
    return rng.choice(
        [
            lambda: jnp.sum((a[:, None] - b) ** 2, -1) / a.shape[1],
            lambda: a @ b.T / a.shape[1],
            lambda: jnp.sin(a[:, :1] * b[:, 0]),
            lambda: jnp.max(jnp.abs(a[:, None] - b + 0.1), -1),
            lambda: jax.vmap(lambda x: jax.vmap(lambda y: jnp.tanh(x @ y))(b))(a),
        ]
    )()


def _changed(rng, x, earlier, a, b):
    axis, (n, m) = rng.choice([0, 1, None]), x.shape
    return rng.choice(
        [
            lambda: jnp.tanh(x),
            lambda: x * rng.choice(earlier),
            lambda: x - x.mean(axis, keepdims=True),
            lambda: x / jnp.sqrt(1 + jnp.mean(x * x, axis, keepdims=True)),
            lambda: 10 * nn.softmax(x, axis),
            lambda: jnp.where(jnp.arange(n)[:, None] >= jnp.arange(m), x, 0.5),
            lambda: x + jnp.sin(x @ b / m) @ b.T,
            lambda: x + a @ jnp.cos(a.T @ x / n),
            lambda: x + x.T if n == m else x[::-1],
            lambda: x * jnp.roll(x, 1, axis or 0),
            lambda: x + _pairs(rng, a, b),
            lambda: x * x[jnp.arange(n), jnp.arange(n) * 7 % m][:, None],
            lambda: x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape),
            lambda: x + (x @ x.T / m).mean(0)[:, None],
        ]
    )()


def _total(rng, x):
    return rng.choice(
        [
            lambda: jnp.mean(x**2),
            lambda: jnp.mean(nn.logsumexp(x, rng.choice([0, 1]))),
            lambda: jnp.log1p(jnp.mean(jnp.sin(x) ** 2)),
            lambda: jnp.mean(jnp.sin(x).mean(0) ** 2) + jnp.mean(jnp.cos(x.mean(1))),
        ]
    )()


def program(seed):
    """A loss, which also gives an array on the way, and its arguments."""
    sizes = np.random.default_rng(seed)
    n, m, d = *sizes.choice([67, 72, 96, 131], 2), sizes.choice([1, 3, 5, 18])
    is_alone, has_batch = sizes.random(2) < 0.3

    def loss(a, b):
        rng, b = random.Random(seed), a if is_alone else b
        arrays = [_pairs(rng, a, b)]
        for _ in range(rng.randint(0, 4)):
            arrays.append(_changed(rng, arrays[-1], arrays, a, b))
        shown = rng.choice(arrays)
        return _total(rng, arrays[-1]), shown if rng.random() < 0.2 else shown.sum(1)

    def batched(a, b):
        totals, shown = jax.vmap(loss, (0, None))(a, b)
        return totals.sum(), shown

    a, b = sizes.normal(size=(3, n, d)), sizes.normal(size=(m, d))
    return (batched, (a, b)) if has_batch else (loss, (a[0], b))


def _stepped(rng, x, earlier, y):
    axis, other = rng.randrange(x.ndim), rng.choice(earlier)
    n, ends = x.shape[axis], [(int(k == axis), 0) for k in range(x.ndim)]
    places, groups = jnp.arange(n) * 7 % n, (40 * y).astype(int) % 9
    return rng.choice(
        [
            lambda: nn.softplus(x) * y,
            lambda: jnp.sqrt(1 + x * x) - other,
            lambda: jnp.where(x > y, jnp.sin(other), x / 2),
            lambda: jnp.clip(x, -1, 1) + jnp.exp(-other * other),
            lambda: x - jnp.roll(other, rng.choice([-1, 1, 3]), axis),
            lambda: jnp.pad(jnp.diff(x, axis=axis), ends),
            lambda: jnp.take(x, places, axis) * jnp.cos(y),
            lambda: x.at[0].set(other[-1]),
            lambda: x + jnp.cumsum(other, axis) / n,
            lambda: (x - other.mean()) / (1 + x.std()),
            lambda: x / (1 + jnp.abs(other).max(axis, keepdims=True)),
            lambda: x + nn.log_softmax(other, axis),
            lambda: x * jnp.sin(other.ravel()[:9])[groups],
            lambda: x - (jnp.ones(9).at[groups + 1].add(jnp.cos(other)) / x.size)[groups],
        ]
    )()


def pointwise_program(seed):
    """A loss whose arrays are no larger than its arguments: elementwise work, stencils and sums."""
    sizes = np.random.default_rng(seed)
    shapes = (600,), (4099,), (37, 41), (300, 3), (9, 10, 11), (20, 700)
    shape = shapes[sizes.integers(len(shapes))]

    def loss(x, y):
        rng, arrays = random.Random(seed), [x]
        for _ in range(rng.randint(1, 5)):
            arrays.append(_stepped(rng, arrays[-1], arrays, y))
        first, second = jnp.mean(arrays[-1] ** 2), jnp.mean(jnp.sin(rng.choice(arrays) * y))
        return rng.choice([first + second, jnp.sqrt(first) * second]), rng.choice([*arrays, second])

    return loss, (sizes.normal(size=shape), sizes.normal(size=shape))
