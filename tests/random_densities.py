"""Seeded random sums over rows of data, most of which can be summarised."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import kl_div, logsumexp, xlog1py, xlogy

SIZE = 24


def _columns(r, rows):
    seen = r.random(rows) < r.uniform(0.1, 0.9)
    x = r.normal(size=(rows, 3))
    x[:, 2] = r.choice([x[:, 2], x[:, 0], 0 * x[:, 0]])
    centre, spread = r.choice([0.003, 1, 10, 2e4]), r.choice([1e-2, 1e-3, 1e-4])
    return {
        "x": x,
        "y": r.normal(r.choice([0, 30]), 1, rows),
        "t": r.uniform(-1, 1, rows),
        "w": r.gamma(3, r.choice([0.01, 1, 100]), rows),
        "g": r.integers(-3, 3, rows),
        "h": np.sort(r.integers(0, 4, rows)),
        "k": r.poisson(2, rows),
        "few": r.integers(0, 2, (rows, 3)).astype(float),
        "seen": seen,
        "close": centre * (1 + spread * r.normal(size=rows)),
        "scales": np.array([centre, spread]),
    }


def _discrete(p, d):
    return [
        lambda: p[0],
        lambda: p[1:7][d["g"]],
        lambda: jnp.take(p[7:11], d["h"]),
        lambda: p[:24].reshape(6, 4)[d["g"], d["h"]],
        lambda: d["few"] @ p[11:14],
        lambda: jnp.tanh(p[14] * d["k"]),
        lambda: jnp.where(d["seen"], p[15], -p[16]),
        lambda: jax.nn.one_hot(d["h"], 4) @ p[17:21],
        lambda: logsumexp(d["few"] * p[:3], axis=1),
        lambda: jnp.max(d["few"] + p[3:6], axis=1),
        lambda: lax.stop_gradient(p[21]) * p[22],
        lambda: jnp.roll(p[7:11][d["h"]], 5),
        lambda: jnp.clip(p[1:7], -0.1, 0.2)[d["g"]],
    ]


def _continuous(p, d):
    return [
        lambda: d["x"] @ p[:3],
        lambda: jnp.einsum("k,nk->n", p[3:6] ** 2, d["x"]),
        lambda: d["t"] * p[6:12][d["g"]],
        lambda: (d["x"] * p[:12].reshape(4, 3)[d["h"]]).sum(1),
        lambda: p[12] * (d["t"] - p[13]),
        lambda: jnp.polyval(p[14:17], d["t"]),
        lambda: jnp.where(d["seen"], d["t"] * p[17], d["x"][:, 1] / jnp.exp(p[18])),
        lambda: jnp.concatenate([d["t"][:40] * p[19], p[20] - d["t"][40:]]),
        lambda: (d["t"] * p[21])[::-1],
        lambda: jnp.exp(p[22] + d["t"]),
        lambda: p[23] / d["w"] * d["w"].mean(),
        lambda: (d["x"] @ p[:6].reshape(3, 2))[:, 1],
    ]


def _terms(d, level, other, mean):
    y, w, k, rate = d["y"], d["w"], 1.0 * d["k"], jnp.exp(other)
    return [
        lambda: (y - mean) ** 2,
        lambda: ((mean - y) / rate) ** 2 + 2 * jnp.log(rate),
        lambda: (y - mean) * (y - mean) * rate,
        lambda: (y - mean) * (d["t"] - level),
        lambda: jnp.square(y - mean) / (rate * w) + jnp.log(rate * w),
        lambda: (y - level) * rate,
        lambda: mean * y - level,
        lambda: xlogy(k, w * rate) - w * rate,
        lambda: xlogy(level, w / rate) - jnp.sqrt(w * rate),
        lambda: xlog1py(k, -jax.nn.sigmoid(level)) + xlog1py(other, w),
        lambda: k * level - jax.nn.softplus(level),
        lambda: jnp.cos(y - level) * rate + jnp.sin(other + d["t"]),
        lambda: jnp.where(level > 0, (y - mean) ** 2, mean * other),
        lambda: jnp.where(d["seen"], (y - mean) ** 2, jnp.exp(level - d["t"])),
        lambda: jax.lax.lgamma(k + rate) + jnp.tanh(mean),
        lambda: (d["x"] - jnp.atleast_1d(level + 0 * y)[:, None]) ** 2 @ jnp.arange(3.0),
        lambda: rate / w + (w * level) ** 3,
    ]


def _cancelling(d, level, other):
    """Near a close fit, their addends are far larger than they are."""
    (centre, spread), y, w = d["scales"], d["close"], d["w"]
    fit, t = centre * (1 + spread * level), d["t"]
    return [
        lambda: y / fit - jnp.log(y / fit) - 1,
        lambda: xlogy(y, y / fit) - y + fit,
        lambda: y * w * jnp.log(y * w / (fit * w)) - (y * w - fit * w),
        lambda: kl_div(y, fit),
        lambda: y * jnp.log(y) - y * jnp.log(fit),
        lambda: y * y - 2 * y * fit + fit**2,
        lambda: y * fit - fit**2 / 2 - y**2 / 2,
        lambda: (t - spread * level) ** 2 - t**2,
        lambda: (t - level) ** 2 - (t - level - spread * other) ** 2,
        lambda: 1 - jnp.cos((y - fit) / centre),
        lambda: jnp.exp(y / centre - fit / centre) - 1 - (y - fit) / centre,
        lambda: jnp.sqrt(y / fit) + jnp.sqrt(fit / y) - 2,
    ]


def _powers(d, level, other):
    """The factor of the data, or that of the parameters, is out of range by itself."""
    centre, y, t = d["scales"][0], d["close"], d["t"]
    fit, far = centre * (1 + level / 50), 300 * (1 + d["h"])
    return [
        lambda: (fit / y) ** 40,
        lambda: (y / fit) ** 200 * other,
        lambda: (y / fit) ** -75.5,
        lambda: (fit / y) ** 90 * (y / centre) ** 60,
        lambda: jnp.exp((far + level) - (far + 30 * t)),
        lambda: jnp.exp(level + 25 * t) * jnp.exp(other - 24 * t),
        lambda: ((1e12 * d["w"]) * (1e-13 * level)) ** 5,
        lambda: (1e-18 * d["w"] / (1e-18 * jnp.exp(level))) ** 2 + jnp.log((fit / y) ** 30),
    ]


def _totals(d, terms):
    return [
        lambda: terms.sum(),
        lambda: terms.mean(),
        lambda: d["w"] @ terms,
        lambda: jnp.sum(terms * d["t"]),
        lambda: jnp.sum(terms, where=d["seen"]),
        lambda: jnp.sum(terms[3::2] * d["seen"][3::2]),
        lambda: jnp.sum(terms.reshape(-1, 4).mean(0) ** 2),
        lambda: jnp.sum(terms.reshape(2, -1).T),
    ]


def generate(seed, rows=1200):
    """A function of `p` and `data`, the data, and a point."""
    r = np.random.default_rng(seed)
    data, point = _columns(r, rows), r.normal(size=SIZE) / 2

    def f(p, data):
        own = np.random.default_rng([seed, 1])

        def pick(ways):
            return ways[own.integers(len(ways))]()

        level, other = (pick(_discrete(p, data)) for _ in range(2))
        mean = level + sum(pick(_continuous(p, data)) for _ in range(own.integers(3)))
        kinds = [_terms(data, level, other, mean)] * 3
        kinds += [_cancelling(data, level, other), _powers(data, level, other)]
        terms = pick(kinds[seed % len(kinds)])
        return pick(_totals(data, jnp.broadcast_to(terms, (rows,))))

    return f, data, point
