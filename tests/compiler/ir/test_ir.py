"""Capture, the text form, activity and the verifier."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import workbench as wb
from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.ir.nodes import Type
from workbench.compiler.ir.verify import InvalidIR, verify


def model(x, data):
    def step(state, row):
        level, count = state
        gap = row - level
        return (level + x * gap, count + 1), gap

    (level, _), gaps = lax.scan(step, (0.0, 0), data)
    spread = lax.cond(level > 0, jnp.std, jnp.sum, gaps)
    fixed = jnp.floor(x) + lax.stop_gradient(spread)
    root = lax.while_loop(lambda r: r * r > 2, lambda r: r / 2, fixed)
    return jnp.where(x > 0, spread, root)


@pytest.fixture
def program():
    return capture("model", jax.make_jaxpr(model)(1.0, jnp.ones(5)), ["x", "data"], [True, False])


def test_the_text_form_has_every_kind_of_phi_and_the_users_names():
    text = wb.explain(model, 1.0, jnp.ones(5)).ir
    for pattern in (
        r"func model\(x\*: f64, data: f64\[5\]\)",
        r"loop-\w{8}, 5 iterations:",
        r"level\*: f64 = φL\(0\., \w+\)",
        r"row: f64 = data\[iteration\]",
        r"gap\*: f64 = sub row, level +# \d+: gap = row - level",
        r"level_2\*: f64 = φL'\(0\., level_1\)",
        r"gaps\*: f64\[5\] = stacked gap",
        r"spread\*: f64 = φ\[\w+\]\(\w+, \w+\)",
        r"while again",
        r"= φ\[\w+\]\(spread, root\)",
    ):
        assert re.search(pattern, text), pattern


def test_floor_and_stop_gradient_end_activity():
    text = wb.explain(model, 1.0, jnp.ones(5)).ir
    assert "fixed: f64" in text
    assert "root: f64" in text


def swap_first_and_last(body):
    body.ops[0], body.ops[-1] = body.ops[-1], body.ops[0]


def repeat_an_operation(body):
    body.ops.append(body.ops[-1])


def leak_from_a_loop(body):
    body.results[0] = body.ops[0].body.results[0]


def mistype_a_result(body):
    body.ops[-1].result.type = Type((2,), body.ops[-1].result.dtype)


def change_a_carrys_type(body):
    results = body.ops[0].body.results
    results[0], results[1] = results[1], results[0]


def shorten_a_loop(body):
    body.ops[0] = replace(body.ops[0], length=4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap_first_and_last, "used where it is not defined"),
        (repeat_an_operation, "defined twice"),
        (leak_from_a_loop, "used where it is not defined"),
        (mistype_a_result, r"gives f64, not f64\[2\]"),
        (change_a_carrys_type, "level changes type"),
        (shorten_a_loop, "is not 4 rows"),
    ],
)
def test_the_verifier_names_what_is_wrong(program, damage, message):
    verify(program.body)
    damage(program.body)
    with pytest.raises(InvalidIR, match=message):
        verify(program.body)
