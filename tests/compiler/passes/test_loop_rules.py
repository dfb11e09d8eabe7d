"""The other loop rules, each against the loop that it replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    check,
    closed,
    config,
    fold,
    forward_value_and_grad,
    noise,
    reasons,
    repeat,
    rules,
    temp_bytes,
    total,
)
from test_closed_forms import FORCED, as_array

import workbench as wb


def test_f1_drops_a_carry_that_never_changes():
    trace = check(lambda k: repeat(5, lambda s: (jnp.sin(s[0] * s[1]), k), (1.0, k))[0], 0.7)
    assert "F1" in rules(trace)


@pytest.mark.parametrize("reverse", [False, True])
def test_f4_shifts_the_last_iterations_value(reverse):
    def f(x):
        def step(state, y):
            older, last, length = state
            return last, y * y, length + jnp.hypot(y - last, older)

        return total(fold(step, (x[0], 2.0, 0.0), x, reverse))

    trace = check(f, noise(0, 9), vectorise=True)
    assert closed(trace)
    assert "F4" in rules(trace)


def test_dead_state_is_dropped():
    def f(k):
        def step(state, _):
            level, unread = state
            return (0.9 * level + k, jnp.sin(level * unread)), None

        return lax.scan(step, (1.0, k), length=50)[0][0]

    trace = check(f, 0.3, close=True)
    assert "unread is dead, and is dropped" in trace["loops"][0]["steps"]
    assert closed(trace)
    assert "dead-state" in rules(trace)
    assert "sin" not in trace["code"]


@pytest.mark.parametrize("inner", ["loop", "branch"])
def test_dead_state_is_dropped_though_inner_control_flow_passes_it_on(inner):
    def both(s):
        return jnp.sin(s[0]), jnp.tanh(s[0] * s[1])

    def step(s):
        if inner == "loop":
            return repeat(9, both, s)
        return lax.cond(s[0] > 0.2, both, lambda s: (2 * s[0], s[1]), s)

    trace = check(lambda k: repeat(9, step, (k, k))[0], 0.3, flatten=False)
    assert "tanh" not in trace["code"]


def test_fission_closes_the_part_that_can_be_closed():
    def f(p, rows):
        def step(state, row):
            affine, general, summed = state
            return p[0] * affine + 1, jnp.sin(general * p[1] + row), summed + jnp.exp(row * p[0])

        return total(fold(step, (1.0, 1.0, 0.0), rows))

    trace = check(f, np.array([0.9, 0.4]), noise(0, 30), close=True, vectorise=True)
    assert {"fission", "C5", "C6", "C7"} <= rules(trace)
    assert not closed(trace)


@pytest.mark.parametrize("decision", ["precompute", "postpone"])
def test_work_moves_out_of_a_recurrence(decision):
    def f(w, rows):
        def step(state, row):
            h = jnp.tanh(state[0] + jnp.exp(row @ w))
            return h, state[1] + jnp.sum(jnp.log(2 + h @ w / 20))

        return total(fold(step, (w[0], 0.0), rows))

    args = noise(0, 3, 3), noise(1, 20, 3)
    assert "fission" in rules(check(f, *args, **{decision: True}))
    assert "fission" not in rules(check(f, *args, precompute=False, postpone=False))


def test_a_sum_over_outputs_moves_into_the_loop_and_closes():
    def f(k):
        return jnp.sum(2 * lax.scan(lambda x, _: (k * x + 1, x), 1.0, length=30)[1])

    trace = check(f, 0.8, close=True, sum_in_loop=True)
    assert closed(trace)
    assert "sum-in-loop" in rules(trace)


@pytest.mark.parametrize("batched", [False, True])
def test_a_gram_matrix_is_hoisted_from_a_nonlinear_loop(batched):
    def lasso(rate, x, y):
        def step(w):
            w = w - rate * x.T @ (x @ w - y) / len(y)
            return jnp.sign(w) * jnp.maximum(jnp.abs(w) - 0.01 * rate, 0)

        return total(repeat(20, step, jnp.zeros(4)))

    def many(rate, x, y):
        return jnp.sum(jax.vmap(lasso, (0, None, None))(rate * jnp.arange(1, 4), x, y))

    trace = check(
        many if batched else lasso, 0.1, noise(0, 100, 4), noise(1, 100), argnums=(0, 1, 2)
    )
    assert "hoist" in rules(trace)
    assert not closed(trace)


def by_flag(step, stop, x):
    def masked(state):
        x, done = state
        done = done | stop(x)
        return jnp.where(done, x, step(x)), done

    return repeat(200, masked, (x, False))[0]


def by_live_flag(step, stop, x):
    def masked(state):
        x, alive = state
        return lax.cond(alive, step, lambda x: x, x), alive & ~stop(x)

    return repeat(200, masked, (x, True))[0]


EXITS = {
    "flag": by_flag,
    "live flag and cond": by_live_flag,
    "no flag": lambda step, stop, x: repeat(200, lambda x: jnp.where(stop(x), x, step(x)), x),
    "while": lambda step, stop, x: lax.while_loop(lambda x: ~stop(x), step, x),
}


@pytest.mark.parametrize("name", EXITS)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.sweep
def test_early_exits_are_counted_and_closed(name, batched):
    def run(rate, target):
        def step(x):
            return x - rate * (x - target + 0.3 * x[::-1])

        return EXITS[name](
            step, lambda x: jnp.abs(1.3 * x.sum() - 2 * target) < 0.01, jnp.array([1.0, -1.0])
        )

    def f(rate, targets):
        return total(jax.vmap(run, (None, 0))(rate, targets) if batched else run(rate, targets[0]))

    # The lanes stop after different iterations, the last of them at once.
    targets = np.array([2.0, 0.3, 0.001])
    trace = check(f, 0.1, targets, argnums=(0, 1), reference=forward_value_and_grad, close=True)
    assert closed(trace)
    assert {"early-exit", "C6"} <= rules(trace)


def test_the_trip_count_is_not_fixed_at_compile_time():
    def f(rate, goal):
        return by_flag(lambda x: x * (1 + rate), lambda x: x > goal, 1.0)

    g = wb.value_and_grad(f, config=config(close=True))
    for goal, iterations in ((0.5, 0), (1.05, 1), (2.0, 8), (1e30, 200)):
        value, slope = g(0.1, goal)
        np.testing.assert_allclose(
            [value, slope], [1.1**iterations, iterations * 1.1 ** (iterations - 1)], rtol=1e-12
        )


@pytest.mark.parametrize("mode", ["tangents", "checkpoints"])
def test_a_general_while_loop_has_a_gradient(mode):
    def f(x):
        return total(
            lax.while_loop(lambda y: jnp.sum(y) < 40, lambda y: y + jnp.cos(y * x) ** 2 + 0.1, x)
        )

    check(f, noise(0, 3), reference=forward_value_and_grad, mode=mode)


INDEXED = {
    "neighbours": lambda x, i: jnp.sqrt(1 + x[i + 1] ** 2) * jnp.sqrt(1 + x[i] ** 2),
    "wrapping": lambda x, i: x[i - 1] * x[(3 * i) % 7],
    "past the end": lambda x, i: lax.dynamic_slice(x, [2 * i], [3]).prod(),
    "two axes": lambda x, i: x.reshape(20, 20)[i % 20, i // 20] * x.reshape(20, 20)[:, i % 3].sum(),
    "data": lambda x, i: x[(100 * jnp.abs(x[i])).astype(int)],
}


@pytest.mark.parametrize("name", INDEXED)
def test_indexed_reads_are_vectorised(name):
    trace = check(
        lambda x: lax.fori_loop(0, 399, lambda i, s: s + INDEXED[name](x, i), 0.0),
        noise(0, 400),
        vectorise=True,
    )
    assert closed(trace)


@pytest.mark.parametrize(
    "write",
    [
        lambda out, i, y: out.at[i + 1].set(y),
        lambda out, i, y: out.at[8 - i].set(y),
        lambda out, i, y: out.at[i % 3].add(y).at[3 * i].add(-2 * y),
    ],
)
def test_indexed_writes_are_vectorised(write):
    def f(x):
        return total(lax.fori_loop(0, 7, lambda i, out: write(out, i, jnp.sin(x[i])), x))

    assert closed(check(f, noise(0, 10, 2), vectorise=True))


def test_small_matrices_become_scalars_with_their_zeros_folded():
    shift = jnp.array([[0.0, 1.0], [0.0, 0.0]])
    trace = check(
        lambda p: total(repeat(9, lambda x: jnp.sin(shift @ x + jnp.diag(p) @ x), p)),
        noise(0, 2),
        mode="tape",
        scalars=True,
    )
    assert "scalars" in rules(trace)
    assert "@" not in trace["code"]
    assert "0.0" not in trace["code"]


def test_a_closed_loops_memory_does_not_follow_its_iterations():
    def memory(n):
        return temp_bytes(wb.grad(lambda p: total(as_array(p, n)), config=config()), jnp.ones(3))

    assert memory(2_000_000) < 1.5 * memory(20_000) < 20_000


def test_a_memory_limit_brings_checkpoints():
    def f(x):
        return jnp.sum(repeat(4000, lambda y: jnp.sin(y * x) + 1, x))

    x, limited = noise(0, 200) / 4, wb.Config(strict=True, memory_limit=300_000)
    check(f, x, settings=limited)
    assert temp_bytes(wb.grad(f, config=limited), x) < 300_000 < temp_bytes(jax.grad(f), x) / 10


def test_the_cost_model_leaves_a_short_loop_alone_and_says_why():
    trace = check(
        lambda k: jnp.sum(repeat(5, lambda u: u + k * jnp.roll(u, 1), jnp.arange(200.0))), 0.1
    )
    assert "expects that to take" in reasons(trace)


def test_a_decision_applies_at_its_own_site_alone():
    def f(k):
        return repeat(30, lambda x: k * x + 1, 1.0) * repeat(20, lambda x: x / k, 1.0)

    first = check(f, 0.9, close=True)["loops"][0]["site"]
    loops = check(f, 0.9, settings=config(close=True).with_decision("close", False, first))["loops"]
    assert [loop["closed"] for loop in loops] == [False, True]


def test_phi_calculus_can_be_switched_off():
    def f(p, rows):
        return total(fold(FORCED["conditional sum"](p, rows), p, rows)) + total(as_array(p, 30))

    settings = wb.Config(strict=True, phi_calculus=False, decisions={"close": True})
    trace = check(f, noise(0, 3), noise(1, 9, 3), settings=settings)
    assert not any(loop["closed"] for loop in trace["loops"])
    assert not any(name[0] in "FC" for name in rules(trace))
    assert "switched off" in reasons(trace)
    assert trace["segments"]


def test_an_iteration_that_reads_one_element_costs_one_element_backward():
    def f(x, order):
        return fold(lambda s, k: jnp.sqrt(1 + (s - x[k]) ** 2 + jnp.sin(s)), 0.0, order)

    args = noise(0, 5000), np.arange(5000)[::-1]
    compiled = jax.jit(wb.grad(f, config=config(kernel=False))).lower(*args).compile()
    # XLA counts a loop's body once.
    assert compiled.cost_analysis()["flops"] < 500
    check(f, *args)
