"""A bound NumPyro model has the density, the sites and the results of the model itself."""

import importlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import workbench as wb
from workbench.compat import Tape
from workbench.compat.private import private
from workbench.compiler.passes.data import summarise

numpyro = pytest.importorskip("numpyro")
dist, handlers, infer = numpyro.distributions, numpyro.handlers, numpyro.infer
examples = importlib.import_module("numpyro_examples")
DATA, GROUP, KEY, ROWS = examples.DATA, examples.GROUP, examples.KEY, examples.ROWS
draw, joint, gaps, regression = examples.draw, examples.joint, examples.gaps, examples.regression

MODELS = {model.__name__: model for model in examples.MODELS}
#: The models that each tool is tried on. Every pair would take a quarter of an hour.
PAIRS = {
    "density": " ".join(MODELS),
    "sites": "regression gaps weighted_counts latent_walk subsampled has_a_bound_part",
    "rows": "gaps latent_walk",
    "transformed": "weighted_counts",
    "log_likelihood": "regression latent_walk",
    "Predictive": "regression",
    "structure": "gaps",
    "Trace_ELBO": "has_a_bound_part",
    "TraceMeanField_ELBO": "gaps",
    "RenyiELBO": "local_latents",
    "TraceGraph_ELBO": "local_latents",
    "TraceEnum_ELBO": "mixture",
    "AutoDelta": "weighted_counts",
    "HMC": "draws_a_key",
    "vectorised chains": "gaps",
    "HMCGibbs": "has_a_bound_part",
    "HMCECS": "subsampled",
}


def assert_same(use, model):
    ours, theirs = use(wb.bind(model, **DATA)), use(partial(model, **DATA))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if isinstance(b, str):
            assert a == b
        else:
            assert_close(a, b, 1e-7)


def reads_rows(function, *args):
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    text = jitted.lower(*args).compile().as_text()
    # JAX may pass a constant that nothing reads, and a reduction of so few flags is not folded.
    working = re.sub(r"(?m)^(HloModule|ENTRY|.* parameter\().*", "", text)
    return re.search(rf"[fsu]\d+\[[\d,]*{ROWS}]", working)


@pytest.mark.parametrize(
    ("tool", "model"), [(tool, model) for tool in examples.TOOLS for model in PAIRS[tool].split()]
)
@pytest.mark.sweep
def test_each_tool_gives_the_same(tool, model):
    if tool == "TraceEnum_ELBO":
        pytest.importorskip("funsor")
    assert_same(examples.TOOLS[tool], MODELS[model])


@pytest.mark.parametrize(
    ("handler", "model"),
    [(handler, "gaps") for handler in examples.HANDLERS]
    + [(handler, "latent_walk") for handler in ("moved data", "do", "a user's")],
)
@pytest.mark.sweep
def test_under_the_handlers_of_a_caller(handler, model):
    assert_same(lambda model: examples.density(examples.HANDLERS[handler](model)), MODELS[model])


@pytest.mark.parametrize("handler", ["scope", "moved data", "a deterministic", "twice"])
def test_a_handler_does_not_cost_the_summary(handler):
    model = examples.HANDLERS[handler](wb.bind(gaps, **DATA))
    assert not reads_rows(joint(model), draw(model))


@pytest.mark.parametrize("model", ["regression", "weighted_counts", "has_a_bound_part"])
@pytest.mark.sweep
def test_a_samplers_potential_reads_no_rows(model):
    start, theirs, *_ = infer.util.initialize_model(KEY, partial(MODELS[model], **DATA))
    ours = infer.util.initialize_model(KEY, wb.bind(MODELS[model], **DATA))[1]
    both = jax.value_and_grad(ours)
    assert_close(jax.jit(both)(start.z), jax.jit(jax.value_and_grad(theirs))(start.z))
    assert reads_rows(theirs, start.z)
    assert not reads_rows(ours, start.z)
    assert not reads_rows(both, start.z)


def test_a_scan_runs_only_as_a_kernel():
    model = wb.bind(examples.latent_walk, **DATA)
    start, potential, *_ = infer.util.initialize_model(KEY, model)
    both = jax.value_and_grad(potential)
    assert " while(" not in jax.jit(both).lower(start.z).compile().as_text()
    # With no `jit`, the gradient is NumPyro's own.
    assert_close(jax.jit(both)(start.z), (start.potential_energy, start.z_grad))


@pytest.mark.parametrize("loss", [infer.Trace_ELBO, infer.TraceMeanField_ELBO])
def test_a_step_of_svi_reads_no_rows(loss):
    model = wb.bind(gaps, **DATA)
    svi = infer.SVI(model, infer.autoguide.AutoNormal(model), numpyro.optim.Adam(0.05), loss(2))
    assert not reads_rows(svi.update, svi.init(KEY))


