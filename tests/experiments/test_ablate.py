"""Each pass can be switched off, and `ablate` says what it is worth."""

import csv
import io
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from jax import lax
from support import check, noise

import workbench as wb
from workbench.cli import main
from workbench.compiler.passes import order
from workbench.config import ConfigMismatch
from workbench.diagnostics.tables import as_latex
from workbench.diagnostics.trace.document import fired
from workbench.experiments import ablate as ablations
from workbench.experiments import ablation
from workbench.gallery import EXAMPLES

RULES = """
import sympy, workbench as wb
a, b = sympy.symbols("a b")
wb.extend.identity("one_exp", sympy.exp(a) * sympy.exp(b), sympy.exp(a + b))
"""
MODEL = """
import jax.numpy as jnp, numpy as np
def decay(x):
    return jnp.sum(jnp.exp(x) * jnp.exp(-x * x))
def decay_args(size=4, *, seed=0):
    return (np.random.default_rng(seed).normal(size=size),)
"""


def growth(rate):
    return lax.fori_loop(0, 5000, lambda _, x: rate * x + 1, 0.0)


def bump(x):
    return jnp.sum(jnp.exp(x) * jnp.exp(-x * x))


@pytest.mark.parametrize("name", ["repeated_sum", "regimes", "mastery"])
@pytest.mark.sweep
def test_the_answer_is_right_without_any_one_pass(name):
    size = next(iter(EXAMPLES[name].sizes))
    (f, args), twin = EXAMPLES[name].at(size), EXAMPLES[name].baseline(size)
    changed = set(fired(wb.explain(f, *args).trace)).intersection(order.BUILT_IN.optional)
    assert len(changed) >= 2
    for key in (*(f"use_pass@{x}" for x in sorted(changed)), "use_pass"):
        trace = check(f, *args, reference=lambda *_: jax.value_and_grad(twin), **{key: False})
        assert key.partition("@")[2] not in fired(trace)


def test_a_pass_that_is_needed_or_unknown_has_no_switch():
    for name, message in {
        "shield": "a right answer depends",
        "clos": "did you mean 'close'",
    }.items():
        with pytest.raises(ValueError, match=message):
            wb.Config(decisions={f"use_pass@{name}": False})
        with pytest.raises(ValueError, match=message):
            wb.ablate("bgd", passes=[name])


@pytest.fixture(scope="module")
def rows():
    with jax.enable_x64(True):
        exec(RULES, {})
        programs = {"a & b": (growth, (0.999,)), "bump": (bump, lambda seed: (noise(seed, 9),))}
        found = wb.ablate(programs, seeds=[0, 1], passes=["close", "one_exp"], log=None)
    wb.extend.unregister("one_exp")
    return found


def test_the_figures_are_the_paired_ratios(rows):
    times = {"without close": [8.0, 2.0], "without one_exp": [0.5, 0.5]}
    samples = [np.full(7, times.get(x.variant, [1, 1])[x.seed]) for x in rows.itertuples()]
    rows = rows.assign(samples=samples, speedup=2.0, speedup_low=1.0, speedup_high=4.0)
    header, *cells = (table := ablation.table_of(rows)).header, *table.rows
    assert header == ["program", "close", "one_exp", "over JAX"]
    assert [row[:3] for row in cells] == [
        ["a & b", "4.00x (2.00 to 8.00)", "-"],
        ["bump", "-", "0.50x (0.50 to 0.50)"],
        ["geometric mean", "2.00x (1.41 to 2.83)", "0.71x (0.71 to 0.71)"],
    ]
    assert r"a \& b & 4.00x" in as_latex(table)
    assert [(x.name, x.y, x.x) for x in wb.plots.ablation(rows).data] == [
        ("a &amp; b", ("close",), (pytest.approx(4),)),
        ("bump", ("one_exp",), (pytest.approx(0.5),)),
    ]


def test_no_worth_is_claimed_for_a_wrong_result(rows):
    wrong = (rows.variant == "without close") & (rows.seed == 1)
    table = ablation.table_of(rows.assign(status=rows.status.mask(wrong, "differs")))
    assert [row[1] for row in table.rows] == ["not right", "-", "not right"]


