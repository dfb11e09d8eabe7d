"""A bound NumPyro model has the density, the sites and the results of the model itself."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise

import workbench as wb

numpyro = pytest.importorskip("numpyro")
dist, handlers, infer = numpyro.distributions, numpyro.handlers, numpyro.infer
scan = pytest.importorskip("numpyro.contrib.control_flow").scan

ROWS = 3000
GROUP = np.arange(ROWS) % 4
DATA = {"x": noise(0, ROWS), "y": 2 * noise(0, ROWS) + GROUP + noise(1, ROWS)}
KEY = jax.random.key(0)


def regression(x, y):
    slope, sigma = numpyro.sample("slope", dist.Normal(0, 5)), numpyro.sample("s", dist.Gamma(2))
    with (
        numpyro.plate("groups", 4),
        handlers.reparam(config={"a": infer.reparam.LocScaleReparam(0)}),
    ):
        a = numpyro.sample("a", dist.Normal(1, 3))
    numpyro.deterministic("spread", a.max() - a.min())
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(a[GROUP] + slope * x, sigma), obs=y)


def gaps(x, y):
    shift = numpyro.param("shift", 0.5)
    mean = numpyro.sample("mean", dist.Normal(shift))
    with handlers.mask(mask=x > 0), handlers.scale(scale=0.5):
        numpyro.sample("y", dist.Normal(mean + shift), obs=y)
    numpyro.factor("penalty", -(mean**4))


def latent_walk(x, y):
    def step(level, seen):
        level = numpyro.sample("level", dist.Normal(rho * level, 1))
        spread = numpyro.sample("spread", dist.LogNormal())
        numpyro.sample("y", dist.Normal(level, spread), obs=seen)
        return level, None

    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    scan(step, 0.0, y[:30])


def subsampled(x, y):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", len(y), subsample_size=50):
        numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(jnp.asarray(y), 0))


def draws_a_key(x, y):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("x", dist.Normal(mean), obs=x)
    numpyro.sample("y", dist.Normal(mean + jax.random.normal(numpyro.prng_key())), obs=y)


def joint(model):
    """The value and gradient, at a draw from the prior."""
    sites = handlers.trace(handlers.seed(model, 1)).get_trace().items()
    is_free = {"param": lambda x: True, "sample": lambda x: not x["is_observed"]}
    point = {name: x["value"] for name, x in sites if is_free.get(x["type"], lambda x: False)(x)}

    def density(point):
        return infer.util.log_density(handlers.seed(model, 2), (), {}, point)[0]

    return jax.jit(jax.value_and_grad(density)), point


@pytest.mark.parametrize("model", [regression, gaps, latent_walk, subsampled, draws_a_key])
def test_the_density_is_the_same(model):
    (ours, point), (theirs, same) = joint(wb.bind(model, **DATA)), joint(partial(model, **DATA))
    assert point.keys() == same.keys()
    assert_close(ours(point), theirs(point))
    if model in (regression, gaps):
        assert f"[{ROWS}" not in ours.lower(point).compile().as_text()


@pytest.mark.parametrize(
    ("around", "obstacle"),
    [
        (lambda model: numpyro.plate("copies", 2, dim=-2)(model), "handler plate"),
        (lambda model: handlers.scope(model, "inner"), "handler scope"),
        (lambda model: handlers.scale(model, 0.1), None),
        (lambda model: handlers.condition(model, {"y": DATA["x"]}), None),
        (lambda model: handlers.condition(model, {"mean": 0.3}), None),
        (lambda model: handlers.block(model, hide=["y"]), None),
        (lambda model: handlers.block(model, expose=["mean", "shift", "y"]), None),
        (lambda model: handlers.reparam(model, {"mean": infer.reparam.LocScaleReparam(0)}), None),
    ],
    ids=["plate", "scope", "scale", "other data", "a fixed latent", "hide", "expose", "reparam"],
)
def test_under_the_handlers_of_a_caller(around, obstacle):
    theirs, point = joint(around(partial(gaps, **DATA)))
    with pytest.warns(wb.CoarseningWarning, match=obstacle) if obstacle else nullcontext():
        assert_close(joint(around(wb.bind(gaps, **DATA)))[0](point), theirs(point))


@pytest.mark.parametrize("model", [regression, latent_walk])
def test_a_sampler_gets_the_same_potential_with_its_jacobians(model):
    start, theirs, *_ = infer.util.initialize_model(KEY, partial(model, **DATA))
    ours = jax.jit(jax.value_and_grad(infer.util.initialize_model(KEY, wb.bind(model, **DATA))[1]))
    assert_close(ours(start.z), jax.jit(jax.value_and_grad(theirs))(start.z))
    assert f"[{ROWS}" not in ours.lower(start.z).compile().as_text()


def test_a_step_of_svi_reads_no_rows():
    model = wb.bind(gaps, **DATA)
    guide, steps = infer.autoguide.AutoNormal(model), numpyro.optim.Adam(0.05)
    svi = infer.SVI(model, guide, steps, infer.Trace_ELBO(2))
    assert f"[{ROWS}" not in jax.jit(svi.update).lower(svi.init(KEY)).compile().as_text()


def test_nuts_finds_the_least_squares_posterior():
    mcmc = infer.MCMC(
        infer.NUTS(wb.bind(regression, **DATA)), num_warmup=300, num_samples=600, progress_bar=False
    )
    mcmc.run(KEY)
    draws, design = mcmc.get_samples(), np.c_[DATA["x"], np.eye(4)[GROUP]]
    assert draws.keys() == {"slope", "s", "a", "a_decentered", "spread"}
    found, sd = np.c_[draws["slope"], draws["a"]], np.diag(np.linalg.inv(design.T @ design)) ** 0.5
    assert np.all(abs(found.mean(0) - np.linalg.lstsq(design, DATA["y"])[0]) < sd / 3)
    np.testing.assert_allclose(found.std(0), sd, rtol=0.2)


def test_svi_takes_the_same_steps():
    def fitted(model):
        guide, steps = infer.autoguide.AutoNormal(model), numpyro.optim.Adam(0.05)
        run = infer.SVI(model, guide, steps, infer.TraceMeanField_ELBO()).run
        result = run(KEY, 20, progress_bar=False)
        return result.params, result.losses

    assert_close(fitted(wb.bind(gaps, **DATA)), fitted(partial(gaps, **DATA)), 1e-7)


def test_a_prediction_has_every_site():
    drawn = infer.Predictive(wb.bind(regression, x=DATA["x"], y=DATA["y"]), num_samples=2)(KEY)
    assert drawn["y"].shape == (2, ROWS)


def test_a_bound_function_inside_a_model_is_a_function():
    likelihood = wb.bind(lambda mean, y: -jnp.sum((y - mean) ** 2), y=DATA["y"])

    def model():
        numpyro.factor("y", likelihood(numpyro.sample("mean", dist.Normal())))

    density, point = joint(model)
    assert_close(density(point)[1]["mean"], 2 * jnp.sum(DATA["y"] - point["mean"]) - point["mean"])
