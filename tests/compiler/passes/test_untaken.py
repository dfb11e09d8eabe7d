"""What is not taken adds nothing. Each reference is a program that leaves that part out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import logit, logsumexp
from support import assert_close, config, fold, noise, repeat, temp_bytes

import workbench as wb

KEPT = np.array([True, False, True, True, False])

#: Functions of the parameters and of one row of data.
OF_A_ROW = {
    "sum": lambda w, row: jnp.sum((w[0] - row) ** 2),
    "norm": lambda w, row: jnp.linalg.norm(w[0] * row),
    "max": lambda w, row: jnp.max(jnp.tanh(w[0] * row)),
    "product": lambda w, row: jnp.prod(w[1] + row),
    "running sum": lambda w, row: jnp.cumsum(jnp.sin(w[0] * row))[1],
    "gather": lambda w, row: jnp.sum(jnp.sin(w[0] * row)[jnp.array([2, 0, 2])] * w[2]),
    "layers": lambda w, row: jnp.tanh(jnp.tanh(w @ row) @ w) @ w[0],
    "transposed": lambda w, row: jnp.sum(jnp.tanh(w * row).T @ w[0]),
    "softmax": lambda w, row: jax.nn.log_softmax(w @ row)[0],
    "logsumexp": lambda w, row: logsumexp(w[0] * row),
    "checkpoint": lambda w, row: jax.checkpoint(lambda z: jnp.sum(jnp.tanh(z)))(w[0] * row),
    "logit": lambda w, row: jnp.sum(logit(jax.nn.sigmoid(w[0] * row))),
    "logaddexp": lambda w, row: jnp.sum(jnp.logaddexp(w[0] * row, w[1])),
    "solve": lambda w, row: jnp.linalg.solve(w + 4 * jnp.eye(3), row) @ w[0],
    "triangular": lambda w, row: jnp.sum(solve_triangular(w + 4 * jnp.eye(3), row) ** 2),
    "cholesky": lambda w, row: jnp.sum(
        cho_solve((jnp.linalg.cholesky(w @ w.T + jnp.diag(1 + row**2)), True), row)
    ),
    "eigenvalues": lambda w, row: jnp.linalg.eigvalsh(w + w.T + jnp.diag(row))[0],
    "determinant": lambda w, row: jnp.linalg.slogdet(w + jnp.diag(4 + row))[1],
    "loop": lambda w, row: jnp.sum(repeat(4, lambda s: jnp.tanh(w @ s + row), w[0])),
}
#: A batch of these has a condition for each lane, which is not followed into the operation.
WHOLE_ONLY = ("eigenvalues", "determinant", "loop")


def in_turn(term, w, rows, kept):
    return fold(
        lambda s, x: jnp.where(x[1], s + term(w + 0.1 * jnp.sin(s), x[0]), s), 0.0, (rows, kept)
    )


def at_once(term, w, rows, kept):
    return jnp.sum(jnp.where(kept, jax.vmap(term, (None, 0))(w, rows), 0))


@pytest.mark.parametrize(
    ("name", "over"),
    [(name, in_turn) for name in OF_A_ROW]
    + [(x, at_once) for x in OF_A_ROW if x not in WHOLE_ONLY],
)
@pytest.mark.sweep
def test_a_missing_row_adds_nothing(name, over):
    f, w, rows = partial(over, OF_A_ROW[name]), noise(0, 3, 3), noise(1, 5, 3)
    got = wb.value_and_grad(f, config=config())(w, np.where(KEPT[:, None], rows, np.nan), KEPT)
    assert_close(got, jax.jit(jax.value_and_grad(f))(w, rows[KEPT], KEPT[KEPT]))


def test_a_result_that_is_not_finite_may_be_replaced():
    def f(x):
        loss = repeat(9, lambda s: jnp.log(s * x) + 2, 1.0)
        return jnp.where(jnp.isfinite(loss), loss, 3 * x)

    slope = wb.grad(f, config=config())
    assert slope(-1.0) == 3
    assert_close(slope(2.0), jax.grad(f)(2.0))


def test_a_large_matrix_is_not_copied_in_each_iteration_of_a_masked_loop():
    def f(w, rows):
        def step(h, row):
            return jnp.where(jnp.isnan(row).any(), h, jnp.tanh(w @ (h + row) + (w * row).sum(1)))

        return jnp.sum(fold(step, jnp.zeros(40), rows))

    w, rows = noise(0, 40, 40) / 9, noise(1, 500, 40)
    holed = np.insert(rows, [3, 99], np.nan, axis=0)
    assert_close(wb.grad(f, config=config())(w, holed), jax.grad(f)(w, rows))
    assert temp_bytes(wb.grad(f), w, holed) < 3 * temp_bytes(jax.grad(f), w, holed)


PASSED_OVER = {
    "slice": (lambda x: jnp.sqrt(x)[1:], [0, 0.5, 0.25]),
    "gather": (lambda x: jnp.log(x)[jnp.array([2, 1, 2])], [0, 1, 0.5]),
    "max": (lambda x: jnp.max(2 * jnp.sqrt(x)), [0, 0, 0.5]),
    "min": (lambda x: jnp.min(1 / x), [0, 0, -1 / 16]),
    "floor": (lambda x: jnp.maximum(jnp.log(x), -100), [0, 1, 0.25]),
    "clip": (lambda x: jnp.clip(jnp.log(x), -1, 1), [0, 1, 0]),
    "chosen rows": (lambda x: jnp.where(x[::-1] > 0, jnp.sqrt(x)[::-1], 0), [0, 0.5, 0.25]),
    "polynomial": (lambda x: (x + 1) * x[0] ** jnp.arange(3), [3, 0, 0]),
    "float powers": (lambda x: (x + 1) * x[0] ** jnp.arange(3.0), [3, 0, 0]),
    "powers in turn": (lambda x: sum((k + 2) * x[0] ** k for k in range(200)), [3, 0, 0]),
}


@pytest.mark.parametrize("name", PASSED_OVER)
def test_an_element_that_is_passed_over_adds_nothing(name, rtol):
    f, slope = PASSED_OVER[name]
    got = wb.grad(lambda x: jnp.sum(f(x)), config=config())(jnp.array([0.0, 1.0, 4.0]))
    np.testing.assert_allclose(got, slope, rtol=rtol)


SUMS_OF_LOGS = {
    "logsumexp": lambda x: logsumexp(x, axis=0),
    "written out": lambda x: jnp.log(jnp.sum(jnp.exp(x), 0)),
    "in pairs": lambda x: jnp.logaddexp(jnp.logaddexp(x[0], x[1]), jnp.logaddexp(x[2], x[3])),
    "running": lambda x: lax.cumlogsumexp(x)[-1],
    "max": lambda x: jnp.max(x, 0),
}


@pytest.mark.parametrize("name", SUMS_OF_LOGS)
@pytest.mark.sweep
def test_a_state_that_cannot_be_reached_adds_nothing(name, rtol):
    def likelihood(never, total, emit):
        move = jnp.where(jnp.eye(4) + jnp.eye(4, k=1) > 0, jnp.log(0.5), never)
        start = jnp.array([0, never, never, never])
        return logsumexp(fold(lambda a, e: total(a[:, None] + move) + e, start, emit))

    emit, total = jnp.asarray(noise(0, 6, 4)), SUMS_OF_LOGS[name]
    got = wb.grad(partial(likelihood, -jnp.inf, total), config=config())(emit)
    reference = SUMS_OF_LOGS["max" if name == "max" else "logsumexp"]
    assert_close(got, jax.grad(partial(likelihood, -1e4, reference))(emit), rtol)


def test_a_missing_element_does_not_spoil_the_slope_of_another_by_tangents():
    def f(k):
        state = repeat(9, lambda s: jnp.tanh(s).at[0].add(k), np.array([0.5, 0.2]))
        return jnp.sum(jnp.array([1, np.nan]) * state)

    assert_close(wb.grad(f, config=config(mode="tangents"))(0.3), jax.grad(f)(0.3))
