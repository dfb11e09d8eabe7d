"""What is taken away from an explanation gives the compiled gradient."""

import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from jax import lax
from support import assert_close, config, noise

import workbench as wb
from workbench.cli import main
from workbench.gallery import EXAMPLES


def branching(x, y):
    z = jnp.where((x > 0) & (y < 1), jnp.log1p(x * x), jnp.maximum(x, y) ** 3)
    return jnp.sum(jax.nn.sigmoid(jnp.where(z > 0.5, z, -z) / (2 + jnp.cos(y))) * (x < y))


def layer(w, x):
    hidden = jnp.tanh(x @ w + jnp.arange(3.0))
    return jnp.sum(jnp.log(1 + jnp.exp(hidden[1:].T - jnp.mean(hidden, axis=0)[:, None])))


def savings(rate, deposit):
    return jnp.log(lax.fori_loop(0, 9, lambda _, x: (1 + rate) * x + deposit * rate, rate) ** 2)


def spring(k, start):
    def step(_, s):
        return s[0] + 0.1 * s[1], s[1] - 0.1 * k * s[0]

    x, v = lax.fori_loop(0, 7, step, (start * k, 0.0))
    return x * x + jnp.sin(v)


def smoothed(keep, rows):
    return lax.scan(lambda x, row: (keep * x + jnp.sin(keep * row), None), keep, rows)[0] ** 2


def driven(m, rows):
    return jnp.sum(lax.scan(lambda x, row: (m @ x + row * m[0], None), m[1], rows)[0] ** 2)


def discounted(rate, rows):
    return lax.scan(lambda x, row: (jnp.tanh(rate * row) * x + row, None), rate, rows)[0] ** 2


FORMULAS = [
    (branching, noise(0, 30), noise(1, 30)),
    (layer, noise(0, 4, 3), noise(1, 5, 4)),
    (savings, 0.05, 3.0),
    (spring, 2.0, 1.5),
    (smoothed, 0.9, noise(0, 6)),
    (driven, noise(0, 3, 3) / 3, noise(1, 5, 3)),
    (discounted, 0.7, noise(0, 6)),
]


def chained(derivatives, known):
    """The last piece's results, from running each in turn through `lambdify`."""
    for each in derivatives:
        known |= each.constants
        for formulas in (each.where, each.values, each.tangents):
            for name, expr in formulas.items():
                used = sorted(expr.free_symbols, key=str)
                known[name] = sympy.lambdify(used, expr)(*(known[x] for x in used))
    return [known[name] for name in (*each.values, *each.tangents)]


@pytest.mark.parametrize("program", FORMULAS, ids=lambda x: x[0].__name__)
def test_the_formulas_compose_to_the_compiled_gradient(program):
    f, *args = program
    own, seeds = config(close=True), [noise(9 + k, *np.shape(x)) for k, x in enumerate(args)]
    derivatives = wb.explain(f, *args, argnums=(0, 1), config=own).derivatives
    assert any(x.kind == "closed loop" for x in derivatives) == (f not in (branching, layer))
    names = f.__code__.co_varnames[:2]
    given = zip([*names, *(f"d_{x}" for x in names)], [*args, *seeds], strict=True)
    got = chained(derivatives, {sympy.Symbol(name): np.asarray(x) for name, x in given})
    value, slopes = wb.value_and_grad(f, (0, 1), config=own)(*args)
    want = [value, sum(jnp.vdot(*pair) for pair in zip(slopes, seeds, strict=True))]
    np.testing.assert_allclose(np.ravel(got), want, rtol=1e-9)
    assert all(x.latex.count("&=") >= len(x.values) + len(x.tangents) for x in derivatives)


def test_a_slope_is_in_the_users_names():
    def f(x, k):
        energy = k * jnp.sin(x) ** 2
        return energy  # noqa: RET504

    (found,) = wb.explain(f, 0.5, 2.0).derivatives
    x, k = sympy.symbols("x k")
    assert sympy.simplify(found.slope("energy", x) - (k * sympy.sin(x) ** 2).diff(x)) == 0
    assert r"d_{energy} &= 2 \cdot d_{x} \cdot k \cdot \sin" in found.latex
    with pytest.raises(ValueError, match=r"the slopes of \[energy\] by \[x\]"):
        found.slope("energy", k)


def test_a_formula_whose_tree_is_huge_has_named_parts():
    def f(x):
        for _ in range(30):
            x = 2.9 * x * (1 - x)
        return x

    own = wb.Config(segment_limit=10**12, decisions={"reroll": False})
    derivatives = wb.explain(f, 0.3, config=own).derivatives
    got = chained(derivatives, dict(zip(sympy.symbols("x d_x"), (0.3, 1.0), strict=True)))
    np.testing.assert_allclose(got, jax.value_and_grad(f)(0.3), rtol=1e-9)


def loaded(explanation):
    exec(source := explanation.to_module(), scope := {})
    assert "workbench" not in source.partition("\n")[2]
    return scope["value_and_grad"]


