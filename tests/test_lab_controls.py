"""The widget's controls, with a real JupyterLab and kernel."""

import re

import pytest
from lab import show
from playwright.sync_api import expect

import workbench as wb

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("controls")]

CELL = """
import jax, jax.numpy as jnp, workbench as wb
jax.config.update("jax_disable_most_optimizations", True)

@wb.extend.rewrite("exp(a)·exp(b) = exp(a + b)")
def one_exp(b, op):
    if op.kind == "mul" and all(x.made_by("exp") for x in op.args):
        return b.emit("exp", b.emit("add", *(x.op.args[0] for x in op.args)))

def f(x):
    y = jax.lax.fori_loop(0, 900, lambda _, y: 0.5 * y + x, x)
    a = jnp.sin(y) * y
    b = jnp.tanh(a) * a + jnp.cos(a)
    return jnp.sum(jnp.exp(b) * jnp.exp(-a) / (1 + b * b))

(bench := wb.Workbench(f, jnp.linspace(0, 1, 200)))
"""


@pytest.fixture(scope="module")
def started(lab):
    lab.open("own.ipynb", CELL)
    lab.command("notebook:run-all-cells")
    return lab.notebook.locator(".phi-workbench")


@pytest.fixture
def bench(lab, started):
    expect(started.locator(".phi-summary")).to_be_visible()
    assert lab.run("bench.reset(); bench.wait()") == ""
    return started


def press(bench, name):
    bench.get_by_role("button", name=name, exact=True).click()


def section(bench, group, name):
    bench.get_by_label("Passes of").select_option(group)
    header = bench.locator(
        ".jupyter-widget-Collapse-header", has_text=re.compile(rf"^{name}( \(|$)")
    )
    if "Collapse-open" not in header.locator("..").get_attribute("class"):
        header.click()
    return header


def control(bench, key):
    """The dropdown of a decision at every site, or with "@", at its first."""
    return bench.locator(f'select[title{"^" if key.endswith("@") else ""}="{key}"]').first


def test_the_segment_limit_changes_the_segments_and_can_be_undone(lab, bench):
    section(bench, "coarsening", "segments")
    cards = show(bench, "Segments").locator(".phi-card")
    expect(cards).to_have_count(1)
    expect(bench.locator(".phi-file")).to_have_text("notebook cell")
    bench.locator(".noUi-base").click(position={"x": 25, "y": 1})
    expect(bench.locator(".phi-boundary").first).to_contain_text("over the limit of")
    assert cards.count() > 1
    assert int(lab.run("print(bench.config.segment_limit)")) < 25
    press(bench, "Undo")
    expect(cards).to_have_count(1)
    expect(bench.locator(".widget-readout")).to_have_text("auto: 1000")


def test_a_click_splits_a_segment_and_another_merges_it(lab, bench):
    cards = show(bench, "Segments").locator(".phi-card")
    expect(cards.first.locator(".phi-reuse")).to_contain_text("a ×4")
    press(cards.first, "Split")
    expect(cards).to_have_count(2)
    expect(cards.first).to_contain_text("the config cuts it: split at a")
    press(cards.first, "Merge next")
    expect(cards).to_have_count(1)


def test_a_decision_is_made_saved_copied_reset_and_loaded(lab, bench):
    summary, header = bench.locator(".phi-summary"), section(bench, "coarsening", "close")
    control(bench, "close@").select_option(label="False")
    expect(summary).to_contain_text("0 of 1 loop closed")
    expect(header).to_contain_text("1 manual")
    expect(show(bench, "Phi-calculus").locator(".phi-declined")).to_contain_text("switched off")
    press(bench, "Save")
    expect(bench.locator(".phi-status")).to_contain_text("Saved")
    saved = wb.Config.from_json((lab.folder / "config.json").read_text())
    press(bench, "Copy Python")
    assert saved.decides("close") and f"wb.{saved!r}" in lab.clipboard()
    lab.palette("Reset All Decisions")
    expect(summary).to_contain_text("1 of 1 loop closed")
    bench.locator(".phi-toolbar").get_by_role("button", name="Load").click()
    expect(summary).to_contain_text("0 of 1 loop closed")
    (lab.folder / "config.json").write_text('{"segment_limt": "<b>"}')
    bench.locator(".phi-toolbar").get_by_role("button", name="Load").click()
    expect(bench.get_by_role("alert")).to_contain_text("did you mean 'segment_limit'")
    press(bench, "Reset")
    expect(bench.get_by_role("alert")).to_have_count(0)


