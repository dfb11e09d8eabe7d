"""`extend.check` finds what is wrong with a rule, and nothing with a right one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from support import check as agrees_with_jax
from support import noise, rules
from sympy import Abs, Max, cos, exp, log, sin, sqrt, tanh

import workbench as wb
from workbench.extend import check, identity

a, b, c = sympy.symbols("a b c")

WRONG = {
    "a lost sign": (sqrt(a * a), a, "value"),
    "two negative factors": (log(a * b), log(a) + log(b), "value"),
    "an overflow": (exp(a + b), exp(a) * exp(b), "value"),
    "an expanded square": ((a - b) ** 2, a**2 - 2 * a * b + b**2, None),
    "a rough constant": (sin(a) ** 2 + cos(a) ** 2, 1.00001, "value"),
    "a cap": (exp(a), exp(sympy.Min(a, 500)), "value"),
    "a kink": (Max(a, 0), (a + Abs(a)) / 2, "derivative"),
}
RIGHT = {
    "one exponential": (exp(a) * exp(b), exp(a + b)),
    "inverses": (log(exp(a)), a),
    "a circle": (sin(a) ** 2 + cos(a) ** 2, 1),
    "a magnitude": (sqrt(a * a), Abs(a)),
    "near overflow": (sympy.sinh(a), 2 * sympy.sinh(a / 2) * sympy.cosh(a / 2)),
    "a quotient": (sin(a) / cos(a), sympy.tan(a)),
    "an odd function": (tanh(a - b) + tanh(c), tanh(c) - tanh(b - a, evaluate=False)),
}


def run(found, text):
    scope = {"jnp": jnp, "lax": jax.lax, "np": np, "jax": jax}
    exec(text, scope)
    by = list(found.args).index(found.by) if found.by else None
    f = scope["f"] if by is None else jax.grad(scope["f"], by)
    return f(*map(jnp.asarray, found.args.values()))


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_identity_gets_a_counterexample_that_runs(name):
    before, after, phase = WRONG[name]
    found = check(identity("mine", before, after))
    assert found.phase == (phase or found.phase) != "error"
    assert all(np.ndim(x) == 0 for x in found.args.values())
    np.testing.assert_allclose(run(found, found.program), found.expected, rtol=1e-6)
    np.testing.assert_allclose(run(found, found.rewritten), found.got, rtol=1e-6)
    assert not np.isclose(found.got, found.expected, rtol=1e-8, atol=0)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_identity_gets_none(name):
    assert check(identity("mine", *RIGHT[name])) is None


def test_a_rule_that_is_a_function():
    @wb.extend.rewrite("sqrt(a·a) = a")
    def root_of_square(b, op):
        inner = op.args[0].made_by("mul") if op.kind == "sqrt" else None
        return inner.args[0] if inner and inner.args[0] is inner.args[1] else None

    found = check(root_of_square)
    assert "jnp.sqrt(a * a)" in str(found)
    assert "At a = -1.0 in float64, the value should be 1.0, and is -1.0." in str(found)
    assert check("root_of_square", values=[0.5, 3, 1e-5]) is None


def test_what_is_wrong_only_in_the_derivative_in_digits_or_by_raising():
    def stopped(b, op):
        return b.emit("sin", b.emit("stop_gradient", op.args[0])) if op.kind == "sin" else None

    def decomposition(b, op):
        return b.emit("log", b.emit("add", 1.0, op.args[0])) if op.kind == "log1p" else None

    def careless(b, op):
        return op.args[0].op.args[0] if op.kind == "log" else None

    assert (check(stopped).phase, check(stopped).by) == ("derivative", "a")
    assert abs(check(decomposition).args["a"]) <= 1e-10
    assert check(careless).phase == "error" and "AttributeError" in str(check(careless))


def test_every_choice_of_a_pass_is_tried_and_loops_are_generated():
    how = wb.extend.Decision("iterations", "loop", ("all", "fewer"), "")

    def shortened(region, context):
        def replace(b, op):
            is_counted = isinstance(op, wb.extend.Loop) and op.length and not op.reads
            if is_counted and context.decide(how, op.site, "all") == "fewer":
                op.length -= 1

        return wb.extend.rewritten(region, replace)

    found = check(wb.extend.Pass("shorten", "", shortened, (how,)))
    assert found.decisions == {"iterations": "fewer"} and "length=2" in found.rewritten


def test_a_rule_that_never_applies_is_not_passed(monkeypatch):
    def of_seven(b, op):
        return b.emit("cos", op.args[0]) if op.kind == "sin" and op.result.shape == (7,) else None

    monkeypatch.setattr(wb.extend.generating, "_MOST_GENERAL", 60)
    with pytest.raises(ValueError, match="nothing was checked"):
        check(of_seven)
    found = check(of_seven, programs=[(lambda x, k: jnp.sum(jnp.sin(k * x)), (noise(0, 7), 2.0))])
    np.testing.assert_array_equal(found.args["x"], noise(0, 7))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, y: jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - y,
        lambda x, y: jnp.cos(x) * jnp.cos(x) + (jnp.square(jnp.sin(x)) - y),
        lambda x, y: jnp.sin(2 * x) ** 2.0 - y * y + jnp.cos(2 * x) ** 2,
    ],
)
def test_an_identity_finds_any_spelling(spelling, dtype):
    identity("circle", sin(a) ** 2 + cos(a) ** 2 - b, 1 - b)
    args = noise(0, 5).astype(dtype), noise(1, 5).astype(dtype)
    rtol = 1e-4 if dtype == "float32" else 1e-9
    trace = agrees_with_jax(lambda x, y: jnp.sum(x * spelling(x, y)), *args, rtol=rtol)
    assert "circle" in rules(trace)
    other = wb.explain(lambda x, y: jnp.sum(jnp.sin(x) ** 2 + jnp.cos(y) ** 2 - y), *args)
    assert "circle" not in rules(other.trace)


def test_an_identity_sees_through_stable_forms_and_goes_to_the_tuners_worker():
    identity("odds", log(1 + exp(a)) - log(1 + exp(-a)), a)

    def f(x):
        return jnp.sum(x * (jnp.log(1 + jnp.exp(x)) - jnp.log1p(jnp.exp(-x))))

    assert "odds" in rules(agrees_with_jax(f, noise(0, 5)))
    tuned = wb.tune(f, noise(0, 5), argnums=0, passes=["odds"], progress=False)
    assert list(tuned.trials.status) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (sqrt(sympy.Symbol("p", positive=True) ** 2), 1, "SymPy has simplified it"),
        (sin(a), b, "b is not in"),
        (sympy.zeta(a), a, "cannot hold zeta"),
        ("sin(a)", a, "must be a SymPy expression"),
    ],
)
def test_an_identity_that_cannot_be_used_says_why(before, after, message):
    with pytest.raises((TypeError, ValueError), match=message):
        identity("mine", before, after)


def test_a_rule_is_not_passed_where_the_original_is_never_finite():
    with pytest.raises(ValueError, match="not finite at any"):
        check(identity("mine", log(a), a), values=[-1, -2])


def test_ordinary_mistakes_are_named():
    with pytest.raises(TypeError, match="what the rule says"):
        wb.extend.rewrite(lambda b, op: None)
    assert "Is it 'sin'?" in str(check(lambda b, op: b.emit("sine", op.args[0])))
    assert "such as op.result, and not Op" in str(check(lambda b, op: op))
    for wrong in ({"programs": [jnp.sin]}, {"values": {"a": [1]}}):
        with pytest.raises(TypeError, match=f"{next(iter(wrong))} is"):
            check(identity("mine", log(a), a), **wrong)
