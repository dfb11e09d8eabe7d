"""Losses that call Diffrax, Optimistix and Lineax as their manuals do. `libraries.py` times them.

Each function returns a loss and its arguments.
"""

from collections.abc import Callable
from typing import Any

import diffrax as dfx
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
from jax import Array

Case = tuple[Callable[..., Array], tuple[Any, ...]]
Random = np.random.Generator


def predation(t: Any, y: Array, rates: Array) -> Array:
    prey, predators = y
    eaten = prey * predators
    return jnp.stack([rates[0] * prey - rates[1] * eaten, rates[3] * eaten - rates[2] * predators])


def _predators(rng: Random, **options: Any) -> Case:
    def loss(rates: Array, times: Array, seen: Array) -> Array:
        term, start = dfx.ODETerm(predation), jnp.array([10.0, 10.0])
        saveat = dfx.SaveAt(ts=times)
        solution = dfx.diffeqsolve(
            term, dfx.Tsit5(), 0, 140, 0.1, start, rates, saveat=saveat, **options
        )
        return jnp.mean((solution.ys - seen) ** 2)

    rates = np.array([0.1, 0.02, 0.4, 0.02])
    return loss, (rates, np.linspace(0, 140, 200), rng.normal(10, 1, (200, 2)))


def diffrax_fixed_steps(rng: Random) -> Case:
    return _predators(rng)


def diffrax_adaptive_steps(rng: Random) -> Case:
    return _predators(rng, stepsize_controller=dfx.PIDController(1e-8, 1e-8))


def diffrax_backsolve(rng: Random) -> Case:
    control = dfx.PIDController(1e-8, 1e-8)
    return _predators(rng, stepsize_controller=control, adjoint=dfx.BacksolveAdjoint())


def diffrax_epidemic(rng: Random) -> Case:
    """The state is a dict, the first step is chosen by the solver, and the output is dense."""

    def field(t: Any, y: Any, p: Any) -> Any:
        infected = p["contact"] * (1 + 0.2 * jnp.cos(t / 9)) * y["s"] * y["i"]
        ill = p["onset"] * y["e"]
        return {"s": -infected, "e": infected - ill, "i": ill - p["recovery"] * y["i"]}

    def loss(p: Any, days: Array, cases: Array) -> Array:
        solution = dfx.diffeqsolve(
            dfx.ODETerm(field),
            dfx.Dopri5(),
            0,
            200,
            None,
            {"s": 1 - p["seed"], "e": p["seed"], "i": p["seed"]},
            p,
            saveat=dfx.SaveAt(dense=True),
            stepsize_controller=dfx.PIDController(1e-7, 1e-9),
        )
        mean = 1e4 * jax.vmap(solution.evaluate)(days)["i"]
        return jnp.sum(mean - cases * jnp.log(mean))

    p = {"contact": 0.3, "onset": 0.2, "recovery": 0.1, "seed": 1e-3}
    return loss, (p, np.arange(1.0, 200), rng.poisson(200, 199).astype(float))


def diffrax_population(rng: Random) -> Case:
    """Saturable elimination in 64 patients, each with their own rates, times and infusion."""

    def concentrations(logs: Array, times: Array, stop: Array) -> Array:
        absorption, most, half, volume = jnp.exp(logs)

        def field(t: Any, y: Array, _: None) -> Array:
            taken, level = absorption * y[0], y[1] / volume
            return jnp.stack([-taken, taken + (t < stop) - most * level / (half + level)])

        control = dfx.ClipStepSizeController(dfx.PIDController(1e-6, 1e-8), jump_ts=stop[None])
        solution = dfx.diffeqsolve(
            dfx.ODETerm(field),
            dfx.Tsit5(),
            0.0,
            times[-1],
            0.1,
            jnp.array([10.0, 0.0]),
            saveat=dfx.SaveAt(ts=times),
            stepsize_controller=control,
        )
        return solution.ys[:, 1] / volume

    def loss(logs: Array, times: Array, stops: Array, seen: Array) -> Array:
        return jnp.sum((jax.vmap(concentrations)(logs, times, stops) - seen) ** 2)

    logs = np.log([1.5, 1.0, 4.0, 2.0]) + 0.2 * rng.normal(size=(64, 4))
    times = np.sort(rng.uniform(0.2, 24, (64, 10)))
    return loss, (logs, times, rng.uniform(1, 3, 64), rng.uniform(0, 4, (64, 10)))


def diffrax_orbit(rng: Random) -> Case:
    """An eccentric orbit by Dopri8, from its first position and velocity."""

    def field(t: Any, y: Any, _: None) -> Any:
        return y[1], -y[0] / jnp.linalg.norm(y[0]) ** 3

    def loss(start: Any, seen: Array) -> Array:
        control = dfx.PIDController(1e-10, 1e-10)
        solution = dfx.diffeqsolve(
            dfx.ODETerm(field), dfx.Dopri8(), 0, 60, 0.01, start, stepsize_controller=control
        )
        return jnp.sum((solution.ys[0] - seen) ** 2)

    return loss, ((np.array([1.0, 0, 0.1]), np.array([0, 0.7, 0.1])), rng.normal(size=3))


def diffrax_event(rng: Random) -> Case:
    """The range of a ball with drag, which ends where it meets the ground."""

    def field(t: Any, y: Array, drag: Array) -> Array:
        pull = -drag * jnp.linalg.norm(y[2:]) * y[2:] - jnp.array([0, 9.8])
        return jnp.concatenate([y[2:], pull])

    def distance(p: Array) -> Array:
        solution = dfx.diffeqsolve(
            dfx.ODETerm(field),
            dfx.Bosh3(),
            0,
            jnp.inf,
            0.01,
            jnp.stack([0, 1, p[0], p[1]]),
            p[2],
            event=dfx.Event(lambda t, y, args, **_: y[1], optx.Newton(1e-10, 1e-10)),
            stepsize_controller=dfx.PIDController(1e-8, 1e-8),
        )
        return solution.ys[0, 0]

    return distance, (np.array([20.0, 25.0, 0.02]),)


