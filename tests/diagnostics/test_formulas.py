"""Each formula that a trace shows, read from its text, has the numbers of the code beside it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from densities import DENSITIES, SIZE, data_for
from generator import generate
from reading import INDEX, Code, Reader
from support import config, fold, noise, repeat, rules

import workbench as wb
from workbench.compiler.calculus import sides
from workbench.compiler.calculus.render import names_in, render
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Loop
from workbench.compiler.ir.table import TABLE
from workbench.diagnostics.trace.rewrites import definitions
from workbench.gallery import EXAMPLES, paper


@pytest.fixture(autouse=True)
def every_item(monkeypatch):
    monkeypatch.setattr(sides, "_MOST_ITEMS", 1000)


def assert_same(got, want, what):
    """A number is printed to six digits."""
    got, want = (np.asarray(x, float).squeeze() for x in (got, want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=1e-5)
    if got.size < want.size or got.shape != want.shape:
        got, want = np.broadcast_arrays(got, want)
    np.testing.assert_allclose(got, want, rtol=3e-4, atol=3e-4 * scale, err_msg=what)


def numbers_of(side, code):
    """What the code gives. A tangent is JAX's, of the code for the value."""
    if isinstance(side, sides.PartialDerivative):
        return None
    if not getattr(side, "is_tangent", False):
        return [code(x, getattr(side, "terms", None)) for x in side.nodes]
    if isinstance(side, sides.Stated):
        ops, inputs, outputs = [side.op], inputs_of([side.op]), side.nodes
    else:
        ops, outputs = side.push.region.ops, [value for _, value, _ in side.push.results]
        inputs = [x for x in side.push.region.params if x not in side.push.seeds.values()]
        ops = cone(ops, outputs)
    moving = [x for x in inputs if x.active]

    def run(*moved):
        own = dict(zip(moving, moved, strict=True))
        args = (jnp.asarray(own[x] if x in own else code(x)) for x in inputs)
        return list(as_function(ops, inputs, outputs)(*args))

    return jax.jvp(run, list(map(code, moving)), list(map(code.tangent, moving)))[1]


def read(side, code, formula=None):
    if isinstance(side, sides.Pushed):
        code.known |= {seed: code.tangent(x) for x, seed in side.push.seeds.items()}
    formula = formula or side.formula()
    (names,), ((text, *_),) = names_in([formula]), render(formula)
    terms, loop = getattr(side, "terms", None), getattr(side, "loop", None)
    indices = {name: INDEX for of, name in names.items() if isinstance(of, Loop | tuple)}
    nodes = {name: of for of, name in names.items() if name not in indices}
    scope = {name: code(x, terms) for name, x in nodes.items()}
    tangents = (x.data.of for x in formula.walk() if x.head == "name" and x.data.is_tangent)
    scope |= {f"d_{names[x]}": code.tangent(x) for x in tangents}
    slopes = {}
    if isinstance(side, sides.PartialDerivative):
        found = ((name, code.slope(x, terms, side.source, side.fixed)) for name, x in nodes.items())
        slopes = {name: slope for name, slope in found if slope is not None}

    def in_iterations(count):
        inside = {*loop.body.params, *(x for op in loop.body.ops for x in op.results)}
        for iteration in code.iterations(loop, count):
            yield {name: iteration(x) for name, x in nodes.items() if x in inside}

    has_matrices = any(x.head == "times" for x in formula.walk())
    reader = Reader(scope | indices, in_iterations, slopes, has_matrices=has_matrices)
    try:
        return text, reader.statement(text, loop)
    except Exception as error:
        raise AssertionError(f"{text} cannot be read: {error!r}") from error


def check_definitions(side, code):
    """Those of the names that are not the user's."""
    for _, value, tangent in side.push.results if isinstance(side, sides.Pushed) else ():
        code.known[value, "d"] = code(tangent)
    for formula in definitions(*side.with_reader(), set(), 4):
        if formula.head == "is" and not isinstance(side, sides.PartialDerivative):
            text, (got,) = read(side, code, formula)
            assert_same(got, code(formula.args[0].data.of, getattr(side, "terms", None)), text)