@pytest.mark.parametrize("name", "bgd_python oscillator regimes factors mastery garch".split())
@pytest.mark.sweep
def test_a_module_gives_the_compiled_gradient_on_other_data(name):
    size = next(iter(EXAMPLES[name].sizes))
    (f, args), (_, other) = EXAMPLES[name].at(size), EXAMPLES[name].at(size, seed=1)
    assert_close(loaded(wb.explain(f, *args))(*other), wb.value_and_grad(f)(*other), 1e-9)


class Weights(NamedTuple):
    kernel: jax.Array
    scale: dict


def test_a_module_keeps_pytrees_and_checks_its_arguments(rtol):
    table = noise(5, 2000)

    def f(weights, x, how, k):
        y = lax.conv(x, weights.kernel, (1, 1), "SAME").ravel() * weights.scale[how]
        y = jnp.sort(y).at[jnp.array([1, 1])].add(2.0) + table[jnp.argmax(y) * 9]
        return jnp.sum(jnp.cumsum(y) ** 2) * k, {"y": y, "how": [how]}

    args = Weights(noise(0, 2, 1, 3, 3), {"a": 1.5}), noise(1, 1, 1, 4, 4), "a", 0.5
    args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, args)
    module = loaded(wb.explain(f, *args, argnums=(1, 0), has_aux=True))
    (value, aux), slopes = module(*args)
    assert aux.pop("how") == ["a"] and isinstance(slopes[1], Weights)
    (want, more), wanted = jax.value_and_grad(f, (1, 0), has_aux=True)(*args)
    assert_close((value, aux["y"], slopes), (want, more["y"], wanted), rtol)
    with pytest.raises(TypeError, match=r"leaf 3 of the arguments is \['b'\]"):
        module(*args[:2], "b", 0.5)
    with pytest.raises(TypeError, match=r"leaf 2 .* \(1, 1, 3, 4\)"):
        module(args[0], args[1][:, :, 1:], *args[2:])


def test_what_prevents_a_module_is_named():
    def f(x, data):
        jax.debug.print("{}", x)
        return jnp.sum(jnp.sin(x * data))

    with pytest.raises(ValueError, match=r"debug_\w+ on line \d+ of test_export.py; a constant of"):
        wb.explain(partial(f, data=noise(0, 200_000)), 1.0).to_module()


def test_the_commands_module_runs_without_the_workbench(capsys):
    assert main("explain oscillator --size small --module spring.py".split()) == 0
    f, (params,) = EXAMPLES["oscillator"].at("small")
    script = f"""
import sys; sys.modules["workbench"] = None
import jax, numpy as np, spring
jax.config.update("jax_enable_x64", True)
_, slope = spring.value_and_grad(np.array({params.tolist()}))
np.testing.assert_allclose(slope, {jax.grad(f)(params).tolist()}, rtol=1e-8)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("argnums", [None, [1], [0, 1]])
def test_explain_takes_what_compare_does(argnums):
    explanation = wb.explain(savings, 0.05, 3.0, argnums=argnums, config=config(close=True))
    assert explanation.full_trace["loops"][0]["closed"]
    assert ("value_and_grad" in explanation.code) == (argnums is not None)


@jax.tree_util.register_dataclass
@dataclass
class Raised:
    base: jax.Array
    power: int = field(metadata={"static": True})


def test_a_module_refuses_arguments_that_are_nested_otherwise():
    both = loaded(wb.explain(lambda x, w, b: x * x * (b if w is None else w), 2.0, 3.0, None))
    assert both(2.0, 3.0, None) == (12, 12)
    with pytest.raises(TypeError, match="nested as"):
        both(2.0, None, 3.0)
    both = loaded(wb.explain(lambda x: x.base**x.power, Raised(jnp.array(3.0), 2)))
    assert both(Raised(jnp.array(5.0), 2))[1].base == 10
    with pytest.raises(TypeError, match="nested as"):
        both(Raised(jnp.array(5.0), 3))


@pytest.mark.parametrize(
    "f", [lambda x: jnp.abs(jnp.fft.fft(x)).sum(), lambda x: jnp.abs(jnp.exp(1j * x) * x).sum()]
)
def test_a_module_may_have_complex_numbers(f):
    assert_close(
        loaded(wb.explain(f, noise(0, 8)))(noise(1, 8)), jax.value_and_grad(f)(noise(1, 8))
    )


@pytest.mark.parametrize(
    ("f", "at"),
    [
        (lambda x: jnp.expm1(x) / x, 1e-9),
        (lambda x: x * jax.nn.softplus(x), 800.0),
        (lambda x: jnp.log1p(x) ** 2, 1e-17),
    ],
)
def test_a_formula_keeps_its_stable_functions(f, at):
    (found,) = wb.explain(f, 1.0).derivatives
    (x,), (result,) = found.inputs, found.values
    slope = sympy.lambdify(x, found.slope(result, x))(at)
    np.testing.assert_allclose(slope, jax.grad(f)(at), rtol=1e-6)
