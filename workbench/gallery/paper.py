"""The six benchmarks of Shen et al. (OOPSLA 2021), rebuilt in JAX from the paper's descriptions.

The walker stands in for QWOP, whose source is not public. Each is differentiated with respect to
its first argument.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def bgd(rate: Array, x: Array, y: Array, *, steps: int) -> Array:
    """The error left by batch gradient descent that stops early, by its learning rate."""

    def descend(state: Any, _: None) -> Any:
        w, done = state
        d = jnp.mean(2 * x * (x * w - y))
        done = done | (jnp.abs(d) < 1e-3)
        return (jnp.where(done, w, w - rate * d), done), None

    (w, _), _ = lax.scan(descend, (0.0, False), length=steps)
    e = jnp.sum((y - x * w) ** 2)
    return jnp.sqrt(e) / len(x)


def brachistochrone(depth: Array) -> Any:
    """The time that a bead takes to slide down a curve, by the curve's depths."""
    n = len(depth) - 1

    def slide(i: Array, time: Array) -> Array:
        length = jnp.sqrt(1 / n**2 + (depth[i + 1] - depth[i]) ** 2)
        speeds = jnp.sqrt(19.6 * depth[i]) + jnp.sqrt(19.6 * depth[i + 1])
        return time + 2 * length / speeds

    return lax.fori_loop(0, n, slide, 0.0)


def cartpole(weights: list[Array], starts: Array, *, steps: int) -> Array:
    """The loss of a neural controller that balances a pole, by its weights."""

    def simulate(s: Array, _: None) -> Any:
        hidden = jax.nn.relu(jax.nn.relu(s @ weights[0]) @ weights[1])
        r = 9 * jnp.tanh(hidden @ weights[2]) + 0.045 * s[3] ** 2 * jnp.sin(s[2])
        q = (9.8 * jnp.sin(s[2]) - r * jnp.cos(s[2])) / (0.65 - 0.4 * jnp.cos(s[2]) ** 2)
        p = r - 0.045 * q * jnp.cos(s[2])
        s = s + 0.02 * jnp.array([s[1], p, s[3], q])
        margin = (2.4 - jnp.abs(s[0])) * (0.21 - jnp.abs(s[2]))
        return s, (0.5 - jnp.maximum(0, margin)) ** 2

    return jnp.sum(jax.vmap(lambda start: lax.scan(simulate, start, length=steps)[1])(starts))


def hmc(beta: Array, features: Array, labels: Array) -> Any:
    """The log posterior of a logistic regression, a record at a time, by its coefficients."""

    def add_record(total: Any, record: Any) -> Any:
        row, label = record
        z = row @ beta
        loss = lax.cond(-z > 80, lambda: -z, lambda: jnp.log(1 + jnp.exp(-z)))
        return total + z * (label - 1) - loss, None

    likelihood, _ = lax.scan(add_record, 0.0, (features, labels))
    return likelihood - beta @ beta / 2000


def springs(points: Array) -> Any:
    """The energy of a strip of Hookean springs, in a Python loop, by its vertices."""
    energy: Any = 0.0
    for reach in (1, 2):
        for i in range(len(points) - reach):
            d = points[i] - points[i + reach]
            energy += 0.5 * (jnp.sqrt(d @ d) - 1.0) ** 2
    return energy


_JOINTS = [(0, 1.8), (0, 1.0), (0.2, 0.5), (0.1, 0.0), (-0.1, 0.5), (-0.3, 0.0)]
_BONES = [(0, 1), (1, 2), (2, 3), (1, 4), (4, 5)]
_MUSCLES = [(0, 2), (1, 3), (0, 4), (1, 5)]


def walker(schedule: Array, mass: Array) -> Array:
    """The distance that a stick figure covers, by its schedule of muscle extensions."""
    pose = jnp.array(_JOINTS)

    def simulate(state: Any, extension: Array) -> Any:
        x, v = state
        force = jnp.zeros_like(x)
        for k, (i, j) in enumerate(_BONES + _MUSCLES):
            rest = jnp.linalg.norm(pose[i] - pose[j])
            if k >= len(_BONES):
                rest = rest * (1 + jnp.clip(extension[k - len(_BONES)], -0.2, 0.2))
            d = x[j] - x[i]
            length = jnp.linalg.norm(d)
            pull = 400 * (length - rest) * d / length + 4 * (v[j] - v[i])
            force = force.at[i].add(pull).at[j].add(-pull)
        for i in range(len(_JOINTS)):
            ground = jnp.array([-20 * v[i, 0], -2000 * x[i, 1] - 10 * v[i, 1]])
            force = force.at[i].add(jnp.where(x[i, 1] < 0, ground, 0.0))
        v = v + 0.002 * (force / mass[:, None] - jnp.array([0.0, 9.8]))
        return (x + 0.002 * v, v), None

    (x, _), _ = lax.scan(simulate, (pose, jnp.zeros_like(pose)), schedule)
    return jnp.mean(x[:, 0])