def check_formulas(f, *args, settings, argnums=0):
    """Returns the trace."""
    explanation = wb.explain(f, *args, argnums=argnums, config=settings)
    record, leaves = explanation._compilation.record, jax.tree.leaves(args)
    params = zip(record.stages[0].body.params, leaves, strict=False)
    code = Code({(x.name, x.type): np.asarray(own) for x, own in params if x.shape == own.shape})
    for step in (*record.rewrites, *record.derivatives):
        shown, texts = [], []
        for side in (step.before, step.after):
            if not isinstance(side, sides.Side):
                continue
            if isinstance(side, sides.Iterated):
                continue
            text, got = read(side, code)
            if got is None:
                continue
            texts.append(text)
            if isinstance(side, sides.Recurrence):
                listed = [carry.exit for carry in side.listed]
                got = [got[listed.index(x)] for x in side.nodes]
            shown.append(got)
            if getattr(side, "iterations", None) is None and (want := numbers_of(side, code)):
                for pair in zip(got, want, strict=True):
                    assert_same(*pair, f"{step.rule.name}: {text}")
            if not hasattr(side, "loop"):
                check_definitions(side, code)
        if len(shown) == 2 and step.rule.name not in ("derivative", "early-exit"):
            for pair in zip(*shown, strict=True):
                assert_same(*pair, f"{step.rule.name}: {texts[0]} is not {texts[1]}")
    return explanation.trace


def shortened(name):
    """A gallery program, with few enough iterations to follow in Python."""
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
    rows = max(len(x) if x.ndim else 0 for x in jax.tree.leaves(args))
    args = jax.tree.map(lambda x: x[:9] if x.ndim and len(x) == rows > 64 else x, args)
    return partial(f.func, **{key: min(x, 9) for key, x in f.keywords.items()}), args


EAGER = config(
    **dict.fromkeys(("close", "hoist_sums", "vectorise", "flatten", "factor_sum", "reroll"), True)
)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sweep
def test_the_gallery(name):
    f, args = shortened(name)
    trace = check_formulas(f, *args, settings=EAGER)
    assert trace["rewrites"][-1]["rule"] == "derivative"
    for step in trace["rewrites"]:
        both = step["before"], step["after"]
        defined = [x["text"] for side in both for x in side.get("where", ())]
        assert not re.search(r"\bv\d+\b", " ".join([*(side["text"] for side in both), *defined]))


ROWS = noise(0, 7, 2) / 2
CLOSED = {
    "scalar_power": lambda p: repeat(7, lambda s: p[0] * s + p[1], p[2]),
    "affine_power": lambda p: repeat(7, lambda s: p[0] * s[::-1] + p[1], p[1:]) @ p[:2],
    "falling_powers": lambda p: fold(lambda s, x: p[0] * s + p[1] * x, p[2], ROWS[:, 0], True),
    "forced_power": lambda p: fold(lambda s, x: p[0] * s[::-1] + p[1] * x, p[1:], ROWS) @ p[:2],
    "varying_power": lambda p: fold(lambda s, x: p[0] * x[0] * s + x[1] * p[1], p[2], ROWS, True),
}


@pytest.mark.parametrize("kind", [kind for kind, entry in TABLE.items() if entry.tangent])
@pytest.mark.sweep
def test_each_closed_form_and_its_derivative(kind):
    trace = check_formulas(CLOSED[kind], jnp.array([0.8, -0.3, 1.2]), settings=EAGER)
    assert f"rt.{kind}(" in trace["code"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_generated_programs(seed):
    _, _, program, args, settings = generate(seed)
    check_formulas(program, *args, settings=settings, argnums=(0, 1))


@pytest.mark.parametrize(("rate", "iterations"), [(0.4, 5), (0.001, 9)], ids=["stops", "is capped"])
def test_the_count_of_an_early_exit_is_that_of_the_loop(rate, iterations):
    x, y = np.ones(40), np.full(40, 1.0)
    w, taken = 0.0, 0
    while taken < 9 and abs(d := np.mean(2 * x * (x * w - y))) >= 1e-3:
        w, taken = w - rate * d, taken + 1
    assert taken == iterations
    args = np.float64(rate), x, y
    record = wb.explain(partial(paper.bgd, steps=9), *args, config=EAGER)._compilation.record
    (step,) = (x for x in record.rewrites if x.rule.name == "early-exit")
    params = zip(record.stages[0].body.params, args, strict=True)
    _, got = read(step.after, Code({(x.name, x.type): np.asarray(own) for x, own in params}))
    assert got[[carry.entry.name for carry in step.after.listed].index("n")] == iterations


def test_nothing_is_said_to_be_detached_that_was_not():
    def stopped(x):
        return jnp.sum(x * jax.lax.stop_gradient(jnp.sin(x)) * (x > 0))

    def compared(x):
        return jnp.sum(x * (jnp.sin(x) > 0))

    assert "detach" not in rules(wb.explain(stopped, ROWS).trace)
    assert "detach" in rules(wb.explain(compared, ROWS).trace)


@pytest.mark.parametrize(
    "name", ["varying_slopes", "gamma_by_group", "matches", "count_regression"]
)
@pytest.mark.sweep
def test_both_sides_of_a_summary_are_true(name):
    f = DENSITIES[name]
    bound = wb.bind(f, **data_for(f, 4000))
    trace = check_formulas(bound, noise(0, SIZE) / 3, settings=config(summarise=True))
    assert rules(trace) & {"triangular", "statistics", "counts", "look-up"}
