"""The edges of the rules for loops that have no closed form."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from kernels import stored_by
from support import (
    assert_close,
    assert_no_worse,
    check,
    config,
    fold,
    noise,
    repeat,
    rules,
    total,
)

import workbench as wb
from workbench.compiler.cost import target
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Type, Value
from workbench.compiler.ir.table import definition
from workbench.gallery import fitted


def forward(p):
    start, move, emissions = p
    last = fold(lambda a, e: jax.nn.logsumexp(a[:, None] + move, 0) + e, start, emissions)
    return jax.nn.logsumexp(last)


def test_a_scaled_chain_keeps_what_underflows_and_minus_infinity():
    """The second state falls 3,000 nats behind, and then is the only one that is possible."""
    emissions = np.array([[0, -300.0]] * 10 + [[-np.inf, 0]] + [[-40, -900]] * 3)
    moves = {"mixing": noise(0, 2, 2), "nearly apart": [[0, -5000.0], [-5000, 0]]}
    moves["one way"] = [[0, -np.inf], [-1.0, 0]]
    cases = [(np.zeros(2), np.array(move), emissions) for move in moves.values()]
    cases.append((np.array([-np.inf, 0]), moves["mixing"], emissions))
    cases = [jax.tree.map(jnp.asarray, p) for p in cases]
    theirs = jax.jit(
        jax.value_and_grad(
            lambda p: forward((p[0], jnp.maximum(p[1], -1e4), jnp.maximum(p[2], -1e4)))
        )
    )
    exact, ours = list(map(theirs, cases)), wb.value_and_grad(forward, config=config(scale=True))
    assert "scaled" in rules(wb.explain(forward, cases[0], config=config(scale=True)).trace)
    for p, want in zip(cases, exact, strict=True):
        if np.isfinite(jax.jit(jax.grad(forward))(p)[1]).all():
            assert_close(ours(p), want)
        assert np.isclose(ours(p)[0], want[0])
    with jax.enable_x64(False):
        p = jax.tree.map(lambda x: jnp.asarray(x, "float32"), cases[0])
        assert_no_worse(ours(p), theirs(p), exact[0])


def test_an_accelerator_scans_in_parallel_and_a_cpu_does_not():
    def f(p):
        return total(lax.scan(lambda x, a: (jnp.tanh(a) @ x + a[0], x), jnp.ones(2), p))

    def reached(on):
        with target.assuming(on):
            return rules(wb.explain(f, jnp.ones((5000, 2, 2))).trace)

    assert "associative" in reached(target.accelerator("gpu"))
    assert "associative" not in reached(target.current())


def test_a_parallel_scan_whose_products_overflow_gives_the_loops_answer():
    def f(p):
        return total(lax.scan(lambda x, row: (row[0] * x + row[1], x), 0.0, p))

    p = np.array([1, 1e200, 1e200, 0.5, 0.5]), np.array([0, 0, 0, 1.0, 2])
    ours = wb.value_and_grad(f, config=config(parallel=True, close=False))(p)
    want = jax.value_and_grad(f)(p)
    assert_close((ours[0], ours[1][1][2:]), (want[0], want[1][1][2:]))


HARD_MATRICES = [
    [[0.0, 2, 1], [1e-20, 1, 3], [-4, 1, 1]],
    [[1.0, 2, 3], [-1, 0, 1], [1, 5, 2]],
    [[0.0, 1, 2], [0, 3, 1], [0, 1, 1]],
    [[4.0, 9, 9], [1, 3, 9], [1, 1, 5]],
    [[1.0, 1, 0], [1, 1, 0], [0, 0, 1]],
]
SPELT = {
    "lu": lambda a: lax.linalg.lu(a),
    "cholesky": lambda a: [lax.linalg.cholesky(a, symmetrize_input=False)],
    "sort": lambda a: lax.sort([a.astype(int), jnp.argsort(a.astype(int), 2)], 1),
    **{
        f"solve {flags:04b}": lambda a, flags=flags: [
            lax.linalg.triangular_solve(
                a + 9 * jnp.eye(3),
                a,
                **{
                    name: bool(flags >> k & 1)
                    for k, name in enumerate(["left_side", "lower", "transpose_a", "unit_diagonal"])
                },
            )
        ]
        for flags in (0, 1, 2, 3, 4, 5, 6, 7, 11)
    },
}


@pytest.mark.parametrize("name", SPELT)
def test_a_spelling_has_the_librarys_values_with_pivots_and_failures(name):
    a, b = jnp.array(HARD_MATRICES), Builder()
    results = trace_into(b, SPELT[name], [param := Value(Type(a.shape, a.dtype))])
    spelt = []

    def spell(inner, op):
        spelling = definition(op).decomposition and definition(op).decomposition(op)
        spelt.append(bool(spelling))
        return trace_into(inner, spelling, op.args) if spelling else None

    env = (other := Builder()).copy(b.ops, {}, spell)
    got = as_function(other.ops, [param], [env[x] for x in results])(a)
    assert any(spelt)
    for ours, theirs in zip(got, SPELT[name](a), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("exponent", [1.5, -0.5, 3.0, -2.0, 0.7, -40.3])
def test_a_spelt_power_is_pow_at_every_edge(exponent, rtol):
    edges = [0.0, -0.0, 1, -1, -2.5, np.inf, -np.inf, np.nan, 1e-30, 1e30]
    rows = jnp.asarray([np.resize(edges, 70), np.linspace(0.5, 2, 70)])

    def f(rows):
        return lax.scan(lambda s, x: (s * s + x[0], x**exponent), 0.0, rows)

    settings = config(vectorise=False, postpone=False)
    got = wb.value_and_grad(f, has_aux=True, config=settings)(rows)[0][1]
    np.testing.assert_allclose(got, rows**exponent, rtol=rtol / 10)


def compiled(f, *args, **decisions):
    return wb.grad(f, config=config(**decisions)).lower(*args).compile().as_text()


@pytest.mark.parametrize("kernel", [True, False])
def test_a_filter_calls_no_library(kernel):
    params = noise(0, 3, 3) / 3, noise(1, 2, 3), noise(2, 2)
    hlo = compiled(fitted.factors, params, noise(3, 500, 2), kernel=kernel)
    assert "lapack" not in hlo and (" while(" not in hlo) == kernel


def test_a_sparse_update_copies_no_array_in_an_iteration():
    at = np.arange(2000) % 7
    gradient = wb.grad(fitted.mastery, config=config(mode="tape"))
    assert 0 < stored_by(gradient, jnp.array([0.1, 0.2]), at, at, at / 7) < 100 * len(at)


def test_a_covariances_zeros_and_repeats_are_not_carried():
    def f(p):
        move = jnp.eye(4) + p * jnp.eye(4, k=2)
        return total(repeat(9, lambda cov: jnp.tanh(move @ cov @ move.T), jnp.eye(4)))

    steps = check(f, 0.3, scalars=True)["rewrites"]
    (after,) = (x["after"]["text"] for x in steps if x["rule"] == "scalars")
    assert int(re.search(r"on (\d+) scalars", after)[1]) <= 5


def test_a_lowered_loop_composes_with_every_transformation():
    def f(x):
        return total(repeat(3, lambda y: jnp.linalg.solve(jnp.outer(y, y) + jnp.eye(2), x), x))

    x, ours = jnp.array([0.3, -0.8]), wb.coarsen(f, config=config())

    def every(f):
        again = jax.grad(jax.checkpoint(lambda x: f(x) ** 2))
        return jax.jit(
            lambda x: (jax.hessian(f)(x), again(x), jax.vmap(jax.grad(f))(jnp.stack([x, -x])))
        )(x)

    want = every(f)
    assert_close(every(ours), want)
    assert_close(jax.jacrev(wb.grad(f, config=config()))(x), want[0])


def test_a_custom_derivative_gets_arrays_for_its_constants():
    def f(k):
        return total(odeint(lambda y, t: -k * y, jnp.ones(2), jnp.linspace(0, 1, 3)))

    check(f, 0.7)


def test_tables_that_are_filled_inside_another_loop():
    def f(a, b):
        def row(above, x):
            def cell(left, own):
                return (own[0] + jnp.logaddexp(left, own[1]),) * 2

            cells = lax.scan(cell, 0.0, (-((x - b) ** 2), above[:-1]))[1]
            return jnp.concatenate([jnp.zeros(1), cells])

        return fold(lambda above, rows: fold(row, above, rows), jnp.zeros(len(b) + 1), a)[-1]

    assert "wavefront" in rules(check(f, noise(0, 3, 8), noise(1, 9), wavefront=True))
