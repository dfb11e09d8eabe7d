"""JAX's checks, options and batching keep their meaning, and we disturb nothing around us."""

import os
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from support import assert_close, config, noise

import workbench as wb
from workbench import compat
from workbench.compat.private import private
from workbench.compiler.cost.estimate import Estimate
from workbench.gallery import EXAMPLES

WAYS = {
    "grad": partial(wb.grad, config=config()),
    "coarsen": lambda f: jax.grad(wb.coarsen(f, config=config())),
}
each_way = pytest.mark.parametrize("grad", WAYS.values(), ids=WAYS)


def walk(a, table, picks):
    def step(s, i):
        root = lax.cond(table[i] > 0, jnp.sqrt, jnp.negative, a * table[i])
        return jnp.tanh(s + root) / (3 - table[i]), None

    return lax.scan(step, 0.0, picks)[0]


@each_way
@pytest.mark.parametrize(
    ("a", "entry", "pick", "found"),
    [(1.0, -1, 0, None), (1.0, 1, 9, "out-of-bounds"), (-1.0, 1, 0, "sqrt"), (1.0, 3, 0, "zero")],
)
@pytest.mark.sweep
def test_checkify_finds_what_it_finds_in_jax(grad, a, entry, pick, found):
    args = a, jnp.array([entry, -2.0, -3.0]), jnp.arange(60).at[0].set(0) % 3 + pick
    gradient = jax.jit(grad(walk))
    gradient(*args)
    ours, theirs = (
        checkify.checkify(g, checkify.automatic_checks)(*args)[0].get()
        for g in (gradient, jax.grad(walk))
    )
    assert (
        (ours is None and theirs is None) if found is None else (found in ours and found in theirs)
    )


@each_way
def test_checkify_finds_a_nan_of_the_derivative_alone(grad):
    def f(a):
        return lax.fori_loop(0, 50, lambda i, s: jnp.sin(s) + jnp.sqrt(a * i), 0.0)

    assert "nan" in checkify.checkify(grad(f), checkify.nan_checks)(1.0)[0].get()


def test_checkify_finds_an_index_beside_a_check_of_the_users():
    def f(a, xs):
        def step(s, x):
            checkify.check(x > 0, "not positive")
            return jnp.tanh(a * s + xs[x.astype(int)]), None

        return lax.scan(step, 0.0, xs)[0]

    error, _ = checkify.checkify(wb.grad(f), checkify.all_checks)(0.5, jnp.full(40, 99.0))
    assert "out-of-bounds" in error.get()


