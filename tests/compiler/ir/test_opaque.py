"""What the calculus does not cover works as it does in JAX."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from jax import lax
from support import assert_close, check, config, noise, rules

import workbench as wb
from workbench import compat
from workbench.compiler.frontend.jaxprs import capture_identity


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.5, 0.5),))


def straight_through(slope):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvps(lambda tangent, _, x: slope * tangent)
    return rounded


steep_relu = jax.custom_jvp(jax.nn.relu)
steep_relu.defjvps(lambda tangent, _, x: 3 * tangent)


@jax.custom_jvp
def softmax(x):
    """It has the name of one of JAX's, and `defjvps` puts its rule inside a function of JAX's."""
    return jnp.exp(x) / jnp.exp(x).sum()


softmax.defjvps(lambda tangent, _, x: tangent[::-1])


def test_a_rule_given_by_defjvps_is_not_taken_for_jaxs_own():
    (op,) = capture_identity(jax.make_jaxpr(softmax)(jnp.ones(3))).ops
    assert op.body is None and not op.is_pointwise


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.log1mexp, jax.scipy.special.logit])
def test_jaxs_own_rule_by_defjvps_is_told_from_a_users_for_the_same_function(function):
    def is_own(f):
        calls = (x.params for x in compat.equations_in(jax.make_jaxpr(f)(0.3)))
        return compat.has_jax_own_rule(next(x for x in calls if "jvp_jaxpr_fun" in x))

    again = jax.custom_jvp(function)
    again.defjvps(lambda tangent, *_: tangent)
    assert is_own(function) and not is_own(again)


def noisy_walk(x):
    def step(state, _):
        key, y = state
        key, sub = jax.random.split(key)
        return (key, jnp.tanh(y * x + jax.random.normal(sub, x.shape))), None

    return lax.scan(step, (jax.random.key(0), x), length=5)[0][1]


def keyed_sum(x):
    keys = jax.random.split(jax.random.key(1), 6)
    return lax.scan(lambda y, key: (y + x * jax.random.uniform(key), None), x, keys)[0]


def written_to_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = jnp.sin(x)
    lax.fori_loop(0, 3, lambda i, _: ref.__setitem__(i, ref[i] * x[i]), None)
    return ref[...] * x


FUNCTIONS = {
    "convolution": lambda x: jnp.convolve(x, x[:3] ** 2),
    "sort": lambda x: jnp.sort(x**2) * jnp.argsort(x),
    "linalg": lambda x: (
        jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(8), x) * jnp.linalg.slogdet(jnp.diag(x))[1]
    ),
    "fft": lambda x: jnp.abs(jnp.fft.rfft(x * x)),
    "complex loop": lambda x: lax.fori_loop(0, 4, lambda _, z: z * jnp.exp(1j * x), x + 0j).real,
    "random carry": noisy_walk,
    "random rows": keyed_sum,
    "custom_vjp twice": lambda x: clip_gradient(x) + clip_gradient(x),
    "invariant custom_vjp": lambda x: lax.fori_loop(0, 5, lambda _, y: y + clip_gradient(x), x),
    "custom_jvp": lambda x: sum(straight_through(k)(x[k % 8]) * x[0] for k in range(40)),
    "rewrapped relu": steep_relu,
    "checkpoint": lambda x: jax.checkpoint(jnp.sin)(x * x) * x,
    "nested jit": lambda x: jax.jit(lambda y: jax.jit(jnp.cos)(y) * x)(x),
    "pure callback": lambda x: (
        x * jax.pure_callback(np.sign, jax.ShapeDtypeStruct(x.shape, x.dtype), lax.stop_gradient(x))
    ),
    "mutable array": written_to_a_ref,
    "empty": lambda x: jnp.concatenate([jnp.sin(x[:0]), x]) + jnp.sum(x[3:3] ** 2),
    "mixed precision": lambda x: (x.astype(jnp.float32) * 2).astype(x.dtype) * x.astype(int),
    "gather and scatter": lambda x: x.at[jnp.argmax(x)].mul(x[jnp.argmin(x)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_agrees_with_jax(name):
    check(lambda x: jnp.sum(jnp.sin(FUNCTIONS[name](x))), noise(0, 8), reroll=True, close=True)


def test_complex_arguments():
    check(lambda z: jnp.abs(lax.fori_loop(0, 70, lambda _, y: y * z + 1, z)), 0.3 + 0.4j)


@pytest.mark.parametrize(
    "gradient",
    [lambda f: wb.grad(f, config=config()), lambda f: jax.grad(wb.coarsen(f, config=config()))],
)
def test_effects_happen_once_and_in_order(gradient):
    seen = []

    def note(label, x):
        jax.debug.callback(lambda x: seen.append((label, float(x))), x, ordered=True)

    def f(x):
        y = x * x
        note("start", y)
        note("start", y)

        def step(i, total):
            note("iteration", i)
            return total + y

        total = lax.fori_loop(0, 2, step, 0.0)
        lax.cond(x > 0, lambda: note("then", total), lambda: note("else", total))
        return total

    want = jax.jit(jax.grad(f))(3.0)
    jax.effects_barrier()
    in_jax, seen[:] = list(seen), []
    assert_close(gradient(f)(3.0), want)
    jax.effects_barrier()
    assert (
        seen
        == in_jax
        == [("start", 9), ("start", 9), ("iteration", 0), ("iteration", 1), ("then", 18)]
    )


def test_collectives_under_a_named_axis():
    def f(x):
        return lax.fori_loop(
            0, 3, lambda _, y: y + jnp.sin(lax.psum(x * x, "i")) * lax.axis_index("i"), x
        )

    x = jnp.asarray(noise(1, 4))
    ours, theirs = (
        jax.vmap(g, axis_name="i")(x) for g in (wb.grad(f, config=config()), jax.grad(f))
    )
    assert_close(ours, theirs)


def _cubic_root(p, y):
    def newton(f, x):
        return lax.fori_loop(0, 6, lambda _, x: x - f(x) / jax.grad(f)(x), x)

    return lax.custom_root(lambda x: x + p[0] * x**3 - y, y, newton, lambda g, r: r / g(1.0))


KNOTS = np.linspace(-3, 3, 20)
#: Some releases keep each of these whole until it is lowered.
EXPANDED_LATE = {
    "interp": lambda p, y: jnp.interp(y, KNOTS, jnp.sin(KNOTS * p[0])),
    "ldexp": lambda p, y: jnp.ldexp(jnp.sin(y * p[0]), -1),
    "custom_root": _cubic_root,
}


@pytest.mark.parametrize("name", EXPANDED_LATE)
@pytest.mark.sweep
def test_what_jax_expands_late_leaves_a_loop_its_rules(name):
    def f(p):
        def step(s, _):
            s = jnp.linalg.solve(jnp.eye(2) + p[1] * jnp.outer(s, s), s)
            return s + EXPANDED_LATE[name](p, s[0]), None

        return jnp.sum(lax.scan(step, jnp.ones(2), length=5)[0])

    p, options = jnp.array([0.3, 0.2]), {"scalars": False, "mode": "tape", "kernel": False}
    assert "small-algebra" in rules(check(f, p, **options))
    ours = jax.jit(jax.hessian(wb.coarsen(f, config=config(**options)))).lower(p)
    assert "lapack" not in ours.as_text()
    assert_close(ours.compile()(p), jax.jit(jax.hessian(f))(p))


@pytest.mark.parametrize("store", ["all", "costly", "state"])
def test_a_tape_may_hold_complex_numbers(store):
    def f(p):
        def step(z, x):
            return z * jnp.exp(1j * p * jnp.imag(x * jnp.conj(z))), z

        return jnp.sum(lax.scan(step, 1 + 0j, jnp.exp(1j * noise(0, 20)))[1].imag)

    check(f, 0.4, mode="tape", store=store)


def test_a_small_complex_product_calls_no_library(rtol):
    def f(p):
        def step(psi, u):
            turn = jnp.array([[jnp.cos(u), 1j * jnp.sin(u)], [1j * jnp.sin(u), jnp.cos(u)]])
            return jnp.einsum("bij,bj->bi", jnp.stack([turn, turn @ turn.T.conj() * u]), psi), None

        return jnp.sum(abs(lax.scan(step, jnp.eye(2) + 1j, p)[0]) ** 2)

    check(f, p := 1 + noise(0, 6) / 9, rtol=rtol, precompute=False)
    trace = check(f, p, rtol=rtol, precompute=False, kernel=False)
    assert "small-algebra" in rules(trace) and "dot_general" not in trace["scheduled_code"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_short_sort_in_a_loop_is_jaxs_even_for_ties_zeros_and_nan(axis):
    values = [np.nan, -np.nan, -0.0, 0.0, 1.0, 1.0, -np.inf, np.inf, -2.0]
    rows = np.random.default_rng(0).choice(values, (40, 3, 8))

    def f(p, rows):
        def step(x, row):
            row = jnp.where(x < 9, row, 0)
            return jnp.sin(p * x), (jnp.sort(row, axis), jnp.argsort(row, axis))

        return lax.scan(step, 1.0, rows)

    ours = jax.jit(wb.value_and_grad(f, has_aux=True, config=config(postpone=False)))
    assert "stablehlo.sort" not in ours.lower(0.9, rows).as_text()
    for got, want in zip(ours(0.9, rows)[0][1], f(0.9, rows)[1], strict=True):
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()
