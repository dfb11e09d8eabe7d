"""The widget and its panels, with a real JupyterLab and kernel."""

import json
import re

import pytest
from lab import Lab, show
from playwright.sync_api import expect

import workbench as wb

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("controls")]

CELL = """
import jax, jax.numpy as jnp, workbench as wb
jax.config.update("jax_disable_most_optimizations", True)
wb.diagnostics.profile.profiling._TIMING_SECONDS = 0

@wb.extend.rewrite("exp(a)·exp(b) = exp(a + b)")
def one_exp(b, op):
    if op.kind == "mul" and all(x.made_by("exp") for x in op.args):
        return b.emit("exp", b.emit("add", *(x.op.args[0] for x in op.args)))

ITERATIONS = 900

def f(x):
    y = jax.lax.fori_loop(0, ITERATIONS, lambda _, y: 0.5 * y + x, x)
    a = jnp.sin(y) * y
    b = jnp.tanh(a) * a + jnp.cos(a)
    return jnp.sum(jnp.exp(b) * jnp.exp(-a) / (1 + b * b))

(bench := wb.Workbench(f, jnp.linspace(0, 1, 200)))
"""

#: As some hosts do.
DROPS_THREADS = """
import threading
def from_main(*args, send=bench._page.comm.send, **options):
    return None if threading.current_thread().name == "workbench" else send(*args, **options)
bench._page.comm.send = from_main
"""


@pytest.fixture(scope="module")
def started(lab):
    lab.open("own.ipynb", CELL, "")
    lab.command("notebook:run-all-cells")
    return lab.notebook.locator(".phi-workbench").first


@pytest.fixture
def bench(lab, started):
    expect(started.locator(".phi-summary")).to_be_visible()
    assert lab.run("bench.reset(); bench.wait()") == ""
    started.get_by_placeholder("Find a decision").fill("")
    return started


def press(bench, name):
    bench.get_by_role("button", name=name, exact=True).click()


def more(bench):
    if not bench.get_by_label("Strategy").count():
        press(bench, "More")


def control(bench, key):
    """The row of a decision at every site, or with "@", at its first."""
    bench.get_by_placeholder("Find a decision").fill(key.rstrip("@"))
    return bench.locator(f'.phi-row[data-key{"^" * key.endswith("@")}="{key}"]').first


def decide(bench, key, label):
    control(bench, key).locator("select").select_option(label=label)


def run_cell(lab, code):
    """In the notebook's second cell. One that waits is left running."""
    script = """(code) => {
        const { content } = [...jupyterapp.shell.widgets("main")].find((x) => x.sessionContext);
        content.activeCellIndex = 1;
        content.activeCell.model.sharedModel.setSource(code);
        const done = jupyterapp.commands.execute("notebook:run-cell").then(() => {});
        return code.includes("wait()") || done;
    }"""
    lab.evaluate(script, code)


def test_the_overview_leads_to_a_loops_derivation_ir_and_controls(lab, bench):
    view = show(bench, "Overview")
    expect(view.locator(".phi-verdict")).to_contain_text(re.compile(r"f takes .* JAX's \d"))
    expect(view.locator(".phi-share", has_text="%").first).to_be_visible()
    loop = view.locator(".phi-loop")
    expect(loop).to_contain_text(re.compile(r"line 13 of cell \[1\], 900 iterations"))
    expect(loop.locator(".phi-done")).to_contain_text("A closed form gives y")
    press(bench, "Controls")
    press(loop, "Its controls")
    for name in ("close", "kernel"):
        row = bench.locator(f'.phi-revealed .phi-row[data-key^="{name}@"]')
        expect(row).to_contain_text(re.compile(rf"^{name}.*x estimated"))
    expect(bench.locator(".phi-row[data-key*=gpu]")).to_have_count(0)
    press(loop, "IR")
    lab.page.mouse.move(0, 0)  # A line under the pointer would be marked instead.
    expect(bench.locator(".phi-listing .phi-marked:visible")).to_contain_text("900 iterations")
    press(show(bench, "Overview"), "Rewrites")
    lab.page.keyboard.press("End")
    expect(bench.locator(".phi-after:visible")).to_contain_text("Its derivative")