def diffrax_stiff_oscillators(rng: Random) -> Case:
    """Sixteen van der Pol oscillators, by an implicit solver."""

    def final(mu: Array) -> Array:
        term = dfx.ODETerm(lambda t, y, _: jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]))
        control, start = dfx.PIDController(1e-5, 1e-5), jnp.array([2.0, 0.0])
        return dfx.diffeqsolve(
            term, dfx.Kvaerno3(), 0, 30, 0.01, start, stepsize_controller=control
        ).ys

    return lambda mus: jnp.sum(jax.vmap(final)(mus) ** 2), (rng.uniform(20, 30, 16),)


def diffrax_stochastic(rng: Random) -> Case:
    """A call option under a local volatility, on 64 Brownian trees."""

    def payoff(p: Array, key: Array) -> Array:
        noise = dfx.VirtualBrownianTree(0, 1, 1e-3, (), key)
        drift = dfx.ODETerm(lambda t, y, _: p[0] * y)
        terms = dfx.MultiTerm(drift, dfx.ControlTerm(lambda t, y, _: p[1] * y ** p[2], noise))
        return jax.nn.relu(dfx.diffeqsolve(terms, dfx.Heun(), 0, 1, 0.01, 1.0).ys[0] - 1)

    def price(p: Array, keys: Array) -> Array:
        return jnp.mean(jax.vmap(payoff, (None, 0))(p, keys))

    return price, (np.array([0.03, 0.2, 0.8]), jax.random.split(jax.random.PRNGKey(0), 64))


def diffrax_reaction_diffusion(rng: Random) -> Case:
    """Fisher's equation on a grid of 64 by 64, by its field of growth rates."""

    def field(t: Any, u: Array, growth: Array) -> Array:
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return around - 4 * u + growth * u * (1 - u)

    def loss(growth: Array, start: Array, seen: Array) -> Array:
        solution = dfx.diffeqsolve(
            dfx.ODETerm(field),
            dfx.Tsit5(),
            0,
            20,
            0.1,
            start,
            growth,
            saveat=dfx.SaveAt(ts=jnp.linspace(0, 20, 5)),
            stepsize_controller=dfx.PIDController(1e-6, 1e-6),
        )
        return jnp.mean((solution.ys - seen) ** 2)

    return loss, (*rng.uniform(0.1, 0.3, (2, 64, 64)), rng.uniform(size=(5, 64, 64)))


def diffrax_neural_cde(rng: Random) -> Case:
    """A network of width 32 driven by 16 interpolated paths."""
    network = eqx.nn.MLP(8, 24, 32, 1, jax.nn.softplus, jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(network, eqx.is_inexact_array)
    times = np.linspace(0, 4, 40)

    def loss(weights: Any, paths: Array) -> Array:
        def final(path: Array) -> Array:
            control = dfx.CubicInterpolation(times, dfx.backward_hermite_coefficients(times, path))
            mlp = eqx.combine(weights, rest)
            term = dfx.ControlTerm(lambda t, y, _: mlp(y).reshape(8, 3), control).to_ode()
            return dfx.diffeqsolve(term, dfx.Tsit5(), 0, 4, 0.1, jnp.ones(8)).ys

        return jnp.mean(jax.vmap(final)(paths) ** 2)

    return loss, (weights, np.sin(times[:, None] * rng.uniform(0.5, 2, (16, 1, 3))))


def optimistix_curve_fit(rng: Random) -> Case:
    """How a least-squares fit of a decay depends on its data, by implicit differentiation."""
    times = np.linspace(0, 5, 50)

    def loss(seen: Array) -> Array:
        def residuals(p: Array, seen: Array) -> Array:
            return p[0] * jnp.exp(-p[1] * times) + p[2] - seen

        solver: Any = optx.LevenbergMarquardt(1e-10, 1e-10)
        return jnp.sum(optx.least_squares(residuals, solver, jnp.ones(3), seen).value ** 2)

    return loss, (3 * np.exp(-0.7 * times) + 0.05 * rng.normal(size=50),)


def optimistix_roots(rng: Random) -> Case:
    """Kepler's equation for 1,000 orbits."""

    def anomaly(eccentricity: Array, mean: Array) -> Any:
        def residual(x: Array, _: None) -> Array:
            return x - eccentricity * jnp.sin(x) - mean

        return optx.root_find(residual, optx.Newton(1e-12, 1e-12), mean).value

    def loss(eccentricities: Array, means: Array) -> Array:
        return jnp.sum(jnp.cos(jax.vmap(anomaly)(eccentricities, means)))

    return loss, (rng.uniform(0, 0.7, 1000), rng.uniform(0, 6, 1000))


def lineax_conjugate_gradients(rng: Random) -> Case:
    """A Poisson problem on a grid of 32 by 32, by its field of absorption."""

    def loss(absorption: Array, source: Array) -> Array:
        def apply(u: Array) -> Array:
            wide = jnp.pad(u, 1)
            around = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2]
            return (4 + absorption) * u - around

        operator = lx.FunctionLinearOperator(apply, source, lx.positive_semidefinite_tag)
        return jnp.sum(lx.linear_solve(operator, source, lx.CG(1e-10, 1e-10)).value ** 2)

    return loss, (rng.uniform(0, 0.1, (32, 32)), rng.normal(size=(32, 32)))


CASES = {
    name: make
    for name, make in dict(globals()).items()
    if name.startswith(("diffrax_", "optimistix_", "lineax_"))
}
