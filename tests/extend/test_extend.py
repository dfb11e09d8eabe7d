"""A rule or a pass of the user's own is a pass like any other."""

import jax
import jax.numpy as jnp
import pytest
from support import check, noise, repeat, rules

import workbench as wb
from workbench.compiler.passes import order


def add_rule():
    @wb.extend.rewrite("exp(a)·exp(b) = exp(a + b)")
    def one_exp(b, op):
        factors = [x.made_by("exp") for x in op.args]
        if op.kind == "mul" and all(factors):
            return b.emit("exp", b.emit("add", *(factor.args[0] for factor in factors)))
        return None


def f(x):
    return jnp.sum(jnp.exp(x) * jnp.exp(jnp.sin(x)))


def test_a_rule_is_applied_traced_and_switched():
    add_rule()
    add_rule()
    trace = check(f, noise(0, 5))
    (step,) = (x for x in trace["rewrites"] if x["rule"] == "one_exp")
    assert (step["before"]["text"], step["after"]["text"]) == (
        "exp(x)*exp(sin(x))",
        "exp(x + sin(x))",
    )
    assert r"\kept{x} + \kept{\operatorname{sin}" in step["after"]["marked"]
    assert "one_exp" not in rules(check(f, noise(0, 5), one_exp=False))
    wb.extend.unregister("one_exp")
    assert "one_exp" not in rules(check(f, noise(0, 5)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_tuner_searches_it_in_its_worker():
    add_rule()
    tuned = wb.tune(f, noise(0, 5), argnums=0, passes=["one_exp"], progress=False)
    assert list(tuned.trials.status) == ["ok", "ok"]
    assert tuned.trials.coarsening[1].startswith("one_exp@mul-")


def test_a_pass_runs_where_it_is_put():
    wb.extend.register(wb.extend.Pass("mine", "Nothing.", lambda *_: None), after="close")
    names = [stage["pass"] for stage in wb.explain(f, noise(0, 5)).trace["stages"]]
    assert names.count("mine") == 1
    assert "close" not in names[names.index("mine") :]
    assert names[names.index("mine") + 1] == "evaluate data"


def test_a_faulty_rule_leaves_the_gradient_to_jax():
    @wb.extend.rewrite("Σ x = x")
    def faulty(b, op):
        return op.args[0] if op.kind == "sum" else None

    with pytest.warns(wb.CoarseningWarning, match="faulty replaces a value of f64 by f64"):
        assert jnp.allclose(wb.grad(f)(noise(0, 5)), jax.grad(f)(noise(0, 5)))


def test_the_built_in_names_are_kept():
    with pytest.raises(ValueError, match="is taken"):
        wb.extend.register(wb.extend.Pass("segments", "", lambda *_: None))
    with pytest.raises(ValueError, match="has declared the decision 'mode'"):
        wb.extend.register(
            wb.extend.Pass("mine", "", lambda *_: None, (wb.extend.switch("mode", "loop", ""),))
        )
    assert order.current() is order.BUILT_IN
    assert wb.Config(decisions={"mode": "tape"})
    with pytest.raises(ValueError, match="takes one of 'tape'"):
        wb.Config(decisions={"mode": True})


def test_a_pass_on_loops_says_what_it_did_and_declined():
    mine = wb.extend.switch("mine", "loop", "Nothing.")

    def run(region, context):
        for loop in (op for op in region.ops if isinstance(op, wb.extend.Loop)):
            if context.approve(mine, loop, "it is short"):
                context.did(loop, "it was looked at")

    def looped(x):
        return repeat(3, jnp.sin, x)

    wb.extend.register(wb.extend.Pass("mine", "Nothing.", run, (mine,)))
    assert check(looped, 0.3)["loops"][0]["declined"]["mine"] == "it is short"
    assert "it was looked at" in check(looped, 0.3, mine=True)["loops"][0]["steps"]