def test_the_derivation_ends_in_one_formula_that_fits_and_swell_has_its_steps(lab, bench):
    view = show(bench, "Derivation")
    expect(view.locator(".phi-result .katex")).to_be_visible()
    expect(view).to_contain_text("geometric series")
    expect(view).to_contain_text("runs uses a closed form for the loop on line 13 of cell [1]")
    steps = view.locator(".phi-formula")
    count = steps.count()
    assert count == view.locator(".katex").count()
    assert steps.evaluate_all("(xs) => xs.every((x) => x.scrollWidth <= x.clientWidth + 1)")
    press(view, "Copy the result as LaTeX")
    assert lab.clipboard().startswith(r"\frac{\partial f}{\partial x_{k}} = ")
    bars = show(bench, "Swell").locator(".phi-figure").first.locator(".point")
    expect(bars).to_have_count(3 * count)


def test_a_kernel_has_a_picture_with_controls_linked_code_and_a_roofline(lab, bench):
    decide(bench, "close@", "off")
    view = show(bench, "Kernels")
    expect(view.locator(".phi-sweep").first).to_contain_text("900 iterations")
    view.locator('.phi-row[data-key^="kernel_lanes@"] select').select_option(label="whole")
    expect(view.locator(".phi-chunks")).to_have_count(0)
    for name, word in {"Loop nest": "operation", "LLVM IR": "float", "Assembly": "f"}.items():
        press(view, name)
        view.locator(".phi-covered .phi-line", has_text="a = jnp.sin").click()
        expect(view.locator(".phi-machine .phi-marked", has_text=word).first).to_be_attached()
    press(view, "Roofline")
    expect(view.locator(".textpoint")).to_contain_text(["ours: ", "JAX: "])
    press(view, "Schedule")


def test_save_works_after_a_click_in_the_widget(lab, bench):
    show(bench, "Overview")
    with lab.page.expect_request(lambda x: x.method == "PUT" and "own.ipynb" in x.url):
        lab.page.keyboard.press("Control+s")


def test_segments_are_split_merged_and_limited(lab, bench):
    cards = show(bench, "Segments").locator(".phi-card")
    expect(cards.first.locator(".phi-reuse")).to_contain_text("a ×4")
    press(cards.first, "Split")
    expect(cards).to_have_count(2)
    expect(cards.first).to_contain_text("the config cuts it: split at a")
    press(cards.first, "Merge next")
    expect(cards).to_have_count(1)
    decide(bench, "segment_limit", "6")
    expect(cards.first).to_contain_text("over the limit of 6")
    press(bench, "Undo")
    expect(cards).to_have_count(1)


def test_a_decision_is_measured_saved_copied_and_loaded(lab, bench):
    summary, status = bench.locator(".phi-summary"), bench.locator(".phi-status")
    before = int(lab.run("print(len(bench._experiments.rows()))"))
    bench.get_by_role("button", name="Measure", exact=True).dblclick()
    expect(status).to_contain_text(re.compile(r"Measured [\d.]+x over jit\(grad\)"))
    expect(bench.get_by_role("alert")).to_have_count(0)
    assert int(lab.run("bench.wait(); print(len(bench._experiments.rows()))")) == before + 2

    decide(bench, "close@", "off")
    expect(summary).to_contain_text("0 of 1 loop closed")
    expect(status).to_have_count(0)
    expect(control(bench, "close@")).to_contain_text(re.compile(r"estimated, [\d.]+x measured"))
    expect(show(bench, "Overview")).to_contain_text("It is switched off in the config")
    more(bench)
    press(bench, "Save")
    expect(status).to_contain_text("Saved")
    saved = wb.Config.load(lab.folder / "config.json")
    wb.Config(segment_limit=7).save(lab.folder / "config.json")
    press(bench, "Save")
    expect(bench.locator(".phi-prompt")).to_contain_text("this workbench did not write")
    assert wb.Config.load(lab.folder / "config.json").segment_limit == 7
    press(bench, "Replace it")
    expect(bench.locator(".phi-prompt")).to_have_count(0)
    press(bench, "Copy Python")
    assert saved.decides("close") and "(f, jnp.linspace(0, 1, 200)," in lab.clipboard()
    assert lab.run(lab.clipboard().strip() + ".close(); print(config)") == repr(saved)

    press(bench, "Reset")
    expect(summary).to_contain_text("1 of 1 loop closed")
    press(bench.locator(".phi-toolbar"), "Load")
    expect(summary).to_contain_text("0 of 1 loop closed")
    (lab.folder / "config.json").write_text('{"segment_limt": "<b>"}')
    press(bench.locator(".phi-toolbar"), "Load")
    expect(bench.get_by_role("alert")).to_contain_text("did you mean 'segment_limit'")
    lab.palette("Reset All Decisions")
    expect(bench.get_by_role("alert")).to_have_count(0)


