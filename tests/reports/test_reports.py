"""The plots draw the rows that they are given, and a report stands alone."""

import html
import math
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sympy
from playwright.sync_api import expect
from support import FIXTURES

import workbench as wb
from workbench.cli import main
from workbench.diagnostics.tables import as_text, times
from workbench.experiments import tables
from workbench.formats.trace import unpacked
from workbench.reports.mathml import typeset

DAY = pd.Timedelta(days=1)
HOSTILE = r'</script><img src=x onerror="window.ran=1"> $a_b$ \input{x} 5% & a|b'


@pytest.fixture(scope="module")
def log():
    return wb.load_log(FIXTURES / "1" / "log.sqlite")


def traces(figure):
    return {trace.name: trace for trace in reversed(figure.data)}


def test_speedups_have_their_intervals_and_a_row_for_each_device(log):
    rows = log[log.program == "garch"]
    ours, drawn = rows[rows.variant == "coarsened"], traces(wb.plots.speedups(rows))["coarsened"]
    assert list(drawn.x) == list(ours.speedup)
    assert list(np.add(drawn.x, drawn.error_x.array)) == pytest.approx(list(ours.speedup_high))
    both = pd.concat([ours[:1], ours[:1].assign(device="gpu")])
    assert wb.plots.speedups(both).data[0].y == ("garch cpu: coarsened", "garch gpu: coarsened")


def test_time_against_size(log):
    rows = log[(log.program == "bgd") & (log.variant == "jit(grad)")]
    (line,) = wb.plots.scaling(rows).data
    assert (line.x, line.y) == ((200, 2000), tuple(rows.time_s))


def test_best_so_far_has_a_line_for_each_strategy(log):
    lines = traces(wb.plots.best_so_far(log))
    assert set(lines) == {"model", "evolutionary"}
    own = log[(log.kind == "trial") & (log.strategy == "model")]
    assert list(lines["model"].y) == list(own.best_speedup)


def test_contributions_multiply_up_to_the_speedup(log):
    run = log[log.strategy == "evolutionary"]
    factors = [1 + x for bar in wb.plots.contributions(run).data for x in bar.x]
    default = run.speedup[(run.kind == "comparison") & (run.variant == "default")].item()
    assert math.prod(factors) == pytest.approx(default * run.best_speedup.dropna().iloc[-1])
    run = log[log.run == log.run[log.origin == "bench"].iloc[0]]
    run = run.assign(speedup=run.variant.map({"without phi": 0.5, "coarsened": 3.0}))
    bars = wb.plots.contributions(run).data
    assert [(x.base, *x.x, *x.text) for x in bars] == [(1, -0.5, "0.5x"), (1, 5, "6x")]
    assert bars[0].y != bars[1].y


def test_a_lone_row_without_phi_calculus_has_no_contribution(log):
    assert not wb.plots.contributions(
        log[log.variant == "without phi"].assign(variant="coarsened")
    ).data


def test_what_differs_gets_a_name_of_its_own(log):
    row = log[log.variant == "limit 8"].assign(variant=pd.array(["coarsened"]))
    others = {"config": "{}"}, {"shapes": "[[9]]"}, {"fingerprint": "program-abcd"}
    for other, label in zip(
        others, ("coarsened (defaults)", "[9]", "cartpole, version 2"), strict=True
    ):
        rows = pd.concat([row, row.assign(**other).astype(row.dtypes)])
        first, second = wb.plots.speedups(rows).data[0].y
        assert label in second and label not in first
        assert label in as_text(tables.comparison(rows))


def test_the_order_and_index_of_the_rows_do_not_matter(log):
    shuffled = log.sample(frac=1, random_state=0).set_index("run", drop=False)
    first, second = (wb.report(x, "r.md").read_text("utf-8") for x in (log, shuffled))
    assert first == second
    for plot in wb.plots.ALL:
        assert plot(log) == plot(shuffled)


def test_tradeoffs(log):
    rows = log[log.variant == "coarsened"]
    compiling, memory = wb.plots.tradeoffs(rows).data
    assert (compiling.x, compiling.y) == (tuple(rows.compile_s), tuple(rows.time_s))
    assert memory.x == tuple(rows.temp_bytes.clip(1))


def test_the_segment_limit(log):
    rows = log[log.program == "cartpole"]
    tree, _, time = wb.plots.segment_limit(rows).data
    ours = rows.dropna(subset="config")
    assert (tree.x, tree.y, time.y) == ((8, 1000), tuple(ours.derivative_tree), tuple(ours.time_s))


