"""What the Overview and the Kernels view say of a program's loops, lines and times is true."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import workbench as wb
from workbench.api.subject import Subject
from workbench.compiler.backends.call import KernelCall
from workbench.compiler.ir.nodes import Source
from workbench.diagnostics.findings import findings
from workbench.diagnostics.profile.profiling import Profiler, Timed
from workbench.diagnostics.profile.shares import Place, Sample


def peeled(x):
    total = None
    for k in range(20):  # 20
        term = jnp.sin(x * k)
        total = term if total is None else total * x + term
    return total


def nest(x):
    for _ in range(6):  # 6
        for _ in range(4):  # 4
            x = jnp.sin(x) + x
    return x


def mixed(x):
    def helper(y):
        return jnp.tanh(y) * x

    y = x
    for _ in range(3):  # 3
        y = helper(y)
        y = lax.fori_loop(0, 50, lambda _, z: jnp.cos(z) * x, y)  # 50
    for _ in range(400):  # 400
        y = helper(y)
    k = 0
    while k < 9:  # 9
        y, k = y * x + 1, k + 1
    while y > 0.1:  # None
        y = y * x
    for i in range(3):  # 3
        for _ in range(i + 1):  # None
            y = jnp.sin(y)
    return y


@jax.custom_vjp
def own_rule(x):
    return lax.fori_loop(0, 9, lambda _, y: jnp.sin(y), x)


own_rule.defvjp(lambda x: (own_rule(x), None), lambda _, g: (g,))


def hidden(x):
    return own_rule(x)  # None


@pytest.mark.parametrize("f", [peeled, nest, mixed, hidden])
def test_each_loop_is_listed_once_on_its_own_line_with_its_trip_count(f):
    trace = wb.explain(f, 0.5, include_data=True).trace
    marks = (re.search(r"# (\w+)$", x["text"]) for x in trace["sources"])
    wanted = [(k, found[1]) for k, found in enumerate(marks) if found]
    listed = [(x["source"], str(x["trips"])) for x in trace["own_loops"]]
    assert list(dict.fromkeys(listed)) == wanted
    assert all(x["done"] and "µs" not in (x["why"] or "") for x in trace["own_loops"])


def test_a_closed_loop_whose_iterations_are_still_counted_says_so():
    f, args = wb.gallery.EXAMPLES["bgd"].at("2000")
    (loop,) = wb.explain(f, *args).trace["own_loops"]
    assert loop["closed"] and loop["iterates"] and "count the iterations" in loop["done"][-1]


def drained(k, rain):
    def day(level, r):
        flow = k * jnp.sqrt(level)
        return level + r - flow, None

    return jnp.sum(lax.scan(day, jnp.ones(len(k)), rain)[0] ** 2)


ARGS = jnp.full(64, 0.05), jnp.ones((200, 64))


def test_with_coarsening_off_a_scan_is_not_said_to_have_no_loop(monkeypatch):
    monkeypatch.setattr(wb.diagnostics.profile.profiling, "_TIMING_SECONDS", 0)
    profile = Profiler(Subject(drained, ARGS, 0))(wb.Config(decisions={"coarsen": False}))
    for ours, theirs, words in [(1e-3, 1e-3, "about as long"), (1e-3, 4e-3, "4.00x faster")]:
        pairs = {"ours": (profile.ours, ours), "theirs": (profile.theirs, theirs)}
        own = {key: replace(timed, seconds=x) for key, (timed, x) in pairs.items()}
        found = findings("f", replace(profile, **own), (None, None))
        assert words in found["verdict"] and "no loop" not in (found["advice"] or "")


def test_lines_that_share_a_kernel_get_only_a_bound():
    def sample(line, seconds, kernel):
        return Sample(Place(Source("f.py", line), ()), seconds, True, kernel == "a", kernel)

    samples = [sample(1, 5, "a"), sample(2, 1, "a"), sample(2, 1, "b"), sample(3, 3, "c")]
    timed = Timed(10, samples, {})
    assert timed.bounds(samples[:1]) == pytest.approx((0, 0.6))
    assert timed.bounds(samples[1:3]) == pytest.approx((0.1, 0.7))
    assert timed.bounds(samples[:2]) == pytest.approx((0.6, 0.6))


def test_a_kernels_code_is_that_which_runs_and_is_linked_to_its_lines():
    explanation = wb.explain(drained, *ARGS, include_data=True)
    trace, ops = explanation.full_trace, explanation._compilation.body.walk()
    (kernel,) = trace["kernels"]
    (call,) = (op.apply for op in ops if isinstance(getattr(op, "apply", None), KernelCall))
    assert kernel["llvm"]["text"].splitlines()[-9:] == call.kernel.source.splitlines()[-9:]
    real = call.kernel.machine.assembly(call.kernel.source)
    counts = [len(re.findall(r"(?m)^\s+[a-z]", x)) for x in (kernel["assembly"]["text"], real)]
    assert counts[0] == counts[1]
    for code in (kernel["llvm"], kernel["assembly"]):
        pairs = zip(code["text"].splitlines(), code["sources"], strict=True)
        roots = {trace["sources"][k]["text"].strip() for text, k in pairs if "sqrt" in text}
        assert roots == {"flow = k * jnp.sqrt(level)"}
    (chunks,) = kernel["parts"]
    assert chunks["size"] == 64 and {x["iterations"] for x in chunks["inside"]} == {200}