@pytest.mark.parametrize("option", ["custom_jvp3", "check_tracer_leaks"])
@pytest.mark.long
def test_the_summary_is_kept_under_an_option_of_jax(option):
    if (switch := private(f"jax._src.config.{option}")) is None:
        pytest.skip("This release has no such option.")
    model = wb.bind(examples.weighted_counts, **DATA)
    with switch(True):
        assert not reads_rows(joint(model), {"mean": 0.3})


def test_nuts_finds_the_least_squares_posterior():
    mcmc = infer.MCMC(
        infer.NUTS(wb.bind(regression, **DATA)), num_warmup=300, num_samples=600, progress_bar=False
    )
    mcmc.run(KEY)
    draws, design = mcmc.get_samples(), np.c_[DATA["x"], np.eye(4)[GROUP]]
    assert draws.keys() == {"slope", "s", "a", "a_decentered", "mean", "twice"}
    found, sd = np.c_[draws["slope"], draws["a"]], np.diag(np.linalg.inv(design.T @ design)) ** 0.5
    assert np.all(abs(found.mean(0) - np.linalg.lstsq(design, DATA["y"])[0]) < sd / 3)
    np.testing.assert_allclose(found.std(0), sd, rtol=0.2)


def test_summaries_are_made_once_for_all_traces_and_follow_the_data(monkeypatch):
    sums, parts_of = [], summarise.parts_of
    monkeypatch.setattr(summarise, "parts_of", lambda *args: sums.append(1) or parts_of(*args))

    def gradient(model):
        energy = partial(infer.util.potential_energy, model, (), {})
        return jax.jit(jax.value_and_grad(energy))({"mean": jnp.array(0.3)})

    for y in (DATA["y"], DATA["y"][::-1] + 1):
        model = wb.bind(gaps, x=DATA["x"], y=y)
        gradient(model)
        count = len(sums)
        assert_close(gradient(model), gradient(partial(gaps, DATA["x"], y)))
        assert len(sums) == count > 0
        sums.clear()


def test_a_model_runs_once_for_each_call(capsys):
    """So its own random draws, its counters and its effects are what they would have been."""

    def used(binding):
        rng, calls = np.random.default_rng(0), []

        def model(y):
            mean = numpyro.sample("mean", dist.Normal())
            calls.append(rng.normal())
            walk = jax.lax.scan(lambda s, _: (jax.debug.print("step") or s, s), mean, length=2)[0]
            numpyro.sample("y", dist.Normal(walk + calls[-1]), obs=y)

        results = [joint(bound)({"mean": 0.3}) for bound in [binding(model, y=DATA["y"])] * 2]
        jax.effects_barrier()
        return results, calls, capsys.readouterr().out.count("step")

    assert_close(used(wb.bind), used(partial))


def test_a_fault_at_a_site_is_reported_in_numpyros_words():
    model = handlers.condition(wb.bind(gaps, **DATA), {"y": jnp.zeros(7)})
    with pytest.raises(ValueError, match="shapes disagree at site: 'y'"):
        joint(model)({"mean": 0.3})


def test_a_model_is_known_under_a_users_handler_alone():
    model, seen = wb.bind(lambda y: numpyro.sample("y", dist.Normal(), obs=y), y=DATA["y"]), []
    listener = type("Listener", (numpyro.primitives.Messenger,), {"process_message": seen.append})
    with listener():
        model(), model()
    assert [msg["name"] for msg in seen] == ["y", "y"]


def test_a_tape_that_fails_costs_only_speed(monkeypatch):
    theirs = examples.density(partial(gaps, **DATA))
    examples.density(model := wb.bind(gaps, **DATA))
    monkeypatch.delattr(Tape, "program")
    with pytest.warns(wb.CoarseningWarning, match="gaps is left to NumPyro"):
        assert_close(examples.density(model), theirs)


def test_a_bound_function_is_a_model_only_where_it_has_sites():
    def part(mean, y, is_site=False):
        total = -jnp.sum((y - mean) ** 2)
        if is_site:
            return numpyro.factor("inner", total)
        return total if mean > -100 else 0.0

    bound = wb.bind(part, y=DATA["y"])

    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.factor("outer", bound(mean))
        bound(mean, is_site=True)
        numpyro.factor("again", bound(mean))

    assert_close(joint(model)({"mean": 0.3})[1]["mean"], 6 * np.sum(DATA["y"] - 0.3) - 0.3)
    assert not reads_rows(joint(model), {"mean": 0.3})


def test_a_handler_of_the_users_own_sees_each_call_of_a_coarsened_model():
    class Counting(numpyro.primitives.Messenger):
        count = 0

        def process_message(self, msg):
            self.count += 1

    model = wb.coarsen(lambda x: numpyro.deterministic("twice", 2 * x))
    with pytest.warns(wb.CoarseningWarning, match="handlers"), (handler := Counting()):
        model(1.0), model(1.0)
    assert handler.count == 2
