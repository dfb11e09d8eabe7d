"""Gradients of other libraries' code, called as their manuals do, beside JAX's.

    pip install diffrax dynamax exponax numpyro optax rlax tinygp
    python benchmarks/libraries.py [PROGRAM ...]

Each function here returns a loss and its arguments.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import solvers
from jax import Array

import workbench as wb

Case = tuple[Callable[..., Array], tuple[Any, ...]]
Random = np.random.Generator


def dynamax_kalman(rng: Random) -> Case:
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(state_dim=4, emission_dim=2)
    return model.marginal_log_prob, (
        model.initialize(jax.random.key(0))[0],
        rng.normal(size=(2000, 2)),
    )


def dynamax_extended_kalman(rng: Random) -> Case:
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    def loss(theta: Array, seen: Array) -> Any:
        pendulum = ParamsNLGSSM(
            initial_mean=jnp.array([1.5, 0.0]),
            initial_covariance=0.1 * jnp.eye(2),
            dynamics_function=lambda x: x + 0.01 * jnp.array([x[1], -theta[0] * jnp.sin(x[0])]),
            dynamics_covariance=theta[1] * jnp.eye(2),
            emission_function=lambda x: jnp.sin(x[:1]),
            emission_covariance=theta[2] * jnp.eye(1),
        )
        return extended_kalman_filter(pendulum, seen).marginal_loglik

    seen = np.sin(1.5 * np.cos(np.arange(2000) * 0.027)) + rng.normal(0, 0.3, 2000)
    return loss, (np.array([9.8, 1e-3, 0.09]), seen[:, None])


def dynamax_hidden_markov(rng: Random) -> Case:
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(num_states=5, emission_dim=2)
    return model.marginal_log_prob, (
        model.initialize(jax.random.key(0))[0],
        rng.normal(size=(5000, 2)),
    )


def tinygp_quasiseparable(rng: Random) -> Case:
    from tinygp import GaussianProcess
    from tinygp.kernels.quasisep import Matern52

    def loss(logs: Array, times: Array, seen: Array) -> Any:
        scale, sigma, noise = jnp.exp(logs)
        process = GaussianProcess(Matern52(scale, sigma), times, diag=noise, assume_sorted=True)
        return process.log_probability(seen)

    times = np.sort(rng.uniform(0, 500, 5000))
    return loss, (np.array([0.5, 0.0, -2.0]), times, np.sin(times) + rng.normal(0, 0.3, 5000))


def numpyro_scan(rng: Random) -> Case:
    import numpyro
    import numpyro.distributions as dist
    from numpyro.contrib.control_flow import scan
    from numpyro.infer.util import potential_energy

    def model(seen: Array) -> None:
        first = numpyro.sample("first", dist.Normal(0, 1))
        second = numpyro.sample("second", dist.Normal(0, 1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))

        def step(last: Any, _: None) -> Any:
            y = numpyro.sample("y", dist.Normal(first * last[0] + second * last[1], sigma))
            return (y, last[0]), None

        with numpyro.handlers.condition(data={"y": seen[2:]}):
            scan(step, (seen[1], seen[0]), None, length=len(seen) - 2)

    def loss(params: Any, seen: Array) -> Any:
        return potential_energy(model, (seen,), {}, params)

    params = {"first": np.array(0.5), "second": np.array(-0.2), "sigma": np.array(0.1)}
    return loss, (params, rng.normal(size=5000))


def equinox_recurrent(rng: Random) -> Case:
    import equinox as eqx

    def loss(cell: Any, inputs: Array, targets: Array) -> Array:
        def last(rows: Array) -> Array:
            return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(32), rows)[0]

        return jnp.mean((jax.vmap(last)(inputs) - targets) ** 2)

    cell = eqx.nn.GRUCell(8, 32, key=jax.random.key(0))
    return loss, (cell, rng.normal(size=(32, 100, 8)), rng.normal(size=(32, 32)))


def optax_alignment(rng: Random) -> Case:
    import optax

    def loss(logits: Array, labels: Array) -> Any:
        unpadded = jnp.zeros(logits.shape[:2]), jnp.zeros(labels.shape)
        return optax.ctc_loss(logits, unpadded[0], labels, unpadded[1]).mean()

    return loss, (rng.normal(size=(16, 150, 28)), rng.integers(1, 28, (16, 30)))


def optax_unrolled_adam(rng: Random) -> Case:
    """The loss on held-out data after 100 steps of training, by each weight's decay."""
    import optax

    def loss(decays: Array, features: Array, labels: Array) -> Any:
        optimiser = optax.adam(0.05, eps_root=1e-8)

        def misfit(w: Array, part: int) -> Any:
            return optax.sigmoid_binary_cross_entropy(features[part] @ w, labels[part]).mean()

        def step(state: Any, _: None) -> Any:
            w, moments = state
            gradient = jax.grad(misfit)(w, 0) + jnp.exp(decays) * w
            updates, moments = optimiser.update(gradient, moments)
            return (optax.apply_updates(w, updates), moments), None

        start = jnp.zeros_like(decays)
        return misfit(jax.lax.scan(step, (start, optimiser.init(start)), length=100)[0][0], 1)

    labels = rng.integers(2, size=(2, 200)).astype(float)
    return loss, (rng.normal(-4, 1, 20), rng.normal(size=(2, 200, 20)), labels)


