"""Tables of NumPyro's models, handlers and tools, for comparing bound models with plain ones."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, infer
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import autoguide, inspect, util
from support import noise

import workbench as wb

ROWS = 3000
GROUP = np.arange(ROWS) % 4
DATA = {"x": noise(0, ROWS), "y": 2 * noise(0, ROWS) + GROUP + noise(1, ROWS)}
KEY = jax.random.key(0)


# Each model has the latent site "mean" and the observed site "y".


def regression(x, y):
    slope, sigma = numpyro.sample("slope", dist.Normal(0, 5)), numpyro.sample("s", dist.Gamma(2))
    with (
        numpyro.plate("groups", 4),
        handlers.reparam(config={"a": infer.reparam.LocScaleReparam(0)}),
    ):
        a = numpyro.sample("a", dist.Normal(1, 3))
    a = a + numpyro.deterministic("twice", 2 * numpyro.sample("mean", dist.Normal(0, 1e-3)))
    with numpyro.plate("rows", len(y)):
        return numpyro.sample("y", dist.Normal(a[GROUP] + slope * x, sigma), obs=y)


def gaps(x, y):
    shift = numpyro.param("shift", 0.5)
    mean = numpyro.sample("mean", dist.Normal(shift))
    twice = numpyro.deterministic("twice", 2 * mean)
    with numpyro.plate("rows", len(y)), handlers.mask(mask=x > 0), handlers.scale(scale=0.5):
        numpyro.sample("y", dist.Normal(twice + shift), obs=y)
    numpyro.factor("penalty", -(mean**4))


def weighted_counts(x, y):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", len(y)), handlers.scale(scale=1 + x**2):
        numpyro.sample("y", dist.Poisson(jnp.exp(mean)), obs=np.floor(abs(y)))
        numpyro.sample("x", dist.Gamma(1 + mean**2), obs=abs(x))


def latent_walk(x, y):
    def step(level, seen):
        level = numpyro.sample("level", dist.Normal(rho * level + mean, 1))
        spread = numpyro.sample("spread", dist.LogNormal())
        numpyro.sample("y", dist.Normal(level, spread), obs=seen)
        return level, None

    mean, rho = numpyro.sample("mean", dist.Normal()), numpyro.sample("rho", dist.Uniform(-1, 1))
    scan(step, 0.0, y[:30])


def local_latents(x, y):
    with numpyro.plate("rows", 300):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", dist.Normal(mean), obs=y[:300])


def subsampled(x, y):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", len(y), subsample_size=50):
        numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(jnp.asarray(y), 0))


def draws_a_key(x, y):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("x", dist.Normal(mean), obs=x)
    numpyro.sample("y", dist.Normal(mean + jax.random.normal(numpyro.prng_key())), obs=y)


def branches(x, y):
    def arm(spread):
        return lambda _: numpyro.sample("y", dist.Normal(mean, spread).expand([ROWS]), obs=y)

    mean = numpyro.sample("mean", dist.Normal())
    cond(mean > 0, arm(1.0), arm(2.0), None)


def has_its_own_derivatives(x, y):
    mean, seen = numpyro.sample("mean", dist.Normal()), jnp.asarray(y)
    doubled, clipped = jax.custom_jvp(lambda a: a), jax.custom_vjp(lambda a: a)
    doubled.defjvps(lambda t, *_: seen.mean() * t)
    clipped.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -1, 1),))
    rows = jax.vmap(lambda x: jax.nn.relu(mean * x))(x) + jax.grad(jnp.sin)(mean)
    numpyro.sample("y", dist.Normal(doubled(mean) + clipped(mean) + rows), obs=y)


def keeps_a_reference(x, y):
    mean, total = numpyro.sample("mean", dist.Normal()), jax.new_ref(0.0)
    total[...] += jax.lax.stop_gradient(mean)
    numpyro.sample("y", dist.Normal(mean + total[...]), obs=y)


def has_a_bound_part(x, y):
    wb.bind(gaps, x=x, y=y)()
    numpyro.sample("x", dist.Normal(numpyro.sample("centre", dist.Normal())), obs=x)


def mixture(x, y):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", 300):
        which = numpyro.sample("which", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(mean + 2 * which), obs=y[:300])


MODELS = [
    regression,
    gaps,
    weighted_counts,
    latent_walk,
    local_latents,
    subsampled,
    draws_a_key,
    branches,
    has_its_own_derivatives,
    keeps_a_reference,
    has_a_bound_part,
    mixture,
]


class Robust(numpyro.primitives.Messenger):
    """A user's handler, which changes sites on their way out and on their way back."""

    def process_message(self, msg):
        if msg["type"] == "sample" and msg["name"] == "y":
            msg["fn"] = dist.StudentT(3, msg["fn"].mean)

    def postprocess_message(self, msg):
        if msg["type"] == "deterministic":
            msg["value"] = jnp.tanh(msg["value"])


def changed(name, change):
    def value(site):
        return change(site["value"]) if site["name"] == name else None

    return value


def twice(model):
    return lambda: [handlers.scope(model, prefix)() for prefix in ("a", "b")]


def inside_another(model):
    def larger():
        before = numpyro.sample("before", dist.Normal())
        handlers.substitute(model, {"twice": before})()
        numpyro.sample("after", dist.Normal(before), obs=DATA["x"][:5])

    return larger


