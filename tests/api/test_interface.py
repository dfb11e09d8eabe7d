"""`grad`, `value_and_grad` and `coarsen` behave as JAX's own transformations do."""

import dataclasses
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, config, noise

import workbench as wb
from workbench.compiler.pipeline import compilation

STRICT = config()


def closed_loop(p, data):
    def step(state, _):
        x, v = state
        v = v - 0.01 * (p[0] * x + p[1] * v - data[0])
        return (x + 0.01 * v, v), None

    (x, v), _ = lax.scan(step, (data[1], p[1]), length=40)
    return x * x + jnp.sin(v)


def general_loop(p, data):
    def step(h, row):
        return jnp.where(row > 0, jnp.tanh(p[0] * h + row), p[1] * h), h * h

    return jnp.sum(lax.scan(step, p[1], data)[1])


def branches(p, data):
    def term(total, row):
        return total + lax.cond(
            row > 0, lambda: jnp.sqrt(p[0] * row), lambda: p[1] ** 3 * row
        ), None

    return lax.scan(term, 0.0, data)[0] ** 2


CASES = {
    "closed form": (closed_loop, config(close=True)),
    "tangents": (general_loop, config(mode="tangents")),
    "checkpoints": (general_loop, config(mode="checkpoints")),
    "tape": (general_loop, config(mode="tape")),
    "vectorised": (branches, STRICT),
}

#: From a function and its gradient, to a function of (p, data).
COMPOSITIONS = {
    "jit": lambda f, g: jax.jit(g),
    "vmap": lambda f, g: lambda p, d: jax.vmap(g, (0, None))(jnp.stack([p, p / 2]), d),
    "vmap of data": lambda f, g: lambda p, d: jax.vmap(g, (None, 1))(p, jnp.stack([d, -d], 1)),
    "jvp": lambda f, g: lambda p, d: jax.jvp(g, (p, d), (p, d)),
    "jacrev": lambda f, g: jax.jacrev(g),
    "mixed partials": lambda f, g: jax.grad(lambda p, d: jnp.sum(g(p, d) ** 2), 1),
    "hessian": lambda f, g: jax.hessian(f),
    "jacfwd": lambda f, g: jax.jacfwd(f, (0, 1)),
    "grad of vmap": lambda f, g: jax.grad(
        lambda p, d: jax.vmap(f, (0, None))(p * d[:3, None] ** 2, d).sum()
    ),
    "in a scan": lambda f, g: jax.grad(
        lambda p, d: lax.scan(lambda q, _: (q + 1e-3 * f(q, d), None), p, length=2)[0].sum()
    ),
}


@pytest.mark.parametrize("composition", COMPOSITIONS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep
def test_composes_with_jax(case, composition):
    (f, settings), compose = CASES[case], COMPOSITIONS[composition]
    args = jnp.array([1.3, 0.4]), jnp.asarray(noise(0, 7))
    ours = compose(wb.coarsen(f, config=settings), wb.grad(f, config=settings))
    assert_close(jax.jit(ours)(*args), jax.jit(compose(f, jax.grad(f)))(*args))


def test_pytrees_argnums_aux_and_keywords():
    def f(params, label, x, *, steps, scale=1.0):
        assert label == "run"
        y = lax.fori_loop(0, steps, lambda _, y: params["a"] * y + params["b"][0], x)
        return scale * jnp.sum(y**2), {"y": y, "steps": steps, "label": label, "none": None}

    args = {"a": 0.9, "b": [jnp.arange(3.0), 2.0]}, "run", np.ones(3)
    for argnums in (0, -1, (0, 2), (2, 0)):
        ours, theirs = (
            transform(f, argnums, True)(*args, steps=5, scale=0.5)
            for transform in (partial(wb.value_and_grad, config=STRICT), jax.value_and_grad)
        )
        assert ours[0][1].pop("label") == theirs[0][1].pop("label")
        assert_close(ours, theirs)
    gradient, aux = wb.grad(f, has_aux=True, config=STRICT)(*args, steps=1)
    assert aux["steps"] == 1
    assert_close(gradient, jax.grad(f, has_aux=True)(*args, steps=1)[0])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [None, "float32", "float16", "bfloat16"])
def test_keeps_dtypes_and_weak_types(x64, dtype):
    def f(x):
        return lax.fori_loop(0, 3, lambda _, y: 0.5 * y + jnp.where(x > 0, x**2, 1.0), x)

    with jax.enable_x64(x64):
        x = 1.5 if dtype is None else jnp.asarray(1.5, dtype)
        ours = wb.value_and_grad(f, config=STRICT)(x), wb.coarsen(f, config=STRICT)(x)
        theirs = jax.jit(jax.value_and_grad(f))(x), jax.jit(f)(x)
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
        assert jax.tree.leaves(ours) == jax.tree.leaves(theirs)


def test_closures_over_traced_values_are_differentiated():
    def outer(grad, k):
        return grad(lambda x: lax.fori_loop(0, 4, lambda _, y: k * y + jnp.sin(k * x), x))(0.3)

    want = jax.grad(partial(outer, jax.grad))(0.7)
    assert_close(jax.grad(partial(outer, partial(wb.grad, config=config(close=True))))(0.7), want)

    def direct(wrap, k):
        return wrap(lambda x: jnp.sin(k * x) * k)(0.3)

    assert_close(
        jax.grad(partial(direct, wb.coarsen))(0.7), jax.grad(partial(direct, jax.jit))(0.7)
    )