def rlax_retrace(rng: Random) -> Case:
    import rlax

    def loss(weights: Array, *episodes: Array) -> Array:
        def errors(x: Array, actions: Array, rewards: Array, behaviour: Array) -> Any:
            q, discounts = x @ weights, jnp.full_like(rewards, 0.99)
            steps = q[:-1], q[1:], actions[:-1], actions[1:], rewards, discounts
            return rlax.retrace(*steps, jax.nn.softmax(q[1:]), behaviour, 0.9)

        return jnp.mean(jax.vmap(errors)(*episodes) ** 2)

    seen = rng.normal(size=(64, 81, 16)), rng.integers(4, size=(64, 81)), rng.normal(size=(64, 80))
    return loss, (rng.normal(0, 0.1, (16, 4)), *seen, rng.uniform(0.1, 0.5, (64, 80)))


def _spectral(rng: Random, stepper: Any, steps: int, shape: tuple[int, ...]) -> Case:
    import exponax

    def loss(start: Array, seen: Array) -> Array:
        return jnp.mean((exponax.repeat(stepper, steps)(start) - seen) ** 2)

    return loss, (rng.normal(0, 0.1, shape), rng.normal(size=shape))


def exponax_line(rng: Random) -> Case:
    from exponax.stepper import KortewegDeVries

    return _spectral(rng, KortewegDeVries(1, 20.0, 200, 0.001), 200, (1, 200))


def exponax_plane(rng: Random) -> Case:
    from exponax.stepper import NavierStokesVorticity

    return _spectral(rng, NavierStokesVorticity(2, 1.0, 64, 0.01), 20, (1, 64, 64))


def jax_odeint(rng: Random) -> Case:
    from jax.experimental.ode import odeint

    def loss(rates: Array, times: Array, seen: Array) -> Array:
        path = odeint(lambda y, t, k: solvers.predation(t, y, k), jnp.full(2, 10.0), times, rates)
        return jnp.mean((path - seen) ** 2)

    rates = np.array([0.1, 0.02, 0.4, 0.02])
    return loss, (rates, np.linspace(0, 140, 200), rng.normal(10, 1, (200, 2)))


CASES = {
    make.__name__: make
    for make in (
        dynamax_kalman,
        dynamax_extended_kalman,
        dynamax_hidden_markov,
        tinygp_quasiseparable,
        numpyro_scan,
        equinox_recurrent,
        optax_alignment,
        optax_unrolled_adam,
        rlax_retrace,
        exponax_line,
        exponax_plane,
        jax_odeint,
    )
} | solvers.CASES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(CASES))
    jax.config.update("jax_enable_x64", True)
    speedups = []
    for name in parser.parse_args().programs:
        loss, args = CASES[name](np.random.default_rng(0))
        theirs, ours = wb.compare(loss, *jax.tree.map(jnp.asarray, args), log=None).itertuples()
        speedups.append(ours.speedup)
        print(
            f"{name:24} {theirs.time_s * 1e3:7.2f} ms {ours.speedup:6.2f}x, compiled in "
            f"{theirs.compile_s:.1f} → {ours.compile_s:.1f} s, {ours.status} {ours.message or ''}",
            flush=True,
        )
    mean, median = statistics.geometric_mean(speedups), statistics.median(speedups)
    print(f"JAX {jax.__version__}: geometric mean {mean:.2f}x, median {median:.2f}x")


if __name__ == "__main__":
    main()
