"""Gradients of programs with no loop: pairs of points, likelihoods over many rows, and networks."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from jax.scipy import stats

import workbench as wb

#: A loss, and its arguments' shapes at a scale. A list is of weights, and an `int` counts labels.
Program = tuple[Callable[..., Array], Callable[[Callable[[int], int]], tuple[Any, ...]]]
PROGRAMS: dict[str, Program] = {}


def program(shapes: Callable[[Callable[[int], int]], tuple[Any, ...]]) -> Callable[[Any], Any]:
    def register(loss: Callable[..., Array]) -> Any:
        PROGRAMS[loss.__name__] = loss, shapes
        return loss

    return register


def _normalised(x: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def _squared_distances(a: Array, b: Array) -> Array:
    return jnp.sum((a[:, None] - b) ** 2, -1)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(nn.log_softmax(logits), labels[:, None], 1)
    return -jnp.mean(chosen)


@program(lambda n: ((n(1000), 3),))
def lennard_jones(x: Array) -> Array:
    others = ~jnp.eye(len(x), dtype=bool)
    inverse = jnp.where(others, _squared_distances(x, x) + 0.5, 1) ** -3
    return jnp.sum(jnp.where(others, inverse**2 - inverse, 0))


@program(lambda n: ([(), (2,)], (n(1500), 2), (n(900), 2)))
def kernel_density(widths: Any, points: Array, queries: Array) -> Array:
    scale = jnp.exp(widths[0] + widths[1])

    def density(query: Array) -> Array:
        return jnp.mean(jnp.prod(stats.norm.pdf(query, points, scale), -1))

    return jnp.mean(jnp.log(jax.vmap(density)(queries)))


@program(lambda n: ((20, 8), (n(30_000), 8)))
def k_means(centres: Array, x: Array) -> Array:
    return jnp.mean(jnp.min(_squared_distances(x, centres), 1))


@program(lambda n: ([(10,), (10, 5), (10, 5)], (n(20_000), 5)))
def gaussian_mixture(own: Any, x: Array) -> Array:
    weights, means, log_scales = own
    each = stats.norm.logpdf(x[:, None], means, jnp.exp(log_scales)).sum(-1)
    return -jnp.mean(nn.logsumexp(each + nn.log_softmax(weights), 1))


@program(lambda n: ((n(800), 2), (n(800), n(800))))
def neighbour_embedding(y: Array, scores: Array) -> Array:
    affinity = 1 / (1 + _squared_distances(y, y))
    return -jnp.sum(scores**2 * jnp.log(affinity / jnp.sum(affinity)))


@program(lambda n: ((n(1000), 32), (n(1200), 32)))
def mean_discrepancy(a: Array, b: Array) -> Array:
    def similarity(x: Array, y: Array) -> Array:
        squares = jnp.sum(x * x, 1)[:, None] + jnp.sum(y * y, 1) - 2 * x @ y.T
        return jnp.mean(jnp.exp(-squares / 32))

    return similarity(a, a) - 2 * similarity(a, b)


@program(lambda n: ((n(1024), 64), (n(1024), 64)))
def contrastive(a: Array, b: Array) -> Array:
    logits = a @ b.T
    return jnp.mean(nn.logsumexp(logits, 0) + nn.logsumexp(logits, 1) - 2 * jnp.sum(a * b, 1))


@program(lambda n: ((40,), (n(50_000), 40), (n(50_000),)))
def logistic_regression(w: Array, x: Array, y: Array) -> Array:
    return jnp.mean(nn.softplus(-jnp.sign(y) * (x @ w)))


@program(lambda n: ((4,), (n(400_000),), (n(400_000),)))
def robust_curve(p: Array, t: Array, y: Array) -> Array:
    return -jnp.sum(stats.t.logpdf(y, 4, p[0] * jnp.exp(p[1] * t) + p[2], jnp.exp(p[3])))


@program(lambda n: ([(n(2000), 1), (120,), (120,)], (n(2000), 120)))
def item_response(own: Any, answers: Array) -> Array:
    ability, difficulty, sharpness = own
    return -jnp.sum(nn.log_sigmoid(jnp.sign(answers) * jnp.exp(sharpness) * (ability - difficulty)))


@program(lambda n: ([(n(900), 16), (700, 16)], (n(900), 700)))
def factorisation(factors: Any, ratings: Array) -> Array:
    return jnp.sum(jnp.where(ratings > 0, factors[0] @ factors[1].T - ratings, 0) ** 2)


@program(lambda n: ([(100, 128), (128,), (128, 10)], (n(1000), 100), (n(1000), 10.0)))
def classifier(w: Any, x: Array, labels: Array) -> Array:
    return _cross_entropy(nn.relu(x @ w[0] + w[1]) @ w[2], labels)


@program(lambda n: ([(2, 48), (48, 48), (48, 48), (48,)], (n(3000), 2)))
def physics_informed(w: Any, points: Array) -> Array:
    def field(x: Array) -> Array:
        return jnp.tanh(jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]) @ w[3]

    return jnp.mean((jnp.sum(jax.vmap(jax.grad(field))(points) ** 2, 1) - 1) ** 2)


@program(lambda n: ([(192, 384), (384, 192)] * 2, (n(600), 192)))
def residual_network(w: Any, x: Array) -> Array:
    for up, down in zip(w[::2], w[1::2], strict=True):
        x = x + nn.gelu(_normalised(x) @ up) @ down
    return jnp.mean(x**2)


@program(lambda n: ([(1024, 1024)] * 2, (n(256), 1024)))
def wide_network(w: Any, x: Array) -> Array:
    return jnp.mean((jnp.tanh(x @ w[0]) @ w[1]) ** 2)


@program(lambda n: ([(64, 64)] * 2, (n(2048), 64)))
def batch_normalised(w: Any, x: Array) -> Array:
    for own in w:
        x = nn.silu(_normalised((x @ own).T).T)
    return jnp.mean(x**2)


@program(lambda n: ([(64, 2, 32)] * 3, (2, n(600), 64)))
def causal_attention(w: Any, x: Array) -> Array:
    q, k, v = (jnp.einsum("btd,dhe->bthe", x, own) for own in w)
    return jnp.mean(nn.dot_product_attention(q, k, v, is_causal=True) ** 2)


@program(lambda n: ([(5, 5, 1, 8), (3, 3, 8, 16), (16, 10)], (n(32), 28, 28, 1), (n(32), 10.0)))
def small_images(w: Any, x: Array, labels: Array) -> Array:
    for kernel, stride in zip(w[:2], (1, 2), strict=True):
        order = "NHWC", "HWIO", "NHWC"
        x = nn.relu(lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, order))
    return _cross_entropy(x.mean((1, 2)) @ w[2], labels)


@program(lambda n: ([(3, 3, 1, 32), (1, 1, 32, 32)], (n(8), 32, 32, 32)))
def separable_convolution(w: Any, x: Array) -> Array:
    for kernel, groups in zip(w, (32, 1), strict=True):
        order = "NHWC", "HWIO", "NHWC"
        x = nn.silu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, order, groups))
    return jnp.mean(x**2)


@program(lambda n: ([(3, 3, 128, 128)] * 2, (n(4), 16, 16, 128)))
def many_channels(w: Any, x: Array) -> Array:
    for kernel in w:
        order = "NHWC", "HWIO", "NHWC"
        x = nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, order))
    return jnp.mean(x**2)


@program(lambda n: ((n(700), 700), (n(700), 700)))
def total_variation(image: Array, seen: Array) -> Array:
    steps = jnp.diff(image, axis=0)[:, 1:] ** 2 + jnp.diff(image, axis=1)[1:] ** 2
    return jnp.sum((image - seen) ** 2) + jnp.sum(jnp.sqrt(steps + 1e-3))


@program(lambda n: ((n(5000), 32), (n(40_000), float(n(5000))), (n(40_000), float(n(5000)))))
def graph_embedding(table: Array, heads: Array, tails: Array) -> Array:
    return -jnp.mean(nn.log_sigmoid(jnp.sum(table[heads] * table[tails], -1)))


@program(lambda n: ((n(100_000),),))
def rosenbrock(x: Array) -> Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@program(lambda n: ((n(300), 300),))
def spin_lattice(angles: Array) -> Array:
    return -sum(jnp.sum(jnp.cos(angles - jnp.roll(angles, 1, k))) for k in (0, 1))


@program(lambda n: ((n(3000),), (n(3000),)))
def focal_loss(logits: Array, targets: Array) -> Array:
    margins = jnp.sign(targets) * logits
    return jnp.mean(nn.sigmoid(-margins) ** 2 * nn.softplus(-margins))


@program(lambda n: ([(20,)], (n(20_000), 20), (n(20_000), 2.0)))
def proportional_hazards(w: Any, x: Array, events: Array) -> Array:
    risks = x @ w[0]
    return -jnp.sum(events * (risks - lax.cumlogsumexp(risks)))


@program(lambda n: ([(64, 8000)], (n(256), 64), (n(256), 8000.0)))
def many_classes(w: Any, x: Array, labels: Array) -> Array:
    logits = x @ w[0]
    return jnp.mean(nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0])


def arguments(name: str, scale: float, dtype: Any) -> list[Any]:
    """A float at the end of a shape is the number of classes, of which each element names one."""
    rng = np.random.default_rng(0)

    def drawn(shape: Any, spread: float = 1) -> Any:
        if isinstance(shape, list):
            return [drawn(own, 0.1) for own in shape]
        if shape and isinstance(shape[-1], float):
            return jnp.asarray(rng.integers(int(shape[-1]), size=shape[:-1]), jnp.int32)
        return jnp.asarray(spread * rng.normal(size=shape), dtype)

    return list(map(drawn, PROGRAMS[name][1](lambda n: max(round(n * scale), 1))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options, speedups = parser.parse_args(), []
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    for name in options.programs:
        args = arguments(name, options.scale, options.dtype)
        theirs, ours = wb.compare(PROGRAMS[name][0], *args, log=None).itertuples()
        speedups.append(ours.speedup)
        print(
            f"{name:22} {theirs.time_s * 1e3:7.2f} ms {ours.speedup:6.2f}x, compiled in "
            f"{theirs.compile_s:.1f} → {ours.compile_s:.1f} s, temporary memory "
            f"{theirs.temp_bytes / 1e6:.1f} → {ours.temp_bytes / 1e6:.1f} MB, {ours.status}",
            flush=True,
        )
    mean, median = statistics.geometric_mean(speedups), statistics.median(speedups)
    print(f"JAX {jax.__version__}: geometric mean {mean:.2f}x, median {median:.2f}x")


if __name__ == "__main__":
    main()
