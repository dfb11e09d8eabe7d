"""JAX's own features keep their meaning."""

import os
import subprocess
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from support import assert_close, check, config, fold, noise, repeat, rules

import workbench as wb
from workbench.compiler.frontend.primitives import translate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Opaque, Type, Value


def test_aux_may_be_constant_or_whole():
    def f(x):
        s, n = lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] * x, c[1] + 1), (1.0, 0))
        return s, {"steps": n, "weight": jnp.ones(2), "name": "run"}

    for slope in (jax.grad(wb.coarsen(f), has_aux=True), wb.grad(f, has_aux=True)):
        got, aux = slope(2.0)
        assert (got, aux["steps"], aux["name"], list(aux["weight"])) == (12, 3, "run", [1, 1])


def test_the_options_of_grad():
    def f(z):
        return repeat(9, lambda s: s * z + 1, z)

    assert_close(*(m.value_and_grad(f, holomorphic=True)(0.1 + 0.2j) for m in (wb, jax)))
    slope, none = wb.grad(lambda p: p[0] * p[1], allow_int=True)((2.0, 3))
    assert slope == 3 and none.dtype == jax.float0
    with pytest.raises(TypeError, match="allow_int"):
        wb.grad(lambda p: p[0] * p[1])((2.0, 3))
    for settings in (config(), config(fast_math=True)):
        assert wb.grad(jnp.sin, config=settings).lower(1.0).compile()(0.0) == 1


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_each_generator_gives_its_own_stream(impl):
    def f(x, keys):
        return fold(lambda s, key: s + x * jax.random.normal(key) ** 2, 0.0, keys)

    keys = jax.random.split(jax.random.key(0, impl=impl), 50)
    got = wb.grad(f, config=config(vectorise=True))(1.0, keys)
    assert_close(got, jax.grad(f)(1.0, keys))


def test_a_draw_with_no_key_is_neither_merged_nor_made_again():
    def spread(x):
        a, b = (lax.rng_uniform(0.0, 1.0, (1000,)) for _ in "ab")
        return x * jnp.mean((a - b) ** 2)

    def grown(x):
        return lax.while_loop(lambda s: s < 9, lambda s: s * lax.rng_uniform(1.0, 2.0, ()), x)

    assert wb.grad(spread)(1.0) > 0.1
    with pytest.raises(ValueError, match="Reverse-mode"):
        wb.grad(grown)(1.0)


def test_an_inner_change_of_width_is_kept():
    def f(x):
        with jax.enable_x64(True):
            return ((x.astype(jnp.float64) + 1e9 - 1e9) ** 2).astype(jnp.float32)

    with jax.enable_x64(False):
        x = jnp.float32(0.5)
        assert_close(wb.value_and_grad(f, config=config())(x), jax.value_and_grad(f)(x))
        assert "computes in float64" in str(wb.explain(f, x))


def test_metadata_stays_on_its_operation():
    def f(x):
        plain = jnp.sin(x)
        with set_xla_metadata(label="mine"):
            return plain * jnp.sin(x)

    check(f, 0.3)
    sines = [x for x in wb.coarsen(f).lower(0.3).as_text().splitlines() if "stablehlo.sine" in x]
    assert sorted("mine" in line for line in sines) == [False, True]


def test_a_setting_inside_the_function_is_kept():
    def f(x, key):
        with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
            other = jax.random.normal(key, (4,))
        return x * jnp.sum(other - jax.random.normal(key, (4,)))

    assert_close(*(m.grad(f)(1.0, jax.random.key(0)) for m in (wb, jax)))


def test_a_parameter_that_is_not_known_keeps_its_equation_opaque():
    (eqn,) = jax.make_jaxpr(jnp.sum)(np.ones(3)).eqns
    for order, is_opaque in ((None, False), ("sequential", True)):
        own = eqn.replace(params=eqn.params | {"reduction_order": order})
        (result,) = translate(Builder(), own, [Value(Type((3,), np.dtype(float)))])
        assert isinstance(result.op, Opaque) == is_opaque


