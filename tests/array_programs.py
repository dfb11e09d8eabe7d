"""Random loops over arrays of awkward shapes, which use every way to move or index elements.

A program is a function of its seed. Its values stay bounded, so that rounding does not grow.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = 1, 2, 3, 4, 5, 7, 8, 9, 16, 19, 33
OPERATIONS = []


def operation(function):
    OPERATIONS.append(function)
    return function


def shape_from(rng):
    while math.prod(shape := rng.choices(SIZES, k=rng.choice([1, 1, 2, 2, 3]))) > 700:
        pass
    return tuple(shape)


def fitted(rng, x, shape):
    """An array of this shape that is made of the elements of `x`."""
    if x.shape == shape:
        return x
    if x.ndim > len(shape) or rng.random() < 0.15:
        return jnp.resize(x, shape)
    x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
    x = x[tuple(slice(n) for n in shape)]
    widths = [(0, n - own if own > 1 else 0) for n, own in zip(shape, x.shape, strict=True)]
    return jnp.broadcast_to(jnp.pad(x, widths, rng.choice(["constant", "edge"])), shape)


def indices_from(rng, y, shape, n):
    """They depend on the data, and some are out of range."""
    phase = lax.stop_gradient(fitted(rng, y, shape)) + np.arange(math.prod(shape)).reshape(shape)
    return jnp.floor(jnp.sin(7.3 * phase + 0.41) * (n + 2) + 0.37).astype(rng.choice(["i4", "i2"]))


@operation
def arithmetic(rng, x, y):
    y = fitted(rng, y, x.shape)
    return rng.choice(
        [
            lambda: 0.5 * x * y - 0.3 * y,
            lambda: jnp.tanh(x + y),
            lambda: x / (1.5 + y * y),
            lambda: jnp.where(x > 0.1234, jnp.sin(y), 0.3 - x),
            lambda: jnp.clip(x - 0.7 * y, -0.61, 0.83),
            lambda: jnp.exp(-x * x) * jnp.log1p(y * y),
            lambda: (1.1 + x * x) ** (0.3 * jnp.cos(y)) - 1,
        ]
    )()


@operation
def rearranged(rng, x, y):
    axis = rng.randrange(x.ndim)
    return rng.choice(
        [
            lambda: jnp.transpose(x, rng.sample(range(x.ndim), x.ndim)),
            lambda: jnp.flip(x, axis),
            lambda: x.reshape(rng.sample(x.shape, x.ndim)),
            lambda: x.ravel(),
            lambda: lax.slice_in_dim(
                x, rng.randrange(x.shape[axis]), None, rng.randint(1, 3), axis
            ),
            lambda: jnp.stack([x, fitted(rng, y, x.shape)], axis).sum(rng.randrange(x.ndim)) / 9,
        ]
    )()


@operation
def stencil(rng, x, y):
    axis, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    if rng.random() < 0.5:
        return 0.3 * (
            jnp.roll(x, rng.randint(-9, 9), axis) + jnp.roll(x, (1, -1), (axis, other)) - x
        )
    wide = jnp.pad(x, 1, rng.choice(["constant", "edge", "wrap"]))
    shifts = ([rng.randint(0, 2) for _ in x.shape] for _ in range(3))
    return 0.3 * sum(wide[tuple(map(slice, k, np.add(k, x.shape)))] for k in shifts)


@operation
def padded(rng, x, y):
    config = [
        (rng.randint(-(n > 2), 2), rng.randint(-(n > 2), 2), rng.random() < 0.3) for n in x.shape
    ]
    return lax.pad(x, y.ravel()[0], [tuple(map(int, own)) for own in config])


@operation
def reduced(rng, x, y):
    axes = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
    # Equal elements would make the derivative of an extreme depend on rounding.
    apart = x + 1e-3 * np.sin(np.arange(x.size)).reshape(x.shape)
    total = rng.choice([jnp.mean, jnp.mean, jnp.max, jnp.min])(apart, axes, keepdims=True)
    return total if rng.random() < 0.5 else (x - total) / 2


@operation
def multiplied(rng, x, y):
    axis, n = rng.randrange(x.ndim), rng.choice(SIZES)
    weights = fitted(rng, y, rng.choice([(n, x.shape[axis]), (x.shape[axis],)]))
    if x.ndim > 1 and rng.random() < 0.3:
        return jnp.einsum("a...,a...->a", x, fitted(rng, y, x.shape)) / x[0].size
    return jnp.atleast_1d(jnp.tensordot(x, weights, (axis, -1))) / x.shape[axis]


@operation
def gathered(rng, x, y):
    axis, mode = rng.randrange(x.ndim), rng.choice(["clip", "fill"])
    if rng.random() < 0.3:
        indices = indices_from(rng, y, x.shape, x.shape[axis])
        return jnp.take_along_axis(x, indices, axis, mode=mode, fill_value=0.5)
    indices = indices_from(rng, y, rng.choice([(), (2,), (11,)]), x.shape[axis])
    return jnp.atleast_1d(jnp.take(x, indices, axis, mode=mode, fill_value=0.25))


@operation
def scattered(rng, x, y):
    axis, shape = rng.randrange(x.ndim), rng.choice([(), (), (3,), (10,)])
    indices = indices_from(rng, y, shape, x.shape[axis])
    if rng.random() < 0.3:
        indices = np.array(rng.choices(range(x.shape[axis]), k=math.prod(shape))).reshape(shape)
    place = x.at[(slice(None),) * axis + (indices,)]
    part = jnp.resize(y, place.get(mode="clip").shape) / 4
    way = place.add if shape or rng.random() < 0.5 else place.set
    return way(part, mode=rng.choice(["drop", "clip"]))


@operation
def windowed(rng, x, y):
    sizes = tuple(rng.choice([1, n, rng.randint(1, n)]) for n in x.shape)
    is_static = rng.random() < 0.4
    starts = [
        np.int32(rng.randrange(n)) if is_static else indices_from(rng, y, (1,), n)[0].astype("i4")
        for n in x.shape
    ]
    part = lax.dynamic_slice(x, starts, sizes)
    if rng.random() < 0.3:
        return part
    new = rng.choice([lambda: fitted(rng, y, sizes), lambda: part * 0.5, lambda: jnp.flip(part)])()
    return lax.dynamic_update_slice(x, new, rng.choice([starts, starts[::-1]]))


@operation
def ordered(rng, x, y):
    axis = rng.randrange(x.ndim)
    if rng.random() < 0.5:
        return lax.cumsum(x, axis, reverse=rng.random() < 0.5) / x.shape[axis]
    return jnp.sort(x + 1e-3 * np.cos(np.arange(x.size)).reshape(x.shape), axis)


def computed(rng, pool, count, depth):
    """Adds to `pool`, and returns it."""
    for _ in range(count):
        x, y = rng.choice(pool[-4:]), rng.choice(pool)
        if depth < 2 and rng.random() < 0.12:
            pool += rng.choice([looped, branched])(rng, pool, depth + 1)
        elif (new := rng.choice([*OPERATIONS, arithmetic, arithmetic])(rng, x, y)).size < 3000:
            pool.append(new)
    return pool


def branched(rng, pool, depth):
    like = rng.choices(pool, k=2)

    def arm(seed):
        def run():
            own = random.Random(seed)
            made = computed(own, list(pool), own.randint(0, 2), depth)
            return [fitted(own, own.choice([made[-1], x]), x.shape) for x in like]

        return run

    arms = [arm(rng.random()) for _ in range(rng.randint(2, 3))]
    return lax.switch(indices_from(rng, pool[-1], (1,), 1)[0], arms)


def looped(rng, pool, depth):
    length, seed = rng.choice([2, 5, 11]), rng.random()
    inits = rng.choices(pool, k=rng.randint(1, 3))
    rows = jnp.resize(rng.choice(pool), (length, *rng.choice(pool).shape))

    def step(state, row):
        own = random.Random(seed)
        made = computed(own, [*pool, row, *state], own.randint(2, 6), depth)
        nexts = [
            fitted(own, own.choice([*made[-3:], *state]), x.shape) * own.choice([1, 1, 0.9])
            for x in state
        ]
        nexts[0] = jnp.sin(fitted(own, made[-1], state[0].shape) + state[0] / 2)
        return nexts, own.choice(made[-4:])

    finals, stack = lax.scan(step, inits, rows, reverse=rng.random() < 0.3)
    return [stack[rng.randrange(length)], stack.mean(0), *finals]


def program(seed):
    """A function and its arguments. It may be a batch, a gradient, or both."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shapes, inner = [shape_from(rng) for _ in range(3)], rng.random()

    def member(*arrays):
        return looped(random.Random(inner), list(arrays), 1)

    f, axes = member, [None] * 3
    if rng.random() < 0.6:
        size, axes = rng.choice([3, 8, 13, 37]), [0, rng.choice([None, 0, 1]), None]
        f = jax.vmap(member, axes)
        shapes = [
            x if k is None else (*x[:k], size, *x[k:]) for x, k in zip(shapes, axes, strict=True)
        ]

    def loss(*arrays):
        return sum(jnp.mean(jnp.cos(x + 0.3)) for x in f(*arrays))

    args = [data.uniform(-1, 1, shape) for shape in shapes]
    return (jax.value_and_grad(loss, (0, 1, 2)) if rng.random() < 0.6 else f), args