@pytest.fixture
def analyses(monkeypatch):
    calls, capture = [], compilation.capture
    monkeypatch.setattr(compilation, "capture", lambda *a: (calls.append(a), capture(*a))[1])
    return calls


def test_analyses_once_for_each_signature(analyses):
    g = wb.grad(lambda x, k, n: jnp.sum(jnp.sin(k * x) ** n), config=STRICT)
    for k in (1.0, 2.0, 3.0):
        g(k * jnp.ones(3), k, 2)
    jax.jit(lambda x: g(x, 2.0, 2))(jnp.ones(3))
    jax.vmap(lambda x: g(x, 2.0, 2))(jnp.ones((5, 3)))
    assert len(analyses) == 1
    g(jnp.ones(4), 1.0, 2)
    g(jnp.ones(4), 1.0, 3)
    assert len(analyses) == 3


def test_coarsen_analyses_its_derivative_once(analyses):
    g = jax.grad(wb.coarsen(general_loop, config=STRICT))
    g(jnp.ones(2), jnp.ones(5))
    first = len(analyses)
    g(2 * jnp.ones(2), jnp.ones(5))
    assert len(analyses) == first


def test_a_mutated_argument_is_not_served_from_the_cache():
    @dataclasses.dataclass
    class Unhashable:
        k: float

    class Plain:
        k = 2.0

    g = wb.grad(lambda x, options: options.k * x, config=STRICT)
    for options in (Unhashable(2.0), Plain()):
        assert g(1.0, options) == 2.0
        options.k = 3.0
        assert g(1.0, options) == 3.0


def test_a_float_that_python_needs_joins_the_signature():
    def f(x, horizon):
        return lax.fori_loop(0, int(horizon / 0.25), lambda _, y: y * x, 1.0)

    g = wb.grad(f, config=STRICT)
    assert (g(2.0, 0.5), g(2.0, 0.75)) == (4.0, 12.0)


def test_changes_no_global_setting():
    before = dict(jax.config.values)
    wb.grad(closed_loop, config=config(close=True))(jnp.ones(2), jnp.ones(2))
    assert dict(jax.config.values) == before


def test_the_gradient_alone_computes_no_value():
    def hlo(transform):
        g = transform(lambda x: jnp.sum(jnp.log(x) * 3), config=STRICT)
        return jax.jit(g).lower(jnp.ones(8)).as_text()

    assert "stablehlo.log" in hlo(wb.value_and_grad)
    assert "stablehlo.log" not in hlo(wb.grad)


@pytest.mark.parametrize(
    ("f", "options", "args"),
    [
        (jnp.sin, {}, (jnp.ones(3),)),
        (lambda x: (x, x), {}, (1.0,)),
        (lambda x: x, {"has_aux": True}, (1.0,)),
        (lambda x: 1, {}, (1.0,)),
        (lambda x: 1.0 * x, {}, (1,)),
        (lambda x: 1.0 * x, {}, (jnp.int32(1),)),
        (lambda x: x.real, {}, ("text",)),
        (jnp.sin, {"argnums": 1}, (1.0,)),
        (jnp.sin, {"argnums": (0, 0)}, (1.0,)),
        (jnp.sin, {"argnums": "0"}, (1.0,)),
        (jnp.sin, {"argnums": 0.0}, (1.0,)),
        (lambda x: x @ jnp.ones(4), {}, (jnp.ones(3),)),
        (lambda x, y: x, {}, (1.0,)),
        (3, {}, (1.0,)),
    ],
)
def test_misuse_raises_what_jax_raises(f, options, args):
    def error_of(transform):
        with pytest.raises((TypeError, ValueError)) as caught:
            transform(f, **options)(*args)
        return caught.value

    ours, theirs = error_of(wb.grad), error_of(jax.grad)
    assert (type(ours), str(ours)[:40]) == (type(theirs), str(theirs)[:40])
    assert ours.__context__ is None or theirs.__context__ is not None


def test_a_config_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match=r"workbench\.Config or None, not dict"):
        wb.grad(jnp.sin, config={"strict": True})


@pytest.fixture
def broken_compiler(monkeypatch):
    monkeypatch.setattr(compilation, "emit", lambda program: 1 / 0)


@pytest.mark.usefixtures("broken_compiler")
class TestInternalFailure:
    @pytest.mark.parametrize("gradient", [wb.grad, lambda f: jax.grad(wb.coarsen(f))])
    def test_falls_back_with_one_warning(self, gradient):
        g = gradient(lambda x: x**3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert (g(2.0), g(3.0)) == (12.0, 27.0)
        (warning,) = caught
        assert warning.category is wb.CoarseningWarning
        assert "ZeroDivisionError" in str(warning.message)

    def test_leaves_the_reason_in_the_trace(self):
        with pytest.warns(wb.CoarseningWarning):
            explanation = wb.explain(jnp.sin, 1.0)
        assert "emission failed with ZeroDivisionError" in explanation.trace["failure"]
        assert "is left to JAX" in str(explanation)
        assert explanation.code is None

    def test_raises_when_strict(self):
        with pytest.raises(wb.CoarseningError) as caught:
            wb.grad(jnp.sin, config=STRICT)(1.0)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_error_in_the_function_is_not_remembered(analyses):
    constants = {}
    g = wb.grad(lambda x: constants["k"] * x)
    with pytest.raises(KeyError):
        g(1.0)
    constants["k"] = 2.0
    assert g(1.0) == 2.0
    assert len(analyses) == 1
