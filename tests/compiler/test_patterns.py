"""The matcher of local rewrites."""

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, noise

from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.emit import as_function
from workbench.compiler.rewrite.patterns import built, matches, parsed

ARGS = noise(0, 3), noise(1, 3)


def body_of(f):
    return capture("f", jax.make_jaxpr(f)(*ARGS), ["a", "b"], [True, True]).body


def found(pattern, f):
    """Each match, with the names of the arguments or the kinds of the operations that it binds."""
    each = matches(parsed(pattern), body_of(f).results[0], {})
    return [{name: x.op.kind if x.op else x.name for name, x in own.items()} for own in each]


@pytest.mark.parametrize(
    ("pattern", "f", "wanted"),
    [
        ("1 + exp(x)", lambda a, b: jnp.exp(b) + 1, [{"x": "b"}]),
        ("1 + exp(x)", lambda a, b: jnp.exp(b) + jnp.ones(3), [{"x": "b"}]),
        ("1 + exp(x)", lambda a, b: jnp.exp(b) + 2, []),
        ("1 - x", lambda a, b: a - 1, []),
        ("-2 * x", lambda a, b: a * -2, [{"x": "a"}]),
        ("x * y", lambda a, b: a * b, [{"x": "a", "y": "b"}, {"x": "b", "y": "a"}]),
        ("x / x", lambda a, b: a / b, []),
        ("x ** 2", lambda a, b: a**2.0, [{"x": "a"}]),
        ("x ** 2", lambda a, b: a**3, []),
        ("sin(x) | cos(x)", lambda a, b: jnp.cos(a * b), [{"x": "mul"}]),
        ("sum(y := -x)", lambda a, b: jnp.sum(-a), [{"y": "neg", "x": "a"}]),
        # A sum over copies is not the sum over what they are copies of.
        ("sum(exp(x))", lambda a, b: jnp.sum(jnp.broadcast_to(jnp.exp(a), (2, 3))), []),
    ],
)
def test_what_a_pattern_matches(pattern, f, wanted):
    assert found(pattern, f) == wanted


def test_a_pattern_builds_its_formula():
    b, params = Builder(), body_of(jnp.add).params
    bound = dict(zip("xy", params, strict=True))
    result = built(b, parsed("-x / (2 + y ** 2) - log(3)"), bound, params[0].dtype)
    (got,), (x, y) = as_function(b.ops, params, [result])(*ARGS), ARGS
    assert_close(got, -x / (2 + y**2) - jnp.log(3))


@pytest.mark.parametrize("formula", ["gamma(x)", "x // 2", "x[0]"])
def test_what_is_no_operation_is_named(formula):
    with pytest.raises(ValueError, match="which is not an operation"):
        parsed(f"1 + {formula}")
