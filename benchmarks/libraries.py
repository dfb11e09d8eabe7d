"""Gradients of other libraries' code, called as their manuals do, beside JAX's.

    pip install diffrax dynamax numpyro tinygp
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


def _predation(t: Array, y: Array, rates: Array) -> Array:
    prey, predators = y
    eaten = prey * predators
    return jnp.stack([rates[0] * prey - rates[1] * eaten, rates[3] * eaten - rates[2] * predators])


def _diffrax(rng: Random, is_adaptive: bool) -> Case:
    import diffrax

    control = diffrax.PIDController(1e-8, 1e-8) if is_adaptive else diffrax.ConstantStepSize()

    def loss(rates: Array, times: Array, seen: Array) -> Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(_predation),
            diffrax.Tsit5(),
            t0=0,
            t1=140,
            dt0=0.1,
            y0=jnp.array([10.0, 10.0]),
            args=rates,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=control,
        )
        return jnp.mean((solution.ys - seen) ** 2)

    rates = np.array([0.1, 0.02, 0.4, 0.02])
    return loss, (rates, np.linspace(0, 140, 200), rng.normal(10, 1, (200, 2)))


def diffrax_fixed_steps(rng: Random) -> Case:
    return _diffrax(rng, is_adaptive=False)


def diffrax_adaptive_steps(rng: Random) -> Case:
    return _diffrax(rng, is_adaptive=True)


CASES = {
    make.__name__: make
    for make in (
        dynamax_kalman,
        dynamax_extended_kalman,
        dynamax_hidden_markov,
        tinygp_quasiseparable,
        numpyro_scan,
        diffrax_fixed_steps,
        diffrax_adaptive_steps,
    )
}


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
    print(f"JAX {jax.__version__}: geometric mean {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
