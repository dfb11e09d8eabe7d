"""Memory, work and compiled code grow no faster than the job needs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import (
    assert_close,
    check,
    config,
    forward_value_and_grad,
    noise,
    reasons,
    repeat,
    temp_bytes,
)

import workbench as wb


def test_a_checkpointed_map_stays_small():
    def f(p, grid):
        line = jax.checkpoint(lambda at: jnp.exp(-(((grid - at) / p) ** 2)) @ jnp.sin(grid * p))
        return jnp.sum(lax.map(line, grid) ** 2)

    args = 1.0, np.linspace(0, 9, 4000)
    assert temp_bytes(wb.grad(f), *args) < 4 * temp_bytes(jax.grad(f), *args)


def ragged(rate, rows, lengths):
    def one(row, n):
        return lax.fori_loop(0, n, lambda t, s: jnp.tanh(rate * s + jnp.log(row[t])), 0.0)

    return jnp.sum(jax.vmap(one)(rows, lengths))


def test_lanes_that_end_early_add_nothing_more():
    rows, lengths = np.exp(noise(0, 3, 6)), np.array([6, 2, 0])
    rows[1, 2:] = rows[2] = 0

    def one(rate, row, n):
        return (
            ragged(rate, row[None], n[None]) if isinstance(n, jax.Array) else unrolled(rate, row, n)
        )

    def unrolled(rate, row, n):
        s = 0.0 * rate
        for t in range(n):
            s = jnp.tanh(rate * s + jnp.log(row[t]))
        return s

    want = jax.grad(lambda rate, rows: sum(map(unrolled, [rate] * 3, rows, lengths)), (0, 1))
    assert_close(wb.grad(ragged, (0, 1), config=config())(0.5, rows, lengths), want(0.5, rows))
    each = jax.vmap(wb.grad(one, 1, config=config(mode="checkpoints")), (None, 0, 0))
    assert_close(each(0.5, rows, lengths), want(0.5, rows)[1])


def test_in_xla_an_iteration_of_a_ragged_loop_touches_one_row():
    def work(n):
        args = 0.5, np.ones((4, n)), np.full(4, n)
        return wb.grad(ragged, (0, 1), config=config(kernel=False)).lower(*args).compile().as_text()

    bodies = re.findall(r"^%\S*region\S* .*?^}", work(5000), re.MULTILINE | re.DOTALL)
    whole = [line for body in bodies for line in body.splitlines() if "= f64[4,5000]" in line]
    assert whole and not [
        x for x in whole if re.search(r"select|broadcast| copy\(", x.split("=")[0])
    ]


def test_a_loop_with_very_many_variables_runs_as_written():
    def f(rate, leaves):
        return sum(repeat(3, lambda ws: [w * rate for w in ws], leaves))

    trace = wb.explain(f, 0.5, list(jnp.arange(300.0))).trace
    assert "300 variables, over 256" in reasons(trace)


def warping(a, b):
    table = [[0.0] + [1e9] * len(b)] + [[1e9] * (len(b) + 1) for _ in a]
    for i in range(len(a)):
        for j in range(len(b)):
            best = min(table[i][j + 1], table[i + 1][j], table[i][j])
            table[i + 1][j + 1] = (a[i] - b[j]) ** 2 + best
    return table[-1][-1]


def test_a_table_in_a_list_compiles_to_code_in_proportion():
    a, b = jnp.asarray(noise(0, 6)), jnp.asarray(noise(1, 8))
    compiled = wb.grad(warping, config=config()).lower(a, b).compile()
    assert compiled.as_text().count("\n") < 250 * a.size * b.size
    assert_close(compiled(a, b), jax.grad(warping)(a, b))


def test_a_loop_whose_count_is_used_is_closed_once():
    def f(k):
        return sum(lax.while_loop(lambda s: s[0] < 9, lambda s: (k * s[0] + 1, s[1] + 1), (1.0, 0)))

    trace = check(f, 0.9, reference=forward_value_and_grad)
    assert [x["rule"] for x in trace["rewrites"]].count("C6") == 1 and not trace["notes"]


def test_a_few_readings_of_a_large_state_do_not_store_it():
    def f(w, state):
        def step(x, _):
            return jnp.tanh(x @ w), [x[k, :2] for k in range(6)]

        return lax.scan(step, state, length=500)[1]

    args = noise(0, 40, 40), noise(1, 100, 40)
    assert temp_bytes(wb.coarsen(f), *args) < 4 * temp_bytes(f, *args)


def test_a_deep_chain_in_one_segment_is_coarsened():
    def f(x):
        for k in range(300):
            x = jnp.tanh(x) + k / 300
        return x

    own = wb.Config(strict=True, decisions={"reroll": False})
    assert len(wb.explain(f, 1.0, config=own).trace["segments"]) == 1
