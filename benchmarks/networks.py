"""Random programs of the kinds that people train, for the tuner's prior and its benchmark.

Each is a few layers of one theme, with random sizes and functions, under a random loss.
"""

import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Layer = Callable[..., Array]

ACTIVATIONS = [jnp.tanh, jax.nn.relu, jax.nn.silu, jax.nn.softplus, jnp.sin, jax.nn.elu]
PROFILES = [
    lambda r: jnp.exp(-r),
    lambda r: 1 / (1 + r),
    lambda r: jnp.log1p(r),
    lambda r: jnp.sqrt(r + 0.5) * jnp.exp(-0.1 * r),
]


class Network:
    def __init__(self, seed: int) -> None:
        self.pick = random.Random(seed).choice
        self._rng, self._layers, self.weights = np.random.default_rng(seed), [], []
        self.theme = THEMES[seed % len(THEMES)]
        self.x = self.noise(*getattr(self, self.theme)())
        self._loss = self.pick(
            [
                lambda y: jnp.mean((y - 0.5) ** 2),
                lambda y: jnp.mean(jax.nn.logsumexp(y, -1) - y[..., 0]),
                lambda y: jnp.sum(jnp.log1p(y * y)),
            ]
        )

    def __call__(self, weights: list[Any], x: Array) -> Array:
        for layer, own in zip(self._layers, weights, strict=True):
            x = layer(x, *own)
        return self._loss(x)

    def noise(self, *shape: int) -> Array:
        return jnp.asarray(self._rng.normal(size=shape), float)

    def add(self, layer: Layer, *shapes: tuple[int, ...]) -> None:
        self._layers.append(layer)
        self.weights.append([self.noise(*x) * (x[-1] / np.prod(x)) ** 0.5 / 2 for x in shapes])

    def linear(self, inputs: int, outputs: int) -> None:
        f = self.pick(ACTIVATIONS)
        if self.pick([0, 0, 1]):
            self.add(lambda x, a, b: f(x @ a) * (x @ b), *[(inputs, outputs)] * 2)
        else:
            self.add(lambda x, w, b: f(x @ w + b), (inputs, outputs), (outputs,))

    def scaling(self, width: int) -> None:
        axis = self.pick([0, -1])
        self.add(
            lambda x, g: g * x / jnp.sqrt(jnp.mean(x * x, axis, keepdims=True) + 0.1), (width,)
        )

    def dense(self) -> tuple[int, ...]:
        rows, width = self.pick([(64, 384), (300, 128), (1024, 96), (4000, 24), (20_000, 6)])
        for _ in range(self.pick([1, 2, 4])):
            self.linear(width, width)
            if self.pick([0, 1]):
                self.scaling(width)
        return rows, width

    def convolutional(self) -> tuple[int, ...]:
        image = self.pick([(600,), (2000,), (20, 20), (28, 28), (48, 40)])
        first = width = self.pick([1, 2, 3, 4, 8])
        names = ("NWC", "WIO", "NWC") if len(image) == 1 else ("NHWC", "HWIO", "NHWC")
        for _ in range(self.pick([1, 2, 3])):
            groups = width if width > 4 and self.pick([0, 1]) else 1
            features = width if groups > 1 else self.pick([4, 8, 12, 24])
            f, strides = self.pick(ACTIVATIONS), [self.pick([1, 1, 2])] * len(image)

            def layer(x: Array, k: Array, f: Any = f, s: Any = strides, g: int = groups) -> Array:
                return f(lax.conv_general_dilated(x, k, s, "SAME", None, None, names, g))

            self.add(layer, (*[self.pick([3, 3, 5])] * len(image), width // groups, features))
            width = features
        return self.pick([4, 12]), *image, first

    def mixing(self) -> tuple[int, ...]:
        batch, length, width = self.pick([(32, 40, 16), (6, 200, 48), (2, 600, 8), (1, 900, 24)])

        def layer(x: Array, a: Array, b: Array, c: Array) -> Array:
            return x + jax.nn.softmax((x @ a) @ (x @ b).mT / 4) @ (x @ c)

        self.add(layer, *[(width, width)] * 3)
        if self.pick([0, 1]):
            self.linear(width, width)
        return batch, length, width

    def recurrent(self) -> tuple[int, ...]:
        iterations, batch, n = self.pick([(400, 1, 24), (150, 4, 20), (80, 16, 48), (30, 64, 64)])

        def plain(h: Array, x: Array, a: Array, b: Array, c: Array) -> Array:
            return jnp.tanh(h @ a[:n] + x @ b[:n] + c[0])

        def gated(h: Array, x: Array, a: Array, b: Array, c: Array) -> Array:
            both = jnp.concatenate([h, x], -1)
            keep, reset = jax.nn.sigmoid(both @ a), jax.nn.sigmoid(both @ b)
            return keep * h + (1 - keep) * jnp.tanh(jnp.concatenate([reset * h, x], -1) @ c)

        cell = self.pick([plain, gated])

        def layer(xs: Array, *own: Array) -> Array:
            return lax.scan(lambda h, x: (cell(h, x, *own),) * 2, 0 * xs[0], xs)[1]

        self.add(layer, *[(2 * n, n)] * 3)
        return iterations, batch, n

    def interacting(self) -> tuple[int, ...]:
        count, width = self.pick([(300, 2), (700, 2), (900, 3), (400, 6), (250, 20)])
        f, pushes = self.pick(PROFILES), self.pick([0, 1])

        def layer(x: Array, scale: Array) -> Array:
            gaps = (x := x * (1 + scale))[None] - x[:, None]
            strength = f(jnp.square(gaps).sum(2))
            return (strength[..., None] * gaps).mean(1) if pushes else strength.mean(0)[None]

        self.add(layer, (width,))
        return count, width

    def prototypes(self) -> tuple[int, ...]:
        sizes = [(20_000, 5, 2), (6000, 24, 4), (3000, 40, 12), (10_000, 10, 10), (1000, 50, 40)]
        (rows, count, width), f = self.pick(sizes), self.pick(PROFILES)
        norm = self.pick([jnp.square, jnp.abs])

        def layer(x: Array, centres: Array, scales: Array) -> Array:
            return f(jnp.sum(norm(x[:, None, :] - centres[None]), axis=2) * jnp.exp(scales))

        self.add(layer, (count, width), (count,))
        return rows, width

    def pointwise(self) -> tuple[int, ...]:
        rows, width = self.pick([(100_000, 3), (20_000, 12), (600, 500), (8, 40_000)])
        for _ in range(self.pick([1, 2, 3])):
            f = self.pick(ACTIVATIONS)
            self.add(lambda x, a, b, f=f: x * f(a * x + b), (width,), (width,))
            if self.pick([0, 1]):
                self.add(lambda x, a: x * jax.nn.softmax(a * x), (width,))
        return rows, width


THEMES = "dense convolutional mixing recurrent interacting prototypes pointwise".split()
