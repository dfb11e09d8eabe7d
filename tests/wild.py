"""Seeded programs with JAX's features and Python's objects in them, at hard values and in any type.

There is no one right answer in few digits. So the error against float64 is set beside JAX's own,
at the arguments and at some that differ from them by a rounding.
"""

import linecache
from functools import partial

import generator
import jax
import jax.numpy as jnp
import numpy as np
from generator import ROWS, WIDTH, Generator
from jax.experimental.xla_metadata import set_xla_metadata
from support import forward_value_and_grad

FEATURES = [
    "jax.checkpoint(jnp.sin)({})", "halved({})", "labelled({})", "(dt * ({}))", "act({})",
    "(({}) * (stop - start))", "(({}) * 0.97**n)", "(({}) + noise(0))", "(({}) * noise(1))",
    "jnp.where(jnp.isnan(data[3, 0]), 0.4, ({}) * data[3, 0])", "(7.5 / (1 + jnp.exp({})))",
    "jnp.maximum(jnp.log(jnp.abs({})), -9)", "jnp.exp({})", "(({})**2)",
]  # fmt: skip
OF_ARRAYS = [
    "jnp.dot(m, {}, precision='highest')", "jnp.linalg.solve(m @ m.T + jnp.eye(3), {})",
    "jax.nn.logsumexp(m + ({})[:, None], 0)", "jnp.sqrt(jnp.abs({}))[jnp.array([1, 1, 2])]",
    "jnp.where(m[0] > 0, jnp.tanh(m @ ({})), 0.2)",
    "jnp.where(m[:, 0] > 0, (m * ({})**2).sum(1), 0)",
    "jnp.where(v > 0, jnp.cumsum(jnp.log(jnp.abs({})))[::-1], 0.3)",
]  # fmt: skip
VALUES = "tame", "tame", "huge", "tiny", "mixed", "collinear", "infinite", "missing", "zeros"


@jax.custom_vjp
def halved(x):
    return x


halved.defvjp(lambda x: (x, None), lambda _, ct: (ct / 2,))


def labelled(x):
    with set_xla_metadata(label="mine"):
        return jnp.tanh(x)


def noise(seed):
    key = jax.random.key(seed, impl=["threefry2x32", "rbg"][seed])
    return jax.random.normal(key, dtype=jnp.float32).astype(jnp.bfloat16)


class Gain:
    def __init__(self, k):
        self.k = k

    def apply(self, x):
        return self.k * jnp.tanh(x)


class Wild(Generator):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick(*["float32"] * 6, "float64", "float64", "bfloat16")
        self.values = self.pick(*VALUES)

    def expression(self, scope, kind, depth=2):
        inner, roll = super().expression(scope, kind, depth), self.random.random()
        # LAPACK has no solve in bfloat16.
        is_array = roll < 0.06 and kind == "v" and self.dtype != "bfloat16"
        return (
            self.pick(*(OF_ARRAYS if is_array else FEATURES)).format(inner)
            if roll < 0.14
            else inner
        )

    def update(self, name, kind, scope, outer, state):
        ratio, term = self.leaf(outer, self.pick(kind, "s")), self.expression(outer, kind, 0)
        descent = f"{name} - 0.02 * data.T @ (data @ {name} - data[:, 0])"
        own = f"{ratio} * {name}", f"{ratio} * {name} + {term}", descent if kind == "v" else term
        return self.pick(*own, *[super().update(name, kind, scope, outer, state)] * 5)

    def program(self):
        scope = {"s": ["s", "v[2]"], "v": ["v", "m[1]"]}
        self.write(0, "def program(s, v, m, data, dt, start, stop, n, act):")
        self.loop(1, scope, self.pick(0, 0, 0, 1))
        self.statement(1, scope, 0)
        terms = [f"jnp.sum(jnp.arcsinh({x}))" for x in scope["s"][2:] + scope["v"][2:]]
        self.write(1, f"return {' + '.join(terms)}")
        source = "\n".join(self.lines) + "\n"
        # The reference for a while loop is forward mode, which has no custom_vjp.
        return source.replace("halved", "") if self.has_while else source

    def arrays(self, rng):
        shapes = (), (WIDTH,), (WIDTH, WIDTH), (ROWS, WIDTH)
        arrays = [np.array(0.6 * rng.standard_normal(shape)) for shape in shapes]
        chosen = arrays[rng.integers(4)]
        if self.values in ("huge", "tiny"):
            chosen *= 10.0 ** (rng.choice([2, 4, 9, 18]) * (1 if self.values == "huge" else -1))
        elif self.values == "mixed":
            arrays = [x * 10.0 ** rng.integers(-5, 6, x.shape) for x in arrays]
        elif self.values == "collinear":
            arrays[2:] = (x[:, :1] + 1e-3 * x for x in arrays[2:])
        elif self.values != "tame":
            odd = {"infinite": rng.choice([np.inf, -np.inf]), "missing": np.nan, "zeros": 0}
            chosen[rng.random(chosen.shape) < 0.3] = odd[self.values]
        return [np.asarray(x).astype(jnp.dtype(self.dtype)) for x in arrays]


