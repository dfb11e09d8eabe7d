"""`bind`: what it takes, what it gives, and how that composes."""

import os
import pickle
import subprocess
import sys
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from support import assert_close, config, noise, operations, rules

import workbench as wb

X, Y, P = noise(0, 3000, 2), noise(1, 3000), jnp.array([0.25, -0.5], "float32")


def loss(p, x, y):
    return jnp.sum((y - x @ p) ** 2)


def plain(p):
    # JAX remembers the dtype that it gave a NumPy array, though the precision has changed since.
    return loss(p, X.copy(), Y.copy())


@pytest.fixture
def p():
    return P.astype(float)


def test_jax_can_transform_it_in_every_way(p, rtol):
    bound, p = wb.bind(loss, x=X, y=Y), jnp.asarray(np.asarray(p))

    def every(f):
        many = jax.vmap(jax.grad(f))(jnp.stack([p, 2 * p]))
        return f(p), many, jax.jvp(f, [p], [p]), jax.hessian(f)(p), jax.jacrev(jax.grad(f))(p)

    # JAX keeps an array's type by its identity, so one cannot be traced in both widths.
    unbound = partial(loss, x=X.copy(), y=Y.copy())
    assert_close(jax.jit(lambda: every(bound))(), jax.jit(lambda: every(unbound))(), rtol)
    assert "3000" not in jax.jit(jax.hessian(bound)).lower(p).as_text()


CLOSE = np.float32(2 + Y / 500)
#: In float32, the first is computed in 64 bits, and the second also keeps its rows for a check.
IN_FLOAT32 = {
    "regression": lambda p: jnp.mean((np.float32(5 + Y) - np.float32(3 + X) @ p) ** 2),
    "deviance": lambda p: p[1] * jnp.sum(CLOSE / p[0] - jnp.log(CLOSE / p[0]) - 1),
}


@pytest.mark.parametrize("name", IN_FLOAT32)
@pytest.mark.sweep
def test_float32_can_be_transformed_under_strict_promotion(name):
    def every(f, p):
        many = jnp.stack([p, 2 * p])
        return (
            jax.vmap(jax.hessian(f))(many),
            jax.jacrev(jax.jacfwd(f))(p),
            jax.jacrev(jax.grad(lambda many: jax.vmap(f)(many).sum()))(many),
        )

    f = IN_FLOAT32[name]
    with jax.enable_x64(False), jax.numpy_rank_promotion("raise"):
        with jax.numpy_dtype_promotion("strict"):
            p = jnp.array([0.25, -0.5])
            assert_close(every(wb.coarsen(f, config=config()), p), every(f, p), 1e-4)
            explained = wb.explain(f, p, config=config())
            is_checked = any(getattr(op, "is_guard", False) for op in operations(f, p))
            assert is_checked == (name == "deviance")
        exec(explained.to_module(), module := {})
        assert_close(module["value_and_grad"](p), jax.value_and_grad(f)(p), 1e-4)


ON_A_MESH = """
import jax, jax.numpy as jnp, numpy as np, workbench as wb
from workbench.compiler.frontend.python.doubles import in_double

jax.config.update("jax_num_cpu_devices", 2)
jax.set_mesh(mesh := jax.make_mesh((2,), ("chain",)))
y = np.float32(2 + np.sin(np.arange(3000)) / 500)
starts = jax.device_put(jnp.array([0.5, 3.0]), jax.NamedSharding(mesh, jax.P("chain")))
for f in (lambda p: jnp.sum((y - p) ** 2), lambda p: jnp.sum(y / p - jnp.log(y / p) - 1)):
    for way in (jax.grad, jax.hessian):
        ours = wb.coarsen(f, config=wb.Config(strict=True))
        got, want = (jax.jit(jax.vmap(way(g)))(starts) for g in (ours, f))
        assert got.sharding == want.sharding
        np.testing.assert_allclose(got, want, 1e-4)
tenths = jax.jit(jax.vmap(lambda p: in_double(jnp.multiply, p, 0.1, dtype="float32")))(starts)
np.testing.assert_allclose(tenths, [0.05, 0.3], 1e-6)
"""


def test_chains_may_be_spread_over_an_explicit_mesh():
    settings = {name: x for name, x in os.environ.items() if name != "JAX_ENABLE_X64"}
    subprocess.run([sys.executable, "-c", ON_A_MESH], check=True, env=settings)


def test_it_takes_the_other_arguments_in_order(p):
    def f(x, scale, y, p, *more, shift=0):
        return scale * loss(p, x, y) + sum(more) + shift

    bound = wb.bind(wb.bind(f, y=Y), x=X)
    assert_close(bound(2.0, p, 1.0, shift=3.0), 2 * plain(p) + 4)
    assert_close(wb.grad(bound, 1)(2.0, p), 2 * jax.grad(plain)(p))
    assert_close(bound(p=p, scale=1.0), plain(p))
    assert wb.explain(bound, 2.0, p, argnums=1).ir.startswith("func f(scale: f64, p*: f64[2])")