def test_an_interrupted_sweep_resumes_unless_a_rule_has_changed(monkeypatch):
    def stop(step):
        if step.startswith("2 of"):
            raise KeyboardInterrupt

    exec(RULES, {})
    programs, own = [(bump, (noise(0, 3),)), (growth, (0.5,))], {"passes": ["one_exp"]}
    with pytest.raises(KeyboardInterrupt):
        wb.ablate(programs, progress=stop, **own)
    first, measured = set(wb.load_log().id), []
    compare = ablations.compare
    monkeypatch.setattr(
        ablations, "compare", lambda f, *x, **k: measured.append(f) or compare(f, *x, **k)
    )
    assert first < set(wb.ablate(programs, **own).id) and measured == [growth]
    exec(RULES.replace("exp(a + b)", "exp(2 * a + 2 * b) ** 0.5"), {})
    wb.ablate(programs, **own)
    wb.ablate(programs[1], resume=False, **own)
    assert measured == [growth, bump, growth]
    wb.ablate((growth, (-0.5,)), **own)
    assert measured[3:] == [growth]


def test_the_command_with_a_file_its_rules_sizes_and_seeds(capsys):
    Path("rules.py").write_text(RULES)
    Path("model.py").write_text(MODEL)
    command = "ablate model.py:decay --rules rules.py --size 3 5 --seed 0 1 --passes one_exp"
    assert main([*command.split(), "--format", "latex"]) == 0
    out = capsys.readouterr().out
    assert all(x in out for x in (r"\begin{tabular}", r"one\_exp", "decay 3", "geometric mean"))
    assert main([*command.split(), "--format", "csv"]) == 0
    found = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(x["size"], x["pass"], x["runs"]) for x in found[::2]] == [
        ("3", "one_exp", "2"),
        ("5", "one_exp", "2"),
    ]
    log = wb.load_log()
    assert log.run.nunique() == 4

    wb.extend.unregister("one_exp")
    for variant in ("coarsened", "without one_exp"):
        assert main(["rerun", log.id[log.variant == variant].iloc[-1], "model.py:decay"]) == 2
        assert "measured with one_exp" in (error := capsys.readouterr().err) or "not added" in error
    assert main(["rerun", log.id.iloc[-1], "model.py:decay", "--rules", "rules.py"]) == 0
    again = wb.load_log().iloc[-1]
    assert (again.variant, again["size"], again.seed) == ("without one_exp", "5", 1)
    assert main("bench model.py:decay --size 3 --no-eager".split()) == 0
    assert "decay    3" in capsys.readouterr().out


def test_rerun_names_the_rule_that_is_missing():
    exec(RULES, {})
    row = wb.compare(bump, noise(0, 3)).iloc[-1]
    wb.extend.unregister("one_exp")
    with pytest.raises(ConfigMismatch, match="measured with one_exp"):
        wb.rerun(row, bump, noise(0, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ablate bgd oscilator", "Did you mean oscillator?"),
        ("ablate bgd oscillator --size 200", "oscillator has no size '200'"),
        ("ablate bgd --passes closed", "did you mean 'close'"),
        ("ablate bgd --rules none.py", "there is no file none.py"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err and wb.load_log().empty


def test_a_report_heads_with_every_pass_and_writes_a_rule_whatever_its_symbols(capsys):
    gamma, e = sympy.symbols("gamma E")
    wb.extend.identity("mine", sympy.exp(gamma) * sympy.exp(e), sympy.exp(gamma + e))
    rows = wb.ablate((bump, (noise(0, 3),)), passes=["mine"], seeds=[0, 1])
    rows.loc[rows.variant == "without mine", "speedup"] = 9
    page = wb.report(rows, "r.html").read_text("utf-8")
    assert ": coarsened " in re.search('class="headline">.*', page)[0] and ">seed<" in page
    wb.extend.unregister("mine")
    exec(wb.report(rows[rows.seed == 0], "r.py").read_text("utf-8"), {})
    assert list(wb.load_log().status) == ["ok"] * 9
    assert re.search(r"mine +[\d.]+x \(", capsys.readouterr().out)

    wb.extend.identity("mine", sympy.sin(e) * sympy.cos(e), sympy.sin(2 * e) / 2)
    with pytest.warns(wb.ConfigWarning, match="is not as it was"):
        wb.rerun(rows.iloc[1], bump, noise(0, 3))


def test_an_index_that_is_not_hoisted_stays_in_its_loop():
    def f(table, k):
        return jax.lax.fori_loop(0, 30, lambda i, x: jnp.sin(x + table[i, k - 1]), 0.0)

    decisions = {"use_pass@invariants": False, "vectorise": True}
    check(f, jnp.arange(120.0).reshape(30, 4), jnp.asarray(2), **decisions)
