"""The plots draw the rows that they are given, and a report stands alone."""

import html
import math
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from support import FIXTURES

import workbench as wb
from workbench.experiments import tables
from workbench.reports.mathml import typeset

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
    last = wb.plots.contributions(run).data[-1]
    default = run.speedup[(run.kind == "comparison") & (run.variant == "default")].item()
    assert last.base[0] + last.x[0] == pytest.approx(default * run.best_speedup.dropna().iloc[-1])
    run = log[log.run == log.run[log.origin == "bench"].iloc[0]]
    bars = traces(wb.plots.contributions(run))
    assert bars["phi-calculus"].base[0] == run.speedup[run.variant == "without phi"].item()


def test_a_lone_row_without_phi_calculus_has_no_contribution(log):
    assert not wb.plots.contributions(
        log[log.variant == "without phi"].assign(variant="coarsened")
    ).data


def test_what_differs_gets_a_name_of_its_own(log):
    row = log[log.variant == "limit 8"].assign(variant=pd.array(["coarsened"]))
    others = {"config": "{}"}, {"shapes": "[[9]]"}, {"fingerprint": "program-abcd"}
    for other, label in zip(others, ("coarsened (defaults)", "[9]", "cartpole abcd"), strict=True):
        rows = pd.concat([row, row.assign(**other).astype(row.dtypes)])
        first, second = wb.plots.speedups(rows).data[0].y
        assert label in second and label not in first
        assert label in tables.as_text(tables.comparison(rows))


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
        ["8", "auto"],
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
    assert r"\$a\_b\$ \textbackslash{}input\{x\} 5\% \& a\textbar{}b &" in latex
    assert "\n{[}x{]} &" in latex
    lines = wb.report(rows, "t.md").read_text("utf-8").splitlines()[:4]
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in lines} == {8}
    assert r"\<img" in lines[3]
    assert tables.times(math.nan) == "-"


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


def test_the_python_that_a_report_gives_repeats_it():
    def cube(x):
        return x**3

    config = wb.Config(segment_limit=9)
    page = wb.report(wb.compare(cube, 1.0, config=config), "r.html").read_text("utf-8")
    code = html.unescape(re.search(r'<pre class="commands">(.*?)</pre>', page, re.S)[1])
    code = code.replace('jax.config.update("jax_enable_x64", True)', "")
    exec(code, {"wb": wb, "cube": cube, "args": (1.0,)})
    assert wb.Config.from_row(wb.load_log().iloc[3]) == config


@pytest.mark.browser
def test_a_report_in_a_browser_with_no_network(browser, log):
    def f(x):
        return jax.lax.fori_loop(0, 900, lambda _, y: y * x + 1, 0.0)  # </pre><b id="in-source">

    rows = pd.concat([log, wb.compare(f, 0.5, rivals={HOSTILE: f}, tags=HOSTILE)])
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