SETTINGS = {
    "rank": lambda: jax.numpy_rank_promotion("raise"),
    "dtype": lambda: jax.numpy_dtype_promotion("strict"),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", os.environ.get("NAMES", "oscillator regimes alignment").split())
@pytest.mark.sweep
def test_strict_promotion_is_only_for_the_users_code(name, setting):
    f, args = EXAMPLES[name].at("large")
    closed = jax.make_jaxpr(EXAMPLES[name].baseline("large"))(*args)

    def plain(*args):
        return jax.core.eval_jaxpr(*compat.open_jaxpr(closed), *jax.tree.leaves(args))[0]

    with SETTINGS[setting]():
        got = [grad(plain)(*args) for grad in WAYS.values()]
        direction = args[:1]
        jax.eval_shape(
            lambda *x: jax.jvp(lambda y: WAYS["coarsen"](plain)(y, *args[1:]), x, x), *direction
        )
    assert_close(got, [wb.grad(f)(*args)] * 2, 1e-7)


@pytest.mark.parametrize("option", ["custom_jvp3", "scan3", "custom_vjp3", "remat3"])
@pytest.mark.sweep
def test_new_forms_of_jaxs_primitives_lose_no_rewrite(option):
    if (switch := private(f"jax._src.config.{option}")) is None:
        pytest.skip("this release has no such option")
    f, args = EXAMPLES["regimes"].at("large")
    before, expected = wb.explain(f, *args).trace["loops"], wb.grad(f)(*args)
    with switch(True):
        after = wb.explain(f, *args, config=config()).trace["loops"]
        assert_close([grad(f)(*args) for grad in WAYS.values()], [expected] * 2)
    assert [x["steps"] for x in after] == [x["steps"] for x in before]


def layer(w, x):
    if x[0] > 0:
        return jnp.sum(jnp.sqrt(x[0]) * jnp.tanh(w @ x))
    return jnp.sum(x)


def cond_layer(w, x):
    return lax.cond(x[0] > 0, lambda: jnp.sum(jnp.sqrt(x[0]) * jnp.tanh(w @ x)), lambda: jnp.sum(x))


def over_rows(f):
    return lambda w, rows: jnp.sum(jax.vmap(f, (None, 0))(w, rows))


BATCHED = {
    "inside": lambda: wb.grad(over_rows(layer), (0, 1), config=config()),
    "outside": lambda: jax.grad(over_rows(wb.coarsen(layer, config=config())), (0, 1)),
    "cond": lambda: jax.grad(over_rows(wb.coarsen(cond_layer, config=config())), (0, 1)),
}


@pytest.mark.parametrize("way", BATCHED)
@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.sweep
def test_a_branch_under_vmap_neither_copies_its_weights_nor_spoils_them(way, width):
    w, rows, gradient = noise(0, width, width) / 8, noise(1, 40, width), BATCHED[way]()
    for given in (rows, -abs(rows)):
        each = [jax.grad(layer, (0, 1))(w, x) for x in given]
        assert_close(gradient(w, given), (sum(x for x, _ in each), jnp.stack([x for _, x in each])))
    memory = jax.jit(gradient).lower(w, rows).compile().memory_analysis()
    assert width < 64 or memory.temp_size_in_bytes < 10 * w.nbytes


def spectra(a, times):
    def step(total, t):
        return total + jnp.abs(jnp.fft.fft(jnp.cos(t * jnp.arange(256.0)))).sum(), None

    return a * a * lax.scan(step, 0.0, times)[0]


@each_way
def test_a_batch_that_would_not_fit_is_taken_in_chunks(grad):
    times, batched = noise(0, 5, 9, 400), partial(jax.vmap, in_axes=(None, 0))
    compiled = jax.jit(batched(batched(grad(spectra)))).lower(0.5, times).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26
    assert_close(compiled(0.5, times), batched(batched(jax.grad(spectra)))(0.5, times))


def test_factors_that_a_loop_computes_are_not_all_stored():
    def f(penalty, x, w):
        def add(gram, rows):
            features = jnp.sin(rows @ w)
            return gram + features.T @ features, None

        return jnp.linalg.slogdet(lax.scan(add, jnp.eye(200), x)[0] + penalty)[1]

    shapes = (jax.ShapeDtypeStruct(x, float) for x in ((), (50_000, 6, 3), (3, 200)))
    assert jax.jit(wb.grad(f)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**23


def test_a_large_shared_gradient_is_not_held_once_for_each_chunk():
    def f(table, tokens):
        def member(own):
            return lax.scan(lambda h, k: (jnp.tanh(h + table[k]), None), table[0], own)[0]

        return jnp.sum(jax.vmap(member)(tokens))

    table, tokens = noise(0, 30_000, 8), np.arange(4000 * 20).reshape(4000, 20) % 30_000
    compiled = jax.jit(wb.grad(f)).lower(table, tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26
    assert_close(compiled(table, tokens), jax.grad(f)(jnp.asarray(table), tokens))


def test_a_pass_that_would_make_a_huge_array_is_left_out(monkeypatch):
    monkeypatch.setattr("workbench.compiler.cost.memory.at_once", lambda *_: Estimate(0))
    explanation = wb.explain(spectra, 0.5, np.ones(40_000))
    assert any("'vectorise' is left out" in note for note in explanation.trace["notes"])
    assert "vectorise" not in {x["pass"] for x in explanation.trace["rewrites"]}


@each_way
def test_checking_for_leaks_finds_none_of_ours(grad):
    with jax.checking_leaks():
        assert_close(grad(layer)(np.eye(2), np.ones(2)), jax.grad(layer)(np.eye(2), np.ones(2)))


def test_with_jit_disabled_python_runs_the_function():
    seen = []
    with jax.disable_jit():
        assert wb.grad(lambda x, k: seen.append(float(k * 2)) or x * k)(1.0, jnp.array(3.0)) == 3
    assert seen == [6]


def settle(x, trainer):
    for _ in range(20):
        if x > 0.5:
            x = jnp.sin(trainer.rate * x)
    return x


loaded = 0


def test_first_calls_leave_other_threads_alone():
    class Trainer:
        def __init__(self):
            self.rate, self.queue = 0.9, []

    trainer, stop, filters = Trainer(), threading.Event(), list(warnings.filters)

    def load():
        global loaded
        while not stop.wait(0.001):
            trainer.queue.append(np.random.random())
            loaded += 1

    with ThreadPoolExecutor(4) as pool:
        pool.submit(load)
        try:
            calls = [wb.grad(lambda x: settle(x, trainer), config=config()) for _ in range(3)]
            got = list(pool.map(lambda gradient: gradient(1.0), calls))
        finally:
            stop.set()
    assert np.allclose(got, jax.grad(settle)(1.0, SimpleNamespace(rate=0.9)), 1e-5)
    assert len(set(trainer.queue)) == len(trainer.queue) == loaded
    assert warnings.filters == filters


PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, workbench as wb

def f(a, xs):
    step = lambda s, x: (jax.lax.cond(x > 0, jnp.tanh, jnp.sin, a * s + x), None)
    return jax.lax.scan(step, 0.0, xs)[0]

xs = jnp.sin(jnp.arange(120.0)).reshape(2, 60)
total = lambda g: lambda a: jax.vmap(g, (None, 0))(a, xs).sum()
for ours in wb.grad(total(f)), jax.grad(total(wb.coarsen(f))):
    np.testing.assert_allclose(ours(0.5), jax.grad(total(f))(0.5), 1e-4)
"""
NO_HOME = """
import os, pwd
for name in "HOME", "XDG_CACHE_HOME":
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""
NOTHING_PRIVATE = """
import importlib, jax.extend.core
real = importlib.import_module
def without(name, *args):
    if name.startswith(("jax._src", "jaxlib._")):
        raise ImportError(name)
    return real(name, *args)
importlib.import_module = without
"""
EXPLICIT_MESH = """
def swung(a):
    step = lambda _, s: (s[0] + 0.01 * s[1], s[1] - 0.01 * a * s[0])
    return jax.lax.fori_loop(0, 3000, step, (a, a * a))[0]

mesh, plain = jax.make_mesh((2,), ("chain",)), jnp.array([0.3, 0.5, 0.7, 0.9])
starts = jax.device_put(plain, jax.NamedSharding(mesh, jax.P("chain")))
wanted = jax.vmap(jax.grad(swung))(plain)
with jax.set_mesh(mesh):
    for ours in wb.grad(swung), jax.grad(wb.coarsen(swung)):
        np.testing.assert_allclose(jax.jit(jax.vmap(ours))(starts), wanted, 5e-3)
"""


@pytest.mark.parametrize(
    "script",
    [NO_HOME + PROGRAM, NOTHING_PRIVATE + PROGRAM, PROGRAM + EXPLICIT_MESH],
    ids=["no home", "no private name", "explicit mesh"],
)
@pytest.mark.sweep
def test_in_a_process_of_its_own(script, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    (path := tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, path], env=environment, check=True)
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_private_is_imported():
    sources = (path for path in Path(wb.__file__).parent.rglob("*.py"))
    imports = re.compile(r"(?m)^\s*(from|import) (jax\._src|jaxlib\._|jaxlib import _)")
    assert [path.name for path in sources if imports.search(path.read_text("utf-8"))] == []