def test_the_users_own_pass_and_the_late_passes_have_controls(lab, bench):
    steps = show(bench, "Phi-calculus").locator(".phi-list")
    expect(steps).to_contain_text("one_exp")
    section(bench, "coarsening", "one_exp")
    control(bench, "one_exp").select_option(label="False")
    expect(steps).not_to_contain_text("one_exp")
    section(bench, "fusion", "fusion")
    control(bench, "fuse@").select_option(label="cut")
    show(bench, "Pipeline").get_by_role("button", name="fusion").click()
    expect(bench.locator(".phi-added", has_text="barrier").first).to_be_visible()
    section(bench, "codegen", "XLA options")
    control(bench, "vector_width").select_option(label="128")
    expect(section(bench, "codegen", "XLA options")).to_contain_text("1 manual")
    assert "'vector_width': 128" in lab.run("print(bench.config)")
    press(bench, "Controls")
    expect(bench.locator(".phi-controls")).to_be_hidden()
    press(bench, "Controls")


def test_measure_tune_stop_and_find_the_trials_in_the_log(lab, bench):
    status, view = bench.locator(".phi-status"), show(bench, "Experiments")
    rows = view.locator("tbody tr")
    press(bench, "Measure")
    expect(status).to_contain_text(re.compile(r"Measured [\d.]+x over jit\(grad\)"))
    expect(rows).to_have_count(2)

    lab.run("bench.config = wb.Config(decisions={'stable_form': False})")
    bench.get_by_label("seconds").fill("900")
    bench.get_by_title("Strategy").select_option("annealing")
    bench.get_by_title("Schedule", exact=True).select_option("sequential")
    bench.get_by_title("What to search").select_option("all of coarsening")
    press(bench, "Tune")
    expect(bench.locator(".phi-controls .phi-figure .point").nth(2)).to_be_attached()
    assert lab.run("print(6 * 7)") == "42"
    press(bench, "Stop")
    expect(status).to_contain_text("Stopped. Tuned:")
    log = wb.load_log(lab.folder / "workbench-log.sqlite")
    trials = log[log.kind == "trial"]
    assert list(log.origin[:2]) == ["manual", "manual"] and len(trials) >= 3
    assert set(trials.strategy + " " + trials.schedule) == {"annealing sequential"}
    assert set(trials.origin) == {"default", "coarsening"}
    assert trials.coarsening.str.contains("stable_form=False").all()

    expect(rows).to_have_count(len(log))
    expect(rows.first.locator(".phi-cell-variant")).to_have_text(log.variant[log.time_s.idxmin()])
    expect(view.locator(".phi-figure .errorbar").first).to_be_attached()
    view.get_by_role("button", name="variant").click()
    expect(rows.locator(".phi-cell-variant")).to_have_text(sorted(log.variant))
    view.get_by_label("Plot", exact=True).select_option("best_so_far")
    expect(view.locator(".legendtext")).to_have_text("annealing")
    view.get_by_placeholder("Filter").fill("manual")
    expect(rows).to_have_count(2)
    view.get_by_placeholder("Filter").fill("")

    other = trials[(trials.trial > 0) & (trials.status == "ok")].iloc[0]
    for variant in ("coarsened", other.variant):
        row = rows.filter(has=lab.page.get_by_text(variant, exact=True))
        row.get_by_label("Pick").check()
    expect(
        view.locator(".phi-config-diff .phi-added", has_text="stable_form = false")
    ).to_be_visible()
    expect(view.locator(".phi-code-diff .phi-added").first).to_be_attached()
    press(row, "Load")
    expect(section(bench, "coarsening", "stable forms")).to_contain_text("1 manual")
    assert lab.run("print(bench.config)") == repr(wb.Config.from_row(other))


def test_an_error_in_the_program_shows_in_place(lab, bench):
    lab.open("broken.ipynb", "import workbench as wb; wb.Workbench(lambda x: x.nothing, 1.0)")
    lab.command("notebook:run-all-cells")
    expect(lab.notebook.get_by_role("alert")).to_contain_text("AttributeError")
    lab.discard()
