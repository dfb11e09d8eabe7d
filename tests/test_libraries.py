"""Other libraries' models and solvers pass through `wb.grad` with JAX's results."""

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, check, config, noise

import workbench as wb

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
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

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


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_a_diffrax_solve(is_adaptive):
    diffrax = pytest.importorskip("diffrax")

    def loss(rates):
        def field(t, y, rates):
            return jnp.stack([rates[0] * y[0] - y[0] * y[1], y[0] * y[1] - rates[1] * y[1]])

        control = diffrax.PIDController(1e-6, 1e-6) if is_adaptive else diffrax.ConstantStepSize()
        term, start = diffrax.ODETerm(field), jnp.array([1.0, 0.5])
        solution = diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 2, 0.1, start, rates, stepsize_controller=control
        )
        return jnp.sum(solution.ys**2)

    check(loss, jnp.array([1.1, 0.4]))
