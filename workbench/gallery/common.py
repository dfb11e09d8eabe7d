"""Everyday jobs from statistics, physics and finance, each differentiated by its first argument."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def ridge(hyper: Array, features: Array, targets: Array, *, steps: int) -> Array:
    """The error left by gradient descent on a ridge loss, by learning rate and penalty."""
    rate, penalty = hyper

    def descend(_: Array, w: Array) -> Any:
        slope = features.T @ (features @ w - targets) / len(targets)
        return w - rate * (slope + penalty * w)

    w = lax.fori_loop(0, steps, descend, jnp.zeros(features.shape[1]))
    return jnp.mean((features @ w - targets) ** 2)


def oscillator(params: Array, *, steps: int) -> Any:
    """The final energy of a damped spring, by stiffness and damping."""
    (stiffness, damping), h = params, 10 / steps

    def advance(state: Any, _: None) -> Any:
        x, v = state
        v = v - h * (stiffness * x + damping * v)
        return (x + h * v, v), None

    (x, v), _ = lax.scan(advance, (1.0, 0.0), length=steps)
    return x * x + v * v


def heat(k: Array, u: Array, *, steps: int) -> Array:
    """The energy left on a ring after explicit diffusion, by diffusivity."""

    def diffuse(_: Array, u: Array) -> Array:
        return u + k * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1))

    return jnp.sum(lax.fori_loop(0, steps, diffuse, u) ** 2)


def option(params: Array, noise: Array) -> Array:
    """The Monte Carlo price of a call. Its gradient is delta, rho and vega."""
    (spot, rate, vol), dt = params, 1 / len(noise)

    def day(price: Array, z: Array) -> Any:
        return price * jnp.exp((rate - vol**2 / 2) * dt + vol * dt**0.5 * z), None

    price, _ = lax.scan(day, jnp.full(noise.shape[1], spot), noise)
    return jnp.exp(-rate) * jnp.mean(jnp.maximum(price - 100, 0))


def garch(params: Array, returns: Array) -> Any:
    """The negative log likelihood of a GARCH(1, 1) model, by its three coefficients."""
    floor, shock, memory = params

    def observe(state: Any, r: Array) -> Any:
        var, nll = state
        return (floor + shock * r * r + memory * var, nll + jnp.log(var) + r * r / var), None

    (_, nll), _ = lax.scan(observe, (1.0, 0.0), returns)
    return nll


def kalman(log_noise: Array, series: Array) -> Any:
    """The negative log likelihood of a local linear trend, by its log variances."""
    move, look = jnp.array([[1.0, 1.0], [0.0, 1.0]]), jnp.array([1.0, 0.0])

    def observe(state: Any, y: Array) -> Any:
        mean, cov, nll = state
        mean, cov = move @ mean, move @ cov @ move.T + jnp.diag(jnp.exp(log_noise[:2]))
        s = look @ cov @ look + jnp.exp(log_noise[2])
        gain, e = cov @ look / s, y - look @ mean
        nll = nll + (jnp.log(s) + e * e / s) / 2
        return (mean + gain * e, cov - jnp.outer(gain, gain) * s, nll), None

    (_, _, nll), _ = lax.scan(observe, (jnp.zeros(2), jnp.eye(2), 0.0), series)
    return nll


def epidemic(rates: Array, observed: Array) -> Array:
    """The misfit of an SIR model integrated by Runge-Kutta, by its two rates."""
    h = 100 / len(observed)

    def flow(s: Array) -> Array:
        caught, healed = rates[0] * s[0] * s[1], rates[1] * s[1]
        return jnp.array([-caught, caught - healed, healed])

    def advance(s: Array, _: None) -> Any:
        k1 = flow(s)
        k2 = flow(s + h / 2 * k1)
        k3 = flow(s + h / 2 * k2)
        s = s + h / 6 * (k1 + 2 * k2 + 2 * k3 + flow(s + h * k3))
        return s, s[1]

    _, infected = lax.scan(advance, jnp.array([0.99, 0.01, 0.0]), length=len(observed))
    return jnp.sum((infected - observed) ** 2)
