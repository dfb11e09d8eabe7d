"""What a function reads may change between calls, and the gradient is always that of `jax.grad`."""

import argparse
import dataclasses
import functools
import math
import sys
import types
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from support import assert_close, flax_nnx

import workbench as wb
from workbench.compiler.pipeline.compilation import observed

PRELUDE = {
    **{x.__name__: x for x in (argparse, dataclasses, functools, jax, math, types)},
    "jnp": jnp,
    "np": np,
    "pd": pd,
    "lax": lax,
    "wb": wb,
}


@pytest.fixture
def cell(tmp_path):
    """Runs source in one namespace, as a notebook runs its cells."""
    names = dict(PRELUDE, __name__="__main__")

    def run(source, **given):
        path = tmp_path / f"cell{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source.replace("; ", "\n"))
        names.update(given)
        exec(compile(path.read_text(), str(path), "exec"), names)
        return names

    return run


MODEL = """
class Base:
    def scale(self): return self.c
class Model(Base):
    k = 2.0
    def __init__(self): self.c = 1.5
    def scale(self): return super().scale() * self.k * g
    @property
    def twice(self): return 2 * self.c
    def __call__(self, x): return self.scale() * x**2
g = 1.0
m = Model()
"""
CLOSURE = """
def make(c):
    def change(new):
        nonlocal c
        c = new
    return (lambda x: c * x**2), change
f, change = make(1.5)
"""
RULE = """
c = 1.5
@jax.custom_vjp
def g(x): return x
g.defvjp(lambda x: (x, None), lambda _, ct: (c * ct,))
f = lambda x: g(x) ** 2
"""
#: A program, and a change that depends on the number `n`. The first ones keep their compiled code.
LIFTED = {
    "global": ("c = 1.5; f = lambda x: c * x**2", "c = n"),
    "global in a helper": ("c = 1.5; g = lambda x: c * x; f = lambda x: g(x) ** 2", "c = n"),
    "global in a test": ("c = 1.5; f = lambda x: x**2 if c > 4 else x**3", "c = n"),
    "global in a scan": (
        "c = 1.5; f = lambda x: lax.scan(lambda s, _: (jnp.sin(c + s), 0), x, length=9)[0]",
        "c = n",
    ),
    "under vmap": (
        "c = 1.5; g = jax.vmap(lambda x: c * x); f = lambda x: g(x * jnp.ones(3)).prod()",
        "c = n",
    ),
    "under coarsen": ("c = 1.5; g = wb.coarsen(lambda x: c * x); f = lambda x: g(x) ** 2", "c = n"),
    "flag": ("on = True; f = lambda x: x**2 if on else x**3", "on = n % 2 < 1"),
    "closure": (CLOSURE, "change(n)"),
    "item": ("d = {'a': {'c': 1.5}}; f = lambda x: d['a']['c'] * x**2", "d['a']['c'] = n"),
    "item of a list": ("cs = [1.5, 2.0]; f = lambda x: sum(cs) * x**2", "cs[1] = n"),
    "attribute": (MODEL + "f = m", "m.c = n"),
    "class attribute": (MODEL + "f = lambda x: m(x)", "Model.k = n"),
    "global in a method": (MODEL + "f = m.__call__", "g = n"),
    "property": (MODEL + "f = lambda x: m.twice * x**2", "m.c = n"),
    "by getattr": (MODEL + "f = lambda x: getattr(m, 'C'.lower()) * x**2", "m.c = n"),
    "namespace": ("a = argparse.Namespace(c=1.5); f = lambda x: a.c * x**2", "a.c = n"),
    "module": ("m = types.ModuleType('own'); m.c = 1.5; f = lambda x: m.c * x**2", "m.c = n"),
    "partial": (
        "d = {'c': 1.5}; f = functools.partial(lambda d, x: d['c'] * x**2, d)",
        "d['c'] = n",
    ),
    "JAX array": ("a = jnp.ones(3); f = lambda x: jnp.sum(a * x**2)", "a = n * jnp.arange(3.0)"),
    "pytree": (
        "from collections import *; P = namedtuple('P', 'c'); p = P(1.5); f = lambda x: p.c * x",
        "p = P(n)",
    ),
    "in place": ("a = np.ones(300); f = lambda x: jnp.sum(a * x**2)", "a[177] = n"),
    "through a view": (
        "b = np.ones((9, 2)); a = b[:, 1]; a.flags.writeable = False; f = lambda x: a.sum() * x**2",
        "b[3] = n",
    ),
}
OTHERS = {
    "helper": ("g = lambda x: x; f = lambda x: g(x) ** 2", "g = eval(f'lambda x: {n} * x')"),
    "reloaded code": (
        "g = lambda x: x; f = lambda x: g(x) ** 2",
        "g.__code__ = eval(f'lambda x: {n} * x').__code__",
    ),
    "default": ("f = lambda x, c=1.5: c * x**2", "f.__defaults__ = (n,)"),
    "method": (MODEL + "f = m", "Model.scale = lambda self, n=n: n"),
    "method hidden": (MODEL + "f = m", "m.scale = lambda n=n: n"),
    "built-in hidden": ("f = lambda x: abs(-2) * x**2", "abs = lambda _, n=n: n"),
    "longer list": ("cs = [1.5]; f = lambda x: sum(cs) * x**2", "cs.append(n)"),
    "new key": ("d = {}; f = lambda x: d.get('c', 1.5) * x**2", "d['c'] = n"),
    "set": ("s = {1}; f = lambda x: len(s) * x**2", "s.add(n)"),
    "needed as a number": ("c = 1.5; f = lambda x: math.sqrt(c) * x**2", "c = n"),
    "needed as an array": ("a = np.ones(3); f = lambda x: np.log(a).sum() * x**2", "a[0] = n"),
    "all its digits": ("c = 1e9; f = lambda x: (c - 1e9) * x**2", "c = 1e9 + n"),
    "data frame": (
        "t = pd.DataFrame({'a': [1.0, 2.0], 'b': ['x', 'y']}); f = lambda x: t.a.sum() * x**2",
        "t.loc[0, 'a'] = n",
    ),
    "library's object": (
        "p = np.polynomial.Polynomial([1.0, 2.0]); f = lambda x: p(2.0) * x**2",
        "p.coef[0] = n",
    ),
    "masked array": (
        "a = np.ma.array([1.0, 2, 3]); f = lambda x: a.sum() * x**2",
        "a[0] = np.ma.masked",
    ),
    "long list": ("cs = [1.5] * 99; f = lambda x: cs[-1] * x**2", "cs[-1] = n"),
    "dispatched": (
        "c = 1.5; g = functools.singledispatch(lambda x: c * x); f = lambda x: g(x) ** 2",
        "c = n",
    ),
    "custom rule": (RULE, "c = n"),
    "by name": ("c = 1.5; f = lambda x: globals()['c'] * x**2", "c = n"),
}
WAYS = {
    "grad": wb.grad,
    "coarsen": lambda f: jax.grad(wb.coarsen(f)),
    "bind": lambda f: jax.grad(wb.bind(f)),
    "jit": lambda f: wb.jit(jax.grad(f)),
}


