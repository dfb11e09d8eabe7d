"""`find_nan` names the line that is marked `# here`, with its phase and iteration."""

import copy
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import workbench as wb

CASES = {}
X = np.array([1.0, 2.0, 3.0])


def case(phase, iteration, *args):
    def add(f):
        CASES[f.__name__] = f, args or (X,), phase, iteration
        return f

    return add


@case("value", None)
def masked_before(x):
    harmless = jnp.where(x > 2, jnp.log(x - 2.5), 0)
    gap = x - 2
    real = jnp.sqrt(gap)  # here
    return jnp.sum(harmless * real)


@case("value", None)
def masked_after_a_product(x):
    first = jnp.log(x - 1.5)
    second = jnp.sqrt(2.5 - x)  # here
    rows = jnp.stack([first, second]) @ jnp.ones((3, 2))
    return jnp.sum(rows[jnp.array([1])])


@case("value", None)
def beside_a_mask(x):
    logits = jnp.where(x > 1, x, -jnp.inf)
    scale = jnp.sqrt(2.5 - x)  # here
    return jax.nn.logsumexp(logits * scale)


@case("derivative", None)
def distance_of_zero(x):
    safe = jnp.where(x > 2, jnp.sqrt(x - 2), 0)
    distance = jnp.linalg.norm(x - X)  # here
    return distance + jnp.sum(safe)


@case("value", None, 1000.0)
def overflow_that_only_the_gradient_meets(x):
    grown = jnp.exp(x)  # here
    return jnp.arctan(grown)


@case("value", 6, 2.0)
def draining(level):
    def step(level, _):
        level = level - 0.3
        return level, jnp.log(level)  # here

    return jnp.sum(lax.scan(step, level, length=5000)[1])


@case("derivative", 3, 1.0)
def emptied(level):
    def step(_, state):
        level = state[0] - 0.25
        return level, state[1] + jnp.sqrt(jnp.abs(level))  # here

    return lax.fori_loop(0, 40, step, (level, 0.0))[1]


@case("value", 1, 1.0, np.array([1.0, np.nan, 3.0]))
def gap_in_the_data(rate, seen):
    def step(level, y):
        miss = y - level  # here
        return level + rate * miss, None

    return lax.scan(step, 0.0, seen, reverse=True)[0]


@case("derivative", 2, 1.0, np.arange(12.0).reshape(3, 4) - 6)
def nested(scale, table):
    def cell(total, x):
        root = lax.cond(x > -3, lambda: jnp.sqrt(abs(x + scale - 1)), lambda: scale)  # here
        return total + root, None

    return lax.scan(lambda total, row: lax.scan(cell, total, row), 0.0, table)[0]


@case("value", 2, 2.5)
def short_python_loop(x):
    total = 0
    for _ in range(2):
        for k in range(1, 5):
            total += jnp.log(x - k)  # here
    return total


@case("value", 151, 150.5)
def long_python_loop(x):
    total = None
    for k in range(400):
        term = jnp.log(x - k)  # here
        total = term if total is None else total + term
    return total


@case("derivative", 4, 5.0)
def python_while(x):
    total = 0.0
    while x > -3:
        x = x - 1
        total = total + jnp.cbrt(x)  # here
    return total


@case("value", None)
def not_positive_definite(x):
    covariance = jnp.diag(x) - 1.5
    root = jnp.linalg.cholesky(covariance)  # here
    return jnp.sum(root)


@jax.custom_vjp
def wrong_rule(x):
    return 2 * x


wrong_rule.defvjp(lambda x: (2 * x, x), lambda x, g: (g / (x - 2),))


@case("derivative", None)
def own_rule(x):
    doubled = jax.checkpoint(jnp.abs)(x)
    doubled = wrong_rule(doubled)  # here
    return jnp.sum(doubled)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_it_names_the_line_the_phase_and_the_iteration(name):
    f, args, phase, iteration = CASES[name]
    # JAX remembers a NumPy array's type from one precision in the other.
    with jax.enable_x64(len(name) % 2 == 0):
        found = wb.find_nan(f, *copy.deepcopy(args))
    assert found.file == __file__ and found.text.endswith("# here"), found
    assert (found.phase, found.iteration) == (phase, iteration)
    assert not np.isfinite(found.result)


def test_it_gives_the_iteration_of_every_loop_around_it():
    first = short_python_loop.__code__.co_firstlineno
    found = wb.find_nan(short_python_loop, 2.5)
    assert found.iterations == ((__file__, first + 3, 0), (__file__, first + 4, 2))
    assert f"iteration 0 of the loop on line {first + 3} and iteration 2 of" in str(found)
    assert [x.number for x in wb.find_nan(nested, *CASES["nested"][1]).iterations] == [1, 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_it_gives_the_members_that_fail_in_any_iteration(axis):
    def f(outflow, levels):
        return lax.scan(lambda x, _: (x - outflow, jnp.log(x)), levels, length=20)[1].sum()

    levels = np.stack([[5, 1.55, 7, 1.05, 9, 8], np.full(6, 9.0)], 1 - axis)
    found = wb.find_nan(f, 0.1, levels)
    assert (found.iteration, found.axis, found.members) == (11, axis, (1, 3))
    assert found.index == ((3, 0), (0, 3))[axis] and "for 1, 3." in str(found)


def test_an_unrolled_loop_compiles_each_kind_of_operation_once():
    def path(speed, count):
        place, total = jnp.zeros(2), 0.0
        for _ in range(count):
            place = place + speed
            total = total + jnp.sqrt((place - 3.0) ** 2).sum()
        return total

    def compilations(count):
        with mock.patch.object(
            ThreadPoolExecutor, "submit", autospec=True, side_effect=submit
        ) as own:
            assert wb.find_nan(path, 0.5, count).iteration == 5
        return own.call_count

    submit = ThreadPoolExecutor.submit
    assert 0 < compilations(30) == compilations(10)


def test_it_gives_the_operands_that_reach_the_result():
    def f(data, weights):
        ratio = weights["w"] / data
        return jnp.sum(ratio[1:]), "aux"

    found = wb.find_nan(f, np.zeros(2), {"w": np.array([5.0, -7])}, argnums=1, has_aux=True)
    assert [x.value for x in found.operands] == [-7, 0] and found.result == -np.inf
    assert "div(weights_w = -7, data = 0) gives -inf" in str(found)


def test_a_finite_result_has_none_and_a_warning_names_what_jax_meets():
    assert wb.find_nan(lambda x: jnp.sum(jnp.log(x - 2)[2:] + 0 * x), X + 2) is None
    with pytest.warns(RuntimeWarning, match=r"JAX's own is not(.|\n)*sqrt\(-1\)"):
        assert wb.find_nan(lambda x: jnp.sum(jnp.where(x > 2, jnp.sqrt(x - 2), 0)), X) is None


@pytest.mark.parametrize("way", [wb.coarsen, wb.grad, lambda f: jax.jit(jax.grad(wb.coarsen(f)))])
def test_jax_debug_nans_has_the_users_line(way):
    def f(x):
        y = jnp.sin(x)
        return jnp.sum(y * jnp.log(y - 2))

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        way(f)(X)
    assert "jnp.log(y - 2)" in "".join(traceback.format_exception(caught.value))


def test_compare_does_not_call_nan_ok():
    with pytest.warns(RuntimeWarning, match="find_nan"):
        rows = wb.compare(masked_before, X, log=None)
    assert list(rows.status) == ["not finite"] * 2