def test_a_partial_inside_or_around_it_keeps_its_arguments(p):
    def f(scale, p, y, shift=0.0):
        return scale * loss(p, X, y) + shift

    inside = wb.bind(partial(f, 2.0, shift=1.0), y=Y)
    around = partial(wb.bind(f, y=Y), 2.0, shift=1.0)
    for g in (inside, around):
        assert_close(g(p), 2 * plain(p) + 1)
        assert_close(wb.value_and_grad(g)(p), (2 * plain(p) + 1, 2 * jax.grad(plain)(p)))


def test_a_formula_calls_the_data_by_their_names(p):
    y = noise(2, 5000)
    for f in (
        wb.bind(lambda p, y: jnp.sum((y - p[0]) ** 2), y=y),
        lambda p: ((y - p[0]) ** 2).sum(),
    ):
        found = (x for x in wb.explain(f, p).trace["rewrites"] if x["rule"] == "triangular")
        assert "(y - p[0])^2" in next(found)["before"]["text"]


def test_later_changes_to_the_data_do_nothing(p):
    table, rest = pd.DataFrame(X.copy()), {"y": Y.copy(), "a": 0}

    def f(p, table, rest):
        assert list(rest) == ["y", "a"]
        return loss(p, table.to_numpy(), rest["y"])

    bound = wb.bind(f, table=table, rest=rest)
    table[0], rest["y"][:] = 0.0, 0
    assert_close(bound(p), plain(p))


def test_traced_data_work_and_have_a_gradient(p):
    def f(y):
        return wb.grad(wb.bind(loss, x=X, y=y))(p)[0] + wb.bind(loss, x=X, y=y)(p)

    want = jax.grad(lambda y: jax.grad(loss)(p, X, y)[0] + loss(p, X, y))
    assert_close(jax.grad(f)(Y), want(Y))
    assert_close(jax.jit(jax.vmap(jax.grad(f)))(np.stack([Y, -Y]))[1], want(-Y))


def test_binding_concrete_data_under_jit_summarises_them(p):
    x, y = jnp.asarray(X), jnp.asarray(Y)
    assert "3000" not in jax.jit(lambda p: wb.bind(loss, x=x, y=y)(p)).lower(p).as_text()


def test_the_data_may_decide_shapes_and_branches(p):
    def f(p, y, group):
        means = jnp.repeat(p[:1], int(jnp.max(group)) + 1)
        kept = y[~jnp.isnan(y)]
        return jnp.sum((kept - means[-1]) ** 2) + (p[1] if jnp.any(y > 0) else 0) * len(means)

    data = {"y": jnp.where(Y > 1, jnp.nan, Y), "group": jnp.arange(5)}
    got = wb.value_and_grad(wb.bind(f, **data), config=config())(p)
    assert_close(got, jax.value_and_grad(f)(p, **data))


def test_python_control_flow_is_converted_through_a_wrapper(p):
    def f(p, y):
        if p[0] > 0:
            return jnp.sum((y - p[1]) ** 2)
        return p[0]

    bound = wb.bind(f, y=Y)
    assert_close(jax.jit(bound)(p), f(p, Y))
    trace = wb.explain(lambda p: -bound(p), p, config=config()).trace
    assert "triangular" in rules(trace)


def test_the_baseline_of_a_comparison_has_all_the_rows(p):
    bound = pickle.loads(pickle.dumps(wb.bind(loss, x=X, y=Y)))
    rows = wb.compare(bound, p, log=None)
    assert list(rows.status) == ["ok", "ok"] and set(rows.program) == {"loss"}
    assert rows.temp_bytes[0] > 10 * rows.temp_bytes[1]


def test_scipy_finds_the_least_squares_fit():
    objective = wb.value_and_grad(wb.bind(loss, x=X, y=Y))
    found = scipy.optimize.minimize(objective, np.zeros(2), jac=True, method="L-BFGS-B", tol=1e-14)
    np.testing.assert_allclose(found.x, np.linalg.lstsq(X, Y)[0], atol=1e-8)


def test_blackjax_takes_the_same_steps(p):
    blackjax = pytest.importorskip("blackjax")

    def moved(f):
        sampler = blackjax.hmc(lambda p: -f(p), 1e-3, jnp.ones(2), 20)
        return jax.jit(sampler.step)(jax.random.key(0), sampler.init(p))[0]

    ours = moved(wb.bind(loss, x=X, y=Y))
    assert_close(tuple(ours), tuple(moved(plain)))
    assert abs(ours.position - p).min() > 0.01


def test_mistakes_are_named(p):
    with pytest.raises(TypeError, match=r"cannot bind loss\(p, x, y\).*'z'"):
        wb.bind(loss, z=Y)
    with pytest.raises(TypeError, match="callable"):
        wb.bind(3, y=Y)
    with pytest.raises(TypeError, match="y cannot be bound"):
        wb.bind(loss, y=threading.Lock())
    with pytest.raises(TypeError, match="y is bound already"):
        wb.bind(loss, x=X, y=Y)(p, y=Y)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'y'"):
        wb.bind(loss, x=X)(p)