@pytest.mark.parametrize("name", LIFTED | OTHERS)
@pytest.mark.sweep
def test_a_change_is_followed(name, cell):
    program, change = (LIFTED | OTHERS)[name]
    f = cell(program)["f"]
    gradient, analyses = wb.grad(f), []
    for n in (2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0):
        with observed(every_site=False) as found:
            assert_close(gradient(0.7), jax.grad(f)(0.7))
        analyses.append(len(found))
        cell(change, n=n)
    assert name in OTHERS or analyses[-2:] == [0, 0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["global in a helper", "attribute", "in place"])
def test_every_entry_point_follows_a_change(name, way, cell):
    program, change = LIFTED[name]
    f = cell(program)["f"]
    gradient = WAYS[way](f)
    for n in (2.0, 3.0, 4.0, 5.0):
        assert_close(gradient(0.7), jax.grad(f)(0.7))
        cell(change, n=n)


@pytest.mark.parametrize("argument", ["lambda x: c * x", "Tree(2.0)", "[Tree(2.0).__call__]"])
def test_the_code_of_an_argument_is_guarded_too(argument, cell):
    names = cell(
        "@jax.tree_util.register_dataclass; @dataclasses.dataclass; class Tree:; "
        "    a: float;     def __call__(self, x): return c * self.a * x; "
        f"c = 1.5; g = {argument}; f = lambda x, g: c * jax.tree.leaves([g], callable)[0](x) ** 2"
    )
    gradient = wb.grad(names["f"])
    for n in (2.0, 3.0, 4.0, 5.0):
        assert_close(gradient(0.7, names["g"]), jax.grad(names["f"])(0.7, names["g"]))
        cell("c = n", n=n)


