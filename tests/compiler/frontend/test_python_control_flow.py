"""Plain Python, under `jit`, agrees with `jax.grad` running it one operation at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from python_programs import PROGRAMS, halved, huber
from support import assert_close, closed, config, rules, temp_bytes

import workbench as wb
from workbench.gallery import EXAMPLES

POINTS = (-1.3, 0.0, 0.4, 0.9, 2.7)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_agrees_with_unjitted_jax(name):
    f = PROGRAMS[name]
    ours = jax.jit(wb.value_and_grad(f, config=config()))
    wanted = [jax.value_and_grad(f)(jnp.float64(x)) for x in POINTS]
    for x, want in zip(POINTS, wanted, strict=True):
        assert_close(ours(jnp.float64(x)), want)
    columns = tuple(map(np.array, zip(*wanted, strict=True)))
    assert_close(jax.vmap(ours)(jnp.array(POINTS)), columns)


@pytest.mark.parametrize("name", ["chain", "loop_else", "first_set_in_the_loop", "containers"])
def test_in_float32_and_through_coarsen(name):
    f = PROGRAMS[name]
    with jax.enable_x64(False):
        coarsened = wb.coarsen(f, config=config())
        assert_close(jax.jit(jax.grad(coarsened))(0.4), jax.grad(f)(0.4), 1e-4)
        assert_close(jax.jit(jax.hessian(coarsened))(0.4), jax.grad(jax.grad(f))(0.4), 1e-4)


def test_functions_that_are_handed_to_jax_are_converted():
    data = np.linspace(-2, 2, 5)

    def f(x):
        y, _ = lax.scan(lambda s, d: (s + d if s < d else s * x, None), x, data)
        # A negative lane would never leave the loop in `halved`, were it to enter.
        return y + jax.vmap(huber)(data * x).sum() + jax.vmap(halved)(data * x + 0.1).sum()

    def unrolled(x):
        y = functools.reduce(lambda s, d: s + d if s < d else s * x, data, x)
        return y + sum(huber(d * x) + halved(d * x + 0.1) for d in data)

    assert_close(wb.value_and_grad(f, config=config())(0.7), jax.value_and_grad(unrolled)(0.7))


@pytest.mark.parametrize("phi_calculus", [True, False])
def test_a_while_loop_with_an_effect_and_a_custom_vjp(phi_calculus):
    seen, doubled = [], jax.custom_vjp(jnp.sin)
    doubled.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (2 * jnp.cos(x) * ct,))

    def f(x):
        while x < 3:
            x = x + doubled(x)
            if x > 2:
                jax.debug.callback(seen.append, x)
        return x

    got = wb.value_and_grad(f, config=wb.Config(strict=True, phi_calculus=phi_calculus))(0.5)
    jax.effects_barrier()
    ours, seen[:] = list(seen), []
    assert_close(got, jax.value_and_grad(f)(0.5))
    jax.effects_barrier()
    assert_close(ours, seen)


def test_static_control_flow_keeps_its_meaning():
    log = []

    def f(x, mode, n):
        for k in range(n):
            log.append(k)
            if mode == "stop" and k == 2:
                break
            x = x * 2
        while n > 3:
            n -= 1
            log.append("down")
        return x

    assert wb.grad(f, config=config())(1.0, "stop", 20) == 4
    assert log == [0, 1, 2, *["down"] * 17]


def test_a_long_static_loop_stays_a_loop():
    def f(x):
        t, total = 0.0, 0
        for k in range(1_000_000):
            t += 1e-6
            total = total + x * t + k % 2
        return total

    explanation = wb.explain(f, 1.0, config=config())
    assert [loop["trips"] for loop in explanation.trace["loops"]] == [1_000_000]
    assert_close(wb.value_and_grad(f, config=config())(1.0), (1_000_000.5, 500_000.5))


def test_the_papers_figure_6_is_one_closed_form_in_its_own_names():
    f, args = EXAMPLES["bgd_python"].at("2000")
    explanation = wb.explain(f, *args, config=config(vectorise=True))
    assert closed(explanation.trace)
    assert {"C7", "hoist", "early-exit", "C6", "F5"} <= rules(explanation.trace)
    steps = {rewrite["rule"]: rewrite for rewrite in explanation.trace["rewrites"]}
    assert "φL(0, w)" in steps["C6"]["before"]["text"]
    assert explanation.trace["sources"][steps["C6"]["source"]]["text"].strip().startswith("while ")
    assert all(f" {name} " in explanation.ir for name in "wde")
    twin = EXAMPLES["bgd_python"].baseline("2000")
    assert_close(wb.value_and_grad(f, config=config())(*args), jax.value_and_grad(twin)(*args))


def test_a_long_nonlinear_while_loop_needs_little_memory():
    def f(x, horizon):
        t = 0
        while t < horizon:
            x, t = x + 1e-5 * jnp.sin(x), t + 1
        return jnp.sum(x)

    g = wb.grad(f, config=config())
    assert temp_bytes(g, jnp.ones(10_000), 100_000) < 2**26
    x = jnp.linspace(0, 2, 20)
    want = jax.grad(lambda x: lax.fori_loop(0, 6000, lambda _, x: x + 1e-5 * jnp.sin(x), x).sum())
    assert_close(jax.jit(g)(x, 6000), want(x))


def test_the_only_variable_of_a_loop_keeps_its_name():
    def f(k):
        level = 0.0
        for _ in range(300):
            level = jnp.sin(level + k)
        return level

    assert "level*: f64 = φL(" in wb.explain(f, 0.5).ir
