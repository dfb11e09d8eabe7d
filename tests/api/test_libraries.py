"""Other libraries' models and solvers pass through `wb.grad` with JAX's results."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, check, config, flax_nnx, noise

import workbench as wb
from workbench.diagnostics.agreement import as_numbers, excess_error

X, Y = noise(0, 12, 3), noise(1, 12, 1)


def test_an_equinox_module():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.GRUCell(3, 4, key=keys[0]), eqx.nn.MLP(4, 1, 8, 2, key=keys[1])

    def loss(model, x, y):
        cell, head = model
        _, states = jax.lax.scan(lambda h, row: (cell(row, h),) * 2, jnp.zeros(4), x)
        return jnp.mean((jax.vmap(head)(states) - y) ** 2)

    weights, rest = eqx.partition(model, eqx.is_inexact_array)
    check(lambda weights, x, y: loss(eqx.combine(weights, rest), x, y), weights, X, Y)
    got = eqx.filter_grad(wb.coarsen(loss, config=config()))(model, X, Y)
    assert_close(got, eqx.filter_jit(eqx.filter_grad(loss))(model, X, Y))


def test_a_flax_linen_module():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dropout(0.5, deterministic=False)(nn.LayerNorm()(nn.Dense(4)(x)))
            return nn.Dense(1)(nn.gelu(nn.RNN(nn.LSTMCell(4, param_dtype=float))(x)))

    model, keys = Model(), {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    weights = jax.tree.map(lambda x: x.astype(float), jax.jit(model.init)(keys, X))
    check(lambda weights: jnp.mean((model.apply(weights, X, rngs=keys) - Y) ** 2), weights)


def test_a_flax_nnx_module():
    nnx = flax_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(3, 4, param_dtype=float, rngs=rngs)
            self.last = nnx.Linear(4, 1, param_dtype=float, rngs=rngs)

        def __call__(self, x):
            return self.last(nnx.silu(self.first(x)))

    def loss(model, x, y):
        return jnp.mean((model(x) - y) ** 2)

    model = Model(nnx.Rngs(0))
    assert_close(wb.grad(loss, config=config())(model, X, Y), jax.grad(loss)(model, X, Y))


def squares(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def by_rows(model, x, y):
    return squares(jax.vmap(model), x, y)


def perceptron():
    eqx = pytest.importorskip("equinox")
    layers = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(inference=True)
    return eqx.nn.Sequential(layers)


def network():
    """It has batch statistics and a random stream."""
    nnx = flax_nnx()
    own = {"param_dtype": float, "rngs": nnx.Rngs(0)}
    first, last = nnx.Linear(3, 4, use_bias=False, **own), nnx.Linear(4, 1, **own)
    norm = nnx.BatchNorm(4, **own)
    norm.mean, norm.var = nnx.BatchStat(jnp.zeros(4)), nnx.BatchStat(jnp.ones(4))
    return nnx.Sequential(first, norm, nnx.Dropout(0.5, rngs=own["rngs"]), last)


def test_an_equinox_module_gets_the_gradient_of_its_arrays():
    model, eqx = perceptron(), pytest.importorskip("equinox")
    got = wb.value_and_grad(by_rows, config=config())(model, X, Y)
    assert_close(got, eqx.filter_jit(eqx.filter_value_and_grad(by_rows))(model, X, Y))
    last, aux = wb.grad(lambda x, m: (by_rows(m["a"], x, Y), 7), -1, True)(X, {"a": model})
    assert_close(last["a"], got[1])
    assert aux == 7
    scaled = partial(lambda k, m, y=0: k * by_rows(m, X, y), 1.0, y=Y)
    assert_close(wb.grad(scaled)(model), got[1])


def test_the_state_of_an_nnx_module_moves_on_as_under_its_own_grad():
    ours, theirs, nnx = network(), network(), flax_nnx()
    step, plain = wb.value_and_grad(squares, config=config()), nnx.jit(nnx.value_and_grad(squares))
    for _ in range(2):
        (value, gradient), (wanted, own) = step(ours, X, Y), plain(theirs, X, Y)
        assert jax.tree.structure(gradient) == jax.tree.structure(own)
        assert (
            excess_error((value, nnx.state(ours)), as_numbers((wanted, nnx.state(theirs))))[1] < 1
        )
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-9), gradient, own)
    assert_close(wb.coarsen(squares, config=config())(ours, X, Y), squares(theirs, X, Y), 1e-6)
    assert_close(nnx.jit(step)(ours, X, Y)[0], plain(theirs, X, Y)[0], 1e-6)
    inputs = wb.grad(squares, 1, config=config())(ours, X, Y)
    assert_close(inputs, nnx.grad(squares, argnums=1)(theirs, X, Y), 1e-6)
    with pytest.raises(ValueError, match="shares variables"):
        wb.grad(lambda model, part: squares(model, X, Y))(ours, ours.layers[0])


@pytest.mark.filterwarnings("error:a worker cannot run")
@pytest.mark.parametrize(("make", "loss"), [(perceptron, by_rows), (network, squares)])
@pytest.mark.sweep
def test_a_module_is_explained_compared_and_tuned_and_stays_as_it_is(make, loss):
    if make is network:
        flax_nnx(in_a_worker=True)
    model = make()
    before = as_numbers([x for x in jax.tree.leaves(model) if hasattr(x, "dtype")])
    assert "model_layers_0" in wb.explain(loss, model, X, Y, config=config()).ir
    rows = wb.compare(loss, model, X, Y, rivals={"same": loss}, config=config(), log=None)
    assert list(rows.status) == ["ok"] * 3 and not rows.has_aux.any()
    tuned = wb.tune(loss, model, X, Y, argnums=0, max_trials=2, log=None, progress=False)
    bench = wb.Workbench(loss, model, X, Y, log=None)
    bench.wait()
    assert "model_layers_0" in bench._page.trace
    after = as_numbers([x for x in jax.tree.leaves(model) if hasattr(x, "dtype")])
    assert all(map(np.array_equal, before, after))
    assert_close(
        tuned.fn(model, X, Y)[0], wb.value_and_grad(loss, config=tuned.config)(make(), X, Y)[0]
    )