@pytest.mark.parametrize("setting", [None, "jax_custom_vjp3"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_every_form_of_custom_vjp_is_kept(setting, is_batched):
    if setting and not hasattr(jax.config, setting):
        pytest.skip(f"this JAX has no {setting}")

    def f(x):
        clipped = jax.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.01, 0.01),))
        own = jax.vmap(clipped) if is_batched else clipped
        return jnp.sum(repeat(300, lambda s: s + own(x) + own(x), x))

    before = setting and getattr(jax.config, setting)
    try:
        setting and jax.config.update(setting, True)
        check(f, jnp.ones(2))
    finally:
        setting and jax.config.update(setting, before)


@pytest.mark.parametrize("precision", ["highest", "high", "F32_F32_F32", "context"])
@pytest.mark.sweep
def test_a_precision_is_kept_and_leaves_the_matrix_rules_on(precision):
    is_context = precision == "context"

    def f(rate, x, y):
        def step(w):
            own = None if is_context else precision
            return w - rate * jnp.dot(x.T, jnp.dot(x, w, precision=own) - y, precision=own)

        with jax.default_matmul_precision("highest") if is_context else nullcontext():
            return jnp.sum(repeat(400, step, jnp.zeros(3)))

    with jax.enable_x64(False):
        args = 1e-5, noise(0, 900, 3), noise(1, 900)
        assert {"hoist", "C6"} <= rules(check(f, *args, rtol=1e-4, hoist_sums=True, close=True))
        text = wb.grad(f, config=config(kernel=False)).lower(*args).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGH" in line for line in products)


def run(source, **environment):
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr


def test_arrays_may_be_spread_over_devices():
    source = """
import warnings, jax, jax.numpy as jnp, numpy as np, workbench as wb
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
warnings.simplefilter("error", wb.CoarseningWarning)

def loss(w, xs):
    return jax.lax.fori_loop(0, 50, lambda _, s: 0.9 * s + jnp.mean((xs @ w) ** 2), jnp.sum(0 * xs))

def agree(transform, *args):
    np.testing.assert_allclose(*(transform(m.grad)(*args) for m in (wb, jax)), rtol=1e-5)

w, xs = jnp.ones(3), jnp.arange(24.0).reshape(8, 3) / 9
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        rows = jax.device_put(xs, NamedSharding(mesh, P("rows")))
        spread = lambda f: jax.shard_map(f, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P())
        mean = lambda w, xs: jax.lax.pmean(loss(w, xs), "rows")
        own = jax.device_put(w, NamedSharding(mesh, P()))
        agree(lambda grad: grad(loss), own, rows)
        agree(lambda grad: jax.jit(spread(grad(mean))), own, rows)
        agree(lambda grad: grad(spread(mean)), own, rows)

y = np.sin(np.arange(3000))
squares = lambda w: jnp.sum((y[:, None] - w * jnp.ones(3)) ** 2)
agree(lambda grad: jax.pmap(grad(squares)), xs[:2])
assert "3000" not in jax.pmap(wb.grad(squares)).lower(xs[:2]).as_text()
"""
    run(source, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


def test_the_persistent_cache_neither_skips_nor_keeps_an_edit_of_the_hlo(tmp_path):
    source = """
import contextlib, jax, numpy as np
from workbench import compat

def run(edits):
    editing = compat.editing_hlo(lambda text: text.replace("constant(3)", "constant(5)"))
    with editing if edits else contextlib.nullcontext():
        return int(jax.jit(lambda x: 3 * x).lower(np.float32(1)).compile()(np.float32(1)))

results = [run(edits) for edits in (True, False, True, False)]
assert results == [5, 3, 5, 3], results
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    run(source, **cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert any(tmp_path.iterdir())