def generate(seed):
    """The generator, and the source, function, arrays, other arguments and config that it made."""
    wild = Wild(seed)
    source, file = wild.program(), f"<wild {seed}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    scope = vars(generator) | {"halved": halved, "labelled": labelled, "noise": noise}
    exec(compile(source, file, "exec"), scope)
    start = wild.pick(0.25, 1.7e9)
    act = wild.pick(Gain(0.8).apply, partial(jnp.multiply, 0.5), jax.nn.softplus)
    objects = wild.pick(0.1, 1e-3), start, start + 0.75, wild.pick(0, 3, 40), act
    arrays = wild.arrays(np.random.default_rng(seed))
    return wild, source, scope["program"], arrays, objects, wild.config()


def assert_as_good_as_jax(got, wild, program, arrays, objects, argnums):
    """Wherever JAX's answers are finite."""
    transform = forward_value_and_grad if wild.has_while else jax.value_and_grad
    reference = jax.jit(transform(lambda *xs: program(*xs, *objects), argnums))
    info, rng = jnp.finfo(wild.dtype), np.random.default_rng(0)

    def leaves(results):
        return [np.asarray(x, float) for x in jax.tree.leaves(results)]

    def nudged(x):
        factor = 1 + float(info.eps) * rng.integers(-2, 3, x.shape)
        return np.asarray(x.astype(float) * factor).astype(x.dtype)

    with jax.enable_x64(wild.dtype == "float64"):
        own = reference(*arrays)
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, own)
        tries = [leaves(own), *(leaves(reference(*map(nudged, arrays))) for _ in range(24))]
    # Nothing finer is at hand than float64, so JAX's own error in that is not all seen.
    floor, exact = max(float(info.eps) ** 0.65, 1e-7), tries[0]

    if np.isfinite(leaves(got)[0]) and not np.isfinite(tries[0][0]):
        # A stable form has mended an overflow, so JAX's slopes are those of another value.
        return

    def is_within(ours, want, theirs):
        known = np.isfinite(want) & np.isfinite(theirs).all(0)
        if wild.has_while and wild.dtype == "bfloat16" and wild.values in ("infinite", "missing"):
            # The reference is forward mode. JAX's reverse mode, which this type gets, can be NaN.
            known &= ~np.isnan(ours)
        error, scale = (np.abs(x[..., known]).max(initial=0) for x in (theirs - want, want))
        allowed = 10 * error + floor * scale + float(info.tiny / info.eps)
        return (np.abs(ours - want)[known] <= allowed).all()

    for k, ours in enumerate(leaves(got)):
        theirs = np.array([each[k] for each in tries])
        # Float64 is compiled only if JAX's answer in the same type does not settle it.
        with np.errstate(invalid="ignore"):
            if not is_within(ours, tries[0][k], theirs) and exact is tries[0]:
                with jax.enable_x64(True):
                    exact = leaves(reference(*(x.astype(float) for x in arrays)))
            assert is_within(ours, exact[k], theirs), f"{ours}; JAX {theirs[0]}; exact {exact[k]}"
