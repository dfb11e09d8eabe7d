"""`explain`, `compare` and the others take a NumPyro model, and work on its potential energy."""

import importlib
import inspect
import pickle
from functools import partial

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise

import workbench as wb
from workbench.api.models import subject_of
from workbench.reports.script import script_of

numpyro = pytest.importorskip("numpyro")
dist, infer = numpyro.distributions, numpyro.infer
examples = importlib.import_module("numpyro_examples")

X = noise(0, 600)
Y = 2 * X + noise(1, 600)


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    mean = slope * x
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def line_of(f, text):
    lines, first = inspect.getsourcelines(f)
    return first + next(k for k, own in enumerate(lines) if text in own)


@pytest.mark.parametrize("name", ["regression", "gaps", "latent_walk", "draws_a_key", "mixture"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_subject_is_the_potential_of_nuts(name):
    if name == "mixture":
        pytest.importorskip("funsor")
    model = partial(getattr(examples, name), **examples.DATA)
    subject = subject_of(model, (), {}, 0, False)
    theirs = infer.util.initialize_model(examples.KEY, model, validate_grad=False)[1]
    got = subject.function(wb.Config(strict=True))(*subject.args)
    assert_close(got, jax.jit(jax.value_and_grad(theirs))(*subject.args))


def test_the_model_may_be_bound_or_under_a_handler():
    given = [
        (line, (X,), {"y": Y}),
        (wb.bind(line, y=Y), (X,), {}),
        (wb.bind(line, x=X, y=Y), (), {}),
        (numpyro.handlers.condition(line, {"y": Y}), (X,), {}),
    ]
    found = [wb.explain(f, *args, **keywords) for f, args, keywords in given]
    assert all("triangular" in x.trace["rules"] for x in found)
    assert "latents_sigma*: f64, latents_slope*: f64)" in found[0].ir


def test_a_function_that_calls_numpyro_is_no_model():
    def energy(slope):
        return -infer.util.log_density(line, (X, Y), {}, {"slope": slope, "sigma": 1.0})[0]

    assert wb.explain(energy, 1.0).ir.startswith("func energy(slope*")
    with pytest.raises(TypeError, match="unexpected keyword argument 'confg'"):
        wb.explain(energy, 1.0, confg=wb.Config())


def test_the_profile_names_the_sites():
    def model(x, y):
        rate = numpyro.sample("rate", dist.HalfNormal(1))
        mean = jnp.tanh(jnp.sin(rate * x))
        numpyro.sample("y", dist.Cauchy(mean), obs=y)

    table = wb.profile(model, noise(2, 50_000), y=noise(3, 50_000)).set_index("line")
    assert set(table.file) == {__file__} and set(table.site) <= {"rate", "y"}
    assert table.site[line_of(model, "tanh")] == table.site[line_of(model, "Cauchy")] == "y"


def test_find_nan_names_the_statement_and_takes_a_start():
    def model(y):
        shift = numpyro.sample("shift", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.sqrt(shift + 1), validate_args=False), obs=y)

    found = wb.find_nan(model, Y)
    assert (found.line, found.operation) == (line_of(model, "sqrt"), "sqrt")
    assert wb.find_nan(model, Y, init_strategy=infer.init_to_value(values={"shift": 1.0})) is None


def test_a_comparison_is_logged_and_can_be_run_again():
    def centred(x, y):
        line(x + 0.0, y)

    rows = wb.compare(line, X, y=Y, rivals={"another model": centred})
    assert list(rows.status) == ["ok"] * 3 and set(rows.program) == {"line"}
    again = wb.rerun(rows.iloc[1], line, X, y=Y, log=None)
    assert set(again.fingerprint) == set(rows.fingerprint)
    assert "wb.bind(line, x=stand_in((600,)" in script_of(rows)
    subject = subject_of(line, (X, Y), {}, 0, False)
    assert pickle.loads(cloudpickle.dumps(subject)).fingerprint() == subject.fingerprint()


def test_a_tuned_config_applies_to_the_bound_model():
    tuned = wb.tune(line, X, y=Y, max_trials=1, budget_s=30, progress=False, log=None)
    (site,) = (x for x in wb.explain(line, X, y=Y).trace["decisions"] if x["name"] == "summarise")
    point = {"sigma": jnp.array(0.1), "slope": jnp.array(1.5)}

    def gradient(config, model=line):
        energy = partial(
            infer.util.potential_energy, wb.bind(model, x=X, y=Y, config=config), (), {}
        )
        return jax.jit(jax.value_and_grad(energy))

    def other(x, y):
        slope, sigma = (
            numpyro.sample("slope", dist.Cauchy()),
            numpyro.sample("sigma", dist.Gamma(2)),
        )
        numpyro.sample("y", dist.Laplace(slope * x, sigma), obs=y)

    for choice in (True, False):
        both = gradient(tuned.config.with_decision("summarise", choice, site["site"]))
        assert_close(both(point), tuned.fn(point))
        assert ("[600]" in both.lower(point).compile().as_text()) != choice
    with pytest.raises(ValueError, match="was tuned for"):
        gradient(tuned.config, other)(point)


def test_the_widget_takes_a_model():
    bench = wb.Workbench(line, X, y=Y, log=None)
    bench.wait()
    assert "By sample site" in bench._page.findings["verdict"]
    assert "wb.bind(" in bench.python and "y=" in bench.python and "argnums" not in bench.python
    bench.close()


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        (lambda: numpyro.sample("y", dist.Normal(), obs=Y), "no continuous latent site"),
        (lambda: numpyro.sample("n", dist.Poisson(1.0)), "'n' is discrete"),
        (lambda: numpyro.sample("d", dist.Delta(1.0)), "'d' has a Delta"),
        (lambda: examples.subsampled(X, Y), "'rows' takes a subsample"),
    ],
)
def test_a_model_that_nuts_cannot_take_is_refused(statement, reason):
    def model():
        statement()

    with pytest.raises(ValueError, match=f"NUTS cannot sample from model, since .*{reason}"):
        wb.explain(model)


def test_mistakes_in_the_call_are_named():
    with pytest.raises(TypeError, match="Leave out argnums"):
        wb.explain(line, X, Y, argnums=1)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        wb.explain(line, y=Y)
    with pytest.raises(TypeError, match="'z'"):
        wb.compare(line, X, z=np.ones(3))