def test_a_button_acts_on_all_that_was_chosen_before_it_though_the_kernel_is_slow(lab, bench):
    lab.run("import time; bench._page.observe(pause := lambda _: time.sleep(0.5), 'options')")
    more(bench)
    path, schedule = map(bench.locator(".phi-toolbar").get_by_label, ("config’s file", "Schedule"))
    try:
        for typed in ("own", "own.js", "own.json"):
            path.fill(typed)
        schedule.select_option("sequential")
        assert schedule.input_value() == "sequential"
        press(bench, "Save")
        expect(bench.locator(".phi-status")).to_contain_text("Saved")
        assert sorted(x.name for x in lab.folder.glob("own*")) == ["own.ipynb", "own.json"]
        assert lab.run("print(bench._page.options['schedule'])") == "sequential"
        # As when another tab chooses.
        lab.run("bench._page.options = bench._page.options | {'schedule': 'joint'}")
        expect(schedule).to_have_value("joint")
    finally:
        lab.run("bench._page.unobserve(pause, 'options')")
        path.fill("config.json")


def test_the_users_own_pass_and_the_late_passes_have_controls(lab, bench):
    view = show(bench, "Phi-calculus")
    view.get_by_label("Part").select_option("-1")
    expect(view.locator(".phi-list")).to_contain_text("one_exp")
    decide(bench, "one_exp", "off")
    expect(view.locator(".phi-list")).not_to_contain_text("one_exp")
    lab.run("bench.wait()")
    decide(bench, "fuse@", "cut")
    show(bench, "Pipeline").get_by_role("button", name="fusion").click()
    expect(bench.locator(".phi-added", has_text="barrier").first).to_be_visible()
    decide(bench, "vector_width", "128")
    expect(bench.locator(".phi-badge")).to_have_text("1 set")
    assert "'vector_width': 128" in lab.run("print(bench.config)")