def test_parallel_coordinates(log):
    limit, speedup = wb.plots.decisions(log[log.program == "cartpole"]).data[0].dimensions
    assert (limit.label, [limit.ticktext[k] for k in limit.values]) == (
        "segment_limit",
        ["8", "default"],
    )
    assert speedup.label == "speedup"


@pytest.mark.parametrize("plot", wb.plots.ALL)
def test_a_plot_says_what_it_needs(plot, log):
    assert "This plot needs" in plot(log[:0]).layout.annotations[0].text
    with pytest.raises(ValueError, match="not whole rows"):
        plot(log[["variant"]])


def test_tables_keep_names_as_text(log):
    rows = log[:2].assign(variant=pd.array(["[x]", HOSTILE]), at_call_cost=False)
    latex = wb.report(rows, "t.tex").read_text("utf-8")
    latex = latex.replace(r"\allowbreak{}", "")
    assert r"\$a\_b\$ \textbackslash{}input\{x\} 5\% \& a\textbar{}b" in latex
    assert "\n{[}x{]} &" in latex
    lines = (
        wb.report(rows, "t.md").read_text("utf-8").split("## Measurements\n\n")[1].split("\n")[:4]
    )
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in lines} == {8}
    assert r"\<img" in lines[3]
    assert times(math.nan) == "-"


def test_a_formula_cannot_bring_a_link_or_a_script():
    assert "<mfrac>" in typeset(r"\frac{a}{b}")
    for latex in (r"\href{javascript:x}{a}", r"\text{<script>x</script>}", r"\frac{<b>"):
        assert not re.search("<script|<b>|href=", typeset(latex))


def test_no_speedup_is_claimed_for_a_result_that_differs(log):
    page = wb.report(log[:2].assign(status=pd.array(["ok", "differs"])), "r.html").read_text(
        "utf-8"
    )
    assert "does not agree with jit(grad), so no speedup is claimed" in page


def test_a_baseline_is_no_headline(log):
    rows = log[log.variant == "coarsened"].assign(baseline=lambda rows: rows.variant)
    assert 'class="headline"' not in wb.report(rows, "r.html").read_text("utf-8")


def test_scaling_keeps_configs_functions_and_releases_apart():
    def f(x):
        return jnp.sum(x * x)

    first = wb.compare(f, sizes={n: (jnp.ones(n),) for n in (3, 5)})

    def f(x):
        return jnp.sum(jnp.sin(x))

    second = wb.compare(f, sizes={n: (jnp.ones(n),) for n in (7, 9)})
    ours = first[first.variant == "coarsened"]
    others = {"config": wb.Config(segment_limit=9).to_json()}, {"jax": "0.0.1"}
    changed = [ours.assign(time_s=1.0, **other).astype(ours.dtypes) for other in others]
    for rows, count in ((second, 4), *((x, 3) for x in changed)):
        lines = wb.plots.scaling(pd.concat([first, rows])).data
        assert len({line.name for line in lines}) == count
        assert {line.x for line in lines} <= {(3, 5), (7, 9)}
        assert tuple(ours.time_s) in [line.y for line in lines]


def test_the_decisions_are_those_of_the_last_program(log):
    later = log[log.program == "cartpole"].assign(measured_at=log.measured_at.max() + DAY)
    rows = pd.concat([log[log.kind == "trial"], later])
    assert "cartpole" in wb.plots.decisions(rows).layout.title.text


def headlines(rows):
    page = wb.report(rows, "r.html").read_text("utf-8")
    return list(map(html.unescape, re.findall(r'class="headline">(.*?)</p>', page)))


def test_a_headline_is_of_every_run(log):
    row = log[log.variant == "coarsened"][:1]

    def run(k, speedup, **more):
        own = {"speedup": speedup, "speedup_low": speedup - 0.1, "speedup_high": speedup + 0.1}
        at = row.measured_at + k * DAY
        return row.assign(run=str(k), measured_at=at, **own, **more).astype(row.dtypes)

    rows = [
        run(0, 9),
        run(1, 5),
        run(2, 4),
        run(3, 0.5, variant="other", config='{"segment_limit": 9}'),
    ]
    (text,) = headlines(pd.concat(rows))
    assert "coarsened, the quickest of 2 configs, is quicker than jit(grad): 5.00x" in text
    assert "3 runs, which gave 4.00x to 9.00x" in text


