"""Small models on which the paper's rarer rules fire, each differentiated by its first argument."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def learner(params: Array, accepted: Array, rewards: Array) -> Any:
    """The log likelihood of a gambler who learns at one rate from gains and another from losses."""

    def trial(state: Any, seen: Any) -> Any:
        rates, value, total = state
        took, reward = seen
        p = 0.5 + 0.45 * jnp.tanh(value)
        total = total + jnp.where(~took, jnp.log(1 - p), jnp.log(p))
        surprise = reward - value
        value = jnp.where(surprise > 0, value + rates[0] * surprise, value + rates[1] * surprise)
        return (rates, value, total), None

    (_, _, total), _ = lax.scan(trial, (params, 0.0, 0.0), (accepted, rewards))
    return total


def tariff(prices: Array, used: Array, is_peak: Array, has_meter: Array) -> Array:
    """A household's bill for power, by three prices and the share refunded on what it sells."""
    peak, off_peak, flat, refund = prices
    price = jnp.where(has_meter, jnp.where(is_peak, peak, off_peak), flat)
    in_peak, otherwise = (jnp.where(used < 0, refund * used, k * used) for k in (1.2, 1.05))
    return jnp.sum(price * jnp.where(is_peak, in_peak, otherwise))


def gompertz(params: Array, *, steps: int) -> Any:
    """The size of a population that grows by Gompertz's law, by its growth and its crowding."""
    growth, crowding = params
    return lax.fori_loop(0, steps, lambda _, size: growth * size ** (1 - crowding), 2.0)


def portfolio(weights: Array, returns: Array) -> Any:
    """A portfolio's total log return, less a penalty on that of its last day, by its weights."""

    def day(state: Any, row: Array) -> Any:
        total, _ = state
        gain = jnp.log1p(row @ weights)
        return (total + gain, gain), None

    (total, last), _ = lax.scan(day, (0.0, 0.0), returns)
    return total - last**2
