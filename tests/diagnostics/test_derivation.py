"""The derivation, read in order, and `formula` both give JAX's gradient."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from jax import lax
from student import worked_through
from support import noise

import workbench as wb
from workbench.api.subject import Subject
from workbench.compiler.rewrite.records import Record
from workbench.diagnostics.formulas.written import Written
from workbench.diagnostics.trace.derivation import derivation_of
from workbench.diagnostics.trace.sources import Sources
from workbench.gallery import EXAMPLES

CASES, SALARY = {}, 81234.5


def case(*args):
    def add(f):
        CASES[f.__name__] = f, args
        return f

    return add


@case(0.05, 100.0, 30)
def savings(rate, deposit, years):
    balance = 0.0
    for _ in range(years):
        balance = balance * (1 + rate) + deposit
    return balance


@case(0.05, 2.0, 10)
def present_value(rate, cash, n):
    total = 0.0
    for t in range(1, n + 1):
        total += cash / (1 + rate) ** t + rate * t * t / 100
    return total


@case(0.3, 9)
def falling(g, n):
    def step(k, state):
        height, speed = state
        return height - speed, speed + g

    return lax.fori_loop(0, n, step, (100.0, 1.0))[0] ** 2


@case(3.1, 0.2)
def logistic(r, x):
    for _ in range(4):
        x = r * x * (1 - x)
    return x


@case(0.1, 1.0)
def doubling(r, x):
    k = 0
    while x < 2:
        x, k = x * (1 + r), k + 1
    return x * k


@case(0.3, 50)
def stops_after_its_step(rate, most):
    level = 1.0
    for _ in range(most):
        level = level * (1 - rate)
        if level < 0.1:
            break
        level = level + 0.01
    return level


@case(noise(0, 9), noise(1, 12, 9), noise(2, 12))
def least_squares(w, j, y):
    a = j @ w - y
    return jnp.mean(a**2) + jnp.sum(jnp.diff(w) ** 2) + jnp.abs(w[::-1][2])


@case(noise(0, 2, 4), noise(1, 8, 2), np.arange(8) % 4)
def classifier(weights, x, labels):
    scores = jax.nn.relu(x @ weights) + jax.nn.softplus(x[:, :1])
    right = jnp.sum(scores * (labels[:, None] == jnp.arange(4)), 1)
    return jnp.mean(jax.nn.logsumexp(scores, 1) - right) + jnp.max(weights.reshape(8))


@case(0.4, noise(0, 7))
def smoothing(alpha, ys):
    def step(level, y):
        level = alpha * y + (1 - alpha * y**2 / 9) * level
        return level, level

    return jnp.sum(lax.scan(step, 1.0, ys, reverse=True)[1] * jnp.arange(7))


@case(0.7, 4, 3)
def triangle(x, n, m):
    total = 1.0
    for i in range(n):
        for k in range(m):
            total = total * x + i * k
    return total


@case(noise(0, 8), np.array([7, 0, -2, 3, 3, 5, 1]), noise(1, 7))
def indexed(table, picks, amounts):
    moved = table.at[picks].add(amounts * table[picks]).at[picks[1]].set(table[2] ** 2)
    return jnp.sum(jnp.cumsum(moved) * jnp.pad(jnp.cbrt(table[1:6] - 1), (2, 1), constant_values=3))


@case(0.7, noise(0, 5))
def overwritten(x, ys):
    """Only the last iteration decides each, and the last is unlike the others."""
    (once, _), _ = lax.scan(lambda s, y: ((jnp.sin(x * y), s[1]), None), (x, x), ys[:1])
    last = lax.fori_loop(0, 5, lambda i, s: jnp.where(i < 4, x, x * x * i), x)
    return once + last


@case(1.5)
def kinks(x):
    held = lax.stop_gradient(x**2)
    return jnp.maximum(x, 1.5) * held + jnp.abs(x - 1.5) + jnp.clip(x, 0, 1) + jnp.floor(x) * x


def shortened(name):
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
    rows = max(len(x) if x.ndim else 0 for x in jax.tree.leaves(args))
    args = jax.tree.map(lambda x: x[:9] if x.ndim and len(x) == rows > 64 else x, args)
    return partial(f.func, **{key: min(x, 9) for key, x in f.keywords.items()}), args


GALLERY = """bgd bgd_python brachistochrone hmc oscillator garch option branches repeated_sum
    gompertz portfolio tariff""".split()
#: These have no formula of the size that is allowed, or one that is slow to compute.
ONLY_READ = "ridge heat epidemic learner".split()


def program(name):
    f, args = CASES.get(name) or shortened(name)
    named = dict(zip(inspect.signature(f).parameters, map(np.asarray, args), strict=False))
    named = {key: x if x.ndim else x.item() for key, x in named.items()}
    return f, args, named, np.asarray(jax.grad(f)(*args))


@pytest.mark.parametrize("name", [*CASES, *GALLERY, *ONLY_READ])
def test_a_student_who_reads_it_gets_jaxs_gradient(name):
    f, args, named, want = program(name)
    derivation = derivation_of(Written(Subject(f, args, 0)), Record(), Sources([]))
    assert derivation["gradients"], derivation["why_none"]
    for number, gradient in enumerate(derivation["gradients"]):
        found = worked_through([*derivation["steps"], *gradient["steps"]], named)
        if want.size > 6:
            found = [found[k if len(k) > 1 else k[0]] for k in np.ndindex(want.shape)]
        own = want.ravel() if want.size > 6 else want.ravel()[number]
        np.testing.assert_allclose(found, own, 1e-7, 1e-10)


@pytest.mark.parametrize("name", [*CASES, *GALLERY])
def test_the_formula_has_only_the_parameters_and_gives_jaxs_gradient(name):
    f, args, named, want = program(name)
    formula = Written(Subject(f, args, 0)).formula(None)
    assert {str(x) for x in formula.free_symbols} <= named.keys()
    symbols = sympy.symbols(list(named))
    if isinstance(formula, sympy.Lambda):
        run = sympy.lambdify([*formula.variables, *symbols], formula.expr, "math")
        got = [run(*index, *named.values()) for index in np.ndindex(want.shape)]
    else:
        parts = sympy.flatten(formula) if want.ndim else [formula]
        got = sympy.lambdify(symbols, parts, "math")(*named.values())
    np.testing.assert_allclose(got, want.ravel(), 1e-7, 1e-10)


@pytest.mark.parametrize("decisions", [{}, {"close": True}, {"coarsen": False}])
def test_savings_has_the_textbooks_formula_whatever_runs(decisions):
    rate, deposit, years = sympy.symbols("rate deposit years")
    annuity = deposit * ((1 + rate) ** years - 1) / rate
    explanation = wb.explain(savings, 0.05, 100, 30, config=wb.Config(decisions=decisions))
    assert sympy.simplify(explanation.formula() - annuity.diff(rate)) == 0
    explanation = wb.explain(savings, 0.05, 100.0, 30, config=wb.Config(decisions=decisions))
    assert sympy.simplify(explanation.formula("deposit") - annuity / deposit) == 0
    text = " ".join(str(explanation).split())
    assert "balance[i + 1] = deposit + (1 + rate)*balance[i]" in text
    assert ("runs uses a closed form" in text) == ("close" in decisions)
    assert ("runs goes through the iterations" in text) == (not decisions)


def test_a_count_that_is_found_by_a_search_is_computed_when_numbers_are_put_in():
    formula = wb.explain(doubling, 0.1, 1.0).formula()
    assert float(formula.subs({"r": 0.2, "x": 0.5})) == pytest.approx(jax.grad(doubling)(0.2, 0.5))


def test_where_there_is_no_formula_it_says_why():
    def chaos(r, n):
        return lax.fori_loop(0, n, lambda _, x: r * x * (1 - x), 0.2)

    with pytest.raises(ValueError, match="more than 20,000 nodes"):
        wb.explain(chaos, 3.9, 40).formula()
    with pytest.raises(ValueError, match=r"has no closed form.*up to 100 iterations"):
        wb.explain(chaos, 3.9, 4000).formula()
    with pytest.raises(ValueError, match="by='n' is none of its arguments that hold floats"):
        wb.explain(chaos, 3.9, 4).formula("n")
    explanation = wb.explain(lambda x: jnp.sort(x)[1], jnp.ones(9))
    assert re.search(r"no notation here for sort on line \d+", str(explanation))


def test_a_formula_is_never_that_of_a_program_that_has_changed_since():
    scales = [2.0]
    explanation = wb.explain(lambda x: scales[0] * x, 1.0)
    scales[0] = 3.0
    with pytest.raises(ValueError, match="has changed since it was explained"):
        explanation.formula()


def test_its_data_are_hidden_in_the_derivation_and_the_kernels():
    salary = SALARY

    def f(x, xs):
        return lax.scan(lambda s, y: (jnp.tanh(s * x + y) * salary, None), 0.0, xs)[0]

    explanation, pattern = wb.explain(f, 0.5, jnp.ones(500)), "(?i)81234|40F3D528|467982"
    assert explanation.full_trace["kernels"] and explanation.full_trace["derivation"]["steps"]
    assert not re.search(pattern, explanation.to_json() + explanation._repr_html_())
    shown = explanation._full_trace
    assert all(re.search(pattern, str(shown[key])) for key in ("derivation", "kernels"))
