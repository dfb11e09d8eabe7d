"""Programs in plain Python, after Figures 3, 4 and 6 of Shen et al. `jax.jit` refuses them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def branches(x: Array) -> Any:
    """Figure 3: nested branches that share a subexpression with the code after them."""
    d = 0.5 + 2.0 * x
    if d > 0:
        a = d**0.5
        z = a if a > 50 else jnp.sin(a)
    else:
        z = jnp.log(1 + jnp.exp(d))
    return z * (1 + jnp.exp(d))


def branches_in_jax(x: Array) -> Any:
    d = 0.5 + 2.0 * x
    z = lax.cond(
        d > 0,
        lambda: jnp.where(d**0.5 > 50, d**0.5, jnp.sin(d**0.5)),
        lambda: jnp.log(1 + jnp.exp(d)),
    )
    return z * (1 + jnp.exp(d))


def repeated_sum(x: Array, a: Array, k: Any, *, most: int) -> Any:
    """Figure 4: a loop whose trip count is an argument, and whose closed form is a + k·x."""
    s = a
    for _ in range(min(k, most)):
        s = s + x
    return s


def repeated_sum_in_jax(x: Array, a: Array, k: Array, *, most: int) -> Any:
    """JAX's reverse mode needs a bound on the iterations, and goes through them all."""
    return lax.fori_loop(0, most, lambda i, s: jnp.where(i < k, s + x, s), a)


def bgd_python(rate: Array, x: Array, y: Array, *, steps: int) -> Any:
    """Figure 6: the error left by batch gradient descent that stops early, by its learning rate."""
    m = len(x)
    w: Any = 0.0
    k = 0
    while k < steps:
        k += 1
        d: Any = 0.0
        for i in range(m):
            d += 2 * x[i] * (x[i] * w - y[i])
        d = d / m
        if abs(d) < 0.001:
            break
        w = w - rate * d
    e: Any = 0.0
    for j in range(m):
        e += (y[j] - x[j] * w) ** 2
    return e**0.5 / m
