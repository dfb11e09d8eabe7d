"""Python loops are rolled back up, and mean the same."""

import jax
import jax.numpy as jnp
import pytest
from support import check, closed, noise, rules

from workbench.compiler.passes.loops.repeats import Run, runs


def pairs(x):
    return sum(jnp.exp(-jnp.sum((x[i] - x[j]) ** 2)) for i in range(10) for j in range(i))


def listed(x):
    gaps = [jax.nn.relu(x[i + 1] - x[i]) * (i + 1) for i in range(len(x) - 1)]
    return jnp.sum(jnp.stack([jnp.sin(gap) for gap in gaps]) ** 2) + gaps[3][0]


def forces(x):
    force = jnp.zeros_like(x)
    for i in range(len(x) - 1):
        pull = jnp.tanh(x[i + 1] - x[i])
        force = force.at[i].add(pull).at[i + 1].add(-pull)
    return jnp.sum(force**2)


def nested(x):
    energy = x[0, 0]
    for row in x:
        for y in row:
            energy = energy + y**3
        energy = energy - jnp.cos(row @ row)
    return energy


def two_back(x):
    history = [x[0], x[1]]
    for row in x[2:]:
        history.append(jnp.tanh(history[-1] - history[-2] * row))
    return jnp.sum(history[-1] * history[-2] + history[7])


def running_stock(x):
    stock = jnp.zeros_like(x)
    for day in range(1, len(x)):
        stock = stock.at[day].set(0.9 * stock[day - 1] + x[day])
    return jnp.mean(stock**2)


def far_back(x):
    history = [x[0]]
    for k in range(1, len(x)):
        history.append(jnp.sin(history[k // 2]) * x[k] + history[-1])
    return jnp.sum(history[-1])


@pytest.mark.parametrize("f", [pairs, listed, forces, nested])
def test_maps_and_sums_become_array_operations(f):
    trace = check(f, noise(0, 20, 2), vectorise=True)
    assert "reroll" in rules(trace)
    assert closed(trace)
    assert len(trace["code"].splitlines()) < 120


@pytest.mark.parametrize("f", [two_back, running_stock])
def test_recurrences_become_loops(f):
    assert "reroll" in rules(check(f, noise(0, 20, 2), reroll=True))


def test_irregular_data_flow_is_left_unrolled():
    assert "reroll" not in rules(check(far_back, noise(0, 30, 2), reroll=True))


def test_an_unrolled_affine_loop_is_closed():
    def f(k):
        x = k
        for _ in range(100):
            x = k * x + 1
        return x

    assert {"reroll", "C6"} <= rules(check(f, 0.9, reroll=True, close=True))


def test_the_longest_run_comes_first():
    tokens = "xy" + ("ab" * 9 + "c") * 8 + "z"
    assert runs(tokens, 8)[0] == Run(start=2, period=19, repeats=8)
    assert Run(start=2, period=2, repeats=9) in runs(tokens, 8)
    assert runs("abcdefgh", 8) == runs("", 8) == []