HANDLERS = {
    "plate": lambda model: numpyro.plate("copies", 2, dim=-2)(model),
    "scope": lambda model: handlers.scope(model, "inner"),
    "scale": lambda model: handlers.scale(model, 0.1),
    "weights": lambda model: handlers.scale(model, np.array([[0.1], [3.0]])),
    "mask": lambda model: handlers.mask(model, np.array([[True], [False]])),
    "other data": lambda model: handlers.condition(model, {"y": DATA["x"]}),
    "moved data": lambda model: handlers.condition(model, None, changed("y", lambda y: y + 3)),
    "substituted data": lambda model: handlers.substitute(model, None, changed("y", jnp.square)),
    "a fixed latent": lambda model: handlers.condition(model, {"mean": 0.3}),
    "a deterministic": lambda model: handlers.substitute(model, {"twice": 0.3}),
    "do": lambda model: handlers.do(model, {"mean": 0.3}),
    "hide": lambda model: handlers.block(model, hide=["y"]),
    "hide a latent": lambda model: handlers.block(model, hide=["mean"]),
    "expose": lambda model: handlers.block(model, expose=["mean", "shift", "y"]),
    "reparam": lambda model: handlers.reparam(model, {"mean": infer.reparam.LocScaleReparam(0)}),
    "lift": lambda model: handlers.lift(model, {"shift": dist.Normal()}),
    "uncondition": handlers.uncondition,
    "a user's": Robust,
    "twice": twice,
    "inside another": inside_another,
}


# Each tool takes a model, and gives a pytree of arrays and strings.


def draw(model):
    """The latent values and parameters, from the prior."""
    sites = handlers.trace(handlers.seed(model, 1)).get_trace().items()
    is_free = {"param": lambda x: True, "sample": lambda x: not x["is_observed"]}
    return {name: x["value"] for name, x in sites if is_free.get(x["type"], lambda x: False)(x)}


def joint(model):
    def density(point):
        return util.log_density(handlers.seed(model, 2), (), {}, point)[0]

    return jax.jit(jax.value_and_grad(density, allow_int=True))


def density(model):
    value, gradient = joint(model)(draw(model))
    return value, {k: x for k, x in gradient.items() if x.dtype != jax.dtypes.float0}


def sites(model):
    """All that a consumer of totals returns, the rows of each site's own distribution included."""
    notes = []

    def run(point):
        totals, trace = util.compute_log_probs(handlers.seed(model, 2), (), {}, point)
        samples = [x for x in trace.values() if x["type"] == "sample"]
        notes.extend(
            repr((name, type(x), list(x), x.get("cond_indep_stack"))) for name, x in trace.items()
        )
        notes.extend(repr((type(x["fn"]), list(vars(x["fn"])), x["infer"])) for x in samples)
        rows = [(x["fn"].log_prob(x["value"]), x["scale"]) for x in samples]
        return totals, rows, [x["value"] for x in trace.values()]

    return jax.jit(run)(draw(model)), notes


def rows(model):
    seeded, point = handlers.seed(model, 2), draw(model)
    return jax.jit(lambda p: util.compute_log_probs(seeded, (), {}, p, False)[0])(point)


def transformed(model):
    """Transformations outside `jit`, and one for each device, as parallel chains have."""
    point = draw(model)
    total = jax.jit(lambda point: util.log_density(model, (), {}, point)[0])
    points = jax.tree.map(lambda x: jnp.stack([x] * jax.local_device_count()), point)
    parallel = jax.pmap(jax.grad(lambda point: util.log_density(model, (), {}, point)[0]))
    return jax.hessian(total)(point), parallel(points)


def log_likelihood(model):
    draws = jax.tree.map(lambda x: jnp.stack([x, x]), draw(model))
    return infer.log_likelihood(handlers.seed(model, 2), draws)


def structure(model):
    return repr(inspect.get_model_relations(model)), repr(inspect.get_dependencies(model))


def svi(loss, guide=autoguide.AutoNormal):
    def fitted(model):
        run = infer.SVI(model, guide(model), numpyro.optim.Adam(0.05), loss()).run
        result = run(KEY, 3, progress_bar=False)
        return result.params, result.losses

    return fitted


def mcmc(kernel, **options):
    def draws(model):
        # A few short steps, since rounding sends longer chains along different paths.
        inner = infer.HMC(model, step_size=1e-3, num_steps=2, trajectory_length=None)
        run = infer.MCMC(kernel(inner), num_warmup=0, num_samples=3, progress_bar=False, **options)
        run.run(KEY)
        return run.get_samples()

    return draws


def gibbs(inner):
    def redrawn(rng_key, gibbs_sites, hmc_sites):
        return {"mean": 1e-3 * jax.random.normal(rng_key, gibbs_sites["mean"].shape)}

    return infer.HMCGibbs(inner, redrawn, ["mean"])


def energy_conserving(inner):
    return infer.HMCECS(inner, proxy=infer.HMCECS.taylor_proxy({"mean": jnp.array(1.5)}))


TOOLS = {
    "density": density,
    "sites": sites,
    "rows": rows,
    "transformed": transformed,
    "log_likelihood": log_likelihood,
    "Predictive": lambda model: infer.Predictive(model, num_samples=2)(KEY),
    "structure": structure,
    "Trace_ELBO": svi(lambda: infer.Trace_ELBO(2)),
    "TraceMeanField_ELBO": svi(infer.TraceMeanField_ELBO),
    "RenyiELBO": svi(lambda: infer.RenyiELBO(num_particles=5)),
    "TraceGraph_ELBO": svi(infer.TraceGraph_ELBO),
    "TraceEnum_ELBO": svi(
        infer.TraceEnum_ELBO,
        lambda model: autoguide.AutoNormal(handlers.block(handlers.seed(model, 0), hide=["which"])),
    ),
    "AutoDelta": svi(infer.Trace_ELBO, autoguide.AutoDelta),
    "HMC": mcmc(lambda inner: inner),
    "vectorised chains": mcmc(lambda inner: inner, num_chains=2, chain_method="vectorized"),
    "HMCGibbs": mcmc(gibbs),
    "HMCECS": mcmc(energy_conserving),
}