def test_a_search_is_stopped_during_wait_and_its_trials_rank_last(lab, bench):
    lab.run("bench.config = wb.Config(decisions={'stable_form': False})")
    more(bench)
    bench.get_by_label("Seconds").fill("900")
    for label, choice in {"Strategy": "annealing", "Search": "coarsening"}.items():
        bench.locator(".phi-toolbar").get_by_label(label).select_option(choice)
    press(bench, "Tune")
    expect(bench.get_by_role("progressbar")).to_have_attribute("max", "900")
    run_cell(lab, "bench.wait(); print('waited')")
    expect(bench.locator(".phi-status")).to_contain_text(re.compile(r"Trial [2-9]"))
    press(bench, "Stop")
    expect(lab.notebook.locator(".jp-OutputArea-output", has_text="waited")).to_be_attached()
    expect(bench.locator(".phi-status")).to_contain_text("Stopped. Tuned:")
    log = wb.load_log(lab.folder / "workbench-log.sqlite")
    trials = log[log.kind == "trial"]
    assert set(trials.strategy) == {"annealing"}
    assert trials.coarsening.str.contains("stable_form=False").all()

    view = show(bench, "Experiments")
    rows, own = view.locator("tbody tr"), log[log.fingerprint == trials.fingerprint.iloc[0]]
    expect(rows).to_have_count(len(own))
    statuses = rows.locator(".phi-cell-status").all_text_contents()
    assert statuses.index("unconfirmed") == statuses.count("ok") >= 2
    assert len(set(rows.locator(".phi-cell-run").all_text_contents())) == own.run.nunique()
    expect(view.locator(".xtitle")).to_contain_text("log scale")
    view.get_by_placeholder("Filter").fill("confirmation")
    expect(rows).to_have_count(sum(own.origin == "confirmation"))
    # A redraw replaces the title, so it is found and measured in one step.
    is_whole = """(pane) => {
        const { top, bottom } = pane.getBoundingClientRect();
        const title = pane.querySelector(".xtitle")?.getBoundingClientRect();
        return title?.top > top && title.bottom <= bottom + 1;
    }"""
    lab.page.wait_for_function(is_whole, arg=view.locator(".phi-pane").last.element_handle())
    view.get_by_placeholder("Filter").fill("trial")
    # The best trial's confirmation is listed too, and has the same config as that trial.
    for k in (0, 1):
        rows.filter(has_not_text="confirmation").nth(k).get_by_label("Pick").check()
    expect(view.locator(".phi-config-diff :is(.phi-added, .phi-removed)").first).to_be_attached()
    press(rows.first, "Load")
    expect(control(bench, "stable_form")).to_have_class(re.compile("phi-manual"))
    view.get_by_placeholder("Filter").fill("")


def test_a_changed_global_makes_another_program(lab, bench):
    lab.run("bench.measure(); bench.wait()")
    rows = show(bench, "Experiments").locator("tbody tr")
    expect(rows.first).to_be_visible()
    run_cell(lab, "ITERATIONS = 700")
    try:
        expect(bench.locator(".phi-status")).to_contain_text("Something that it reads has changed")
        expect(rows).to_have_count(0)
        expect(show(bench, "Overview")).to_contain_text("700 iterations")
    finally:
        run_cell(lab, "ITERATIONS = 900")
        expect(show(bench, "Overview")).to_contain_text("900 iterations")


def test_panels_follow_the_workbench_in_use_and_say_when_they_are_stale(lab, bench):
    panel = lab.page.locator(".phi-panel")
    run_cell(lab, "g = lambda x: jnp.sqrt(x - 1) * x\n(other := wb.Workbench(g, 1.0))")
    lab.palette("Show the Overview Panel")
    lab.command("docmanager:open", path="own.ipynb")
    expect(panel.get_by_role("alert")).to_contain_text("starts in the derivative on line 1 of cell")
    expect(panel.locator(".phi-bad")).to_contain_text("g = lambda")
    lab.run("bench.config = wb.Config(segment_limit=9); bench.wait()")
    expect(panel.locator(".phi-summary")).not_to_contain_text("loop")
    press(bench, "Undo")
    expect(panel.locator(".phi-summary")).to_contain_text("f: 1 of 1 loop closed")
    press(lab.notebook.locator(".phi-workbench").last, "More")
    run_cell(lab, "pass")
    expect(panel).to_contain_text("its workbench is no longer in the notebook")
    run_cell(lab, "g = jnp.cos")
    expect(panel).to_contain_text("This is stale: g has been set anew")
    lab.run("other.close()")
    lab.page.evaluate(
        "[...jupyterapp.shell.widgets('main')].find((x) => x.id.startsWith('phi')).dispose()"
    )


