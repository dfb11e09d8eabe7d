"""Each loop rule, on seeded inputs and in several spellings, against the loop that it replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import check, closed, config, forward_value_and_grad, noise, reasons, rules, temp_bytes

import workbench as wb

SEEDS = range(3)


def trips_for(seed):
    return (2, 37, 64)[seed]


def repeat(n, step, init):
    return lax.fori_loop(0, n, lambda _, state: step(state), init)


def fold(step, init, rows, reverse=False):
    return lax.scan(lambda state, row: (step(state, row), None), init, rows, reverse=reverse)[0]


def total(tree):
    return sum(jnp.sum(jnp.sin(k + leaf)) for k, leaf in enumerate(jax.tree.leaves(tree)))


def rotation(p, x, v):
    v = v - 0.1 * (p[0] * x + 0.2 * p[1] * v) + 0.01
    return x + 0.1 * v, v


def as_array(p, n):
    return repeat(n, lambda s: jnp.array(rotation(p, s[0], s[1])), p[:2])


def as_dict(p, n):
    return repeat(
        n, lambda s: dict(zip("xv", rotation(p, **s), strict=True)), {"x": p[2], "v": 1.0}
    )


def fixed_ends(p, n):
    def step(u):
        return u.at[1:-1].add(0.1 * p[0] ** 2 * (u[2:] - 2 * u[1:-1] + u[:-2])).at[0].set(p[1])

    return repeat(n, step, jnp.arange(9.0))


def lyapunov(p, n):
    a = 0.3 * jnp.tanh(jnp.outer(p, p[::-1]))
    return repeat(n, lambda cov: a @ cov @ a.T + jnp.diag(p), jnp.eye(3))


def implicit_euler(p, n):
    a = jnp.eye(3) + 0.1 * jnp.outer(p, p)
    return repeat(n, lambda u: jnp.linalg.solve(a, u + 0.1), p)


AFFINE = {
    "scalar": lambda p, n: repeat(n, lambda x: jnp.tanh(p[0]) * x + p[1], p[2]),
    "elementwise": lambda p, n: repeat(n, lambda x: x + 0.1 * p**2 * (1 - x), p),
    "tuple": lambda p, n: repeat(n, lambda s: rotation(p, *s), (1.0, p[2])),
    "array": as_array,
    "dict": as_dict,
    "coupled lanes": lambda p, n: repeat(
        n, lambda s: (s[1], 0.5 * s[1] - 0.1 * p**2 * s[0]), (p, p * p)
    ),
    "stencil": lambda p, n: repeat(
        n, lambda u: u + 0.1 * p[0] * (jnp.roll(u, 1) - u), jnp.arange(12.0)
    ),
    "fixed ends": fixed_ends,
    "convolution": lambda p, n: repeat(
        n, lambda u: jnp.convolve(u, jnp.tanh(p) / 3, "same") + 1, jnp.arange(7.0)
    ),
    "matrix state": lyapunov,
    "implicit": implicit_euler,
    "running total": lambda p, n: repeat(
        n, lambda s: (0.9 * s[0] + p[0], s[1] + p[1] * s[0]), (1.0, 0.0)
    ),
    "batched starts": lambda p, n: jax.vmap(lambda x: repeat(n, lambda s: rotation(p, *s), (x, x)))(
        p
    ),
    "batched ratios": lambda p, n: jax.vmap(lambda k: as_array(k * p, n))(jnp.arange(5.0) / 5),
    "batched stencil": lambda p, n: jax.vmap(lambda k: fixed_ends(k * p, n))(jnp.arange(4.0) / 4),
    "nested": lambda p, n: repeat(
        3, lambda s: repeat(n, lambda s: rotation(p, *s), (s[1], s[0])), (1.0, p[2])
    ),
    "reversed": lambda p, n: fold(lambda x, _: 0.9 * x - p, p, jnp.zeros(n), reverse=True),
}


@pytest.mark.parametrize("name", AFFINE)
@pytest.mark.parametrize("seed", SEEDS[1:])
def test_c6_closes_affine_loops(name, seed):
    trace = check(
        lambda p: total(AFFINE[name](p, trips_for(seed))), 0.7 * noise(seed, 3), close=True
    )
    assert closed(trace)
    assert {"C6", "F5"} <= rules(trace)


def test_an_elementwise_recurrence_builds_no_matrix():
    def f(a):
        return jnp.sum(repeat(500, lambda x: a * x + 1, a))

    a = jnp.linspace(0, 1, 5000)
    assert closed(check(f, a))
    assert temp_bytes(wb.grad(f), a) < temp_bytes(jax.grad(f), a) / 2


FORCED = {
    "sum": lambda p, rows: lambda x, b: x + jnp.sin(p * b),
    "conditional sum": lambda p, rows: (
        lambda x, b: lax.cond(b[0] > 0, lambda: x - p * b, lambda: x)
    ),
    "decay": lambda p, rows: lambda x, b: jnp.tanh(p) * x + b * p[0],
    "matrix": lambda p, rows: lambda x, b: 0.2 * jnp.tanh(rows[:1].T * p) @ x + jnp.cos(b * p),
}


@pytest.mark.parametrize("name", FORCED)
@pytest.mark.parametrize("seed", SEEDS)
def test_c7_closes_forced_loops(name, seed):
    def f(p, rows):
        return total(fold(FORCED[name](p, rows), p, rows, reverse=seed == 1))

    trace = check(
        f, noise(seed, 3), noise(9, trips_for(seed), 3), argnums=(0, 1), close=True, vectorise=True
    )
    assert closed(trace)
    assert {"C7", "F5"} <= rules(trace)


VARYING = {
    "affine": lambda p: lambda x, a: jnp.tanh(a * p) * x + a,
    "product": lambda p: lambda x, a: x * (1 + 0.1 * a * p),
    "with zeros": lambda p: lambda x, a: (a > -1) * p * x / 3 + 1,
    "exponentials": lambda p: lambda x, a: x * jnp.exp(0.1 * (p[0] + p[1] * a)),
}


@pytest.mark.parametrize("name", VARYING)
@pytest.mark.parametrize("seed", SEEDS)
def test_c8_closes_varying_loops(name, seed):
    def f(p, rows):
        return total(fold(VARYING[name](p), p, rows, reverse=seed == 1))

    trace = check(f, noise(seed, 3), noise(9, trips_for(seed), 3), argnums=(0, 1), close=True)
    assert closed(trace)
    assert "C8" in rules(trace)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", [lambda p, x: p[0] * x ** p[1], lambda p, x: jnp.sqrt(x) * p[0]])
def test_c9_closes_power_loops(step, seed):
    p = np.random.default_rng(seed).uniform(0.5, 1, 3)
    trace = check(lambda p: repeat(trips_for(seed), lambda x: step(p, x), p[2]), p, close=True)
    assert closed(trace)
    assert "C9" in rules(trace)


@pytest.mark.parametrize("p", [[-0.9, 1.1], [0.9, -1.1], [0.9, 0.0]])
def test_c9_where_the_logarithm_is_undefined(p):
    assert "C9" in rules(
        check(lambda p: repeat(3, lambda x: p[0] * x**2, p[1]), np.array(p), close=True)
    )


@pytest.mark.parametrize("mode", ["tape", "tangents", "checkpoints"])
@pytest.mark.parametrize("seed", SEEDS)
def test_c5_differentiates_general_loops(mode, seed):
    def f(p, rows):
        def step(state, row):
            h, count = state
            return (jnp.tanh(p[0] * h[::-1] + row), count + (h[0] > 0)), (h * p[1], count)

        return total(lax.scan(step, (p[1:], 0), p[2] * rows, reverse=seed == 1))

    trace = check(f, noise(seed, 3), noise(9, trips_for(seed), 2), mode=mode)
    assert "C5" in rules(trace)
    assert "is not affine in the state, because of the tanh" in reasons(trace)


def test_f1_drops_a_carry_that_never_changes():
    trace = check(lambda k: repeat(5, lambda s: (jnp.sin(s[0] * s[1]), k), (1.0, k))[0], 0.7)
    assert "F1" in rules(trace)


@pytest.mark.parametrize("reverse", [False, True])
def test_f4_shifts_the_last_trips_value(reverse):
    def f(x):
        def step(state, y):
            older, last, length = state
            return last, y * y, length + jnp.hypot(y - last, older)

        return total(fold(step, (x[0], 2.0, 0.0), x, reverse))

    trace = check(f, noise(0, 9))
    assert closed(trace)
    assert "F4" in rules(trace)


def test_dead_state_is_dropped():
    def f(k):
        return repeat(50, lambda s: (0.9 * s[0] + k, jnp.sin(s[0] * s[1])), (1.0, k))[0]

    trace = check(f, 0.3, close=True)
    assert closed(trace)
    assert "dead-state" in rules(trace)
    assert "sin" not in trace["code"]


def test_fission_closes_the_part_that_can_be_closed():
    def f(p, rows):
        def step(state, row):
            affine, general, summed = state
            return p[0] * affine + 1, jnp.sin(general * p[1] + row), summed + jnp.exp(row * p[0])

        return total(fold(step, (1.0, 1.0, 0.0), rows))

    trace = check(f, np.array([0.9, 0.4]), noise(0, 30), close=True)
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

    trace = check(f, 0.8, close=True)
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
def test_early_exits_are_counted_and_closed(name, batched):
    def run(rate, target):
        def step(x):
            return x - rate * (x - target + 0.3 * x[::-1])

        return EXITS[name](
            step, lambda x: jnp.abs(1.3 * x.sum() - 2 * target) < 0.01, jnp.array([1.0, -1.0])
        )

    def f(rate, targets):
        return total(jax.vmap(run, (None, 0))(rate, targets) if batched else run(rate, targets[0]))

    # The lanes stop after different trips, the last of them at once.
    targets = np.array([2.0, 0.3, 0.001])
    trace = check(f, 0.1, targets, argnums=(0, 1), reference=forward_value_and_grad, close=True)
    assert closed(trace)
    assert {"early-exit", "C6"} <= rules(trace)


def test_the_trip_count_is_not_fixed_at_compile_time():
    def f(rate, goal):
        return by_flag(lambda x: x * (1 + rate), lambda x: x > goal, 1.0)

    g = wb.value_and_grad(f, config=config(close=True))
    for goal, trips in ((0.5, 0), (1.05, 1), (2.0, 8), (1e30, 200)):
        value, slope = g(0.1, goal)
        np.testing.assert_allclose(
            [value, slope], [1.1**trips, trips * 1.1 ** (trips - 1)], rtol=1e-12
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
    assert ("neighbours" in rules(trace)) == (name == "neighbours")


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

    assert closed(check(f, noise(0, 10, 2)))


def test_small_matrices_become_scalars_with_their_zeros_folded():
    shift = jnp.array([[0.0, 1.0], [0.0, 0.0]])
    trace = check(
        lambda p: total(repeat(9, lambda x: jnp.sin(shift @ x + jnp.diag(p) @ x), p)),
        noise(0, 2),
        mode="tape",
    )
    assert "scalars" in rules(trace)
    assert "@" not in trace["code"]
    assert "0.0" not in trace["code"]


def test_a_closed_loops_memory_does_not_follow_its_trips():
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
    assert "would take about" in reasons(trace)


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