UNREAD = {
    "an equal value": ("c = 1.5; f = lambda x: c * x**2", "c = float('1.5')"),
    "a global with an attribute's name": ("f = lambda x: jnp.ones(2).T.sum() * x**2", "T = [n]"),
    "another attribute": (MODEL + "f = m", "m.history = [n]"),
    "another key": ("d = {'c': 1.5, 'log': []}; f = lambda x: d['c'] * x**2", "d['log'].append(n)"),
    "a log": ("log = []; f = lambda x: jax.debug.callback(log.append, x) or x**2", "pass"),
    "a count": ("k = [0]; def f(x):;     k[0] += 1;     return x**2", "k[0] += 1"),
    "a cache": ("d = {}; f = lambda x: d.setdefault('c', 1.5) * x**2", "pass"),
    "bound data": ("a = np.ones(3); f = wb.bind(lambda x, a: a.sum() * x**2, a=a)", "a += n"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_is_not_read_costs_no_analysis(name, cell):
    program, change = UNREAD[name]
    gradient = wb.grad(cell(program)["f"])
    first = gradient(0.7)
    with observed(every_site=False) as found:
        for n in (2.0, 3.0):
            cell(change, n=n)
            assert gradient(0.7) == first
    assert not found


STATEFUL = {
    "a count": "t = 0; def f(x):;     global t;     t += 1;     return x**2 * (1 if t < 3 else 2)",
    "an array": "a = np.ones(2); def f(x):;     a[:] *= 2;     return x**2 * a[0]",
    "an iterator": "it = iter(range(9)); f = lambda x: next(it) * x**2",
    "a draw": "np.random.seed(0); f = lambda x: np.random.normal() * x**2",
    "a library's draw": "np.random.seed(0); f = lambda x: pd.Series(range(99)).sample().item() * x",
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_function_that_changes_what_it_reads_is_left_to_jax(name, cell):
    def gradients(grad):
        gradient = grad(cell(STATEFUL[name])["f"])
        return [gradient(0.7) for _ in range(4)]

    with pytest.warns(wb.CoarseningWarning, match="the call changes"):
        assert_close(gradients(wb.grad), gradients(jax.grad))


def test_an_unseeded_generator_gives_new_numbers_in_each_call():
    gradient = wb.grad(lambda x: np.random.default_rng().normal() * x)
    with pytest.warns(wb.CoarseningWarning, match="random generator"):
        assert gradient(1.0) != gradient(1.0)


def test_a_gradient_can_be_sent_to_a_worker(cell):
    gradient = wb.grad(cell("c = 1.5; f = lambda x: c * x**2", unsendable=sys.stdin)["f"])
    assert gradient(1.0) == cloudpickle.loads(cloudpickle.dumps(gradient))(1.0) == 3


def test_a_file_is_read_in_each_call(tmp_path):
    gradient = wb.grad(lambda x: np.loadtxt("rate.txt") * x)
    with pytest.warns(wb.CoarseningWarning, match="loadtxt may give another result"):
        for rate in (2, 3):
            (tmp_path / "rate.txt").write_text(str(rate))
            assert gradient(1.0) == rate


def test_a_static_field_of_a_pytree_may_change():
    @dataclasses.dataclass(eq=False)
    class Settings:
        rate: float

    @functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["own"])
    @dataclasses.dataclass
    class Tree:
        x: float
        own: Settings

    tree, gradient = Tree(1.0, Settings(1.0)), wb.grad(lambda tree: tree.own.rate * tree.x)
    for rate in (2.0, 3.0, 4.0, 5.0):
        tree.own.rate = rate
        assert gradient(tree).x == rate


def test_a_change_before_every_call_is_not_compiled_every_time(cell):
    program, change = OTHERS["longer list"]
    f = cell(program)["f"]
    gradient = wb.grad(f)
    with pytest.warns(wb.CoarseningWarning, match="cs, which it reads, changes before every call"):
        for n in range(9):
            cell(change, n=n)
            gradient(0.7)
    with observed(every_site=False) as found, warnings.catch_warnings(action="error"):
        cell(change, n=9)
        assert_close(gradient(0.7), jax.grad(f)(0.7))
        assert not found
        assert_close(gradient(0.7), jax.grad(f)(0.7))
        assert found
    cell(change, n=10)
    assert_close(gradient(0.7), jax.grad(f)(0.7))


def test_the_users_objects_never_hold_a_tracer(cell, monkeypatch):
    seen = []
    names = cell("c = 1.5; def f(x):;     sys.look();     return c * x**2", sys=sys)
    monkeypatch.setattr(sys, "look", functools.partial(jax.tree.map, seen.append, names), False)
    gradient = wb.grad(names["f"])
    for n in (2.0, 3.0, 4.0):
        gradient(0.7)
        names["c"] = n
    assert seen
    assert not any(isinstance(x, jax.core.Tracer) for x in seen)


def test_a_module_that_is_trained_in_place_is_followed():
    nnx = flax_nnx()
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    f = lambda x: jnp.sum(layer(x) ** 2)  # noqa: E731
    gradient = wb.grad(f)
    for _ in range(4):
        assert_close(gradient(jnp.ones(2)), jax.grad(f)(jnp.ones(2)))
        layer.kernel[...] += 1


@pytest.mark.parametrize("options", [{}, {"static_argnums": -1}, {"static_argnames": "power"}])
def test_our_jit_keeps_the_state_of_modules(options):
    nnx = flax_nnx()
    optax = pytest.importorskip("optax")

    def losses(jit, grad):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

        def step(model, optimiser, x, power):
            loss, gradient = grad(lambda model: jnp.sum(model(x) ** power))(model)
            optimiser.update(model, gradient)
            return loss

        compiled = jit(step)
        return [compiled(model, optimiser, jnp.ones((4, 3)), 2) for _ in range(4)]

    ours = losses(functools.partial(wb.jit, **options), wb.value_and_grad)
    assert_close(ours, losses(nnx.jit, nnx.value_and_grad), 1e-5)