def test_the_launcher_a_reload_and_a_restart(lab, browser):
    own = Lab(browser, lab.folder, *lab.server)
    page, panel = own.page, own.page.locator(".phi-panel")
    page.locator(".jp-LauncherCard:visible", has_text="Workbench").click()
    expect(own.notebook.locator(".phi-heat")).to_contain_text("def bgd(")
    own.palette("Show the Segments Panel")
    expect(panel.locator(".phi-summary")).to_contain_text("bgd: 1 of 1 loop closed")
    own.command("docmanager:open", path="Untitled.ipynb")
    own.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
    with page.expect_response(lambda x: "/api/workspaces/" in x.url and x.request.method == "PUT"):
        own.command("application:toggle-left-area")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    own.settle()
    expect(panel.get_by_role("button", name="Split").first).to_be_visible()
    own.command("docmanager:open", path="Untitled.ipynb")
    press(own.notebook, "Measure")
    stored = (
        "() => JSON.stringify(jupyterapp.shell.currentWidget.model.toJSON()).includes('Measured')"
    )
    page.wait_for_function(stored)
    own.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
    own.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(panel.get_by_role("alert")).to_contain_text("The kernel was restarted")
    expect(panel.get_by_role("button", name="Split")).to_have_count(0)

    page.reload()
    own.settle()
    own.command("docmanager:open", path="Untitled.ipynb")
    expect(own.notebook.locator(".phi-verdict")).to_contain_text("The gradient of bgd takes")
    expect(own.notebook).not_to_contain_text("model not found")
    expect(show(own.notebook, "Derivation").locator(".phi-result .katex")).to_be_visible()
    expect(show(own.notebook, "Experiments").locator("tbody tr")).to_have_count(2)
    address, token = own.server
    exported = page.request.get(
        f"{address}nbconvert/html/Untitled.ipynb?sanitize_html=true&token={token}"
    )
    text = exported.text()
    assert all(x in text for x in ("The gradient of bgd takes", "geometric series", "Measured"))
    assert not re.search(r"&lt;/?(p|div|style|details|th|b)\b", text)
    own.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.context.close()
    assert not own.faults


def test_it_works_in_a_host_without_the_extension(lab, bench, browser):
    (settings := lab.folder / ".jupyter" / "labconfig" / "page_config.json").parent.mkdir()
    settings.write_text(json.dumps({"disabledExtensions": {"phi-workbench": True}}))
    lab.command("docmanager:save")
    try:
        own = Lab(browser, lab.folder, *lab.server)
    finally:
        settings.unlink()
    lab.run(DROPS_THREADS)
    assert not own.page.evaluate("jupyterapp.commands.hasCommand('phi-workbench:panel')")
    own.command("docmanager:open", path="own.ipynb")
    widget = own.notebook.locator(".phi-workbench").first
    expect(widget.locator(".phi-verdict")).to_contain_text("The gradient of f")
    drawn = {"IR": ".phi-node", "Phi-calculus": ".katex", "Swell": ".point"}
    for name, mark in drawn.items():
        expect(show(widget, name).locator(mark).first).to_be_attached()
    decide(widget, "close@", "off")
    expect(widget.locator(".phi-summary")).to_contain_text("0 of 1 loop closed")
    expect(own.notebook.locator(".phi-explanation")).to_be_hidden()
    press(widget, "Measure")
    expect(show(widget, "Experiments").locator("tbody tr").first).to_be_visible()
    own.page.context.close()
    lab.run("del bench._page.comm.send")
    assert not own.faults


def test_a_rival_is_chosen_and_the_scaling_plot_has_the_other_sizes(lab, bench):
    run_cell(
        lab,
        "def waves(x):\n    return jnp.sum(jnp.sin(x) ** 2)\n"
        "for n in (30, 300):\n    wb.compare(waves, jnp.ones(n))\n"
        "(sized := wb.Workbench(waves, jnp.ones(3)))",
    )
    own = lab.notebook.locator(".phi-workbench").last
    more(own)
    own.get_by_role("group", name="Rivals").get_by_label("jax-forward").check()
    press(own, "Measure")
    expect(own.locator(".phi-status")).to_contain_text(
        re.compile(r"Over jax-forward it is [\d.]+x")
    )
    view = show(own, "Experiments")
    expect(view.locator("tbody tr")).to_have_count(3)
    view.get_by_label("Plot").select_option("scaling")
    expect(view.locator(".scatterlayer .point")).to_have_count(7)
    run_cell(lab, "sized.close()")


def test_an_error_in_the_program_shows_in_place(lab, bench):
    run_cell(lab, "(other := wb.Workbench(lambda x: x.nothing, 1.0))")
    expect(lab.notebook.get_by_role("alert")).to_contain_text("AttributeError")
    run_cell(lab, "other.close()")