def test_one_config_has_one_name(log):
    tuned = log[(log.kind == "comparison") & (log.variant == "default")][:1]
    earlier = {"run": "0", "variant": "coarsened", "measured_at": tuned.measured_at - DAY}
    rows = pd.concat([tuned.assign(**earlier).astype(tuned.dtypes), tuned])
    assert "default " not in wb.report(rows, "r.md").read_text("utf-8") + str(headlines(rows))
    assert [x.name for x in wb.plots.speedups(rows).data] == ["coarsened"]


SCALE, TABLE = 0.5, np.linspace(1, 2, 100)


class Rates(NamedTuple):
    growth: float
    cap: Any


@jax.jit
def damped(x):
    return jnp.exp(-x) * jnp.exp(x * x) * SCALE + TABLE[3]


@pytest.mark.long
def test_a_reports_script_measures_the_same_in_a_fresh_process(tmp_path):
    def model(rates, x, iterations=3):
        for _ in range(iterations + extra):
            x = damped(x) * rates.growth
        return jnp.sum(x * rates.cap["k"])

    extra, (a, b) = 1, sympy.symbols("a b")
    sizes = {n: (Rates(0.1, {"k": jnp.ones(1)}), jnp.linspace(0, 1, n)) for n in (5, 500)}
    configs = {HOSTILE: wb.Config(segment_limit=9), "off": wb.Config(decisions={"reroll": False})}
    wb.compare(partial(model, iterations=2), sizes=sizes, config=configs, include_data=True)
    Path("c.json").write_text('{"decisions": {"close": false}}')
    assert main("compare oscillator --size small --config c.json --include-data".split()) == 0
    Path("c.json").unlink()
    wb.extend.identity("one_exp", sympy.exp(a) * sympy.exp(b), sympy.exp(a + b))
    with jax.enable_x64(False):
        wb.compare(lambda x: damped(x), 0.7, rivals={"again": damped}, include_data=True)
    page = wb.report(first := wb.load_log(), "r.html", include_data=True).read_text("utf-8")
    code = html.unescape(re.search(r'<pre class="commands">(.*?)</pre>', page, re.S)[1])
    assert code == wb.report(first, "again.py", include_data=True).read_text("utf-8")
    (folder := tmp_path / "elsewhere").mkdir()
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "../again.py"], cwd=folder, env=os.environ | quick, check=True)
    second = wb.load_log(folder / "workbench-log.sqlite")
    same = "program size fingerprint shapes dtypes variant config status x64".split()
    pd.testing.assert_frame_equal(second[same], first[same])
    assert "one_exp" in unpacked(second.trace.dropna().iloc[-1])["rules"]


def test_a_script_says_what_the_log_has_no_code_for():
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, _, x: t * jnp.cos(x))
    code = wb.report(wb.compare(f, 1.0), "again.py").read_text("utf-8")
    assert "_f = sin  # The log has no code for this, so define it first" in code


@pytest.mark.long
def test_a_report_in_a_browser_with_no_network(browser, log):
    def f(x):
        return jax.lax.fori_loop(0, 900, lambda _, y: y * x + 1, 0.0)  # </pre><b id="in-source">

    ablated = wb.ablate([(jnp.tanh, (0.5,))], passes=["segments"])
    rows = pd.concat([log, ablated, wb.compare(f, 0.5, rivals={HOSTILE: f}, tags=HOSTILE)])
    page, requests, errors = browser.new_context(offline=True).new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(address := wb.report(rows, Path("r.html").absolute(), title=HOSTILE).as_uri())
    expect(page.locator("h1")).to_have_text(HOSTILE)
    plots = page.locator(".js-plotly-plot")
    expect(plots).to_have_count(len(wb.plots.ALL), timeout=60_000)
    for k in range(len(wb.plots.ALL)):
        expect(plots.nth(k).locator(".point, .y-axis").first).to_be_attached()
    expect(plots.first.locator(".ytick", has_text="f: </")).to_have_text(f"f: {HOSTILE}")
    source, code = (page.locator(x).last for x in (".source", ".generated"))
    expect(source).to_contain_text('<b id="in-source">')
    expect(code).to_contain_text("value_and_grad")
    assert source.bounding_box()["y"] == code.bounding_box()["y"]
    page.get_by_text("The derivation").last.click()
    expect(page.locator(".derivation").last.locator("math msup").first).to_be_visible()
    expect(page.locator(".commands")).to_contain_text("workbench bench garch")
    assert page.locator("img, #in-source").count() == 0
    assert ([x for x in requests if not x.startswith(("data:", "blob:"))], errors) == (
        [address],
        [],
    )
