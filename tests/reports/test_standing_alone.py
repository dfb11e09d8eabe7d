"""A report says what it measured, and its script, its LaTeX and its plots keep to that."""

import re
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import FIXTURES

import workbench as wb
from workbench.api.subject import Subject
from workbench.cli import main
from workbench.experiments.runs import described
from workbench.gallery import EXAMPLES


def run_script(rows):
    Path("workbench-log.sqlite").unlink()
    exec(wb.report(rows, "again.py").read_text("utf-8"), {})
    return wb.load_log()


def test_it_says_what_was_measured_and_when_compiling_pays_off():
    def loss(w, x):
        return jnp.sum(jnp.sin(x @ w))

    rows = wb.compare(
        loss, jnp.ones(3), jnp.ones((7, 3)), rivals={"ahead": "jax-forward", "mine": loss}
    )
    rows = rows.assign(time_s=[3e-3, 1e-3, 1, 1], compile_s=[0.5, 2.5, 1, 1], speedup_low=2.0)
    text = wb.report(rows, "r.md").read_text("utf-8").replace("\\", "")
    for said in (
        "| the value, and the gradient by argument 0 | float64[3], float64[7, 3] |",
        "| ahead | JAX's forward mode",
        "| mine | An implementation that the report's author wrote",
        "after 1,000 calls",
        "data are left out of this report",
        "share of limit",
        rows.machine[0],
    ):
        assert said in text


def test_the_script_repeats_each_rival_that_it_can_and_says_which_it_cannot(capsys):
    def loss(x):
        return jnp.sum(x * x)

    def by_hand(x):
        return np.sum(x * x), 2 * x

    class Opaque:
        __call__ = staticmethod(by_hand)

    rivals = {"mine": by_hand, "opaque": Opaque(), "ahead": "jax-forward"}
    again = run_script(wb.compare(loss, jnp.arange(3.0), rivals=rivals, rival_timeout_s=77))
    assert list(again.variant) == ["jit(grad)", "coarsened", "mine", "ahead"]
    assert "rival_timeout_s=77" in again.options[0] and set(again.status) == {"ok"}
    assert "The rival opaque is left out" in capsys.readouterr().out


def test_the_script_of_a_benchmark_measures_the_same_variants(capsys):
    assert main("bench springs --size 10 --paper --rival jax-forward".split()) == 0
    assert re.search("ours, over jax-forward +ours, over no jit", capsys.readouterr().out)
    first = wb.load_log()
    assert list(run_script(first).variant) == list(first.variant) and len(first) == 5


def test_stand_ins_are_marked_and_a_nan_gets_no_speedup(capsys):
    rows = wb.compare(lambda x: jnp.sum(jnp.log(x - 5) * jnp.sqrt(x - 5)), jnp.full(4, 7.0))
    with pytest.warns(RuntimeWarning, match="NaN"):
        again = run_script(rows)
    printed = capsys.readouterr().out
    assert "on stand-in data" in printed and set(again.tags) == {("stand-in data",)}
    assert "not finite" in printed and not re.search(r"\d\.\d+x", printed)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs pdflatex")
def test_latex_compiles_and_fits_the_page_of_an_article():
    log = wb.load_log(FIXTURES / "1" / "log.sqlite")
    names = {"garch": "σ_λόγος_Ω₁", "bgd": "損失_größe_" + "very_long_name" * 5}
    rows = pd.concat(
        [log.assign(program=log.program.replace(names), run=log.run + str(k)) for k in range(4)]
    )
    wb.report(rows, "tables.tex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{tables}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout.decode("latin-1")


@pytest.mark.parametrize("name", ["springs", "bgd_python", "alignment", "hmc", "cartpole"])
def test_a_digest_is_the_same_at_any_size(name):
    subjects = (Subject(*EXAMPLES[name].at(size), 0) for size in list(EXAMPLES[name].sizes)[:2])
    assert len({described(subject)["digest"] for subject in subjects}) == 1


def test_plots_keep_apart_functions_of_one_name_and_the_values_of_a_constant():
    def made(function, scale):
        def loss(x):
            return jnp.sum(function(scale * x))

        return loss

    variants = (jnp.sin, 2.5), (jnp.sin, 3.5), (jnp.exp, 2.5)
    rows = pd.concat([wb.compare(made(*x), jnp.ones(n)) for n in (3, 5) for x in variants])
    figure = wb.plots.scaling(rows[rows.variant == "coarsened"])
    assert [line.x for line in figure.data] == [(3, 5)] * 3
    assert "Time of the value and gradient" in figure.layout.title.text


def test_plots_take_what_tune_returns_and_say_that_a_value_was_timed():
    rows = wb.compare(jnp.sin, jnp.ones(3), argnums=None)
    tuned = wb.Tuned(jnp.sin, wb.Config(), 1, (1, 1), "jit", 1, rows)
    assert all(plot(tuned) == plot(rows) for plot in wb.plots.ALL)
    assert wb.plots.speedups(tuned).layout.title.text.startswith("Speedups of the value,")
